#include "analysis/allowance.hpp"

#include <map>
#include <set>

namespace graphopt {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

std::int64_t round_up(std::int64_t bytes, std::int64_t unit) { return (bytes + unit - 1) / unit * unit; }

/// Best fit over segments that are never given back, with the sizes that PyTorch's allocator has by default.
/// A free block merges only with neighbours in its own segment, which is what strands memory.
class CachingAllocator {
 public:
  using Address = std::int64_t;

  Address allocate(std::int64_t bytes) {
    bytes = round_up(bytes, 512);
    const bool is_small = bytes <= kMiB;
    const auto best = pool(is_small).lower_bound({bytes, 0});
    const Address address = best == pool(is_small).end() ? add_segment(bytes, is_small) : best->second;
    Block& block = blocks_.at(address);
    pool(is_small).erase({block.bytes, address});
    block.is_free = false;
    if (const std::int64_t rest = block.bytes - bytes; rest > (is_small ? 0 : kMiB)) {
      block.bytes = bytes;
      add_free_block(address + bytes, {rest, block.segment, is_small});
    }
    return address;
  }

  void free(Address address) {
    auto entry = blocks_.find(address);
    Block block = entry->second;
    entry = blocks_.erase(entry);
    const auto can_merge = [&](const Block& other) {
      return other.is_free && other.segment == block.segment;
    };
    const auto absorb = [&](auto other) {
      pool(block.is_small).erase({other->second.bytes, other->first});
      block.bytes += other->second.bytes;
      address = std::min(address, other->first);
      return blocks_.erase(other);
    };
    if (entry != blocks_.end() && can_merge(entry->second)) entry = absorb(entry);
    if (entry != blocks_.begin() && can_merge(std::prev(entry)->second)) absorb(std::prev(entry));
    add_free_block(address, block);
  }

  [[nodiscard]] std::int64_t reserved() const { return reserved_; }

 private:
  struct Block {
    std::int64_t bytes = 0;
    Address segment = 0;
    bool is_small = false;
    bool is_free = true;
  };
  using Pool = std::set<std::pair<std::int64_t, Address>>;  ///< Free blocks by size.

  Pool& pool(bool is_small) { return is_small ? small_ : large_; }

  void add_free_block(Address address, Block block) {
    block.is_free = true;
    blocks_[address] = block;
    pool(block.is_small).emplace(block.bytes, address);
  }

  Address add_segment(std::int64_t wanted, bool is_small) {
    const std::int64_t bytes = !is_small && wanted < 10 * kMiB ? 20 * kMiB : round_up(wanted, 2 * kMiB);
    const Address address = reserved_;
    reserved_ += bytes;
    add_free_block(address, {bytes, address, is_small});
    return address;
  }

  std::map<Address, Block> blocks_;
  Pool small_;
  Pool large_;
  std::int64_t reserved_ = 0;
};

}  // namespace

// A step finds the cache as the last one left it, so it may need more than the first did.
std::int64_t simulate_reserved_bytes(const Program& program) {
  constexpr int kSteps = 3;
  CachingAllocator allocator;
  for (const ValueId input : program.inputs) {
    if (program.device_bytes_of(input) > 0) allocator.allocate(program.device_bytes_of(input));
  }
  const std::vector<LiveRange> lives =
      find_live_ranges(program, infer_phases(program));  // in the order of their births
  for (int step = 0; step < kSteps; ++step) {
    std::multimap<OpId, CachingAllocator::Address> by_last_use;
    const auto free_before = [&](OpId op) {
      while (!by_last_use.empty() && by_last_use.begin()->first < op)
        allocator.free(by_last_use.extract(by_last_use.begin()).mapped());
    };
    for (const LiveRange& life : lives) {
      free_before(life.born);
      if (life.bytes > 0) by_last_use.emplace(life.last, allocator.allocate(life.bytes));
    }
    free_before(kNone);
  }
  return allocator.reserved();
}

// A kernel's scratch is mostly a copy or two of an operand, in another layout or precision. The shares of the
// card keep these two estimates from crowding out the step itself.
Allowance estimate_allowance(const Program& program, const Memory& memory, std::int64_t card_bytes) {
  std::int64_t largest = 0;
  for (ValueId value = 0; value < program.values.size(); ++value)
    largest = std::max(largest, program.device_bytes_of(value));
  const std::int64_t counted = memory.peak + memory.resident();
  return {.context = std::min(1024 * kMiB, card_bytes / 8),
          .scratch = std::min(2 * largest + memory.peak / 32, card_bytes / 12),
          .allocator = std::max<std::int64_t>(0, simulate_reserved_bytes(program) - counted)};
}

}  // namespace graphopt
