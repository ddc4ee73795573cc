// ATen's arithmetic, comparisons and copies: ops that treat each element alone.

#include <cfloat>
#include <numbers>

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

/// `name` with a tensor or a number for its second argument, in place or not.
void add_binary(OpTable& ops, std::string_view name, Formula (*formula)(F, F), OpRecord record = {}) {
  record.lower = elementwise([=](Lowering& call) {
    const Formula self = argument(call, "self", 0);
    Formula other = argument(call, "other", call.attribute("self") == nullptr ? 1 : 0);
    // A comparison rounds a number to the tensor's precision first.
    const View& tensor = self.node().view;
    if (call.out_in_place().element == Element::Bool && !other.node().view && is_float(tensor.element) &&
        bytes_of(tensor.element) < 4)
      other = call.emit.computed(other, {}, tensor.element);
    return formula(self, other * call.real("alpha", 1));
  });
  if (!record.tiling) record.tiling = tiling::pointwise();
  ops.add(fmt::format("{0} {0}.Tensor {0}.Scalar {0}_.Tensor {0}_.Scalar", name), record);
}

LoweringRule binary(Formula (*formula)(F, F)) {
  return elementwise([=](Lowering& call) { return formula(call.in(0), argument(call, "other", 1)); });
}

Formula rounded_division(Lowering& call) {
  const Formula divisor = argument(call, "other", 1);
  const std::string rounding = call.text("rounding_mode");
  if (rounding == "floor") return floor_quotient(call.in(0), divisor);
  return rounding == "trunc" ? truncated(call.in(0) / divisor) : call.in(0) / divisor;
}

Formula clamp(Lowering& call, const std::optional<Formula>& low, const std::optional<Formula>& high) {
  const Formula raised = low ? maximum(call.in(0), *low) : call.in(0);
  return high ? minimum(raised, *high) : raised;
}

Formula clamp_both(Lowering& call) {
  const auto bounds = arguments(call, {"min", "max"}, 1);
  return clamp(call, bounds[0], bounds[1]);
}

Formula nan_to_num(Lowering& call) {
  const View x = call.in(0);
  double largest = x.element == Element::F64 ? DBL_MAX : FLT_MAX;
  if (x.element == Element::F16 || x.element == Element::BF16)
    largest = x.element == Element::F16 ? 65504 : 0x1.fep127;
  const Formula end = choose(less(0, x), call.real("posinf", largest), call.real("neginf", -largest));
  return choose(is_nan(x), call.real("nan", 0), choose(is_infinite(x), end, x));
}

// Whole numbers are raised by squaring, which is exact. A negative exponent leaves only 1 and -1 anything.
Formula raise_to_power(Lowering& call) {
  const View base = call.in(0);
  const Formula exponent = argument(call, "exponent", 1);
  if (is_float(call.out().element)) return power(base, exponent);
  Formula result = 1;
  Formula square = base;
  for (int bit = 1; bit < 64; bit *= 2, square = square * square)
    result = choose(Formula(Function::And, {exponent, static_cast<double>(bit)}), square, 1) * result;
  return choose(is_between(exponent, -1, 64) + equal(magnitude(base), 1), result, 0);
}

Formula log_add_exp(F a, F b) {
  return maximum(a, b) + call(Function::Log1p, exp_of(choose(equal(a, b), 0, magnitude(a - b) * -1)));
}

/// For an op that writes its result into an operand.
LoweringRule into_operand(Slot slot, Formula (*formula)(Lowering&)) {
  return [=](Lowering& call) {
    call.emit.assign(call.in(slot), formula(call));
    call.set(0, call.in(slot));
  };
}

