// The shapes of ops that make, rearrange, index or reduce tensors.

#include <cmath>

#include "frameworks/paddle/shapes/shapes.hpp"
#include "frameworks/tile_cuts.hpp"
#include "support/error.hpp"

namespace graphopt::paddle {
namespace {

void like_first_operand(S c) { c.set(c.shape(0)); }

void broadcast_operands(S c) {
  Sizes dims;
  for (Slot slot = 0; slot < c.op.operands.size(); ++slot) dims = broadcast(dims, c.shape(slot));
  c.set(dims);
}

/// Gives each result the same shape.
void set_all(S c, const Sizes& dims) {
  for (Slot slot = 0; slot < c.results.size(); ++slot) c.set(slot, dims);
}

Sizes inserted(const Sizes& dims, std::int64_t axis, const Sizes& sizes) {
  const std::size_t at = axis_at(axis, dims.size() + 1);
  return joined(joined(part_of(dims, 0, at), sizes), part_of(dims, at, dims.size()));
}

Sizes without_axes(const Sizes& dims, const Integers& axes, bool keeps_them = false) {
  std::vector<bool> is_gone(dims.size());
  for (const std::int64_t axis : axes) is_gone[axis_at(axis, dims.size())] = true;
  Sizes rest;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    if (!is_gone[axis] || keeps_them) rest.push_back(is_gone[axis] ? 1 : dims[axis]);
  }
  return rest;
}

// Making

void arange(S c) {
  const Size span = c.number(1) - c.number(0);
  const Size step = c.number(2);
  if (!is_float(c.type(c.op.results[0]).element) || step.is_always(1))
    return c.set(
        {step.high() < 0
             ? ceil_divide(span * -1, step * -1)
             : ceil_divide(span.low() == std::floor(span.low()) ? span : span.through(std::ceil), step)});
  if (span.is_exact() && step.is_exact() && step.high() != 0) {
    const double count = std::ceil(span.high() / step.high());
    c.set({Size::between(count, count)});
  }
}

void eye(S c) {
  const Size columns = c.number(1);
  c.set({c.number(0), columns.is_always(-1) ? c.number(0) : columns});
}

// Rearranging

// A size of 0 is the operand's, and one of -1 is what the others leave.
void reshape_to(S c, Sizes dims) {
  Sizes source = c.shape(0);
  const Sizes& declared = c.results[0].dims;
  if (dims.size() != declared.size()) return;
  std::vector<std::size_t> open;
  for (std::size_t i = 0; i < dims.size(); ++i) {
    if (dims[i].is_always(0) && i < source.size()) dims[i] = source[i];
    if (!declared[i].is_unknown()) dims[i] = declared[i];
    if (dims[i].low() < 0) open.push_back(i);
  }
  if (open.size() == 1) {
    Sizes others;
    for (const Size& size : without_axis(dims, static_cast<std::int64_t>(open[0]))) {
      const auto same = std::ranges::find_if(source, [&](const Size& each) { return each.is_same_as(size); });
      same == source.end() ? others.push_back(size) : static_cast<void>(source.erase(same));
    }
    dims[open[0]] = floor_divide(product(source), product(others));
  }
  c.set(dims);
}

void flatten(S c) {
  const Sizes& dims = c.shape(0);
  if (dims.empty()) return c.set({1});
  const std::size_t first = axis_at(c.integer("start_axis"), dims.size());
  const std::size_t end = axis_at(c.integer("stop_axis"), dims.size()) + 1;
  c.set(joined(joined(part_of(dims, 0, first), {product(part_of(dims, first, end))}),
               part_of(dims, end, dims.size())));
}

// An axis that is not of length 1 stays, and the file's rank says whether any does.
void squeeze(S c) {
  const Sizes& dims = c.shape(0);
  Integers axes = c.integers("axis");
  for (std::int64_t axis = 0, count = axes.empty() ? std::ssize(dims) : 0; axis < count; ++axis)
    axes.push_back(axis);
  if (dims.size() == c.results[0].dims.size()) return c.set(dims);
  if (dims.size() - axes.size() != c.results[0].dims.size())
    std::erase_if(axes, [&](std::int64_t axis) { return dims[axis_at(axis, dims.size())].high() != 1; });
  c.set(without_axes(dims, axes));
}

void unsqueeze(S c) {
  Sizes dims = c.shape(0);
  for (const std::int64_t axis : c.integers("axis")) dims = inserted(dims, axis, {1});
  c.set(dims);
}

void transpose(S c) {
  const Sizes& source = c.shape(0);
  const bool is_inverse = c.op.facts.kind == OpKind::Gradient;
  const Integers order = c.integers("perm");
  Sizes dims = source;
  for (std::size_t i = 0; i < order.size(); ++i) {
    const std::size_t other = axis_at(order[i], source.size());
    dims.at(is_inverse ? other : i) = source.at(is_inverse ? i : other);
  }
  c.set(dims);
}

/// The numbers line up with the operand's last axes.
void spread(S c, const Sizes& numbers, Size (*combine)(const Size& length, const Size& number)) {
  Sizes dims = c.shape(0);
  while (dims.size() < numbers.size()) dims.insert(dims.begin(), 1);
  const std::size_t first = dims.size() - numbers.size();
  for (std::size_t i = 0; i < numbers.size(); ++i) dims[first + i] = combine(dims[first + i], numbers[i]);
  c.set(dims);
}

Size expanded(const Size& length, const Size& number) {
  return number.high() < 0 || (number.low() < 0 && length.low() > 1) ? length : number;
}

void concatenate(S c) {
  const std::vector<Inferred>& parts = c.in(0).members;
  Sizes dims = parts.at(0).dims;
  const std::size_t along = axis_at(c.integer("axis"), dims.size());
  for (std::size_t i = 1; i < parts.size(); ++i) {
    for (std::size_t axis = 0; axis < dims.size(); ++axis) {
      const Size& size = parts[i].dims.at(axis);
      const bool clashes = size.low() > dims[axis].high() || size.high() < dims[axis].low();
      if (axis != along && clashes && size.low() > 0 && dims[axis].low() > 0)
        fail("the op's operands do not fit");
      dims[axis] = axis == along ? dims[axis] + size : broadcast(dims[axis], size);
    }
  }
  std::vector<Extent> lengths;
  for (const Inferred& part : parts) lengths.push_back(part.dims.at(along).extent().value_or(Extent()));
  if (const std::optional<Extent> whole = joined_length(lengths)) dims[along] = dims[along].spelt_as(*whole);
  c.set(dims);
}

void stack(S c) {
  const std::vector<Inferred>& parts = c.in(0).members;
  c.set(inserted(parts.at(0).dims, c.integer("axis"), {static_cast<double>(parts.size())}));
}

/// Gives the formulas of `part_length` to those sections that have its values.
void spell_as_tiles(const Size& length, Sizes& sections) {
  const Extent whole = length.extent().value_or(Extent());
  const std::int64_t count = std::ssize(sections);
  for (std::int64_t i = 0; i < count && !whole.is_static(); ++i) {
    Size& section = sections[static_cast<std::size_t>(i)];
    if (section.is_same_as(
            floor_divide(length + static_cast<double>(count - 1 - i), static_cast<double>(count))))
      section = section.spelt_as(part_length(whole, i, count));
  }
}

void split_by_sections(S c) {
  const Sizes& dims = c.shape(0);
  const std::int64_t axis = c.integer("axis");
  const Size& length = dims[axis_at(axis, dims.size())];
  Sizes sections = c.setting("sections");
  const Op* source = c.has(1) ? c.producer(c.op.operands[1]) : nullptr;
  if (source != nullptr && source->name == "pd_op.floor_divide") spell_as_tiles(length, sections);
  Size rest = length;
  for (const Size& section : sections) rest = section.high() < 0 ? rest : rest - section;
  for (std::size_t i = 0; i < sections.size(); ++i) {
    const Size& size = sections[i].high() < 0 ? rest : sections[i];
    c.set_member(0, i, with_axis(dims, axis, size.low() < 0 ? Size::between(0, length.high()) : size));
  }
}

void split_evenly(S c) {
  const Sizes& dims = c.shape(0);
  const std::int64_t axis = c.integer("axis");
  c.set(with_axis(dims, axis, floor_divide(dims[axis_at(axis, dims.size())], c.size("num"))));
}

void broadcast_members(S c) {
  Sizes dims;
  for (const Inferred& member : c.in(0).members) dims = broadcast(dims, member.dims);
  c.set(dims);
}

void meshgrid(S c) {
  Sizes dims;
  for (const Inferred& member : c.in(0).members) dims.push_back(product(member.dims));
  c.set(dims);
}

void pad(S c) {
  Sizes dims = c.shape(0);
  const Sizes amounts = c.setting("paddings");
  for (std::size_t i = 0; i < amounts.size(); ++i) dims.at(i / 2) = dims.at(i / 2) + amounts[i];
  c.set(dims);
}

/// Operand 0 with the axis of that attribute replaced, or flattened first.
void repeat(S c, const Size& total) {
  c.set(c.results[0].dims.size() == 1 ? Sizes{total} : with_axis(c.shape(0), c.integer("axis"), total));
}

void repeat_interleave(S c) {
  const Sizes& dims = c.shape(0);
  repeat(c, dims[axis_at(c.integer("axis"), dims.size())] * c.size("repeats"));
}

void repeat_by_tensor(S c) {
  if (const Sizes given = c.setting("output_size"); !given.empty() && given[0].low() > 0)
    return repeat(c, given[0]);
  repeat(c, Size::unknown());
  Size total = 0;
  for (const Size& count : c.numbers(1)) total = total + count;
  repeat(c, total);
}

Size diagonal_length(const Size& rows, const Size& columns, const Size& offset) {
  return offset.low() >= 0 ? minimum(rows, columns - offset) : minimum(rows + offset, columns);
}

void diag(S c) {
  const Sizes& dims = c.shape(0);
  const Size side = product(dims) + std::abs(c.size("offset").high());
  c.set(dims.size() < 2 ? Sizes{side, side} : Sizes{diagonal_length(dims[0], dims[1], c.size("offset"))});
}

void diagonal(S c) {
  const Sizes& dims = c.shape(0);
  const Integers axes{c.integer("axis1"), c.integer("axis2")};
  const Size length = diagonal_length(dims[axis_at(axes[0], dims.size())],
                                      dims[axis_at(axes[1], dims.size())], c.size("offset"));
  c.set(without_axes(dims, axes));  // of `trace`
  c.set(joined(without_axes(dims, axes), {length}));
}

void diag_embed(S c) {
  const Sizes& dims = c.shape(0);
  const Size side = dims.at(dims.size() - 1) + std::abs(c.size("offset").high());
  const std::size_t one = axis_at(c.integer("dim1"), dims.size() + 1);
  const std::size_t other = axis_at(c.integer("dim2"), dims.size() + 1);
  const Sizes rows =
      inserted(without_axis(dims, -1), static_cast<std::int64_t>(std::min(one, other)), {side});
  c.set(inserted(rows, static_cast<std::int64_t>(std::max(one, other)), {side}));
}

void kron(S c) {
  spread(c, c.shape(1), [](const Size& length, const Size& other) { return length * other; });
}

/// Between types of other widths, the last axis changes.
void view_dtype(S c) {
  const auto width = [&](ValueId value) { return static_cast<double>(bytes_of(c.type(value).element)); };
  const Sizes& dims = c.shape(0);
  c.set(with_axis(dims, -1,
                  floor_divide(dims.at(dims.size() - 1) * width(c.op.operands[0]), width(c.op.results[0]))));
}

// Indexing

void slice(S c) {
  Sizes dims = c.shape(0);
  const Integers axes = c.integers("axes");
  const Sizes starts = c.numbers(1);
  const Sizes ends = c.numbers(2);
  const Sizes steps = c.has(3) ? c.numbers(3) : Sizes(axes.size(), 1);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    Size& size = dims[axis_at(axes[i], dims.size())];
    size = slice_of(size, starts.at(i), ends.at(i), steps.at(i)).second;
  }
  c.set(without_axes(dims, c.integers("decrease_axis")));
}

