#include "check/identities.hpp"

#include <cfloat>
#include <cmath>

namespace graphopt::check {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is_in(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

/// `names` leave out the dialect and the overload.
bool is_op(const Op& op, std::string_view dialect, Names names) {
  return op.name.starts_with(dialect) && is_in(brief_op_name(op.name), names);
}

bool is_softmax(const Op& op) { return is_op(op, "aten.", {"_softmax", "_safe_softmax"}); }

std::optional<double> find_number(const Op& op, std::string_view name) {
  const Attribute* attribute = op.attribute(name);
  return attribute == nullptr ? std::nullopt : attribute->value.real();
}

struct Definition {
  const Op* op = nullptr;  ///< Null unless the term is that result of a call.
  std::span<const TermId> arguments;

  [[nodiscard]] bool is(std::string_view name, std::size_t operands) const {
    return op != nullptr && op->name == name && op->operands.size() == operands;
  }
};

Definition definition_of(const Numbering& numbering, TermId term, Slot slot = 0) {
  const Term& result = numbering.terms[term];
  if (result.kind != Term::Kind::Result || result.label != slot) return {};
  const TermId call = result.children[0];
  if (!numbering.site(call).occurs) return {};  // the result was joined from tiles
  return {&numbering.program.ops[numbering.site(call).op], numbering.terms[call].children};
}

const std::string& type_of_term(const Numbering& numbering, TermId term) {
  return type_text(numbering.program, numbering.site(term).value);
}

/// Paddle passes a scalar as the result of an op.
std::optional<double> paddle_scalar(const Numbering& numbering, TermId term) {
  const Definition full = definition_of(numbering, term);
  const bool is_scalar = full.is("pd_op.full", 0) && type_of_term(numbering, term) == "f32[1]";
  return is_scalar ? find_number(*full.op, "value") : std::nullopt;
}

/// Bounds on the elements of a tensor of whole numbers. By default nothing is known.
struct Interval {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  static Interval of(std::optional<double> number) {
    return number && *number == std::floor(*number) ? Interval{*number, *number} : Interval{};
  }
  [[nodiscard]] bool is(double number) const { return low == number && high == number; }
};

/// Interval analysis of the ATen ops that build attention masks. It gives up after a fixed number of steps.
class IntervalAnalysis {
 public:
  explicit IntervalAnalysis(const Numbering& numbering) : numbering_(numbering) {}

  Interval of(TermId term) {
    const Definition definition = definition_of(numbering_, term);
    const Op* op = definition.op;
    if (op == nullptr || !op->name.starts_with("aten.") || op->facts.effect != Effect::Pure ||
        !op->facts.writes.empty() || --steps_left_ < 0)
      return {};
    const double limit = exact_limit(*op);
    const auto if_exact = [&](Interval x) { return x.low >= -limit && x.high <= limit ? x : Interval{}; };
    const Interval result = transfer(*op, [&](Slot slot) {
      return if_exact(slot < op->operands.size() ? of(definition.arguments[slot])
                                                 : Interval::of(find_number(*op, "other")));
    });
    if (numbering_.program.type_of(op->results[0]).element != Element::Bool) return if_exact(result);
    return result.low >= 0 && result.high <= 1 ? result : Interval{0, 1};
  }

 private:
  // Up to this size, whole numbers neither round nor overflow in any type that the op may compute in.
  [[nodiscard]] double exact_limit(const Op& op) const {
    constexpr double kBfloat16Limit = 256;
    double limit = op.find<double>("other") != nullptr ? kBfloat16Limit : INT32_MAX;
    const auto narrow = [&](ValueId value) {
      const Element element = numbering_.program.type_of(value).element;
      if (element == Element::Bool || element == Element::I32 || element == Element::I64) return;
      limit = std::min(limit, is_float(element) && bytes_of(element) > 1 ? kBfloat16Limit : 0);
    };
    op.for_each_use([&](Slot /*slot*/, ValueId value) { narrow(value); });
    narrow(op.results[0]);
    return limit;
  }

  /// Past the op's operands, `operand` gives its scalar `other`.
  template <typename Operand>
  static Interval transfer(const Op& op, const Operand& operand) {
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

  const Numbering& numbering_;
  int steps_left_ = 256;
};

/// x for x + zeros. The two differ at most in the sign of a zero.
TermId strip_zero_addends(const Numbering& numbering, TermId sum) {
  while (true) {
    const Definition add = definition_of(numbering, sum);
    if (!add.is("aten.add.Tensor", 2) || !add.op->attributes.empty()) return sum;
    const auto is_zero = [&](Slot slot) { return IntervalAnalysis(numbering).of(add.arguments[slot]).is(0); };
    const auto is_kept = [&](Slot slot) {
      return is_zero(1 - slot) && numbering.site(add.arguments[slot]).value != kNone &&
             type_of_term(numbering, add.arguments[slot]) == type_of_term(numbering, sum);
    };
    const Slot kept = is_kept(0) ? 0 : 1;
    if (!is_kept(kept)) return sum;
    sum = add.arguments[kept];
  }
}

}  // namespace

CopyKind copy_kind(const Program& program, const Op& op) {
  if ((!op.facts.is_copy() && op.facts.kind != OpKind::Fence) || op.results.size() != 1 ||
      type_text(program, op.operands[0]) != type_text(program, op.results[0]))
    return CopyKind::None;
  if (is_op(op, "graphopt.", {"copy", "to_host", "to_device"}) ||
      is_op(op, "aten.", {"clone", "_to_copy", "alias", "detach", "contiguous", "lift_fresh_copy"}) ||
      is_op(op, "pd_op.", {"assign", "memcpy", "memcpy_d2h", "memcpy_h2d", "unsqueeze_"}))
    return CopyKind::Known;
  const std::string_view dialect = std::string_view(op.name).substr(0, op.name.find('.') + 1);
  const bool is_known = is_in(dialect, {"graphopt.", "aten.", "pd_op.", "sym.", "_c10d_functional."});
  return is_known ? CopyKind::None : CopyKind::Declared;
}

bool commutes(const Op& op) {
  const bool is_plain =
      op.name.starts_with("pd_op.") || (op.name.starts_with("aten.") && op.attributes.empty());
  return op.operands.size() == 2 && is_plain &&
         is_in(brief_op_name(op.name),
               {"add", "mul", "multiply", "maximum", "minimum", "eq", "equal", "ne", "not_equal",
                "logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"});
}

void canonicalize(const Numbering& numbering, const Op& op, std::span<TermId> arguments) {
  if (commutes(op)) std::ranges::sort(arguments);
  if (arguments.size() == 1 && is_softmax(op)) arguments[0] = strip_zero_addends(numbering, arguments[0]);
}

// If (y, mask) = dropout(x, seed, p), then y = dropout_grad(mask, where(cast(mask), x, full_like(x, 0)), p).
// The gradient op scales as dropout does, and `where` clears the elements that it would turn into -0 or NaN.
std::optional<TermId> match_dropout(const Numbering& numbering, const Op& op,
                                    std::span<const TermId> arguments) {
  if (op.name != "pd_op.dropout_grad" || arguments.size() != 3 || op.results.size() != 1) return std::nullopt;
  const Definition dropout = definition_of(numbering, arguments[0], 1);
  const Definition where = definition_of(numbering, arguments[1]);
  if (!dropout.is("pd_op.dropout", 3) || !where.is("pd_op.where", 3)) return std::nullopt;
  const Definition cast = definition_of(numbering, where.arguments[0]);
  const Definition fill = definition_of(numbering, where.arguments[2]);
  if (!cast.is("pd_op.cast", 1) || !fill.is("pd_op.full_like", 2)) return std::nullopt;

  const TermId x = dropout.arguments[0];
  const ValueId y = dropout.op->results[0];
  const double filling = paddle_scalar(numbering, fill.arguments[1]).value_or(1);
  const bool clears = cast.arguments[0] == arguments[0] && where.arguments[1] == x && filling == 0 &&
                      !std::signbit(filling) && fill.arguments[0] == x;
  const bool scales = arguments[2] == dropout.arguments[2] && !op.get("is_test", true) &&
                      !dropout.op->get("is_test", false) &&
                      op.get<std::string>("mode", "") == dropout.op->get<std::string>("mode", "");
  const bool keeps_type = type_text(numbering.program, op.results[0]) == type_text(numbering.program, y);
  return clears && scales && keeps_type ? std::optional(numbering.of_value[y]) : std::nullopt;
}

std::optional<double> match_scaling(const Numbering& numbering, const Op& op,
                                    std::span<const TermId> arguments) {
  if (op.results.size() != 1) return std::nullopt;
  if (is_op(op, "aten.", {"mul", "mul_"}) && arguments.size() == 1) return find_number(op, "other");
  if (is_op(op, "pd_op.", {"scale", "scale_"}) && arguments.size() == 2 && find_number(op, "bias") == 0.0)
    return paddle_scalar(numbering, arguments[1]);
  return std::nullopt;
}

std::vector<bool> find_removable_copies(const Program& program) {
  std::vector<bool> is_read_exactly(program.values.size());  // by an op that can tell -0 from 0
  for (const Op& op : program.ops) {
    if (!is_softmax(op))
      op.for_each_use([&](Slot /*slot*/, ValueId value) { is_read_exactly[value] = true; });
  }
  Terms terms;
  std::optional<Numbering> numbering;  // few programs need it
  const auto stripped = [&](ValueId value) {
    if (!numbering) numbering.emplace(program, terms);
    return strip_zero_addends(*numbering, numbering->of_value[value]);
  };
  std::vector<bool> removable;
  for (const Op& op : program.ops) {
    removable.push_back(
        op.facts.kind == OpKind::Copy &&
        (copy_kind(program, op) != CopyKind::None ||
         (!is_read_exactly[op.results[0]] && stripped(op.results[0]) == stripped(op.operands[0]))));
  }
  return removable;
}

}  // namespace graphopt::check
