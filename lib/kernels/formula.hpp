#pragma once

// Arithmetic on views and numbers, which becomes one kernel.

#include <memory>

#include "kernels/kernel.hpp"

namespace graphopt::kernels {

class Formula {
 public:
  Formula(double constant);
  Formula(const View& view);
  Formula(Function function, std::vector<Formula> operands);

  struct Node {
    Function function = Function::Constant;
    double constant = 0;
    View view;
    std::vector<Formula> operands;
  };
  [[nodiscard]] const Node& node() const { return *node_; }

 private:
  std::shared_ptr<const Node> node_;
};

Formula operator+(const Formula& a, const Formula& b);
Formula operator-(const Formula& a, const Formula& b);
Formula operator*(const Formula& a, const Formula& b);
Formula operator/(const Formula& a, const Formula& b);
Formula less(const Formula& a, const Formula& b);
Formula at_most(const Formula& a, const Formula& b);
Formula equal(const Formula& a, const Formula& b);
Formula maximum(const Formula& a, const Formula& b);
Formula power(const Formula& base, const Formula& exponent);
Formula choose(const Formula& condition, const Formula& if_true, const Formula& if_false);
Formula call(Function function, const Formula& a);

/// Views to write, and what to write to each.
using Assignments = std::vector<std::pair<View, Formula>>;

/// Inputs broadcast to the outputs' shape; with a reduction, the outputs broadcast to the inputs'.
Kernel make_map(const Assignments& assignments, Reduction reduction = Reduction::None, double scale = 1);

}  // namespace graphopt::kernels
