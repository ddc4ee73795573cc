// Paddle's ops that read or write where a tensor of indices says, and their gradients.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

/// Result 0, at zero, for a gradient to be added to.
View zeroed(Lowering& call) {
  call.emit.assign(call.out(), 0);
  return call.out();
}

/// Result 0, as a copy of operand 0 that is then changed in part.
View copied(Lowering& call) {
  call.emit.assign(call.out_in_place(), call.in(0));
  return call.out();
}

View zero_like(Lowering& call, const View& view) { return call.emit.computed(0, {}, view.element); }

/// Indices of whole slices may come as a column.
View as_list(const View& index) {
  return index.rank == 2 && index.dims[1] == 1 ? index.selected(1, 0) : index;
}

/// The last axis of `index` has a position along each leading axis of another tensor.
std::vector<View> coordinates_in(const View& index) {
  std::vector<View> indices;
  for (Index i = 0; i < std::min<Index>(index.dim(-1), kMostRank + 1); ++i)
    indices.push_back(index.selected(-1, i));
  return indices;
}

/// With those that count from the end counted from the start.
View from_start(Lowering& call, const View& index, Index size) {
  return call.emit.computed(index + less(index, 0) * static_cast<double>(size), index.shape(), Element::I64);
}

void embedding(Lowering& call) {
  take(call.emit, call.out(), call.in(1), 0, call.in(0));
  if (const Index padding = call.integer("padding_idx", -1); padding >= 0)
    call.emit.assign(call.out(),
                     choose(equal(call.in(0).unsqueezed(-1), static_cast<double>(padding)), 0, call.out()));
}

// Without `overwrite` the rows that are indexed become the sums of their updates.
void scatter(Lowering& call) {
  const View index = as_list(call.in(1));
  const bool overwrites = call.flag("overwrite", true);
  put(call.emit, copied(call), 0, index, overwrites ? call.in(2) : zero_like(call, call.in(0)),
      Reduction::None);
  if (overwrites) return;
  call.operand(2).count ? add_at(call.emit, call.out(), index, call.padded(2))
                        : put(call.emit, call.out(), 0, index, call.in(2), Reduction::Sum);
}

// In place, it reads the addends and their rows, and writes those rows.
void touch_only_rows(const OpContext& call, Facts& facts) {
  facts.bytes = 3 * static_cast<double>(call.program.type_of(call.op.operands[2]).bytes());
}

void index_add(Lowering& call) {
  call.operand(2).count
      ? add_at(call.emit, copied(call), call.in(1), call.padded(2))
      : put(call.emit, copied(call), call.integer("axis"), call.in(1), call.in(2), Reduction::Sum);
}

/// For an op that puts values into a tensor at `indices`.
void put_grad(Lowering& call, const std::vector<View>& indices, const View& gradient, bool overwrites) {
  if (const View of_values = call.out(1)) {
    const Dims shape = indexed_shape(gradient, indices);
    const View taken = shape == of_values.shape() ? of_values : call.emit.scratch(shape, gradient.element);
    take_at(call.emit, taken, gradient, indices);
    store_gradient(call, of_values, taken, taken);
  }
  if (!call.out(0)) return;
  call.emit.assign(call.out(0), gradient);
  if (overwrites) put_at(call.emit, call.out(0), indices, zero_like(call, gradient), Reduction::None);
}

std::vector<View> on_axis(const Lowering& call, const View& index, const View& tensor) {
  std::vector<View> indices(static_cast<std::size_t>(tensor.axis(call.integer("axis"))));
  indices.push_back(index);
  return indices;
}

void add_along(Lowering& call, Index axis) {
  put_along(call.emit, zeroed(call), axis, from_start(call, call.in(1), call.out().dim(axis)), call.in(2),
            Reduction::Sum);
}

Reduction reduction_of(const Lowering& call) {
  const std::string name = call.text("reduce");
  require(name == "assign" || (name == "add" && call.flag("include_self", true)),
          "a reduction other than assign or add");
  return name == "add" ? Reduction::Sum : Reduction::None;
}

void put_along_axis(Lowering& call) {
  const Index axis = call.integer("axis");
  put_along(call.emit, copied(call), axis, from_start(call, call.in(1), call.in(0).dim(axis)), call.in(2),
            reduction_of(call));
}

