// Scripts rely on the JSON keys: add to them, but never rename or remove one.

#include "report/run_report.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "ir/profile.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using Json = nlohmann::ordered_json;

double median(std::vector<double> numbers) {
  std::ranges::sort(numbers);
  return numbers[(numbers.size() - 1) / 2];
}

std::string_view word_for(const RunVerdict& verdict) {
  return verdict.verdict() == check::Verdict::Proved ? "equal" : name_of(verdict.verdict());
}

std::string run_text(const RunReport& run) {
  const runtime::Footprint& memory = run.footprint;
  std::string text = fmt::format("device         {}\nsteps          {}, of {} at the median\n", run.device,
                                 run.step_seconds.size(), format_seconds(median(run.step_seconds)));
  text += fmt::format("arena          {} at its high-water mark; {} predicted\n", format_bytes(memory.arena),
                      format_bytes(run.predicted_peak));
  text += fmt::format("beside it      {} scratch, {} resident; {} in all\n", format_bytes(memory.scratch),
                      format_bytes(memory.resident), format_bytes(memory.on_device()));
  if (memory.host > 0) text += fmt::format("host memory    {}\n", format_bytes(memory.host));
  if (run.ranks > 1)
    text += fmt::format("ranks          {}; rank 0 sent {} in the first step and {} in the last\n", run.ranks,
                        format_bytes(run.step_bytes_sent.front()), format_bytes(run.step_bytes_sent.back()));
  if (run.made_up_inputs > 0)
    text += fmt::format("made up        {}\n", count_of(run.made_up_inputs, "input"));
  for (std::size_t i = 0; i < std::min<std::size_t>(run.scalars.size(), 4); ++i) {
    const auto& [name, values] = run.scalars[i];
    text += line_of("{:<14} {:.7g}{}", name, values.front(),
                    values.size() > 1 ? fmt::format(" -> {:.7g}", values.back()) : "");
  }
  return text;
}

std::string verdict_text(const RunVerdict& verdict) {
  const runtime::Comparison& comparison = verdict.comparison;
  if (verdict.verdict() == check::Verdict::Unknown)
    return line_of(
        "unknown: the results agree, but a comparison of NaNs proves nothing, and there are NaNs or only "
        "infinities in {}",
        join_some(comparison.not_finite));
  if (verdict.verdict() == check::Verdict::Proved) {
    return fmt::format("equal: {} {}\n", count_of(comparison.compared, "tensor"),
                       verdict.tolerance == 0 ? "bit for bit"
                                              : fmt::format("within {:g}; the largest error is {:.2g}",
                                                            verdict.tolerance, comparison.largest_error));
  }
  return line_of("different: {}", comparison.first_difference) +
         (verdict.first_value.empty() ? ""
                                      : line_of("the first value to differ is {}", verdict.first_value)) +
         line_of("{} of {} differ: {}", comparison.different.size(), count_of(comparison.compared, "tensor"),
                 join_some(comparison.different));
}

Json to_json(const RunReport& run) {
  Json scalars = Json::object();
  for (const auto& [name, values] : run.scalars) scalars[name] = values;
  return {{"device", run.device},
          {"predicted_peak_bytes", run.predicted_peak},
          {"arena_bytes", run.footprint.arena},
          {"scratch_bytes", run.footprint.scratch},
          {"resident_bytes", run.footprint.resident},
          {"device_bytes", run.footprint.on_device()},
          {"host_bytes", run.footprint.host},
          {"made_up_inputs", run.made_up_inputs},
          {"ranks", run.ranks},
          {"step_seconds", run.step_seconds},
          {"step_bytes_sent", run.step_bytes_sent},
          {"scalar_outputs", scalars}};
}

}  // namespace

std::string runs_text(const std::vector<RunReport>& runs, const std::optional<RunVerdict>& verdict) {
  std::string text;
  for (std::size_t i = 0; i < runs.size(); ++i)
    text += (runs.size() == 1 ? "" : fmt::format("{}:\n", "AB"[i])) + run_text(runs[i]);
  return verdict ? text + verdict_text(*verdict) : text;
}

std::string runs_json(const std::vector<RunReport>& runs, const std::optional<RunVerdict>& verdict) {
  Json json = runs.size() == 1 ? to_json(runs[0]) : Json{{"a", to_json(runs[0])}, {"b", to_json(runs[1])}};
  if (verdict) {
    const runtime::Comparison& comparison = verdict->comparison;
    const auto text_or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
    json.update({{"verdict", word_for(*verdict)},
                 {"accepted", verdict->verdict() == check::Verdict::Proved},
                 {"compared", comparison.compared},
                 {"tolerance", verdict->tolerance},
                 {"largest_error", comparison.largest_error},
                 {"divergence", text_or_null(comparison.first_difference)},
                 {"first_value", text_or_null(verdict->first_value)},
                 {"different", comparison.different},
                 {"not_finite", comparison.not_finite}});
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string profile_json(const Program& program, const std::vector<runtime::OpTime>& times) {
  std::map<Json, std::vector<double>> by_kind;
  for (const runtime::OpTime& time : times) {
    const Op& op = program.ops[time.op];
    by_kind[{{"op", op.name},
             {"in", profile_types(program, op.operands)},
             {"out", profile_types(program, op.results)}}]
        .push_back(time.seconds);
  }
  std::vector<std::string> lines;
  for (const auto& [kind, seconds] : by_kind) {
    Json line = kind;
    line["seconds"] = std::max(0.0, median(seconds));
    lines.push_back(line.dump());
  }
  return fmt::format("{{\"format\": \"graphopt-profile\", \"version\": 1,\n \"ops\": [\n  {}\n ]}}\n",
                     join(lines, ",\n  "));
}

std::string trace_json(const Program& program, const std::vector<runtime::OpTime>& times) {
  Json events = Json::array();
  for (const int queue : {0, 1})
    events.push_back({{"name", "thread_name"},
                      {"ph", "M"},
                      {"pid", 0},
                      {"tid", queue},
                      {"args", {{"name", queue == 0 ? "compute" : "copies"}}}});
  for (const runtime::OpTime& time : times) {
    const Op& op = program.ops[time.op];
    events.push_back(
        {{"name", op.name},
         {"ph", "X"},
         {"pid", 0},
         {"tid", static_cast<int>(time.queue)},
         {"ts", time.start * 1e6},
         {"dur", time.seconds * 1e6},
         {"args", {{"op", time.op}, {"scope", op.metadata.scope}, {"recomputed", op.metadata.recomputed}}}});
  }
  return Json{{"traceEvents", events}}.dump() + '\n';
}

}  // namespace graphopt
