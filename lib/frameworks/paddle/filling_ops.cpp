// Paddle's ops that fill a tensor, with constants or at random.

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

void full(Lowering& call) {
  call.out().elements() == 1 ? call.set_numbers({call.real("value")})
                             : call.emit.assign(call.out(), call.real("value"));
}

LoweringRule fill_from(Slot slot) {
  return [=](Lowering& call) { call.emit.assign(call.out(), call.scalar(slot)); };
}

void refine_full_like(const OpContext& call, Facts& facts) {
  if (constant_number(call, call.op.operands[1]) == 1.0) facts.kind = OpKind::OnesLike;
}

void refine_full_with_tensor(const OpContext& call, Facts& facts) {
  if (call.op.operands[1] != kNone) facts.kind = OpKind::OfShape;
}

void arange(Lowering& call) {
  call.emit.emit({Sequence{Sequence::Kind::Count, call.number(0), call.number(2)}, {call.out()}});
}

void linspace(Lowering& call) {
  const double step = (call.number(1) - call.number(0)) / std::max(call.number(2) - 1, 1.0);
  call.emit.emit({Sequence{Sequence::Kind::Count, call.number(0), step}, {call.out()}});
}

void eye(Lowering& call) {
  call.emit.assign(call.out(), 0);
  call.emit.assign(call.out().diagonal(0, 0, 1), 1);
}

void one_hot(Lowering& call) {
  call.emit.assign(call.out(), 0);
  put_along(call.emit, call.out(), -1, call.in(0).unsqueezed(-1),
            call.emit.computed(1, {}, call.out().element), Reduction::None);
}

/// A seed of 0 means the generator.
View stream_of(Lowering& call) {
  return call.integer("seed", 0) == 0 ? View() : call.emit.constant({call.integer("seed")});
}

void uniform(Lowering& call) {
  call.emit.draw(call.out(), {Sequence::Kind::Uniform, call.number(1), call.number(2) - call.number(1)},
                 stream_of(call));
}

void randint(Lowering& call) {
  const double low = call.real("low");
  const View draws = call.emit.scratch(call.result_shape(), Element::F64);
  call.emit.draw(draws, {Sequence::Kind::Uniform, low, call.real("high") - low}, {});
  call.emit.assign(call.out(), floor_of(draws));
}

void bernoulli(Lowering& call) {
  const View draws = call.emit.scratch(call.result_shape());
  call.emit.draw(draws, {Sequence::Kind::Uniform}, {});
  call.emit.assign(call.out(), less(draws, call.in(0)));
}

}  // namespace

// A file has each number bare, or as a scalar: a list of its type and its value.
View listed_values(Lowering& call, const Dims& shape) {
  std::vector<double> values;
  for (const AttributeValue& item : call.items("values")) {
    const std::optional<double> number = (item.items().size() == 2 ? item.items()[1] : item).real();
    require(number.has_value(), "values that are not real numbers");
    values.push_back(*number);
  }
  return call.emit.real_constant(values).reshaped(values.size() == 1 ? Dims() : shape);
}

void add_filling_ops(OpTable& ops) {
  ops.add("full", {.lower = full, .tiling = tiling::fill});
  ops.add("full_int_array",
          {.length_role = LengthRole::Table, .lower = [](C c) { c.set_integers(c.integers("value")); }});
  ops.add("full_like", {.refine = refine_full_like,
                        .lower = fill_from(1),
                        .takes_padding = true,
                        .tiling = tiling::fill,
                        .decompose = {tiling::scalar_fill_as_constant,
                                      "a scalar that is filled like another is a constant"}});
  ops.add("full_with_tensor",
          {.refine = refine_full_with_tensor, .lower = fill_from(0), .tiling = tiling::fill});
  ops.add("ones_like", {.facts = {.kind = OpKind::OnesLike}});
  ops.add("empty empty_like", {.lower = [](C c) { c.emit.assign(c.out(), 0); }});
  ops.add("assign_value",
          {.lower = [](C c) { c.emit.assign(c.out_in_place(), listed_values(c, c.result_shape())); }});
  ops.add("arange", {.lower = arange});
  ops.add("linspace", {.lower = linspace});
  ops.add("eye", {.lower = eye});
  ops.add("sequence_mask", {.lower = [](C c) {
            c.emit.assign(c.out(), less(c.emit.iota(c.out().dim(-1)), c.in(0).unsqueezed(-1)));
          }});
  ops.add("one_hot", {.lower = one_hot});

  ops.add("uniform", {.lower = uniform});
  ops.add("gaussian",
          {.lower = [](C c) { c.emit.draw_normal(c.out(), c.real("mean"), c.real("std"), stream_of(c)); }});
  ops.add("randint", {.lower = randint});
  ops.add("bernoulli", {.lower = bernoulli});
}

}  // namespace graphopt::paddle