void add_functions(OpTable& ops) {
  const TilingRuleMaker pointwise = tiling::pointwise();
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Function>>{{"abs", Function::Absolute},
                                                               {"sqrt", Function::Sqrt},
                                                               {"exp", Function::Exp},
                                                               {"expm1", Function::Expm1},
                                                               {"log", Function::Log},
                                                               {"log1p", Function::Log1p},
                                                               {"erf", Function::Erf},
                                                               {"erfc", Function::Erfc},
                                                               {"sin", Function::Sin},
                                                               {"cos", Function::Cos},
                                                               {"tan", Function::Tan},
                                                               {"asin", Function::Asin},
                                                               {"acos", Function::Acos},
                                                               {"sinh", Function::Sinh},
                                                               {"cosh", Function::Cosh},
                                                               {"floor", Function::Floor},
                                                               {"round", Function::Round}})
    ops.add(name, {.lower = unary(function), .tiling = pointwise});
  ops.add("asinh", {.lower = unary(Function::Asinh)});
  ops.add("acosh", {.lower = unary(Function::Acosh)});
  ops.add("atanh", {.lower = unary(Function::Atanh)});
  ops.add("lgamma", {.lower = unary(Function::LogGamma)});
  ops.add("trunc", {.lower = unary(truncated)});
  const auto add = [&](std::string_view names, Formula (*formula)(F)) {
    ops.add(names, {.lower = unary(formula), .tiling = pointwise});
  };
  add("atan", arctangent);
  add("ceil", ceiling);
  add("sign sgn", sign_of);
  add("isnan", is_nan);
  add("isinf", is_infinite);
  add("exp2", [](F x) { return power(2, x); });
  add("log2", [](F x) { return log_of(x) / std::numbers::ln2; });
  add("log10", [](F x) { return log_of(x) / std::numbers::ln10; });
  add("reciprocal", [](F x) { return 1 / x; });
  add("rsqrt", [](F x) { return 1 / sqrt_of(x); });
  add("logical_not", [](F x) { return equal(x, 0); });
  ops.add("neg", {.lower = unary([](F x) { return x * -1; }), .tiling = tiling::pointwise({{0}})});
  ops.add("bitwise_not",
          {.lower = elementwise([](C c) { return complement(c.in(0)); }), .tiling = pointwise});
  ops.add("nan_to_num", {.lower = elementwise(nan_to_num), .tiling = pointwise});
}

void add_arithmetic(OpTable& ops) {
  const TilingRuleMaker pointwise = tiling::pointwise();
  // A file may call an addition a copy if it adds zeros. The proof checks that it does.
  const Facts commutes{.commutes = true};
  add_binary(ops, "add", [](F a, F b) { return a + b; },
             {.facts = commutes, .may_copy = true, .takes_padding = true, .tiling = tiling::addition});
  add_binary(ops, "sub", [](F a, F b) { return a - b; }, {.tiling = tiling::subtraction});
  add_binary(ops, "mul", [](F a, F b) { return a * b; },
             {.facts = commutes, .takes_padding = true, .tiling = tiling::multiplication});
  add_binary(ops, "div", [](F a, F b) { return a / b; }, {.tiling = tiling::pointwise({{0}})});
  add_binary(ops, "maximum", maximum, {commutes});
  add_binary(ops, "minimum", minimum, {commutes});
  ops.add("rsub.Scalar",
          {.lower = elementwise([](C c) { return argument(c, "other", 1) - c.in(0) * c.real("alpha", 1); }),
           .tiling = pointwise});
  ops.add("div.Tensor_mode div.Scalar_mode", {.lower = elementwise(rounded_division)});
  ops.add("floor_divide", {.lower = binary(floor_quotient)});
  ops.add("remainder.Tensor remainder.Scalar", {.lower = binary(modulo)});
  ops.add("fmod.Tensor fmod.Scalar", {.lower = binary([](F a, F b) {
                                        return Formula(Function::Remainder, {a, b});
                                      })});
  ops.add("pow.Tensor_Scalar pow.Tensor_Tensor", {.lower = elementwise(raise_to_power), .tiling = pointwise});
  ops.add("pow.Scalar",
          {.lower = elementwise([](C c) { return power(c.real("self"), c.in(0)); }), .tiling = pointwise});
  ops.add("atan2", {.lower = binary([](F a, F b) {
                      return Formula(Function::Atan2, {a, b});
                    }),
                    .tiling = pointwise});
  ops.add("atan2.out", {.lower = into_operand(2, [](C c) {
                          return Formula(Function::Atan2, {c.in(0), c.in(1)});
                        })});
  ops.add("logaddexp", {.lower = binary(log_add_exp), .tiling = pointwise});
  ops.add("xlogy.Tensor",
          {.lower = binary([](F a, F b) { return choose(is_true(a) + is_nan(b), a * log_of(b), 0); }),
           .tiling = pointwise});
  ops.add("lerp.Scalar lerp.Tensor",
          {.lower = elementwise([](C c) { return interpolated(c.in(0), c.in(1), argument(c, "weight", 2)); }),
           .tiling = pointwise});
  ops.add("clamp clamp.Tensor", {.lower = elementwise(clamp_both), .tiling = pointwise});
  ops.add("clamp_min", {.lower = elementwise([](C c) { return clamp(c, argument(c, "min", 1), {}); }),
                        .tiling = pointwise});
  ops.add("clamp_max", {.lower = elementwise([](C c) { return clamp(c, {}, argument(c, "max", 1)); }),
                        .tiling = pointwise});
}

