// Sums a diff up by module.

#include <map>
#include <set>

#include "analysis/scopes.hpp"
#include "report/diff_report.hpp"

namespace graphopt {
namespace {

using diff::ChangeKind;
using diff::OpChange;

std::size_t deepest_within(const diff::Diff& diff, std::size_t most_groups) {
  std::set<std::pair<ChangeKind, std::string_view>> places;
  for (const OpChange& change : diff.ops) {
    if (change.kind != ChangeKind::Same) places.emplace(change.kind, change.scope);
  }
  constexpr std::size_t kDeepest = 12;
  std::size_t depth = 0;
  for (; depth < kDeepest; ++depth) {
    std::set<std::pair<ChangeKind, std::string>> deeper;
    for (const auto& [kind, scope] : places)
      deeper.emplace(kind, without_numbers(scope_at_depth(scope, depth + 1)));
    if (deeper.size() > most_groups) break;
  }
  return depth;
}

double added_seconds(const DiffReport& report, const OpChange& change) {
  const auto seconds = [](const Program& program, OpId op, const Device& device) {
    return op == kNone ? 0 : cost_of(program, program.ops[op], device).seconds;
  };
  return seconds(report.b, change.in_b, report.devices[1]) -
         seconds(report.a, change.in_a, report.devices[0]);
}

struct GroupTally {
  void add(const Program& program, const Op& op, const OpChange& change) {
    ++types[op.name];
    ++group.ops;
    if (group.detail.empty() && (change.kind == ChangeKind::Changed || change.kind == ChangeKind::Tiled))
      group.detail = change.detail;
    for (Slot slot = 0; op.facts.kind != OpKind::Pack && slot < op.results.size(); ++slot)
      group.bytes += op.facts.viewed_by(slot) == kNone && op.facts.kind != OpKind::ToDevice
                         ? program.bytes_of(op.results[slot])
                         : 0;
  }

  ChangeGroup group;
  std::set<std::string_view> instances;
  std::map<std::string_view, std::size_t> types;
};

}  // namespace

std::vector<ChangeGroup> group_changes(const DiffReport& report, std::size_t most_groups) {
  const diff::Diff& diff = report.diff;
  const std::size_t depth = deepest_within(diff, most_groups);
  std::set<ChangeKind> has_main_op;  // helpers are shown only where there is nothing else
  for (const OpChange& change : diff.ops) {
    if (!change.is_helper) has_main_op.insert(change.kind);
  }
  std::map<std::string, std::size_t> first_use;                      // of each module in the step
  std::map<std::pair<std::size_t, ChangeKind>, GroupTally> tallies;  // by that, so in the model's order
  for (const OpChange& change : diff.ops) {
    const std::string_view scope = scope_at_depth(change.scope, depth);
    const std::size_t position =
        first_use.try_emplace(without_numbers(scope), first_use.size()).first->second;
    if (change.kind == ChangeKind::Same) continue;
    GroupTally& tally = tallies.try_emplace({position, change.kind}, GroupTally{{change.kind}}).first->second;
    tally.group.seconds += added_seconds(report, change);
    if (change.is_helper && has_main_op.contains(change.kind)) continue;
    const Program& program = change.in_b == kNone ? report.a : report.b;
    tally.add(program, program.ops[change.in_b == kNone ? change.in_a : change.in_b], change);
    tally.instances.insert(scope);
  }
  std::vector<ChangeGroup> groups;
  for (auto& [key, tally] : tallies) {
    auto& [group, instances, types] = tally;
    if (group.ops == 0) continue;
    group.instances = instances.size();
    group.scope = name_of_all(instances);
    group.op_types.assign(types.begin(), types.end());
    std::ranges::stable_sort(group.op_types, std::greater(), &std::pair<std::string, std::size_t>::second);
    groups.push_back(std::move(group));
  }
  return groups;
}

}  // namespace graphopt
