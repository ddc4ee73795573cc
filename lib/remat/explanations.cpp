#include <set>

#include "analysis/scopes.hpp"
#include "analysis/selector.hpp"
#include "remat/context.hpp"
#include "rewrite/build_problem.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using plan::Decision;
using plan::Step;

class Explainer {
 public:
  Explainer(const Program& program, const plan::Problem& problem, const plan::Schedule& schedule,
            const Device& device, const PlanningRule& rule)
      : program_(program),
        problem_(problem),
        device_(device),
        rule_(rule),
        decisions_(problem.tensors.size(), Decision::Keep),
        replays_(problem.nodes.size()),
        is_held_(problem.tensors.size()) {
    std::vector<Decision> latest = decisions_;  // how the copy that a read would get was made
    bool is_late = false;
    for (const Step step : schedule) {
      if (step.kind == Step::Kind::Fetch) latest[step.id] = Decision::Offload;
      if (step.kind != Step::Kind::Run && step.kind != Step::Kind::Replay) continue;
      const plan::Node& node = problem.nodes[step.id];
      const bool replays = step.kind == Step::Kind::Replay;
      is_late = replays || step.id >= problem.backward_begin;
      for (const plan::Read read : replays ? node.replay.reads : node.reads) {
        const ValueId owner = problem.owner(read.tensor);
        if (latest[owner] != Decision::Keep) decisions_[owner] = latest[owner];
        if (latest[owner] == Decision::Keep && is_late) is_held_[owner] = true;
      }
      replays_[step.id] += replays ? 1 : 0;
      for (const ValueId result : node.results) {
        if (replays && problem.tensors[result].replayable) latest[result] = Decision::Recompute;
      }
      if (replays) replay_seconds_ += node.replay.seconds;
    }
    for (ValueId value = 0; value < decisions_.size(); ++value)
      recomputed_bytes_ += decisions_[value] == Decision::Recompute ? problem.tensors[value].bytes : 0;
  }

  [[nodiscard]] Remark explain(ValueId value) const {
    const plan::Tensor& tensor = problem_.tensors[value];
    const std::string subject = describe_value(program_, value, tensor.producer);
    if (tensor.resident || program_.values[value].is_input())
      return {subject, "resident", "the value is in memory before the step starts"};
    if (tensor.producer == kNone) return {subject, "view", "the value only refers to other values"};
    if (tensor.is_view)
      return {subject, "view",
              fmt::format("the value is a view of {}, and is kept or recomputed with that tensor",
                          program_.label(problem_.owner(value)))};
    if (decisions_[value] == Decision::Offload) {
      const double seconds = static_cast<double>(tensor.bytes) / device_.link_bytes_per_second;
      return {subject, "offloaded",
              with_rule(value, Decision::Offload,
                        fmt::format("the copy takes {} each way on the link", format_seconds(seconds)))};
    }
    if (decisions_[value] == Decision::Recompute)
      return {subject, "recomputed",
              with_rule(
                  value, Decision::Recompute,
                  fmt::format("{} {}",
                              replays_[tensor.producer] == 1
                                  ? "recomputing takes"
                                  : fmt::format("each of {} recomputations takes", replays_[tensor.producer]),
                              time_and_rate(problem_.nodes[tensor.producer].replay.seconds, tensor.bytes)))};
    if (tensor.is_output) return {subject, "kept", "the value is an output"};
    if (tensor.producer >= problem_.backward_begin)
      return {subject, "kept", "the value is made after the forward pass, and freed after its last use"};
    if (!is_held_[value]) return {subject, "freed", "the backward pass does not need the value"};
    return {subject, "kept", why_kept(value)};
  }

 private:
  static std::string time_and_rate(double seconds, std::int64_t bytes) {
    constexpr double kGibibyte = 1 << 30;
    return fmt::format(
        "{} ({} for each GiB saved)", format_seconds(seconds),
        format_seconds(seconds * kGibibyte / static_cast<double>(std::max<std::int64_t>(bytes, 1))));
  }

  [[nodiscard]] std::string with_rule(ValueId value, Decision decision, const std::string& cost) const {
    const std::string rule = rule_ ? rule_(value, decision) : "";
    if (!rule.empty()) return rule + "; " + cost;
    if (recomputed_bytes_ == 0) return cost;
    return fmt::format("{}; all recomputation in the plan takes {}", cost,
                       time_and_rate(replay_seconds_, recomputed_bytes_));
  }

