#include "tiling/pieces.hpp"

#include "support/assert.hpp"

namespace graphopt::tiling {
namespace {

/// A shape in which a cut starts an axis, or with `is_exact` is all of one, and that axis.
std::pair<Shape, std::size_t> isolate(Shape shape, const Cut& cut, bool is_exact) {
  const AxisCut found = locate(shape, cut).value_or(AxisCut());
  std::size_t axis = found.axis;
  const auto split_axis = [&](const Extent& front) {
    shape[axis] = shape[axis] / front;
    shape.insert(shape.begin() + static_cast<std::ptrdiff_t>(axis), front);
  };
  if (!found.outer.is_one()) {
    split_axis(found.outer);
    ++axis;
  }
  if (is_exact && shape[axis] != cut.size) split_axis(cut.size);
  return {std::move(shape), axis};
}

/// The tensors that are added while it lives have the original of `value`.
class Deriving {
 public:
  Deriving(Builder& builder, ValueId value)
      : builder_(builder), value_(value), first_(builder.next_value()) {}
  Deriving(const Deriving&) = delete;
  Deriving& operator=(const Deriving&) = delete;
  ~Deriving() { builder_.derive_from(value_, first_); }

 private:
  Builder& builder_;
  ValueId value_;
  ValueId first_;
};

Shape without_ones(Shape shape) {
  std::erase_if(shape, [](const Extent& extent) { return extent.is_one(); });
  return shape;
}

/// Rounding errors grow with the number of addends, so a sum is kept in more bits. Only a large tensor of few
/// addends is not, since that would take memory and gain little.
Element element_for_sum(const Type& type, std::int64_t count) {
  constexpr std::int64_t kFewAddends = 4;
  const bool is_half = is_float(type.element) && bytes_of(type.element) < 4;
  if (is_half) return count <= kFewAddends && type.elements() >= 1 << 20 ? type.element : Element::F32;
  const bool is_tiny = !type.is_dynamic() && type.elements() <= 64;
  return type.element == Element::F32 && count > kFewAddends && is_tiny ? Element::F64 : type.element;
}

}  // namespace

Cutter::Cutter(Builder& builder)
    : builder_(builder),
      ops_(framework_of(builder.program()).tiles),
      length_(std::bind_front(&Cutter::length_of, this)) {}

Shape Cutter::shape(ValueId value) const {
  return shape_of(builder_.program().type_of(value)).value_or(Shape());
}

Type Cutter::type_of(ValueId value, const Cut& cut, const Span& span) const {
  return tensor_type(element(value), tile_shape(shape(value), cut, span.length));
}

ValueId Cutter::reshape(ValueId value, const Shape& to) {
  if (shape(value) == to) return value;
  const ValueId view = ops_.reshape(builder_, value, tensor_type(element(value), to), length_);
  note_view(view, value);
  return view;
}

ValueId Cutter::slice(ValueId whole, const Cut& cut, const Span& span) {
  const Deriving deriving(builder_, whole);
  Shape isolated;
  std::size_t axis = 0;
  std::tie(isolated, axis) = isolate(shape(whole), cut, !cut.size.is_static());
  if (!isolated[axis].is_static()) std::tie(isolated, axis) = isolate(shape(whole), cut, true);
  const Extent inner = isolated[axis] / cut.size;
  const auto part_type = [&](const Extent& length) {
    Shape part = isolated;
    part[axis] = length * inner;
    return tensor_type(element(whole), part);
  };
  ValueId part = kNone;
  if (cut.size.is_static()) {
    part = ops_.slice(builder_, reshape(whole, isolated), axis, span.begin * inner.number,
                      part_type(span.length));
  } else {
    std::vector<ValueId>& parts = splits_[{whole, cut.outer.formula()}];
    if (parts.empty()) {
      std::vector<Type> types;
      for (std::int64_t i = 0; i < span.count; ++i)
        types.push_back(part_type(part_length(cut.size, i, span.count)));
      parts = ops_.split(builder_, reshape(whole, isolated), axis, types, length_);
    }
    part = parts[static_cast<std::size_t>(span.index)];
  }
  if (!cut.outer.is_one()) has_gaps_.insert(part);
  const Type type = type_of(whole, cut, span);
  return reshape(ready_for_reshape(part, type), shape_of(type).value_or(Shape()));
}

ValueId Cutter::ready_for_reshape(ValueId tile, const Type& type) {
  const Shape from = without_ones(shape(tile));
  const Shape to = without_ones(shape_of(type).value_or(Shape()));
  // Axes may be split, but those on the two sides of a gap cannot be merged.
  bool merges = false;
  for (std::size_t axis = 0, end = 0; axis < from.size() && !merges; ++axis) {
    while (end < to.size() && extent_before(to, end) != extent_before(from, axis + 1)) ++end;
    merges = extent_before(to, end) != extent_before(from, axis + 1);
  }
  return merges ? dense(tile) : tile;
}

ValueId Cutter::dense(ValueId tile) {
  const Deriving deriving(builder_, tile);
  return ops_.lay_out != nullptr && has_gaps_.contains(tile) ? ops_.lay_out(builder_, tile, {}, length_)
                                                             : tile;
}

void Cutter::note_view(ValueId view, ValueId base) {
  if (has_gaps_.contains(base)) has_gaps_.insert(view);
}

void Cutter::join(ValueId whole, const Cut& cut, std::vector<ValueId> tiles, const Integers& order) {
  const Deriving deriving(builder_, whole);
  const auto [isolated, axis] = isolate(shape(whole), cut, false);
  const AxisCut found = locate(shape(whole), cut).value_or(AxisCut());
  for (ValueId& tile : tiles) {
    Shape part = isolated;
    part[axis] = shape(tile)[found.axis] / found.outer;
    tile = reshape(tile, part);
  }
  ValueId joined = ops_.concatenate(builder_, tiles, axis, tensor_type(element(whole), isolated));
  joined = reshape(joined, shape(whole));
  if (!order.empty() && ops_.lay_out != nullptr) joined = ops_.lay_out(builder_, joined, order, length_);
  builder_.rename_last(joined, whole);
}

ValueId Cutter::add(ValueId total, ValueId addend, std::int64_t count) {
  const Deriving deriving(builder_, addend);
  if (total != kNone) return ops_.accumulate(builder_, total, addend);
  return TensorBuilder(builder_).cast(addend, element_for_sum(builder_.program().type_of(addend), count));
}

void Cutter::finish_sum(ValueId whole, ValueId total, bool fresh) {
  const Deriving deriving(builder_, whole);
  if (fresh && element(total) == element(whole))
    total = framework_of(builder_.program()).remat.copy(builder_, total, Copy::Local);
  builder_.rename_last(TensorBuilder(builder_).cast(total, element(whole)), whole);
}

// The lengths are those that the framework gives the parts of a small tensor, so they are sure to agree.
void Cutter::measure_parts(const Extent& size, std::int64_t count) {
  if (size.is_static() || lengths_.contains(part_length(size, 0, count).formula())) return;
  std::vector<Type> types;
  for (std::int64_t i = 0; i < count; ++i)
    types.push_back(tensor_type(Element::Bool, {part_length(size, i, count)}));
  const std::vector<ValueId> parts =
      ops_.split(builder_, fill(tensor_type(Element::Bool, {size}), 0), 0, types, length_);
  for (std::size_t i = 0; i < parts.size(); ++i)
    lengths_[types[i].symbols[0]] = ops_.length_of(builder_, parts[i], 0);
}

ValueId Cutter::length_of(const Extent& extent) {
  if (const auto known = lengths_.find(extent.formula()); known != lengths_.end()) return known->second;
  if (extent.number == 1 && extent.symbols.size() == 1) {
    const auto [input, axis] = find_input_with(builder_.program(), extent.symbols[0]);
    if (const Shortened length(extent.symbols[0]); input == kNone && length.by != 0)
      return lengths_[extent.formula()] =
                 ops_.shorten_length(builder_, length_of({1, {length.name}}), length.by);
    GRAPHOPT_ASSERT(input != kNone);
    return lengths_[extent.formula()] = ops_.length_of(builder_, input, axis);
  }
  std::vector<ValueId> factors;
  for (const std::string& symbol : extent.symbols) factors.push_back(length_of({1, {symbol}}));
  return lengths_[extent.formula()] = ops_.multiply_lengths(builder_, factors, extent.number);
}

}  // namespace graphopt::tiling
