#include "report/diff_report.hpp"

#include <array>
#include <set>

#include "report/report.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using diff::ChangeKind;
using diff::OpChange;

constexpr std::size_t kGroupsOnAScreen = 20;

struct Style {
  char sign;
  std::string_view terminal;
  std::string_view fill;
};

Style style_of(ChangeKind kind) {
  constexpr std::array<Style, 8> kStyles{{{' ', "", "white"},
                                          {'+', "36", "lightblue"},
                                          {'+', "35", "plum"},
                                          {'+', "34", "lightsteelblue"},
                                          {'+', "32", "palegreen"},
                                          {'-', "31", "lightpink"},
                                          {'+', "33", "khaki"},
                                          {'+', "96", "aquamarine"}}};
  return kStyles.at(static_cast<std::size_t>(kind));
}

std::string coloured(const std::string& text, ChangeKind kind, bool in_colour) {
  return in_colour && kind != ChangeKind::Same
             ? fmt::format("\x1b[{}m{}\x1b[0m", style_of(kind).terminal, text)
             : text;
}

std::string place_of(const ChangeGroup& group) {
  return (group.scope.empty() ? "(no scope)" : group.scope) +
         (group.instances > 1 ? fmt::format(" x{}", group.instances) : "");
}

std::string contents_of(const ChangeGroup& group) {
  std::vector<std::string> types;
  for (const auto& [name, count] : group.op_types)
    types.push_back(std::string(brief_op_name(name)) + (count > 1 ? fmt::format(" x{}", count) : ""));
  return join_some(types, group.detail.empty() || group.kind == ChangeKind::Tiled ? 3 : 1) +
         (group.detail.empty() ? "" : ": " + group.detail);
}

std::string time_of(double added) { return (added < 0 ? "-" : "+") + format_seconds(std::abs(added)); }

std::vector<ChangeGroup> groups_by_size(const DiffReport& report) {
  std::vector<ChangeGroup> groups = group_changes(report, kGroupsOnAScreen);
  std::ranges::stable_sort(groups, std::greater(), &ChangeGroup::bytes);
  return groups;
}

std::string results_line(const check::Proof& proof) {
  if (proof.verdict == check::Verdict::Proved) return "proved to be the same";
  if (proof.is_equal()) return "proved to be equal up to rounding";
  if (proof.only_updates_differ) return "outputs and gradients are proved the same; the updates differ";
  return proof.verdict == check::Verdict::Different ? "different" : "unknown: they may differ";
}

std::vector<std::pair<std::string, std::string>> figures_of(const DiffReport& report) {
  const diff::Diff& diff = report.diff;
  const Stats& before = report.before;
  const Stats& after = report.after;
  std::vector<std::pair<std::string, std::string>> figures{{"peak memory", peak_change(before, after)},
                                                           {"modelled time", time_change(before, after)}};
  for (const auto& [name, member] : {std::pair("memory traffic", &Cost::memory_bytes),
                                     {"host traffic", &Cost::link_bytes},
                                     {"collectives", &Cost::collective_bytes}}) {
    if (before.cost.*member > 0 || after.cost.*member > 0)
      figures.emplace_back(name, traffic_change(before.cost.*member, after.cost.*member));
  }
  figures.emplace_back(
      "results",
      results_line(diff.proof) + (diff.pairs_renamed_inputs ? ", with renamed inputs paired in order" : ""));
  return figures;
}

std::vector<std::string> remarks_of(const DiffReport& report) {
  std::vector<std::string> remarks = report.diff.others;
  for (const auto* identities : {&report.diff.proof.assumed, &report.diff.proof.assumes}) {
    for (const std::string& identity : *identities) remarks.push_back("the proof assumes that " + identity);
  }
  std::ranges::copy(report.caveats(), std::back_inserter(remarks));
  if (!report.diff.is_different()) remarks.emplace_back("no structural difference");
  if (report.diff.is_reordered && report.before.memory.peak != report.after.memory.peak)
    remarks.emplace_back(report.diff.is_different() ? "independent ops are reordered too"
                                                    : "independent ops are reordered, which moves the peak");
  return remarks;
}

// A backslash makes any punctuation plain text in Markdown.
std::string markdown_text(std::string_view text) {
  std::string plain;
  for (const char c : printable(text)) {
    if (std::string_view("\\`*_[]<>|&#~!$@:").find(c) != std::string_view::npos) plain += '\\';
    plain += c;
  }
  return plain;
}

std::string dot_text(std::string_view text) {
  std::string plain;
  for (const char c : printable(text)) {
    if (c == '"' || c == '\\') plain += '\\';
    plain += c == '&' ? "&amp;" : std::string(1, c);
  }
  return plain;
}

}  // namespace

std::vector<std::string> DiffReport::caveats() const {
  std::vector<std::string> found;
  if (const auto& unbound = after.unbound.empty() ? before.unbound : after.unbound; !unbound.empty())
    found.push_back(fmt::format("sizes and times are lower bounds; bind {} as in --dim {}=32",
                                join_some(unbound), unbound[0]));
  if (const auto& places = after.unbounded.empty() ? before.unbounded : after.unbounded; !places.empty())
    found.push_back("sizes and times are lower bounds, as " + describe_unbounded(places));
  return found;
}

