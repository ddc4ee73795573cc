// Paddle's ops that treat each element alone, and those that fill a tensor.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

LoweringRule binary(Formula (*formula)(F, F)) {
  return elementwise([=](Lowering& call) { return formula(call.in(0), call.in(1)); });
}

OpRecord arithmetic(Formula (*formula)(F, F), const Facts& facts = {},
                    const TilingRuleMaker& rule = tiling::pointwise) {
  return {.facts = facts,
          .shape = [](const OpContext& call) { return broadcast_dims(call.dims(0), call.dims(1)); },
          .lower = binary(formula),
          .takes_padding = true,
          .tiling = rule};
}

/// Sums the gradients of the two operands over the axes along which they were broadcast.
void binary_grad(Lowering& call, const Formula& of_x, const Formula& of_y) {
  for (const Slot slot : {0U, 1U}) {
    const View result = call.out(slot);
    const Formula& terms = slot == 0 ? of_x : of_y;
    if (!result) continue;
    result.shape() == call.in(2).shape() ? call.emit.assign(result, terms) : call.emit.sum({{result, terms}});
  }
}

void add_n(Lowering& call) {
  const std::vector<View> terms = call.members(0);
  if (terms.empty()) fail("it has nothing to add");
  call.emit.assign(call.out(), terms.size() == 1 ? Formula(terms[0]) : terms[0] + terms[1]);
  for (std::size_t i = 2; i < terms.size(); ++i) call.emit.assign(call.out(), call.out() + terms[i]);
}

ValueId add_n_gradient(Builder& builder, const Op& /*op*/, ValueId gradient, const Type& type) {
  return emit_tuple(builder, std::vector(type.members.size(), gradient));
}

Formula scale(Lowering& call) {
  const Formula factor = call.operand(1).numbers ? Formula(call.number(1)) : call.in(1).reshaped({});
  return call.flag("bias_after_scale", true) ? call.in(0) * factor + call.real("bias")
                                             : (call.in(0) + call.real("bias")) * factor;
}

ValueId scale_gradient(Builder& builder, const Op& op, ValueId gradient, const Type& type) {
  return emit_scale(builder, gradient, op.operands[1], type);
}

ValueId cast_gradient(Builder& builder, const Op& /*op*/, ValueId gradient, const Type& type) {
  return TensorBuilder(builder).cast(gradient, type.element);
}

ValueId zero_gradient(Builder& builder, const Op& /*op*/, ValueId gradient, const Type& /*type*/) {
  return TensorBuilder(builder).full_like(gradient, 0);
}

void full(Lowering& call) {
  call.out().elements() == 1 ? call.set_numbers({call.real("value")})
                             : call.emit.assign(call.out(), call.real("value"));
}

void refine_full_like(const OpContext& call, Facts& facts) {
  if (constant_number(call, call.op.operands[1]) == 1.0) facts.kind = OpKind::OnesLike;
}

void refine_full_with_tensor(const OpContext& call, Facts& facts) {
  if (call.op.operands[1] != kNone) facts.kind = OpKind::OfShape;
}

void randint(Lowering& call) {
  const double low = call.real("low");
  call.emit.draw(call.out(), {Sequence::Kind::Uniform, low, call.real("high") - low}, {});
}

}  // namespace

