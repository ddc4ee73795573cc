// Paddle's ops that reshape, slice, join and repeat tensors.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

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

/// A part of a tensor. Strides are positive, so an axis that is to be read backwards is listed.
struct Part {
  View view;
  Dims reversed;
};

/// By the attribute `axes`, and operands from `starts` on: the starts, the ends and perhaps the steps.
Part part_of(const Lowering& call, const View& whole, Slot starts, bool has_steps) {
  const Dims axes = call.integers("axes");
  const Dims first = call.whole_numbers(starts);
  const Dims ends = call.whole_numbers(starts + 1);
  const Dims steps = has_steps ? call.whole_numbers(starts + 2) : Dims(axes.size(), 1);
  if (first.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size())
    fail("the op needs a start and an end for each axis");
  Part part{whole};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (steps[i] >= 0) {
      part.view = part.view.between(axes[i], first[i], ends[i], steps[i]);
      continue;
    }
    const Index size = whole.dim(axes[i]);
    const auto place = [&](Index at) { return std::clamp<Index>(at < 0 ? at + size : at, -1, size - 1); };
    const Index step = -std::max(steps[i], -size - 1);
    const Index count = (std::max<Index>(place(first[i]) - place(ends[i]), 0) + step - 1) / step;
    part.view = part.view.sliced(axes[i], count == 0 ? 0 : place(first[i]) - (count - 1) * step, count, step);
    part.reversed.push_back(axes[i]);
  }
  return part;
}

void read_part(Lowering& call, const View& output, const Part& part) {
  resample(call.emit, flipping(part.reversed), output.reshaped(part.view.shape()), part.view);
}

void write_part(Lowering& call, const Part& part, const View& values) {
  resample(call.emit, flipping(part.reversed), part.view, values.broadcast(part.view.shape()));
}

/// The one place to take along one axis, if it is known only when the step runs, as in a loop over a
/// sequence.
View computed_position(const Lowering& call, Slot slot) {
  const Dims axes = call.integers("axes");
  const Lowered& starts = call.operand(slot);
  const View start = starts.members.size() == 1 ? starts.members[0].vector : starts.view;
  const bool is_computed = start && !starts.numbers && !call.emit.known_values(start);
  return is_computed && axes.size() == 1 && call.integers("decrease_axis") == axes ? start.reshaped({})
                                                                                   : View();
}

void slice(Lowering& call) {
  if (call.pads()) {
    require(call.whole_numbers(1) == Dims{0}, "a computed end with a start other than 0");
    call.result().count = take_prefix(call.emit, call.out(), call.in(0), call.in(2));
    return;
  }
  require(!call.operand(0).count, "an operand whose size depends on the data");
  if (const View position = computed_position(call, 1))
    return take(call.emit, call.out(), call.in(0), call.integers("axes")[0], position, true);
  read_part(call, call.out(), part_of(call, call.in(0), 1, false));
}

void slice_grad(Lowering& call, bool has_steps) {
  call.emit.assign(call.out(), 0);
  if (const View position = computed_position(call, 2))
    return put(call.emit, call.out(), call.integers("axes")[0], position, call.in(1), Reduction::None);
  const Part part = part_of(call, call.out(), 2, has_steps);
  write_part(call, part, call.in(1).reshaped(part.view.shape()));
}

/// What is assigned to a part broadcasts to it as it is indexed, which is without the axes that it loses.
View as_assigned(const Lowering& call, const View& values, const View& part) {
  Dims lost = call.integers("decrease_axes");
  std::ranges::sort(lost);
  View view = values;
  if (!call.integers("none_axes").empty() && view.elements() == part.elements())
    return view.reshaped(part.shape());
  while (view.rank > part.rank - std::ssize(lost) && view.dim(0) == 1) view = view.selected(0, 0);
  while (view.rank < part.rank - std::ssize(lost)) view = view.unsqueezed(0);
  for (const Index axis : lost) view = view.rank < part.rank ? view.unsqueezed(axis) : view;
  return view;
}

void set_value(Lowering& call, View values, Slot starts) {
  if (values.buffer == call.in(0).buffer) values = call.emit.computed(values, values.shape(), values.element);
  call.emit.assign(call.out_in_place(), call.in(0));
  const Part part = part_of(call, call.out(), starts, true);
  write_part(call, part, as_assigned(call, values, part.view));
}

void set_value_with_tensor_grad(Lowering& call) {
  const Part part = part_of(call, call.in(1), 2, true);
  if (call.out(1)) {
    const View terms = call.emit.scratch(part.view.shape(), part.view.element);
    read_part(call, terms, part);
    call.emit.sum({{as_assigned(call, call.out(1), terms), terms}});
  }
  if (!call.out(0)) return;
  call.emit.assign(call.out(0), call.in(1));
  call.emit.assign(part_of(call, call.out(0), 2, true).view, 0);
}

