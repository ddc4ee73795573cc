// The weaker proof for rewrites that change the update on purpose.

#include <unordered_set>

#include "analysis/phases.hpp"
#include "check/comparison.hpp"

namespace graphopt::check {
namespace {

using TermSet = std::unordered_set<TermId>;

/// A's values, sorted by what they are to its update.
class Anatomy {
 public:
  explicit Anatomy(const Side& side)
      : side_(side),
        phases_(infer_phases(side.program)),
        producers_(side.program.producers()),
        carries_gradient_(producers_.size()) {
    const Program& program = side.program;
    std::vector<bool> varies(producers_.size());
    for (const ValueId input : program.inputs) varies[input] = true;
    TermSet handed_over;
    for (OpId id = 0; id < program.op_count(); ++id) {
      const Op& op = program.ops[id];
      if (op.is_declaration()) continue;
      const bool updates = phases_.of_op[id] == Phase::Update;
      bool reads_input = op.facts.effect != Effect::Pure;
      bool reads_gradient = false;
      op.for_each_use([&](Slot /*slot*/, ValueId value) {
        reads_input |= varies[value];
        if (!updates) return;
        handed_over.insert(term(value));
        if (varies[value] && made_in(value, Phase::Backward)) {
          carries_gradient_[value] = true;
          gradients.insert(term(value));
        }
        reads_gradient |= carries_gradient_[value];
      });
      for (const ValueId result : op.results) {
        varies[result] = reads_input;
        carries_gradient_[result] = reads_gradient;
        if (reads_input && !updates) internals.insert(term(result));
      }
    }
    for (const TermId handed : handed_over) internals.erase(handed);
    for (const ValueId input : program.inputs) internals.erase(term(input));
  }

  /// The gradient that `op` applies, at each stage from the backward pass to the op itself.
  [[nodiscard]] TermSet stages_of_gradient(const Op& op) const {
    TermSet stages;
    if (!op.facts.update) return stages;
    const ValueId applied = op.operands[op.facts.update->gradient];
    if (!carries_gradient_[applied]) return {term(applied)};  // a constant
    for (std::vector<ValueId> open{applied}; !open.empty();) {
      const ValueId value = open.back();
      open.pop_back();
      if (!carries_gradient_[value] || !stages.insert(term(value)).second || !made_in(value, Phase::Update))
        continue;
      side_.program.ops[producers_[value]].for_each_use(
          [&](Slot /*slot*/, ValueId operand) { open.push_back(operand); });
    }
    return stages;
  }

  [[nodiscard]] bool is_update(OpId op) const { return phases_.of_op[op] == Phase::Update; }

  TermSet gradients;
  TermSet internals;  ///< What the forward and backward passes compute and the update never sees.

 private:
  [[nodiscard]] TermId term(ValueId value) const { return side_.numbering.of_value[value]; }
  [[nodiscard]] bool made_in(ValueId value, Phase phase) const {
    return producers_[value] != kNone && phases_.of_op[producers_[value]] == phase;
  }

  const Side& side_;
  Phases phases_;
  std::vector<OpId> producers_;
  std::vector<bool> carries_gradient_;
};

/// The terms of A on which B's new computation of `root` stands.
TermSet footing(const Comparison& comparison, TermId root) {
  TermSet seen{root};
  TermSet shared;
  for (std::vector<TermId> open{root}; !open.empty();) {
    const TermId term = open.back();
    open.pop_back();
    if (comparison.a.numbering.site(term).occurs) {
      shared.insert(term);
      continue;
    }
    for (const TermId child : comparison.terms[term].children) {
      if (seen.insert(child).second) open.push_back(child);
    }
  }
  return shared;
}

bool meet(const TermSet& small, const TermSet& large) {
  return std::ranges::any_of(small, [&](TermId term) { return large.contains(term); });
}

}  // namespace

std::uint32_t count_kept_gradients(const Comparison& comparison, const std::vector<Observable>& updated) {
  const Side& a = comparison.a;
  const Anatomy anatomy(a);
  const auto is_in_b = [&](TermId term) { return comparison.b.numbering.site(term).occurs; };
  if (anatomy.gradients.empty() || !std::ranges::all_of(anatomy.gradients, is_in_b)) return kNone;

  for (const Observable& state : updated) {
    const TermSet shared = footing(comparison, state.in_b);
    if (meet(shared, anatomy.internals)) return kNone;
    const auto contents = a.numbering.inputs.find(state.name);
    if (contents == a.numbering.inputs.end()) continue;
    const std::vector<OpId>& writers = contents->second.writers;
    if (writers.empty()) return kNone;
    for (const OpId writer : writers) {
      if (!anatomy.is_update(writer)) return kNone;
      // A parameter must still move by its own gradient.
      const Op& op = a.program.ops[writer];
      const bool is_its_parameter =
          op.facts.update && op.operands[op.facts.update->parameter] == contents->second.input;
      if (is_its_parameter && !meet(shared, anatomy.stages_of_gradient(op))) return kNone;
    }
  }
  return static_cast<std::uint32_t>(anatomy.gradients.size());
}

}  // namespace graphopt::check
