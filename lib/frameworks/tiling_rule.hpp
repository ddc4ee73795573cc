#pragma once

// How an op may be cut into tiles. As in an einsum, a rule gives each axis of the op's tensors a *factor*. If
// every operand is sliced along the axes that have one factor, then a result with that factor is a slice of
// the whole result, and a result without it is an addend of the whole. An axis with no factor cannot be cut.

#include <functional>

#include "ir/builder.hpp"
#include "ir/extent.hpp"

namespace graphopt {

struct OpContext;

/// A position among an op's operands, with packs opened, and then its results.
using TensorIndex = std::uint32_t;
using Factor = int;
inline constexpr Factor kWhole = -1;

/// Gives a value that holds a dynamic length, and appends the ops that compute it.
using LengthSource = std::function<ValueId(const Extent&)>;

/// A tile of an op, before it is appended. It has its own operands and results, and the whole op's
/// attributes.
struct Resizing {
  Builder& builder;
  Op& op;
  const LengthSource& length;
  std::int64_t start = 0;  ///< The tile's own `TilingRule::start`.
};

struct TilingRule {
  /// The ops from which tiles are made and joined. The proof needs to know what they do.
  enum class Role : std::uint8_t {
    Other,
    Reshape,      ///< The result has the elements of `source`, in the same order.
    Convert,      ///< The result is `source`, perhaps in another number format or layout.
    Fill,         ///< Every element of the result is `number`.
    Add,          ///< The sum of two operands.
    Multiply,     ///< Their product.
    Concatenate,  ///< The operands that it is linear in, in order, along `axis`.
    Split,        ///< Its results are parts along `axis`, of the lengths that `part_length` gives.
    Slice,        ///< The result is `source` from `start` on, along `axis`.
    Unslice,      ///< The result is zero, but for `source` from `start` on, along `axis`.
  };

  /// An operand that spells sizes of the op's tensors.
  struct SizeOperand {
    TensorIndex place = 0;
    Extent extent;            ///< What it stands for, if that is one length.
    bool is_checked = false;  ///< It is known to agree with the types.
  };

  /// A rule by which nothing can be cut.
  explicit TilingRule(const OpContext& call);

  /// Gives each axis of a place a letter as its factor, or none for `.`. One `*` stands for any number of
  /// axes, which broadcast. An absent tensor is skipped. If the rank does not fit, the rule is void.
  void label(TensorIndex place, std::string_view letters);

  /// A word for each place in turn. `-` skips one.
  void label(std::string_view words);

  /// Takes the factor of an axis from every tensor. `index` may count from the end.
  void keep_whole(TensorIndex place, std::int64_t index);

  /// From the front; the rule is void if there is no such axis.
  std::size_t axis_of(TensorIndex place, std::int64_t index);

  [[nodiscard]] TensorIndex result(Slot slot = 0) const { return operands + slot; }
  [[nodiscard]] TensorIndex places() const { return static_cast<TensorIndex>(values.size()); }
  [[nodiscard]] bool is_idle(TensorIndex place) const { return std::ranges::count(idle, place) > 0; }
  [[nodiscard]] bool has_window() const { return role == Role::Slice || role == Role::Unslice; }
  [[nodiscard]] bool has_proper_window() const { return has_window() && shapes[source] != shapes[result()]; }

  std::vector<ValueId> values;               ///< By place, as are the next two. kNone for an absent operand.
  std::vector<std::optional<Shape>> shapes;  ///< As `shape_of` gives them.
  std::vector<std::vector<Factor>> factors;
  TensorIndex operands = 0;
  bool is_void = false;

  /// Lengths that would have to be equal for the op to be cut along them.
  std::vector<std::pair<Extent, Extent>> unequal;

  /// A factor whose axes may differ in length, as neighbours share one index of a shorter axis.
  Factor grouped = kWhole;

  /// Operands whose contents do not matter, and results whose contents mean nothing.
  std::vector<TensorIndex> idle;

  /// Operands whose strides the kernel ignores, so that a slice of one must be copied.
  std::vector<TensorIndex> dense;

  /// The results are linear in each of these sets of operands: scaling a whole set scales them.
  std::vector<std::vector<TensorIndex>> linear;

  Role role = Role::Other;
  TensorIndex source = 0;
  std::size_t axis = 0;
  std::int64_t start = 0;
  double number = 0;

  // Attributes and operands that only repeat what the types and `start` say. A rule is void unless they
  // agree.
  std::vector<std::string_view> size_attributes;
  std::vector<SizeOperand> size_operands;
  std::function<void(const Resizing&)> resize;  ///< Spells them for a tile.
};

/// Completes a rule. It is called only if the op has a result, and no result is a tuple.
using TilingRuleMaker = std::function<void(const OpContext&, TilingRule&)>;

/// Nothing if the op has no rule, or a void one.
std::optional<TilingRule> find_tiling_rule(const Program& program, const std::vector<OpId>& producers,
                                           const Op& op);

/// Its rule's `unequal`, even if that is void.
std::vector<std::pair<Extent, Extent>> find_unequal_lengths(const Program& program,
                                                            const std::vector<OpId>& producers, const Op& op);

/// The op's operands, with the members of each pack in its place, and a tensor in place of its tuple of
/// tiles.
std::vector<ValueId> open_packs(const Program& program, const std::vector<OpId>& producers, const Op& op);

// Parts of rules that the dialects share.

/// All tensors broadcast, and each element of a result depends on those at its own index alone.
void label_pointwise(TilingRule& rule);

/// `place` is `whole` without `axes`, or with them at length 1. No axes stand for all. Returns them from the
/// front.
std::vector<std::size_t> label_reduction(TilingRule& rule, TensorIndex whole, TensorIndex place,
                                         const Integers& axes);

/// Axis i of `place` is axis `order[i]` of `original`.
void label_permutation(TilingRule& rule, TensorIndex original, TensorIndex place, const Integers& order);

/// The axes of these places are the same one by one, and do not broadcast.
void label_alike(TilingRule& rule, const std::vector<TensorIndex>& places);

}  // namespace graphopt
