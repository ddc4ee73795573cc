#pragma once

// A program as tiling sees it: which ops can be cut, who reads what, and what else orders them.

#include "frameworks/tile_cuts.hpp"

namespace graphopt::tiling {

/// How the tiles of a region divide one tensor. Index i of the region's axis is index i + `shift` of the cut.
/// The two differ beyond a slice along that axis, as when each token predicts the next one's label.
struct Position {
  Cut cut;
  std::int64_t shift = 0;
  bool operator==(const Position&) const = default;
};

/// By place of an op. An operand without a position is read whole, and a result without one is a sum.
using Positions = std::vector<std::optional<Position>>;

struct Dataflow {
  /// The ops that define `kept_whole` are not cut.
  Dataflow(Program prepared, const std::vector<ValueId>& kept_whole);

  /// Of all the op's tensors, if that at `place` has this position. Nothing if the op cannot be cut so.
  [[nodiscard]] std::optional<Positions> propagate(OpId op, TensorIndex place,
                                                   const Position& position) const;

  /// Null if the op cannot be cut.
  [[nodiscard]] const TilingRule* rule(OpId op) const {
    return op == kNone || !rules[op] ? nullptr : &rules[op].value();
  }

  // A tile of these is made wherever one is read, so they belong to no loop.
  [[nodiscard]] bool is_view(OpId op) const {
    return rule(op) != nullptr && !program.ops[op].facts.views.empty();
  }
  [[nodiscard]] bool is_fill(OpId op) const {
    return rule(op) != nullptr && rule(op)->role == TilingRule::Role::Fill;
  }

  /// Of a value among its producer's tensors.
  [[nodiscard]] TensorIndex place_of(ValueId value) const;

  /// Whether a tile can do without this operand: a constant, or a tile of the op that made it, will serve.
  [[nodiscard]] bool takes_any_value(const TilingRule& reader, TensorIndex place) const;

  Program program;
  std::vector<OpId> producers;
  std::vector<std::optional<TilingRule>> rules;                    ///< By op, as are the next two.
  std::vector<std::string_view> obstacles;                         ///< Why it has no rule.
  std::vector<std::vector<OpId>> after;                            ///< Its control dependencies.
  std::vector<std::vector<std::pair<OpId, TensorIndex>>> readers;  ///< By value: those that have a rule.
  std::vector<bool> is_returned;     ///< By value: an output shares its storage.
  std::vector<bool> is_overwritten;  ///< By value: a later op writes its storage.
};

/// An input that has this dynamic length as an axis, or kNone.
std::pair<ValueId, std::size_t> find_input_with(const Program& program, const std::string& symbol);

}  // namespace graphopt::tiling
