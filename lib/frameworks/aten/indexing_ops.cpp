// ATen ops that move elements by position.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

/// The list `indices`, whose tensors are the operands from 1 on.
std::vector<View> index_list(const Lowering& call) {
  std::vector<View> indices;
  Slot next = 1;
  for (const AttributeValue& item : call.items("indices"))
    indices.push_back(is_operand(item) ? call.in(next++) : View());
  return indices;
}

void index_put(Lowering& call) {
  call.emit.assign(call.out(), call.in(0));
  put_at(call.emit, call.out(), index_list(call), call.in(static_cast<Slot>(call.op.operands.size() - 1)),
         call.flag("accumulate") ? Reduction::Sum : Reduction::None);
}

// Each element under the mask goes to its turn in the source, and the others to a spare place at the end.
void masked_scatter_backward(Lowering& call) {
  Emitter& emit = call.emit;
  const Index count = call.out().elements();
  const View mask = emit.reshape(call.in(1).broadcast(call.in(0).shape()), {call.in(0).elements()});
  const View turns = emit.scratch(mask.shape(), Element::I64);
  scan(emit, turns, mask, 0, Reduction::Sum);
  emit.assign(turns, choose(mask, turns - 1, static_cast<double>(count)));
  const View flat = emit.computed(0, {count + 1}, call.out().element);
  put(emit, flat, 0, turns, emit.reshape(call.in(0), mask.shape()), Reduction::None);
  emit.assign(call.out(), flat.sliced(0, 0, count).reshaped(call.result_shape()));
}

/// The padding at the start of each axis, from a list that has both ends and the last axis first.
Dims padding_before(const Lowering& call, std::string_view name) {
  const Dims amounts = call.integers(name);
  Dims before;
  for (std::size_t i = amounts.size() / 2; i-- > 0;) before.push_back(amounts[2 * i]);
  return before;
}

void add_padding(OpTable& ops, std::string_view kind, Border border) {
  const auto padding = [=](const Lowering& call) {
    return padding_by(border, padding_before(call, "padding"));
  };
  ops.add(fmt::format("{0}_pad1d {0}_pad2d {0}_pad3d", kind),
          {.lower = [=](C c) { resample(c.emit, padding(c), c.out(), c.in(0)); }});
  ops.add(fmt::format("{0}_pad1d_backward {0}_pad2d_backward {0}_pad3d_backward", kind),
          {.lower = [=](C c) { resample_gradient(c.emit, padding(c), c.out(), c.in(0)); }});
}

void gather(Lowering& call) {
  take_along(call.emit, call.out().at_least_vector(), call.in(0).at_least_vector(), call.integer("dim"),
             call.in(1).at_least_vector());
}

void scatter_into(Lowering& call, const View& target, const View& values, Reduction reduction) {
  put_along(call.emit, target.at_least_vector(), call.integer("dim"), call.in(1).at_least_vector(), values,
            reduction);
}

void scatter(Lowering& call, Reduction reduction) {
  const View values = call.attribute("value") == nullptr
                          ? call.in(2)
                          : call.emit.computed(argument(call, "value", 2), {}, call.out().element);
  call.emit.assign(call.out(), call.in(0));
  scatter_into(call, call.out(), values, reduction);
}

void scatter_reduce(Lowering& call) {
  const std::string name = call.text("reduce");
  Reduction reduction = name == "prod" ? Reduction::Product : Reduction::Sum;
  if (name == "amax" || name == "amin") reduction = name == "amax" ? Reduction::Maximum : Reduction::Minimum;
  const bool includes_self = call.flag("include_self", true);
  const View output = call.out();
  call.emit.assign(output, call.in(0));
  // Overwriting first starts each maximum or minimum from one of its own terms.
  if (!includes_self)
    scatter_into(
        call, output,
        name.starts_with('a') ? call.in(2) : call.emit.computed(name == "prod" ? 1 : 0, {}, output.element),
        Reduction::None);
  scatter_into(call, output, call.in(2), reduction);
  if (name != "mean") return;
  const View counts = call.emit.computed(includes_self ? 1 : 0, output.shape(), Element::I64);
  scatter_into(call, counts, call.emit.computed(1, {}, Element::I64), Reduction::Sum);
  call.emit.assign(output, is_float(output.element) ? output / maximum(counts, 1)
                                                    : floor_quotient(output, maximum(counts, 1)));
}

void index_add(Lowering& call) {
  View values = call.in(2).at_least_vector();
  if (call.real("alpha", 1) != 1)
    values = call.emit.computed(values * call.real("alpha"), values.shape(), values.element);
  call.emit.assign(call.out(), call.in(0));
  put(call.emit, call.out().at_least_vector(), call.integer("dim"), call.in(1).at_least_vector(), values,
      Reduction::Sum);
}

