#pragma once

// The part of the proof that follows tiles. It says of each value of B which *pieces* of A's values it is: a
// slice, an addend, or what the value would be if a scalar that it is linear in were 1. An op on pieces gives
// a piece of the result of A's op on the wholes, by that op's rule. Pieces that cover a value exactly once
// join to that value, and get its term.

#include <map>
#include <unordered_map>

#include "check/terms.hpp"
#include "frameworks/tile_cuts.hpp"

namespace graphopt::check {

/// Of the `count` parts of a cut, those from `begin` up to `end`.
struct Part {
  Cut cut;  ///< Of an addend, `outer` counts within the factor.
  std::int64_t count = 1;
  std::int64_t begin = 0;
  std::int64_t end = 1;
  Factor summed = kWhole;  ///< Of an addend: the factor of A's op that it sums over.
};

struct Piece {
  TermId whole = 0;
  std::vector<Part> parts;  ///< Each is a part of what those before it leave.
  TermId unit = kNone;      ///< A scalar of A, by which this is still to be multiplied.
};

class TileMatcher {
 public:
  TileMatcher(const Program& a, const Program& b);

  // Each is called for every op of its program in turn, A's first. `operands` have packs opened.
  void note_op_of_a(OpId id, std::span<const TermId> operands, std::span<const TermId> results);

  /// Gives A's term to each result that is a whole value of A.
  void match_op_of_b(OpId id, std::span<const TermId> operands, std::span<TermId> results);

  /// The first op of B that reads a tile and yields nothing of A, or kNone.
  [[nodiscard]] OpId first_stray() const { return first_stray_; }

  /// The first op of B whose results depend on an operand's layout, which is not that in A; or kNone.
  [[nodiscard]] OpId first_relaid() const { return first_relaid_; }

  /// By op of B: the op of A that it is a tile of, or kNone.
  [[nodiscard]] const std::vector<OpId>& tile_of() const { return tile_of_; }

 private:
  struct WholeOp {
    std::vector<TermId> terms;  ///< By place.
    std::optional<TilingRule> rule;
  };
  struct TileOp {
    const Op& op;
    const TilingRule& rule;
    std::span<const TermId> operands;
  };
  using Pieces = std::vector<Piece>;
  struct Reading;

  [[nodiscard]] Pieces pieces_of(TermId term) const;
  [[nodiscard]] bool is_same_op(const TileOp& tile, OpId id) const;
  [[nodiscard]] std::optional<Reading> read_operands(const TileOp& tile, OpId id, TensorIndex anchor,
                                                     const Piece& piece) const;
  [[nodiscard]] std::optional<Pieces> match(const TileOp& tile, OpId id, TensorIndex anchor,
                                            const Piece& piece) const;
  [[nodiscard]] Pieces rearrange(const TileOp& tile, Slot slot) const;
  [[nodiscard]] Pieces concatenate(const TileOp& tile) const;
  [[nodiscard]] Pieces combine(const TileOp& tile) const;
  [[nodiscard]] bool reads_another_layout(const Op& op, std::span<const TermId> operands) const;
  TermId settle(TermId term, ValueId value, Pieces pieces);

  const Program& a_;
  const Program& b_;
  std::vector<OpId> producers_a_ = a_.producers();
  std::vector<OpId> producers_b_ = b_.producers();
  std::vector<WholeOp> wholes_{a_.ops.size()};
  std::unordered_map<TermId, ValueId> value_in_a_;
  std::unordered_map<TermId, std::vector<std::pair<OpId, TensorIndex>>> readers_;  ///< In A.
  std::map<std::string, std::vector<TermId>> scalars_;                             ///< A's, by type.
  std::unordered_map<TermId, double> fills_;
  std::unordered_map<TermId, Pieces> pieces_;
  std::unordered_map<TermId, std::pair<TermId, OpId>>
      settled_;  ///< B's results so far: their terms and ops in A.
  std::vector<OpId> tile_of_ = std::vector(b_.ops.size(), kNone);
  OpId first_stray_ = kNone;
  OpId first_relaid_ = kNone;
};

/// Static parts are kept in lowest terms, so that equal ones compare equal.
Part in_lowest_terms(Part part);
bool is_same(const Part& a, const Part& b);
Extent length_of(const Part& part);

/// Swaps two successive parts, so that they still describe the same piece. False if that cannot be done.
bool commute(Part& first, Part& second);

}  // namespace graphopt::check
