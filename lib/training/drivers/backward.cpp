// Makes a training program from a forward-only one.

#include "training/backward.hpp"

#include "analysis/selector.hpp"
#include "frameworks/framework.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "training/drivers/drivers.hpp"

namespace graphopt {
namespace {

ValueId find_loss(const Program& program, const std::string& name) {
  std::vector<std::string> names;
  for (const Output& output : program.outputs) names.push_back(output.name);
  const auto output = std::ranges::find(program.outputs, name, &Output::name);
  if (output == program.outputs.end())
    fail("loss: '{}' is none of the outputs, which are {}; the pass loss adds one", name, join_some(names));
  const Type& type = program.type_of(output->value);
  if (!type.is_tensor() || !is_float(type.element) || type.is_dynamic() || type.elements() != 1)
    fail(
        "loss: '{}' is {}, not one real number; the pass loss adds one, or without this option its gradient "
        "becomes an input",
        name, to_string(type));
  return output->value;
}

// Running statistics are parameters in a file, and an inference export does not say that they are frozen.
std::vector<ValueId> default_inputs(const Program& program, bool has_loss) {
  std::vector<bool> has_gradient(program.values.size());
  for (const Op& op : program.ops) {
    const auto slots = framework_of(program).differentiable_operands(op);
    op.for_each_use([&](Slot slot, ValueId value) {
      if (!slots || std::ranges::count(*slots, slot) > 0) has_gradient[value] = true;
    });
  }
  std::vector<ValueId> inputs;
  for (const ValueId input : program.inputs) {
    const Value& value = program.values[input];
    const bool counts = value.origin == Origin::Parameter || (value.origin == Origin::Data && !has_loss);
    if (counts && has_gradient[input] && !value.stops_gradient && is_float(program.type_of(input).element))
      inputs.push_back(input);
  }
  return inputs;
}

BackwardRequest read_request(const Program& program, const BackwardOptions& options) {
  BackwardRequest request{.undetaches = options.undetach};
  if (options.loss) request.loss = find_loss(program, *options.loss);
  request.stops_gradient = find_detached(program, {});
  for (ValueId id = 0; id < program.values.size() && options.undetach; ++id)
    request.stops_gradient[id] = request.stops_gradient[id] && program.values[id].is_input();
  request.inputs = !options.parameters.empty()
                       ? within("parameters", [&] { return select_inputs(program, options.parameters); })
                       : default_inputs(program, request.loss != kNone);
  for (const ValueId input : request.inputs)
    request.stops_gradient[input] = !is_float(program.type_of(input).element);
  for (const std::string& selector : options.no_grad) {
    const Selection selection =
        within("no_grad", [&] { return select(program, selector, program.op_count()); });
    for (const ValueId value : selection.values) request.stops_gradient[value] = true;
  }
  std::erase_if(request.inputs, [&](ValueId input) { return request.stops_gradient[input]; });
  return request;
}

}  // namespace

PassResult run_backward(const Program& input, BackwardOptions options) {
  for (const Output& output : input.outputs) {  // as the pass `loss` has just added
    if (!options.loss && output.name == "loss" && input.values[output.value].is_added)
      options.loss = output.name;
  }
  if (!framework_of(input).training)
    fail(
        "the pass differentiates only Paddle programs; a PyTorch step comes with its backward pass from "
        "graphopt.torch.export");
  if (input.outputs.empty()) fail("the program fetches nothing, so there is nothing to differentiate");
  if (std::ranges::any_of(
          input.ops, [](const Op& op) { return op.facts.kind == OpKind::Gradient || op.facts.update; }) ||
      std::ranges::any_of(input.outputs,
                          [](const Output& output) { return output.name.ends_with(kGradientSuffix); }))
    fail("the program has a backward pass already");
  PassResult result;
  if (options.train.value_or(false)) result.baseline = in_mode(input, true);
  const Program& forward = result.baseline ? *result.baseline : input;
  const BackwardRequest request = read_request(forward, options);
  Differentiated made = differentiate(forward, request);

  const std::size_t gradients = request.inputs.size() - made.unreached.size();
  result.log.counts["gradients"] = static_cast<std::int64_t>(gradients);
  result.log.notes.push_back(
      fmt::format("{}, fetched as NAME{} for the pass optimizer, from {}", count_of(gradients, "gradient"),
                  kGradientSuffix,
                  options.loss ? "'" + *options.loss + "'"
                               : fmt::format("the outputs' gradients, fed as {}N", kOutputGradientPrefix)));
  for (const ValueId value : made.unreached)
    result.log.decisions.push_back({forward.label(value), "skipped", "no gradient reaches it"});
  std::erase_if(made.unreached,
                [&](ValueId value) { return forward.values[value].origin != Origin::Parameter; });
  if (const std::string detach = describe_detach(forward, request, made.unreached); !detach.empty())
    result.log.warnings.push_back(
        fmt::format("no gradient reaches {}{}", count_of(made.unreached.size(), "parameter"), detach));
  const auto in_test_mode =
      std::ranges::count_if(forward.ops, [](const Op& op) { return op.facts.is_in_test_mode; });
  if (in_test_mode > 0 && !options.train.has_value())
    result.log.warnings.push_back(
        fmt::format("{} in test mode; backward{{train}} turns dropout and batch norm to training mode",
                    count_of(static_cast<std::size_t>(in_test_mode), "op")));
  result.program = std::move(made.program);
  return result;
}

}  // namespace graphopt
