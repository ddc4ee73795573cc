#pragma once

// Kernel bodies that every device runs. Items are independent, so they may run in any order.

#include "kernels/kernel.hpp"

namespace graphopt::kernels {

/// Runs a map's formulas on one element, whose offset in view v is `locate(v)`.
template <typename T, typename Locate>
GRAPHOPT_PORTABLE void evaluate(const Map& map, const View* views, const Locate& locate, T* values) {
  for (int i = 0; i < map.size; ++i) {
    const Instruction& step = map.code[i];
    values[i] = step.function == Function::Load ? load<T>(views[step.a], locate(views[step.a]))
                                                : convert<T>(step.constant);
    with_function<T>(step.function, [&](auto function) {
      values[i] = function(values[step.a], values[step.b], values[step.c]);
    });
  }
}

/// What a reduction accumulates in.
template <typename T>
using Total = std::conditional_t<std::is_integral_v<T>, Index, double>;

template <typename T>
GRAPHOPT_PORTABLE T identity_of(Reduction reduction) {
  if (reduction == Reduction::Sum || reduction == Reduction::Product) return reduction == Reduction::Product;
  return convert<T>(reduction == Reduction::Maximum ? -HUGE_VAL : HUGE_VAL);
}

template <typename T>
GRAPHOPT_PORTABLE T combine(Reduction reduction, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  if (reduction == Reduction::Sum) return T(Wrapping(a) + Wrapping(b));
  if (reduction == Reduction::Product) return T(Wrapping(a) * Wrapping(b));
  return reduction == Reduction::Maximum ? extreme_of<true>(a, b) : extreme_of<false>(a, b);
}

template <typename T>
GRAPHOPT_PORTABLE void store_total(const Map& map, const View& view, Index at, T total) {
  if (map.scale == 1) return store(view, at, total);
  store(view, at, static_cast<double>(total) * map.scale);
}

/// The number of a reduction's results, or of the terms of each.
GRAPHOPT_PORTABLE Index count_of_reduction(const View& output, bool terms) {
  Index count = 1;
  for (int axis = 0; axis < output.rank; ++axis)
    count *= (output.strides[axis] == 0) == terms ? output.dims[axis] : 1;
  return count;
}

/// Where, in `view`, a reduction finds one term of one result.
GRAPHOPT_PORTABLE Index locate_term(const View& view, const View& output, Index result, Index term) {
  Index at = view.offset;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    Index& position = output.strides[axis] == 0 ? term : result;
    at += position % view.dims[axis] * view.strides[axis];
    position /= view.dims[axis];
  }
  return at;
}

// A GPU thread's part of a map. The CPU has a quicker way, and runs these in tests.

template <typename T>
GRAPHOPT_PORTABLE void map_element(const Map& map, const View* views, Index item) {
  T values[kMostInstructions];  // NOLINT(modernize-avoid-c-arrays): as in View
  evaluate(
      map, views, [&](const View& view) { return view.locate(item); }, values);
  for (int output = 0; output < map.outputs; ++output)
    store(views[output], views[output].locate(item), values[map.results[output]]);
}

/// Reduces every `step`-th term of one result from `first` on, into a total for each output.
template <typename T>
GRAPHOPT_PORTABLE void reduce_terms(const Map& map, const View* views, Index result, Index first, Index step,
                                    Total<T>* totals) {
  T values[kMostInstructions];  // NOLINT(modernize-avoid-c-arrays)
  for (int output = 0; output < map.outputs; ++output) totals[output] = identity_of<Total<T>>(map.reduction);
  for (Index term = first, terms = count_of_reduction(views[0], true); term < terms; term += step) {
    evaluate(
        map, views, [&](const View& view) { return locate_term(view, views[0], result, term); }, values);
    for (int output = 0; output < map.outputs; ++output)
      totals[output] = combine<Total<T>>(map.reduction, totals[output], values[map.results[output]]);
  }
}

