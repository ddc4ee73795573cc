#include "analysis/stats.hpp"

#include <set>

#include "support/text.hpp"

namespace graphopt {

Stats gather_stats(const Program& program, const Device& device) {
  const Phases phases = infer_phases(program);
  Stats stats{.memory = measure_memory(program, phases),
              .cost = cost_of(program, device),
              .hardware = device.preset,
              .exchange = measure_traffic(program, device),
              .dims = program.bindings,
              .unbound = program.unbound,
              .unbounded = program.unbounded};
  if (stats.memory.peak_op != kNone) stats.peak_place = program.place(stats.memory.peak_op);
  if (program.dialect == Dialect::Paddle) stats.late_peak = peak_with_late_frees(program);
  std::set<std::string> unknown;
  std::set<std::int64_t> segments;
  bool has_clones = false;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.is_declaration()) continue;
    ++stats.ops;
    if (op.metadata.segment) segments.insert(*op.metadata.segment);
    has_clones |= op.metadata.recomputed;
    ++stats.in_phase.at(static_cast<std::size_t>(phases.of_op[id]));
    if (op.facts.effect == Effect::Unknown && op.nested_ops.empty()) unknown.insert(op.name);
  }
  stats.unknown_ops.assign(unknown.begin(), unknown.end());
  stats.unapplied_segments = has_clones ? 0 : segments.size();
  return stats;
}

std::string describe_unbounded(const std::vector<std::string>& places) {
  return fmt::format("no bound is known for the memory of {}", join_some(places, 3));
}

}  // namespace graphopt
