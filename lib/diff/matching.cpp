#include "diff/matching.hpp"

#include <set>
#include <unordered_map>

#include <fmt/format.h>

#include "check/identities.hpp"
#include "formats/algebra.hpp"
#include "support/text.hpp"

namespace graphopt::diff {
namespace {

constexpr int kMostHops = 4;
constexpr std::size_t kMostCandidates = 16;

std::uint64_t mix(std::uint64_t hash, std::uint64_t more) {
  return (hash ^ (hash >> 29)) * 0x9e3779b97f4a7c15 + more;
}
std::uint64_t hash_of(std::string_view text) { return std::hash<std::string_view>()(text); }

std::string attribute_text(const Op& op, const std::string& name) {
  const Attribute* found = op.attribute(name);
  return found == nullptr ? "none" : to_string(*found);
}

/// Equivalence classes of a program's values. They start as the proof's terms, and matched ops merge them.
struct ValueClasses {
  explicit ValueClasses(const check::Numbering& side)
      : program(side.program), of_value(side.of_value), producers(program.producers()) {
    for (const Op& op : program.ops) {  // an addition of zeros is in the class of its other operand
      if (op.operands.size() == 1 && op.operands[0] != kNone)
        check::canonicalize(side, op, {&of_value[op.operands[0]], 1});
    }
  }

  [[nodiscard]] check::TermId of(ValueId value) const { return value == kNone ? kNone : of_value[value]; }

  [[nodiscard]] bool is_constant(ValueId value) const {
    return value == kNone ||
           (!program.values[value].is_input() && program.ops[producers[value]].operands.empty());
  }

  /// The operand that an op mainly passes on, or kNone.
  [[nodiscard]] ValueId source_of(ValueId value) const {
    return is_constant(value) || program.values[value].is_input() ? kNone
                                                                  : program.ops[producers[value]].operands[0];
  }

  [[nodiscard]] std::vector<check::TermId> operands_of(const Op& op) const {
    std::vector<check::TermId> operands;
    for (const ValueId operand : op.operands) operands.push_back(of(operand));
    if (algebra::commutes(op)) std::ranges::sort(operands);
    for (const ValueId value : op.captured) operands.push_back(of(value));
    return operands;
  }

  [[nodiscard]] std::uint64_t key_of(const Op& op) const {
    std::uint64_t attributes = 0;  // in any order
    for (const Attribute& attribute : op.attributes)
      attributes +=
          attribute.annotation ? 0 : mix(hash_of(attribute.name), 0) ^ hash_of(canonical_text(attribute));
    std::uint64_t key = mix(mix(hash_of(op.name), hash_of(op.body)), attributes);
    for (const ValueId result : op.results) key = mix(key, hash_of(check::type_text(program, result)));
    for (const check::TermId operand : operands_of(op)) key = mix(key, operand);
    return mix(key, op.metadata.recomputed ? 1 : 0);
  }

  const Program& program;
  std::vector<check::TermId> of_value;
  std::vector<OpId> producers;
};

struct OpQueue {
  std::vector<OpId> ops;
  std::size_t next = 0;
};

std::unordered_map<std::uint64_t, OpQueue> index_by_key(const ValueClasses& classes) {
  std::unordered_map<std::uint64_t, OpQueue> by_key;
  for (OpId id = 0; id < classes.program.op_count(); ++id) {
    if (!classes.program.ops[id].is_declaration())
      by_key[classes.key_of(classes.program.ops[id])].ops.push_back(id);
  }
  return by_key;
}

/// Pairs the ops that are the same but for layers that only the longer program has. Such a layer takes a
/// value and gives one of the same type, which the ops after it read in its place.
class InsertionMatcher {
 public:
  InsertionMatcher(const ValueClasses& shorter, ValueClasses longer)
      : shorter_(shorter),
        longer_(std::move(longer)),
        by_key_(index_by_key(shorter)),
        sources_(longer_.of_value.size()) {}

