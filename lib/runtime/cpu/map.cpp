// Runs a map an instruction at a time over blocks of its last axis, which keeps the loops simple enough to
// vectorise.

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "runtime/cpu/kernels.hpp"

namespace graphopt::runtime::cpu {
namespace {

using namespace kernels;

constexpr Index kBlock = 512;
constexpr Index kElementsPerTask = 32768;

template <typename T>
bool has_element(const View& view) {
  return view.element ==
         (std::is_integral_v<T> ? Element::I64 : (sizeof(T) == 4 ? Element::F32 : Element::F64));
}

template <typename T>
class Evaluator {
 public:
  Evaluator(const Map& map, const std::vector<View>& views)
      : map_(map), views_(views), last_(views[0].rank - 1), width_(std::min(kBlock, views[0].dims[last_])) {
    filled_from_.fill(-1);
    for (int i = 0; i < map.size; ++i) {
      values_[i] = registers_[i].data();
      if (map.code[i].function == Function::Constant)
        std::fill_n(registers_[i].data(), width_, convert<T>(map.code[i].constant));
    }
  }

  /// Goes to a row: its position among the axes that are kept, and among those that are reduced.
  void seek(Index kept, Index reduced) {
    for (std::size_t v = 0; v < views_.size(); ++v) rows_[v] = views_[v].offset;
    for (int axis = last_ - 1; axis >= 0; --axis) {
      Index& position = map_.reduction != Reduction::None && views_[0].strides[axis] == 0 ? reduced : kept;
      const Index size = views_[0].dims[axis];
      const Index here = position < size ? position : position % size;
      position = position < size ? 0 : position / size;
      for (std::size_t v = 0; v < views_.size(); ++v) rows_[v] += here * views_[v].strides[axis];
    }
  }

  [[nodiscard]] Index locate(int view, Index column) const {
    return rows_[view] + column * views_[view].strides[last_];
  }
  [[nodiscard]] const T* result(int output) const { return values_[map_.results[output]]; }

  /// The last instruction writes to `target`, if there is one.
  void evaluate(Index column, Index count, T* target = nullptr) {
    for (int i = 0; i < map_.size; ++i) {
      const Instruction& step = map_.code[i];
      if (step.function == Function::Load) load_block(i, column, count);
      with_function<T>(step.function, [&](auto function) {
        T* to = target != nullptr && i + 1 == map_.size ? target : registers_[i].data();
        const T* a = values_[step.a];
        const T* b = values_[step.b];
        const T* c = values_[step.c];
#pragma omp simd
        for (Index j = 0; j < count; ++j) to[j] = function(a[j], b[j], c[j]);
        values_[i] = to;
      });
    }
  }

  void assign(Index column, Index count) {
    const bool is_direct = map_.outputs == 1 && has_element<T>(views_[0]) && views_[0].strides[last_] == 1;
    T* target = is_direct ? static_cast<T*>(views_[0].data) + locate(0, column) : nullptr;
    evaluate(column, count, target);
    for (int output = 0; output < map_.outputs && result(output) != target; ++output) {
      with_pointer(views_[output], [&](auto* data) {
        transfer(data + locate(output, column), views_[output].strides[last_], result(output), 1, count);
      });
    }
  }

 private:
  template <typename To, typename From>
  static void transfer(To* to, Index to_stride, const From* from, Index from_stride, Index count) {
    if (to_stride == 1 && from_stride == 1) {
#pragma omp simd
      for (Index j = 0; j < count; ++j) to[j] = convert<To>(from[j]);
    } else {
      for (Index j = 0; j < count; ++j) to[j * to_stride] = convert<To>(from[j * from_stride]);
    }
  }

  void load_block(int i, Index column, Index count) {
    const View& view = views_[map_.code[i].a];
    const Index at = locate(map_.code[i].a, column);
    const Index stride = view.strides[last_];
    if (stride == 1 && has_element<T>(view)) {
      values_[i] = static_cast<const T*>(view.data) + at;
    } else if (stride != 0) {
      with_pointer(view,
                   [&](const auto* data) { transfer(registers_[i].data(), 1, data + at, stride, count); });
    } else if (std::exchange(filled_from_[i], at) != at) {
      std::fill_n(registers_[i].data(), width_, load<T>(view, at));
    }
  }

