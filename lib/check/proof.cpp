#include "check/proof.hpp"

#include <array>

#include <fmt/format.h>

#include "analysis/phases.hpp"
#include "check/comparison.hpp"
#include "check/races.hpp"
#include "formats/formats.hpp"
#include "formats/manifest.hpp"

namespace graphopt::check {
namespace {

// Paddle fetches outputs by name; graphopt JSON returns them by position.
std::map<std::string, std::size_t> output_keys(const Program& program) {
  std::map<std::string, std::size_t> keys;
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    std::string key = program.envelope.format == Format::Pir ? fmt::format("'{}'", program.outputs[i].name)
                                                             : fmt::format("{}", i);
    while (keys.contains(key)) key += " again";
    keys[key] = i;
  }
  return keys;
}

// The PyTorch bridge hands outputs to parameters by a list in the file's header.
std::string compare_gradient_owners(const Comparison& comparison) {
  const Program& a = comparison.a.program;
  const Program& b = comparison.b.program;
  if (a.envelope.format != Format::Graphopt || a.envelope.json == b.envelope.json) return {};
  const std::vector<std::string> in_a = gradient_owners(a);
  const std::vector<std::string> in_b = gradient_owners(b);
  for (std::size_t i = 0; i < std::min(in_a.size(), in_b.size()); ++i) {
    // A name that A lacks is that of a renamed input.
    if (!in_a[i].empty() && in_a[i] != in_b[i] && comparison.a.numbering.inputs.contains(in_b[i]))
      return fmt::format("output {} is the gradient of '{}' in A, and of '{}' in B", i, in_a[i], in_b[i]);
  }
  return {};
}

/// Empty if the programs have the same outputs, and the same types for the inputs that they share.
std::string compare_interfaces(const Comparison& comparison, bool b_goes_on) {
  const auto& [terms, a, b] = comparison;
  const auto in_a = output_keys(a.program);
  const auto in_b = output_keys(b.program);
  for (const auto& [key, position] : in_a) {
    if (!in_b.contains(key)) return fmt::format("B has no output {}", key);
  }
  for (const auto& [key, position] : in_b) {
    if (!in_a.contains(key) && !b_goes_on) return fmt::format("A has no output {}", key);
  }
  for (const auto& [name, contents] : a.numbering.inputs) {
    const auto twin = b.numbering.inputs.find(name);
    if (twin == b.numbering.inputs.end() || twin->second.before == contents.before) continue;
    return fmt::format("A has {}, and B {}", terms.text(terms[contents.before].label),
                       terms.text(terms[twin->second.before].label));
  }
  const auto changed = find_changed_input_keys(a.program, b.program);
  if (changed.empty()) return compare_gradient_owners(comparison);
  return fmt::format("input '{}' has another '{}' in B", changed.begin()->first, changed.begin()->second);
}

std::vector<Observable> observe_outputs(const Comparison& comparison) {
  const auto& [terms, a, b] = comparison;
  const auto in_b = output_keys(b.program);
  std::vector<Observable> outputs(a.program.outputs.size());
  for (const auto& [key, position] : output_keys(a.program)) {
    outputs[position] = {a.program.outputs[position].name, a.numbering.outputs[position],
                         b.numbering.outputs[in_b.at(key)]};
  }
  return outputs;
}

// A program that lacks an input leaves it as it was.
std::vector<Observable> observe_state(const Comparison& comparison) {
  std::map<std::string, Observable> by_name;
  for (const Side* side : {&comparison.a, &comparison.b}) {
    for (const auto& [name, contents] : side->numbering.inputs) {
      if (contents.writers.empty()) continue;
      Observable& state =
          by_name.try_emplace(name, Observable{name, contents.before, contents.before}).first->second;
      (side == &comparison.a ? state.in_a : state.in_b) = contents.after;
    }
  }
  std::vector<Observable> states;
  states.reserve(by_name.size());
  for (auto& [name, state] : by_name) states.push_back(std::move(state));
  return states;
}

// A Paddle program without fetch ops can be asked for any value, so B must compute all of A's.
std::string find_lost_value(const Comparison& comparison) {
  const auto& [terms, a, b] = comparison;
  const Phases phases = infer_phases(a.program);
  for (OpId id = 0; id < a.program.op_count(); ++id) {
    const Op& op = a.program.ops[id];
    const bool is_scaffolding =
        op.metadata.recomputed || op.facts.kind == OpKind::Pack || op.is_declaration();
    for (const ValueId result : op.results) {
      const bool counts = a.program.values[result].persistent ||
                          (a.program.outputs.empty() && phases.of_op[id] == Phase::Forward);
      if (counts && !is_scaffolding && !b.numbering.site(a.numbering.of_value[result]).occurs) {
        return fmt::format("B does not compute {} from {} of A", a.program.label(result),
                           a.program.place(id));
      }
    }
  }
  return {};
}

void keep_different(std::vector<Observable>& observables) {
  std::erase_if(observables, [](const Observable& observable) { return observable.in_a == observable.in_b; });
}

Divergence first_divergence(const Comparison& comparison,
                            std::initializer_list<const std::vector<Observable>*> groups) {
  // One fault spreads to most of the state, and each trace can be as long as the program.
  constexpr std::size_t kMostTraces = 64;
  Divergence first;
  bool all_hang_on_unknown_ops = true;
  for (const std::vector<Observable>* group : groups) {
    for (std::size_t i = 0; i < std::min(group->size(), kMostTraces); ++i) {
      Divergence divergence = trace_divergence(comparison, (*group)[i]);
      all_hang_on_unknown_ops &= divergence.hangs_on_unknown_op;
      if (first.text.empty() || divergence.op < first.op) first = std::move(divergence);
    }
  }
  first.hangs_on_unknown_op = all_hang_on_unknown_ops;
  return first;
}

Proof conclude(const Comparison& comparison, bool b_goes_on = false) {
  if (std::string mismatch = compare_interfaces(comparison, b_goes_on); !mismatch.empty())
    return {Verdict::Different, std::move(mismatch)};

  std::vector<Observable> outputs = observe_outputs(comparison);
  std::vector<Observable> states = observe_state(comparison);
  std::vector<Observable> streams{
      {"the random generator", comparison.a.numbering.generator, comparison.b.numbering.generator},
      {"the last side effect", comparison.a.numbering.world, comparison.b.numbering.world}};
  Proof proof{.outputs = outputs.size(), .states = states.size()};
  if (b_goes_on) streams.pop_back();
  for (const TermId assertion : comparison.a.numbering.asserts)
    proof.dropped_asserts += comparison.b.numbering.site(assertion).occurs ? 0 : 1;
  for (const TermId assertion : comparison.b.numbering.asserts) {
    if (!comparison.a.numbering.site(assertion).occurs && streams.size() < 3)
      streams.push_back({"an assertion", comparison.a.numbering.world, assertion});
  }
  for (auto* group : {&outputs, &states, &streams}) keep_different(*group);
  const std::string lost = find_lost_value(comparison);
  if (outputs.empty() && states.empty() && streams.empty()) {
    proof.verdict = lost.empty() ? Verdict::Proved : Verdict::Different;
    proof.divergence = lost;
    return proof;
  }

  const Divergence divergence = first_divergence(comparison, {&outputs, &states, &streams});
  proof.verdict = divergence.hangs_on_unknown_op ? Verdict::Unknown : Verdict::Different;
  proof.divergence = divergence.text;
  if (divergence.hangs_on_unknown_op)
    proof.divergence += "; declare that op's facts to settle whether it writes";
  for (const Observable& output : outputs) proof.different_outputs.push_back(output.name);
  for (const Observable& state : states) proof.different_states.push_back(state.name);
  if (outputs.empty() && streams.empty() && lost.empty()) {
    const std::uint32_t gradients = count_kept_gradients(comparison, states);
    proof.only_updates_differ = gradients != kNone;
    if (proof.only_updates_differ) proof.gradients = gradients;
  }
  return proof;
}

}  // namespace

