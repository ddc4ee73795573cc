#include "runtime/buffer_assignment.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

namespace graphopt::runtime {
namespace {

std::int64_t peak_live_bytes(const std::vector<BufferInterval>& intervals) {
  std::map<std::uint32_t, std::int64_t> changes;
  for (const BufferInterval& interval : intervals) {
    changes[interval.first] += interval.bytes;
    changes[interval.last + 1] -= interval.bytes;
  }
  std::int64_t live = 0;
  std::int64_t most = 0;
  for (const auto& [op, change] : changes) most = std::max(most, live += change);
  return most;
}

/// First fit: puts each buffer in turn at the lowest offset that is free throughout its interval.
std::int64_t first_fit(std::vector<BufferInterval>& intervals, const std::vector<std::size_t>& order) {
  std::vector<BufferInterval> placed;  // by offset
  placed.reserve(intervals.size());
  std::int64_t top = 0;
  for (const std::size_t i : order) {
    BufferInterval& interval = intervals[i];
    interval.offset = 0;
    for (const BufferInterval& other : placed) {
      if (other.offset >= interval.offset + interval.bytes) break;
      if (other.first <= interval.last && interval.first <= other.last)
        interval.offset = std::max(interval.offset, other.offset + other.bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, interval.offset, {}, &BufferInterval::offset), interval);
    top = std::max(top, interval.offset + interval.bytes);
  }
  return top;
}

std::vector<BufferInterval> find_intervals(const Executable& executable, const std::vector<Command>& work) {
  constexpr std::int64_t kAlignment = 64;
  std::vector<BufferInterval> intervals;
  for (const Buffer& buffer : executable.buffers)
    intervals.push_back({(buffer.bytes + kAlignment - 1) / kAlignment * kAlignment});
  const auto use = [&](OpId op, BufferId buffer) {
    intervals[buffer].first = std::min(intervals[buffer].first, op);
    intervals[buffer].last = std::max(intervals[buffer].last, op);
  };
  for (const Command& command : work) {
    if (command.kind == Command::Kind::Launch) {
      for (const View& view : executable.kernels[command.id].views) use(command.op, view.buffer);
    } else {
      use(command.op, command.id);
      if (command.kind == Command::Kind::Copy) use(command.op, command.from);
    }
  }
  return intervals;
}

}  // namespace

// Squeaky-wheel optimisation of the order for first fit, from three starts: by size, by length, and by both.
// Each round raises the priority of the buffers that ended above the lower bound.
std::int64_t lay_out_arena(std::vector<BufferInterval>& intervals) {
  const std::int64_t lower_bound = peak_live_bytes(intervals);
  const std::size_t rounds =
      std::clamp<std::size_t>(200'000'000 / (intervals.size() * intervals.size() + 1), 1, 300);
  std::vector<BufferInterval> trial = intervals;
  std::int64_t best = std::numeric_limits<std::int64_t>::max();
  for (int start = 0; start < 3; ++start) {
    std::vector<double> priority;
    for (const BufferInterval& interval : intervals) {
      const double length = interval.last - interval.first + 1;
      const auto bytes = static_cast<double>(interval.bytes);
      priority.push_back(start == 0 ? bytes * (1 + 1e-9 * length) : (start == 1 ? length : length * bytes));
    }
    std::vector<std::size_t> order(intervals.size());
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t round = 0; round < rounds && best - lower_bound / 100 > lower_bound; ++round) {
      std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return priority[i]; });
      if (const std::int64_t top = first_fit(trial, order); top < best) {
        best = top;
        intervals = trial;
      }
      for (std::size_t i = 0; i < trial.size(); ++i)
        priority[i] *= trial[i].offset + trial[i].bytes > lower_bound + lower_bound / 100 ? 1.3 : 1;
    }
  }
  return best;
}

// Resident buffers lie end to end, and so does each op's scratch. The other two regions are packed.
std::vector<BufferInterval> assign_buffers(Executable& executable, const std::vector<Command>& work) {
  std::vector<BufferInterval> intervals = find_intervals(executable, work);
  executable.offsets.resize(intervals.size());
  for (const Region region : {Region::Resident, Region::Arena, Region::Scratch, Region::Host}) {
    std::vector<BufferId> ids;
    std::vector<BufferInterval> packed;
    std::int64_t& size = executable.sizes.at(static_cast<std::size_t>(region));
    std::int64_t next = 0;
    OpId op = kNone;
    for (BufferId id = 0; id < intervals.size(); ++id) {
      if (executable.buffers[id].region != region ||
          (region != Region::Resident && intervals[id].first == kNone))
        continue;
      if (region == Region::Arena || region == Region::Host) {
        ids.push_back(id);
        packed.push_back(intervals[id]);
        continue;
      }
      if (region == Region::Scratch && std::exchange(op, intervals[id].first) != intervals[id].first)
        next = 0;
      executable.offsets[id] = next;
      size = std::max(size, next += intervals[id].bytes);
    }
    if (!packed.empty()) size = lay_out_arena(packed);
    for (std::size_t i = 0; i < ids.size(); ++i) executable.offsets[ids[i]] = packed[i].offset;
  }
  return intervals;
}

}  // namespace graphopt::runtime
