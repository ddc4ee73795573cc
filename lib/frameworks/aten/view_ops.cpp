// ATen ops that take views or write through them, and arithmetic on sizes.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

/// An integer that a program with dynamic shapes may compute. If so it is operand `slot`, which advances.
Index size_argument(const Lowering& call, std::string_view name, Slot& slot, std::optional<Index> fallback) {
  return is_operand(call, name) ? convert<Index>(call.number(slot++)) : call.integer(name, fallback);
}

/// The part of `view` that the attributes dim, start, end and step select.
View slice_of(const Lowering& call, const View& view, Slot next_operand) {
  const Index axis = call.integer("dim", 0);
  const Index start = size_argument(call, "start", next_operand, 0);
  const Index end = size_argument(call, "end", next_operand, view.dim(axis));
  return view.between(axis, start, end, size_argument(call, "step", next_operand, 1));
}

void reshape(Lowering& call) {
  const View view = call.in(0).reshaped(call.result_shape());
  if (view) return call.set(0, view);
  call.emit.assign(call.out().reshaped(call.in(0).shape()), call.in(0));
}

void slice(Lowering& call) {
  if (!call.pads()) return call.set(0, slice_of(call, call.in(0), 1));
  require(call.integer("start", 0) == 0 && call.integer("step", 1) == 1,
          "a computed end with a start or a step");
  call.takes_padding = true;
  call.result().count = take_prefix(call.emit, call.out(), call.in(0), call.in(1));
}

void split(Lowering& call) {
  const Index axis = call.in(0).axis(call.integer("dim", 0));
  Index start = 0;
  for (Slot slot = 0; slot < call.op.results.size(); ++slot) {
    const Dims shape = call.result_shape(slot);
    if (std::ssize(shape) <= axis) fail("the op's result {} has too few axes", slot);
    call.set(slot, call.in(0).sliced(axis, start, shape[static_cast<std::size_t>(axis)]));
    start += shape[static_cast<std::size_t>(axis)];
  }
}

void select(Lowering& call) {
  Slot next = 1;
  call.set(0, call.in(0).selected(call.integer("dim"), size_argument(call, "index", next, std::nullopt)));
}

void slice_backward(Lowering& call) {
  call.emit.assign(call.out(), 0);
  call.emit.assign(slice_of(call, call.out(), 1 + computed_sizes_in(call, "input_sizes")), call.in(0));
}

void slice_scatter(Lowering& call) {
  call.emit.assign(call.out(), call.in(0));
  call.emit.assign(slice_of(call, call.out(), 2), call.in(1));
}

void select_scatter(Lowering& call, const Formula& rest, Slot selected) {
  call.emit.assign(call.out(), rest);
  auto last = static_cast<Slot>(call.op.operands.size() - 1);
  const Index position = size_argument(call, "index", last, std::nullopt);
  call.emit.assign(call.out().selected(call.integer("dim"), position), call.in(selected));
}

/// The elements of `base`'s storage that the attributes stride and storage_offset select, in that shape.
View strided(const Lowering& call, const View& base, const Dims& shape) {
  View view = dense_view(base.buffer, base.element, shape);
  const Dims strides = call.integers("stride");
  const Index room = call.emit.buffers[base.buffer].bytes / bytes_of(base.element);
  view.offset = call.integer("storage_offset", base.offset);
  const Index most = view.elements() == 0 ? kMostBytes : room;
  bool fits = strides.size() == shape.size() && view.offset >= 0 && view.offset <= most;
  for (int axis = 0; fits && axis < view.rank; ++axis) {
    const Index stride = view.strides[axis] = strides[static_cast<std::size_t>(axis)];
    fits = stride >= 0 && stride <= (view.dims[axis] > 1 ? most / (view.dims[axis] - 1) : kMostBytes);
  }
  if (!fits || view.extent() > room) fail("the op's strides reach beyond its operand's storage");
  return view;
}

// The strides are those of the operand's storage, so it is copied to the same place in a new one.
void as_strided_scatter(Lowering& call) {
  View copy = call.in(0);
  copy.buffer =
      call.emit.scratch({call.emit.buffers[copy.buffer].bytes / bytes_of(copy.element)}, copy.element).buffer;
  call.emit.assign(copy, call.in(0));
  call.emit.assign(strided(call, copy, call.in(1).shape()), call.in(1));
  call.emit.assign(call.out(), copy);
}

View diagonal_of(const Lowering& call, const View& view) {
  return view.diagonal(call.integer("offset", 0), call.integer("dim1", 0), call.integer("dim2", 1));
}

void diagonal_scatter(Lowering& call) {
  call.emit.assign(call.out(), call.in(0));
  call.emit.assign(diagonal_of(call, call.out()), call.in(1));
}

