#include "passes/pins.hpp"

#include "analysis/selector.hpp"
#include "plan/transfers.hpp"
#include "rewrite/pose.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

using plan::Decision;
using plan::Step;

class Pinner {
 public:
  Pinner(const Program& program, const Device& device)
      : program_(program),
        phases_(infer_phases(program)),
        problem_(pose_problem(program, phases_, device)),
        decisions_(program.values.size(), Decision::Keep),
        rules_(decisions_.size()),
        is_saved_(decisions_.size()) {
    for (ValueId id = 0; id < decisions_.size(); ++id) {
      if (problem_.tensors[id].saved) is_saved_[problem_.owner(id)] = true;
    }
  }

  void add(const std::string& option, const std::string& selector, Decision decision) {
    const std::string rule = fmt::format("{}={}", option, selector);
    if (decision != Decision::Keep && !phases_.has_backward())
      fail("{}: the program has no backward pass to do it for", rule);
    for (const ValueId value : within(option, [&] { return values_of(selector, decision); })) {
      if (!rules_[value].empty() && decisions_[value] != decision)
        fail("{} and {} conflict over {}", rules_[value], rule, program_.label(value));
      if (is_saved_[value]) require_possible(rule, value, decision);
      rules_[value] = rule;
      decisions_[value] = decision;
    }
  }

  Pinned finish(const ApplyOptions& options, PassLog& log) const {
    Pinned pinned;
    const plan::Schedule schedule = plan::prefetch(problem_, plan::make_schedule(problem_, decisions_), 1);
    std::map<std::string, bool> has_effect;
    for (ValueId value = 0; value < decisions_.size(); ++value) {
      if (rules_[value].empty()) continue;
      has_effect[rules_[value]] |= decisions_[value] == Decision::Keep;
      if (decisions_[value] == Decision::Keep) pinned.kept.push_back(value);
    }
    for (const Step step : schedule) {
      if (step.kind == Step::Kind::Offload) {
        pinned.offloaded.push_back(step.id);
        has_effect[rules_[step.id]] = true;
      } else if (step.kind == Step::Kind::Replay) {
        for (const ValueId result : problem_.nodes[step.id].results) has_effect[rules_[result]] = true;
      }
    }
    for (const auto& [rule, is_effective] : has_effect) {
      if (!is_effective)
        log.warnings.push_back(
            fmt::format("{} changes nothing: the backward pass does not read its values, or they cannot "
                        "safely be made again",
                        rule));
    }
    if (schedule.size() > program_.ops.size())
      pinned.program = apply_schedule(program_, problem_, schedule, options);
    return pinned;
  }

 private:
  // To recompute a module is to recompute what is inside it. A view stands for its base only if nothing else
  // is selected, since a module often starts with a view of its neighbour's result.
  [[nodiscard]] std::vector<ValueId> values_of(const std::string& selector, Decision decision) const {
    Selection selection = select(program_, selector, phases_.backward_begin);
    std::vector<ValueId> values = selection.values;
    const bool are_all_views =
        std::ranges::all_of(values, [&](ValueId value) { return problem_.tensors[value].is_view; });
    if (!are_all_views) std::erase_if(values, [&](ValueId value) { return problem_.tensors[value].is_view; });
    for (auto* list : {&values, &selection.results}) {
      for (ValueId& value : *list) value = problem_.owner(value);
    }
    std::ranges::sort(selection.results);
    if (decision == Decision::Recompute && selection.results.size() < selection.values.size())
      std::erase_if(values,
                    [&](ValueId value) { return std::ranges::binary_search(selection.results, value); });
    return values;
  }

  void require_possible(const std::string& rule, ValueId value, Decision decision) const {
    const plan::Tensor& tensor = problem_.tensors[value];
    if (decision != Decision::Recompute || tensor.producer == kNone) return;
    const std::string_view obstacle = obstacle_to_replay(program_, program_.ops[tensor.producer]);
    if (!obstacle.empty())
      fail("{} conflicts with the rule that {} is never run twice, as {}", rule,
           program_.place(tensor.producer), obstacle);
  }

  const Program& program_;
  Phases phases_;
  plan::Problem problem_;
  plan::Decisions decisions_;
  std::vector<std::string> rules_;  ///< By value: the pin that settled its decision.
  std::vector<bool> is_saved_;
};

}  // namespace

Pinned apply_pins(const Program& program, const PassInput& input, const ApplyOptions& options, PassLog& log) {
  std::optional<Pinner> pinner;
  for (const auto& [option, decision] : {std::pair("keep", Decision::Keep),
                                         {"recompute", Decision::Recompute},
                                         {"offload", Decision::Offload}}) {
    for (const std::string& selector : input.options.list(option)) {
      if (!pinner) pinner.emplace(program, input.device);
      pinner->add(option, selector, decision);
    }
  }
  return pinner ? pinner->finish(options, log) : Pinned{};
}

void obey_pins(const Pinned& pinned, plan::Problem& problem) {
  for (const ValueId value : pinned.kept)
    problem.tensors[value].replayable = problem.tensors[value].copyable = false;
  for (const ValueId value : pinned.offloaded) problem.tensors[value].copyable = false;
}

}  // namespace graphopt