  /// Each pair is an op of the shorter program and one of the longer. None unless there is such a layer.
  std::vector<std::pair<OpId, OpId>> match() && {
    for (OpId id = 0; id < longer_.program.op_count(); ++id) {
      const Op& op = longer_.program.ops[id];
      if (op.is_declaration() || pair(id)) continue;
      if (pair_across_layer(id)) {
        has_layer_ = true;
      } else {
        pass_sources_on(op);
      }
    }
    if (!has_layer_) pairs_.clear();
    return std::move(pairs_);
  }

 private:
  bool pair(OpId id) {
    const Op& op = longer_.program.ops[id];
    const auto found = by_key_.find(longer_.key_of(op));
    if (found == by_key_.end()) return false;
    auto& [ops, next] = found->second;
    if (next == ops.size() && op.facts.effect != Effect::Pure) return false;
    const OpId twin = ops[std::min(next, ops.size() - 1)];  // a constant or a mask may be made once more
    if (next < ops.size()) pairs_.emplace_back(ops[next++], id);
    for (std::size_t i = 0; i < op.results.size(); ++i)
      longer_.of_value[op.results[i]] = shorter_.of(shorter_.program.ops[twin].results.at(i));
    return true;
  }

  /// Tries the op with each operand that the added ops made replaced by the latest of its sources of that
  /// type.
  bool pair_across_layer(OpId id) {
    const Op& op = longer_.program.ops[id];
    if (op.facts.update || op.metadata.recomputed) return false;
    std::vector<std::pair<ValueId, check::TermId>> replaced;
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      const auto source = std::ranges::find(sources_[value], longer_.program.values[value].type,
                                            [&](ValueId each) { return longer_.program.values[each].type; });
      if (source == sources_[value].end()) return;
      replaced.emplace_back(value, std::exchange(longer_.of_value[value], longer_.of(*source)));
    });
    const auto found = replaced.empty() ? by_key_.end() : by_key_.find(longer_.key_of(op));
    const bool is_paired =
        found != by_key_.end() && found->second.next < found->second.ops.size() && pair(id);
    std::for_each(replaced.rbegin(), replaced.rend(),
                  [&](const auto& old) { longer_.of_value[old.first] = old.second; });
    return is_paired;
  }

  void pass_sources_on(const Op& op) {
    constexpr std::size_t kMostSources = 6;
    std::vector<ValueId> sources;
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      if (!sources_[value].empty()) {
        std::ranges::copy(sources_[value], std::back_inserter(sources));
      } else if (!longer_.is_constant(value) && !longer_.program.values[value].persistent) {
        sources.push_back(value);
      }
    });
    // An input has no producer, and kNone + 1 is 0.
    std::ranges::sort(sources, std::greater(),
                      [&](ValueId value) { return std::pair(longer_.producers[value] + 1, value); });
    sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    sources.resize(std::min(sources.size(), kMostSources));
    for (const ValueId result : op.results) sources_[result] = sources;
  }

  const ValueClasses& shorter_;
  ValueClasses longer_;
  std::unordered_map<std::uint64_t, OpQueue> by_key_;
  std::vector<std::vector<ValueId>> sources_;  ///< Of an added op's result: the last common values behind it.
  std::vector<std::pair<OpId, OpId>> pairs_;
  bool has_layer_ = false;
};

class Matcher {
 public:
  explicit Matcher(const check::Comparison& comparison)
      : comparison_(comparison), a_(comparison.a), b_(comparison.b) {
    result_ = {std::vector(b_.program.ops.size(), kNone), std::vector(a_.program.ops.size(), kNone),
               std::vector<bool>(b_.program.ops.size()), std::vector<std::string>(b_.program.ops.size())};
    for (const auto& [name, input] : comparison.b.inputs) {
      const auto match = comparison.a.inputs.find(name);
      if (match != comparison.a.inputs.end()) b_.of_value[input.value] = match->second.before;
    }
    by_key_ = index_by_key(a_);
  }

  Matching match(bool looks_for_layers) && {
    // Exact matches go first, so that no approximate match can take their ops.
    for (OpId id = 0; id < b_.program.op_count(); ++id) pair_exactly(id, false);
    if (looks_for_layers) pair_around_layers();
    index_unmatched();
    for (OpId id = 0; id < b_.program.op_count(); ++id) {
      if (!pair_exactly(id, true) && may_have_changed(b_.program.ops[id])) pair_approximately(id);
    }
    return std::move(result_);
  }

