// ATen ops that reduce, scan or sort along axes.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

View terms_of(Lowering& call) { return as_terms_of(call.emit, call.in(0), call.out().element); }

LoweringRule reducing(Reduction reduction) {
  return [=](Lowering& call) {
    reduce_over(call.emit, call.out(), terms_of(call), call.in(0), call.integers("dim"), reduction);
  };
}

/// `any` and `all`, for which an empty list of axes reduces none.
LoweringRule counting(bool needs_all) {
  return [=](Lowering& call) {
    if (call.attribute("dim") != nullptr && call.integers("dim").empty())
      return call.emit.assign(call.out(), is_true(call.in(0)));
    const View count = call.emit.scratch(call.result_shape(), Element::I64);
    sum_over(call.emit, count, needs_all ? equal(call.in(0), 0) : is_true(call.in(0)), call.in(0),
             call.integers("dim"), false);
    call.emit.assign(call.out(), needs_all ? equal(count, 0) : is_true(count));
  };
}

LoweringRule with_positions(Reduction reduction) {
  return [=](Lowering& call) {
    find_extreme(call.emit, call.out(0), call.out(1), call.in(0), call.integer("dim"), reduction);
  };
}

LoweringRule positions_alone(Reduction reduction) {
  return [=](Lowering& call) {
    const View input = call.attribute("dim") != nullptr
                           ? call.in(0)
                           : call.emit.reshape(call.in(0), {call.in(0).elements()});
    find_extreme(call.emit, {}, call.out(), input, call.integer("dim", 0), reduction);
  };
}

void var(Lowering& call) {
  const View mean = variance(call.emit, call.out(), call.in(0), call.integers("dim"),
                             call.real("correction", call.flag("unbiased", true) ? 1 : 0));
  if (call.out(1)) call.emit.assign(call.out(1), mean.reshaped(call.result_shape(1)));
}

void logsumexp(Lowering& call) {
  const auto [largest, rest] = log_sum_exp(call.emit, call.in(0), call.integers("dim"));
  call.emit.assign(call.out().reshaped(rest.shape()), largest + rest);
}

void distances(Emitter& emit, const View& output, const View& a, const View& b, double order) {
  p_norm(emit, output, a - b, a.broadcast(broadcast_dims(a.shape(), b.shape())), {-1}, order);
}

void pdist(Lowering& call) {
  const View rows = call.in(0);
  const View pairs = call.out();
  Index start = 0;
  for (Index later = rows.dim(0) - 1; later > 0; start += later--) {
    distances(call.emit, pairs.sliced(0, start, later), rows.sliced(0, rows.dim(0) - later, later),
              rows.selected(0, -1 - later), call.real("p", 2));
  }
}

// It counts each bin's elements, which takes no sum whose order could vary.
void histc(Lowering& call) {
  const double low = call.real("min", 0);
  const double high = call.real("max", 0);
  require(low < high, "a range that the data decide");
  const auto bins = static_cast<double>(call.out().dim(0));
  const View values = call.emit.reshape(call.in(0), {call.in(0).elements()});
  const View bin = call.emit.computed(minimum(floor_of((values - low) * bins / (high - low)), bins - 1),
                                      values.shape(), Element::F64);
  call.emit.sum({{call.out().unsqueezed(1),
                  equal(bin, call.emit.iota(call.out().dim(0)).unsqueezed(1)) * at_most(values, high)}});
}

void bincount(Lowering& call) {
  const View weights =
      call.emit.computed(call.optional(1) ? Formula(call.in(1)) : 1, call.in(0).shape(), call.out().element);
  call.emit.assign(call.out(), 0);
  put(call.emit, call.out(), 0, call.in(0), weights, Reduction::Sum);
}

/// The number of boundaries that are before each value. Their axis is the last.
void search_sorted(Lowering& call, const View& boundaries, const View& values) {
  require(!call.optional(2), "a sorter");
  const View each = values.unsqueezed(-1);
  const View edges = boundaries.rank > 1 ? boundaries.unsqueezed(-2) : boundaries;
  const bool is_right = call.flag("right") || call.text("side") == "right";
  call.emit.sum({{call.out().unsqueezed(-1), 1 - (is_right ? less(each, edges) : at_most(each, edges))}});
}

}  // namespace

void add_reduction_ops(OpTable& ops) {
  const TilingRuleMaker by_rows = tiling::reduction(false);
  ops.add("sum sum.dim_IntList",
          {.lower = reducing(Reduction::Sum), .tiling = tiling::reduction(true, {{0}})});
  ops.add("mean mean.dim",
          {.lower = [](C c) { sum_over(c.emit, c.out(), c.in(0), c.in(0), c.integers("dim"), true); },
           .tiling = tiling::reduction(false, {{0}}),
           .decompose = {tiling::mean_as_sum, "a mean is a sum divided by the count"}});
  ops.add("prod prod.dim_int", {.lower = reducing(Reduction::Product)});
  ops.add("amax", {.lower = reducing(Reduction::Maximum), .tiling = by_rows});
  ops.add("amin", {.lower = reducing(Reduction::Minimum), .tiling = by_rows});
  ops.add("max", {.lower = reducing(Reduction::Maximum)});
  ops.add("min", {.lower = reducing(Reduction::Minimum)});
  ops.add("max.dim", {.lower = with_positions(Reduction::Maximum), .tiling = by_rows});
  ops.add("min.dim", {.lower = with_positions(Reduction::Minimum), .tiling = by_rows});
  ops.add("argmax", {.lower = positions_alone(Reduction::Maximum), .tiling = by_rows});
  ops.add("argmin", {.lower = positions_alone(Reduction::Minimum), .tiling = by_rows});
  ops.add("any any.dim any.dims", {.lower = counting(false)});
  ops.add("all all.dim all.dims", {.lower = counting(true)});
  ops.add("var.correction", {.lower = var, .tiling = by_rows});
  ops.add("var.dim var_mean.correction", {.lower = var});
  ops.add("logsumexp", {.lower = logsumexp, .tiling = by_rows});
  ops.add(
      "linalg_vector_norm",
      {.lower = [](C c) { p_norm(c.emit, c.out(), c.in(0), c.in(0), c.integers("dim"), c.real("ord", 2)); },
       .tiling = by_rows});
  ops.add("_cdist_forward", {.lower = [](C c) {
            distances(c.emit, c.out(), c.in(0).unsqueezed(-2), c.in(1).unsqueezed(-3), c.real("p"));
          }});
  ops.add("_pdist_forward", {.lower = pdist});
  ops.add("bincount", {.lower = bincount});
  ops.add("histc", {.lower = histc});
  ops.add("searchsorted.Tensor", {.lower = [](C c) { search_sorted(c, c.in(0), c.in(1)); }});
  ops.add("bucketize.Tensor", {.lower = [](C c) { search_sorted(c, c.in(1), c.in(0)); }});

  ops.add("cumsum",
          {.lower = [](C c) { scan(c.emit, c.out(), terms_of(c), c.integer("dim"), Reduction::Sum); },
           .tiling = tiling::along_dim()});
  ops.add("cumprod",
          {.lower = [](C c) { scan(c.emit, c.out(), terms_of(c), c.integer("dim"), Reduction::Product); }});
  ops.add("sort sort.stable", {.lower = [](C c) {
            sort(c.emit, c.out(0), c.out(1), c.in(0), c.integer("dim", -1), c.flag("descending"));
          }});
}

}  // namespace graphopt::aten
