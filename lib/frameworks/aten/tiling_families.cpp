// The tiling rules that whole families of ops share, whether or not the runtime can execute those ops.

#include "frameworks/aten/aten.hpp"
#include "frameworks/aten/tiling.hpp"
#include "support/text.hpp"

namespace graphopt::aten {
namespace {

constexpr std::int64_t kMean = 1;
constexpr std::int64_t kSum = 2;

std::int64_t reduction_of(tiling::Call call) { return call.op.get<std::int64_t>("reduction", kMean); }

/// Its terms are element by element, and are summed unless its result has their shape.
void elementwise_loss(tiling::Call call, TilingRule& rule) {
  rule.is_void |= reduction_of(call) == kMean;
  label_pointwise(rule);
}

void elementwise_loss_backward(tiling::Call call, TilingRule& rule) {
  elementwise_loss(call, rule);
  rule.linear = {{0}};
}

/// The type of a loss's terms, if they can be counted. In float16 their sum could overflow, and a gradient's
/// share underflow.
const Type* terms_of(tiling::Call call, Slot scores) {
  const std::vector<ValueId>& operands = call.op.operands;
  if (operands.size() < scores + 2 || call.op.results.size() != 1 ||
      std::count(operands.begin(), operands.begin() + scores + 2, kNone) > 0)
    return nullptr;
  const Type& type = call.program.type_of(operands[scores]);
  const Type& target = call.program.type_of(operands[scores + 1]);
  const bool is_alike = type.dims == target.dims && type.element == target.element;
  return is_alike && !type.is_dynamic() && type.element != Element::F16 ? &type : nullptr;
}

// The kernel makes all terms before it adds them up, which a plan should see.
bool loss_as_sum(Builder& builder, tiling::Call call) {
  const Type* type = terms_of(call, 0);
  if (type == nullptr || (reduction_of(call) != kMean && reduction_of(call) != kSum)) return false;
  Op terms{call.op.name, call.op.operands, builder.add_values({*type}), call.op.attributes};
  terms.set({"reduction", 0});
  append(builder, terms);
  if (reduction_of(call) == kSum) {
    append(builder, {"aten.sum.default", terms.results, call.op.results});
    return true;
  }
  const std::vector<ValueId> sum = builder.add_values({call.program.type_of(call.op.results[0])});
  append(builder, {"aten.sum.default", terms.results, sum});
  append(builder, {"aten.div.Scalar", sum, call.op.results, {{"other", type->elements()}}});
  return true;
}

bool gradient_of_mean_as_of_sum(Builder& builder, tiling::Call call) {
  const Type* type = terms_of(call, 1);
  if (type == nullptr || reduction_of(call) != kMean) return false;
  Op sum{call.op.name, call.op.operands, call.op.results, call.op.attributes};
  sum.set({"reduction", kSum});
  sum.operands[0] = builder.add_values({call.program.type_of(call.op.operands[0])})[0];
  append(builder,
         {"aten.div.Scalar", {call.op.operands[0]}, {sum.operands[0]}, {{"other", type->elements()}}});
  append(builder, std::move(sum));
  return true;
}

void nll_loss_2d(tiling::Call call, TilingRule& rule) {
  rule.is_void |= reduction_of(call) == kMean;
  rule.label(reduction_of(call) == kSum ? "n.hw nhw" : "n.hw nhw - nhw");
  if (reduction_of(call) != kSum) rule.idle = {rule.result(1)};
}

void nll_loss_2d_backward(tiling::Call call, TilingRule& rule) {
  const bool is_reduced = reduction_of(call) == kMean || reduction_of(call) == kSum;
  tiling::spelt(is_reduced ? "- n.hw nhw - - n.hw" : "nhw n.hw nhw - - n.hw", {{0}})(call, rule);
  rule.idle = {1};
  if (reduction_of(call) != kMean) rule.idle.push_back(4);
}

/// Its tensors have one rank, and it mixes elements along the axes of that attribute, or else the last.
TilingRuleMaker along(const char* attribute) {
  return [=](tiling::Call call, TilingRule& rule) {
    std::vector<TensorIndex> places{0};
    for (TensorIndex place = rule.result(); place < rule.places(); ++place) places.push_back(place);
    label_alike(rule, places);
    const auto* several = call.op.find<Integers>(attribute);
    const auto* one = call.op.find<std::int64_t>(attribute);
    rule.is_void |=
        several != nullptr ? several->empty() : one == nullptr && call.op.attribute(attribute) != nullptr;
    for (const std::int64_t axis : several != nullptr ? *several : Integers{one != nullptr ? *one : -1})
      rule.keep_whole(0, axis);
  };
}

}  // namespace

void add_tiling_families(OpTable& ops) {
  const auto add = [&](std::string_view names, const TilingRuleMaker& rule) {
    for (const std::string_view name : split(names, ' ')) ops[name].tiling = rule;
  };
  add("acosh addcdiv addcmul asinh atanh celu copysign.Tensor digamma erfinv fmax fmin fmod.Scalar "
      "fmod.Tensor "
      "frac hardshrink hardshrink_backward hypot i0 isneginf isposinf lgamma logaddexp2 logit logit_backward "
      "polygamma remainder.Scalar remainder.Tensor signbit sinc softshrink softshrink_backward threshold "
      "trunc",
      tiling::pointwise());
  add("all.dim any.dim nansum prod.dim_int std.correction std_mean.correction var_mean.correction",
      tiling::reduction(false));
  add("cummax cummin cumprod logcumsumexp sort sort.stable topk", along("dim"));
  add("flip", along("dims"));
  add("tril triu", tiling::spelt("*.. *..", {{0}}));

  constexpr std::string_view kIdentity =
      "a loss is the sum of its terms, and a mean that divided by the count";
  const Decomposition as_sum{loss_as_sum, kIdentity};
  for (const std::string name :
       {"binary_cross_entropy", "huber_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss"}) {
    add(name, elementwise_loss);
    add(name + "_backward", elementwise_loss_backward);
    ops[name].decompose = as_sum;
    ops[name + "_backward"].decompose = {gradient_of_mean_as_of_sum, kIdentity};
  }
  add("binary_cross_entropy_with_logits", elementwise_loss);
  ops["binary_cross_entropy_with_logits"].decompose = as_sum;
  add("nll_loss2d_forward", nll_loss_2d);
  add("nll_loss2d_backward", nll_loss_2d_backward);
  ops["nll_loss2d_forward"].decompose = ops["nll_loss_forward"].decompose;
}

}  // namespace graphopt::aten
