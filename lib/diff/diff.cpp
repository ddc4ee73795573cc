#include "diff/diff.hpp"

#include <array>
#include <map>

#include <fmt/format.h>

#include "analysis/phases.hpp"
#include "analysis/scopes.hpp"
#include "analysis/traffic.hpp"
#include "diff/matching.hpp"
#include "support/text.hpp"

namespace graphopt::diff {
namespace {

bool is_auxiliary(const Program& program, const Op& op) {
  const OpKind kind = op.facts.kind;
  const bool is_tiny =
      std::ranges::all_of(op.results, [&](ValueId result) { return program.bytes_of(result) <= 64; });
  return kind == OpKind::Pack || kind == OpKind::Fence || kind == OpKind::Wait ||
         kind == OpKind::SaveGenerator || kind == OpKind::ShapeOf ||
         (op.operands.empty() && op.facts.effect == Effect::Pure && is_tiny);
}

/// Classifies the unmatched ops of one program. An auxiliary op takes the class of its reader.
class Classifier {
 public:
  /// `fallback` is Added or Removed.
  Classifier(const Program& program, const std::vector<OpId>& matches, ChangeKind fallback,
             bool update_is_compressed)
      : kinds(program.ops.size(), ChangeKind::Same),
        is_helper(program.ops.size()),
        phases(infer_phases(program)) {
    const std::vector<OpId> producers = program.producers();
    const bool has_clones =
        std::ranges::any_of(program.ops, [](const Op& op) { return op.metadata.recomputed; });
    std::vector<ChangeKind> kind_of_reader(program.ops.size(), ChangeKind::Same);
    for (OpId id = program.op_count(); id-- > 0;) {
      const Op& op = program.ops[id];
      if (matches[id] != kNone || op.is_declaration()) continue;
      const bool is_added = fallback == ChangeKind::Added;
      ChangeKind kind = fallback;
      if (update_is_compressed && (phases.of_op[id] == Phase::Update || op.facts.exchange != Exchange::None))
        kind = ChangeKind::Compressed;
      if (is_added && (op.metadata.recomputed || op.facts.kind == OpKind::SaveGenerator))
        kind = ChangeKind::Recomputed;
      if (is_added && (op.facts.is_transfer() || op.facts.kind == OpKind::Wait)) kind = ChangeKind::Offloaded;
      is_helper[id] = is_helper[id] || is_auxiliary(program, op);
      if (is_helper[id] && kind_of_reader[id] != ChangeKind::Same) kind = kind_of_reader[id];
      if (is_added &&
          (op.facts.kind == OpKind::Fence ||
           (op.facts.kind == OpKind::Pack && kind == fallback &&
            (is_repack(program, op, producers) || (has_clones && kind_of_reader[id] == ChangeKind::Same)))))
        kind = has_clones ? ChangeKind::Recomputed : ChangeKind::Offloaded;
      kinds[id] = kind;
      op.for_each_use([&](Slot slot, ValueId value) {
        if (producers[value] == kNone) return;
        kind_of_reader[producers[value]] = kind;
        if (op.facts.kind == OpKind::Fence && slot > 0) is_helper[producers[value]] = true;
      });
    }
  }

  std::vector<ChangeKind> kinds;
  std::vector<bool> is_helper;
  Phases phases;

