#pragma once

// What a planner sees of a program: sizes, costs and constraints, and nothing of any framework.
// Tensors and nodes have the ids of the program's values and ops.

#include <cstdint>
#include <vector>

#include "ir/facts.hpp"
#include "ir/ids.hpp"

namespace graphopt::plan {

struct Tensor {
  std::int64_t bytes = 0;  ///< Of the storage that keeping it holds on to.
  OpId producer = kNone;   ///< kNone for an input.
  ValueId base = kNone;    ///< The operand whose storage it shares.
  bool is_view = false;    ///< It shares storage without having written it, so it goes where its base goes.
  bool resident = false;   ///< Its storage is not device memory of this step's: an input's, or the host's.
  bool is_output = false;
  bool pinned = false;      ///< Every reader must get the original.
  bool stale = false;       ///< It is overwritten during the forward pass.
  bool replayable = false;  ///< Replaying its producer yields it.
  bool tangible = false;    ///< It is certain to be allocated as its type says.
  bool copyable = false;    ///< It is a plain tensor that can travel to the host and back.
  bool saved = false;       ///< An op after the forward pass reads it.

  [[nodiscard]] bool owns_storage() const { return !is_view && !resident; }
};

struct Read {
  ValueId tensor = kNone;
  OpId intact_until = kNone;  ///< The first op, from the reader on, that overwrites it.
};

struct Node {
  std::vector<Read> reads;  ///< Operands whose contents it needs, with tuples opened.
  std::vector<ValueId> results;
  double seconds = 0;
  Fusion fusion = Fusion::Other;
  bool is_random = false;

  /// Running it again, or doing what has the same results. Random ops are replayed from a mask or a saved
  /// state, and running statistics do not move.
  struct Replay {
    bool possible = false;
    std::vector<Read> reads;
    double seconds = 0;
    std::int64_t scratch_bytes = 0;  ///< Of what it allocates besides its results.
    std::int64_t state_bytes = 0;    ///< Of the generator state that the first run would save for it.
  } replay;
};

/// What a planner that reorders nodes has to know of one, beyond what it reads.
struct Ties {
  std::vector<OpId> needs;      ///< The nodes that define its operands, whether it reads those or not.
  std::vector<ValueId> shapes;  ///< Operands of which it needs only the shape.
  std::vector<OpId> after;      ///< Nodes that it must follow, because of a write or an effect.
  enum class Role : std::uint8_t { Computes, DeclaresInput, Packs } role = Role::Computes;
};

struct Problem {
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;
  OpId backward_begin = 0;
  std::vector<Ties> ties;  ///< By node; only in a problem that is posed for search.

  [[nodiscard]] OpId node_count() const { return static_cast<OpId>(nodes.size()); }

  /// The tensor that a chain of views starts from.
  [[nodiscard]] ValueId owner(ValueId tensor) const {
    while (tensors[tensor].is_view) tensor = tensors[tensor].base;
    return tensor;
  }

  /// A few bytes made from nothing, which are not worth a clone.
  [[nodiscard]] bool is_small_constant(ValueId tensor) const {
    constexpr std::int64_t kSmall = 256;
    const Tensor& entry = tensors[tensor];
    return entry.bytes <= kSmall && entry.producer != kNone && nodes[entry.producer].reads.empty();
  }
};

}  // namespace graphopt::plan
