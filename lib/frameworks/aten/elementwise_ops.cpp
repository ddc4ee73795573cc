// ATen ops that treat each element alone, and those that fill a tensor.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

/// The attribute `name` if that is a number, and otherwise the operand in `slot`.
Formula tensor_or_number(const Lowering& call, Slot slot, std::string_view name) {
  if (call.attribute(name) != nullptr && !is_operand(call, name)) return call.real(name);
  if (!call.operand(slot).view) return call.number(slot);
  return call.in(slot);
}

/// `name` with a tensor or a number for its second argument, in place or not.
void add_binary(OpTable& ops, std::string_view name, Formula (*formula)(F, F), OpRecord record = {}) {
  record.lower = elementwise([=](Lowering& call) {
    return formula(call.in(0), tensor_or_number(call, 1, "other") * call.real("alpha", 1));
  });
  if (!record.tiling) record.tiling = tiling::pointwise();
  ops.add(fmt::format("{0} {0}.Tensor {0}.Scalar {0}_.Tensor {0}_.Scalar", name), record);
}

LoweringRule fill_with(double value) {
  return elementwise([=](Lowering& /*call*/) { return Formula(value); });
}

/// With an argument, which is operand `slot` if it is not a number.
LoweringRule fill_with(const char* name, Slot slot) {
  return elementwise([=](Lowering& call) { return tensor_or_number(call, slot, name); });
}

void arange(Lowering& call) {
  Slot next = 0;
  const auto argument = [&](std::string_view name, double fallback) {
    return is_operand(call, name) ? call.number(next++) : call.real(name, fallback);
  };
  const double start = argument("start", 0);
  argument("end", 0);
  call.emit.emit({Sequence{Sequence::Kind::Count, start, argument("step", 1)}, {call.out()}});
}

void dropout(Lowering& call) {
  const double keep = call.flag("train", true) ? 1 - call.real("p") : 1;
  if (call.flag("train", true)) {
    call.emit.draw(call.out(1), {Sequence::Kind::Bernoulli, 0, keep}, call.stream());
  } else {
    call.emit.assign(call.out(1), 1);
  }
  call.emit.assign(call.out(), call.in(0) * call.out(1) * (keep == 0 ? 0 : 1 / keep));
}

void refine_dropout(const OpContext& call, Facts& facts) {
  if (facts.effect == Effect::Pure && call.op.get("train", true)) facts.effect = Effect::Random;
}

bool append_without_dropout(Builder& builder, const Op& op) {
  if (op.results.size() != 2 || op.operands.empty()) return false;
  append(builder, {.name = "aten.clone.default", .operands = {op.operands[0]}, .results = {op.results[0]}});
  fill_other_results(builder, op, op.operands[0]);
  return true;
}

Formula silu_backward(Lowering& call) {
  const Formula gate = sigmoid(call.in(1));
  return call.in(0) * gate * (1 + call.in(1) * (1 - gate));
}

void copy_in_place(Lowering& call) {
  call.emit.assign(call.in(0), call.in(1));
  call.set(0, call.in(0));
}

}  // namespace