 private:
  static bool is_repack(const Program& program, const Op& op, const std::vector<OpId>& producers) {
    return std::ranges::any_of(op.operands, [&](ValueId value) {
      return value != kNone && producers[value] != kNone &&
             (program.ops[producers[value]].metadata.recomputed ||
              program.ops[producers[value]].facts.is_transfer());
    });
  }
};

void compare_interfaces(const Program& a, const Program& b, Diff& diff) {
  std::map<std::string, std::array<const Value*, 2>> inputs;
  for (const Program* program : {&a, &b}) {
    for (const ValueId input : program->inputs)
      inputs[program->values[input].name].at(program == &b ? 1 : 0) = &program->values[input];
  }
  const std::map<std::string, std::string> changed_keys = check::find_changed_input_keys(a, b);
  std::map<std::string, std::vector<std::string>> by_change;
  for (const auto& [name, pair] : inputs) {
    const auto [before, after] = pair;
    if (before == nullptr || after == nullptr) {
      by_change[before == nullptr ? "added" : "removed"].push_back(name);
    } else if (a.types.text(before->type) != b.types.text(after->type)) {
      by_change["changed"].push_back(
          fmt::format("{} {} -> {}", name, a.types.text(before->type), b.types.text(after->type)));
    } else if (before->origin != after->origin) {
      by_change["changed"].push_back(
          fmt::format("{} {} -> {}", name, name_of(before->origin), name_of(after->origin)));
    } else if (changed_keys.contains(name)) {
      by_change["changed"].push_back(fmt::format("the {} of {}", changed_keys.at(name), name));
    }
  }
  for (const auto& [change, names] : by_change)
    diff.others.push_back(
        fmt::format("{} {}: {}", count_of(names.size(), "input"), change, join_some(names, 2)));
  if (a.outputs.size() != b.outputs.size())
    diff.others.push_back(fmt::format("outputs: {} -> {}", a.outputs.size(), b.outputs.size()));
}

/// What B lacks or adds is due to tiling. The ops of A that compute stand for it, and B's are their helpers.
void mark_tiles(const Program& a, const std::vector<std::size_t>& tiles, Diff& diff) {
  for (OpChange& change : diff.ops) {
    if (change.kind != ChangeKind::Added && change.kind != ChangeKind::Removed) continue;
    change.kind = ChangeKind::Tiled;
    change.is_helper |= change.in_a == kNone || !a.ops[change.in_a].facts.views.empty();
    if (change.in_a != kNone && tiles[change.in_a] > 1)
      change.detail = fmt::format("in {} tiles", tiles[change.in_a]);
  }
}

Diff diff_by_names(const Program& a, const Program& b) {
  Diff result{.proof = check::prove(a, b)};
  const bool is_tiled = result.proof.verdict == check::Verdict::Rounding;
  const bool compresses = is_compressed(b) && !is_compressed(a);
  const TiledMatching tiled =
      is_tiled ? match_tiled_ops(a, b)
               : TiledMatching{match_ops(check::Comparison(a, b, {.assumes_copies = true}), !compresses)};
  const Matching& matching = tiled.matching;
  const Classifier removed(a, matching.match_in_b, ChangeKind::Removed, compresses);
  const Classifier added(b, matching.match_in_a, ChangeKind::Added, compresses);
  const std::vector<std::string_view> scopes_a = inherit_scopes(a);
  const std::vector<std::string_view> scopes_b = inherit_scopes(b);

  OpId next_in_a = 0;
  const auto add_removed_before = [&](OpId end) {
    for (; next_in_a < end; ++next_in_a) {
      if (removed.kinds[next_in_a] != ChangeKind::Same)
        result.ops.push_back({removed.kinds[next_in_a], next_in_a, kNone, removed.is_helper[next_in_a],
                              std::string(scopes_a[next_in_a])});
    }
  };
  for (OpId id = 0; id < b.op_count(); ++id) {
    if (b.ops[id].is_declaration()) continue;
    OpChange change{added.kinds[id],     matching.match_in_a[id],   id,
                    added.is_helper[id], std::string(scopes_b[id]), matching.change[id]};
    if (change.in_a != kNone && !is_auxiliary(b, b.ops[id])) {
      result.is_reordered |= change.in_a < next_in_a;
      add_removed_before(change.in_a);
    }
    if (matching.repeats[id] && change.kind == ChangeKind::Added && !change.is_helper &&
        b.ops[id].facts.effect == Effect::Pure && b.ops[id].facts.writes.empty())
      change.kind = ChangeKind::Recomputed;
    if (!change.detail.empty())
      change.kind = compresses && added.phases.of_op[id] == Phase::Update ? ChangeKind::Compressed
                                                                          : ChangeKind::Changed;
    result.ops.push_back(std::move(change));
  }
  add_removed_before(a.op_count());
  if (is_tiled) mark_tiles(a, tiled.tiles, result);
  compare_interfaces(a, b, result);
  if (!result.is_different() && result.proof.verdict != check::Verdict::Proved)
    result.others.push_back("the same ops, but " + result.proof.divergence);
  return result;
}

}  // namespace

std::string_view name_of(ChangeKind kind) {
  return std::array{"same", "recomputed", "offloaded", "compressed", "added", "removed", "changed", "tiled"}
      .at(static_cast<std::size_t>(kind));
}

bool Diff::is_different() const {
  return !others.empty() ||
         std::ranges::any_of(ops, [](const OpChange& op) { return op.kind != ChangeKind::Same; });
}

Diff diff(const Program& a, const Program& b) {
  const std::optional<Program> renamed = with_input_names_of(a, b);
  Diff result = diff_by_names(a, renamed ? *renamed : b);
  result.pairs_renamed_inputs = renamed.has_value();
  return result;
}

}  // namespace graphopt::diff
