// Paddle's arithmetic and comparisons: ops that treat each element of several operands alone.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

LoweringRule binary(Formula (*formula)(F, F)) {
  return elementwise([=](Lowering& call) { return formula(call.in(0), call.in(1)); });
}

OpRecord arithmetic(Formula (*formula)(F, F), const Facts& facts = {},
                    const TilingRuleMaker& rule = tiling::pointwise) {
  return {.facts = facts, .lower = binary(formula), .takes_padding = true, .tiling = rule};
}

/// The operands of a binary op, and the gradient of its result.
struct Binary {
  Formula x, y, g;
};

LoweringRule binary_grad(Formula (*of_x)(const Binary&), Formula (*of_y)(const Binary&)) {
  return [=](Lowering& call) {
    const View gradient = named(call, "out_grad");
    const Binary at{call.in(0), call.in(1), gradient};
    store_gradient(call, call.out(0), of_x(at), gradient);
    store_gradient(call, call.out(1), of_y(at), gradient);
  };
}

/// The share of a maximum's gradient that goes to `a`.
Formula share_of_larger(F a, F b) { return less(b, a) + equal(a, b) * 0.5; }

void add_n(Lowering& call) {
  const std::vector<View> terms = call.members(0);
  if (terms.empty()) fail("the op has nothing to add");
  call.emit.assign(call.out(), terms.size() == 1 ? Formula(terms[0]) : terms[0] + terms[1]);
  for (std::size_t i = 2; i < terms.size(); ++i) call.emit.assign(call.out(), call.out() + terms[i]);
}

ValueId add_n_gradient(Builder& builder, const Op& /*op*/, ValueId gradient, const Type& type) {
  return emit_tuple(builder, std::vector(type.members.size(), gradient));
}

Formula scale(Lowering& call) {
  const Formula factor = call.scalar(1);
  return call.flag("bias_after_scale", true) ? call.in(0) * factor + call.real("bias")
                                             : (call.in(0) + call.real("bias")) * factor;
}

ValueId scale_gradient(Builder& builder, const Op& op, ValueId gradient, const Type& type) {
  return emit_scale(builder, gradient, op.operands[1], type);
}

ValueId cast_gradient(Builder& builder, const Op& /*op*/, ValueId gradient, const Type& type) {
  return TensorBuilder(builder).cast(gradient, type.element);
}

Formula clip_grad(Lowering& call) {
  return choose(at_most(call.scalar(2), call.in(0)) * at_most(call.in(0), call.scalar(3)), call.in(1), 0);
}

/// For an op that takes its result from one operand where `condition` holds, and otherwise from another.
void choice_grad(Lowering& call, const View& condition, const View& if_true, const View& if_false) {
  store_gradient(call, if_true, choose(condition, call.in(3), 0), call.in(3));
  store_gradient(call, if_false, choose(condition, 0, call.in(3)), call.in(3));
}

void lerp_grad(Lowering& call) {
  store_gradient(call, call.out(0), call.in(4) * (1 - call.in(2)), call.in(4));
  store_gradient(call, call.out(1), call.in(4) * call.in(2), call.in(4));
}

void add_arithmetic(OpTable& ops) {
  using B = const Binary&;
  const Facts commutes{.commutes = true};
  ops.add("add add_", arithmetic([](F a, F b) { return a + b; }, commutes, tiling::addition));
  ops.add("add_grad", {.lower = binary_grad([](B at) { return at.g; }, [](B at) { return at.g; })});
  ops.add("subtract subtract_", arithmetic([](F a, F b) { return a - b; }, {}, tiling::addition));
  ops.add("subtract_grad", {.lower = binary_grad([](B at) { return at.g; }, [](B at) { return at.g * -1; })});
  ops.add("multiply multiply_", arithmetic([](F a, F b) { return a * b; }, commutes, tiling::multiplication));
  ops.add("multiply_grad",
          {.lower = binary_grad([](B at) { return at.g * at.y; }, [](B at) { return at.g * at.x; })});
  ops.add("divide divide_", arithmetic([](F a, F b) { return a / b; }));
  ops.add("divide_grad", {.lower = binary_grad([](B at) { return at.g / at.y; },
                                               [](B at) { return at.g * (at.x / at.y) / at.y * -1; })});
  ops.add("maximum", {.facts = commutes, .lower = binary(maximum), .tiling = tiling::pointwise});
  ops.add("maximum_grad", {.lower = binary_grad([](B at) { return at.g * share_of_larger(at.x, at.y); },
                                                [](B at) { return at.g * share_of_larger(at.y, at.x); })});
  ops.add("minimum", {.facts = commutes, .lower = binary(minimum), .tiling = tiling::pointwise});
  ops.add("minimum_grad", {.lower = binary_grad([](B at) { return at.g * share_of_larger(at.y, at.x); },
                                                [](B at) { return at.g * share_of_larger(at.x, at.y); })});
  ops.add("elementwise_pow", {.lower = binary(power), .tiling = tiling::pointwise});
  ops.add(
      "elementwise_pow_grad",
      {.lower = binary_grad([](B at) { return choose(at.y, at.g * at.y * power(at.x, at.y - 1), 0); },
                            [](B at) { return choose(at.x, at.g * power(at.x, at.y) * log_of(at.x), 0); })});
  ops.add("floor_divide", {.lower = binary(floor_quotient)});
  ops.add("remainder", {.lower = binary(modulo)});
  ops.add("remainder_grad",
          {.lower = binary_grad([](B at) { return at.g; },
                                [](B at) { return at.g * floor_quotient(at.x, at.y) * -1; })});
  ops.add("atan2", {.lower = binary([](F a, F b) { return Formula(Function::Atan2, {a, b}); })});
  ops.add("atan2_grad",
          {.lower = binary_grad([](B at) { return at.g * at.y / (at.x * at.x + at.y * at.y); },
                                [](B at) { return at.g * at.x / (at.x * at.x + at.y * at.y) * -1; })});
  ops.add("lerp", {.lower = elementwise([](C c) { return interpolated(c.in(0), c.in(1), c.in(2)); })});
  ops.add("lerp_grad", {.lower = lerp_grad});
  ops.add("add_n", {.facts = {.kind = OpKind::Sum},
                    .lower = add_n,
                    .tiling = tiling::addition,
                    .gradient = first_gradient(add_n_gradient)});
}

