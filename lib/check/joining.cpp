#include <map>

#include "check/proof.hpp"
#include "frameworks/prepare.hpp"
#include "ir/builder.hpp"

namespace graphopt::check {

// PIR declares inputs and outputs by ops. Those of the halves are reused, with the outputs' moved to the end.
Program join_programs(const Program& first, const Program& second, const Program& like) {
  Builder builder(first);
  builder.start_interface("");
  std::map<std::string, ValueId> by_name;
  std::map<std::string, Op> output_ops;
  auto declared = first.outputs.begin();
  const auto append = [&](Op op) {
    if (op.facts.effect != Effect::Output) return builder.append(std::move(op));
    output_ops[declared++->name] = std::move(op);
  };
  for (const ValueId input : first.inputs) builder.keep_input(by_name[first.values[input].name] = input);
  for (const Output& output : first.outputs) by_name[output.name] = output.value;
  std::ranges::for_each(first.ops, append);

  std::vector<ValueId> renamed(second.values.size(), kNone);
  for (const ValueId input : second.inputs) {
    const Value& value = second.values[input];
    const auto known = by_name.find(value.name);
    renamed[input] = known != by_name.end()
                         ? known->second
                         : builder.add_input(value.name, second.type_of(input), value.origin);
  }
  declared = second.outputs.begin();
  std::vector<Op> ops = second.ops;
  std::stable_partition(ops.begin(), ops.end(),
                        [](const Op& op) { return op.facts.effect == Effect::Input; });
  for (Op& op : ops) {
    if (op.facts.effect == Effect::Input && by_name.contains(second.values[op.results[0]].name)) continue;
    for (auto* values : {&op.operands, &op.captured, &op.results}) {
      for (ValueId& value : *values) {
        if (value == kNone) continue;
        if (renamed[value] == kNone) {
          renamed[value] =
              builder.add_value(builder.intern(second.type_of(value)), "second." + second.label(value));
          builder.value(renamed[value]).placement = second.values[value].placement;
          builder.set_gpu(renamed[value], second.values[value].gpu);
        }
        value = renamed[value];
      }
    }
    append(std::move(op));
  }
  for (const Output& output : second.outputs) by_name[output.name] = renamed[output.value];
  for (const Output& output : like.outputs) {
    if (by_name.contains(output.name)) builder.add_output(output.name, by_name.at(output.name));
    if (auto op = output_ops.extract(output.name)) builder.append(std::move(op.mapped()));
  }
  return finish_rewrite(std::move(builder));
}

}  // namespace graphopt::check