std::map<std::string, std::string> find_changed_input_keys(const Program& a, const Program& b) {
  std::map<std::string, std::string> changed;
  if (a.envelope.json == b.envelope.json) return changed;
  const std::map<std::string, InputKeys> in_b = read_input_keys(b);
  for (const auto& [name, keys] : read_input_keys(a)) {
    const auto twin = in_b.find(name);
    if (twin == in_b.end() || twin->second == keys) continue;
    InputKeys unshared;
    std::ranges::set_symmetric_difference(keys, twin->second, std::inserter(unshared, unshared.end()));
    changed[name] = unshared.begin()->first;
  }
  return changed;
}

std::string_view name_of(Verdict verdict) {
  return std::array{"proved", "different", "unknown"}.at(static_cast<std::size_t>(verdict));
}

Proof prove(const Program& a, const Program& b, bool b_goes_on) {
  if (a.envelope.format != b.envelope.format)
    return {Verdict::Unknown, "the programs are in different formats"};
  for (const auto& [side, program] : {std::pair("A", &a), {"B", &b}}) {
    if (const std::string race = find_race(*program); !race.empty())
      return {Verdict::Different, fmt::format("in {}, {}", side, race)};
  }
  Proof proof = conclude(Comparison(a, b), b_goes_on);
  const auto exchanges = [](const Op& op) { return op.facts.exchange != Exchange::None; };
  if (proof.verdict == Verdict::Proved ||
      (std::ranges::none_of(a.ops, exchanges) && std::ranges::none_of(b.ops, exchanges)))
    return proof;
  // B may exchange gradients in another way, so hold it to the gradients that a rank of A has by itself.
  const Program local =
      localize_gradients(a, find_gradient_exchange(a), std::max<std::int64_t>(1, declared_ranks(b)));
  Proof weaker = conclude(Comparison(local, b, true));
  return weaker.only_updates_differ ? weaker : proof;
}

}  // namespace graphopt::check