void stack(Lowering& call) {
  const Index axis = call.integer("dim", 0);
  if (call.out().dim(axis) != std::ssize(call.op.operands)) fail("the op's operands do not fill its result");
  for (Slot slot = 0; slot < call.op.operands.size(); ++slot)
    call.emit.assign(call.out().selected(axis, slot), call.in(slot));
}

void repeat(Lowering& call) {
  if (call.out().elements() == 0) return;
  const auto [whole, unit] = as_repetition(call.out(), call.in(0));
  call.emit.assign(whole, unit);
}

void roll(Lowering& call) {
  const Dims axes = call.integers("dims");
  if (!axes.empty())
    return resample(call.emit, rolling(axes, call.integers("shifts")), call.out(), call.in(0));
  const View flat = call.emit.scratch({call.in(0).elements()}, call.in(0).element);
  resample(call.emit, rolling({0}, call.integers("shifts")), flat,
           call.emit.reshape(call.in(0), flat.shape()));
  call.emit.assign(call.out(), flat.reshaped(call.result_shape()));
}

void topk(Lowering& call) {
  lower_top_k(call, call.op.operands.size() > 1 ? call.in(1) : call.emit.constant({call.integer("k")}),
              call.integer("dim", -1));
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
  const View table = call.out();
  embedding_gradient(call.emit, table, call.in(0), call.in(1), call.integer("padding_idx"));
  if (!call.flag("scale_grad_by_freq")) return;
  const View counts = call.emit.computed(0, {table.dim(0), 1});
  put(call.emit, counts, 0, call.in(1), call.emit.computed(1, {}), Reduction::Sum);
  call.emit.assign(table, table / maximum(counts, 1));
}

constexpr Index kMeanOfBag = 1;
constexpr Index kMaximumOfBag = 2;

/// For each index in operand 1 the number of its bag, by the offsets in operand 2. One that is padding, or
/// that is past the last of the `bags`, goes to a spare one.
View bag_of_each(Lowering& call, Index bags) {
  Emitter& emit = call.emit;
  const View indices = call.in(1);
  emit.suggest(call.in(2), {0, 0});
  const View bag = emit.summed(at_most(call.in(2).unsqueezed(1), emit.iota(indices.dim(0))), indices.shape(),
                               Element::I64);
  emit.assign(bag, choose(equal(indices, call.real("padding_idx", -1)), static_cast<double>(bags), bag - 1));
  return bag;
}

void embedding_bag_backward(Lowering& call) {
  require(!call.flag("scale_grad_by_freq") && !call.flag("sparse"),
          "scale_grad_by_freq, or a sparse gradient");
  Emitter& emit = call.emit;
  const Index bags = call.in(0).dim(0);
  const Index mode = call.integer("mode");
  const View by_bag = emit.computed(0, {bags + 1, call.in(0).dim(1)}, call.in(0).element);
  const Formula sizes = mode == 0 ? Formula(1) : call.in(4).sliced(0, 0, bags).unsqueezed(1);
  emit.assign(by_bag.sliced(0, 0, bags), choose(sizes, call.in(0) / (mode == kMeanOfBag ? sizes : 1), 0));
  emit.assign(call.out(), 0);
  if (mode == kMaximumOfBag)
    return put_along(emit, call.out(), 0, call.in(5).sliced(0, 0, bags), by_bag, Reduction::Sum);
  const View rows = emit.scratch({call.in(1).dim(0), by_bag.dims[1]}, by_bag.element);
  take(emit, rows, by_bag, 0, bag_of_each(call, bags));
  if (call.optional(6)) emit.assign(rows, rows * call.in(6).unsqueezed(1));
  put(emit, call.out(), 0, call.in(1), rows, Reduction::Sum);
}

