// Scripts rely on these keys: add to them, but never rename or remove one.

#include <cmath>

#include <nlohmann/json.hpp>

#include "analysis/phases.hpp"
#include "ir/profile.hpp"
#include "report/diff_report.hpp"
#include "report/parsed_pass.hpp"
#include "report/report.hpp"
#include "report/run_report.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using Json = nlohmann::ordered_json;

// A selector on the command line need not be UTF-8, and messages quote it.
std::string dump(const Json& json, int indent = 2) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }
Json op_or_null(OpId op) { return op == kNone ? Json() : Json(op); }

Json to_json(const Traffic& traffic) {
  const auto if_compressed = [&](auto figure) { return traffic.selected_bytes > 0 ? Json(figure) : Json(); };
  Json scaling = Json::array();
  for (const auto [ranks, dense, gathered] : traffic.scaling)
    scaling.push_back(
        {{"ranks", ranks}, {"dense_seconds", dense}, {"gathered_seconds", if_compressed(gathered)}});
  return {{"ranks", traffic.ranks > 0 ? Json(traffic.ranks) : Json()},
          {"dense_bytes", traffic.dense_bytes},
          {"collectives", traffic.collectives},
          {"stage_bytes", traffic.stage_bytes},
          {"compressed_bytes", if_compressed(traffic.compressed_bytes)},
          {"selected_bytes", if_compressed(traffic.selected_bytes)},
          {"skipped_bytes", if_compressed(traffic.skipped_bytes)},
          {"added_state_bytes", traffic.added_state_bytes},
          {"break_even_ranks", if_compressed(traffic.break_even_ranks)},
          {"break_even_bytes_per_second", if_compressed(traffic.break_even_bytes_per_second)},
          {"compression", if_compressed(traffic.compression())},
          {"scaling", scaling}};
}

Json to_json(const std::vector<Polynomial>& sums) {
  Json json = Json::array();
  for (const Polynomial& sum : sums) {
    Json& terms = json.emplace_back(Json::array());
    for (const auto& [symbols, coefficient] : sum.terms()) {
      const bool is_whole = coefficient == std::floor(coefficient) && std::abs(coefficient) < 0x1p63;
      if (coefficient != 0)
        terms.push_back(Json::array(
            {is_whole ? Json(static_cast<std::int64_t>(coefficient)) : Json(coefficient), symbols}));
    }
  }
  return json;
}

Json to_json(const PeakFormulas& formulas) {
  Json json;
  for (std::size_t gpu = 0; gpu < formulas.by_gpu.size(); ++gpu)
    json[std::to_string(gpu)] = to_json(formulas.by_gpu[gpu]);
  json["total"] = to_json(formulas.total);
  return json;
}

Json to_json(const Failure& failure) {
  std::string items;
  for (const std::string& item : failure.error.items()) items += "\n  " + item;
  Json json = {{"status", failure.status},
               {"message", failure.error.what() + items},
               {"reason", failure.error.reason() + items}};
  if (const std::optional<Shortfall>& shortfall = failure.error.shortfall()) {
    json["lowest_peak_bytes"] = shortfall->lowest_peak;
    json["cause"] = shortfall->cause;
    if (shortfall->allowance) json["allowance_bytes"] = *shortfall->allowance;
  }
  return json;
}

Json option_json(const AttributeValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag;
  if (const auto* count = std::get_if<std::int64_t>(&value)) return *count;
  if (const auto* number = std::get_if<double>(&value)) return *number;
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  Json json;
  if (const auto* members = std::get_if<AttributeDict>(&value)) {
    for (const Attribute& member : *members) json[member.name] = option_json(member.value);
  } else {
    for (const AttributeValue& item : value.items()) json.push_back(option_json(item));
  }
  return json;
}

Json to_json(const Stats& stats) {
  const Memory& memory = stats.memory;
  Json json = {
      {"peak_bytes", memory.peak},
      {"peak_op", op_or_null(memory.peak_op)},
      {"at_peak",
       {{"activations", memory.activations},
        {"recomputed", memory.recomputed},
        {"gradients", memory.gradients},
        {"temporaries", memory.temporaries}}},
      {"scratch_bytes", memory.scratch},
      {"total_bytes", memory.total()},
      {"host_peak_bytes", memory.host_peak},
      {"resident_bytes", {{"parameters", memory.parameters}, {"state", memory.state}, {"data", memory.data}}},
      {"streamed_bytes",
       {{"parameters", memory.streamed_parameters},
        {"gradients", memory.streamed_gradients},
        {"state", memory.streamed_state}}},
      {"seconds", stats.cost.seconds},
      {"hardware", text_or_null(stats.hardware)},
      {"flops", stats.cost.flops},
      {"traffic_bytes",
       {{"memory", stats.cost.memory_bytes},
        {"link", stats.cost.link_bytes},
        {"collectives", stats.cost.collective_bytes}}},
      {"exchange", stats.exchange ? to_json(*stats.exchange) : Json()},
      {"ops",
       {{"total", stats.ops},
        {"forward", stats.in_phase[0]},
        {"backward", stats.in_phase[1]},
        {"update", stats.in_phase[2]}}},
      {"unapplied_segments", stats.unapplied_segments},
      {"dims", stats.dims},
      {"unbound_dims", stats.unbound},
      {"unbounded_ops", stats.unbounded},
      {"unknown_ops", stats.unknown_ops}};
  if (stats.late_peak) json["late_peak_bytes"] = *stats.late_peak;
  if (stats.peak_formulas) json["peak_formulas"] = to_json(*stats.peak_formulas);
  return json;
}

