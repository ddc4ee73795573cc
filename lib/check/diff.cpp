#include "check/diff.hpp"

#include <array>
#include <map>
#include <set>

#include <fmt/format.h>

#include "analysis/phases.hpp"
#include "analysis/scopes.hpp"
#include "analysis/traffic.hpp"
#include "check/matching.hpp"
#include "support/text.hpp"

namespace graphopt::check {
namespace {

bool is_compressed(const Program& program) {
  return std::ranges::any_of(program.inputs,
                             [&](ValueId input) { return program.values[input].name == kDgcCounter; });
}

bool only_serves(const Program& program, const Op& op) {
  const OpKind kind = op.facts.kind;
  const bool is_tiny =
      std::ranges::all_of(op.results, [&](ValueId result) { return program.bytes_of(result) <= 64; });
  return kind == OpKind::Pack || kind == OpKind::Fence || kind == OpKind::Wait ||
         kind == OpKind::SaveGenerator || kind == OpKind::ShapeOf ||
         (op.operands.empty() && op.facts.effect == Effect::Pure && is_tiny);
}

/// The meaning of each op of one program that has no twin.
class Classifier {
 public:
  /// `fallback` is Added or Removed.
  Classifier(const Program& program, const std::vector<OpId>& twins, Meaning fallback,
             bool update_is_compressed)
      : meanings(program.ops.size(), Meaning::Same),
        is_helper(program.ops.size()),
        phases(infer_phases(program)) {
    const std::vector<OpId> producers = program.producers();
    std::vector<Meaning> served(program.ops.size(), Meaning::Same);
    for (OpId id = program.op_count(); id-- > 0;) {
      const Op& op = program.ops[id];
      if (twins[id] != kNone || op.is_declaration()) continue;
      const bool is_added = fallback == Meaning::Added;
      Meaning meaning = fallback;
      if (update_is_compressed && (phases.of_op[id] == Phase::Update || op.facts.exchange != Exchange::None))
        meaning = Meaning::Compressed;
      if (is_added && (op.metadata.recomputed || op.facts.kind == OpKind::SaveGenerator))
        meaning = Meaning::Recomputed;
      if (is_added && (op.facts.is_transfer() || op.facts.kind == OpKind::Wait)) meaning = Meaning::Offloaded;
      is_helper[id] = is_helper[id] || only_serves(program, op);
      if (is_helper[id] && served[id] != Meaning::Same) meaning = served[id];
      if (is_added &&
          (op.facts.kind == OpKind::Fence ||
           (op.facts.kind == OpKind::Pack && meaning == fallback && is_repack(program, op, producers))))
        meaning = plan_meaning(program);
      meanings[id] = meaning;
      op.for_each_use([&](Slot slot, ValueId value) {
        if (producers[value] == kNone) return;
        served[producers[value]] = meaning;
        if (op.facts.kind == OpKind::Fence && slot > 0) is_helper[producers[value]] = true;
      });
    }
  }

  std::vector<Meaning> meanings;
  std::vector<bool> is_helper;
  Phases phases;

 private:
  static bool is_repack(const Program& program, const Op& op, const std::vector<OpId>& producers) {
    return std::ranges::any_of(op.operands, [&](ValueId value) {
      return value != kNone && producers[value] != kNone &&
             (program.ops[producers[value]].metadata.recomputed ||
              program.ops[producers[value]].facts.is_transfer());
    });
  }

  Meaning plan_meaning(const Program& program) {
    if (!plan_meaning_)
      plan_meaning_ = std::ranges::any_of(program.ops, [](const Op& op) { return op.metadata.recomputed; })
                          ? Meaning::Recomputed
                          : Meaning::Offloaded;
    return *plan_meaning_;
  }

