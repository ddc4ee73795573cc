#pragma once

#include "runtime/inputs.hpp"

namespace graphopt::runtime {

struct Comparison {
  std::size_t compared = 0;
  std::vector<std::string> different;   ///< Names, in the order of the first side.
  std::string first_difference;         ///< Where it is, and the two values.
  std::vector<std::string> not_finite;  ///< Tensors with a NaN, or nothing finite, on both sides.
  double largest_error = 0;
};

/// Compares the tensors of `b` that `a` has too: bit for bit if `tolerance` is 0. Otherwise a tensor's error
/// is |a - b| / (|a| + m / 1000) in the 2-norm, where m is the largest norm of any tensor. That term is for
/// gradients that should be zero, and so are all rounding.
Comparison compare(const NamedTensors& a, const Tensors& b, double tolerance);

/// The error to allow where sums run in another order, by the least precise type that the program computes
/// in.
double rounding_tolerance(const Program& program);

bool has_nan(const Tensor& tensor);

/// A hash of the bytes of each value that `machine`'s program computes in one more step, in order.
std::vector<std::pair<ValueId, std::size_t>> fingerprint_step(const Program& program, Executor& machine);

/// Throws, on every rank, unless all have the same `fingerprint`. `what` completes "the ranks disagree on".
void require_agreement(Ranks& ranks, std::string_view what, std::uint64_t fingerprint);

}  // namespace graphopt::runtime