Json to_json(const check::Proof& proof) {
  return {{"verdict", name_of(proof.verdict)},
          {"divergence", text_or_null(proof.divergence)},
          {"outputs", proof.outputs},
          {"states", proof.states},
          {"different_outputs", proof.different_outputs},
          {"different_states", proof.different_states},
          {"dropped_asserts", proof.dropped_asserts},
          {"only_updates_differ", proof.only_updates_differ},
          {"assumed", proof.assumed},
          {"assumes", proof.assumes},
          {"tiled_ops", proof.tiled_ops}};
}

Json to_json(const std::vector<Remark>& decisions) {
  Json json = Json::array();
  for (const Remark& each : decisions)
    json.push_back({{"subject", each.subject}, {"action", each.action}, {"detail", each.detail}});
  return json;
}

Json to_json(const PassReport& pass) {
  Json curve = Json::array();
  for (const CurvePoint point : pass.log.curve)
    curve.push_back({{"peak_bytes", point.peak}, {"seconds", point.seconds}});
  Json modules = Json::array();
  for (const auto& [scope, instances, values, bytes, largest] : decisions_by_module(pass.log.explanations))
    modules.push_back({{"scope", scope},
                       {"instances", instances},
                       {"action", largest->action},
                       {"values", values},
                       {"bytes", bytes},
                       {"detail", largest->detail}});
  return {{"name", pass.name},
          {"changed", pass.changed},
          {"peak_bytes", pass.after.memory.peak},
          {"seconds", pass.after.cost.seconds},
          {"notes", pass.log.notes},
          {"warnings", pass.log.warnings},
          {"counts", pass.log.counts},
          {"figures", pass.log.figures},
          {"decisions", to_json(pass.log.decisions)},
          {"explanations", to_json(pass.log.explanations)},
          {"modules", modules},
          {"curve", curve},
          {"proof", pass.proof ? to_json(*pass.proof) : Json()}};
}

Json value_json(const Program& program, ValueId value) {
  const std::string& type = program.types.text(program.values[value].type);
  const std::string& bound = program.types.text(program.values[value].sized);
  Json json = {{"name", program.label(value)}, {"type", type}, {"bytes", program.bytes_of(value)}};
  if (bound != type) json["bound_type"] = bound;
  return json;
}

