#pragma once

// Which collectives carry a data-parallel step's gradients, and what they cost, dense and compressed.

#include <optional>
#include <vector>

#include "analysis/cost.hpp"
#include "ir/program.hpp"

namespace graphopt {

inline constexpr std::string_view kDgcPrefix = "graphopt.dgc.";
inline constexpr std::string_view kDgcCounter = "graphopt.dgc.step";

struct Traffic {
  std::int64_t ranks = 0;        ///< 0 if the program does not say.
  std::int64_t dense_bytes = 0;  ///< Of all its gradients.
  std::int64_t collectives = 0;  ///< A step's exchanges of gradients.

  /// What a rank hands to those in a step, at each stage of the ramp.
  std::vector<std::int64_t> stage_bytes;

  // At the last stage, and 0 for a program that is not compressed.
  std::int64_t compressed_bytes = 0;  ///< Of the compressed gradients in full precision,
  std::int64_t selected_bytes = 0;    ///< and of their selected entries with positions.
  std::int64_t skipped_bytes = 0;
  std::int64_t added_state_bytes = 0;
  std::int64_t break_even_ranks = 0;  ///< From here on, gathering moves more bytes than a dense all-reduce.

  /// On a slower link, the exchange saves more time than selecting costs. 0 if there is no such link.
  double break_even_bytes_per_second = 0;

  /// Over the whole model, positions and dense parameters included.
  [[nodiscard]] double compression() const {
    return static_cast<double>(dense_bytes) / static_cast<double>(selected_bytes + skipped_bytes);
  }

  struct Point {
    std::int64_t ranks = 0;
    double dense_seconds = 0;
    double gathered_seconds = 0;
  };
  std::vector<Point> scaling;
};

/// Nothing for a program without an optimizer op.
std::optional<Traffic> measure_traffic(const Program& program, const Device& device);

/// Each vector is indexed by op.
struct GradientExchange {
  /// An exchange whose result reaches an optimizer op's gradient, and no output.
  std::vector<bool> feeds_update;

  /// Such an all-reduce of rank-local values, whose result is never combined with local values again. However
  /// gradients are fused, scaled or clipped around it, it only averages them.
  std::vector<bool> averages;

  /// An optimizer op whose gradient comes from an exchange, and so is the same on every rank.
  std::vector<bool> is_shared;
};

GradientExchange find_gradient_exchange(const Program& program);

/// Whether `dgc` has rewritten it.
bool is_compressed(const Program& program);

/// How many ranks a program is for, or 0 if it does not say.
std::int64_t declared_ranks(const Program& program);

/// The same, but 1 for a program that `dgc` has rewritten for a single rank.
std::int64_t required_ranks(const Program& program);

}  // namespace graphopt
