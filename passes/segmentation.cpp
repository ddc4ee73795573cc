#include "passes/segmentation.hpp"

#include <set>

#include "analysis/scopes.hpp"
#include "analysis/selector.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

// The forward values that the backward pass depends on, which are those that lead to the loss.
std::vector<bool> find_loss_path(const Program& program, OpId backward_begin) {
  std::vector<bool> on_path(program.values.size());
  for (OpId id = program.op_count(); id-- > 0;) {
    const Op& op = program.ops[id];
    const bool counts = id >= backward_begin ||
                        std::ranges::any_of(op.results, [&](ValueId result) { return on_path[result]; });
    if (counts && !op.is_declaration())
      op.for_each_use([&](Slot /*slot*/, ValueId value) { on_path[value] = true; });
  }
  return on_path;
}

Segmentation by_checkpoints(Rescheduling& job) {
  const Program& program = job.program();
  const OpId backward_begin = job.problem().backward_begin;
  const std::vector<bool> on_path = find_loss_path(program, backward_begin);
  const std::vector<OpId> producers = program.producers();
  Segmentation division;
  std::set<ValueId> seen;
  std::set<OpId> ends;
  std::vector<std::string> repeated;
  std::vector<std::string> useless;
  for (const std::string& selector : job.options().list("checkpoints")) {
    for (const ValueId value :
         within("checkpoints", [&] { return select(program, selector, backward_begin); }).results) {
      const bool is_input = program.values[value].is_input();
      if (!seen.insert(value).second) {
        repeated.push_back(program.label(value));
      } else if (!on_path[value] || (!is_input && producers[value] >= backward_begin)) {
        useless.push_back(program.label(value));
      } else if (!is_input) {
        division.checkpoints.push_back(value);
        if (!job.problem().is_small_constant(value)) ends.insert(producers[value] + 1);
      }
    }
  }
  if (!repeated.empty())
    job.log().warnings.push_back("checkpoints given more than once: " + join_some(repeated));
  if (!useless.empty())
    job.log().warnings.push_back("checkpoints ignored, as they do not lead to the loss: " +
                                 join_some(useless));
  for (const OpId end : ends)
    division.segments.push_back({division.segments.empty() ? 0 : division.segments.back().end, end});
  division.method = "by " + count_of(ends.size(), "checkpoint");
  return division;
}

// A segment spans from its first marked op to its last.
std::vector<plan::Segment> find_marked_segments(const Program& program, OpId backward_begin) {
  std::vector<plan::Segment> segments;
  std::set<std::int64_t> seen;
  std::optional<std::int64_t> open;
  for (OpId id = 0; id < backward_begin; ++id) {
    const std::optional<std::int64_t> mark = program.ops[id].metadata.segment;
    if (!mark || program.ops[id].is_declaration()) continue;
    if (mark != open) {
      if (!seen.insert(*mark).second)
        fail("{}: it is marked for segment {}, but another segment has begun since", program.place(id),
             *mark);
      segments.push_back({id, id});
      open = mark;
    }
    segments.back().end = id + 1;
  }
  std::erase_if(segments, [](plan::Segment segment) { return segment.end - segment.begin < 2; });
  return segments;
}

std::vector<OpRange> require_calls(const Rescheduling& job, const std::string& option, std::string glob) {
  if (glob.starts_with("scope:")) glob.erase(0, glob.find(':') + 1);
  std::vector<OpRange> calls = find_module_calls(job.program(), glob, job.problem().backward_begin);
  if (calls.empty())
    fail("{}: '{}' matches the scope of no forward op; `graphopt print` lists the scopes{}", option, glob,
         suggestion(glob, selectable_names(job.program())));
  return calls;
}

Segmentation by_selected_segments(const Rescheduling& job) {
  Segmentation division{.method = "as selected"};
  for (const std::string& glob : job.options().list("segments")) {
    if (glob == "marked") {
      const auto marked = find_marked_segments(job.program(), job.problem().backward_begin);
      if (marked.empty()) fail("segments: the program has no marked segment of more than one op");
      division.segments.insert(division.segments.end(), marked.begin(), marked.end());
      continue;
    }
    for (const OpRange call : require_calls(job, "segments", glob))
      division.segments.push_back({call.begin, call.end});
  }
  std::ranges::sort(division.segments, {},
                    [](plan::Segment segment) { return std::pair(segment.begin, segment.end); });
  division.segments.erase(std::unique(division.segments.begin(), division.segments.end()),
                          division.segments.end());
  const auto overlap = std::ranges::adjacent_find(
      division.segments, [](plan::Segment a, plan::Segment b) { return a.end > b.begin; });
  if (overlap != division.segments.end())
    fail("segments: {} is in two of them", job.program().place(std::next(overlap)->begin));
  return division;
}

Segmentation by_layers(const Rescheduling& job) {
  const Options& options = job.options();
  const auto every = static_cast<std::size_t>(options.given("every") ? options.count("every") : 1);
  if (every == 0) fail("every: it must be at least 1");
  const std::vector<OpRange> layers = options.given("layers")
                                          ? require_calls(job, "layers", options.text("layers"))
                                          : find_layers(job.program(), job.problem().backward_begin);
  if (layers.empty())
    fail(
        "every: the program's scopes show no repeated layer; name them with layers=GLOB, or give "
        "checkpoints");
  Segmentation division{.method =
                            fmt::format("from {} in groups of {}", count_of(layers.size(), "layer"), every)};
  for (std::size_t first = 0; first < layers.size(); first += every) {
    // What lies between two layers, such as an activation, goes with the earlier one.
    const bool is_last = first + every >= layers.size();
    division.segments.push_back(
        {layers[first].begin, is_last ? layers.back().end : layers[first + every].begin});
  }
  return division;
}

}  // namespace

Segmentation divide_forward_pass(Rescheduling& job) {
  const Options& options = job.options();
  const bool has_layers = options.given("every") || options.given("layers");
  const std::vector ways{options.given("checkpoints"), options.given("segments"), has_layers};
  if (std::count(ways.begin(), ways.end(), true) > 1)
    fail("give only one of checkpoints, segments and every");
  if (has_layers) return by_layers(job);
  if (options.given("segments")) return by_selected_segments(job);
  if (!options.given("checkpoints")) {
    auto marked = find_marked_segments(job.program(), job.problem().backward_begin);
    if (!marked.empty()) return {std::move(marked), "as marked in the program"};
  } else if (options.text("checkpoints") != "auto") {
    return by_checkpoints(job);
  }
  require_sizes(job.program());
  return {.segments = plan::find_segments(job.problem()),
          .method = "chosen for the lowest peak",
          .is_automatic = true};
}

}  // namespace graphopt
