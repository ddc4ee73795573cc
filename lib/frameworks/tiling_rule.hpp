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
using Place = std::uint32_t;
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
    Place place = 0;
    Extent extent;            ///< What it stands for, if that is one length.
    bool is_checked = false;  ///< It is known to agree with the types.
  };

  /// A rule by which nothing can be cut.
  explicit TilingRule(const OpContext& call);

  /// Gives each axis of a place a letter as its factor, or none for `.`. One `*` stands for any number of
  /// axes, which broadcast. An absent tensor is skipped. If the rank does not fit, the rule is void.
  void label(Place place, std::string_view letters);

  /// A word for each place in turn. `-` skips one.
  void label(std::string_view words);

  /// Takes the factor of an axis from every tensor. `index` may count from the end.
  void keep_whole(Place place, std::int64_t index);

  /// From the front; the rule is void if there is no such axis.
  std::size_t axis_of(Place place, std::int64_t index);

  [[nodiscard]] Place result(Slot slot = 0) const { return operands + slot; }
  [[nodiscard]] Place places() const { return static_cast<Place>(values.size()); }
  [[nodiscard]] bool is_idle(Place place) const { return std::ranges::count(idle, place) > 0; }
  [[nodiscard]] bool has_window() const { return role == Role::Slice || role == Role::Unslice; }
  [[nodiscard]] bool has_proper_window() const { return has_window() && shapes[source] != shapes[result()]; }

  std::vector<ValueId> values;               ///< By place, as are the next two. kNone for an absent operand.
  std::vector<std::optional<Shape>> shapes;  ///< As `shape_of` gives them.
  std::vector<std::vector<Factor>> factors;
  Place operands = 0;
  bool is_void = false;

  /// A factor whose axes may differ in length, as neighbours share one index of a shorter axis.
  Factor grouped = kWhole;

  /// Operands whose contents do not matter, and results whose contents mean nothing.
  std::vector<Place> idle;

  /// Operands whose strides the kernel ignores, so that a slice of one must be copied.
  std::vector<Place> dense;

  /// The results are linear in each of these sets of operands: scaling a whole set scales them.
  std::vector<std::vector<Place>> linear;

  Role role = Role::Other;
  Place source = 0;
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

/// The op's operands, with the members of each pack in its place.
std::vector<ValueId> open_packs(const Program& program, const std::vector<OpId>& producers, const Op& op);

// Parts of rules that the dialects share.

/// All tensors broadcast, and each element of a result depends on those at its own index alone.
void label_pointwise(TilingRule& rule);

/// `place` is `whole` without `axes`, or with them at length 1. No axes stand for all. Returns them from the
/// front.
std::vector<std::size_t> label_reduction(TilingRule& rule, Place whole, Place place, const Integers& axes);

/// Axis i of `place` is axis `order[i]` of `original`.
void label_permutation(TilingRule& rule, Place original, Place place, const Integers& order);

/// The axes of these places are the same one by one, and do not broadcast.
void label_alike(TilingRule& rule, const std::vector<Place>& places);

/// Where a tensor is cut. Taken in row-major order, its elements are `outer` × `size` × the rest, and a tile
/// has some of the `size`. A reshape therefore keeps a cut as it is.
struct Cut {
  Extent outer;
  Extent size;
  bool operator==(const Cut&) const = default;
};

/// The axis that a cut lies in, and the part of `Cut::outer` that is within that axis.
struct AxisCut {
  std::size_t axis = 0;
  Extent outer;
};

/// Nothing if the cut spans several axes.
std::optional<AxisCut> locate(const Shape& shape, const Cut& cut);

/// The shape of a tile with `length` of the cut's size. The cut must lie in one axis.
Shape tile_shape(Shape shape, const Cut& cut, const Extent& length);

/// Of part `index`, when a dynamic size is split into `count` parts. The longer ones come first.
Extent part_length(const Extent& size, std::int64_t index, std::int64_t count);

/// One way to cut an op.
struct OpCut {
  std::vector<std::optional<Cut>> cuts;  ///< By place. A result without one is a sum over the tiles.
  Factor factor = kWhole;
  Extent outer;            ///< Within the factor.
  bool in_window = false;  ///< It is along the axis of a slice, where each tensor has its own size.
};

/// How the op must be cut if one of its tensors is. `shapes` are the rule's, or those of a tile of the op.
std::optional<OpCut> cut_op(const TilingRule& rule, const std::vector<std::optional<Shape>>& shapes,
                            Place place, const Cut& cut);

/// The ops that make and join tiles. Each returns a new value.
struct TileOps {
  ValueId (*slice)(Builder&, ValueId value, std::size_t axis, std::int64_t start, const Type& type);
  ValueId (*concatenate)(Builder&, const std::vector<ValueId>& parts, std::size_t axis, const Type& type);
  ValueId (*reshape)(Builder&, ValueId value, const Type& type, const LengthSource&);
  ValueId (*fill)(Builder&, const Type& type, double number, const LengthSource&);

  /// Adds in place. `total` may have more bits than `addend`.
  ValueId (*accumulate)(Builder&, ValueId total, ValueId addend);

  /// Multiplies by a tensor of one element, and keeps the type.
  ValueId (*scale)(Builder&, ValueId value, ValueId factor);

  /// In a dialect with strides: a dense copy, with its axes in this order in memory, or else row-major.
  ValueId (*lay_out)(Builder&, ValueId value, const Integers& order, const LengthSource&) = nullptr;

  /// Makes `sum`, if it is an `accumulate` of the result of `product`, compute that result itself as it adds.
  void (*fuse)(const Program&, const std::vector<OpId>& producers, const Op& product, Op& sum) = nullptr;

  // In a dialect that names its dynamic dimensions.
  std::vector<ValueId> (*split)(Builder&, ValueId value, std::size_t axis,
                                const std::vector<Type>&) = nullptr;
  ValueId (*length_of)(Builder&, ValueId tensor, std::size_t axis) = nullptr;
  ValueId (*multiply_lengths)(Builder&, const std::vector<ValueId>& lengths, std::int64_t number) = nullptr;
};

/// Replaces each op that cannot be cut as it is, such as a mean, by its record's decomposition. If
/// `draws_masks_apart`, so too a dropout: its mask is drawn whole, and applied by an op that can be cut.
Program decompose_for_tiling(const Program& program, bool draws_masks_apart);

}  // namespace graphopt