void add_elementwise_ops(OpTable& ops) {
  const TilingRuleMaker pointwise = tiling::pointwise();
  const TilingRuleMaker linear = tiling::pointwise({{0}});
  ops.add("abs", {.lower = unary(Function::Absolute), .tiling = pointwise});
  ops.add("sqrt", {.lower = unary(Function::Sqrt), .tiling = pointwise});
  ops.add("exp", {.lower = unary(Function::Exp), .tiling = pointwise});
  ops.add("log", {.lower = unary(Function::Log), .tiling = pointwise});
  ops.add("erf", {.lower = unary(Function::Erf), .tiling = pointwise});
  ops.add("sin", {.lower = unary(Function::Sin), .tiling = pointwise});
  ops.add("cos", {.lower = unary(Function::Cos), .tiling = pointwise});
  ops.add("neg", {.lower = unary([](F x) { return x * -1; }), .tiling = linear});
  ops.add("reciprocal", {.lower = unary([](F x) { return 1 / x; }), .tiling = pointwise});
  ops.add("rsqrt", {.lower = unary([](F x) { return 1 / sqrt_of(x); }), .tiling = pointwise});
  ops.add("logical_not", {.lower = unary([](F x) { return equal(x, 0); }), .tiling = pointwise});
  ops.add("clone _to_copy lift_fresh_copy", {.may_copy = true,
                                             .lower = unary([](F x) { return x; }),
                                             .takes_padding = true,
                                             .tiling = tiling::conversion});
  ops.add("prims::convert_element_type", {.tiling = tiling::conversion});
  ops.add("copy", {.lower = fill_with("src", 1), .tiling = tiling::copy_into});
  ops.add("copy_", {.lower = copy_in_place});

  ops.add("relu", {.lower = unary([](F x) { return maximum(x, 0); }), .tiling = pointwise});
  ops.add(
      "threshold_backward",
      {.lower = elementwise([](C c) { return choose(at_most(c.in(1), c.real("threshold")), 0, c.in(0)); }),
       .tiling = linear});
  ops.add("tanh", {.lower = unary(Function::Tanh), .tiling = pointwise});
  ops.add("tanh_backward",
          {.lower = elementwise([](C c) { return c.in(0) * (1 - power(c.in(1), 2)); }), .tiling = linear});
  ops.add("sigmoid", {.lower = unary(sigmoid), .tiling = pointwise});
  ops.add("sigmoid_backward",
          {.lower = elementwise([](C c) { return c.in(0) * (1 - c.in(1)) * c.in(1); }), .tiling = linear});
  ops.add("silu", {.lower = unary([](F x) { return x * sigmoid(x); }), .tiling = pointwise});
  ops.add("silu_backward", {.lower = elementwise(silu_backward), .tiling = linear});
  ops.add("gelu", {.lower = elementwise([](C c) { return gelu(c.in(0), c.text("approximate") == "tanh"); }),
                   .tiling = pointwise});
  ops.add("gelu_backward", {.lower = elementwise([](C c) {
                              return c.in(0) * gelu_slope(c.in(1), c.text("approximate") == "tanh");
                            }),
                            .tiling = linear});

  // A file may call an addition a copy if it adds zeros. The proof checks that it does.
  const Facts commutes{.commutes = true};
  add_binary(ops, "add", [](F a, F b) { return a + b; },
             {.facts = commutes, .may_copy = true, .takes_padding = true, .tiling = tiling::addition});
  add_binary(ops, "sub", [](F a, F b) { return a - b; }, {.tiling = tiling::subtraction});
  add_binary(ops, "mul", [](F a, F b) { return a * b; },
             {.facts = commutes, .takes_padding = true, .tiling = tiling::multiplication});
  add_binary(ops, "div", [](F a, F b) { return a / b; }, {.tiling = linear});
  add_binary(ops, "maximum", maximum, {commutes});
  add_binary(ops, "minimum", [](F a, F b) { return maximum(a * -1, b * -1) * -1; }, {commutes});
  add_binary(ops, "eq", equal, {commutes});
  add_binary(ops, "ne", [](F a, F b) { return 1 - equal(a, b); }, {commutes});
  add_binary(ops, "lt", less);
  add_binary(ops, "le", at_most);
  add_binary(ops, "gt", [](F a, F b) { return less(b, a); });
  add_binary(ops, "ge", [](F a, F b) { return at_most(b, a); });
  add_binary(ops, "bitwise_and", [](F a, F b) { return Formula(Function::And, {a, b}); }, {commutes});
  add_binary(ops, "bitwise_or", [](F a, F b) { return Formula(Function::Or, {a, b}); }, {commutes});
  ops.add("logical_and logical_or logical_xor bitwise_xor.Tensor", {.facts = commutes, .tiling = pointwise});
  ops.add("rsub.Scalar",
          {.lower = elementwise([](C c) { return c.real("other") - c.in(0) * c.real("alpha", 1); }),
           .tiling = pointwise});
  ops.add("pow.Tensor_Scalar", {.lower = elementwise([](C c) { return power(c.in(0), c.real("exponent")); }),
                                .tiling = pointwise});
  ops.add("where.self", {.lower = elementwise([](C c) { return choose(c.in(0), c.in(1), c.in(2)); }),
                         .tiling = tiling::pointwise({{1, 2}})});
  ops.add("masked_fill.Scalar",
          {.lower = elementwise([](C c) { return choose(c.in(1), c.real("value"), c.in(0)); }),
           .tiling = tiling::masked_fill});

  ops.add(
      "acos asin atan atan2 bitwise_not ceil clamp clamp.Tensor clamp_max clamp_min cosh elu erfc exp2 expm1 "
      "floor "
      "hardsigmoid hardswish hardtanh isinf isnan leaky_relu lerp.Scalar lerp.Tensor log10 log1p log2 "
      "log_sigmoid_forward logaddexp masked_fill.Tensor mish nan_to_num pow.Scalar pow.Tensor_Tensor round "
      "sgn sign sinh "
      "softplus tan xlogy.Tensor",
      {.tiling = pointwise});
  ops.add(
      "elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward "
      "log_sigmoid_backward mish_backward softplus_backward",
      {.tiling = linear});

  ops.add("ones new_ones", {.lower = fill_with(1), .tiling = tiling::fill(1)});
  ops.add("ones_like",
          {.lower = fill_with(1), .tiling = tiling::fill(1), .decompose = tiling::scalar_ones_as_constant});
  ops.add("zeros zeros_like new_zeros", {.lower = fill_with(0), .tiling = tiling::fill(0.0)});
  ops.add("empty.memory_format empty_permuted empty_like new_empty new_empty_strided",
          {.lower = fill_with(0)});
  ops.add("full new_full", {.lower = elementwise([](C c) { return Formula(c.real("fill_value")); }),
                            .tiling = tiling::fill("fill_value")});
  ops.add("full_like",
          {.lower = fill_with("fill_value", 1), .takes_padding = true, .tiling = tiling::fill("fill_value")});
  ops.add("scalar_tensor", {.lower = fill_with("s", 0), .tiling = tiling::fill("s")});
  ops.add("fill.Scalar", {.lower = fill_with("value", 1), .tiling = tiling::fill("value")});
  ops.add("fill.Tensor", {.lower = fill_with("value", 1)});
  ops.add("arange arange.start arange.start_step", {.lower = arange});

  ops.add("rand rand_like", {.facts = {.effect = Effect::Random}, .lower = [](C c) {
                               c.emit.draw(c.out(), {Sequence::Kind::Uniform}, c.stream());
                             }});
  ops.add("native_dropout", {.refine = refine_dropout,
                             .lower = dropout,
                             .decompose = tiling::dropout_as_mask,
                             .append_for_inference = append_without_dropout});
  ops.add("native_dropout_backward",
          {.lower = elementwise([](C c) { return c.in(0) * c.in(1) * c.real("scale"); }), .tiling = linear});
  ops.add("rrelu_with_noise rrelu_with_noise_", {.facts = {.writes = {1}}});
}

}  // namespace graphopt::aten