// Of several values that were assigned to one place, only the last has a gradient.
void put_along_axis_grad(Lowering& call) {
  Emitter& emit = call.emit;
  const Index axis = call.integer("axis");
  const View gradient = call.in(4);
  const View index = from_start(call, call.in(1), gradient.dim(axis));
  const bool overwrites = reduction_of(call) == Reduction::None;
  if (call.out(0)) emit.assign(call.out(0), gradient);
  if (call.out(0) && overwrites)
    put_along(emit, call.out(0), axis, index, zero_like(call, gradient), Reduction::None);
  if (!call.out(1)) return;
  require(call.out(1).shape() == index.shape(), "more values than indices");
  take_along(emit, call.out(1), gradient, axis, index);
  if (!overwrites) return;
  const View turns = along(emit.iota(index.dim(axis)), index, axis).broadcast(index.shape());
  const View last_turn = emit.scratch(gradient.shape(), Element::I64);
  const View winners = emit.scratch(index.shape(), Element::I64);
  put_along(emit, last_turn, axis, index, turns, Reduction::None);
  take_along(emit, winners, last_turn, axis, index);
  emit.assign(call.out(1), choose(equal(winners, turns), call.out(1), 0));
}

/// For topk and argsort.
void unsort(Lowering& call, Slot indices) {
  put_along(call.emit, zeroed(call).at_least_vector(), call.integer("axis"),
            call.in(indices).at_least_vector(), call.in(2), Reduction::None);
}

}  // namespace

void add_indexing_ops(OpTable& ops) {
  ops.add("embedding", {.lower = embedding, .tiling = tiling::spelt("x=* weight=.d out=*d")});
  ops.add("embedding_grad", {.lower = [](C c) {
            embedding_gradient(c.emit, c.out(), c.in(2), c.in(0), c.integer("padding_idx", -1));
          }});
  ops.add("gather", {.length_role = LengthRole::Lookup,
                     .lower = [](C c) { take(c.emit, c.out(), c.in(0), c.whole_number(2), c.in(1), true); },
                     .takes_padding = true});
  ops.add("gather_grad", {.lower = [](C c) {
            put(c.emit, zeroed(c), c.whole_number(3), as_list(c.in(1)), c.in(2), Reduction::Sum);
          }});
  ops.add("index_select",
          {.lower = [](C c) { take(c.emit, c.out(), c.in(0), c.integer("axis"), c.in(1), true); }});
  ops.add("index_select_grad", {.lower = [](C c) {
            put(c.emit, zeroed(c), c.integer("axis"), c.in(1), c.in(2), Reduction::Sum);
          }});
  ops.add("gather_nd", {.lower = [](C c) { take_at(c.emit, c.out(), c.in(0), coordinates_in(c.in(1))); }});
  ops.add("gather_nd_grad", {.lower = [](C c) {
            put_at(c.emit, zeroed(c), coordinates_in(c.in(1)), c.in(2), Reduction::Sum);
          }});
  ops.add("take_along_axis",
          {.lower = [](C c) { take_along(c.emit, c.out(), c.in(0), c.integer("axis"), c.in(1), true); },
           .tiling = tiling::along_axis});
  ops.add("take_along_axis_grad", {.lower = [](C c) { add_along(c, c.integer("axis")); }});
  ops.add("index_sample", {.lower = [](C c) { take_along(c.emit, c.out(), c.in(0), 1, c.in(1)); }});
  ops.add("index_sample_grad", {.lower = [](C c) { add_along(c, 1); }});

  ops.add("scatter", {.lower = scatter, .takes_padding = true});
  ops.add("scatter_grad", {.lower = [](C c) { put_grad(c, {as_list(c.in(0))}, c.in(2), true); }});
  ops.add("scatter_nd_add", {.lower = [](C c) {
            put_at(c.emit, copied(c), coordinates_in(c.in(1)), c.in(2), Reduction::Sum);
          }});
  ops.add("scatter_nd_add_grad",
          {.lower = [](C c) { put_grad(c, coordinates_in(c.in(0)), c.in(2), false); }});
  ops.add("index_add", {.lower = index_add, .takes_padding = true});
  ops.add("index_add_", {.refine = touch_only_rows, .takes_padding = true});
  ops.add("index_add_grad",
          {.lower = [](C c) { put_grad(c, on_axis(c, c.in(0), c.in(2)), c.in(2), false); }});
  ops.add("index_put", {.lower = [](C c) {
            put_at(c.emit, copied(c), c.members(1), c.in(2),
                   c.flag("accumulate") ? Reduction::Sum : Reduction::None);
          }});
  ops.add("index_put_grad",
          {.lower = [](C c) { put_grad(c, c.members(1), c.in(3), !c.flag("accumulate")); }});
  ops.add("put_along_axis", {.lower = put_along_axis});
  ops.add("put_along_axis_grad", {.lower = put_along_axis_grad});

  ops.add("topk", {.length_role = LengthRole::TopK,
                   .lower = [](C c) { lower_top_k(c, c.in(1), c.integer("axis", -1)); }});
  ops.add("topk_grad", {.lower = [](C c) { unsort(c, 1); }});
  ops.add("argsort", {.lower = [](C c) {
            sort(c.emit, c.out(0), c.out(1), c.in(0), c.integer("axis"), c.flag("descending"));
          }});
  ops.add("argsort_grad", {.lower = [](C c) { unsort(c, 0); }});
}

}  // namespace graphopt::paddle