std::string diff_text(const DiffReport& report, bool in_colour) {
  std::string text;
  std::vector<ChangeGroup> groups = groups_by_size(report);
  std::ranges::stable_sort(groups, {}, &ChangeGroup::kind);
  for (auto first = groups.begin(); first != groups.end();) {
    const auto end = std::find_if(first, groups.end(),
                                  [&](const ChangeGroup& group) { return group.kind != first->kind; });
    std::size_t ops = 0;
    std::int64_t bytes = 0;
    std::string lines;
    for (auto group = first; group != end; ++group) {
      ops += group->ops;
      bytes += group->bytes;
      lines += line_of("  {:>10} {:>11}  {}: {}", format_bytes(group->bytes), time_of(group->seconds),
                       place_of(*group), contents_of(*group));
    }
    const bool has_size = first->kind == ChangeKind::Recomputed || first->kind == ChangeKind::Offloaded;
    text += coloured(fmt::format("{}: {}{}", name_of(first->kind), count_of(ops, "op"),
                                 has_size ? ", " + format_bytes(bytes) : ""),
                     first->kind, in_colour);
    text += '\n' + lines;
    first = end;
  }
  for (const std::string& remark : remarks_of(report)) text += printable(remark) + '\n';
  for (const auto& [name, change] : figures_of(report)) text += fmt::format("{:<14} {}\n", name, change);
  return text;
}

std::string diff_unified(const DiffReport& report, bool in_colour) {
  std::string text = "--- A\n+++ B\n";
  const auto add = [&](const Program& program, OpId op, ChangeKind kind) {
    if (op == kNone) return;
    text += coloured(style_of(kind).sign + op_line(program, program.ops[op]), kind, in_colour) + '\n';
  };
  for (const OpChange& change : report.diff.ops) {
    if (change.kind != ChangeKind::Same) add(report.a, change.in_a, ChangeKind::Removed);
    add(report.b, change.in_b, change.kind);
  }
  for (const std::string& remark : remarks_of(report)) text += "# " + printable(remark) + '\n';
  return text;
}

std::string diff_markdown(const DiffReport& report) {
  std::string text;
  for (const std::string& failure : report.failures)
    text += fmt::format("**Failed: {}**\n\n", markdown_text(failure));
  text += "| Figure | Change |\n|---|---|\n";
  for (const auto& [name, change] : figures_of(report)) text += fmt::format("| {} | {} |\n", name, change);
  const std::vector<ChangeGroup> groups = groups_by_size(report);
  if (!groups.empty())
    text += "\n| Change | Scope | Ops | Size | Time | Which |\n|---|---|--:|--:|--:|---|\n";
  for (const ChangeGroup& group : groups)
    text += fmt::format("| {} | {} | {} | {} | {} | {} |\n", name_of(group.kind),
                        markdown_text(place_of(group)), group.ops, format_bytes(group.bytes),
                        time_of(group.seconds), markdown_text(contents_of(group)));
  for (const std::string& remark : remarks_of(report)) text += "\n- " + markdown_text(remark) + '\n';
  return text;
}

// Removed ops are drawn with their edges in A, which end at the twins of A's other ops.
std::string diff_dot(const DiffReport& report) {
  const std::array programs{&report.a, &report.b};
  const std::array producers{report.a.producers(), report.b.producers()};
  std::array nodes{std::vector(report.a.ops.size(), kNone), std::vector(report.b.ops.size(), kNone)};
  std::string text =
      "digraph diff {\n  node [shape=box, style=filled, fontname=\"sans-serif\", fontsize=10];\n";
  for (std::uint32_t node = 0; node < report.diff.ops.size(); ++node) {
    const OpChange& change = report.diff.ops[node];
    if (change.is_helper) continue;
    if (change.in_a != kNone) nodes[0][change.in_a] = node;
    if (change.in_b != kNone) nodes[1][change.in_b] = node;
    const Program& program = change.in_b == kNone ? report.a : report.b;
    const Op& op = program.ops[change.in_b == kNone ? change.in_a : change.in_b];
    const std::string type = op.results.empty() ? "" : program.types.text(program.values[op.results[0]].type);
    const std::string note = change.kind == ChangeKind::Same
                                 ? ""
                                 : fmt::format("\\n{} {}", name_of(change.kind), dot_text(change.detail));
    text +=
        fmt::format("  n{} [label=\"{}\\n{}{}\", tooltip=\"{}\", fillcolor={}];\n", node, dot_text(op.name),
                    dot_text(type), note, dot_text(change.scope), style_of(change.kind).fill);
  }
  std::set<std::pair<std::uint32_t, std::uint32_t>> drawn;
  for (const std::size_t side : {1U, 0U}) {
    for (OpId id = 0; id < nodes.at(side).size(); ++id) {
      programs.at(side)->ops[id].for_each_use([&](Slot /*slot*/, ValueId value) {
        const OpId producer = producers.at(side)[value];
        const std::pair edge(producer == kNone ? kNone : nodes.at(side)[producer], nodes.at(side)[id]);
        if (edge.first == kNone || edge.second == kNone) return;
        const bool is_gone =
            report.diff.ops[edge.first].in_b == kNone || report.diff.ops[edge.second].in_b == kNone;
        if ((side == 1 || is_gone) && drawn.insert(edge).second)
          text +=
              fmt::format("  n{} -> n{}{};\n", edge.first, edge.second, side == 0 ? " [style=dashed]" : "");
      });
    }
  }
  return text + "}\n";
}

}  // namespace graphopt