/// Cuts `whole` into the members of result 0. `like` gives the sizes of those that are not computed.
void split_into_members(Lowering& call, const View& whole, Index axis, const std::vector<View>& like = {}) {
  const std::vector<View> parts = call.out_members();
  Index start = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const View& model = i < like.size() ? like[i] : parts[i];
    if (model.elements() == 0) continue;
    if (parts[i]) call.emit.assign(parts[i], whole.sliced(axis, start, model.dim(axis)));
    start += model.dim(axis);
  }
}

void split_evenly(Lowering& call) {
  if (!call.operand(0).count) return split_into_members(call, call.in(0), call.whole_number(1));
  const std::vector<View> parts = call.out_members();
  call.result().count = split_padded(call.emit, parts, call.padded(0));
}

void stack(Lowering& call) {
  const std::vector<View> parts = call.members(0);
  if (call.out().dim(call.integer("axis")) != std::ssize(parts))
    fail("the op's operands do not fill its result");
  for (Index i = 0; const View& part : parts)
    call.emit.assign(call.out().selected(call.integer("axis"), i++), part);
}

void unstack(Lowering& call, Slot whole) {
  for (Index i = 0; const View& part : call.out_members()) {
    const View layer = call.in(whole).selected(call.integer("axis"), i++);
    if (part) call.emit.assign(part, layer);
  }
}

/// For ops that spread each member of a tuple: along an axis of its own for a grid, and otherwise by
/// broadcasting.
void add_spreading(OpTable& ops, const std::string& name, bool makes_grid) {
  const auto lined_up = [=](const View& small, const View& large, std::size_t i) {
    return makes_grid ? along(small, large, static_cast<Index>(i)) : small;
  };
  ops.add(name, {.lower = [=](C c) {
            const std::vector<View> parts = c.members(0);
            const std::vector<View> results = c.out_members();
            for (std::size_t i = 0; i < std::min(results.size(), parts.size()); ++i)
              c.emit.assign(results[i], lined_up(parts[i], results[i], i));
          }});
  ops.add(name + "_grad", {.lower = [=](C c) {
            const std::vector<View> gradients = c.members(1);
            const std::vector<View> results = c.out_members();
            for (std::size_t i = 0; i < std::min(results.size(), gradients.size()); ++i) {
              if (results[i])
                store_gradient(c, lined_up(results[i], gradients[i], i), gradients[i], gradients[i]);
            }
          }});
}

void add_repetition(OpTable& ops, const std::string& name, bool by_element) {
  ops.add(name, {.lower = [=](C c) {
            const auto [whole, unit] = as_repetition(c.out(), c.in(0), by_element);
            c.emit.assign(whole, unit);
          }});
  ops.add(name + "_grad", {.lower = [=](C c) {
            const auto [whole, unit] = as_repetition(c.in(1), c.out(), by_element);
            c.emit.sum({{unit, whole}});
          }});
}

View diagonal_of(const Lowering& call, const View& view) {
  return view.diagonal(call.integer("offset"), call.integer("axis1", call.integer("dim1", 0)),
                       call.integer("axis2", call.integer("dim2", 1)));
}

void fill_diagonal(Lowering& call, const View& values, double elsewhere = 0) {
  call.emit.assign(call.out(), elsewhere);
  call.emit.assign(diagonal_of(call, call.out()), values);
}

/// From a vector to a matrix, or the other way.
void diag(Lowering& call, const View& input) {
  input.rank < 2 ? fill_diagonal(call, input, call.real("padding_value", 0))
                 : call.emit.assign(call.out(), diagonal_of(call, input));
}

void roll(Lowering& call, Slot input, Index sign) {
  Dims shifts = call.whole_numbers(input + 1);
  for (Index& shift : shifts) shift = std::max(shift, -INT64_MAX) * sign;
  const Dims axes = call.integers("axis");
  const Dims shape = axes.empty() ? Dims{call.out().elements()} : call.result_shape();
  resample(call.emit, rolling(axes.empty() ? Dims{0} : axes, shifts), call.out().reshaped(shape),
           call.in(input).reshaped(shape));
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

void concat(Lowering& call) {
  if (!call.pads()) return concatenate(call.emit, call.out(), call.members(0), call.whole_number(1));
  call.result().count = concatenate_padded(call.emit, call.out(), call.operand(0).members);
}

// Paddle's set_value_grad is not told which elements were set, and passes all of the gradient on.
ValueId zero_where_set(Builder& builder, const Op& op, ValueId gradient, const Type& type) {
  Op zeroing{.operands = op.operands};
  zeroing.operands[0] = gradient;
  for (const char* name : {"axes", "decrease_axes", "none_axes"}) {
    if (const Attribute* own = op.attribute(name)) zeroing.set(*own);
  }
  zeroing.set(pir::int64_list("shape", {1}));
  zeroing.set(pir::make("values", AttributeList{0.0}, "0.a_f64[]"));
  return emit(builder, "set_value", zeroing.operands, zeroing.attributes, type);
}

}  // namespace