void unfold(Lowering& call) {
  const View windows = call.in(0).at_least_vector().windows(call.integer("dimension"), call.integer("size"),
                                                            call.integer("step"));
  call.set(0, call.in(0).rank == 0 ? windows.selected(0, 0) : windows);
}

void transpose(Lowering& call) {
  call.set(0, call.in(0).rank == 0 ? call.in(0)
                                   : call.in(0).transposed(call.integer("dim0"), call.integer("dim1")));
}

/// What a tensor's layout says, which is known while the program is compiled.
LoweringRule layout_number(Index (*number)(const Lowering&, const View&)) {
  return [=](Lowering& call) { call.result().numbers = {{static_cast<double>(number(call, call.in(0)))}}; };
}

Index is_contiguous(const Lowering& call, const View& view) {
  const AttributeValue* format = call.attribute("memory_format");
  const bool has_channels_last =
      format != nullptr && to_json(*format).find("channels_last") != std::string::npos;
  if (has_channels_last && view.rank < 4) return 0;
  return (has_channels_last ? view.moved(1, -1) : view).is_contiguous() ? 1 : 0;
}

void unbind(Lowering& call) {
  for (Slot slot = 0; slot < call.op.results.size(); ++slot)
    call.set(slot, call.in(0).selected(call.integer("dim", 0), slot));
}

/// A function of two sizes, which is evaluated while the program is compiled.
OpRecord size_function(std::function<double(double, double)> function) {
  return {.lower = [function = std::move(function)](Lowering& call) {
    std::vector<double> arguments;
    Slot next = 0;
    for (const AttributeValue& item : call.items("args"))
      arguments.push_back(is_operand(item) ? call.number(next++) : item.real().value_or(NAN));
    if (arguments.size() != 2) fail("the op needs two arguments");
    call.result().numbers = {{function(arguments[0], arguments[1])}};
  }};
}

void assert_scalar(Lowering& call) {
  if ((call.op.operands.empty() ? call.real("self") : call.number(0)) == 0)
    fail("{}", call.text("assert_msg"));
}

// As a lookup that is out of range unless the condition holds, which ends the step with the op's place.
void assert_async(Lowering& call) {
  const View position = call.emit.computed(equal(call.in(0).reshaped({}), 0), {}, Element::I64);
  call.emit.emit(
      {Gather{1, {1}, {0}, false, call.emit.op}, {position, position, call.emit.status, position}});
}

void refine_assert(const OpContext& /*call*/, Facts& facts) {
  if (facts.effect == Effect::Ordered) facts.kind = OpKind::Assert;
}

}  // namespace