void crop(S c) {
  Sizes dims = c.setting("shape");
  const Sizes offsets = c.setting("offsets");
  for (std::size_t i = 0; i < dims.size(); ++i) {
    if (dims[i].high() < 0) dims[i] = c.shape(0).at(i) - offsets.at(i);
    if (dims[i].low() < 0) dims[i] = Size::between(0, c.shape(0).at(i).high());
  }
  c.set(dims);
}

void gather(S c) {
  const std::int64_t axis = c.integer("axis");
  c.set(with_axis(c.shape(0), axis, product(c.shape(1))));
  c.set(without_axis(c.shape(0), axis));
}

void gather_nd(S c) {
  const Sizes& dims = c.shape(0);
  const Sizes batch = without_axis(c.shape(1), -1);
  c.set(joined(batch, part_of(dims, dims.size() + batch.size() - c.results[0].dims.size(), dims.size())));
}

Size at_most(const Sizes& dims) { return Size::between(0, product(dims).high()); }

void nonzero(S c) { c.set({at_most(c.shape(0)), static_cast<double>(c.shape(0).size())}); }

void unique(S c) {
  const Integers axes = c.integers("axis");
  const Sizes& dims = c.shape(0);
  const Size all = axes.empty() ? product(dims) : dims[axis_at(axes[0], dims.size())];
  const Size count = Size::between(0, all.high());
  c.set(axes.empty() ? Sizes{count} : with_axis(dims, axes[0], count));
  const Slot inverse = c.record.signature->result(c.op.name.ends_with("consecutive") ? "index" : "inverse");
  for (Slot slot = 1; slot < c.results.size(); ++slot) c.set(slot, {slot == inverse ? all : count});
}

