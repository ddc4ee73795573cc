#include "rewrite/synchronization.hpp"

namespace graphopt {
namespace {

using plan::Step;

bool is_plain_tensor(const Program& program, const plan::Problem& problem, ValueId id) {
  return program.type_of(id).is_tensor() && problem.tensors[id].materialized;
}

// For each op, the latest value so far that cannot exist before the forward pass is over: one that stands at
// the end of a longer chain of ops than any forward value.
std::vector<ValueId> find_anchors(const Program& program, const plan::Problem& problem,
                                  const plan::Schedule& schedule) {
  std::vector<std::uint32_t> depth(program.values.size());
  std::uint32_t forward_depth = 0;
  std::vector<ValueId> anchors(program.ops.size());
  ValueId anchor = kNone;
  for (const auto [kind, id] : schedule) {
    if (kind != Step::Kind::Run) continue;
    const Op& op = program.ops[id];
    std::uint32_t deepest = 0;
    op.for_each_use([&](Slot /*slot*/, ValueId value) { deepest = std::max(deepest, depth[value]); });
    for (const ValueId result : op.results) depth[result] = deepest + 1;
    const auto tensor = std::ranges::find_if(
        op.results, [&](ValueId result) { return is_plain_tensor(program, problem, result); });
    const bool is_late = deepest >= forward_depth && !op.is_declaration() && !op.metadata.recomputed &&
                         op.facts.kind != OpKind::Fence;
    if (is_late && tensor != op.results.end()) anchor = op.metadata.mesh.empty() ? *tensor : kNone;
    if (id < problem.backward_begin) forward_depth = std::max(forward_depth, deepest);
    anchors[id] = anchor;
  }
  return anchors;
}

// The largest activation that the node reads, or failing that an input.
ValueId pick_operand(const Program& program, const plan::Problem& problem, const plan::Node& node) {
  const auto merit = [&](ValueId id) {
    const plan::Tensor& tensor = problem.tensors[id];
    return std::tuple(!tensor.resident, !program.values[id].persistent, tensor.bytes);
  };
  ValueId best = kNone;
  for (const plan::Read read : node.replay.reads) {
    if (!is_plain_tensor(program, problem, read.tensor) || problem.is_small_constant(read.tensor)) continue;
    if (best == kNone || merit(read.tensor) > merit(best)) best = read.tensor;
  }
  return best;
}

}  // namespace

std::vector<Fence> place_fences(const Program& program, const plan::Problem& problem,
                                const plan::Schedule& schedule, bool fence_host_copies) {
  const std::vector<ValueId> anchors = find_anchors(program, problem, schedule);
  std::vector<Fence> fences;
  Fence fence;
  // For each tensor, the run in which it was last held back, and the run in which it was last made.
  std::vector<std::size_t> held_in(program.values.size(), 0);
  std::vector<std::size_t> made_in(program.values.size(), 0);
  for (std::size_t at = 0; at < schedule.size(); ++at) {
    const Step step = schedule[at];
    if (step.kind == Step::Kind::Run) {
      if (fence.anchor != kNone && !(fence.tensors.empty() && fence.host_copies.empty()))
        fences.push_back(fence);
      fence = {.step = at + 1, .anchor = anchors[step.id]};
    } else if (step.kind == Step::Kind::Offload || step.kind == Step::Kind::Wait) {
      fence.step = at + 1;
    } else if (step.kind == Step::Kind::Fetch) {
      if (fence_host_copies) fence.host_copies.push_back(step.id);
      held_in[step.id] = made_in[step.id] = fence.step;
    } else {
      const plan::Node& node = problem.nodes[step.id];
      bool held = std::ranges::any_of(node.replay.reads,
                                      [&](plan::Read read) { return held_in[read.tensor] == fence.step; });
      const ValueId operand =
          held || !program.ops[step.id].metadata.mesh.empty() ? kNone : pick_operand(program, problem, node);
      if (operand != kNone && made_in[operand] != fence.step) {
        fence.tensors.push_back(operand);
        held_in[operand] = fence.step;
        held = true;
      }
      for (const ValueId result : node.results) {
        made_in[result] = fence.step;
        if (held) held_in[result] = fence.step;
      }
    }
  }
  return fences;
}

}  // namespace graphopt