void add_tensor_ops(OpTable& ops) {
  const Facts reshapes{.kind = OpKind::Reshape};
  const LoweringRule reshape_first = [](C c) { reshape(c, 0); };
  const LoweringRule shape = [](C c) { c.set_integers(c.operand(0).view.shape()); };
  const Decomposition from_inputs{tiling::shape_from_inputs, "shapes follow from those of the inputs"};
  ops.add("shape64", {.refine = refine_shape, .lower = shape, .decompose = from_inputs});
  ops.add("shape", {.lower = shape, .decompose = from_inputs});
  ops.add("numel", {.lower = [](C c) { c.set_integers({c.in(0).elements()}); }});
  ops.add("reshape reshape_ flatten flatten_ squeeze unsqueeze",
          {.facts = reshapes, .lower = reshape_first, .tiling = tiling::reshape});
  ops.add("squeeze_", {.lower = reshape_first});
  ops.add("unsqueeze_", {.refine = refine_unsqueeze_in_place, .lower = reshape_first});
  ops.add("reshape_grad flatten_grad squeeze_grad unsqueeze_grad", {.lower = [](C c) { reshape(c, 1); }});
  ops.add("transpose", {.facts = reshapes,

                        .lower = [](C c) { c.emit.assign(c.out(), c.in(0).permuted(c.integers("perm"))); },
                        .tiling = tiling::transpose});
  ops.add("transpose_grad",
          {.lower = [](C c) { c.emit.assign(c.out().permuted(c.integers("perm")), c.in(0)); }});
  ops.add("flip", {.lower = [](C c) { resample(c.emit, flipping(c.integers("axis")), c.out(), c.in(0)); },
                   .gradient = undone_by("flip")});
  ops.add("roll", {.lower = [](C c) { roll(c, 0, 1); }});
  ops.add("roll_grad", {.lower = [](C c) { roll(c, 1, -1); }});
  ops.add("diagonal", {.lower = [](C c) { c.emit.assign(c.out(), diagonal_of(c, c.in(0))); }});
  ops.add("diagonal_grad", {.lower = [](C c) { fill_diagonal(c, c.in(1)); }});
  ops.add("diag_embed", {.lower = [](C c) { fill_diagonal(c, c.in(0)); }});
  ops.add("diag", {.lower = [](C c) { diag(c, c.in(0)); }});
  ops.add("diag_grad", {.lower = [](C c) { diag(c, c.in(1)); }});
  ops.add("trace", {.lower = [](C c) { c.emit.sum({{c.out().unsqueezed(-1), diagonal_of(c, c.in(0))}}); }});
  ops.add("trace_grad", {.lower = [](C c) { fill_diagonal(c, c.in(1).unsqueezed(-1)); }});
  ops.add("triu triu_grad",
          {.lower = [](C c) { keep_triangle(c.emit, c.out(), c.in(0), c.integer("diagonal"), true); }});
  ops.add("tril tril_grad",
          {.lower = [](C c) { keep_triangle(c.emit, c.out(), c.in(0), c.integer("diagonal"), false); }});

  ops.add(
      "slice",
      {.length_role = LengthRole::Prefix, .lower = slice, .takes_padding = true, .tiling = tiling::slice});
  ops.add("slice_grad", {.lower = [](C c) { slice_grad(c, false); }});
  ops.add("strided_slice", {.lower = [](C c) { read_part(c, c.out(), part_of(c, c.in(0), 1, true)); }});
  ops.add("strided_slice_grad", {.lower = [](C c) { slice_grad(c, true); }});
  ops.add("set_value", {.lower = [](C c) { set_value(c, listed_values(c, c.integers("shape")), 1); },
                        .gradient = first_gradient(zero_where_set)});
  ops.add("set_value_with_tensor", {.lower = [](C c) { set_value(c, c.in(1), 2); }});
  ops.add("set_value_with_tensor_grad", {.lower = set_value_with_tensor_grad});

  ops.add("concat", {.length_role = LengthRole::Concatenation, .lower = concat, .tiling = tiling::concat});
  ops.add("concat_grad",
          {.lower = [](C c) { split_into_members(c, c.in(1), c.whole_number(2), c.members(0)); }});
  ops.add("split", {.lower = [](C c) { split_into_members(c, c.in(0), c.whole_number(2)); }});
  ops.add("split_with_num", {.length_role = LengthRole::EqualParts,
                             .lower = split_evenly,
                             .takes_padding = true,
                             .gradient = first_gradient(split_gradient)});
  ops.add("split_grad", {.lower = concat});
  ops.add("stack unstack_grad", {.lower = stack});
  ops.add("stack_grad", {.lower = [](C c) { unstack(c, 1); }});
  ops.add("unstack", {.lower = [](C c) { unstack(c, 0); }});
  ops.add("unbind", {.lower = [](C c) { unstack(c, 0); }, .gradient = undone_by("stack")});

  ops.add("expand expand_as", {.lower = [](C c) { c.emit.assign(c.out(), c.in(0)); }});
  ops.add("expand_grad expand_as_grad", {.lower = [](C c) { store_gradient(c, c.out(), c.in(1), c.in(1)); }});
  add_spreading(ops, "meshgrid", true);
  add_spreading(ops, "broadcast_tensors", false);
  add_repetition(ops, "tile", false);
  add_repetition(ops, "repeat_interleave", true);
}

}  // namespace graphopt::paddle
