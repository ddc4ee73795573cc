// Sums the explanations of single values up by module.

#include <map>
#include <set>

#include "analysis/scopes.hpp"
#include "report/report.hpp"

namespace graphopt {

std::vector<ModuleDecision> decisions_by_module(const std::vector<Remark>& explanations) {
  std::map<std::pair<std::string, std::string>, std::pair<ModuleDecision, std::set<std::string_view>>> groups;
  for (const Remark& remark : explanations) {
    if (remark.action == "view" || remark.action == "resident" || remark.action == "freed") continue;
    auto& [decision, instances] = groups[{without_numbers(remark.scope), remark.action}];
    instances.insert(remark.scope);
    ++decision.values;
    decision.bytes += remark.bytes;
    if (decision.largest == nullptr || remark.bytes > decision.largest->bytes) decision.largest = &remark;
  }
  std::vector<ModuleDecision> decisions;
  for (auto& [key, group] : groups) {
    auto& [decision, instances] = group;
    decision.scope = name_of_all(instances);
    decision.instances = instances.size();
    decisions.push_back(std::move(decision));
  }
  std::ranges::stable_sort(decisions, std::greater(), &ModuleDecision::bytes);
  return decisions;
}

}  // namespace graphopt