 private:
  static bool may_have_changed(const Op& op) {
    return !op.is_declaration() && !op.metadata.recomputed && !op.operands.empty() && !op.facts.is_copy() &&
           op.facts.kind != OpKind::Fence;
  }

  void skip_paired(OpQueue& queue) const {
    while (queue.next < queue.ops.size() && result_.match_in_b[queue.ops[queue.next]] != kNone) ++queue.next;
  }

  void adopt_results(OpId in_b, OpId in_a) {
    const std::vector<ValueId>& own = b_.program.ops[in_b].results;
    const std::vector<ValueId>& matched = a_.program.ops[in_a].results;
    for (std::size_t i = 0; i < std::min(own.size(), matched.size()); ++i) {
      renamed_[comparison_.b.of_value[own[i]]] = a_.of(matched[i]);
      b_.of_value[own[i]] = a_.of(matched[i]);
    }
  }

  void pair(OpId in_b, OpId in_a) {
    result_.match_in_a[in_b] = in_a;
    result_.match_in_b[in_a] = in_b;
  }

  bool pair_exactly(OpId id, bool is_last_try) {
    const Op& op = b_.program.ops[id];
    if (op.is_declaration()) return true;
    for (const ValueId result : op.results) {  // a clone or a copy of something that has been paired
      if (const auto known = renamed_.find(b_.of(result)); known != renamed_.end())
        b_.of_value[result] = known->second;
    }
    if (result_.match_in_a[id] == kNone) {
      const auto found = by_key_.find(b_.key_of(op));
      if (found == by_key_.end()) return false;
      OpQueue& queue = found->second;
      skip_paired(queue);
      if (queue.next < queue.ops.size()) {
        pair(id, queue.ops[queue.next]);
      } else if (is_last_try) {
        result_.repeats[id] = true;
        if (op.facts.effect == Effect::Pure) adopt_results(id, queue.ops.back());
      }
    }
    if (is_last_try && result_.match_in_a[id] != kNone) adopt_results(id, result_.match_in_a[id]);
    return true;
  }

  void pair_around_layers() {
    const auto is_left = [](const Program& program, const std::vector<OpId>& matches) {
      for (OpId id = 0; id < program.op_count(); ++id) {
        if (matches[id] == kNone && may_have_changed(program.ops[id])) return true;
      }
      return false;
    };
    if (!is_left(a_.program, result_.match_in_b) || !is_left(b_.program, result_.match_in_a)) return;
    const bool has_grown = b_.program.op_count() >= a_.program.op_count();
    for (auto [in_a, in_b] : InsertionMatcher(has_grown ? a_ : b_, has_grown ? b_ : a_).match()) {
      if (!has_grown) std::swap(in_a, in_b);
      if (result_.match_in_b[in_a] == kNone && result_.match_in_a[in_b] == kNone) pair(in_b, in_a);
    }
  }

  /// Calls `visit` with each key under which a similar op is indexed: an operand, its ancestors, or the
  /// scope.
  template <typename Visit>
  static void for_each_approximate_key(const ValueClasses& classes, const Op& op, const Visit& visit) {
    for (ValueId value : op.operands) {
      for (int hops = 0; hops < kMostHops && !classes.is_constant(value);
           ++hops, value = classes.source_of(value))
        visit(mix(hash_of(op.name), classes.of(value)));
    }
    if (!op.metadata.scope.empty()) visit(mix(hash_of(op.name), hash_of(op.metadata.scope)));
  }

  void index_unmatched() {
    for (OpId id = 0; id < a_.program.op_count(); ++id) {
      if (result_.match_in_b[id] != kNone || !may_have_changed(a_.program.ops[id])) continue;
      for_each_approximate_key(a_, a_.program.ops[id],
                               [&](std::uint64_t key) { by_approximate_key_[key].ops.push_back(id); });
    }
  }

