#include <fmt/format.h>

#include "check/comparison.hpp"
#include "support/assert.hpp"

namespace graphopt::check {
namespace {

using Kind = Term::Kind;

std::string place(const Numbering& side, TermId term) {
  const OpId op = side.site(term).op;
  return op == kNone ? "the end of the step" : side.program.place(op);
}

std::string describe(const Terms& terms, const Numbering& side, TermId id) {
  const Term& term = terms[id];
  const std::string name = side.program.label(side.site(id).value);
  switch (term.kind) {
    case Kind::Atom: return terms.text(term.label);
    case Kind::Result: return fmt::format("{} from {}", name, place(side, term.children[0]));
    case Kind::Load:
      return fmt::format("{} after {} has overwritten it", name, place(side, term.children[1]));
    case Kind::Tuple: return fmt::format("a tuple of {}", term.children.size());
    case Kind::ShapeOf: return fmt::format("the shape of {}", name);
    case Kind::OnHost: return fmt::format("{}, which is in host memory", name);
    case Kind::Call:
    case Kind::Store: break;
  }
  return fmt::format("the state left by {}", place(side, id));
}

std::string explain_signatures(const Op& in_a, const Op& in_b) {
  if (in_a.name != in_b.name) return "the op is a different one";
  for (const auto& [one, other] : {std::pair(&in_a, &in_b), std::pair(&in_b, &in_a)}) {
    for (const Attribute& attribute : one->attributes) {
      const Attribute* match = other->attribute(attribute.name);
      const bool differs = match == nullptr || !same_value(*match, attribute);
      if (differs && !attribute.annotation) return fmt::format("attribute '{}' differs", attribute.name);
    }
  }
  if (in_a.operands.size() != in_b.operands.size()) return "the op has another number of operands";
  return in_a.body != in_b.body ? "the op's regions or other keys differ"
                                : "the op's result types or facts differ";
}

bool overwritten_by_unknown_op(const Terms& terms, const Numbering& side, TermId id) {
  if (terms[id].kind == Kind::Load) id = terms[id].children[1];
  const OpId op = side.site(id).op;
  return terms[id].kind == Kind::Store && op != kNone && side.program.ops[op].facts.effect == Effect::Unknown;
}

TermId as_defined(const Terms& terms, TermId id) {
  return terms[id].kind == Kind::Load ? terms[id].children[0] : id;
}

// Of the children that differ, the one that B computed first.
std::size_t first_difference(const Term& in_a, const Term& in_b) {
  std::size_t first = in_b.children.size();
  for (std::size_t i = 0; i < in_b.children.size(); ++i) {
    const bool is_earlier = first == in_b.children.size() || in_b.children[i] < in_b.children[first];
    if (in_a.children[i] != in_b.children[i] && is_earlier) first = i;
  }
  GRAPHOPT_ASSERT(first < in_b.children.size());  // equal terms have one id
  return first;
}

}  // namespace

Divergence trace_divergence(const Comparison& comparison, const Observable& observable) {
  const auto& [terms, a, b] = comparison;
  TermId in_a = observable.in_a;
  TermId in_b = observable.in_b;
  std::optional<std::pair<TermId, TermId>> calls;  // the innermost pair passed
  std::size_t slot = 0;
  // A term that A has too is a right value in the wrong place, so the fault is in the op that reads it.
  while (!a.site(in_b).occurs) {
    const Term& left = terms[in_a];
    const Term& right = terms[in_b];
    if (right.kind == Kind::Store && right.children[1] == in_a && !calls) {
      return {b.site(in_b).op,
              fmt::format("{} of B writes {} once more than A does", place(b, in_b), observable.name)};
    }
    if (left.kind != right.kind || left.label != right.label || left.children.size() != right.children.size())
      break;
    const std::size_t child = first_difference(left, right);
    if (left.kind == Kind::Call) {
      calls = {in_a, in_b};
      slot = child;
    }
    in_a = left.children[child];
    in_b = right.children[child];
  }

  Divergence divergence;
  divergence.depends_on_unknown_op =
      as_defined(terms, in_a) == as_defined(terms, in_b) &&
      (overwritten_by_unknown_op(terms, a, in_a) || overwritten_by_unknown_op(terms, b, in_b));
  const bool other_op =
      terms[in_a].kind == Kind::Call && terms[in_b].kind == Kind::Call && !a.site(in_b).occurs;
  if (other_op) {
    divergence.op = b.site(in_b).op;
    divergence.text =
        fmt::format("{} of B stands where A has {}: {}", place(b, in_b), place(a, in_a),
                    explain_signatures(a.program.ops[a.site(in_a).op], b.program.ops[divergence.op]));
  } else if (calls) {
    divergence.op = b.site(calls->second).op;
    const Op& op = b.program.ops[divergence.op];
    std::string role = fmt::format("takes as operand {}", slot);
    if (slot >= op.operands.size() + op.captured.size())
      role = op.facts.effect == Effect::Random ? "draws from" : "runs after";
    divergence.text = fmt::format("{} of B {} {}, where {} of A has {}", place(b, calls->second), role,
                                  describe(terms, b, in_b), place(a, calls->first), describe(terms, a, in_a));
  } else {
    divergence.text = fmt::format("in B, {} is {}; in A it is {}", observable.name, describe(terms, b, in_b),
                                  describe(terms, a, in_a));
  }
  return divergence;
}

}  // namespace graphopt::check
