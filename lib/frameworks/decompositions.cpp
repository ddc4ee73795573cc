#include "frameworks/decompositions.hpp"

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {

Program decompose_for_tiling(const Program& program, bool draws_masks_apart, std::set<std::string>* assumes) {
  const std::vector<OpId> producers = program.producers();
  Builder builder(program);
  for (const Op& op : program.ops) {
    const OpRecord* record =
        op.facts.effect == Effect::Unknown ? nullptr : framework_of(program).ops.match(op);
    const bool is_wanted = op.facts.effect == Effect::Pure || draws_masks_apart;
    builder.set_metadata(op.metadata);
    const ValueId first = builder.next_value();
    if (record == nullptr || record->decompose.append == nullptr || !is_wanted ||
        !record->decompose.append(builder, {program, producers, op, *record})) {
      builder.append(op);
      continue;
    }
    if (!op.results.empty()) builder.derive_from(op.results[0], first);
    if (assumes != nullptr) assumes->emplace(record->decompose.identity);
  }
  return finish_rewrite(std::move(builder));
}

}  // namespace graphopt
