// The page's data. page.inc draws it, and puts every name in as text.

#include <map>

#include <nlohmann/json.hpp>

#include "analysis/scopes.hpp"
#include "report/diff_report.hpp"
#include "report/report.hpp"

namespace graphopt {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kPage =
#include "report/page.inc"
    ;

/// Interns strings, so that the page holds each once.
struct Texts {
  std::size_t operator()(std::string_view text) {
    const auto [entry, is_new] = ids.try_emplace(std::string(text), all.size());
    if (is_new) all.push_back(entry->first);
    return entry->second;
  }
  std::vector<std::string> all;
  std::map<std::string, std::size_t> ids;
};

Json step_json(const Program& program, const Stats& stats, Texts& texts) {
  const std::vector<std::string_view> scopes = inherit_scopes(program);
  const Phases phases = infer_phases(program);
  std::vector<OpId> position;                               // among the ops that are not declarations
  std::map<std::string, std::set<std::string_view>> alike;  // by their names without numbers
  for (const std::string_view scope : std::set(scopes.begin(), scopes.end()))
    alike[without_numbers(scope)].insert(scope);
  std::map<std::string_view, std::size_t> folded_names;
  for (const auto& [pattern, members] : alike) {
    const std::size_t name = texts(name_of_all(members));
    for (const std::string_view scope : members) folded_names[scope] = name;
  }
  Json ops = Json::array();
  for (OpId id = 0; id < program.op_count(); ++id) {
    position.push_back(static_cast<OpId>(ops.size()));
    if (!program.ops[id].is_declaration())
      ops.push_back({texts(program.ops[id].name), texts(scopes[id]), id, static_cast<int>(phases.of_op[id]),
                     folded_names.at(scopes[id])});
  }
  position.push_back(static_cast<OpId>(ops.size()));
  Json lives = Json::array();
  for (const LiveRange& range : find_live_ranges(program, phases)) {
    const bool ends_on_declaration =
        range.last < program.op_count() && program.ops[range.last].is_declaration();
    if (range.bytes > 0)
      lives.push_back({position[range.defined_at], position[range.last] - (ends_on_declaration ? 1 : 0),
                       range.bytes, static_cast<int>(range.use),
                       texts(range.value == kNone ? "scratch" : program.label(range.value))});
  }
  return {{"ops", ops},
          {"lives", lives},
          {"peak", stats.memory.peak},
          {"resident", stats.memory.resident()},
          {"total", stats.memory.total()},
          {"on_gpu",
           {stats.memory.parameters, stats.memory.gradients, stats.memory.state,
            stats.memory.peak - stats.memory.gradients + stats.memory.data}},
          {"on_host",
           {stats.memory.streamed_parameters, stats.memory.streamed_gradients, stats.memory.streamed_state,
            stats.memory.host_peak}},
          {"link", stats.cost.link_bytes},
          {"seconds", stats.cost.seconds}};
}

}  // namespace

std::string report_html(const DiffReport& report, const std::string& title,
                        const std::vector<CurvePoint>& curve) {
  constexpr std::size_t kMostRows = 40;
  Texts texts;
  Json data = {
      {"title", title},
      {"steps", {step_json(report.a, report.before, texts), step_json(report.b, report.after, texts)}},
      {"budget", report.budget ? Json(*report.budget) : Json()},
      {"failures", report.failures},
      {"warnings", report.caveats()},
      {"gpu", report.after.hardware},
      {"sizes", report.after.dims},
      {"curve", Json::array()},
      {"layers", Json::array()},
      {"proof", proof_text(report.diff.proof)}};
  for (const std::string& warning : report.warnings) data["warnings"].push_back(warning);
  for (const CurvePoint point : curve) data["curve"].push_back({point.peak, point.seconds});
  for (const ChangeGroup& group : group_changes(report, kMostRows))
    data["layers"].push_back({{"scope", group.scope},
                              {"instances", group.instances},
                              {"change", name_of(group.kind)},
                              {"ops", group.ops},
                              {"bytes", group.bytes},
                              {"seconds", group.seconds},
                              {"types", group.op_types},
                              {"detail", group.detail}});
  data["exchange"] = Json::parse(stats_json(report.b, report.after))["exchange"];
  data["texts"] = texts.all;

  std::string json;  // in a script element, only `<` could end the data early
  for (const char c : data.dump(-1, ' ', true, Json::error_handler_t::replace))
    json += c == '<' ? "\\u003c" : std::string(1, c);
  constexpr std::string_view kPlace = "@DATA@";
  return std::string(kPage).replace(kPage.find(kPlace), kPlace.size(), json);
}

}  // namespace graphopt
