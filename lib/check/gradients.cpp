// The weaker proof for rewrites that change the update on purpose.

#include <unordered_set>

#include "analysis/phases.hpp"
#include "check/comparison.hpp"

namespace graphopt::check {
namespace {

using TermSet = std::unordered_set<TermId>;

/// A's values, by their role in its update.
class ValueRoles {
 public:
  explicit ValueRoles(const Numbering& side)
      : side_(side),
        phases_(infer_phases(side.program)),
        producers_(side.program.producers()),
        carries_gradient_(producers_.size()) {
    const Program& program = side.program;
    std::vector<bool> is_variable(producers_.size());
    for (const ValueId input : program.inputs) is_variable[input] = true;
    TermSet read_by_update;
    for (OpId id = 0; id < program.op_count(); ++id) {
      const Op& op = program.ops[id];
      if (op.is_declaration()) continue;
      const bool updates = phases_.of_op[id] == Phase::Update;
      bool reads_input = op.facts.effect != Effect::Pure;
      bool reads_gradient = false;
      op.for_each_use([&](Slot /*slot*/, ValueId value) {
        reads_input |= is_variable[value];
        if (!updates) return;
        read_by_update.insert(term(value));
        if (is_variable[value] && made_in(value, Phase::Backward)) {
          carries_gradient_[value] = true;
          gradients.insert(term(value));
        }
        reads_gradient |= carries_gradient_[value];
      });
      for (const ValueId result : op.results) {
        is_variable[result] = reads_input;
        carries_gradient_[result] = reads_gradient;
        if (reads_input && !updates) internals.insert(term(result));
      }
    }
    for (const TermId each : read_by_update) internals.erase(each);
    for (const ValueId input : program.inputs) internals.erase(term(input));
  }

  /// The gradient that `op` applies, in each form that it takes after the backward pass, such as clipped.
  [[nodiscard]] TermSet stages_of_gradient(const Op& op) const {
    TermSet stages;
    if (!op.facts.update) return stages;
    const ValueId applied = op.operands[op.facts.update->gradient];
    if (!carries_gradient_[applied]) return {term(applied)};  // a constant
    for (std::vector<ValueId> worklist{applied}; !worklist.empty();) {
      const ValueId value = worklist.back();
      worklist.pop_back();
      if (!carries_gradient_[value] || !stages.insert(term(value)).second || !made_in(value, Phase::Update))
        continue;
      side_.program.ops[producers_[value]].for_each_use(
          [&](Slot /*slot*/, ValueId operand) { worklist.push_back(operand); });
    }
    return stages;
  }

  [[nodiscard]] bool is_update(OpId op) const { return phases_.of_op[op] == Phase::Update; }

  TermSet gradients;
  TermSet internals;  ///< What the forward and backward passes compute and the update never sees.

 private:
  [[nodiscard]] TermId term(ValueId value) const { return side_.of_value[value]; }
  [[nodiscard]] bool made_in(ValueId value, Phase phase) const {
    return producers_[value] != kNone && phases_.of_op[producers_[value]] == phase;
  }

  const Numbering& side_;
  Phases phases_;
  std::vector<OpId> producers_;
  std::vector<bool> carries_gradient_;
};

/// Walks operands from `root`, a term of B. Returns the first terms that also occur in A.
TermSet shared_frontier(const Comparison& comparison, TermId root) {
  TermSet seen{root};
  TermSet shared;
  for (std::vector<TermId> worklist{root}; !worklist.empty();) {
    const TermId term = worklist.back();
    worklist.pop_back();
    if (comparison.a.site(term).occurs) {
      shared.insert(term);
      continue;
    }
    for (const TermId child : comparison.terms[term].children) {
      if (seen.insert(child).second) worklist.push_back(child);
    }
  }
  return shared;
}

/// With the value behind each one that was read after a write in place, such as an unscaling.
TermSet before_writes(const Terms& terms, TermSet read) {
  for (const TermId term : TermSet(read)) {
    if (terms[term].kind == Term::Kind::Load) read.insert(terms[term].children[0]);
  }
  return read;
}

bool intersect(const TermSet& small, const TermSet& large) {
  return std::ranges::any_of(small, [&](TermId term) { return large.contains(term); });
}

}  // namespace

std::size_t count_kept_gradients(const Comparison& comparison, const std::vector<Observable>& updated) {
  const Numbering& a = comparison.a;
  const ValueRoles roles(a);
  const auto is_in_b = [&](TermId term) { return comparison.b.site(term).occurs; };
  if (!std::ranges::all_of(roles.gradients, is_in_b)) return 0;

  for (const Observable& state : updated) {
    const TermSet shared = shared_frontier(comparison, state.in_b);
    if (intersect(shared, roles.internals)) return 0;
    const auto input = a.inputs.find(state.name);
    if (input == a.inputs.end()) continue;
    const std::vector<OpId>& writers = input->second.writers;
    if (std::ranges::none_of(writers, [&](OpId writer) { return roles.is_update(writer); })) return 0;
    for (const OpId writer : writers) {
      const Op& op = a.program.ops[writer];
      // B must make any other write just as A does.
      const auto is_made_in_b = [&](ValueId result) { return is_in_b(a.of_value[result]); };
      if (!roles.is_update(writer) && (op.results.empty() || !std::ranges::all_of(op.results, is_made_in_b)))
        return 0;
      // A parameter must still move by its own gradient.
      const bool is_its_parameter =
          op.facts.update && op.operands[op.facts.update->parameter] == input->second.value;
      if (is_its_parameter &&
          !intersect(before_writes(comparison.terms, shared), roles.stages_of_gradient(op)))
        return 0;
    }
  }
  return roles.gradients.size();
}

}  // namespace graphopt::check
