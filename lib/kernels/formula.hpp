#pragma once

// Arithmetic on views and numbers, which becomes one kernel.

#include <memory>

#include "kernels/kernel.hpp"
#include "support/error.hpp"

namespace graphopt::kernels {

class Formula {
 public:
  struct Node {
    Function function = Function::Constant;
    double constant = 0;
    View view;
    std::vector<Formula> operands;
  };

  Formula(double constant) : node_(std::make_shared<Node>(Node{Function::Constant, constant})) {}
  Formula(const View& view) : node_(std::make_shared<Node>(Node{Function::Load, 0, view})) {
    if (!view) fail("an operand is missing");
  }
  Formula(Function function, std::vector<Formula> operands)
      : node_(std::make_shared<Node>(Node{function, 0, {}, std::move(operands)})) {}

  [[nodiscard]] const Node& node() const { return *node_; }

 private:
  std::shared_ptr<const Node> node_;
};

using F = const Formula&;  ///< Short, so that a formula fits on a line.

inline Formula operator+(F a, F b) { return {Function::Add, {a, b}}; }
inline Formula operator-(F a, F b) { return {Function::Subtract, {a, b}}; }
inline Formula operator/(F a, F b) { return {Function::Divide, {a, b}}; }
inline Formula less(F a, F b) { return {Function::Less, {a, b}}; }
inline Formula at_most(F a, F b) { return {Function::LessOrEqual, {a, b}}; }
inline Formula equal(F a, F b) { return {Function::Equal, {a, b}}; }
inline Formula maximum(F a, F b) { return {Function::Maximum, {a, b}}; }
inline Formula minimum(F a, F b) { return {Function::Minimum, {a, b}}; }
inline Formula choose(F test, F if_true, F if_false) { return {Function::Select, {test, if_true, if_false}}; }
inline Formula call(Function function, F a) { return {function, {a}}; }
inline Formula exp_of(F a) { return call(Function::Exp, a); }
inline Formula sqrt_of(F a) { return call(Function::Sqrt, a); }
inline Formula log_of(F a) { return call(Function::Log, a); }
inline Formula floor_of(F a) { return call(Function::Floor, a); }
inline Formula magnitude(F a) { return call(Function::Absolute, a); }
Formula operator*(const Formula& a, const Formula& b);
Formula power(const Formula& base, const Formula& exponent);

/// Views to write, and what to write to each.
using Assignments = std::vector<std::pair<View, Formula>>;

/// Inputs broadcast to the outputs' shape; with a reduction, the outputs broadcast to the inputs'.
Kernel make_map(const Assignments& assignments, Reduction reduction = Reduction::None, double scale = 1);

}  // namespace graphopt::kernels