  /// A score for taking the two as one op; 0 if they are not.
  [[nodiscard]] int similarity(const Op& own, const Op& other) const {
    if (own.name != other.name) return 0;
    const bool has_scopes = !own.metadata.scope.empty() && !other.metadata.scope.empty();
    int same = 0;
    int different = 0;
    for (std::size_t i = 0; i < std::min(own.operands.size(), other.operands.size()); ++i) {
      if (!b_.is_constant(own.operands[i]))
        ++(b_.of(own.operands[i]) == a_.of(other.operands[i]) ? same : different);
    }
    if (has_scopes && own.metadata.scope == other.metadata.scope) return 2 + 2 * same;
    if (own.operands.size() == 2 && other.operands.size() == 2 &&
        b_.of(own.operands[0]) == a_.of(other.operands[1]) &&
        b_.of(own.operands[1]) == a_.of(other.operands[0]))
      return 3;
    return different <= (has_scopes ? 0 : 1) ? 1 + 2 * same : 0;
  }

  void pair_approximately(OpId id) {
    const Op& op = b_.program.ops[id];
    std::pair<int, OpId> best{0, kNone};  // the earliest of the most alike
    for_each_approximate_key(b_, op, [&](std::uint64_t key) {
      const auto found = by_approximate_key_.find(key);
      if (found == by_approximate_key_.end()) return;
      OpQueue& queue = found->second;
      skip_paired(queue);
      for (std::size_t i = queue.next; i < std::min(queue.ops.size(), queue.next + kMostCandidates); ++i) {
        const OpId other = queue.ops[i];
        const int score = result_.match_in_b[other] == kNone ? similarity(op, a_.program.ops[other]) : 0;
        if (score > 0) best = std::min(best, {-score, other});
      }
    });
    if (best.second == kNone) return;
    pair(id, best.second);
    result_.change[id] = describe_change(op, a_.program.ops[best.second]);
    adopt_results(id, best.second);
  }

  [[nodiscard]] std::string describe_change(const Op& own, const Op& old) const {
    std::vector<std::string> parts;
    std::set<std::string> names;
    for (const Op* op : {&old, &own}) {
      for (const Attribute& attribute : op->attributes) {
        if (!attribute.annotation && names.insert(attribute.name).second &&
            attribute_text(old, attribute.name) != attribute_text(own, attribute.name))
          parts.push_back(fmt::format("{} {} -> {}", attribute.name, attribute_text(old, attribute.name),
                                      attribute_text(own, attribute.name)));
      }
    }
    for (std::size_t i = 0; i < std::min(own.results.size(), old.results.size()); ++i) {
      const std::string& before = check::type_text(a_.program, old.results[i]);
      const std::string& after = check::type_text(b_.program, own.results[i]);
      if (before != after && parts.size() < 2) parts.push_back(fmt::format("{} -> {}", before, after));
    }
    for (std::size_t i = 0; i < std::min(own.operands.size(), old.operands.size()); ++i) {
      if (b_.of(own.operands[i]) != a_.of(old.operands[i]) && parts.size() < 2)
        parts.push_back(fmt::format("operand {} {} -> {}", i, describe_operand(a_, old.operands[i]),
                                    describe_operand(b_, own.operands[i])));
    }
    return parts.empty() ? "its regions, or how many operands or results it has" : join(parts);
  }

  static std::string describe_operand(const ValueClasses& classes, ValueId value) {
    if (value == kNone || classes.program.values[value].is_input()) return classes.program.label(value);
    const Op& op = classes.program.ops[classes.producers[value]];
    const auto is_value = [](const Attribute& attribute) { return attribute.name.ends_with("value"); };
    const auto constant = std::ranges::find_if(op.attributes, is_value);
    return op.operands.empty() && constant != op.attributes.end() ? to_string(*constant) : "from " + op.name;
  }

  const check::Comparison& comparison_;
  ValueClasses a_;
  ValueClasses b_;
  std::unordered_map<std::uint64_t, OpQueue> by_key_;
  std::unordered_map<std::uint64_t, OpQueue> by_approximate_key_;
  std::unordered_map<check::TermId, check::TermId> renamed_;
  Matching result_;
};

}  // namespace

Matching match_ops(const check::Comparison& comparison, bool looks_for_layers) {
  return Matcher(comparison).match(looks_for_layers);
}

}  // namespace graphopt::diff
