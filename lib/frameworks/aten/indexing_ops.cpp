// ATen ops that move elements by position.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

// NumPy's advanced indexing. The axes of the indices replace the indexed axes: in their place if those are
// adjacent, and otherwise in front.
void index(Lowering& call) {
  const View source = call.in(0);
  std::vector<Emitter::Lookup> lookups;
  std::vector<int> axes;
  int axis = 0;
  for (const AttributeValue& item : call.items("indices")) {
    if (is_operand(item)) {
      const View indices = call.in(static_cast<Slot>(1 + axes.size()));
      require(indices.element != Element::Bool, "indexing by a mask");
      lookups.push_back({indices, source.dim(axis), source.strides[axis]});
      axes.push_back(axis);
    }
    ++axis;
  }
  if (axes.empty()) fail("it has no index");
  View start = source;
  for (std::size_t i = axes.size(); i-- > 0;) start = start.selected(axes[i], 0);
  const int place = axes.back() - axes.front() + 1 == std::ssize(axes) ? axes.front() : 0;
  for (Emitter::Lookup& lookup : lookups) {
    for (int i = place; i < start.rank; ++i) lookup.index = lookup.index.unsqueezed(-1);
  }
  while (start.rank < call.out().rank) start = start.unsqueezed(place);
  call.emit.gather(call.out(), start, lookups, true);
}

void pad(Lowering& call) {
  const Dims amounts = call.integers("pad");
  View inside = call.out();
  View source = call.in(0);
  call.emit.assign(inside, call.real("value", 0));
  for (std::size_t i = 0; i + 1 < amounts.size(); i += 2) {
    const Index axis = -1 - static_cast<Index>(i / 2);
    const auto amount = [&](std::size_t at) { return std::clamp(amounts[at], -kMostBytes, kMostBytes); };
    const Index cut = std::max<Index>(-amount(i), 0);
    source = source.sliced(axis, cut, source.dim(axis) - cut + std::min<Index>(amount(i + 1), 0));
    inside = inside.sliced(axis, std::max<Index>(amount(i), 0), source.dim(axis));
  }
  call.emit.assign(inside, source);
}

/// For each row its class, with 0 for one that is ignored, and that row's weight in the loss.
std::pair<View, View> read_targets(Lowering& call, const View& scores, const View& targets,
                                   const View& class_weights) {
  require(scores.rank == 2, "scores that are not a matrix");
  const Formula is_ignored = equal(targets, static_cast<double>(call.integer("ignore_index")));
  const View classes = call.emit.computed(choose(is_ignored, 0, targets), targets.shape(), Element::I64);
  const View weights =
      call.emit.scratch(targets.shape(), class_weights ? class_weights.element : Element::F32);
  if (class_weights) take(call.emit, weights, class_weights, 0, classes);
  call.emit.assign(weights, choose(is_ignored, 0, class_weights ? Formula(weights) : Formula(1)));
  return {classes.unsqueezed(1), weights};
}

constexpr Index kNoReduction = 0;
constexpr Index kMeanReduction = 1;

void nll_loss(Lowering& call) {
  const auto [classes, weights] = read_targets(call, call.in(0), call.in(1), call.optional(2));
  const View picked = call.emit.scratch(weights.shape(), call.in(0).element);
  take_along(call.emit, picked.unsqueezed(1), call.in(0), 1, classes);
  const Formula losses = choose(weights, picked * weights * -1, 0);
  const View loss = call.emit.scratch({});
  const View total_weight = call.emit.scratch({});
  call.emit.sum({{loss, losses}, {total_weight, weights}});
  call.emit.assign(call.out(1), total_weight);
  const Index reduction = call.integer("reduction");
  const Formula divisor = reduction == kMeanReduction ? Formula(total_weight) : Formula(1);
  call.emit.assign(call.out(), reduction == kNoReduction ? losses : loss / divisor);
}