void add_view_ops(OpTable& ops) {
  // Every result shares the storage of operand 0. For an op that only may, such as reshape, that is the safe
  // assumption.
  const Facts view{.views = {{0, 0}}};
  ops.add("view _unsafe_view", {.facts = view, .lower = reshape, .tiling = tiling::reshape("size")});
  ops.add("reshape", {.facts = view, .lower = reshape, .tiling = tiling::reshape("shape")});
  ops.add("squeeze lift_fresh", {.facts = view, .lower = reshape});
  ops.add("unsqueeze squeeze.dim squeeze.dims",
          {.facts = view, .lower = reshape, .tiling = tiling::reshape()});
  ops.add("alias detach",
          {.facts = view, .may_copy = true, .lower = reshape, .tiling = tiling::pointwise({{0}})});
  ops.add("contiguous", {.facts = view, .may_copy = true});
  ops.add("expand", {.facts = view,
                     .lower = [](C c) { c.set(0, c.in(0).broadcast(c.result_shape())); },
                     .tiling = tiling::expand});
  ops.add("t", {.facts = view,
                .lower = [](C c) { c.set(0, c.in(0).rank < 2 ? c.in(0) : c.in(0).transposed()); },
                .tiling = tiling::transposition});
  ops.add("transpose.int", {.facts = view, .lower = transpose, .tiling = tiling::transposition});
  ops.add("permute", {.facts = view,
                      .lower = [](C c) { c.set(0, c.in(0).permuted(c.integers("dims"))); },
                      .tiling = tiling::transposition});
  ops.add("slice.Tensor",
          {.facts = view, .length_role = LengthRole::Prefix, .lower = slice, .tiling = tiling::slice});
  ops.add("split.Tensor split_with_sizes", {.facts = view, .lower = split, .tiling = tiling::split});
  ops.add("tensor_split.sections", {.facts = view, .lower = split, .tiling = tiling::tensor_split});
  ops.add("unsafe_split.Tensor unsafe_split_with_sizes", {.facts = view, .lower = split});
  ops.add("as_strided",
          {.facts = view, .lower = [](C c) { c.set(0, strided(c, c.in(0), c.result_shape())); }});
  ops.add("as_strided_scatter", {.lower = as_strided_scatter});
  ops.add("diagonal", {.facts = view, .lower = [](C c) { c.set(0, diagonal_of(c, c.in(0))); }});
  ops.add("diagonal_scatter", {.lower = diagonal_scatter});
  ops.add("unfold", {.facts = view, .lower = unfold});
  ops.add("select.int", {.facts = view, .lower = select, .tiling = tiling::select});
  ops.add("slice_scatter", {.lower = slice_scatter});
  ops.add("slice_backward", {.lower = slice_backward, .tiling = tiling::slice_backward});
  ops.add("select_scatter", {.lower = [](C c) { select_scatter(c, c.in(0), 1); }});
  ops.add("select_backward",
          {.lower = [](C c) { select_scatter(c, 0, 0); }, .tiling = tiling::select_backward});
  ops.add("unbind.int", {.facts = view, .lower = unbind, .tiling = tiling::select});
  ops.add(
      "_conj _neg_view _reshape_alias adjoint broadcast_to chunk conj dsplit.array "
      "dsplit.int expand_as flatten.using_ints hsplit.array hsplit.int imag linalg_diagonal mH mT "
      "matrix_H moveaxis.int moveaxis.intlist movedim.int movedim.intlist narrow narrow.Tensor numpy_T "
      "positive ravel real reshape_as resolve_conj resolve_neg slice_inverse split.sizes swapaxes swapdims "
      "tensor_split.indices tensor_split.tensor_indices_or_sections to.device to.dtype "
      "to.dtype_layout to.other unflatten.int unsafe_chunk "
      "view.dtype view_as view_as_complex view_as_real vsplit.array vsplit.int",
      {view});
  // Views of sparse, nested and dual tensors, and conversions that may return their operand.
  ops.add(
      "_autocast_to_full_precision _autocast_to_reduced_precision _fw_primal _indices _make_dual "
      "_nested_get_values _nested_view_from_buffer _nested_view_from_jagged _sparse_broadcast_to _values "
      "ccol_indices coalesce col_indices crow_indices indices pin_memory row_indices values",
      {view});
  ops.add("_c10d_functional::wait_tensor", {.lower = reshape});

  ops.add("sym_size.int",
          {.lower = layout_number([](const Lowering& c, const View& x) { return x.dim(c.integer("dim")); }),
           .decompose = {tiling::size_from_input,
                         "a dynamic length is the product of the lengths of inputs that its type names"}});
  ops.add("sym_stride.int", {.lower = layout_number([](const Lowering& c, const View& x) {
                               return x.strides[x.axis(c.integer("dim"))];
                             })});
  ops.add("sym_numel",
          {.lower = layout_number([](const Lowering& /*c*/, const View& x) { return x.elements(); })});
  ops.add("sym_storage_offset",
          {.lower = layout_number([](const Lowering& /*c*/, const View& x) { return x.offset; })});
  ops.add("sym_is_contiguous", {.lower = layout_number(is_contiguous)});
  ops.add("_local_scalar_dense", {.lower = [](C c) { c.result() = c.operand(0); }});
  ops.add("sym::add", size_function(std::plus()));
  ops.add("sym::sub", size_function(std::minus()));
  ops.add("sym::mul", size_function(std::multiplies()));
  ops.add("sym::truediv", size_function(std::divides()));
  ops.add("sym::floordiv", size_function([](double a, double b) { return std::floor(a / b); }));
  ops.add("sym::mod", size_function([](double a, double b) { return a - b * std::floor(a / b); }));
  ops.add("sym::sym_max", size_function([](double a, double b) { return std::max(a, b); }));
  ops.add("sym::sym_min", size_function([](double a, double b) { return std::min(a, b); }));
  ops.add("sym::eq", size_function(std::equal_to()));
  ops.add("sym::ne", size_function(std::not_equal_to()));
  ops.add("sym::ge", size_function(std::greater_equal()));
  ops.add("sym::gt", size_function(std::greater()));
  ops.add("sym::le", size_function(std::less_equal()));
  ops.add("sym::lt", size_function(std::less()));

  ops.add("_assert_scalar", {.refine = refine_assert, .lower = assert_scalar});
  ops.add("_assert_tensor_metadata", {.refine = refine_assert, .lower = [](C /*c*/) {}});
  ops.add("_assert_async _assert_async.msg", {.refine = refine_assert, .lower = assert_async});
}

}  // namespace graphopt::aten
