#include "plan/simulate.hpp"

#include <algorithm>

namespace graphopt::plan {
namespace {

class Simulator {
 public:
  Simulator(const Problem& problem, const Schedule& schedule)
      : problem_(problem),
        latest_(problem.tensors.size(), kNone),
        end_(static_cast<std::uint32_t>(schedule.size())) {
    buffers_.reserve(schedule.size());
    for (; now_ < end_; ++now_) take(schedule[now_]);
  }

  [[nodiscard]] Outcome outcome() const {
    std::vector<std::int64_t> change(end_ + 2);
    for (const Buffer& buffer : buffers_) {
      change[buffer.born] += buffer.bytes;
      change[buffer.last_read + 1] -= buffer.bytes;
    }
    Outcome outcome{.seconds = seconds_};
    std::int64_t live = 0;
    for (const std::int64_t bytes : change) outcome.peak = std::max(outcome.peak, live += bytes);
    return outcome;
  }

 private:
  struct Buffer {
    std::int64_t bytes;
    std::uint32_t born;
    std::uint32_t last_read;
  };

  void take(Step step) {
    if (step.kind == Step::Kind::Offload || step.kind == Step::Kind::Wait) {
      use(step.id, now_);
    } else if (step.kind == Step::Kind::Fetch) {
      latest_[step.id] = allocate(problem_.tensors[step.id].bytes);
    } else {
      compute(problem_.nodes[step.id], step.kind == Step::Kind::Replay);
    }
  }

  void compute(const Node& node, bool again) {
    seconds_ += again ? node.replay.seconds : node.seconds;
    for (const Read read : again ? node.replay.reads : node.reads) use(read.tensor, now_);
    if (again && node.replay.scratch_bytes > 0) allocate(node.replay.scratch_bytes);
    for (const ValueId result : node.results) {
      const Tensor& tensor = problem_.tensors[result];
      if (tensor.resident || (again && !tensor.replayable)) continue;
      latest_[result] = tensor.base == kNone ? allocate(tensor.bytes) : latest_[tensor.base];
      if (tensor.is_output) use(result, end_);
    }
  }

  std::uint32_t allocate(std::int64_t bytes) {
    buffers_.push_back({bytes, now_, now_});
    return static_cast<std::uint32_t>(buffers_.size() - 1);
  }

  void use(ValueId tensor, std::uint32_t when) {
    if (latest_[tensor] == kNone) return;
    std::uint32_t& last_read = buffers_[latest_[tensor]].last_read;
    last_read = std::max(last_read, when);
  }

  const Problem& problem_;
  std::vector<Buffer> buffers_;
  std::vector<std::uint32_t> latest_;  ///< Each tensor's buffer.
  std::uint32_t now_ = 0;
  std::uint32_t end_;
  double seconds_ = 0;
};

}  // namespace

Outcome simulate(const Problem& problem, const Schedule& schedule) {
  return Simulator(problem, schedule).outcome();
}

Candidate keep_tail(const Problem& problem, Candidate candidate) {
  const std::int64_t peak = candidate.outcome.peak;
  // Bisects for the first node from which on everything can be kept.
  for (OpId low = 0, high = problem.backward_begin; high - low > problem.backward_begin / 512;) {
    const OpId middle = low + (high - low) / 2;
    Decisions decisions = candidate.decisions;
    for (OpId id = middle; id < high; ++id) {
      for (const ValueId result : problem.nodes[id].results) decisions[result] = Decision::Keep;
    }
    Candidate trial(problem, std::move(decisions));
    if (trial.outcome.peak <= peak) {
      candidate = std::move(trial);
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return candidate;
}

}  // namespace graphopt::plan
