#include "runtime/comparison.hpp"

#include "support/text.hpp"

namespace graphopt::runtime {
namespace {

struct Summary {
  double norm = 0;  ///< Of the finite elements.
  bool has_nan = false;
  bool has_finite = false;
};

Summary summarize(const Tensor& tensor) {
  const View view = view_of(tensor);
  Summary summary{.has_finite = tensor.bytes.empty()};
  for (Index i = 0; i < view.dims[0]; ++i) {
    const auto number = kernels::load<double>(view, i);
    summary.has_nan |= std::isnan(number);
    summary.has_finite |= std::isfinite(number);
    summary.norm += std::isfinite(number) ? number * number : 0;
  }
  summary.norm = std::sqrt(summary.norm);
  return summary;
}

struct Difference {
  double norm = 0;
  Index worst = 0;
};

Difference measure_difference(const Tensor& a, const Tensor& b) {
  const View own = view_of(a);
  const View other = view_of(b);
  Difference distance;
  double largest = -1;
  for (Index i = 0; i < own.dims[0]; ++i) {
    const auto first = kernels::load<double>(own, i);
    const auto second = kernels::load<double>(other, i);
    double error =
        first == second || (std::isnan(first) && std::isnan(second)) ? 0 : std::abs(first - second);
    if (std::isnan(error)) error = INFINITY;
    distance.norm += error * error;
    if (error == 0 && std::signbit(first) != std::signbit(second)) error = 1e-300;
    if (error > largest) std::tie(largest, distance.worst) = std::pair(error, i);
  }
  distance.norm = std::sqrt(distance.norm);
  return distance;
}

}  // namespace

double rounding_tolerance(const Program& program) {
  const std::map<Element, double> by_type{
      {Element::F64, 1e-10}, {Element::F32, 1e-4}, {Element::F16, 2e-3}, {Element::BF16, 1.6e-2}};
  double tolerance = by_type.at(Element::F64);
  for (ValueId value = 0; value < program.values.size(); ++value) {
    const Type& type = program.sized_type_of(value);  // Paddle passes every factor as one float32
    if (type.elements() > 1 && by_type.contains(type.element))
      tolerance = std::max(tolerance, by_type.at(type.element));
  }
  return tolerance;
}

bool has_nan(const Tensor& tensor) { return is_float(tensor.type.element) && summarize(tensor).has_nan; }

Comparison compare(const NamedTensors& a, const Tensors& b, double tolerance) {
  double largest_norm = 0;
  for (const auto& [name, tensor] : a) {
    if (tolerance > 0 && is_float(tensor.type.element) && tensor.type.elements() > 1 && b.contains(name))
      largest_norm = std::max(largest_norm, summarize(tensor).norm);
  }
  Comparison result;
  for (const auto& [name, first] : a) {
    const auto found = b.find(name);
    if (found == b.end()) continue;
    const Tensor& second = found->second;
    const Summary summary = summarize(first);
    ++result.compared;
    std::string difference;
    if (first.type.element != second.type.element || first.type.dims != second.type.dims) {
      difference = fmt::format("'{}' is {} against {}", name, to_string(first.type), to_string(second.type));
    } else if (first.bytes != second.bytes) {
      const Difference distance = measure_difference(first, second);
      const double error = distance.norm / (summary.norm + largest_norm / 1000 + 1e-300);
      result.largest_error = std::max(result.largest_error, error);
      if (tolerance == 0 || std::isnan(error) || error > tolerance || !is_float(first.type.element)) {
        difference =
            fmt::format("'{}' has a relative error of {:.3g}; its element {} is {:.9g} against {:.9g}", name,
                        error, distance.worst, kernels::load<double>(view_of(first), distance.worst),
                        kernels::load<double>(view_of(second), distance.worst));
      }
    }
    if (difference.empty() && (summary.has_nan || !summary.has_finite)) result.not_finite.push_back(name);
    if (!difference.empty()) result.different.push_back(name);
    if (result.first_difference.empty()) result.first_difference = difference;
  }
  return result;
}

std::vector<std::pair<ValueId, std::size_t>> fingerprint_step(const Program& program, Executor& machine) {
  std::vector<std::pair<ValueId, std::size_t>> hashes;
  machine.step({.after_each_op = [&](OpId op) {
    for (const ValueId result : program.ops[op].results) {
      const View& view = machine.executable().values[result];
      if (view) hashes.emplace_back(result, std::hash<std::string>()(machine.read(view).bytes));
    }
  }});
  return hashes;
}

void require_agreement(Ranks& ranks, std::string_view what, std::uint64_t fingerprint) {
  std::vector<std::uint64_t> all(static_cast<std::size_t>(ranks.size()));
  ranks.gather(reinterpret_cast<std::byte*>(all.data()), reinterpret_cast<std::byte*>(&fingerprint),
               sizeof fingerprint);
  std::vector<std::string> others;
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0]) others.push_back(fmt::format("rank {}", rank));
  }
  if (!others.empty()) fail("the ranks disagree on {}: rank 0 differs from {}", what, join_some(others));
}

}  // namespace graphopt::runtime
