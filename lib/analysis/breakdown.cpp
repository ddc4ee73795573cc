#include <map>
#include <set>

#include "analysis/scopes.hpp"
#include "analysis/stats.hpp"

namespace graphopt {
namespace {

void merge_smallest(std::vector<Breakdown::Scope>& scopes, std::size_t most) {
  for (; scopes.size() > most; scopes.pop_back()) {
    Breakdown::Scope& others = scopes[most - 1];
    others.name = "(others)";
    others.instances += scopes.back().instances;
    others.bytes += scopes.back().bytes;
    for (std::size_t use = 0; use < others.by_use.size(); ++use)
      others.by_use.at(use) += scopes.back().by_use.at(use);
  }
}

}  // namespace

Breakdown break_down_peak(const Program& program, const Memory& memory, std::size_t most) {
  std::vector<LiveRange> live = find_live_ranges(program, infer_phases(program));
  std::erase_if(live, [&](const LiveRange& range) {
    return range.bytes == 0 || range.defined_at > memory.peak_op || range.last < memory.peak_op;
  });
  const std::vector<std::string_view> scopes = inherit_scopes(program);
  std::map<std::string_view, std::array<std::int64_t, 4>> by_scope;
  for (const LiveRange& range : live)
    by_scope[scopes[range.defined_at]].at(static_cast<std::size_t>(range.use)) += range.bytes;

  Breakdown breakdown;
  constexpr std::size_t kDeepest = 12;
  for (std::size_t depth = 0; depth < kDeepest; ++depth) {
    std::map<std::string, std::pair<Breakdown::Scope, std::set<std::string_view>>> groups;
    for (const auto& [scope, by_use] : by_scope) {
      auto& [group, instances] = groups[without_numbers(scope_at_depth(scope, depth))];
      instances.insert(scope_at_depth(scope, depth));
      for (std::size_t use = 0; use < by_use.size(); ++use) {
        group.by_use.at(use) += by_use.at(use);
        group.bytes += by_use.at(use);
      }
    }
    if (groups.size() > most && (depth > 1 || most < 2)) break;
    breakdown.scopes.clear();
    for (auto& [pattern, entry] : groups) {
      auto& [group, instances] = entry;
      group.name = name_of_all(instances);
      group.instances = instances.size();
      breakdown.scopes.push_back(std::move(group));
    }
  }
  std::ranges::stable_sort(breakdown.scopes, std::greater(), &Breakdown::Scope::bytes);
  merge_smallest(breakdown.scopes, most);
  std::erase_if(live, [](const LiveRange& range) { return range.value == kNone; });
  std::ranges::stable_sort(live, std::greater(), &LiveRange::bytes);
  live.resize(std::min(live.size(), most));
  for (const LiveRange& range : live) breakdown.scope_of_largest.emplace_back(scopes[range.defined_at]);
  breakdown.largest = std::move(live);
  return breakdown;
}

}  // namespace graphopt