void top_k(S c) {
  const Sizes& dims = c.shape(0);
  const std::int64_t axis = c.integer("axis");
  const Size k = c.size("k");
  set_all(c, with_axis(dims, axis, k.is_exact() ? k : at_most({dims[axis_at(axis, dims.size())]})));
}

/// The rows of the result are given by `out_size`, if that is above 0.
void send_and_receive(S c) {
  const Sizes& dims = c.shape(0);
  const Size given = c.size("out_size");
  const Size rows = given.high() <= 0 ? dims.at(0) : given;
  const Sizes others = c.has(c.slot("y")) ? without_axis(c.shape("y"), 0) : Sizes();
  c.set(joined({rows}, broadcast(without_axis(dims, 0), others)));
  c.set(1, {rows});
}

// Reducing

// Ops spell the flag that keeps the axes in several ways, and the file's rank says the same.
void reduce(S c) {
  const Sizes& dims = c.shape(0);
  const std::size_t rank = c.results[0].dims.size();
  const Integers axes =
      c.integers(c.op.attribute("dim") != nullptr || c.slot("dim") != kNone ? "dim" : "axis");
  const bool takes_all = axes.empty() || c.flag("reduce_all") || c.flag("flatten") || c.flag("asvector");
  set_all(c, takes_all ? Sizes(rank, 1) : without_axes(dims, axes, rank == dims.size()));
}

