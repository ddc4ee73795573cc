#include "analysis/allowance.hpp"

#include <map>
#include <set>
#include <utility>

namespace graphopt {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

std::int64_t round_up(std::int64_t bytes, std::int64_t unit) { return (bytes + unit - 1) / unit * unit; }

/// Best fit over segments that are never given back, with the sizes that PyTorch's allocator has by default.
/// A free block merges only with neighbours in its own segment, which is what fragments memory.
class CachingAllocator {
 public:
  using Address = std::int64_t;
  struct Block {
    bool is_small = false;  ///< Small blocks have segments of their own.
    std::int64_t bytes = 0;
    Address address = 0;
    Address segment = 0;
    bool operator<(const Block& other) const {
      return std::tie(is_small, bytes, address) < std::tie(other.is_small, other.bytes, other.address);
    }
  };

  Block allocate(std::int64_t bytes) {
    bytes = round_up(bytes, 512);
    const bool is_small = bytes <= kMiB;
    const auto best = by_size_.lower_bound({is_small, bytes});
    Block block =
        best != by_size_.end() && best->is_small == is_small ? take(*best) : new_segment(bytes, is_small);
    if (const std::int64_t rest = block.bytes - bytes; rest > (is_small ? 0 : kMiB)) {
      block.bytes = bytes;
      free({is_small, rest, block.address + bytes, block.segment});
    }
    return block;
  }

  void free(Block block) {
    const auto next = by_address_.find(block.address + block.bytes);
    if (next != by_address_.end() && next->second.segment == block.segment)
      block.bytes += take(next->second).bytes;
    if (const auto after = by_address_.lower_bound(block.address); after != by_address_.begin()) {
      const Block previous = std::prev(after)->second;
      if (previous.segment == block.segment && previous.address + previous.bytes == block.address)
        block = {block.is_small, take(previous).bytes + block.bytes, previous.address, block.segment};
    }
    by_size_.insert(by_address_[block.address] = block);
  }

  std::int64_t reserved = 0;

 private:
  Block take(Block block) {
    by_size_.erase(block);
    by_address_.erase(block.address);
    return block;
  }

  Block new_segment(std::int64_t wanted, bool is_small) {
    const std::int64_t bytes = !is_small && wanted < 10 * kMiB ? 20 * kMiB : round_up(wanted, 2 * kMiB);
    const Address address = std::exchange(reserved, reserved + bytes);
    return {is_small, bytes, address, address};
  }

  std::set<Block> by_size_;  ///< The free blocks, as is the next.
  std::map<Address, Block> by_address_;
};

}  // namespace

// A step finds the cache as the last one left it, so it may need more than the first did.
std::int64_t simulate_reserved_bytes(const Program& program) {
  constexpr int kSteps = 3;
  CachingAllocator allocator;
  for (const ValueId input : program.inputs) {
    if (program.device_bytes_of(input) > 0) allocator.allocate(program.device_bytes_of(input));
  }
  const std::vector<LiveRange> ranges = find_live_ranges(program, infer_phases(program));
  for (int step = 0; step < kSteps; ++step) {
    std::multimap<OpId, CachingAllocator::Block> by_last_use;
    const auto free_before = [&](OpId op) {
      while (!by_last_use.empty() && by_last_use.begin()->first < op)
        allocator.free(by_last_use.extract(by_last_use.begin()).mapped());
    };
    for (const LiveRange& range : ranges) {
      free_before(range.defined_at);
      if (range.bytes > 0) by_last_use.emplace(range.last, allocator.allocate(range.bytes));
    }
    free_before(kNone);
  }
  return allocator.reserved;
}

Allowance Allowance::capped_for(std::int64_t gpu_bytes) const {
  return {std::min(context, gpu_bytes / 8), std::min(scratch, gpu_bytes / 12), allocator};
}

// A kernel's scratch is mostly a copy or two of an operand, in another layout or precision.
Allowance estimate_allowance(const Program& program, const Memory& memory) {
  std::int64_t largest = 0;
  for (ValueId value = 0; value < program.values.size(); ++value)
    largest = std::max(largest, program.device_bytes_of(value));
  const std::int64_t counted = memory.peak + memory.resident();
  return {.context = 1024 * kMiB,
          .scratch = 2 * largest + memory.peak / 32,
          .allocator = std::max<std::int64_t>(0, simulate_reserved_bytes(program) - counted)};
}

}  // namespace graphopt
