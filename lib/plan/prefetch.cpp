#include "plan/schedule.hpp"

namespace graphopt::plan {

Schedule prefetch(const Problem& problem, const Schedule& schedule, std::size_t distance) {
  std::vector<Schedule> groups;
  const auto starts_group = [&](std::size_t at) {
    return schedule[at].kind == Step::Kind::Fetch && schedule[at - 1].kind != Step::Kind::Fetch;
  };
  for (std::size_t at = 0; at < schedule.size(); ++at) {
    if (starts_group(at)) groups.emplace_back();
    if (schedule[at].kind == Step::Kind::Fetch) groups.back().push_back(schedule[at]);
  }

  Schedule moved;
  std::size_t issued = 0;
  std::size_t needed = 0;
  const auto stay_ahead = [&] {
    for (; issued < groups.size() && issued < needed + distance; ++issued) {
      moved.insert(moved.end(), groups[issued].begin(), groups[issued].end());
    }
  };
  for (std::size_t at = 0; at < schedule.size(); ++at) {
    if (starts_group(at)) {
      ++needed;
      stay_ahead();
    }
    if (schedule[at].kind != Step::Kind::Fetch) moved.push_back(schedule[at]);
    if (schedule[at] == Step{Step::Kind::Run, problem.backward_begin}) stay_ahead();
  }
  return moved;
}

}  // namespace graphopt::plan
