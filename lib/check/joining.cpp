#include "check/joining.hpp"

#include <map>

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt::check {

Program join_programs(const Program& first, const Program& second, const Program& like) {
  Builder builder(first);
  builder.start_interface("");
  std::map<std::string, ValueId> by_name;
  for (const ValueId input : first.inputs) builder.keep_input(by_name[first.values[input].name] = input);
  for (const Output& output : first.outputs) by_name[output.name] = output.value;
  for (const Op& op : first.ops) {
    if (op.facts.effect != Effect::Output) builder.append(op);
  }

  const Framework& framework = framework_of(first);
  std::vector<ValueId> renamed(second.values.size(), kNone);
  for (const ValueId input : second.inputs) {
    const Value& value = second.values[input];
    const auto [known, is_new] = by_name.try_emplace(value.name);
    if (is_new)
      framework.declare_input(
          builder, known->second = builder.add_input(value.name, second.type_of(input), value.origin));
    renamed[input] = known->second;
  }
  for (Op op : second.ops) {
    if (op.is_declaration()) continue;
    for (auto* uses : {&op.operands, &op.captured}) {
      for (ValueId& value : *uses) value = value == kNone ? kNone : renamed[value];
    }
    for (ValueId& result : op.results)
      result = renamed[result] =
          builder.add_value(builder.intern(second.type_of(result)), "second." + second.label(result));
    builder.append(std::move(op));
  }
  for (const Output& output : second.outputs) by_name[output.name] = renamed[output.value];
  for (const Output& output : like.outputs) {
    if (const auto found = by_name.find(output.name); found != by_name.end())
      framework.declare_output(builder, found->second, output.name);
  }
  Program joined = std::move(builder).finish();
  prepare(joined);
  return joined;
}

}  // namespace graphopt::check
