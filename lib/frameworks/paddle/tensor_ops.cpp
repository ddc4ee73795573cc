// Paddle's ops that reshape, index and reduce tensors.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

Dims whole_numbers(const Lowering& call, Slot slot) {
  Dims numbers;
  for (const double number : call.numbers(slot)) numbers.push_back(convert<Index>(number));
  return numbers;
}

void refine_shape(const OpContext& call, Facts& facts) {
  if (call.op.operands[0] != kNone) facts.kind = OpKind::ShapeOf;
}

// With no axis to add, an in-place unsqueeze is the fence that RematOps::fence emits.
void refine_unsqueeze_in_place(const OpContext& call, Facts& facts) {
  if (call.op.operands[1] == kNone || call.program.type_of(call.op.operands[1]).dims != Integers{0}) return;
  facts.kind = OpKind::Fence;
  facts.writes.clear();
  facts.fusion = Fusion::Other;
}

void reshape(Lowering& call, Slot operand) {
  const View source = call.in(operand);
  if (call.op.facts.viewed_by(0) == operand) return call.set(0, source.reshaped(call.result_shape()));
  call.emit.assign(call.out_in_place().reshaped(source.shape()), source);
}

void slice(Lowering& call) {
  if (call.pads()) {
    require(whole_numbers(call, 1) == Dims{0}, "a computed end with a start other than 0");
    call.result().count = take_prefix(call.emit, call.out(), call.in(0), call.in(2));
    return;
  }
  require(!call.operand(0).count, "an operand whose size depends on the data");
  const Dims axes = call.integers("axes");
  const Dims starts = whole_numbers(call, 1);
  const Dims ends = whole_numbers(call, 2);
  if (starts.size() != axes.size() || ends.size() != axes.size())
    fail("it needs a start and an end for each axis");
  View part = call.in(0);
  for (std::size_t i = 0; i < axes.size(); ++i) part = part.between(axes[i], starts[i], ends[i]);
  call.emit.assign(call.out().reshaped(part.shape()), part);
}

void split_along(Lowering& call, Slot axis_operand) {
  const auto axis = convert<Index>(call.number(axis_operand));
  Index start = 0;
  for (const View& part : call.out_members()) {
    call.emit.assign(part, call.in(0).sliced(axis, start, part.dim(axis)));
    start += part.dim(axis);
  }
}

ValueId split_gradient(Builder& builder, const Op& op, ValueId gradient, const Type& type) {
  return emit(builder, "concat", {gradient, op.operands[1]}, {}, type);
}

/// For an op whose gradient is the op `name` along the same axis.
GradientRule undone_by(const char* name) {
  return first_gradient([=](Builder& builder, const Op& op, ValueId gradient, const Type& type) {
    const Attribute* axis = op.attribute("axis");
    return emit(builder, name, {gradient}, {axis == nullptr ? pir::int32("axis", -1) : *axis}, type);
  });
}

Integers transpose_shape(const OpContext& call) {
  const Integers source = call.dims(0);
  Integers dims;
  for (const std::int64_t axis : call.op.get("perm", Integers())) {
    if (axis < -std::ssize(source) || axis >= std::ssize(source)) return {};
    dims.push_back(source[static_cast<std::size_t>(axis < 0 ? axis + std::ssize(source) : axis)]);
  }
  return dims;
}

Integers concat_shape(const OpContext& call) {
  const Integers given = constant_integers(call, 1);
  if (given.size() != 1) return {};
  Integers dims;
  for (const Type& part : call.type(call.op.operands[0]).members) {
    const std::int64_t axis = given[0] + (given[0] < 0 ? std::ssize(part.dims) : 0);
    if (part.is_dynamic() || axis < 0 || axis >= std::ssize(part.dims)) return {};
    const auto at = static_cast<std::size_t>(axis);
    const std::int64_t before = at < dims.size() ? dims[at] : 0;
    dims = part.dims;
    dims[at] = std::min(dims[at] + before, kMostBytes);
  }
  return dims;
}

void concat(Lowering& call) {
  if (!call.pads())
    return concatenate(call.emit, call.out(), call.members(0), convert<Index>(call.number(1)));
  call.result().count = concatenate_padded(call.emit, call.out(), call.operand(0).members);
}