Json op_json(const Program& program, OpId id, Phase phase) {
  const Op& op = program.ops[id];
  Json json = {{"index", id},
               {"op", op.name},
               {"in", Json::array()},
               {"out", Json::array()},
               {"phase", name_of(phase)},
               {"scope", op.metadata.scope},
               {"recomputed", op.metadata.recomputed}};
  for (const ValueId operand : op.operands)
    json["in"].push_back(operand == kNone ? Json() : Json(program.label(operand)));
  for (const ValueId result : op.results) json["out"].push_back(value_json(program, result));
  return json;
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

std::string stats_json(const Program& program, const Stats& stats, const Breakdown& breakdown) {
  Json json = {{"format", name_of(program.envelope.format)}, {"version", program.envelope.version}};
  json.update(to_json(stats));
  json["peak_scopes"] = json["largest_values"] = Json::array();
  for (const auto& [name, instances, bytes, by_use] : breakdown.scopes) {
    Json& entry =
        json["peak_scopes"].emplace_back(Json{{"scope", name}, {"instances", instances}, {"bytes", bytes}});
    for (std::size_t use = 0; use < by_use.size(); ++use)
      entry[std::string(name_of(static_cast<MemoryUse>(use)))] = by_use.at(use);
  }
  for (std::size_t i = 0; i < breakdown.largest.size(); ++i) {
    const LiveRange& range = breakdown.largest[i];
    const Op& op = program.ops[range.defined_at];
    json["largest_values"]
        .emplace_back(value_json(program, range.value))
        .update({{"bytes", range.bytes},
                 {"kind", name_of(range.use)},
                 {"op", op.name},
                 {"index", range.defined_at},
                 {"scope", breakdown.scope_of_largest[i]},
                 {"source", op.metadata.source}});
  }
  return dump(json) + '\n';
}

std::string proof_json(const check::Proof& proof, bool accepted) {
  Json json = to_json(proof);
  json["accepted"] = accepted;
  return dump(json) + '\n';
}

std::string failure_json(const Failure& failure) { return dump({{"error", to_json(failure)}}) + '\n'; }

std::string pipeline_json(const std::vector<ParsedPass>& passes) {
  Json json = Json::array();
  for (const ParsedPass& pass : passes) {
    Json& entry =
        json.emplace_back(Json{{"name", pass.name}, {"options", Json::object()}, {"text", Json::object()}});
    for (const auto& [name, value, text] : pass.options) {
      entry["options"][name] = option_json(value);
      entry["text"][name] = text;
    }
  }
  return dump({{"passes", json}}) + '\n';
}

std::string rewrite_json(const RewriteReport& report, const std::optional<Failure>& failure) {
  Json json = {{"before", to_json(report.before)},
               {"after", to_json(report.after)},
               {"passes", Json::array()},
               {"order", text_or_null(report.order_advice)}};
  for (const PassReport& pass : report.passes) json["passes"].push_back(to_json(pass));
  if (failure) json["error"] = to_json(*failure);
  return dump(json) + '\n';
}

std::string diff_json(const DiffReport& report) {
  constexpr std::size_t kMostGroups = 200;
  const diff::Diff& diff = report.diff;
  Json json = {{"different", diff.is_different()}, {"reordered", diff.is_reordered},
               {"before", to_json(report.before)}, {"after", to_json(report.after)},
               {"proof", to_json(diff.proof)},     {"others", diff.others},
               {"groups", Json::array()},          {"ops", Json::array()}};
  json["exceeded_limits"] = report.failures;
  std::vector<ChangeGroup> groups = group_changes(report, kMostGroups);
  std::ranges::stable_sort(groups, {}, &ChangeGroup::kind);
  for (const ChangeGroup& group : groups)
    json["groups"].push_back({{"change", name_of(group.kind)},
                              {"scope", group.scope},
                              {"instances", group.instances},
                              {"ops", group.ops},
                              {"bytes", group.bytes},
                              {"seconds", group.seconds}});
  for (const auto& [kind, in_a, in_b, is_helper, scope, detail] : diff.ops) {
    if (kind == diff::ChangeKind::Same) continue;
    json["ops"].push_back({{"change", name_of(kind)},
                           {"op", in_b == kNone ? report.a.ops[in_a].name : report.b.ops[in_b].name},
                           {"a", op_or_null(in_a)},
                           {"b", op_or_null(in_b)},
                           {"scope", scope},
                           {"helper", is_helper},
                           {"detail", detail}});
  }
  return dump(json) + '\n';
}

std::string passes_json(const std::vector<PassHelp>& passes) {
  Json json = Json::array();
  for (const PassHelp& pass : passes) {
    Json options = Json::array();
    for (const auto& [name, value, fallback, help] : pass.options) {
      options.push_back(
          {{"name", name}, {"value", value}, {"default", text_or_null(fallback)}, {"help", help}});
    }
    json.push_back({{"name", pass.name}, {"summary", pass.summary}, {"options", options}});
  }
  return dump(json) + '\n';
}

std::string program_json(const Program& program) {
  Json inputs = Json::array();
  Json outputs = Json::array();
  for (const ValueId input : program.inputs)
    inputs.emplace_back(value_json(program, input))["kind"] = name_of(program.values[input].origin);
  for (const Output& output : program.outputs)
    outputs.push_back({{"name", output.name}, {"value", program.label(output.value)}});
  const Phases phases = infer_phases(program);
  std::string ops;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (program.ops[id].is_declaration()) continue;
    ops += (ops.empty() ? "\n  " : ",\n  ") + dump(op_json(program, id, phases.of_op[id]), -1);
  }
  return "{\"inputs\": " + dump(inputs, -1) + ",\n \"ops\": [" + ops +
         "],\n \"outputs\": " + dump(outputs, -1) + "}\n";
}

std::string runs_json(const std::vector<RunReport>& runs, const std::optional<RunVerdict>& verdict) {
  Json json = runs.size() == 1 ? to_json(runs[0]) : Json{{"a", to_json(runs[0])}, {"b", to_json(runs[1])}};
  if (verdict) {
    const runtime::Comparison& comparison = verdict->comparison;
    const bool is_equal = verdict->verdict() == check::Verdict::Proved;
    json.update({{"verdict", is_equal ? "equal" : name_of(verdict->verdict())},
                 {"accepted", is_equal},
                 {"compared", comparison.compared},
                 {"tolerance", verdict->tolerance},
                 {"largest_error", comparison.largest_error},
                 {"divergence", text_or_null(comparison.first_difference)},
                 {"first_value", text_or_null(verdict->first_value)},
                 {"different", comparison.different},
                 {"not_finite", comparison.not_finite}});
  }
  return dump(json) + '\n';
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
