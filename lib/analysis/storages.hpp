#pragma once

#include <cstdint>
#include <vector>

#include "ir/program.hpp"
#include "support/flat_lists.hpp"

namespace graphopt {

using StorageId = std::uint32_t;

/// One allocation. Views and in-place results share their operand's; a tuple has one for each member.
struct Storage {
  ValueId owner = kNone;  ///< The value that it was allocated for.
  OpId born = kNone;      ///< kNone for an input.
  std::int64_t bytes = 0;
  bool on_host = false;
};

struct Storages {
  explicit Storages(const Program& program);

  std::vector<Storage> all;
  FlatLists of_value;
};

/// Whether running `op` looks at the contents of the operand in `slot`. Packing only passes references on.
inline bool reads_contents(const Op& op, Slot slot) {
  return op.facts.kind != OpKind::Pack && op.facts.kind != OpKind::Unpack && op.facts.reads_contents(slot);
}

}  // namespace graphopt