void scatter(Lowering& call) {
  require(call.in(0).rank == 1, "anything but a vector");
  call.emit.assign(call.out_in_place(), call.in(0));
  if (call.flag("overwrite", true)) return call.emit.scatter(call.out(), 0, call.in(1), call.in(2), false);
  call.emit.scatter(call.out(), 0, call.in(1), call.emit.computed(0, {}, call.out().element), false);
  add_at(call.emit, call.out(), call.in(1), call.padded(2));
}

void add_over_axes(Lowering& call, bool takes_mean) {
  sum_over(call.emit, call.out(), call.in(0), call.in(0), whole_numbers(call, 1), takes_mean);
}

void spread_over_axes(Lowering& call, bool takes_mean) {
  const View gradient = call.in(1).reshaped(reduced_shape(call.out(), whole_numbers(call, 2)));
  const double share = static_cast<double>(gradient.elements()) / static_cast<double>(call.out().elements());
  call.emit.assign(call.out(), gradient * (takes_mean ? share : 1));
}

void clip_by_norm(Lowering& call) {
  const View squares = call.emit.summed(power(call.in(0), 2), {});
  const double limit = call.real("max_norm");
  call.emit.assign(call.out(), call.in(0) * (limit / maximum(sqrt_of(squares), limit)));
}

}  // namespace

void add_tensor_ops(OpTable& ops) {
  const Facts reshapes{.kind = OpKind::Reshape};
  const LoweringRule reshape_first = [](C c) { reshape(c, 0); };
  ops.add("shape64",
          {.refine = refine_shape, .lower = [](C c) { c.set_integers(c.operand(0).view.shape()); }});
  ops.add("reshape reshape_ flatten flatten_ squeeze unsqueeze",
          {.facts = reshapes, .lower = reshape_first, .tiling = tiling::reshape});
  ops.add("squeeze_", {.lower = reshape_first});
  ops.add("unsqueeze_", {.refine = refine_unsqueeze_in_place, .lower = reshape_first});
  ops.add("reshape_grad flatten_grad squeeze_grad unsqueeze_grad", {.lower = [](C c) { reshape(c, 1); }});
  ops.add("transpose", {.facts = reshapes,
                        .shape = transpose_shape,
                        .lower = [](C c) { c.emit.assign(c.out(), c.in(0).permuted(c.integers("perm"))); },
                        .tiling = tiling::transpose});
  ops.add("transpose_grad",
          {.lower = [](C c) { c.emit.assign(c.out().permuted(c.integers("perm")), c.in(0)); }});
  ops.add("flip", {.gradient = undone_by("flip")});

  ops.add(
      "slice",
      {.length_role = LengthRole::Prefix, .lower = slice, .takes_padding = true, .tiling = tiling::slice});
  ops.add("concat", {.shape = concat_shape,
                     .length_role = LengthRole::Concatenation,
                     .lower = concat,
                     .tiling = tiling::concat});
  ops.add("split", {.lower = [](C c) { split_along(c, 2); }});
  ops.add("split_with_num",
          {.lower = [](C c) { split_along(c, 1); }, .gradient = first_gradient(split_gradient)});
  ops.add("unbind", {.gradient = undone_by("stack")});
  ops.add("gather",
          {.length_role = LengthRole::Lookup,
           .lower = [](C c) { take(c.emit, c.out(), c.in(0), convert<Index>(c.number(2)), c.in(1)); },
           .takes_padding = true});
  ops.add("scatter", {.lower = scatter, .takes_padding = true});
  ops.add("topk", {.length_role = LengthRole::TopK, .lower = [](C c) { lower_top_k(c, c.in(1)); }});

  ops.add("sum", {.lower = [](C c) { add_over_axes(c, false); }, .tiling = tiling::sum});
  ops.add("sum_grad", {.lower = [](C c) { spread_over_axes(c, false); }});
  ops.add("mean", {.lower = [](C c) { add_over_axes(c, true); }, .tiling = tiling::reduction});
  ops.add("mean_grad", {.lower = [](C c) { spread_over_axes(c, true); }});
  ops.add("logsumexp max", {.tiling = tiling::reduction});
  ops.add("take_along_axis", {.tiling = tiling::along_axis});
  ops.add("squared_l2_norm",
          {.lower = [](C c) { sum_over(c.emit, c.out(), power(c.in(0), 2), c.in(0), {}, false); }});
  ops.add("clip_by_norm", {.lower = clip_by_norm});
}

}  // namespace graphopt::paddle