void nll_loss_backward(Lowering& call) {
  const auto [classes, weights] = read_targets(call, call.out(), call.in(2), call.optional(3));
  const Formula slope = call.integer("reduction") == kMeanReduction ? call.in(0) / call.in(4) : call.in(0);
  const View slopes =
      call.emit.computed(choose(weights, slope * weights * -1, 0), weights.shape(), call.out().element);
  call.emit.assign(call.out(), 0);
  call.emit.scatter(call.out(), 1, classes, slopes.unsqueezed(1), false);
}

void scatter(Lowering& call, bool adds) {
  const Index axis = call.integer("dim");
  const View positions = call.in(1);
  View source = call.in(2);
  View target = call.out();
  call.emit.assign(target, call.in(0));
  for (int i = 0; i < target.rank; ++i) {
    source = source.sliced(i, 0, positions.dim(i));
    if (i != target.axis(axis)) target = target.sliced(i, 0, positions.dim(i));
  }
  call.emit.scatter(target, axis, positions, source, adds);
}

void topk(Lowering& call) {
  lower_top_k(call, call.op.operands.size() > 1 ? call.in(1) : call.emit.constant({call.integer("k")}));
}

void cat(Lowering& call) {
  std::vector<View> parts;
  std::vector<Padded> padded;
  for (Slot slot = 0; slot < call.op.operands.size(); ++slot) {
    parts.push_back(call.in(slot));
    padded.push_back(call.padded(slot));
  }
  if (!call.pads()) return concatenate(call.emit, call.out(), parts, call.integer("dim", 0));
  call.result().count = concatenate_padded(call.emit, call.out(), padded);
}

void embedding_backward(Lowering& call) {
  require(!call.flag("scale_grad_by_freq"), "scale_grad_by_freq");
  embedding_gradient(call.emit, call.out(), call.in(0), call.in(1), call.integer("padding_idx"));
}

}  // namespace

void add_indexing_ops(OpTable& ops) {
  ops.add("embedding", {.lower = [](C c) { take(c.emit, c.out(), c.in(0), 0, c.in(1)); },
                        .tiling = tiling::spelt(".d * *d", {{0}})});
  ops.add("embedding_dense_backward", {.lower = embedding_backward, .tiling = tiling::embedding_backward});
  ops.add("gather", {.lower = [](C c) { take_along(c.emit, c.out(), c.in(0), c.integer("dim"), c.in(1)); },
                     .tiling = tiling::gather});
  ops.add("index.Tensor _unsafe_index.Tensor", {.lower = index});
  ops.add("index_select", {.length_role = LengthRole::Lookup,
                           .lower = [](C c) { take(c.emit, c.out(), c.in(0), c.integer("dim"), c.in(1)); },
                           .takes_padding = true,
                           .tiling = tiling::index_select});
  ops.add("scatter.src",
          {.lower = [](C c) { scatter(c, false); }, .takes_padding = true, .tiling = tiling::scatter});
  ops.add("scatter_add", {.lower = [](C c) { scatter(c, true); }, .tiling = tiling::scatter});
  ops.add("scatter.value", {.tiling = tiling::scatter});
  ops.add("stack", {.tiling = tiling::stack});
  ops.add("topk", {.facts = {.kind = OpKind::Select}, .length_role = LengthRole::TopK, .lower = topk});
  ops.add("constant_pad_nd", {.lower = pad, .tiling = tiling::pad});
  ops.add("nll_loss_forward",
          {.lower = nll_loss, .tiling = tiling::nll_loss, .decompose = tiling::mean_loss_as_sum});
  ops.add("nll_loss_backward", {.lower = nll_loss_backward, .tiling = tiling::nll_loss_backward});
  ops.add(
      "cat",
      {.length_role = LengthRole::Concatenation, .lower = cat, .takes_padding = true, .tiling = tiling::cat});
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of a std::function in an aggregate

}  // namespace graphopt::aten
