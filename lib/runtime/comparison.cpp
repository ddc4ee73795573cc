#include "runtime/comparison.hpp"

#include <fmt/format.h>

namespace graphopt::runtime {
namespace {

using kernels::Index;

template <typename Visit>
void for_each_number(const Tensor& tensor, const Visit& visit) {
  const kernels::View view = view_of(tensor);
  for (Index i = 0; i < view.dims[0]; ++i) visit(i, kernels::load<double>(view, i));
}

double length_of(const Tensor& tensor) {
  double squares = 0;
  for_each_number(
      tensor, [&](Index /*i*/, double number) { squares += std::isfinite(number) ? number * number : 0; });
  return std::sqrt(squares);
}

bool proves_nothing(const Tensor& tensor) {
  bool has_finite = tensor.bytes.empty();
  for_each_number(tensor, [&](Index /*i*/, double number) { has_finite |= std::isfinite(number); });
  return !has_finite || has_nan(tensor);
}

struct Gap {
  double length = 0;
  Index worst = 0;
};

Gap measure_gap(const Tensor& a, const Tensor& b) {
  const kernels::View other = view_of(b);
  Gap gap;
  double widest = -1;
  for_each_number(a, [&](Index i, double first) {
    const auto second = kernels::load<double>(other, i);
    double width =
        first == second || (std::isnan(first) && std::isnan(second)) ? 0 : std::abs(first - second);
    if (std::isnan(width)) width = INFINITY;
    gap.length += width * width;
    if (width == 0 && std::signbit(first) != std::signbit(second)) width = 1e-300;
    if (width > widest) std::tie(widest, gap.worst) = std::pair(width, i);
  });
  gap.length = std::sqrt(gap.length);
  return gap;
}

}  // namespace

bool has_nan(const Tensor& tensor) {
  bool found = false;
  if (is_float(tensor.type.element))
    for_each_number(tensor, [&](Index /*i*/, double number) { found |= std::isnan(number); });
  return found;
}

Comparison compare(const NamedTensors& a, const Tensors& b, double tolerance) {
  double longest = 0;
  for (const auto& [name, tensor] : a) {
    if (tolerance > 0 && is_float(tensor.type.element) && tensor.type.elements() > 1 && b.contains(name))
      longest = std::max(longest, length_of(tensor));
  }
  Comparison result;
  for (const auto& [name, first] : a) {
    const auto found = b.find(name);
    if (found == b.end()) continue;
    const Tensor& second = found->second;
    ++result.compared;
    std::string difference;
    if (first.type.element != second.type.element || first.type.dims != second.type.dims) {
      difference = fmt::format("'{}' is {} against {}", name, to_string(first.type), to_string(second.type));
    } else if (first.bytes != second.bytes) {
      const Gap gap = measure_gap(first, second);
      const double error = gap.length / (length_of(first) + longest / 1000 + 1e-300);
      result.largest_error = std::max(result.largest_error, error);
      if (tolerance == 0 || error > tolerance || !is_float(first.type.element)) {
        difference =
            fmt::format("'{}' has a relative error of {:.3g}; its element {} is {:.9g} against {:.9g}", name,
                        error, gap.worst, kernels::load<double>(view_of(first), gap.worst),
                        kernels::load<double>(view_of(second), gap.worst));
      }
    }
    if (difference.empty() && proves_nothing(first)) result.not_finite.push_back(name);
    if (!difference.empty()) result.different.push_back(name);
    if (result.first_difference.empty()) result.first_difference = difference;
  }
  return result;
}

std::vector<std::pair<ValueId, std::size_t>> fingerprint_step(const Program& program, Machine& machine) {
  std::vector<std::pair<ValueId, std::size_t>> prints;
  machine.step({.after_each_op = [&](OpId op) {
    for (const ValueId result : program.ops[op].results) {
      const kernels::View& view = machine.executable().values[result];
      if (view) prints.emplace_back(result, std::hash<std::string>()(machine.read(view).bytes));
    }
  }});
  return prints;
}

}  // namespace graphopt::runtime
