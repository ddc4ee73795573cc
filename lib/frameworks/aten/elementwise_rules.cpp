// ATen ops that treat each element alone, and those that fill a tensor.

#include "frameworks/aten/arguments.hpp"

namespace graphopt::aten {
namespace {

using namespace kernels;
using F = const Formula&;

void add_formula(LoweringRules& rules, std::initializer_list<std::string_view> names,
                 Formula (*formula)(Lowering&)) {
  add_rule(rules, names, [=](Lowering& call) { call.emit.assign(call.out(), formula(call)); });
}

void add_unary_rules(LoweringRules& rules) {
  const auto add = [&](std::initializer_list<std::string_view> names, std::function<Formula(F)> formula) {
    add_rule(rules, names, [formula = std::move(formula)](Lowering& call) {
      call.emit.assign(call.out(), formula(call.in(0)));
    });
  };
  for (const auto& entry : {std::pair("abs", Function::Absolute),
                            {"sqrt", Function::Sqrt},
                            {"exp", Function::Exp},
                            {"log", Function::Log},
                            {"tanh", Function::Tanh},
                            {"erf", Function::Erf},
                            {"sin", Function::Sin},
                            {"cos", Function::Cos}})
    add({entry.first}, [function = entry.second](F x) { return kernels::call(function, x); });
  add({"clone", "_to_copy", "lift_fresh_copy"}, [](F x) { return x; });
  add({"neg"}, [](F x) { return x * -1; });
  add({"reciprocal"}, [](F x) { return 1 / x; });
  add({"rsqrt"}, [](F x) { return 1 / call(Function::Sqrt, x); });
  add({"relu"}, [](F x) { return maximum(x, 0); });
  add({"sigmoid"}, sigmoid);
  add({"silu"}, [](F x) { return x * sigmoid(x); });
  add({"logical_not"}, [](F x) { return equal(x, 0); });
  add_formula(rules, {"gelu"},
              [](Lowering& call) { return gelu(call.in(0), call.text("approximate") == "tanh"); });
}

void add_binary_rules(LoweringRules& rules) {
  const auto add = [&](const std::string& name, Formula (*formula)(F, F)) {
    add_rule(rules, {name, name + ".Tensor", name + ".Scalar", name + "_.Tensor", name + "_.Scalar"},
             [=](Lowering& call) {
               call.emit.assign(call.out_in_place(), formula(call.in(0), tensor_or_number(call, 1, "other") *
                                                                             call.real("alpha", 1)));
             });
  };
  add("add", [](F a, F b) { return a + b; });
  add("sub", [](F a, F b) { return a - b; });
  add("mul", [](F a, F b) { return a * b; });
  add("div", [](F a, F b) { return a / b; });
  add("maximum", maximum);
  add("minimum", [](F a, F b) { return maximum(a * -1, b * -1) * -1; });
  add("eq", equal);
  add("ne", [](F a, F b) { return 1 - equal(a, b); });
  add("lt", less);
  add("le", at_most);
  add("gt", [](F a, F b) { return less(b, a); });
  add("ge", [](F a, F b) { return at_most(b, a); });
  add("bitwise_and", [](F a, F b) { return Formula(Function::And, {a, b}); });
  add("bitwise_or", [](F a, F b) { return Formula(Function::Or, {a, b}); });
  add_formula(rules, {"rsub.Scalar"},
              [](Lowering& call) { return call.real("other") - call.in(0) * call.real("alpha", 1); });
  add_formula(rules, {"pow.Tensor_Scalar"},
              [](Lowering& call) { return power(call.in(0), call.real("exponent")); });
  add_formula(rules, {"where.self"},
              [](Lowering& call) { return choose(call.in(0), call.in(1), call.in(2)); });
  add_formula(rules, {"masked_fill.Scalar"},
              [](Lowering& call) { return choose(call.in(1), call.real("value"), call.in(0)); });
  add_formula(rules, {"copy"}, [](Lowering& call) { return Formula(call.in(1)); });
  add_rule(rules, {"copy_"}, [](Lowering& call) {
    call.emit.assign(call.in(0), call.in(1));
    call.set(0, call.in(0));
  });
}

void add_gradient_rules(LoweringRules& rules) {
  add_formula(rules, {"tanh_backward"},
              [](Lowering& call) { return call.in(0) * (1 - power(call.in(1), 2)); });
  add_formula(rules, {"sigmoid_backward"},
              [](Lowering& call) { return call.in(0) * (1 - call.in(1)) * call.in(1); });
  add_formula(rules, {"threshold_backward"}, [](Lowering& call) {
    return choose(at_most(call.in(1), call.real("threshold")), 0, call.in(0));
  });
  add_formula(rules, {"gelu_backward"}, [](Lowering& call) {
    return call.in(0) * gelu_slope(call.in(1), call.text("approximate") == "tanh");
  });
  add_formula(rules, {"native_dropout_backward"},
              [](Lowering& call) { return call.in(0) * call.in(1) * call.real("scale"); });
  add_formula(rules, {"silu_backward"}, [](Lowering& call) {
    const Formula gate = sigmoid(call.in(1));
    return call.in(0) * gate * (1 + call.in(1) * (1 - gate));
  });
}

void arange(Lowering& call) {
  Slot next = 0;
  const auto argument = [&](std::string_view name, double fallback) {
    const Attribute* attribute = call.attribute(name);
    return attribute != nullptr && attribute->json == "{}" ? call.number(next++) : call.real(name, fallback);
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

void add_filling_rules(LoweringRules& rules) {
  add_formula(rules, {"ones", "ones_like", "new_ones"}, [](Lowering& /*call*/) { return Formula(1); });
  add_formula(rules,
              {"zeros", "zeros_like", "new_zeros", "empty.memory_format", "empty_like", "new_empty",
               "new_empty_strided"},
              [](Lowering& /*call*/) { return Formula(0); });
  add_formula(rules, {"full", "new_full"}, [](Lowering& call) { return Formula(call.real("fill_value")); });
  add_formula(rules, {"scalar_tensor"}, [](Lowering& call) { return tensor_or_number(call, 0, "s"); });
  add_formula(rules, {"full_like"}, [](Lowering& call) { return tensor_or_number(call, 1, "fill_value"); });
  add_formula(rules, {"fill.Scalar", "fill.Tensor"},
              [](Lowering& call) { return tensor_or_number(call, 1, "value"); });
  add_rule(rules, {"arange", "arange.start", "arange.start_step"}, arange);
  add_rule(rules, {"native_dropout"}, dropout);
  add_rule(rules, {"rand", "rand_like"},
           [](Lowering& call) { call.emit.draw(call.out(), {Sequence::Kind::Uniform}, call.stream()); });
  rules["graphopt.boundary"] = [](Lowering& call) {  // as if the caller's loss were the sum of the results
    for (Slot slot = 0; slot < call.op.results.size(); ++slot) call.emit.assign(call.out(slot), 1);
  };
  rules["graphopt.integers.default"] = [](Lowering& call) {
    const Dims values = call.integers("values");
    call.set_numbers({values.begin(), values.end()});
  };
}

}  // namespace

void add_elementwise_rules(LoweringRules& rules) {
  add_unary_rules(rules);
  add_binary_rules(rules);
  add_gradient_rules(rules);
  add_filling_rules(rules);
  allow_padding(rules,
                {"aten._to_copy.default", "aten.add.Tensor", "aten.full_like.default", "aten.mul.Tensor"});
}

}  // namespace graphopt::aten