  const Map& map_;
  const std::vector<View>& views_;
  int last_;
  Index width_;
  std::array<Index, kMostViews> rows_{};
  std::array<const T*, kMostInstructions> values_{};
  std::array<Index, kMostInstructions> filled_from_{};
  alignas(64) std::array<std::array<T, kBlock>, kMostInstructions> registers_;
};

template <Reduction kReduction, typename T>
Total<T> reduce_block(const T* terms, Index count) {
  std::array<T, 16> lanes;
  lanes.fill(identity_of<T>(kReduction));
  Index j = 0;
  for (; j + 16 <= count; j += 16) {
#pragma omp simd
    for (std::size_t lane = 0; lane < 16; ++lane)
      lanes[lane] = combine(kReduction, lanes[lane], (terms + j)[lane]);
  }
  for (; j < count; ++j) lanes[j % 16] = combine(kReduction, lanes[j % 16], terms[j]);
  for (std::size_t half = 8; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane)
      lanes[lane] = combine(kReduction, lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

template <typename T>
Total<T> reduce_block(Reduction reduction, const T* terms, Index count) {
  if (reduction == Reduction::Sum) return reduce_block<Reduction::Sum>(terms, count);
  if (reduction == Reduction::Maximum) return reduce_block<Reduction::Maximum>(terms, count);
  auto total = identity_of<Total<T>>(reduction);
  for (Index j = 0; j < count; ++j) total = combine<Total<T>>(reduction, total, terms[j]);
  return total;
}

/// A unit of work is a block of a row of results, or one result if the last axis is reduced.
struct WorkPartition {
  const View& output;
  bool reduces;
  Index length = output.dims[output.rank - 1];
  bool reduces_last = reduces && output.strides[output.rank - 1] == 0;
  Index rows_reduced = reduces ? count_of_reduction(output, true) / (reduces_last ? length : 1) : 1;
  // Narrower blocks let more threads share a sum down the columns of a matrix.
  bool sums_columns = rows_reduced > 1 && !reduces_last && output.elements() == rows_reduced * length;
  Index width = sums_columns ? std::clamp<Index>(divide_up(length, 32) * 16, 64, kBlock) : kBlock;
  Index blocks = reduces_last ? 1 : divide_up(length, width);
  Index units = output.elements() / length / rows_reduced * blocks;
  Index units_per_task = std::max<Index>(1, kElementsPerTask* units / output.elements());
};

template <typename T>
void reduce_unit(const Map& map, const std::vector<View>& views, const WorkPartition& partition,
                 Evaluator<T>& evaluator, Index row, Index start) {
  const Index results = partition.reduces_last ? 1 : std::min(partition.width, partition.length - start);
  const Index end = partition.reduces_last ? partition.length : start + results;
  std::array<std::array<Total<T>, kBlock>, kMostOutputs> totals;
  for (int output = 0; output < map.outputs; ++output)
    std::fill_n(totals[output].data(), results, identity_of<Total<T>>(map.reduction));
  for (Index term = 0; term < partition.rows_reduced; ++term) {
    evaluator.seek(row, term);
    for (Index column = start; column < end; column += kBlock) {
      const Index count = std::min(kBlock, end - column);
      evaluator.evaluate(column, count);
      for (int output = 0; output < map.outputs; ++output) {
        Total<T>* total = totals[output].data();
        const T* terms = evaluator.result(output);
        if (partition.reduces_last) {
          *total = combine(map.reduction, *total, reduce_block(map.reduction, terms, count));
        } else {
          const Reduction reduction = map.reduction;
          for (Index j = 0; j < count; ++j) total[j] = combine<Total<T>>(reduction, total[j], terms[j]);
        }
      }
    }
  }
  for (int output = 0; output < map.outputs; ++output) {
    for (Index j = 0; j < results; ++j)
      store_total(map, views[output], evaluator.locate(output, start + j), totals[output][j]);
  }
}

template <typename T>
void run_units(const Map& map, const std::vector<View>& views, const WorkPartition& partition, Index begin) {
  Evaluator<T> evaluator(map, views);
  Index row = begin / partition.blocks;
  Index block = begin % partition.blocks;
  for (Index unit = begin; unit < std::min(begin + partition.units_per_task, partition.units); ++unit) {
    const Index start = block * partition.width;
    if (map.reduction != Reduction::None) {
      reduce_unit(map, views, partition, evaluator, row, start);
    } else {
      if (block == 0 || unit == begin) evaluator.seek(row, 0);
      evaluator.assign(start, std::min(kBlock, partition.length - start));
    }
    if (++block == partition.blocks) std::tie(row, block) = std::pair(row + 1, 0);
  }
}

GRAPHOPT_VECTORIZED void run_float_units(const Map& map, const std::vector<View>& views,
                                         const WorkPartition& partition, Index begin) {
  run_units<float>(map, views, partition, begin);
}

GRAPHOPT_VECTORIZED void run_double_units(const Map& map, const std::vector<View>& views,
                                          const WorkPartition& partition, Index begin) {
  run_units<double>(map, views, partition, begin);
}

}  // namespace

void run(const Map& map, const std::vector<View>& views) {
  const WorkPartition partition{views[0], map.reduction != Reduction::None};
  const auto run_task = map.precision == Element::F32
                            ? run_float_units
                            : (map.precision == Element::F64 ? run_double_units : run_units<Index>);
  for_each_task(divide_up(partition.units, partition.units_per_task),
                [&](Index task) { run_task(map, views, partition, task * partition.units_per_task); });
}

}  // namespace graphopt::runtime::cpu
