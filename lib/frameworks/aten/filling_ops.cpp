// ATen ops that fill a tensor, with constants or at random, and dropout.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"

namespace graphopt::aten {
namespace {

LoweringRule fill_with(double value) {
  return elementwise([=](Lowering& /*call*/) { return Formula(value); });
}

/// With an argument, which is the last operand if it is not a number.
LoweringRule fill_with(const char* name) {
  return elementwise(
      [=](Lowering& call) { return argument(call, name, static_cast<Slot>(call.op.operands.size() - 1)); });
}

void arange(Lowering& call) {
  Slot next = 0;
  const auto bound = [&](std::string_view name, double fallback) {
    const double number = is_operand(call, name) ? call.number(next++) : call.real(name, fallback);
    return call.out().element == Element::I64 ? std::trunc(number) : number;
  };
  const double start = bound("start", 0);
  bound("end", 0);
  call.emit.emit({Sequence{Sequence::Kind::Count, start, bound("step", 1)}, {call.out()}});
}

View uniform_scratch(Lowering& call, Element element = Element::F32) {
  const View draws = call.emit.scratch(call.result_shape(), element);
  call.emit.draw(draws, {Sequence::Kind::Uniform}, call.stream());
  return draws;
}

void uniform(Lowering& call) {
  const double low = call.real("from", 0);
  call.emit.draw(call.out(), {Sequence::Kind::Uniform, low, call.real("to", 1) - low}, call.stream());
}

void randint(Lowering& call) {
  const double low = call.real("low", 0);
  const View draws = uniform_scratch(call, Element::F64);
  call.emit.assign(call.out(), floor_of(draws * (call.real("high") - low)) + low);
}

LoweringRule bernoulli(Formula (*chance)(Lowering&)) {
  return [=](Lowering& call) { call.emit.assign(call.out(), less(uniform_scratch(call), chance(call))); };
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

}  // namespace

void add_filling_ops(OpTable& ops) {
  ops.add("ones new_ones", {.lower = fill_with(1), .tiling = tiling::fill(1)});
  ops.add("ones_like", {.lower = fill_with(1),
                        .tiling = tiling::fill(1),
                        .decompose = {tiling::scalar_ones_as_constant, "ones_like(scalar) is 1"}});
  ops.add("zeros zeros_like new_zeros", {.lower = fill_with(0.0), .tiling = tiling::fill(0.0)});
  ops.add("empty.memory_format empty_permuted empty_strided empty_like new_empty new_empty_strided zero",
          {.lower = fill_with(0.0)});
  ops.add("full new_full", {.lower = fill_with("fill_value"), .tiling = tiling::fill("fill_value")});
  ops.add("full_like",
          {.lower = fill_with("fill_value"), .takes_padding = true, .tiling = tiling::fill("fill_value")});
  ops.add("scalar_tensor", {.lower = fill_with("s"), .tiling = tiling::fill("s")});
  ops.add("fill.Scalar", {.lower = fill_with("value"), .tiling = tiling::fill("value")});
  ops.add("fill.Tensor", {.lower = fill_with("value")});
  ops.add("arange arange.start arange.start_step", {.lower = arange});

  const auto add_random = [&](std::string_view names, const LoweringRule& rule) {
    ops.add(names, {.facts = {.effect = Effect::Random}, .lower = rule});
  };
  add_random("rand rand_like uniform", uniform);
  add_random("randn randn_like normal_functional",
             [](C c) { c.emit.draw_normal(c.out(), c.real("mean", 0), c.real("std", 1), c.stream()); });
  add_random("randint randint.low randint_like randint_like.low_dtype", randint);
  add_random("randperm", [](C c) { sort(c.emit, {}, c.out(), uniform_scratch(c), 0, false); });
  add_random("exponential",
             [](C c) { c.emit.assign(c.out(), log_of(1 - uniform_scratch(c)) / -c.real("lambd", 1)); });
  add_random("bernoulli", bernoulli([](C c) { return Formula(c.in(0)); }));
  add_random("bernoulli.p bernoulli.Tensor", bernoulli([](C c) { return argument(c, "p", 1); }));

  ops.add("native_dropout",
          {.refine = refine_dropout,
           .lower = dropout,
           .decompose = {tiling::dropout_as_mask, "dropout is its mask, drawn apart, applied and scaled"},
           .append_for_inference = append_without_dropout});
  ops.add("native_dropout_backward",
          {.lower = elementwise([](C c) { return c.in(0) * c.in(1) * c.real("scale"); }),
           .tiling = tiling::pointwise({{0}})});
}

}  // namespace graphopt::aten