void add_logic(OpTable& ops) {
  const Facts commutes{.commutes = true};
  add_binary(ops, "eq", equal, {commutes});
  add_binary(ops, "ne", [](F a, F b) { return 1 - equal(a, b); }, {commutes});
  add_binary(ops, "lt", less);
  add_binary(ops, "le", at_most);
  add_binary(ops, "gt", [](F a, F b) { return less(b, a); });
  add_binary(ops, "ge", [](F a, F b) { return at_most(b, a); });
  add_binary(ops, "bitwise_and", [](F a, F b) { return Formula(Function::And, {a, b}); }, {commutes});
  add_binary(ops, "bitwise_or", [](F a, F b) { return Formula(Function::Or, {a, b}); }, {commutes});
  const auto add = [&](std::string_view name, Formula (*formula)(F, F)) {
    ops.add(name, {.facts = commutes, .lower = binary(formula), .tiling = tiling::pointwise()});
  };
  add("bitwise_xor.Tensor", [](F a, F b) { return Formula(Function::Xor, {a, b}); });
  add("logical_and", [](F a, F b) { return is_true(a) * is_true(b); });
  add("logical_or", [](F a, F b) { return is_true(a) + is_true(b); });
  add("logical_xor", [](F a, F b) { return is_true(a) - is_true(b); });
  ops.add("bitwise_xor.Scalar", {.lower = ops.at("aten.bitwise_xor.Tensor").lower});
  ops.add("where.self", {.lower = elementwise([](C c) { return choose(c.in(0), c.in(1), c.in(2)); }),
                         .tiling = tiling::pointwise({{1, 2}})});
  const LoweringRule masked_fill =
      elementwise([](C c) { return choose(c.in(1), argument(c, "value", 2), c.in(0)); });
  ops.add("masked_fill.Scalar", {.lower = masked_fill, .tiling = tiling::masked_fill});
  ops.add("masked_fill.Tensor", {.lower = masked_fill, .tiling = tiling::pointwise()});
}

}  // namespace

std::vector<std::optional<Formula>> arguments(const Lowering& call,
                                              std::initializer_list<std::string_view> names, Slot first) {
  std::vector<std::optional<Formula>> found;
  for (const std::string_view name : names) {
    std::optional<Formula>& each = found.emplace_back();
    if (call.op.attribute(name) != nullptr && !is_operand(call, name)) {
      if (call.attribute(name) != nullptr) each = call.real(name);
      const auto* whole = call.op.find<Index>(name);
      if (whole != nullptr && std::abs(call.real(name)) >= 0x1p53)
        each = call.emit.constant({*whole}).reshaped({});
    } else if (const Slot slot = first++; slot < call.op.operands.size() && call.op.operands[slot] != kNone) {
      each = call.operand(slot).view ? Formula(call.in(slot)) : Formula(call.number(slot));
    }
  }
  return found;
}

Formula argument(const Lowering& call, std::string_view name, Slot slot) {
  const std::optional<Formula> found = arguments(call, {name}, slot)[0];
  if (!found) fail("the op has no operand {}, nor an attribute '{}'", slot, name);
  return *found;
}

void add_elementwise_ops(OpTable& ops) {
  add_functions(ops);
  add_arithmetic(ops);
  add_logic(ops);
  const LoweringRule conversion = unary([](F x) { return x; });
  ops.add("clone _to_copy lift_fresh_copy",
          {.may_copy = true, .lower = conversion, .takes_padding = true, .tiling = tiling::conversion});
  ops.add("prims::convert_element_type", {.lower = conversion, .tiling = tiling::conversion});
  ops.add("copy",
          {.lower = elementwise([](C c) { return argument(c, "src", 1); }), .tiling = tiling::copy_into});
  ops.add("copy_", {.lower = into_operand(0, [](C c) { return Formula(c.in(1)); })});
}

}  // namespace graphopt::aten