void median(S c) {
  reduce(c);
  c.set(1, joined(c.results[0].dims, {2}));
}

void accumulate(S c) { c.set(c.flag("flatten") ? Sizes{product(c.shape(0))} : c.shape(0)); }

/// Of a sparse gradient, or an op on one: it holds no more than its operands do.
void as_large_as(S c, Slot first) {
  double bytes = 0;
  for (Slot slot = 0; slot < c.op.operands.size(); ++slot) {
    if (c.has(slot) && (slot == 0 || slot >= first))
      bytes += most_bytes(c.program.type_of(c.op.operands[slot]), c.in(slot));
  }
  for (Slot slot = 0; slot < c.results.size(); ++slot) {
    if (c.type(c.op.results[slot]).kind == Type::Kind::Opaque) c.set(slot, {Size::between(0, bytes)});
  }
}

void add_unchanged(OpTable& ops) {
  add_shapes(ops,
             "abs angle imag real conj add_position_encoding affine_channel all_reduce c_allreduce_sum cast "
             "channel_shuffle cholesky clip_by_norm cumprod log_softmax softmax empty_like full_like full_ "
             "fill_diagonal fill_diagonal_tensor flip fused_softmax_mask gumbel_softmax increment index_add "
             "index_elementwise_put index_elementwise_put_with_tensor index_put inverse isfinite isinf isnan "
             "logical_not matrix_power prelu random roll scatter scatter_nd_add sequence_softmax set_value "
             "set_value_with_tensor share_data shuffle_channel spectral_norm temporal_shift tril triu "
             "uniform_inplace cross fused_partial_rope fft_c2c assign_value_",
             like_first_operand);
  add_shapes(ops, "argsort cummax cummin dropout rrelu lrn", [](S c) { set_all(c, c.shape(0)); });
  add_shapes(
      ops,
      "add subtract multiply divide maximum minimum fmax fmin elementwise_pow floor_divide remainder "
      "copysign gammaincc heaviside atan2 complex nextafter isclose less_than less_equal greater_than "
      "greater_equal equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor "
      "bitwise_left_shift bitwise_right_shift where masked_fill lerp",
      broadcast_operands);
  add_shapes(
      ops,
      "channel_shuffle_grad fill_diagonal_grad fill_diagonal_tensor_grad gumbel_softmax_grad imag_grad "
      "real_grad index_add_grad inverse_grad random_grad scatter_grad scatter_nd_add_grad "
      "set_value_with_tensor_grad shuffle_batch_grad uniform_inplace_grad fused_softmax_mask_grad",
      [](S c) { c.set(c.shape("out_grad")); });
  add_shapes(ops, "add_n",
             [](S c) { c.type(c.op.results[0]).is_tensor() ? broadcast_members(c) : as_large_as(c, 1); });
}

}  // namespace

