// Kernels for Paddle's ops on plain tensors: constants, shapes, elementwise arithmetic and indexing.

#include "frameworks/lowering.hpp"
#include "support/error.hpp"

namespace graphopt::paddle {
namespace {

using namespace kernels;
using F = const Formula&;

Dims whole_numbers(const Lowering& call, Slot slot) {
  Dims numbers;
  for (const double number : call.numbers(slot)) numbers.push_back(convert<Index>(number));
  return numbers;
}

void add_formula(LoweringRules& rules, const std::string& name, Formula (*formula)(Lowering&)) {
  rules["pd_op." + name] = rules["pd_op." + name + "_"] = [=](Lowering& call) {
    call.emit.assign(call.out_in_place(), formula(call));
  };
}

void add_constant_rules(LoweringRules& rules) {
  rules["pd_op.full"] = [](Lowering& call) {
    call.out().elements() == 1 ? call.set_numbers({call.real("value")})
                               : call.emit.assign(call.out(), call.real("value"));
  };
  rules["pd_op.full_int_array"] = [](Lowering& call) {
    const Dims values = call.integers("value");
    call.set_numbers({values.begin(), values.end()});
  };
  rules["pd_op.shape64"] = [](Lowering& call) {
    const Dims shape = call.shape_of(0);
    call.set_numbers({shape.begin(), shape.end()});
  };
  rules["pd_op.full_like"] = [](Lowering& call) { call.emit.assign(call.out(), call.number(1)); };
  rules["pd_op.randint"] = [](Lowering& call) {
    const double low = call.real("low");
    call.emit.draw(call.out(), {Sequence::Kind::Uniform, low, call.real("high") - low}, {});
  };
}

void reshape(Lowering& call, Slot operand) {
  const View source = call.in(operand);
  if (call.op.facts.viewed_by(0) == operand) return call.set(0, source.reshaped(call.result_shape()));
  call.emit.assign(call.out_in_place().reshaped(source.shape()), source);
}

void slice(Lowering& call) {
  if (call.pads()) {
    Lowering::require(whole_numbers(call, 1) == Dims{0}, "a computed end with a start other than 0");
    call.result().count = take_prefix(call.emit, call.out(), call.in(0), call.in(2));
    return;
  }
  Lowering::require(!call.operand(0).count, "an operand whose size depends on the data");
  const Dims axes = call.integers("axes");
  const Dims starts = whole_numbers(call, 1);
  const Dims ends = whole_numbers(call, 2);
  if (starts.size() != axes.size() || ends.size() != axes.size())
    fail("it needs a start and an end for each axis");
  View part = call.in(0);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Index size = part.dim(axes[i]);
    const auto position = [&](Index given) {
      return std::clamp<Index>(given < 0 ? given + size : given, 0, size);
    };
    part = part.sliced(axes[i], position(starts[i]),
                       std::max<Index>(0, position(ends[i]) - position(starts[i])));
  }
  call.emit.assign(call.out().reshaped(part.shape()), part);
}

void split(Lowering& call, Index axis) {
  Index start = 0;
  for (const View& part : call.out_members()) {
    call.emit.assign(part, call.in(0).sliced(axis, start, part.dim(axis)));
    start += part.dim(axis);
  }
}

void add_shape_rules(LoweringRules& rules) {
  for (const std::string name : {"reshape", "flatten", "squeeze", "unsqueeze"}) {
    rules["pd_op." + name] = rules["pd_op." + name + "_"] = [](Lowering& call) { reshape(call, 0); };
    rules["pd_op." + name + "_grad"] = [](Lowering& call) { reshape(call, 1); };
  }
  rules["pd_op.transpose"] = [](Lowering& call) {
    call.emit.assign(call.out(), call.in(0).permuted(call.integers("perm")));
  };
  rules["pd_op.transpose_grad"] = [](Lowering& call) {
    call.emit.assign(call.out().permuted(call.integers("perm")), call.in(0));
  };
  rules["pd_op.slice"] = slice;
  rules["pd_op.concat"] = [](Lowering& call) {
    if (!call.pads())
      return concatenate(call.emit, call.out(), call.members(0), convert<Index>(call.number(1)));
    call.result().count = concatenate_padded(call.emit, call.out(), call.operand(0).members);
  };
  rules["pd_op.split"] = [](Lowering& call) { split(call, convert<Index>(call.number(2))); };
  rules["pd_op.split_with_num"] = [](Lowering& call) { split(call, convert<Index>(call.number(1))); };
  rules["pd_op.assign_out_"] = [](Lowering& call) {
    call.emit.assign(call.in(1), call.in(0));
    call.set(0, call.in(1));
  };
}

/// The gradient of an operand that was broadcast to the shape of `terms`.
void add_up(Lowering& call, Slot slot, const Formula& terms) {
  const View result = call.out(slot);
  if (!result) return;
  result.shape() == call.in(2).shape() ? call.emit.assign(result, terms) : call.emit.sum({{result, terms}});
}

void add_binary_rules(LoweringRules& rules) {
  const auto add = [&](const std::string& name, Formula (*formula)(F, F)) {
    rules["pd_op." + name] = rules["pd_op." + name + "_"] = [=](Lowering& call) {
      call.emit.assign(call.out_in_place(), formula(call.in(0), call.in(1)));
    };
  };
  add("add", [](F a, F b) { return a + b; });
  add("subtract", [](F a, F b) { return a - b; });
  add("multiply", [](F a, F b) { return a * b; });
  add("divide", [](F a, F b) { return a / b; });
  add("maximum", maximum);
  add("greater_equal", [](F a, F b) { return at_most(b, a); });
  for (const auto& entry : {std::pair("pd_op.add_grad", 1.0), {"pd_op.subtract_grad", -1.0}}) {
    rules[entry.first] = [sign = entry.second](Lowering& call) {
      add_up(call, 0, call.in(2));
      add_up(call, 1, call.in(2) * sign);
    };
  }
  rules["pd_op.multiply_grad"] = [](Lowering& call) {
    add_up(call, 0, call.in(2) * call.in(1));
    add_up(call, 1, call.in(2) * call.in(0));
  };
  rules["pd_op.add_n"] = [](Lowering& call) {
    const std::vector<View> terms = call.members(0);
    if (terms.empty()) fail("it has nothing to add");
    call.emit.assign(call.out(), terms.size() == 1 ? Formula(terms[0]) : terms[0] + terms[1]);
    for (std::size_t i = 2; i < terms.size(); ++i) call.emit.assign(call.out(), call.out() + terms[i]);
  };
  add_formula(rules, "where", [](Lowering& call) { return choose(call.in(0), call.in(1), call.in(2)); });
}

void add_unary_rules(LoweringRules& rules) {
  for (const auto& entry : {std::pair("pd_op.abs", Function::Absolute),
                            {"pd_op.sqrt", Function::Sqrt},
                            {"pd_op.exp", Function::Exp},
                            {"pd_op.tanh", Function::Tanh}})
    rules[entry.first] = [function = entry.second](Lowering& call) {
      call.emit.assign(call.out_in_place(), kernels::call(function, call.in(0)));
    };
  rules["pd_op.cast"] = [](Lowering& call) { call.emit.assign(call.out(), call.in(0)); };
  add_formula(rules, "sign", [](Lowering& call) { return less(0, call.in(0)) - less(call.in(0), 0); });
  add_formula(rules, "scale", [](Lowering& call) {
    const Formula factor = call.operand(1).numbers ? Formula(call.number(1)) : call.in(1).reshaped({});
    return call.flag("bias_after_scale", true) ? call.in(0) * factor + call.real("bias")
                                               : (call.in(0) + call.real("bias")) * factor;
  });
  add_formula(rules, "clip", [](Lowering& call) {
    return maximum(maximum(call.in(0), call.number(1)) * -1, -call.number(2)) * -1;
  });
  add_formula(rules, "relu", [](Lowering& call) { return maximum(call.in(0), 0); });
  add_formula(rules, "relu_grad", [](Lowering& call) { return choose(less(0, call.in(0)), call.in(1), 0); });
  add_formula(rules, "gelu", [](Lowering& call) { return gelu(call.in(0), call.flag("approximate")); });
  add_formula(rules, "gelu_grad",
              [](Lowering& call) { return call.in(1) * gelu_slope(call.in(0), call.flag("approximate")); });
  add_formula(rules, "sigmoid", [](Lowering& call) { return sigmoid(call.in(0)); });
  add_formula(rules, "sigmoid_grad",
              [](Lowering& call) { return call.in(1) * call.in(0) * (1 - call.in(0)); });
  add_formula(rules, "tanh_grad", [](Lowering& call) { return call.in(1) * (1 - power(call.in(0), 2)); });
}

void add_reduction_rules(LoweringRules& rules) {
  for (const bool takes_mean : {false, true}) {
    const std::string name = takes_mean ? "pd_op.mean" : "pd_op.sum";
    rules[name] = [=](Lowering& call) {
      sum_over(call.emit, call.out(), call.in(0), call.in(0), whole_numbers(call, 1), takes_mean);
    };
    rules[name + "_grad"] = [=](Lowering& call) {
      const View gradient = call.in(1).reshaped(reduced_shape(call.out(), whole_numbers(call, 2)));
      call.emit.assign(call.out(), gradient * (takes_mean ? static_cast<double>(gradient.elements()) /
                                                                static_cast<double>(call.out().elements())
                                                          : 1));
    };
  }
  rules["pd_op.clip_by_norm"] = [](Lowering& call) {
    const View squares = call.emit.scratch({});
    call.emit.sum({{squares, power(call.in(0), 2)}});
    const double limit = call.real("max_norm");
    call.emit.assign(call.out(),
                     call.in(0) * (limit / maximum(kernels::call(Function::Sqrt, squares), limit)));
  };
  rules["pd_op.squared_l2_norm"] = [](Lowering& call) {
    sum_over(call.emit, call.out(), power(call.in(0), 2), call.in(0), {}, false);
  };
}

void add_indexing_rules(LoweringRules& rules) {
  rules["pd_op.gather"] = [](Lowering& call) {
    take(call.emit, call.out(), call.in(0), convert<Index>(call.number(2)), call.in(1));
  };
  rules["pd_op.scatter"] = [](Lowering& call) {
    Lowering::require(call.in(0).rank == 1, "anything but a vector");
    call.emit.assign(call.out_in_place(), call.in(0));
    if (call.flag("overwrite", true)) return call.emit.scatter(call.out(), 0, call.in(1), call.in(2), false);
    const View zero = call.emit.scratch({}, call.out().element);
    call.emit.assign(zero, 0);
    call.emit.scatter(call.out(), 0, call.in(1), zero, false);
    add_at(call.emit, call.out(), call.in(1), call.padded(2));
  };
  rules["pd_op.topk"] = [](Lowering& call) {
    Lowering::require(call.flag("largest", true), "the smallest entries");
    top_k(call.emit, call.out(0), call.out(1), call.in(0), call.in(1));
    if (call.pads())
      call.result(0).count = call.result(1).count = make_count(call.emit, call.in(1).reshaped({}));
  };
}

}  // namespace

void add_tensor_rules(LoweringRules& rules) {
  add_constant_rules(rules);
  add_shape_rules(rules);
  add_unary_rules(rules);
  add_binary_rules(rules);
  add_reduction_rules(rules);
  add_indexing_rules(rules);
  allow_padding(rules, {"pd_op.add", "pd_op.cast", "pd_op.full_like", "pd_op.gather", "pd_op.multiply",
                        "pd_op.scatter", "pd_op.slice"});
}

}  // namespace graphopt::paddle