  std::optional<Meaning> plan_meaning_;
};

void compare_interfaces(const Program& a, const Program& b, Diff& diff) {
  std::map<std::string, std::array<const Value*, 2>> inputs;
  for (const Program* program : {&a, &b}) {
    for (const ValueId input : program->inputs)
      inputs[program->values[input].name].at(program == &b ? 1 : 0) = &program->values[input];
  }
  const std::map<std::string, std::string> changed_keys = find_changed_input_keys(a, b);
  std::map<std::string, std::vector<std::string>> by_change;
  for (const auto& [name, pair] : inputs) {
    const auto [before, after] = pair;
    if (before == nullptr || after == nullptr) {
      by_change[before == nullptr ? "added" : "removed"].push_back(name);
    } else if (a.types.text(before->type) != b.types.text(after->type)) {
      by_change["changed"].push_back(
          fmt::format("{} {} -> {}", name, a.types.text(before->type), b.types.text(after->type)));
    } else if (before->origin != after->origin) {
      by_change["changed"].push_back(
          fmt::format("{} {} -> {}", name, name_of(before->origin), name_of(after->origin)));
    } else if (changed_keys.contains(name)) {
      by_change["changed"].push_back(fmt::format("the {} of {}", changed_keys.at(name), name));
    }
  }
  for (const auto& [change, names] : by_change)
    diff.others.push_back(
        fmt::format("{} {}: {}", count_of(names.size(), "input"), change, join_some(names, 2)));
  if (a.outputs.size() != b.outputs.size())
    diff.others.push_back(fmt::format("outputs: {} -> {}", a.outputs.size(), b.outputs.size()));
}

Diff diff_by_names(const Program& a, const Program& b) {
  Diff result{.proof = prove(a, b)};
  const Matching matching = match_ops(Comparison(a, b, {.assumes_copies = true}));
  const bool compresses = is_compressed(b) && !is_compressed(a);
  const Classifier removed(a, matching.twin_in_b, Meaning::Removed, compresses);
  const Classifier added(b, matching.twin_in_a, Meaning::Added, compresses);
  const std::vector<std::string_view> scopes_a = inherit_scopes(a);
  const std::vector<std::string_view> scopes_b = inherit_scopes(b);

  OpId next_in_a = 0;
  const auto add_removed_before = [&](OpId end) {
    for (; next_in_a < end; ++next_in_a) {
      if (removed.meanings[next_in_a] != Meaning::Same)
        result.ops.push_back({removed.meanings[next_in_a], next_in_a, kNone, removed.is_helper[next_in_a],
                              std::string(scopes_a[next_in_a])});
    }
  };
  for (OpId id = 0; id < b.op_count(); ++id) {
    if (b.ops[id].is_declaration()) continue;
    OpChange change{added.meanings[id],  matching.twin_in_a[id],    id,
                    added.is_helper[id], std::string(scopes_b[id]), matching.change[id]};
    if (change.in_a != kNone && !only_serves(b, b.ops[id])) {
      result.is_reordered |= change.in_a < next_in_a;
      add_removed_before(change.in_a);
    }
    if (matching.repeats[id] && change.meaning == Meaning::Added && !change.is_helper &&
        b.ops[id].facts.effect == Effect::Pure && b.ops[id].facts.writes.empty())
      change.meaning = Meaning::Recomputed;
    if (!change.detail.empty())
      change.meaning =
          compresses && added.phases.of_op[id] == Phase::Update ? Meaning::Compressed : Meaning::Changed;
    result.ops.push_back(std::move(change));
  }
  add_removed_before(a.op_count());
  compare_interfaces(a, b, result);
  if (!result.is_different() && result.proof.verdict != Verdict::Proved)
    result.others.push_back("the same ops, but " + result.proof.divergence);
  return result;
}

}  // namespace

std::string_view name_of(Meaning meaning) {
  return std::array{"same", "recomputed", "offloaded", "compressed", "added", "removed", "changed"}.at(
      static_cast<std::size_t>(meaning));
}

bool Diff::is_different() const {
  return !others.empty() ||
         std::ranges::any_of(ops, [](const OpChange& op) { return op.meaning != Meaning::Same; });
}

Diff diff(const Program& a, const Program& b) {
  if (!has_renamed_inputs(a, b)) return diff_by_names(a, b);
  const Program renamed = with_input_names_of(a, b);
  Diff result = diff_by_names(a, renamed);
  result.pairs_renamed_inputs = std::ranges::any_of(
      b.inputs, [&](ValueId input) { return renamed.values[input].name != b.values[input].name; });
  return result;
}

std::vector<ChangeGroup> group_changes(const Program& a, const Program& b, const Diff& diff,
                                       std::size_t most_groups, bool folds_numbers) {
  const auto pattern_of = [&](std::string_view scope) {
    return folds_numbers ? without_numbers(scope) : std::string(scope);
  };
  std::set<std::pair<Meaning, std::string_view>> places;
  for (const OpChange& change : diff.ops) {
    if (change.meaning != Meaning::Same) places.emplace(change.meaning, change.scope);
  }
  constexpr std::size_t kDeepest = 12;
  std::size_t depth = 0;
  for (; depth < kDeepest; ++depth) {
    std::set<std::pair<Meaning, std::string>> deeper;
    for (const auto& [meaning, scope] : places)
      deeper.emplace(meaning, pattern_of(scope_at_depth(scope, depth + 1)));
    if (deeper.size() > most_groups) break;
  }

  struct Tally {
    ChangeGroup group;
    std::set<std::string_view> instances;
    std::map<std::string_view, std::size_t> types;
  };
  std::map<std::pair<Meaning, std::string>, std::size_t> positions;
  std::vector<Tally> tallies;
  std::array<bool, 7> has_more_than_helpers{};
  for (const OpChange& change : diff.ops)
    has_more_than_helpers.at(static_cast<std::size_t>(change.meaning)) |= !change.is_helper;
  for (const OpChange& change : diff.ops) {
    if (change.meaning == Meaning::Same ||
        (change.is_helper && has_more_than_helpers.at(static_cast<std::size_t>(change.meaning))))
      continue;
    const std::string_view scope = scope_at_depth(change.scope, depth);
    const auto [position, is_new] =
        positions.try_emplace({change.meaning, pattern_of(scope)}, tallies.size());
    if (is_new) tallies.push_back({{change.meaning, position->first.second}});
    Tally& tally = tallies[position->second];
    const Program& program = change.in_b == kNone ? a : b;
    const Op& op = program.ops[change.in_b == kNone ? change.in_a : change.in_b];
    tally.instances.insert(scope);
    ++tally.types[op.name];
    ++tally.group.ops;
    if (tally.group.detail.empty() && change.meaning == Meaning::Changed) tally.group.detail = change.detail;
    for (Slot slot = 0; slot < op.results.size(); ++slot)
      tally.group.bytes += op.facts.viewed_by(slot) == kNone && op.facts.kind != OpKind::ToDevice
                               ? program.bytes_of(op.results[slot])
                               : 0;
  }
  std::vector<ChangeGroup> groups;
  for (auto& [group, instances, types] : tallies) {
    group.instances = instances.size();
    if (instances.size() == 1) group.scope = *instances.begin();
    group.op_types.assign(types.begin(), types.end());
    std::ranges::stable_sort(group.op_types, std::greater(), &std::pair<std::string, std::size_t>::second);
    groups.push_back(std::move(group));
  }
  std::ranges::stable_sort(groups, {}, &ChangeGroup::meaning);
  return groups;
}

}  // namespace graphopt::check
