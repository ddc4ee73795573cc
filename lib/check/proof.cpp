#include "check/proof.hpp"

#include <array>
#include <set>

#include <fmt/format.h>

#include "analysis/phases.hpp"
#include "analysis/traffic.hpp"
#include "check/comparison.hpp"
#include "check/identities.hpp"
#include "check/tiles/tiled_comparison.hpp"
#include "formats/formats.hpp"

namespace graphopt::check {
namespace {

// Paddle fetches outputs by name; graphopt JSON returns them by position.
std::map<std::string, std::size_t> output_keys(const Program& program) {
  std::map<std::string, std::size_t> keys;
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    std::string key = program.dialect == Dialect::Paddle ? fmt::format("'{}'", program.outputs[i].name)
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
  if (a.dialect != Dialect::Aten || a.envelope.json == b.envelope.json) return {};
  const std::vector<std::string> in_a = gradient_owners(a);
  const std::vector<std::string> in_b = gradient_owners(b);
  for (std::size_t i = 0; i < std::min(in_a.size(), in_b.size()); ++i) {
    // A name that A lacks is that of a renamed input.
    if (!in_a[i].empty() && in_a[i] != in_b[i] && comparison.a.inputs.contains(in_b[i]))
      return fmt::format("output {} is the gradient of '{}' in A, and of '{}' in B", i, in_a[i], in_b[i]);
  }
  return {};
}

/// Empty if the programs have the same outputs, and the same types for the inputs that they share.
std::string compare_interfaces(const Comparison& comparison, bool b_extends_a) {
  const auto& [terms, a, b] = comparison;
  const auto in_a = output_keys(a.program);
  const auto in_b = output_keys(b.program);
  for (const auto& [key, position] : in_a) {
    if (!in_b.contains(key)) return fmt::format("B has no output {}", key);
  }
  for (const auto& [key, position] : in_b) {
    if (!in_a.contains(key) && !b_extends_a) return fmt::format("A has no output {}", key);
  }
  for (const auto& [name, input] : a.inputs) {
    const auto other = b.inputs.find(name);
    if (other == b.inputs.end() || other->second.before == input.before) continue;
    return fmt::format("A has {}, and B {}", terms.text(terms[input.before].label),
                       terms.text(terms[other->second.before].label));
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
    outputs[position] = {a.program.outputs[position].name, a.outputs[position], b.outputs[in_b.at(key)]};
  }
  return outputs;
}

// A program that lacks an input leaves it as it was.
std::vector<Observable> observe_state(const Comparison& comparison) {
  std::map<std::string, Observable> by_name;
  for (const Numbering* side : {&comparison.a, &comparison.b}) {
    for (const auto& [name, input] : side->inputs) {
      if (input.writers.empty()) continue;
      Observable& state =
          by_name.try_emplace(name, Observable{name, input.before, input.before}).first->second;
      (side == &comparison.a ? state.in_a : state.in_b) = input.after;
    }
  }
  std::vector<Observable> states;
  for (auto& [name, state] : by_name) states.push_back(std::move(state));
  return states;
}

// A Paddle program without fetch ops can be asked for any value, so B must compute all of A's.
std::string find_lost_value(const Comparison& comparison) {
  const auto& [terms, a, b] = comparison;
  const Phases phases = infer_phases(a.program);
  for (OpId id = 0; id < a.program.op_count(); ++id) {
    const Op& op = a.program.ops[id];
    const bool is_auxiliary = op.metadata.recomputed || op.facts.kind == OpKind::Pack || op.is_declaration();
    for (const ValueId result : op.results) {
      const bool counts = a.program.values[result].persistent ||
                          (a.program.outputs.empty() && phases.of_op[id] == Phase::Forward);
      if (counts && !is_auxiliary && !b.site(a.of_value[result]).occurs) {
        return fmt::format("B does not compute {} from {} of A", a.program.label(result),
                           a.program.place(id));
      }
    }
  }
  return {};
}

Divergence first_divergence(const Comparison& comparison,
                            std::initializer_list<const std::vector<Observable>*> groups) {
  // One fault spreads to most of the state, and each trace can be as long as the program.
  constexpr std::size_t kMostTraces = 64;
  Divergence first;
  bool all_depend_on_unknown_ops = true;
  for (const std::vector<Observable>* group : groups) {
    for (std::size_t i = 0; i < std::min(group->size(), kMostTraces); ++i) {
      Divergence divergence = trace_divergence(comparison, (*group)[i]);
      all_depend_on_unknown_ops &= divergence.depends_on_unknown_op;
      if (first.text.empty() || divergence.op < first.op) first = std::move(divergence);
    }
  }
  first.depends_on_unknown_op = all_depend_on_unknown_ops;
  return first;
}

Proof conclude(const Comparison& comparison, bool b_extends_a = false) {
  if (std::string mismatch = compare_interfaces(comparison, b_extends_a); !mismatch.empty())
    return {Verdict::Different, std::move(mismatch)};

  std::vector<Observable> outputs = observe_outputs(comparison);
  std::vector<Observable> states = observe_state(comparison);
  std::vector<Observable> tokens{{"the random generator", comparison.a.generator, comparison.b.generator},
                                 {"the last side effect", comparison.a.effects, comparison.b.effects}};
  Proof proof{.outputs = outputs.size(), .states = states.size()};
  if (b_extends_a) tokens.pop_back();
  // Any side effect counts as a draw, so those that B adds are after A's last one.
  const auto count_draws = [](const Program& program) {
    return std::ranges::count(program.ops, Effect::Random, [](const Op& op) { return op.facts.effect; });
  };
  if (b_extends_a && comparison.b.site(comparison.a.generator).occurs &&
      count_draws(comparison.a.program) == count_draws(comparison.b.program))
    tokens.clear();
  for (const TermId assertion : comparison.a.asserts)
    proof.dropped_asserts += comparison.b.site(assertion).occurs ? 0 : 1;
  for (const TermId assertion : comparison.b.asserts) {
    if (!comparison.a.site(assertion).occurs && tokens.size() < 3)
      tokens.push_back({"an assertion", comparison.a.effects, assertion});
  }
  for (auto* group : {&outputs, &states, &tokens})
    std::erase_if(*group, [](const Observable& each) { return each.in_a == each.in_b; });
  const std::string lost = find_lost_value(comparison);
  if (outputs.empty() && states.empty() && tokens.empty()) {
    proof.verdict = lost.empty() ? Verdict::Proved : Verdict::Different;
    proof.divergence = lost;
    return proof;
  }

  const Divergence divergence = first_divergence(comparison, {&outputs, &states, &tokens});
  proof.verdict = divergence.depends_on_unknown_op ? Verdict::Unknown : Verdict::Different;
  proof.divergence = divergence.text;
  if (divergence.depends_on_unknown_op)
    proof.divergence += "; declare that op's facts to settle whether it writes";
  for (const Observable& output : outputs) proof.different_outputs.push_back(output.name);
  for (const Observable& state : states) proof.different_states.push_back(state.name);
  if (outputs.empty() && tokens.empty() && lost.empty()) {
    proof.gradients = count_kept_gradients(comparison, states);
    proof.only_updates_differ = proof.gradients > 0;
  }
  return proof;
}

bool keeps_averages(const Comparison& comparison) {
  const Program& a = comparison.a.program;
  const std::vector<bool> averages = find_gradient_exchange(a).averages;
  const auto is_in_b = [&](ValueId value) { return comparison.b.site(comparison.a.of_value[value]).occurs; };
  for (OpId id = 0; id < a.op_count(); ++id) {
    if (averages[id] && !std::ranges::all_of(a.ops[id].results, is_in_b)) return false;
  }
  return true;
}

/// Nothing if they differ, and B has no tile of an op of A.
std::optional<Proof> prove_tiled(const Program& a, const Program& b, bool b_extends_a,
                                 const NumberingOptions& options) {
  const TiledComparison tiled(a, b, options);
  std::set<OpId> ops(tiled.tiles.tile_of().begin(), tiled.tiles.tile_of().end());
  ops.erase(kNone);
  Proof proof = conclude(tiled.comparison, b_extends_a);
  if (const OpId op = tiled.tiles.first_relaid(); op != kNone && proof.verdict == Verdict::Proved) {
    proof.verdict = Verdict::Different;
    proof.divergence = tiled.b.place(op) + " of B depends on its operand's layout, which is another in A";
    return proof;
  }
  if (ops.empty() && proof.verdict != Verdict::Proved) return std::nullopt;
  proof.tiled_ops = ops.size();
  proof.assumes.assign(tiled.assumes.begin(), tiled.assumes.end());
  if (proof.verdict == Verdict::Proved) proof.verdict = Verdict::Rounding;
  if (proof.verdict == Verdict::Different && tiled.tiles.first_stray() != kNone)
    proof.divergence =
        tiled.b.place(tiled.tiles.first_stray()) + " of B reads a tile, and gives no tile of a value of A";
  return proof;
}

Proof prove_with(const Program& a, const Program& b, bool b_extends_a, bool b_is_rewrite,
                 NumberingOptions options) {
  Proof proof = conclude(Comparison(a, b, options), b_extends_a);
  if (proof.verdict != Verdict::Proved && !proof.only_updates_differ)
    proof = prove_tiled(a, b, b_extends_a, options).value_or(proof);
  const auto exchanges = [](const Op& op) { return op.facts.exchange != Exchange::None; };
  if (proof.is_equal() || (std::ranges::none_of(a.ops, exchanges) && std::ranges::none_of(b.ops, exchanges)))
    return proof;
  // B may exchange gradients in another way, so compare those that one rank has before any exchange.
  options.local_ranks = std::max<std::int64_t>(1, declared_ranks(b));
  const Comparison local(a, b, options);
  Proof weaker = conclude(local);
  if (!weaker.only_updates_differ && !b_is_rewrite)
    weaker = prove_tiled(a, b, false, options).value_or(weaker);
  return weaker.only_updates_differ && (!b_is_rewrite || keeps_averages(local)) ? weaker : proof;
}

}  // namespace

std::map<std::string, std::string> find_changed_input_keys(const Program& a, const Program& b) {
  std::map<std::string, std::string> changed;
  if (a.envelope.json == b.envelope.json) return changed;
  const std::map<std::string, InputKeys> in_b = read_input_keys(b);
  for (const auto& [name, keys] : read_input_keys(a)) {
    const auto other = in_b.find(name);
    if (other == in_b.end() || other->second == keys) continue;
    InputKeys unshared;
    std::ranges::set_symmetric_difference(keys, other->second, std::inserter(unshared, unshared.end()));
    changed[name] = unshared.begin()->first;
  }
  return changed;
}

std::string_view name_of(Verdict verdict) {
  return std::array{"proved", "different", "unknown", "rounding"}.at(static_cast<std::size_t>(verdict));
}

Proof prove(const Program& first, const Program& second, bool b_extends_a, bool b_is_rewrite) {
  const std::optional<Program> other_first = with_ops_out_of_place(first);
  const std::optional<Program> other_second = with_ops_out_of_place(second);
  const Program& a = other_first ? *other_first : first;
  const Program& b = other_second ? *other_second : second;
  if (a.envelope.format != b.envelope.format)
    return {Verdict::Unknown, "the programs are in different formats"};
  std::set<std::string> assumed;
  for (const auto& [side, program] : {std::pair("A", &a), {"B", &b}}) {
    if (const std::string race = find_race(*program); !race.empty())
      return {Verdict::Different, fmt::format("in {}, {}", side, race)};
    for (const Op& op : program->ops) {
      if (copy_kind(*program, op) == CopyKind::Declared) assumed.insert(op.name + " is a copy");
    }
  }
  Proof proof = prove_with(a, b, b_extends_a, b_is_rewrite, {});
  if (proof.is_equal() || assumed.empty()) return proof;
  Proof assuming = prove_with(a, b, b_extends_a, b_is_rewrite, {.assumes_copies = true});
  if (proof.only_updates_differ && !assuming.is_equal()) return proof;
  assuming.assumed.assign(assumed.begin(), assumed.end());
  return assuming;
}

}  // namespace graphopt::check
