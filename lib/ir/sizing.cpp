#include "ir/sizing.hpp"

#include <set>

#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

constexpr const char* kBatch = "batch";

bool is_named(const Type& type, std::size_t axis) {
  return !type.symbols.empty() && !type.symbols[axis].empty();
}

// The names by which --dim binds one dynamic dimension: all those in its formula, or else any one of these.
std::vector<std::string> names_for(const Value& value, const Type& type, std::size_t axis) {
  if (is_named(type, axis)) return symbols_in(type.symbols[axis]);
  if (!value.is_input()) return {};
  std::vector names{fmt::format("{}.{}", value.name, axis)};
  if (axis == 0) names.emplace_back(kBatch);
  return names;
}

std::int64_t size_of_axis(const Value& value, const Type& type, std::size_t axis, const Bindings& bindings,
                          std::set<std::string>& unbound) {
  const std::vector<std::string> names = names_for(value, type, axis);
  if (is_named(type, axis)) {
    for (const std::string& name : names) {
      if (!bindings.contains(name)) unbound.insert(name);
    }
    return evaluate(type.symbols[axis], bindings).value_or(kDynamic);
  }
  for (const std::string& name : names) {
    if (const auto size = bindings.find(name); size != bindings.end()) return size->second;
  }
  if (!names.empty()) unbound.insert(names.back());
  return kDynamic;
}

/// The output that an input is the gradient of, if the program has it. The two have the same size.
ValueId primal_output(const Program& program, const Value& value) {
  if (value.origin != Origin::Gradient || program.dialect != Dialect::Paddle) return kNone;
  const auto position = parse_integer(value.name.substr(value.name.rfind('_') + 1));
  if (!position || *position < 0 || *position >= std::ssize(program.outputs)) return kNone;
  const Output& output = program.outputs[static_cast<std::size_t>(*position)];
  const bool is_alike = program.type_of(output.value).dims == program.types[value.type].dims;
  return is_alike && !output.name.ends_with("@GRAD") ? output.value : kNone;
}

struct SizedOperand {
  const Type* declared;
  const Type* sized;
};

std::vector<SizedOperand> sized_operands(const Program& program, const Op& op) {
  std::vector<SizedOperand> known;
  op.for_each_use([&](Slot /*slot*/, ValueId value) {
    const Type& declared = program.type_of(value);
    const Type& sized = program.sized_type_of(value);
    if (!declared.is_dynamic() || sized.is_dynamic()) return;
    if (declared.is_tensor()) known.push_back({&declared, &sized});
    for (std::size_t i = 0; i < declared.members.size(); ++i)
      known.push_back({&declared.members[i], &sized.members[i]});
  });
  return known;
}

std::vector<std::size_t> dynamic_axes(const Type& type) {
  std::vector<std::size_t> axes;
  for (std::size_t axis = 0; axis < type.dims.size(); ++axis) {
    if (type.dims[axis] == kDynamic) axes.push_back(axis);
  }
  return axes;
}

// Copies dynamic sizes from an operand with the same declared shape, or else from the first with enough.
void infer(Type& type, const std::vector<SizedOperand>& operands) {
  for (Type& member : type.members) infer(member, operands);
  const std::vector<std::size_t> axes = dynamic_axes(type);
  if (axes.empty()) return;
  auto model =
      std::ranges::find_if(operands, [&](SizedOperand known) { return known.declared->dims == type.dims; });
  if (model == operands.end()) {
    model = std::ranges::find_if(
        operands, [&](SizedOperand known) { return dynamic_axes(*known.declared).size() >= axes.size(); });
  }
  if (model == operands.end()) return;
  const std::vector<std::size_t> model_axes = dynamic_axes(*model->declared);
  for (std::size_t i = 0; i < axes.size(); ++i) type.dims[axes[i]] = model->sized->dims[model_axes[i]];
}

// A reshape keeps the element count, which settles its last dynamic axis.
void conserve_elements(Type& type, const std::vector<std::size_t>& axes, const Type& source) {
  if (axes.empty() || source.is_dynamic()) return;
  type.dims[axes.back()] = 1;
  const std::int64_t others = type.elements();
  const bool settled = !type.is_dynamic() && others > 0;
  type.dims[axes.back()] = settled ? source.elements() / others : kDynamic;
}

}  // namespace

void infer_sizes(Program& program, const SizeRule& rule) {
  // An output's gradient may be declared before the output is computed, so it follows each change of that.
  std::multimap<ValueId, ValueId> gradients;
  for (const ValueId input : program.inputs) {
    const ValueId output = primal_output(program, program.values[input]);
    if (output == kNone) continue;
    gradients.emplace(output, input);
    program.values[input].sized = program.values[output].sized;
  }
  for (const Op& op : program.ops) {
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId result = op.results[slot];
      if (program.values[result].is_input() || !program.sized_type_of(result).is_dynamic()) continue;
      Type type = program.sized_type_of(result);
      if (rule) rule(op, slot, type);
      const std::vector<std::size_t> axes = dynamic_axes(type);
      if (!op.facts.lengths.empty() && type.dims.size() == 1) {
        type.dims[0] = std::ranges::max(op.facts.lengths);
      } else if (type.symbols.empty() || std::ranges::all_of(type.symbols, &std::string::empty)) {
        infer(type, sized_operands(program, op));
      }
      if (op.facts.kind == OpKind::Reshape && result == op.results[0]) {
        conserve_elements(type, axes, program.sized_type_of(op.operands[0]));
      }
      program.values[result].sized = program.types.intern(type);
      for (auto [each, end] = gradients.equal_range(result); each != end; ++each)
        program.values[each->second].sized = program.values[result].sized;
    }
  }
}

void bind_sizes(Program& program, const SizeRule& rule) {
  std::set<std::string> unbound;
  for (Value& value : program.values) {
    value.sized = value.type;
    const Type& declared = program.types[value.type];
    if (!declared.is_dynamic()) continue;
    if (primal_output(program, value) != kNone) continue;
    Type sized = declared;
    for (const std::size_t axis : dynamic_axes(declared))
      sized.dims[axis] = size_of_axis(value, declared, axis, program.bindings, unbound);
    value.sized = program.types.intern(sized);
  }
  program.unbound.assign(unbound.begin(), unbound.end());
  infer_sizes(program, rule);

  std::int64_t total = 0;
  for (const Value& value : program.values) {
    total += program.types.bytes(value.sized);
    if (total > kMostBytes) fail("its values add up to more than {}", format_bytes(kMostBytes));
  }
}

std::vector<std::string> dimension_names(const Program& program) {
  std::set<std::string> names;
  for (const Value& value : program.values) {
    const Type& type = program.types[value.type];
    for (const std::size_t axis : dynamic_axes(type)) {
      for (std::string& name : names_for(value, type, axis)) names.insert(std::move(name));
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace graphopt
