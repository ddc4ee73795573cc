#pragma once

// What the frameworks' ops have in common, built from the primitives. An absent result is not computed, and
// an absent weight or bias is not applied.

#include <array>

#include "kernels/functions.hpp"
#include "kernels/images.hpp"
#include "kernels/indexing.hpp"
#include "kernels/reductions.hpp"

namespace graphopt::kernels {

/// output = alpha a b + beta output, with the leading axes broadcast.
void matmul(Emitter& emit, const View& output, const View& a, const View& b, double alpha = 1,
            double beta = 0);

/// A product for each group of rows, of columns or of the shared axis, as the ranks decide. `ends` says where
/// each group stops.
void grouped_matmul(Emitter& emit, const View& output, const View& a, const View& b, const View& ends);

/// Einstein's notation with one letter for each axis, as in `ij`, `jk` and `ik`.
struct Lettered {
  View view;
  std::string letters;
};
void contract(Emitter& emit, const Lettered& output, std::vector<Lettered> factors);

/// The output may be the input. A row of nothing but -inf gives zeros if `is_safe`.
void softmax(Emitter& emit, const View& output, const View& input, Index axis, bool is_safe = false);
void softmax_gradient(Emitter& emit, const View& output, const View& softmax, const View& gradient,
                      Index axis);

void log_softmax_gradient(Emitter& emit, const View& output, const View& log_softmax, const View& gradient,
                          Index axis);

struct Labels {
  View classes;
  View weights;  ///< Of each class.
  Index ignored = -1;
};

/// The negative log likelihood, from scores that have the classes on axis 1. A scalar loss is reduced.
void likelihood_loss(Emitter& emit, const View& loss, const View& total_weight, const View& scores,
                     const Labels& labels, bool takes_mean);
void likelihood_gradient(Emitter& emit, const View& of_scores, const Labels& labels, F slope);

/// The tensors are [batch, heads, length, width]. Keys and values may have fewer heads than the queries.
struct Attention {
  View query, key, value, mask, output, log_sum;
  double scale = 1;
  bool is_causal = false;
  double dropout = 0;
  View seed;  ///< Of the dropout.
};
void attend(Emitter& emit, const Attention& attention);

/// The results are for the query, the key, the value and the mask.
void attention_gradient(Emitter& emit, const Attention& attention, const View& gradient,
                        const std::array<View, 4>& results);

/// A norm of any kind. All of these broadcast to the input. An RMS norm has no mean.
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

/// Axis 1 split into that many groups.
View in_groups(const View& tensor, Index groups);

/// Views for a group norm over tensors of the shape of `like`, as [batch, groups, channels of a group, ...].
struct Groups {
  View like;
  Index count = 1;

  [[nodiscard]] View of_tensor(const View& tensor) const { return in_groups(tensor, count); }
  [[nodiscard]] View of_vector(const View& vector) const {
    return in_groups(per_channel(vector, like), count);
  }
  [[nodiscard]] View of_statistic(const View& statistic) const;
  [[nodiscard]] Norm of_norm(const Norm& norm) const {
    return {of_tensor(norm.input), of_vector(norm.weight), of_vector(norm.bias), of_statistic(norm.mean),
            of_statistic(norm.inverse_deviation)};
  }
};

/// A stack of recurrent layers over [time, batch, width].
struct Recurrence {
  enum class Cell : std::uint8_t { Tanh, Relu, Gru, Lstm } cell = Cell::Tanh;
  struct Weights {
    View of_input, of_hidden, input_bias, hidden_bias;
  };

  /// The operands, or their gradients.
  struct Operands {
    View input;
    View hidden, memory;           ///< To start from, as [layers x directions, batch, width].
    std::vector<Weights> weights;  ///< For each layer and direction.
  } operands;

  struct Results {
    View output, hidden, memory;
  };

  Index directions = 1;
  View lengths;  ///< Of each sequence, if they differ.
  double dropout = 0;
  View seed;
};
void recur(Emitter& emit, const Recurrence& recurrence, const Recurrence::Results& results);

/// It runs the layers again, and so needs nothing of the forward pass.
void recurrence_gradient(Emitter& emit, const Recurrence& recurrence, const Recurrence::Results& gradients,
                         const Recurrence::Operands& results);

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
