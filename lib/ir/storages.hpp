#pragma once

#include <cstdint>
#include <vector>

#include "ir/program.hpp"
#include "support/flat_lists.hpp"

namespace graphopt {

using StorageId = std::uint32_t;

/// One allocation. Views and in-place results share their operand's; a tuple has one for each member.
struct Storage {
  ValueId owner = kNone;    ///< The value that it was allocated for.
  OpId defined_at = kNone;  ///< The op that allocates it; kNone for an input.
  std::int64_t bytes = 0;
  bool on_host = false;
};

/// Alias analysis: the storages that each value refers to.
struct Storages {
  explicit Storages(const Program& program);

  /// Calls `visit(slot, storage)` for the storages of each value that `op` uses.
  template <typename Visit>
  void for_each_use(const Op& op, const Visit& visit) const {
    op.for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : of_value[value]) visit(slot, storage);
    });
  }

  /// Whether any storage of `value` is `marked`.
  [[nodiscard]] bool any_of(ValueId value, const std::vector<bool>& marked) const {
    return std::ranges::any_of(of_value[value], [&](StorageId storage) { return marked[storage]; });
  }

  std::vector<Storage> all;
  std::vector<OpId> last_read;  ///< By storage: the last op that reads its contents, or else `defined_at`.
  FlatLists of_value;
};

/// By storage: the ops that may write it, in order.
std::vector<std::vector<OpId>> find_writers(const Program& program, const Storages& storages);

/// Whether running `op` looks at the contents of the operand in `slot`. Packing only passes references on.
inline bool reads_contents(const Op& op, Slot slot) {
  return op.facts.kind != OpKind::Pack && op.facts.kind != OpKind::Unpack && op.facts.reads_contents(slot);
}

}  // namespace graphopt
