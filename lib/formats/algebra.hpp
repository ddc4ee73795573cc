#pragma once

// What the proof may assume of an op. These facts are kept apart from the op records that passes use, and do
// not come from the program's file, so that a mistake in either cannot prove itself.

#include <cmath>
#include <functional>
#include <optional>

#include "ir/program.hpp"

namespace graphopt::algebra {

enum class Meaning : std::uint8_t {
  Other,
  Softmax,
  Sum,       ///< Of its two operands.
  Constant,  ///< Filled with `scalar_of`.
  Cast,
  Where,            ///< (condition, if true, if false).
  FullLike,         ///< (like, value).
  Dropout,          ///< (x, seed, rate) -> (y, mask).
  DropoutGradient,  ///< (mask, gradient, rate).
  TimesScalar,      ///< Operand 0 times `scalar_of`.
  TimesOperand,     ///< Operand 0 times operand 1.
};

Meaning meaning_of(const Op& op);

/// False for a custom op, of which only its file can say anything.
bool is_built_in(const Op& op);

/// Its result is operand 0, if their types are the same.
bool copies(const Op& op);

/// Of an op that overwrites operand 0 with its result: the op that returns the same in new storage, as long
/// as no other operand shares that of operand 0. Otherwise empty.
std::string_view out_of_place_name(const Op& op);

/// f(a, b) = f(b, a).
bool commutes(const Op& op);

/// The number that it has as an attribute in place of an operand.
std::optional<double> scalar_of(const Op& op);
bool has_float_scalar(const Op& op);

/// Both are in training mode, and scale the elements that they keep by one rule.
bool scale_alike(const Op& dropout, const Op& gradient);

/// Bounds on the elements of a tensor of whole numbers. By default nothing is known.
struct Interval {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  static Interval of(std::optional<double> number) {
    return number && *number == std::floor(*number) ? Interval{*number, *number} : Interval{};
  }
  [[nodiscard]] bool is(double number) const { return low == number && high == number; }
};

/// Whether `bound_result` knows the op's dialect.
bool has_bounds(const Op& op);

/// In exact arithmetic. Past the op's operands, `operand` gives its scalar.
Interval bound_result(const Op& op, const std::function<Interval(Slot)>& operand);

}  // namespace graphopt::algebra
