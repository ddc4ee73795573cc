#include "formats/algebra.hpp"

#include <algorithm>
#include <cfloat>

namespace graphopt::algebra {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is_in(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

/// `names` leave out the dialect and the overload.
bool is_op(const Op& op, std::string_view dialect, Names names) {
  return op.name.starts_with(dialect) && is_in(brief_op_name(op.name), names);
}

std::optional<double> find_number(const Op& op, std::string_view name) {
  const Attribute* attribute = op.attribute(name);
  return attribute == nullptr ? std::nullopt : attribute->value.real();
}

}  // namespace

Meaning meaning_of(const Op& op) {
  const auto is = [&](std::string_view name, std::size_t operands) {
    return op.name == name && op.operands.size() == operands;
  };
  if (is_op(op, "aten.", {"_softmax", "_safe_softmax"})) return Meaning::Softmax;
  if (is("aten.add.Tensor", 2) && op.attributes.empty()) return Meaning::Sum;
  if (is("pd_op.full", 0)) return Meaning::Constant;
  if (is("pd_op.cast", 1)) return Meaning::Cast;
  if (is("pd_op.where", 3)) return Meaning::Where;
  if (is("pd_op.full_like", 2)) return Meaning::FullLike;
  if (is("pd_op.dropout", 3)) return Meaning::Dropout;
  if (is("pd_op.dropout_grad", 3)) return Meaning::DropoutGradient;
  if (is_op(op, "aten.", {"mul", "mul_"})) return Meaning::TimesScalar;
  if (is_op(op, "pd_op.", {"scale", "scale_"}) && find_number(op, "bias") == 0.0)
    return Meaning::TimesOperand;
  return Meaning::Other;
}

bool is_built_in(const Op& op) {
  const std::string_view dialect = std::string_view(op.name).substr(0, op.name.find('.') + 1);
  return is_in(dialect, {"graphopt.", "aten.", "pd_op.", "sym.", "_c10d_functional."});
}

bool copies(const Op& op) {
  return is_op(op, "graphopt.", {"copy", "to_host", "to_device", "fetch"}) ||
         is_op(op, "aten.", {"clone", "_to_copy", "alias", "detach", "contiguous", "lift_fresh_copy"}) ||
         is_op(op, "pd_op.", {"assign", "memcpy", "memcpy_d2h", "memcpy_h2d", "unsqueeze_"});
}

std::string_view out_of_place_name(const Op& op) {
  return op.name == "graphopt.with_part_.default" ? "graphopt.with_part.default" : "";
}

bool commutes(const Op& op) {
  const bool is_plain =
      op.name.starts_with("pd_op.") || (op.name.starts_with("aten.") && op.attributes.empty());
  return op.operands.size() == 2 && is_plain &&
         is_in(brief_op_name(op.name),
               {"add", "mul", "multiply", "maximum", "minimum", "eq", "equal", "ne", "not_equal",
                "logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"});
}

std::optional<double> scalar_of(const Op& op) {
  return find_number(op, op.name.starts_with("pd_op.") ? "value" : "other");
}

bool has_float_scalar(const Op& op) { return op.find<double>("other") != nullptr; }

bool scale_alike(const Op& dropout, const Op& gradient) {
  return !gradient.get("is_test", true) && !dropout.get("is_test", false) &&
         gradient.get<std::string>("mode", "") == dropout.get<std::string>("mode", "");
}

bool has_bounds(const Op& op) { return op.name.starts_with("aten."); }

Interval bound_result(const Op& op, const std::function<Interval(Slot)>& operand) {
  const std::string_view name = brief_op_name(op.name);
  if (is_in(name, {"zeros", "zeros_like", "new_zeros"})) return {0, 0};
  if (is_in(name, {"ones", "ones_like", "new_ones"})) return {1, 1};
  if (is_in(name, {"full", "full_like", "new_full"})) return Interval::of(find_number(op, "fill_value"));
  if (name == "scalar_tensor") return Interval::of(find_number(op, "s"));
  if (op.name == "aten.arange.default") return {0, Interval::of(find_number(op, "end")).high - 1};
  if (op.name == "aten.where.self") return operand(0).is(1) ? operand(1) : Interval{};
  if (name == "masked_fill") return operand(1).is(0) ? operand(0) : Interval{};
  if (op.name == "aten.view.default" ||
      is_in(name, {"_to_copy", "clone", "expand", "slice", "unsqueeze", "_unsafe_view"}))
    return operand(0);
  if (name == "mul") {
    const bool is_finite = std::abs(find_number(op, "other").value_or(HUGE_VAL)) <= FLT_MAX;
    return is_finite && operand(0).is(0) ? Interval{0, 0} : Interval{};
  }

  if (op.attribute("alpha") != nullptr ||
      !is_in(name, {"abs", "add", "sub", "rsub", "ge", "gt", "le", "lt", "bitwise_and"}))
    return {};
  Interval a = operand(0);
  Interval b = operand(1);
  if (is_in(name, {"rsub", "le", "lt"})) std::swap(a, b);
  if (name == "abs") return {0, std::max(-a.low, a.high)};
  if (name == "add") return {a.low + b.low, a.high + b.high};
  if (name.ends_with("sub")) return {a.low - b.high, a.high - b.low};
  if (name == "bitwise_and") return a.is(1) && b.is(1) ? a : Interval{};
  const bool always = name.ends_with('e') ? a.low >= b.high : a.low > b.high;
  return always ? Interval{1, 1} : Interval{};
}

}  // namespace graphopt::algebra