void add_elementwise_ops(OpTable& ops) {
  ops.add("abs", {.lower = unary(Function::Absolute), .tiling = tiling::pointwise});
  ops.add("sqrt", {.lower = unary(Function::Sqrt), .tiling = tiling::pointwise});
  ops.add("exp", {.lower = unary(Function::Exp), .tiling = tiling::pointwise});
  ops.add("sign", {.lower = unary([](F x) { return less(0, x) - less(x, 0); }),
                   .tiling = tiling::pointwise,
                   .gradient = first_gradient(zero_gradient)});
  ops.add("cast", {.lower = [](C c) { c.emit.assign(c.out(), c.in(0)); },
                   .takes_padding = true,
                   .tiling = tiling::conversion,
                   .gradient = first_gradient(cast_gradient)});
  ops.add(
      "scale scale_",
      {.lower = elementwise(scale), .tiling = tiling::scaling, .gradient = first_gradient(scale_gradient)});
  ops.add("clip clip_", {.lower = elementwise([](C c) {
                           return maximum(maximum(c.in(0), c.number(1)) * -1, -c.number(2)) * -1;
                         }),
                         .tiling = tiling::pointwise});

  ops.add("relu relu_", {.lower = unary([](F x) { return maximum(x, 0); }), .tiling = tiling::pointwise});
  ops.add("relu_grad relu_grad_", {.lower = binary([](F y, F dy) { return choose(less(0, y), dy, 0); })});
  ops.add("tanh", {.lower = unary(Function::Tanh), .tiling = tiling::pointwise});
  ops.add("tanh_grad tanh_grad_", {.lower = binary([](F y, F dy) { return dy * (1 - power(y, 2)); })});
  ops.add("sigmoid sigmoid_", {.lower = unary(sigmoid), .tiling = tiling::pointwise});
  ops.add("sigmoid_grad sigmoid_grad_", {.lower = binary([](F y, F dy) { return dy * y * (1 - y); })});
  ops.add("gelu", {.lower = elementwise([](C c) { return gelu(c.in(0), c.flag("approximate")); }),
                   .tiling = tiling::pointwise});
  ops.add("gelu_grad",
          {.lower = elementwise([](C c) { return c.in(1) * gelu_slope(c.in(0), c.flag("approximate")); })});

  const Facts commutes{.commutes = true};
  ops.add("add add_", arithmetic([](F a, F b) { return a + b; }, commutes, tiling::addition));
  ops.add("add_grad", {.lower = [](C c) { binary_grad(c, c.in(2), c.in(2)); }});
  ops.add("subtract subtract_", arithmetic([](F a, F b) { return a - b; }, {}, tiling::addition));
  ops.add("subtract_grad", {.lower = [](C c) { binary_grad(c, c.in(2), c.in(2) * -1); }});
  ops.add("multiply multiply_", arithmetic([](F a, F b) { return a * b; }, commutes, tiling::multiplication));
  ops.add("multiply_grad", {.lower = [](C c) { binary_grad(c, c.in(2) * c.in(1), c.in(2) * c.in(0)); }});
  ops.add("divide divide_", arithmetic([](F a, F b) { return a / b; }));
  ops.add("maximum", {.facts = commutes, .lower = binary(maximum), .tiling = tiling::pointwise});
  ops.add("greater_equal greater_equal_",
          {.lower = binary([](F a, F b) { return at_most(b, a); }), .tiling = tiling::pointwise});
  ops.add("minimum equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
          {.facts = commutes, .tiling = tiling::pointwise});
  ops.add("where where_", {.lower = elementwise([](C c) { return choose(c.in(0), c.in(1), c.in(2)); }),
                           .tiling = tiling::pointwise});
  ops.add("add_n", {.facts = {.kind = OpKind::Sum},
                    .lower = add_n,
                    .tiling = tiling::addition,
                    .gradient = first_gradient(add_n_gradient)});
  ops.add(
      "cos erf greater_than hardswish leaky_relu less_equal less_than log log1p logical_not pow rsqrt silu "
      "sin softplus square swish",
      {.tiling = tiling::pointwise});

  ops.add("full", {.lower = full, .tiling = tiling::fill});
  ops.add("full_int_array",
          {.length_role = LengthRole::Table, .lower = [](C c) { c.set_integers(c.integers("value")); }});
  ops.add("full_like", {.refine = refine_full_like,
                        .lower = [](C c) { c.emit.assign(c.out(), c.number(1)); },
                        .takes_padding = true,
                        .tiling = tiling::fill,
                        .decompose = tiling::scalar_fill_as_constant});
  ops.add("full_with_tensor", {.refine = refine_full_with_tensor});
  ops.add("ones_like", {.facts = {.kind = OpKind::OnesLike}});
  ops.add("randint", {.lower = randint});
}

}  // namespace graphopt::paddle
