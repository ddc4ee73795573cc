#pragma once

// What a planner sees of a program: sizes, costs and constraints, and nothing of any framework.
// Tensors and nodes have the ids of the program's values and ops.

#include <cstdint>
#include <vector>

#include "ir/facts.hpp"
#include "ir/ids.hpp"

namespace graphopt::plan {

inline constexpr std::int64_t kSmallBytes = 256;

struct Tensor {
  std::int64_t bytes = 0;   ///< Of its storage.
  OpId producer = kNone;    ///< kNone for an input.
  ValueId base = kNone;     ///< The operand whose storage it shares: as a view, or as an in-place result.
  ValueId owner = kNone;    ///< Itself, or for a view the tensor that its chain of views starts from.
  OpId last_write = kNone;  ///< The end of its in-place chain, if it is overwritten. Not set if it is pinned.
  bool is_view = false;
  bool resident = false;  ///< Its storage is not device memory of this step's: an input's, or the host's.
  bool is_output = false;
  bool pinned = false;        ///< Every reader must get the original, never a copy.
  bool replayable = false;    ///< Replaying its producer yields it.
  bool materialized = false;  ///< It is certain to be allocated as its type says.
  bool copyable = false;      ///< It is a plain tensor that can travel to the host and back.
  bool saved = false;         ///< It is made in the forward pass, and it or a view of it is read after it.

  [[nodiscard]] bool owns_storage() const { return !is_view && !resident; }
  [[nodiscard]] bool overwritten() const { return last_write != kNone; }
};

struct Read {
  ValueId tensor = kNone;
  OpId intact_until = kNone;  ///< The first op, from the reader on, that overwrites it.
};

/// What is streamed from or to an input that is kept off the device. It runs beside the kernels.
struct LinkBytes {
  std::int64_t fetched = 0;
  std::int64_t stored = 0;
};

struct Node {
  enum class Role : std::uint8_t { Computes, DeclaresInput, Packs } role = Role::Computes;
  std::vector<Read> reads;  ///< Operands whose contents it needs, with tuples opened.
  std::vector<ValueId> results;
  double seconds = 0;
  std::int64_t scratch_bytes = 0;  ///< What its kernel holds while it runs.
  LinkBytes link;
  Fusion fusion = Fusion::Other;
  bool is_random = false;

  /// Running it again, or doing what has the same results. Random ops are replayed from a mask or a saved
  /// state, and running statistics do not move.
  struct Replay {
    bool possible = false;
    std::vector<Read> reads;
    double seconds = 0;
    std::int64_t scratch_bytes = 0;  ///< Of the values that it makes besides its results.
    std::int64_t state_bytes = 0;    ///< Of the generator state that the first run would save for it.
  } replay;
};

/// What orders a node, beyond the tensors whose contents it reads.
struct Dependencies {
  std::vector<OpId> producers;  ///< Of all its operands.
  std::vector<ValueId> shapes;  ///< Operands of which it needs only the shape.
  std::vector<OpId> after;  ///< Control dependencies: nodes that it follows because of a write or an effect.
};

/// Whether a planner may move the original nodes.
enum class Ordering : std::uint8_t { Fixed, Free };

struct Problem {
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;
  std::vector<Dependencies> dependencies;  ///< By node. Each is empty if the ordering is fixed.
  OpId backward_begin = 0;
  Ordering ordering = Ordering::Fixed;

  [[nodiscard]] OpId node_count() const { return static_cast<OpId>(nodes.size()); }
  [[nodiscard]] ValueId owner(ValueId tensor) const { return tensors[tensor].owner; }

  /// A few bytes made from nothing, which are not worth a clone.
  [[nodiscard]] bool is_small_constant(ValueId tensor) const {
    const Tensor& entry = tensors[tensor];
    return entry.bytes <= kSmallBytes && entry.producer != kNone && nodes[entry.producer].reads.empty();
  }
};

}  // namespace graphopt::plan