  [[nodiscard]] std::string why_kept(ValueId value) const {
    const plan::Tensor& tensor = problem_.tensors[value];
    const Op& op = program_.ops[tensor.producer];
    if (const std::string_view obstacle = obstacle_to_replay(program_, op); !obstacle.empty())
      return fmt::format("the op cannot be recomputed, as {}", obstacle);
    std::string rule = rule_ ? rule_(value, Decision::Keep) : "";
    if (!rule.empty() && (tensor.pinned || (!tensor.replayable && !tensor.copyable))) return rule;
    if (tensor.pinned) return "the value is written in place or returned, so a copy cannot replace it";
    if (!problem_.nodes[tensor.producer].replay.possible)
      return "an option excludes the op, or one of its operands is overwritten before the backward pass";
    if (!tensor.replayable) return "the op's other results are rebuilt from this value";
    if (problem_.is_small_constant(value)) return "the value is a small constant";
    const auto [ops, seconds] = cost_to_remake(value);
    return with_rule(value, Decision::Keep,
                     fmt::format("recomputing would take {} and {}", count_of(ops, "op"),
                                 time_and_rate(seconds, tensor.bytes)));
  }

  /// With those of its ancestors that the plan neither holds nor recomputes anyway.
  [[nodiscard]] std::pair<std::size_t, double> cost_to_remake(ValueId value) const {
    constexpr std::size_t kMostOps = 1000;
    std::set<OpId> ops;
    double seconds = 0;
    for (std::vector open{value}; !open.empty() && ops.size() < kMostOps;) {
      const plan::Node& node = problem_.nodes[problem_.tensors[open.back()].producer];
      const bool is_new = ops.insert(problem_.tensors[open.back()].producer).second;
      open.pop_back();
      if (!is_new) continue;
      seconds += node.replay.seconds;
      for (const plan::Read read : node.replay.reads) {
        const ValueId owner = problem_.owner(read.tensor);
        const plan::Tensor& tensor = problem_.tensors[owner];
        if (tensor.producer != kNone && !tensor.resident && !is_held_[owner] &&
            decisions_[owner] == Decision::Keep)
          open.push_back(owner);
      }
    }
    return {ops.size(), seconds};
  }

  const Program& program_;
  const plan::Problem& problem_;
  const Device& device_;
  const PlanningRule& rule_;
  std::vector<Decision> decisions_;
  std::vector<std::size_t> replays_;  ///< By node.
  std::vector<bool> is_held_;         ///< Its first copy is read after the forward pass.
  double replay_seconds_ = 0;
  std::int64_t recomputed_bytes_ = 0;
};

}  // namespace

std::string describe_value(const Program& program, ValueId value, OpId producer) {
  return fmt::format("{} ({}{})", program.label(value), format_bytes(program.bytes_of(value)),
                     producer == kNone ? "" : " from " + program.place(producer));
}

std::vector<ValueId> values_to_explain(const Program& program, const PassSettings& settings) {
  std::vector<ValueId> values;
  for (const std::string& selector : settings.explain) {
    const OpId end = std::max<OpId>(infer_phases(program).backward_begin, 1);
    const Selection selection = within("--explain", [&] { return select(program, selector, end); });
    std::ranges::copy_if(selection.values, std::back_inserter(values), [&](ValueId value) {
      return program.bytes_of(value) > 64 || selection.values.size() == 1;
    });
  }
  return values;
}

void locate_remarks(const Program& program, const std::vector<ValueId>& values,
                    std::vector<Remark>& remarks) {
  const std::vector<OpId> producers = program.producers();
  const std::vector<std::string_view> scopes = inherit_scopes(program);
  for (std::size_t i = 0; i < values.size(); ++i) {
    remarks[i].scope = producers[values[i]] == kNone ? "" : scopes[producers[values[i]]];
    remarks[i].bytes = program.bytes_of(values[i]);
  }
}

std::vector<Remark> explain_plan(const Program& program, const plan::Problem& problem,
                                 const plan::Schedule& schedule, const Device& device,
                                 const std::vector<ValueId>& values, const PlanningRule& rule) {
  if (values.empty()) return {};
  const Explainer explainer(program, problem, schedule, device, rule);
  std::vector<Remark> remarks;
  for (const ValueId value : values) remarks.push_back(explainer.explain(value));
  locate_remarks(program, values, remarks);
  return remarks;
}

}  // namespace graphopt