void embedding_bag(Lowering& call) {
  Emitter& emit = call.emit;
  const View indices = call.in(1);
  const Index bags = call.out().dim(0);
  const Index mode = call.integer("mode", 0);
  const View bag = bag_of_each(call, bags);
  emit.assign(call.out(1), call.out(1).shape() == bag.shape() ? Formula(bag) : 0);
  const auto by_bag = [&](const View& values, double start, Reduction reduction) {
    const View totals = emit.computed(start, {bags + 1, values.dim(1)}, values.element);
    put(emit, totals, 0, bag, values, reduction);
    return totals;
  };
  const View rows = emit.scratch({indices.dim(0), call.in(0).dim(1)}, call.in(0).element);
  take(emit, rows, call.in(0), 0, indices);
  if (call.optional(3)) emit.assign(rows, rows * call.in(3).unsqueezed(1));
  const View sizes = by_bag(emit.computed(1, {1, 1}, Element::I64), 0, Reduction::Sum).sliced(0, 0, bags);
  const View totals =
      mode == kMaximumOfBag ? by_bag(rows, -HUGE_VAL, Reduction::Maximum) : by_bag(rows, 0, Reduction::Sum);
  emit.assign(call.out(),
              choose(sizes, totals.sliced(0, 0, bags) / (mode == kMeanOfBag ? Formula(sizes) : 1), 0));
  for (const Slot slot : {2U, 3U}) emit.assign(call.out(slot), 0);
  if (call.out(2).elements() >= bags) emit.assign(call.out(2).sliced(0, 0, bags), sizes.selected(1, 0));
  if (mode != kMaximumOfBag) return;
  const View best = emit.scratch(rows.shape(), rows.element);
  take(emit, best, totals, 0, bag);
  const View winners =
      emit.computed(choose(equal(rows, best), indices.unsqueezed(1), 0), rows.shape(), Element::I64);
  emit.assign(call.out(3).sliced(0, 0, bags), by_bag(winners, 0, Reduction::Maximum).sliced(0, 0, bags));
}

}  // namespace

void add_indexing_ops(OpTable& ops) {
  ops.add("embedding", {.lower = [](C c) { take(c.emit, c.out(), c.in(0), 0, c.in(1)); },
                        .tiling = tiling::spelt(".d * *d", {{0}})});
  ops.add("embedding_dense_backward", {.lower = embedding_backward, .tiling = tiling::embedding_backward});
  ops.add("_embedding_bag", {.lower = embedding_bag});
  ops.add("_embedding_bag_backward", {.lower = embedding_bag_backward});
  ops.add("gather", {.lower = gather, .tiling = tiling::gather});
  ops.add("index.Tensor _unsafe_index.Tensor",
          {.lower = [](C c) { take_at(c.emit, c.out(), c.in(0), index_list(c)); }});
  ops.add("index_put _unsafe_index_put", {.lower = index_put});
  ops.add("index_select",
          {.length_role = LengthRole::Lookup,
           .lower = [](C c) { take(c.emit, c.out(), c.in(0).at_least_vector(), c.integer("dim"), c.in(1)); },
           .takes_padding = true,
           .tiling = tiling::index_select});
  ops.add("index_add", {.lower = index_add});
  ops.add(
      "scatter.src scatter.value",
      {.lower = [](C c) { scatter(c, Reduction::None); }, .takes_padding = true, .tiling = tiling::scatter});
  ops.add("scatter_add", {.lower = [](C c) { scatter(c, Reduction::Sum); }, .tiling = tiling::scatter});
  ops.add("scatter.reduce scatter.value_reduce", {.lower = [](C c) {
            scatter(c, c.text("reduce") == "add" ? Reduction::Sum : Reduction::Product);
          }});
  ops.add("scatter_reduce.two", {.lower = scatter_reduce});
  ops.add("masked_scatter", {.lower = [](C c) { put_in_turn(c.emit, c.out(), c.in(0), c.in(1), c.in(2)); }});
  ops.add("masked_scatter_backward", {.lower = masked_scatter_backward});
  ops.add("topk", {.facts = {.kind = OpKind::Select}, .length_role = LengthRole::TopK, .lower = topk});

  ops.add(
      "cat",
      {.length_role = LengthRole::Concatenation, .lower = cat, .takes_padding = true, .tiling = tiling::cat});
  ops.add("stack", {.lower = stack, .tiling = tiling::stack});
  ops.add("repeat", {.lower = repeat});
  ops.add("flip", {.lower = [](C c) { resample(c.emit, flipping(c.integers("dims")), c.out(), c.in(0)); }});
  ops.add("roll", {.lower = roll});
  ops.add("triu",
          {.lower = [](C c) { keep_triangle(c.emit, c.out(), c.in(0), c.integer("diagonal", 0), true); }});
  ops.add("tril",
          {.lower = [](C c) { keep_triangle(c.emit, c.out(), c.in(0), c.integer("diagonal", 0), false); }});
  ops.add(
      "constant_pad_nd",
      {.lower = [](C c) { pad_with(c.emit, c.out(), c.in(0), padding_before(c, "pad"), c.real("value", 0)); },
       .tiling = tiling::pad});
  add_padding(ops, "reflection", Border::Reflect);
  add_padding(ops, "replication", Border::Replicate);
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of a std::function in an aggregate

}  // namespace graphopt::aten