void add_tensor_shapes(OpTable& ops) {
  add_unchanged(ops);
  add_shapes(ops, "full_with_tensor empty uniform gaussian randint truncated_gaussian_random",
             [](S c) { c.set(c.setting("shape")); });
  add_shapes(ops, "arange range_v2", arange);
  add_shapes(ops, "linspace logspace", [](S c) { c.set({c.number(2)}); });
  add_shapes(ops, "eye", eye);
  add_shapes(ops, "shape shape64", [](S c) { c.set({static_cast<double>(c.shape(0).size())}); });
  add_shapes(ops, "one_hot", [](S c) { c.set(joined(c.shape(0), {c.number(1)})); });
  add_shapes(ops, "sequence_mask",
             [](S c) { c.set(joined(c.shape(0), {c.number(1).low() > 0 ? c.number(1) : Size::unknown()})); });
  add_shapes(ops, "multinomial", [](S c) { c.set(with_axis(c.shape(0), -1, c.number(1))); });
  add_shapes(ops, "all_gather",
             [](S c) { c.set(with_axis(c.shape(0), 0, c.shape(0).at(0) * c.size("nranks"))); });

  add_shapes(ops, "reshape legacy_reshape", [](S c) { reshape_to(c, c.numbers(1)); });
  add_shapes(ops, "view_shape", [](S c) { reshape_to(c, c.setting("dims")); });
  add_shapes(ops, "as_strided", [](S c) { c.set(c.setting("dims")); });
  add_shapes(ops, "view_dtype", view_dtype);
  add_shapes(ops, "as_real", [](S c) { c.set(joined(c.shape(0), {2})); });
  add_shapes(ops, "as_complex", spelt("x=*_ -> out"));
  add_shapes(ops, "flatten", flatten);
  add_shapes(ops, "squeeze", squeeze);
  add_shapes(ops, "unsqueeze", unsqueeze);
  add_shapes(ops, "transpose transpose_grad trans_layout", transpose);
  add_shapes(ops, "expand", [](S c) { spread(c, c.numbers(1), expanded); });
  add_shapes(ops, "expand_as", [](S c) { c.set(c.has(1) ? c.shape(1) : c.setting("target_shape")); });
  add_shapes(ops, "tile", [](S c) {
    spread(c, c.numbers(1), [](const Size& length, const Size& count) { return length * count; });
  });
  add_shapes(ops, "kron", kron);
  add_shapes(ops, "concat split_grad split_with_num_grad", concatenate);
  add_shapes(ops, "stack unstack_grad", stack);
  add_shapes(ops, "split", split_by_sections);
  add_shapes(ops, "split_with_num", split_evenly);
  add_shapes(ops, "unbind unstack index_select_strided",
             [](S c) { c.set(without_axis(c.shape(0), c.integer("axis"))); });
  add_shapes(ops, "broadcast_tensors", broadcast_members);
  add_shapes(ops, "meshgrid", meshgrid);
  add_shapes(ops, "pad", pad);
  add_shapes(ops, "repeat_interleave", repeat_interleave);
  add_shapes(ops, "repeat_interleave_with_tensor_index", repeat_by_tensor);
  add_shapes(ops, "diag", diag);
  add_shapes(ops, "diagonal trace", diagonal);
  add_shapes(ops, "diag_embed", diag_embed);

  add_shapes(ops, "slice strided_slice", slice);
  add_shapes(ops, "crop", crop);
  add_shapes(ops, "gather index_select", gather);
  add_shapes(ops, "gather_nd", gather_nd);
  add_shapes(ops, "take_along_axis index_sample reduce_as searchsorted", [](S c) { c.set(c.shape(1)); });
  add_shapes(ops, "index_elementwise_get", [](S c) { c.set(c.setting("index_dims")); });
  add_shapes(ops, "multiplex",
             [](S c) { c.set(with_axis(c.in(0).members.at(0).dims, 0, c.shape(1).at(0))); });
  add_shapes(ops, "shuffle_batch", [](S c) {
    c.set(c.shape(0));
    c.set(1, {product(without_axis(c.shape(0), -1))});
  });
  add_shapes(ops, "nonzero", nonzero);
  add_shapes(ops, "masked_select", [](S c) { c.set({at_most(broadcast(c.shape(0), c.shape(1)))}); });
  add_shapes(ops, "unique unique_consecutive", unique);
  add_shapes(ops, "nms", [](S c) { c.set({at_most({c.shape(0).at(0)})}); });
  add_shapes(ops, "topk", top_k);
  add_shapes(ops, "send_u_recv send_ue_recv", send_and_receive);
  add_shapes(ops, "send_uv", spelt("x=_* y=_* src_index=n -> out=n*"));

  add_shapes(
      ops,
      "sum nansum mean prod max min amax amin any all logsumexp argmax argmin frobenius_norm p_norm std var "
      "kthvalue mode max_with_index min_with_index",
      reduce);
  add_shapes(ops, "median nanmedian", median);
  add_shapes(ops, "cumsum logcumsumexp", accumulate);

  add_shapes(ops, "embedding_grad embedding_sparse_grad", [](S c) { as_large_as(c, 2); });
  add_shapes(ops, "merge_selected_rows scale_sr multiply_sr clip_by_norm_sr square_sr sqrt_sr",
             [](S c) { as_large_as(c, 1); });
}

}  // namespace graphopt::paddle
