#include "ir/builder.hpp"

#include "support/assert.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

const std::string& original_of(const Value& value) {
  return value.is_added || !value.original.empty() ? value.original : value.name;
}

}  // namespace

Builder::Builder(const Program& source)
    : program_{.dialect = source.dialect,
               .envelope = source.envelope,
               .types = source.types,
               .values = source.values,
               .inputs = source.inputs,
               .outputs = source.outputs,
               .last_number = source.last_number,
               .bindings = source.bindings,
               .example_bindings = source.example_bindings,
               .has_inferred_names = source.has_inferred_names,
               .profile = source.profile,
               .ignored_gpus = source.ignored_gpus},
      has_gpu_(source.values.size(), true) {
  for (const Value& value : source.values) {
    if (!value.is_input() && value.name.find('.') != std::string::npos) names_.insert(value.name);
  }
  for (const ValueId input : source.inputs) names_.insert(source.values[input].name);
}

ValueId Builder::add_value(TypeId type, const std::string& hint) {
  Value value{.number = ++program_.last_number, .type = type, .sized = type, .is_added = true};
  has_gpu_.push_back(false);
  if (program_.envelope.names_temporaries) {
    value.name = hint;
    for (int copy = 2; !names_.insert(value.name).second; ++copy)
      value.name = fmt::format("{}{}", hint, copy);
  }
  program_.values.push_back(std::move(value));
  return static_cast<ValueId>(program_.values.size() - 1);
}

ValueId Builder::add_value_like(ValueId value, std::string_view suffix) {
  const ValueId added =
      add_value(program_.values[value].type, fmt::format("{}.{}", program_.label(value), suffix));
  program_.values[added].sized = program_.values[value].sized;
  program_.values[added].placement = program_.values[value].placement;
  program_.values[added].stops_gradient = program_.values[value].stops_gradient;
  set_gpu(added, program_.values[value].gpu);
  program_.values[added].original = original_of(program_.values[value]);
  return added;
}

void Builder::derive_from(ValueId value, ValueId first) {
  for (ValueId added = first; added < next_value(); ++added) {
    if (program_.type_of(added).is_tensor())
      program_.values[added].original = original_of(program_.values[value]);
  }
}

void Builder::set_gpu(ValueId added, Gpu gpu) {
  program_.values[added].gpu = gpu;
  has_gpu_[added] = true;
}

// Results follow their operands. What is made from nothing then follows its reader, from the last op back.
void Builder::infer_gpus() {
  const auto follow = [&](const std::vector<ValueId>& leaders, const std::vector<ValueId>& followers) {
    const auto is_on_gpu = [&](ValueId value) {
      return value != kNone && program_.is_on_device(value) && program_.type_of(value).is_tensor();
    };
    const auto leader =
        std::ranges::find_if(leaders, [&](ValueId value) { return is_on_gpu(value) && has_gpu_[value]; });
    for (const ValueId value : followers) {
      if (leader != leaders.end() && is_on_gpu(value) && !has_gpu_[value])
        set_gpu(value, program_.values[*leader].gpu);
    }
  };
  for (const Op& op : program_.ops) follow(op.operands, op.results);
  for (OpId id = program_.op_count(); id-- > 0;) {
    const Op& op = program_.ops[id];
    follow(op.results, op.results);
    follow(op.results, op.operands);
    follow(op.operands, op.operands);
  }
}

Program Builder::finish() && {
  if (program_.gpu_count() > 1) infer_gpus();
  return std::move(program_);
}

std::vector<ValueId> Builder::add_values(const std::vector<Type>& types) {
  std::vector<ValueId> values;
  for (const Type& type : types)
    values.push_back(add_value(intern(type), fmt::format("added.{}", program_.values.size())));
  return values;
}

ValueId Builder::add_input(const std::string& name, const Type& type, Origin origin) {
  if (names_.contains(name)) fail("the program already has a value named '{}'", name);
  const ValueId input = add_value(intern(type), name);
  make_input(input, name, origin);
  return input;
}

void Builder::start_interface(std::string half) {
  program_.envelope.half = std::move(half);
  for (const ValueId input : program_.inputs) names_.erase(program_.values[input].name);
  program_.inputs.clear();
  program_.outputs.clear();
}

void Builder::make_input(ValueId value, const std::string& name, Origin origin) {
  names_.insert(name);
  program_.values[value].name = name;
  program_.values[value].origin = origin;
  program_.values[value].persistent = origin == Origin::State || origin == Origin::Parameter;
  program_.inputs.push_back(value);
}

void Builder::rename_last(ValueId added, ValueId value) {
  GRAPHOPT_ASSERT(program_.ops.back().results.at(0) == added);
  program_.ops.back().results[0] = value;
}

void Builder::append(Op op, const std::vector<ValueId>& operands) {
  op.operands = operands;
  append(std::move(op));
}

}  // namespace graphopt
