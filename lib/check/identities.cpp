#include "check/identities.hpp"

#include <algorithm>
#include <cmath>

#include "formats/algebra.hpp"

namespace graphopt::check {
namespace {

using algebra::Interval;
using algebra::Meaning;
using algebra::meaning_of;

struct Definition {
  const Op* op = nullptr;  ///< Null unless the term is that result of a call.
  std::span<const TermId> arguments;

  [[nodiscard]] bool is(Meaning meaning) const { return op != nullptr && meaning_of(*op) == meaning; }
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

/// Of a scalar that is passed as the result of an op.
std::optional<double> constant_of(const Numbering& numbering, TermId term) {
  const Definition full = definition_of(numbering, term);
  const bool is_scalar = full.is(Meaning::Constant) && type_of_term(numbering, term) == "f32[1]";
  return is_scalar ? algebra::scalar_of(*full.op) : std::nullopt;
}

/// Interval analysis of the ops that build attention masks. It gives up after a fixed number of steps.
class IntervalAnalysis {
 public:
  explicit IntervalAnalysis(const Numbering& numbering) : numbering_(numbering) {}

  Interval of(TermId term) {
    const Definition definition = definition_of(numbering_, term);
    const Op* op = definition.op;
    if (op == nullptr || !algebra::has_bounds(*op) || op->facts.effect != Effect::Pure ||
        !op->facts.writes.empty() || --steps_left_ < 0)
      return {};
    const double limit = exact_limit(*op);
    const auto if_exact = [&](Interval x) { return x.low >= -limit && x.high <= limit ? x : Interval{}; };
    const Interval result = algebra::bound_result(*op, [&](Slot slot) {
      return if_exact(slot < op->operands.size() ? of(definition.arguments[slot])
                                                 : Interval::of(algebra::scalar_of(*op)));
    });
    if (numbering_.program.type_of(op->results[0]).element != Element::Bool) return if_exact(result);
    return result.low >= 0 && result.high <= 1 ? result : Interval{0, 1};
  }

 private:
  // Up to this size, whole numbers neither round nor overflow in any type that the op may compute in.
  [[nodiscard]] double exact_limit(const Op& op) const {
    constexpr double kBfloat16Limit = 256;
    double limit = algebra::has_float_scalar(op) ? kBfloat16Limit : INT32_MAX;
    const auto narrow = [&](ValueId value) {
      const Element element = numbering_.program.type_of(value).element;
      if (element == Element::Bool || element == Element::I32 || element == Element::I64) return;
      limit = std::min(limit, is_float(element) && bytes_of(element) > 1 ? kBfloat16Limit : 0);
    };
    op.for_each_use([&](Slot /*slot*/, ValueId value) { narrow(value); });
    narrow(op.results[0]);
    return limit;
  }

  const Numbering& numbering_;
  int steps_left_ = 256;
};

/// x for x + zeros. The two differ at most in the sign of a zero.
TermId strip_zero_addends(const Numbering& numbering, TermId sum) {
  while (true) {
    const Definition add = definition_of(numbering, sum);
    if (!add.is(Meaning::Sum)) return sum;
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
      type_text(program, op.operands[0]) != type_text(program, op.results[0]) ||
      program.values[op.operands[0]].gpu != program.values[op.results[0]].gpu)
    return CopyKind::None;
  if (algebra::copies(op)) return CopyKind::Known;
  return algebra::is_built_in(op) ? CopyKind::None : CopyKind::Declared;
}

void canonicalize(const Numbering& numbering, const Op& op, std::span<TermId> arguments) {
  if (algebra::commutes(op)) std::ranges::sort(arguments);
  if (arguments.size() == 1 && meaning_of(op) == Meaning::Softmax)
    arguments[0] = strip_zero_addends(numbering, arguments[0]);
}

// If (y, mask) = dropout(x, seed, p), then y = dropout_grad(mask, where(cast(mask), x, full_like(x, 0)), p).
// The gradient op scales as dropout does, and `where` clears the elements that it would turn into -0 or NaN.
std::optional<TermId> match_dropout(const Numbering& numbering, const Op& op,
                                    std::span<const TermId> arguments) {
  if (meaning_of(op) != Meaning::DropoutGradient || arguments.size() != 3 || op.results.size() != 1)
    return std::nullopt;
  const Definition dropout = definition_of(numbering, arguments[0], 1);
  const Definition where = definition_of(numbering, arguments[1]);
  if (!dropout.is(Meaning::Dropout) || !where.is(Meaning::Where)) return std::nullopt;
  const Definition cast = definition_of(numbering, where.arguments[0]);
  const Definition fill = definition_of(numbering, where.arguments[2]);
  if (!cast.is(Meaning::Cast) || !fill.is(Meaning::FullLike)) return std::nullopt;

  const TermId x = dropout.arguments[0];
  const ValueId y = dropout.op->results[0];
  const double filling = constant_of(numbering, fill.arguments[1]).value_or(1);
  const bool clears = cast.arguments[0] == arguments[0] && where.arguments[1] == x && filling == 0 &&
                      !std::signbit(filling) && fill.arguments[0] == x;
  const bool scales = arguments[2] == dropout.arguments[2] && algebra::scale_alike(*dropout.op, op);
  const bool keeps_type = type_text(numbering.program, op.results[0]) == type_text(numbering.program, y);
  return clears && scales && keeps_type ? std::optional(numbering.of_value[y]) : std::nullopt;
}

std::optional<double> match_scaling(const Numbering& numbering, const Op& op,
                                    std::span<const TermId> arguments) {
  if (op.results.size() != 1) return std::nullopt;
  const Meaning meaning = meaning_of(op);
  if (meaning == Meaning::TimesScalar && arguments.size() == 1) return algebra::scalar_of(op);
  if (meaning == Meaning::TimesOperand && arguments.size() == 2) return constant_of(numbering, arguments[1]);
  return std::nullopt;
}

std::vector<bool> find_removable_copies(const Program& program) {
  std::vector<bool> is_read_exactly(program.values.size());  // by an op that can tell -0 from 0
  for (const Op& op : program.ops) {
    if (meaning_of(op) != Meaning::Softmax)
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
