// ATen ops that run no kernel: views, and arithmetic on sizes.

#include "frameworks/aten/arguments.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::aten {
namespace {

using kernels::Index;
using kernels::View;

void reshape(Lowering& call) {
  const View view = call.in(0).reshaped(call.result_shape());
  if (view) return call.set(0, view);
  call.emit.assign(call.out().reshaped(call.in(0).shape()), call.in(0));
}

void slice(Lowering& call) {
  if (!call.pads()) return call.set(0, slice_of(call, call.in(0), 1));
  Lowering::require(call.integer("start", 0) == 0 && call.integer("step", 1) == 1,
                    "a computed end with a start or a step");
  call.takes_padding = true;
  call.result().count = kernels::take_prefix(call.emit, call.out(), call.in(0), call.in(1));
}

void split(Lowering& call) {
  const Index axis = call.in(0).axis(call.integer("dim", 0));
  Index start = 0;
  for (Slot slot = 0; slot < call.op.results.size(); ++slot) {
    const kernels::Dims shape = call.result_shape(slot);
    if (std::ssize(shape) <= axis) fail("its result {} has too few axes", slot);
    call.set(slot, call.in(0).sliced(axis, start, shape[static_cast<std::size_t>(axis)]));
    start += shape[static_cast<std::size_t>(axis)];
  }
}

void select(Lowering& call) {
  Slot next = 1;
  const Index axis = call.integer("dim");
  const Index position = size_argument(call, "index", next, std::nullopt);
  call.set(0, call.in(0).selected(axis, position < 0 ? position + call.in(0).dim(axis) : position));
}

void add_size_rules(LoweringRules& rules) {
  using Arithmetic = double (*)(double, double);
  const std::map<std::string, Arithmetic> functions{
      {"add", [](double a, double b) { return a + b; }},
      {"sub", [](double a, double b) { return a - b; }},
      {"mul", [](double a, double b) { return a * b; }},
      {"truediv", [](double a, double b) { return a / b; }},
      {"floordiv", [](double a, double b) { return std::floor(a / b); }},
      {"mod", [](double a, double b) { return a - b * std::floor(a / b); }},
      {"sym_max", [](double a, double b) { return std::max(a, b); }},
      {"sym_min", [](double a, double b) { return std::min(a, b); }},
      {"eq", [](double a, double b) { return a == b ? 1.0 : 0.0; }},
      {"ne", [](double a, double b) { return a != b ? 1.0 : 0.0; }},
      {"ge", [](double a, double b) { return a >= b ? 1.0 : 0.0; }},
      {"gt", [](double a, double b) { return a > b ? 1.0 : 0.0; }},
      {"le", [](double a, double b) { return a <= b ? 1.0 : 0.0; }},
      {"lt", [](double a, double b) { return a < b ? 1.0 : 0.0; }}};
  for (const auto& entry : functions) {
    rules["sym." + entry.first] = [function = entry.second](Lowering& call) {
      std::vector<double> arguments;
      Slot next = 0;
      for (const std::string& item : items_of(call, "args"))
        arguments.push_back(item == "{}" ? call.number(next++) : parse_real(item).value_or(NAN));
      if (arguments.size() != 2) fail("it needs two arguments");
      call.result().numbers = {{function(arguments[0], arguments[1])}};
    };
  }
  add_rule(rules, {"sym_size.int"}, [](Lowering& call) {
    call.result().numbers = {{static_cast<double>(call.in(0).dim(call.integer("dim")))}};
  });
  add_rule(rules, {"_assert_scalar"}, [](Lowering& call) {
    if (call.number(0) == 0) fail("{}", call.text("assert_msg"));
  });
  add_rule(rules, {"_assert_tensor_metadata"}, [](Lowering& /*call*/) {});
  add_rule(rules, {"_local_scalar_dense"}, [](Lowering& call) { call.result() = call.operand(0); });
}

}  // namespace

void add_view_rules(LoweringRules& rules) {
  add_rule(rules,
           {"view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", "alias",
            "detach"},
           reshape);
  add_rule(rules, {"expand"}, [](Lowering& call) { call.set(0, call.in(0).broadcast(call.result_shape())); });
  add_rule(rules, {"t"},
           [](Lowering& call) { call.set(0, call.in(0).rank < 2 ? call.in(0) : call.in(0).transposed()); });
  add_rule(rules, {"transpose.int"}, [](Lowering& call) {
    call.set(0, call.in(0).transposed(call.integer("dim0"), call.integer("dim1")));
  });
  add_rule(rules, {"permute"},
           [](Lowering& call) { call.set(0, call.in(0).permuted(call.integers("dims"))); });
  add_rule(rules, {"slice.Tensor"}, slice);
  rules["_c10d_functional.wait_tensor.default"] = reshape;
  add_rule(rules, {"split.Tensor", "split_with_sizes"}, split);
  add_rule(rules, {"select.int"}, select);
  add_rule(rules, {"unbind.int"}, [](Lowering& call) {
    for (Slot slot = 0; slot < call.op.results.size(); ++slot)
      call.set(slot, call.in(0).selected(call.integer("dim", 0), slot));
  });
  add_size_rules(rules);
}

}  // namespace graphopt::aten
