#include "plan/schedule.hpp"

#include <algorithm>

namespace graphopt::plan {
namespace {

// For each forward node, the last op that might ask for a replay of it.
std::vector<OpId> find_horizons(const Problem& problem, const Decisions& wishes) {
  std::vector<OpId> horizon(problem.nodes.size(), 0);
  for (OpId id = problem.node_count(); id-- > 0;) {
    const bool is_forward = id < problem.backward_begin;
    const Node& node = problem.nodes[id];
    for (const Read read : is_forward ? node.replay.reads : node.reads) {
      const Tensor& tensor = problem.tensors[read.tensor];
      if (tensor.pinned || !(wishes[read.tensor] == Decision::Recompute || tensor.stale || tensor.is_view))
        continue;
      horizon[tensor.producer] = std::max(horizon[tensor.producer], is_forward ? horizon[id] : id);
    }
  }
  return horizon;
}

Decision grant(const Tensor& tensor, Decision wish, bool can_replay, const Decisions& settled) {
  if (tensor.pinned) return Decision::Keep;
  // An overwritten tensor cannot be kept, so whoever needs it again has to recompute it.
  const bool follows_base = tensor.is_view && settled[tensor.base] != Decision::Keep;
  if (tensor.stale || follows_base)
    return can_replay && tensor.replayable ? Decision::Recompute : Decision::Keep;
  if (wish == Decision::Offload) return tensor.copyable ? Decision::Offload : Decision::Keep;
  return can_replay && tensor.replayable && !tensor.is_view ? wish : Decision::Keep;
}

Decisions settle(const Problem& problem, const Decisions& wishes) {
  const std::vector<OpId> horizon = find_horizons(problem, wishes);
  Decisions settled(wishes.size(), Decision::Keep);
  for (OpId id = 0; id < problem.backward_begin; ++id) {
    const Node& node = problem.nodes[id];
    const bool can_replay =
        node.replay.possible && std::ranges::all_of(node.replay.reads, [&](Read read) {
          return settled[read.tensor] == Decision::Recompute ||
                 (read.intact_until >= horizon[id] && read.intact_until >= problem.backward_begin);
        });
    for (const ValueId result : node.results)
      settled[result] = grant(problem.tensors[result], wishes[result], can_replay, settled);
  }
  return settled;
}

class Scheduler {
 public:
  Scheduler(const Problem& problem, Decisions decisions)
      : problem_(problem),
        decisions_(std::move(decisions)),
        at_hand_(decisions_.size()),
        fetched_(decisions_.size()),
        replayed_for_(problem.nodes.size(), kNone) {
    for (ValueId tensor = 0; tensor < decisions_.size(); ++tensor)
      at_hand_[tensor] = decisions_[tensor] == Decision::Keep;
  }

  Schedule run() && {
    for (OpId id = problem_.backward_begin; id < problem_.node_count(); ++id) {
      provide_operands(id);
      backward_.push_back({Step::Kind::Run, id});
    }
    Schedule schedule;
    schedule.reserve(problem_.backward_begin + backward_.size());
    for (OpId id = 0; id < problem_.backward_begin; ++id) {
      schedule.push_back({Step::Kind::Run, id});
      for (const ValueId result : problem_.nodes[id].results) {
        if (fetched_[result]) schedule.push_back({Step::Kind::Offload, result});
      }
    }
    schedule.insert(schedule.end(), backward_.begin(), backward_.end());
    return schedule;
  }

 private:
  void provide_operands(OpId reader) {
    replays_.clear();
    wanted_ = problem_.nodes[reader].reads;
    while (!wanted_.empty()) {
      const ValueId tensor = wanted_.back().tensor;
      wanted_.pop_back();
      if (at_hand_[tensor]) continue;
      const OpId producer = problem_.tensors[tensor].producer;
      if (decisions_[tensor] == Decision::Offload) {
        backward_.push_back({Step::Kind::Fetch, tensor});
        at_hand_[tensor] = fetched_[tensor] = true;
      } else if (replayed_for_[producer] != reader) {
        replayed_for_[producer] = reader;
        replays_.push_back(producer);
        const std::vector<Read>& reads = problem_.nodes[producer].replay.reads;
        wanted_.insert(wanted_.end(), reads.begin(), reads.end());
      }
    }
    // In their first order, so that a replayed write comes after the replayed readers of what it overwrites.
    std::ranges::sort(replays_);
    for (const OpId id : replays_) {
      backward_.push_back({Step::Kind::Replay, id});
      for (const ValueId result : problem_.nodes[id].results) {
        if (decisions_[result] == Decision::Recompute && !problem_.tensors[result].stale)
          at_hand_[result] = true;
      }
    }
  }

  const Problem& problem_;
  Decisions decisions_;
  std::vector<bool> at_hand_;
  std::vector<bool> fetched_;
  std::vector<OpId> replayed_for_;
  std::vector<Read> wanted_;
  std::vector<OpId> replays_;
  Schedule backward_;
};

}  // namespace

Schedule make_schedule(const Problem& problem, const Decisions& wishes) {
  return Scheduler(problem, settle(problem, wishes)).run();
}

std::size_t count_steps(const Schedule& schedule, Step::Kind kind) {
  return static_cast<std::size_t>(std::ranges::count(schedule, kind, &Step::kind));
}

}  // namespace graphopt::plan