void add_logic(OpTable& ops) {
  const auto add = [&](std::string_view names, bool commutes, Formula (*formula)(F, F)) {
    ops.add(names, {.facts = {.commutes = commutes}, .lower = binary(formula), .tiling = tiling::pointwise});
  };
  add("less_than", false, less);
  add("less_equal", false, at_most);
  add("greater_than", false, [](F a, F b) { return less(b, a); });
  add("greater_equal", false, [](F a, F b) { return at_most(b, a); });
  add("equal", true, equal);
  add("not_equal", true, [](F a, F b) { return 1 - equal(a, b); });
  add("logical_and", true, [](F a, F b) { return is_true(a) * is_true(b); });
  add("logical_or", true, [](F a, F b) { return is_true(a) + is_true(b); });
  add("logical_xor", true, [](F a, F b) { return is_true(a) - is_true(b); });
  add("bitwise_and", true, [](F a, F b) { return Formula(Function::And, {a, b}); });
  add("bitwise_or", true, [](F a, F b) { return Formula(Function::Or, {a, b}); });
  add("bitwise_xor", true, [](F a, F b) { return Formula(Function::Xor, {a, b}); });
  ops.add("logical_not", {.lower = unary([](F x) { return equal(x, 0); }), .tiling = tiling::pointwise});
  ops.add("bitwise_not", {.lower = elementwise([](C c) { return complement(c.in(0)); })});
  ops.add("isnan", {.lower = unary(is_nan)});
  ops.add("isinf", {.lower = unary(is_infinite)});
  ops.add("isfinite", {.lower = unary([](F x) { return less(magnitude(x), HUGE_VAL); })});
  ops.add("where", {.lower = elementwise([](C c) { return choose(c.in(0), c.in(1), c.in(2)); }),
                    .tiling = tiling::pointwise});
  ops.add("where_grad", {.lower = [](C c) { choice_grad(c, c.in(0), c.out(0), c.out(1)); }});
  ops.add("masked_fill", {.lower = elementwise([](C c) {
                            return choose(c.in(1), c.in(2).elements() == 1 ? c.scalar(2) : c.in(2), c.in(0));
                          })});
  ops.add("masked_fill_grad", {.lower = [](C c) { choice_grad(c, c.in(1), c.out(1), c.out(0)); }});
}

}  // namespace

void add_elementwise_ops(OpTable& ops) {
  add_arithmetic(ops);
  add_logic(ops);
  ops.add("cast", {.lower = [](C c) { c.emit.assign(c.out(), c.in(0)); },
                   .takes_padding = true,
                   .tiling = tiling::conversion,
                   .gradient = first_gradient(cast_gradient)});
  ops.add(
      "scale scale_",
      {.lower = elementwise(scale), .tiling = tiling::scaling, .gradient = first_gradient(scale_gradient)});
  ops.add("increment", {.lower = elementwise([](C c) { return c.in(0) + c.real("value"); })});
  ops.add("clip", {.lower = elementwise([](C c) { return clamped(c.in(0), c.scalar(1), c.scalar(2)); }),
                   .tiling = tiling::pointwise});
  ops.add("clip_grad", {.lower = elementwise(clip_grad)});
}

}  // namespace graphopt::paddle