/// A float's bits, as a number that orders them; NaN is largest.
GRAPHOPT_PORTABLE std::uint32_t rank_key(float value) {
  const auto bits = from_bits<std::uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0xffffffffU;
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

GRAPHOPT_PORTABLE void report_bad_index(const View& status, std::int32_t op) {
  volatile auto* first = static_cast<std::int32_t*>(status.data);
  if (*first == 0) *first = op + 1;
}

/// Copies between views of one element type.
GRAPHOPT_PORTABLE void copy_element(const View& to, Index to_at, const View& from, Index from_at) {
  with_pointer(to, [&](auto* data) { data[to_at] = static_cast<decltype(data)>(from.data)[from_at]; });
}

GRAPHOPT_PORTABLE Index count_of(const Gather& /*gather*/, const View* views) { return views[0].elements(); }

GRAPHOPT_PORTABLE void run_item(const Gather& gather, const View* views, Index item) {
  Index at = views[1].locate(item);
  for (int i = 0; i < gather.indices; ++i) {
    auto index = load<Index>(views[3 + i], views[3 + i].locate(item));
    if (index < 0 && gather.wraps) index += gather.limits[i];
    if (index < 0 || index >= gather.limits[i]) {
      report_bad_index(views[2], gather.op);
      return store(views[0], views[0].locate(item), Index{0});
    }
    at += index * gather.strides[i];
  }
  copy_element(views[0], views[0].locate(item), views[1], at);
}

GRAPHOPT_PORTABLE Index count_of_rows(const View& view) {
  return view.elements() == 0 ? 0 : view.elements() / view.dims[view.rank - 1];
}
GRAPHOPT_PORTABLE Index count_of(const Scatter& /*scatter*/, const View* views) {
  return count_of_rows(views[1]);
}

GRAPHOPT_PORTABLE void run_item(const Scatter& scatter, const View* views, Index row) {
  const View& target = views[0];
  const View& source = views[1];
  const View& indices = views[3];
  const int last = source.rank - 1;
  const Index length = source.dims[last];
  const Index target_row = target.locate(row * target.dims[last]);
  const Index source_row = source.locate(row * length);
  const Index index_row = indices.locate(row * length);
  for (Index j = 0; j < length; ++j) {
    const auto index = load<Index>(indices, index_row + j * indices.strides[last]);
    if (index < 0 || index >= target.dims[last]) return report_bad_index(views[2], scatter.op);
    const Index to = target_row + index * target.strides[last];
    const Index from = source_row + j * source.strides[last];
    if (scatter.reduction == Reduction::None) {
      copy_element(target, to, source, from);
    } else if (target.element <= Element::I64) {
      store(target, to, combine(scatter.reduction, load<Index>(target, to), load<Index>(source, from)));
    } else {
      store(target, to, combine(scatter.reduction, load<double>(target, to), load<double>(source, from)));
    }
  }
}

GRAPHOPT_PORTABLE Index count_of(const Scan& /*scan*/, const View* views) { return count_of_rows(views[0]); }

template <typename T>
GRAPHOPT_PORTABLE void scan_row(Reduction reduction, const View* views, Index row) {
  const Index length = views[0].dims[views[0].rank - 1];
  T total = identity_of<T>(reduction);
  for (Index j = row * length; j < (row + 1) * length; ++j) {
    total = combine(reduction, total, load<T>(views[1], views[1].locate(j)));
    store(views[0], views[0].locate(j), total);
  }
}

GRAPHOPT_PORTABLE void run_item(const Scan& scan, const View* views, Index row) {
  views[0].element <= Element::I64 ? scan_row<Index>(scan.reduction, views, row)
                                   : scan_row<double>(scan.reduction, views, row);
}

GRAPHOPT_PORTABLE Index count_of(const Sort& /*sort*/, const View* views) { return count_of_rows(views[0]); }

/// Heapsort, which needs no memory. Equal values are ordered by position, which makes it stable.
template <typename T>
GRAPHOPT_PORTABLE void sort_row(bool descends, const View* views, Index row) {
  const int last = views[0].rank - 1;
  const Index length = views[0].dims[last];
  const Index step = views[0].strides[last];
  Index* order = static_cast<Index*>(views[0].data) + views[0].locate(row * length);
  const Index values = views[1].locate(row * length);
  const auto is_less = [](T a, T b) { return a < b || (!std::isnan(double(a)) && std::isnan(double(b))); };
  const auto precedes = [&](Index i, Index j) {
    const auto a = load<T>(views[1], values + (descends ? j : i) * views[1].strides[last]);
    const auto b = load<T>(views[1], values + (descends ? i : j) * views[1].strides[last]);
    return is_less(a, b) || (!is_less(b, a) && i < j);
  };
  const auto sift_down = [&](Index item, Index hole, Index size) {
    for (Index child = 2 * hole + 1; child < size; hole = child, child = 2 * hole + 1) {
      if (child + 1 < size && precedes(order[child * step], order[(child + 1) * step])) ++child;
      if (precedes(order[child * step], item)) break;
      order[hole * step] = order[child * step];
    }
    order[hole * step] = item;
  };
  for (Index i = length - 1; i >= 0; --i) sift_down(i, i, length);
  for (Index size = length - 1; size > 0; --size) {
    const Index item = order[size * step];
    order[size * step] = order[0];
    sift_down(item, 0, size);
  }
}

GRAPHOPT_PORTABLE void run_item(const Sort& sort, const View* views, Index row) {
  views[1].element <= Element::I64 ? sort_row<Index>(sort.descends, views, row)
                                   : sort_row<double>(sort.descends, views, row);
}

/// The part of an image's axis that one pooled position covers.
struct Reach {
  Index begin;
  Index end;

  GRAPHOPT_PORTABLE Reach(bool is_adaptive, const Window& window, Index position, Index pooled, Index image) {
    begin = is_adaptive ? position * image / pooled : position * window.stride - window.padding;
    end = is_adaptive ? ((position + 1) * image + pooled - 1) / pooled
                      : begin + (window.size - 1) * window.dilation + 1;
    if (begin < 0) begin += (window.dilation - 1 - begin) / window.dilation * window.dilation;
    end = end > image ? image : end;
  }
};

GRAPHOPT_PORTABLE Index count_of(const MaxPool& /*pool*/, const View* views) {
  return count_of_rows(views[0]);
}

GRAPHOPT_PORTABLE void run_item(const MaxPool& pool, const View* views, Index row) {
  const View& pooled = views[0];
  const View& image = views[1];
  const auto reach = [&](int axis, Index position) {
    return Reach(pool.is_adaptive, pool.windows[axis], position, pooled.dims[2 + axis], image.dims[2 + axis]);
  };
  const Reach deep = reach(0, row / pooled.dims[3] % pooled.dims[2]);
  const Reach down = reach(1, row % pooled.dims[3]);
  const Index volume =
      image.locate(row / (pooled.dims[2] * pooled.dims[3]) * image.dims[2] * image.dims[3] * image.dims[4]);
  const Index maxima = pooled.locate(row * pooled.dims[4]);
  const Index positions = views[2].locate(row * pooled.dims[4]);
  for (Index column = 0; column < pooled.dims[4]; ++column) {
    const Reach across = reach(2, column);
    double largest = -HUGE_VAL;
    Index position = (deep.begin * image.dims[3] + down.begin) * image.dims[4] + across.begin;
    for (Index z = deep.begin; z < deep.end; z += pool.windows[0].dilation) {
      for (Index y = down.begin; y < down.end; y += pool.windows[1].dilation) {
        const Index line = volume + z * image.strides[2] + y * image.strides[3];
        for (Index x = across.begin; x < across.end; x += pool.windows[2].dilation) {
          const auto value = load<double>(image, line + x * image.strides[4]);
          // Arithmetic, as a branch here would be a guess.
          position += (value > largest ? 1 : 0) * ((z * image.dims[3] + y) * image.dims[4] + x - position);
          largest = std::isnan(value) ? value : (value > largest ? value : largest);
        }
      }
    }
    store(pooled, maxima + column * pooled.strides[4], largest);
    store(views[2], positions + column * views[2].strides[4], position);
  }
}

GRAPHOPT_PORTABLE Index count_of(const Resample& /*resample*/, const View* views) {
  return count_of_rows(views[0]);
}

GRAPHOPT_PORTABLE void run_item(const Resample& resample, const View* views, Index row) {
  const View& output = views[0];
  const View& input = views[1];
  const auto* starts = static_cast<const Index*>(views[2].data);
  const auto* columns = static_cast<const Index*>(views[3].data);
  const auto* weights = static_cast<const double*>(views[4].data);
  const int last = output.rank - 1;
  const Index to = output.locate(row * output.dims[last]);
  const Index from = input.locate(row * output.dims[last]);
  for (int axis = last - 1; axis > resample.axis; --axis) row /= output.dims[axis];
  row %= output.dims[resample.axis];
  for (Index x = 0; x < output.dims[last]; ++x) {
    const Index* taps = starts + (resample.axis == last ? x : row);
    const Index line = from + x * input.strides[last];
    if (taps[1] == taps[0] + 1 && weights[*taps] == 1 && output.element == input.element) {
      copy_element(output, to + x * output.strides[last], input, line + columns[*taps] * resample.stride);
      continue;
    }
    double sum = 0;
    for (Index tap = taps[0]; tap < taps[1]; ++tap)
      sum += weights[tap] * load<double>(input, line + columns[tap] * resample.stride);
    store(output, to + x * output.strides[last], sum);
  }
}

/// SplitMix64's finaliser. Element i of a stream is a hash of the two, so it is the same in any order.
GRAPHOPT_PORTABLE std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// From 0 up to 1, in all the digits of `Real`. `key` is a scrambled stream number.
template <typename Real = float>
GRAPHOPT_PORTABLE Real uniform(std::uint64_t key, Index i) {
  const std::uint64_t bits = scramble(key + static_cast<std::uint64_t>(i) * 0x9e3779b97f4a7c15);
  if constexpr (std::is_same_v<Real, double>) return static_cast<double>(bits >> 11) * 0x1p-53;
  return static_cast<float>(static_cast<std::int32_t>(bits >> 40)) * 0x1p-24F;
}

inline constexpr Index kSequenceRun = 64;
GRAPHOPT_PORTABLE Index count_of(const Sequence& /*sequence*/, const View* views) {
  return (views[0].elements() + kSequenceRun - 1) / kSequenceRun;
}

GRAPHOPT_PORTABLE void run_item(const Sequence& sequence, const View* views, Index item) {
  const Index begin = item * kSequenceRun;
  const Index total = views[0].elements();
  const Index end = begin + kSequenceRun < total ? begin + kSequenceRun : total;
  const Sequence::Kind kind = sequence.kind;
  const std::uint64_t key =
      kind == Sequence::Kind::Count
          ? 0
          : scramble(static_cast<std::uint64_t>(load<Index>(views[1], views[1].offset)) + 1);
  const auto chance = static_cast<float>(sequence.step);
  with_pointer(views[0], [&](auto* data) {
    using T = std::remove_pointer_t<decltype(data)>;
    using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
    data += views[0].offset;
    if (kind == Sequence::Kind::Bernoulli) {
      for (Index i = begin; i < end; ++i) data[i] = convert<T>(uniform(key, i) < chance ? 1 : 0);
      return;
    }
    for (Index i = begin; i < end; ++i)
      data[i] = convert<T>(sequence.start + sequence.step * (kind == Sequence::Kind::Count
                                                                 ? static_cast<double>(i)
                                                                 : uniform<Real>(key, i)));
  });
}

}  // namespace graphopt::kernels
