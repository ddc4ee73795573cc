#pragma once

// What the frameworks' ops have in common, built from the primitives. An absent result is not computed, and
// an absent weight or bias is not applied.

#include <array>

#include "kernels/emitter.hpp"

namespace graphopt::kernels {

/// What the statistics of a tensor, and the factors that scale it, are held in.
inline Element precision_for(Element element) { return element == Element::F64 ? element : Element::F32; }

Formula sigmoid(const Formula& x);
Formula gelu(const Formula& x, bool by_tanh);
Formula gelu_slope(const Formula& x, bool by_tanh);

/// `view`'s shape with 1 on these axes, or on all if none is given.
Dims reduced_shape(const View& view, const Dims& axes);

/// The sum of `terms`, which has the shape of `like`, over `axes`. The output may keep them or not.
void sum_over(Emitter& emit, const View& output, const Formula& terms, const View& like, const Dims& axes,
              bool takes_mean);

/// output = alpha a b + beta output, with the leading axes broadcast.
void matmul(Emitter& emit, const View& output, const View& a, const View& b, double alpha = 1,
            double beta = 0);

void convolve(Emitter& emit, Convolution convolution, const View& image, const View& filter,
              const View& features);
void pool(Emitter& emit, const Pool& pool, const View& pooled, const View& image, const View& positions = {});
void max_pool_gradient(Emitter& emit, const View& image_gradient, const View& gradient,
                       const View& positions);

/// The output may be the input. A row of nothing but -inf gives zeros if `is_safe`.
void softmax(Emitter& emit, const View& output, const View& input, Index axis, bool is_safe = false);
void softmax_gradient(Emitter& emit, const View& output, const View& softmax, const View& gradient,
                      Index axis);

/// log(sum(exp(input))), in two terms. Their sum would round away the second where the scores are large.
struct LogSumExp {
  View largest;
  View rest;

  [[nodiscard]] Formula subtract_from(const View& scores) const { return scores - largest - rest; }
};

/// Along `axis`, which it keeps.
LogSumExp log_sum_exp(Emitter& emit, const View& input, Index axis);

struct Attention {
  View query, key, value, mask, output, log_sum;
  double scale = 1;
  bool is_causal = false;
};
void attend(Emitter& emit, const Attention& attention);
void attention_gradient(Emitter& emit, const Attention& attention, const View& gradient,
                        const std::array<View, 3>& results);

/// A layer norm or a batch norm. All of these broadcast to the input.
struct Norm {
  View input, weight, bias, mean;
  View inverse_deviation;
};

/// Sets the mean and the inverse deviation, and returns the biased variance.
View measure_norm(Emitter& emit, const Norm& norm, double epsilon);
void normalize(Emitter& emit, const View& output, const Norm& norm);

/// The results are for the input, the weight and the bias. `is_measured`: the statistics were the input's
/// own.
void norm_gradient(Emitter& emit, const Norm& norm, const View& gradient, const std::array<View, 3>& results,
                   bool is_measured = true);

/// `vector` along axis 1 of `like`.
View per_channel(const View& vector, const View& like);
Norm per_channel(Norm norm);  ///< For a batch norm, all of whose views but the input are such vectors.

void take(Emitter& emit, const View& output, const View& source, Index axis, const View& indices);
void take_along(Emitter& emit, const View& output, const View& source, Index axis, const View& indices);
void embedding_gradient(Emitter& emit, const View& table, const View& gradient, const View& indices,
                        Index padding);
void concatenate(Emitter& emit, const View& output, const std::vector<View>& parts, Index axis);
void top_k(Emitter& emit, const View& values, const View& positions, const View& vector, const View& count);

struct Momentum {
  View parameter, gradient, rate, velocity;
  double momentum = 0;
  bool nesterov = false;
  double decay = 0;
  double gradient_scale = 1;
};
void descend(Emitter& emit, const Momentum& step);

struct Adam {
  View parameter, gradient, rate, mean, mean_square;
  std::array<double, 2> betas{};
  double epsilon = 0;
  double decay = 0;  ///< Added to the gradient.
  double decoupled_decay = 0;
  double rate_scale = 1;
};

/// `powers` are the betas raised to the step's number.
void descend(Emitter& emit, const Adam& step, const std::array<Formula, 2>& powers);

}  // namespace graphopt::kernels
