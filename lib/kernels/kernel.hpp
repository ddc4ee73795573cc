#pragma once

// The primitives that every op lowers to. Each names the views that it takes, in order.

#include <variant>

#include "kernels/scalars.hpp"

namespace graphopt::kernels {

inline constexpr int kMostViews = 12;
inline constexpr int kMostInstructions = 48;
inline constexpr int kMostOutputs = 3;

/// Its operands are earlier instructions; for a load, `a` is a view.
struct Instruction {
  Function function = Function::Constant;
  std::uint8_t a = 0;
  std::uint8_t b = 0;
  std::uint8_t c = 0;
  double constant = 0;
};

enum class Reduction : std::uint8_t { None, Sum, Product, Maximum, Minimum };

/// Evaluates formulas at each element. The views are the outputs and then the inputs, all of one shape. With
/// a reduction, the axes along which the outputs have stride 0 are reduced.
struct Map {
  Element precision = Element::F32;  ///< F32, F64 or I64.
  Reduction reduction = Reduction::None;
  double scale = 1;  ///< Of a sum.
  int outputs = 0;
  int size = 0;
  std::uint8_t results[kMostOutputs] = {};  // NOLINT(modernize-avoid-c-arrays): as in View
  Instruction code[kMostInstructions];      // NOLINT(modernize-avoid-c-arrays)
};

/// C = alpha A B + beta C in float32, with the arguments of a column-major BLAS. Views: C, A, B.
struct Gemm {
  struct Matrix {
    bool is_transposed = false;
    int leading = 1;
    Index batch_stride = 0;
  };
  int m = 0;
  int n = 0;
  int k = 0;
  int batch = 1;
  Matrix c, a, b;
  float alpha = 1;
  float beta = 0;
};

struct Window {
  Index size = 1;
  Index stride = 1;
  Index padding = 0;
  Index dilation = 1;
};

/// In two dimensions, on contiguous float32 NCHW. Views: image, filter, features; it writes the one named.
struct Convolution {
  enum class Finds : std::uint8_t { Image, Filter, Features } finds = Finds::Features;
  Window rows, columns;
  Index groups = 1;
};

/// The k largest of a float32 vector, largest and then earliest first. Views: positions, vector, k. The
/// positions beyond k repeat the first.
struct TopK {};

/// The sum of the ranks' vectors, or all of them in turn. Views: output, input, and how many of the input's
/// elements to send. The first two are contiguous.
struct Collective {
  bool gathers = false;
};

/// Goes on at another kernel of the same op. Views: a scalar, without which it always does, and with which it
/// does if that is 0.
struct Jump {
  std::uint32_t target = 0;
};

/// One of the stacks, in host memory, by which a branch or a loop hands tensors to its gradient. Views: a
/// contiguous tensor.
struct Stack {
  enum class Action : std::uint8_t { Push, Pop, HasElements } action = Action::Push;
  std::uint32_t id = 0;
};

// The rest run a body, in bodies.hpp, once for each of `count` items.

/// Views: output, source, status, then the indices. All but the status have the output's shape; each index
/// moves through the source by its stride. One that is out of range gives 0, and sets the status.
struct Gather {
  static constexpr int kMostIndices = kMostRank;
  int indices = 0;
  Index limits[kMostIndices] = {};   // NOLINT(modernize-avoid-c-arrays)
  Index strides[kMostIndices] = {};  // NOLINT(modernize-avoid-c-arrays)
  bool wraps = false;                ///< Negative indices count from the end.
  std::int32_t op = 0;               ///< For the status.
};

/// Combines source[..., j] into target[..., index[..., j]], for each j in turn, so that no sum depends on
/// timing. With no reduction it overwrites. Views: target, source, status, index.
struct Scatter {
  Reduction reduction = Reduction::None;
  std::int32_t op = 0;
};

/// A running reduction along the last axis. Views: output, input.
struct Scan {
  Reduction reduction = Reduction::Sum;
};

/// The order of each row, which is stable and has NaN as the largest. Views: positions in int64, values.
struct Sort {
  bool descends = false;
};

/// Views: pooled, image, and the positions of the maxima in each volume, all NCDHW.
struct MaxPool {
  Window windows[3];  // NOLINT(modernize-avoid-c-arrays)
  bool is_adaptive = false;
};

/// Multiplies one axis by a sparse matrix in CSR form. Views: output, input, then the matrix's row starts,
/// columns and weights. The input has the output's shape, stays at the start of that axis, and moves along it
/// by `stride`.
struct Resample {
  int axis = 0;
  Index stride = 0;
};

/// Fills a dense tensor in the order of its memory. Views: output, and for random values their stream's
/// number.
struct Sequence {
  enum class Kind : std::uint8_t {
    Count,      ///< `start` + `step` i
    Uniform,    ///< `start` + `step` u, for u from 0 to 1
    Bernoulli,  ///< 1 with the chance `step`
  } kind = Kind::Count;
  double start = 0;
  double step = 1;
};

struct Kernel {
  std::variant<Map, Gemm, Convolution, TopK, Collective, Jump, Stack, Gather, Scatter, Scan, Sort, MaxPool,
               Resample, Sequence>
      parameters;
  std::vector<View> views;
};

/// The executor does these itself, as they involve the host.
template <typename Parameters>
inline constexpr bool kIsForExecutor = std::is_same_v<Parameters, Collective> ||
                                       std::is_same_v<Parameters, Jump> || std::is_same_v<Parameters, Stack>;

inline bool may_write(const Kernel& kernel, std::size_t view) {
  if (const auto* map = std::get_if<Map>(&kernel.parameters))
    return view < static_cast<std::size_t>(map->outputs);
  if (const auto* convolution = std::get_if<Convolution>(&kernel.parameters))
    return view == static_cast<std::size_t>(convolution->finds);
  if (std::holds_alternative<MaxPool>(kernel.parameters)) return view != 1;
  if (const auto* stack = std::get_if<Stack>(&kernel.parameters)) return stack->action != Stack::Action::Push;
  if (std::holds_alternative<Jump>(kernel.parameters)) return false;
  return view == 0;
}

}  // namespace graphopt::kernels
