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

Type as_in_file(const Program& program, ValueId value) {
  return program.has_inferred_names ? without_formulas(program.type_of(value)) : program.type_of(value);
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

using Axes = std::vector<std::size_t>;

Axes dynamic_axes(const Type& type) {
  Axes axes;
  for (std::size_t axis = 0; axis < type.dims.size(); ++axis) {
    if (type.dims[axis] == kDynamic) axes.push_back(axis);
  }
  return axes;
}

}  // namespace

ValueId primal_output(const Program& program, ValueId input) {
  const Value& value = program.values[input];
  if (value.origin != Origin::Gradient || program.dialect != Dialect::Paddle) return kNone;
  const auto position = parse_integer(value.name.substr(value.name.rfind('_') + 1));
  if (!position || *position < 0 || *position >= std::ssize(program.outputs)) return kNone;
  const Output& output = program.outputs[static_cast<std::size_t>(*position)];
  const bool is_alike = program.type_of(output.value).dims == program.types[value.type].dims;
  return is_alike && !output.name.ends_with("@GRAD") ? output.value : kNone;
}

std::string dimension_name(const Program& program, ValueId input, std::size_t axis) {
  const Type type = as_in_file(program, input);
  if (is_named(type, axis)) return is_dimension_name(type.symbols[axis]) ? type.symbols[axis] : "";
  const std::vector<std::string> names = names_for(program.values[input], type, axis);
  return program.bindings.contains(names.front()) ? names.front() : names.back();
}

void bind_sizes(Program& program) {
  std::set<std::string> unbound;
  for (ValueId id = 0; id < program.values.size(); ++id) {
    Value& value = program.values[id];
    value.sized = value.type;
    if (!program.type_of(id).is_dynamic()) continue;
    const Type declared = as_in_file(program, id);
    Type sized = declared;
    for (const std::size_t axis : primal_output(program, id) == kNone ? dynamic_axes(declared) : Axes())
      sized.dims[axis] = size_of_axis(value, declared, axis, program.bindings, unbound);
    value.sized = program.types.intern(sized);
  }
  program.unbound.assign(unbound.begin(), unbound.end());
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
