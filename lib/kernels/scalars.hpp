#pragma once

// What happens to one element, on any device.

#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/view.hpp"

namespace graphopt::kernels {

template <typename To, typename From>
GRAPHOPT_PORTABLE To from_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  std::uint16_t bits;

  GRAPHOPT_PORTABLE explicit BFloat16(float value) {
    const auto all = from_bits<std::uint32_t>(value);
    const bool is_nan = (all & 0x7fffffffU) > 0x7f800000U;
    bits = static_cast<std::uint16_t>(is_nan ? 0x7fc0U : (all + 0x7fffU + (all >> 16 & 1)) >> 16);
  }
  GRAPHOPT_PORTABLE explicit operator float() const { return from_bits<float>(std::uint32_t{bits} << 16); }
};

struct Float16 {
  std::uint16_t bits;

  GRAPHOPT_PORTABLE explicit Float16(float value) {
    const auto all = from_bits<std::uint32_t>(value);
    const std::uint32_t size = all & 0x7fffffffU;
    std::uint32_t half = (size - 0x38000000U + 0xfffU + (size >> 13 & 1)) >> 13;
    // Adding a half leaves a subnormal's bits, rounded, at the bottom of the float.
    if (size < 0x38800000U) half = from_bits<std::uint32_t>(from_bits<float>(size) + 0.5F) - 0x3f000000U;
    if (size >= 0x47800000U) half = size > 0x7f800000U ? 0x7e00U : 0x7c00U;
    bits = static_cast<std::uint16_t>((all >> 16 & 0x8000U) | half);
  }
  GRAPHOPT_PORTABLE explicit operator float() const {
    const std::uint32_t size = (bits & 0x7fffU) << 13;
    const std::uint32_t all = size >= 0x0f800000U
                                  ? size | 0x7f800000U
                                  : from_bits<std::uint32_t>(from_bits<float>(size) * 0x1p112F);
    return from_bits<float>(all | (bits & 0x8000U) << 16);
  }
};

/// A byte, of which any value but 0 is true.
struct Boolean {
  std::uint8_t byte;
};

template <typename To, typename From>
GRAPHOPT_PORTABLE To convert(From from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else if constexpr (std::is_same_v<From, Boolean>) {
    return convert<To>(from.byte != 0 ? 1 : 0);
  } else if constexpr (std::is_class_v<From>) {
    return convert<To>(static_cast<float>(from));
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return {static_cast<std::uint8_t>(from != 0)};
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(from));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (from > From(-0x1p63) && from < From(0x1p63)) return static_cast<To>(static_cast<Index>(from));
    return static_cast<To>(from > 0 ? INT64_MAX : (from < 0 ? INT64_MIN : 0));
  } else {
    return static_cast<To>(from);
  }
}

inline bool is_supported(Element element) {
  return element <= Element::I64 ? element != Element::U16 && element != Element::U32
                                 : element >= Element::F16 && element <= Element::F64;
}

/// Calls `visit` with the view's buffer as a typed pointer.
template <typename Visit>
GRAPHOPT_PORTABLE auto with_pointer(const View& view, const Visit& visit) {
  switch (view.element) {
    case Element::Bool: return visit(static_cast<Boolean*>(view.data));
    case Element::U8: return visit(static_cast<std::uint8_t*>(view.data));
    case Element::I8: return visit(static_cast<std::int8_t*>(view.data));
    case Element::I16: return visit(static_cast<std::int16_t*>(view.data));
    case Element::I32: return visit(static_cast<std::int32_t*>(view.data));
    case Element::U64:  // which only the seeds of attention's dropout are
    case Element::I64: return visit(static_cast<std::int64_t*>(view.data));
    case Element::F16: return visit(static_cast<Float16*>(view.data));
    case Element::BF16: return visit(static_cast<BFloat16*>(view.data));
    case Element::F64: return visit(static_cast<double*>(view.data));
    default: return visit(static_cast<float*>(view.data));
  }
}

template <typename T>
GRAPHOPT_PORTABLE T load(const View& view, Index at) {
  if (view.element == Element::F32) return convert<T>(static_cast<const float*>(view.data)[at]);
  return with_pointer(view, [&](auto* data) { return convert<T>(data[at]); });
}

template <typename T>
GRAPHOPT_PORTABLE void store(const View& view, Index at, T value) {
  with_pointer(view, [&](auto* data) { data[at] = convert<std::remove_pointer_t<decltype(data)>>(value); });
}

// The three functions that models spend time in are written without branches, so that loops over them
// vectorise.

GRAPHOPT_PORTABLE float exponential(float x) {
  const float bounded = x < -87.0F ? -87.0F : (x > 89.0F ? 89.0F : x);
  const float shifted = bounded * 1.44269504F + 0x1.8p23F;  // which rounds it to a whole number
  const float whole = shifted - 0x1.8p23F;
  const float r = bounded - whole * 0.693359375F + whole * 2.12194440e-4F;
  const float square = r * r;
  const float series =
      1 +
      (r + square * (0.5F + r * (1.0F / 6) +
                     square * (1.0F / 24 + r * (1.0F / 120) + square * (1.0F / 720 + r * (1.0F / 5040)))));
  const auto half_scale = from_bits<float>((from_bits<std::uint32_t>(shifted) + 126U) << 23);
  return x < -86.5F ? 0 : series * half_scale * 2;
}

GRAPHOPT_PORTABLE float hyperbolic_tangent(float x) {
  const float square = x * x;
  const float near_zero =
      x + x * square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835))));
  return square < 0.09F ? near_zero : 1 - 2 / (exponential(2 * x) + 1);
}

/// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
GRAPHOPT_PORTABLE float error_function(float x) {
  const float t = 1 / (1 + 0.3275911F * (x < 0 ? -x : x));
  const float tail =
      t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)))) *
      exponential(-x * x);
  return x < 0 ? tail - 1 : 1 - tail;
}

GRAPHOPT_PORTABLE double exponential(double x) { return exp(x); }
GRAPHOPT_PORTABLE double hyperbolic_tangent(double x) { return tanh(x); }
GRAPHOPT_PORTABLE double error_function(double x) { return erf(x); }

enum class Function : std::uint8_t {
  Load,
  Constant,
  Add,
  Subtract,
  Multiply,
  Divide,
  Power,
  Maximum,
  Minimum,
  Less,
  LessOrEqual,
  Equal,
  And,
  Or,
  Xor,
  Remainder,  ///< With the sign of the dividend.
  Select,
  Absolute,
  Sqrt,
  Exp,
  Log,
  Tanh,
  Erf,
  Floor,
  Round,  ///< To even on a tie.
  // The rest are rare, and are computed in float64.
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan2,
  Sinh,
  Cosh,
  Asinh,
  Acosh,
  Atanh,
  Expm1,
  Log1p,
  Erfc,
  LogGamma,
};

GRAPHOPT_PORTABLE double rare_function(Function function, double a, double b) {
  switch (function) {
    case Function::Sin: return sin(a);
    case Function::Cos: return cos(a);
    case Function::Tan: return tan(a);
    case Function::Asin: return asin(a);
    case Function::Acos: return acos(a);
    case Function::Atan2: return atan2(a, b);
    case Function::Sinh: return sinh(a);
    case Function::Cosh: return cosh(a);
    case Function::Asinh: return asinh(a);
    case Function::Acosh: return acosh(a);
    case Function::Atanh: return atanh(a);
    case Function::Expm1: return expm1(a);
    case Function::Log1p: return log1p(a);
    case Function::Erfc: return erfc(a);
    default: return lgamma(a);
  }
}

/// Whole numbers divide towards zero, and give 0 where the machine would trap.
template <typename T>
GRAPHOPT_PORTABLE T quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || b == -1) return T(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
  }
  return a / b;
}

template <typename T>
GRAPHOPT_PORTABLE T remainder_of(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 || b == -1 ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
}

/// The larger, or the smaller, of two values. A NaN wins.
template <bool kLarger, typename T>
GRAPHOPT_PORTABLE T extreme_of(T a, T b) {
  return (kLarger ? a > b : a < b) || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

/// Calls `visit` with `function` as a callable of three values, of which it uses as many as it needs.
template <typename T, typename Visit>
GRAPHOPT_PORTABLE void with_function(Function function, const Visit& visit) {
  constexpr bool kIsWhole = std::is_integral_v<T>;
  using Real = std::conditional_t<kIsWhole, double, T>;
  using Wrapping = std::conditional_t<kIsWhole, std::uint64_t, T>;
  switch (function) {
    case Function::Add: return visit([](T a, T b, T) { return T(Wrapping(a) + Wrapping(b)); });
    case Function::Subtract: return visit([](T a, T b, T) { return T(Wrapping(a) - Wrapping(b)); });
    case Function::Multiply: return visit([](T a, T b, T) { return T(Wrapping(a) * Wrapping(b)); });
    case Function::Divide: return visit([](T a, T b, T) { return quotient(a, b); });
    case Function::Power: return visit([](T a, T b, T) { return convert<T>(std::pow(Real(a), Real(b))); });
    case Function::Maximum: return visit([](T a, T b, T) { return extreme_of<true>(a, b); });
    case Function::Minimum: return visit([](T a, T b, T) { return extreme_of<false>(a, b); });
    case Function::Less: return visit([](T a, T b, T) { return T(a < b); });
    case Function::LessOrEqual: return visit([](T a, T b, T) { return T(a <= b); });
    case Function::Equal: return visit([](T a, T b, T) { return T(a == b); });
    case Function::And: return visit([](T a, T b, T) { return T(convert<Index>(a) & convert<Index>(b)); });
    case Function::Or: return visit([](T a, T b, T) { return T(convert<Index>(a) | convert<Index>(b)); });
    case Function::Xor: return visit([](T a, T b, T) { return T(convert<Index>(a) ^ convert<Index>(b)); });
    case Function::Remainder: return visit([](T a, T b, T) { return remainder_of(a, b); });
    case Function::Select: return visit([](T a, T b, T c) { return a != 0 ? b : c; });
    case Function::Absolute:
      return visit([](T a, T, T) { return a <= 0 ? T(Wrapping(0) - Wrapping(a)) : a; });
    case Function::Sqrt: return visit([](T a, T, T) { return convert<T>(std::sqrt(Real(a))); });
    case Function::Exp: return visit([](T a, T, T) { return convert<T>(exponential(Real(a))); });
    case Function::Log: return visit([](T a, T, T) { return convert<T>(std::log(Real(a))); });
    case Function::Tanh: return visit([](T a, T, T) { return convert<T>(hyperbolic_tangent(Real(a))); });
    case Function::Erf: return visit([](T a, T, T) { return convert<T>(error_function(Real(a))); });
    case Function::Floor: return visit([](T a, T, T) { return kIsWhole ? a : T(std::floor(Real(a))); });
    case Function::Round: return visit([](T a, T, T) { return kIsWhole ? a : T(std::nearbyint(Real(a))); });
    case Function::Load:
    case Function::Constant: return;
    default:
      return visit([=](T a, T b, T) { return convert<T>(rare_function(function, double(a), double(b))); });
  }
}

}  // namespace graphopt::kernels
