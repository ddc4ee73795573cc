
#include "fit/pins.hpp"

#include "analysis/selector.hpp"
#include "remat/context.hpp"
#include "rewrite/build_problem.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

using plan::Decision;
using plan::Step;

class Pinner {
 public:
  Pinner(const Program& program, const ApplyOptions& options, const PassSettings& settings)
      : context_(program, {.apply = options}, settings, true),
        program_(program),
        problem_(context_.problem()),
        decisions_(program.values.size(), Decision::Keep),
        rules_(decisions_.size()) {}

  void add(const std::string& option, const std::string& selector, Decision decision) {
    const std::string rule = fmt::format("{}={}", option, selector);
    if (decision != Decision::Keep && !context_.has_backward())
      fail("{}: the program has no backward pass to do it for", rule);
    for (const ValueId value : within(option, [&] { return values_of(selector, decision); })) {
      if (!rules_[value].empty() && decisions_[value] != decision)
        fail("{} and {} conflict over {}", rules_[value], rule, program_.label(value));
      if (problem_.tensors[value].saved) require_possible(rule, value, decision);
      rules_[value] = rule;
      decisions_[value] = decision;
      if (decision != Decision::Recompute) context_.never_replace(value);
    }
  }

  Pinned finish(PassLog& log) {
    Pinned pinned;
    const plan::Schedule schedule = plan::prefetch(problem_, context_.legalize(decisions_), 1);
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
        for (const ValueId result : problem_.nodes[step.id].results) {
          if (decisions_[result] == Decision::Recompute) has_effect[rules_[result]] = true;
        }
      }
    }
    for (const auto& [rule, is_effective] : has_effect) {
      if (!is_effective)
        log.warnings.push_back(
            fmt::format("{} changes nothing: the backward pass does not read its values, or they cannot "
                        "safely be made again",
                        rule));
    }
    if (schedule.size() > program_.ops.size()) pinned.program = context_.apply(schedule);
    return pinned;
  }

 private:
  // To recompute a module is to recompute what is inside it. A view stands for its base only if nothing else
  // is selected, since a module often starts with a view of its neighbour's result.
  [[nodiscard]] std::vector<ValueId> values_of(const std::string& selector, Decision decision) const {
    Selection selection = select(program_, selector, problem_.backward_begin);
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

  RematContext context_;
  const Program& program_;
  const plan::Problem& problem_;
  plan::Decisions decisions_;
  std::vector<std::string> rules_;  ///< By value: the pin that settled its decision.
};

}  // namespace

Pinned apply_pins(const Program& program, const FitOptions& options, const PassSettings& settings,
                  PassLog& log) {
  if (options.keep.empty() && options.recompute.empty() && options.offload.empty()) return {};
  Pinner pinner(program, options.remat.apply, settings);
  for (const std::string& selector : options.keep) pinner.add("keep", selector, Decision::Keep);
  for (const std::string& selector : options.recompute)
    pinner.add("recompute", selector, Decision::Recompute);
  for (const std::string& selector : options.offload) pinner.add("offload", selector, Decision::Offload);
  return pinner.finish(log);
}

void obey_pins(const Pinned& pinned, plan::Problem& problem) {
  for (const ValueId value : pinned.kept)
    problem.tensors[value].replayable = problem.tensors[value].copyable = false;
  for (const ValueId value : pinned.offloaded) problem.tensors[value].copyable = false;
}

}  // namespace graphopt
