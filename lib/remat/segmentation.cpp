#include "remat/segmentation.hpp"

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

Segmentation by_checkpoints(RematContext& context, const std::vector<std::string>& selectors) {
  const Program& program = context.program();
  const OpId backward_begin = context.problem().backward_begin;
  const std::vector<bool> on_path = find_loss_path(program, backward_begin);
  const std::vector<OpId> producers = program.producers();
  Segmentation segmentation;
  std::set<ValueId> seen;
  std::set<OpId> ends;
  std::vector<std::string> repeated;
  std::vector<std::string> useless;
  for (const std::string& selector : selectors) {
    for (const ValueId value :
         within("checkpoints", [&] { return select(program, selector, backward_begin); }).results) {
      const bool is_input = program.values[value].is_input();
      if (!seen.insert(value).second) {
        repeated.push_back(program.label(value));
      } else if (!on_path[value] || (!is_input && producers[value] >= backward_begin)) {
        useless.push_back(program.label(value));
      } else if (!is_input) {
        segmentation.checkpoints.push_back(value);
        if (!context.problem().is_small_constant(value)) ends.insert(producers[value] + 1);
      }
    }
  }
  if (!repeated.empty())
    context.log().warnings.push_back("checkpoints given more than once: " + join_some(repeated));
  if (!useless.empty())
    context.log().warnings.push_back("checkpoints ignored, as they do not lead to the loss: " +
                                     join_some(useless));
  for (const OpId end : ends)
    segmentation.segments.all.push_back(
        {segmentation.segments.all.empty() ? 0 : segmentation.segments.all.back().end, end});
  segmentation.method = "by " + count_of(ends.size(), "checkpoint");
  return segmentation;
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
        fail("{}: the op is marked for segment {}, but another segment has begun since", program.place(id),
             *mark);
      segments.push_back({id, id});
      open = mark;
    }
    segments.back().end = id + 1;
  }
  std::erase_if(segments, [](plan::Segment segment) { return segment.end - segment.begin < 2; });
  return segments;
}

std::vector<OpRange> require_calls(const RematContext& context, const std::string& option, std::string glob) {
  if (glob.starts_with("scope:")) glob.erase(0, glob.find(':') + 1);
  std::vector<OpRange> calls = find_module_calls(context.program(), glob, context.problem().backward_begin);
  if (calls.empty())
    fail("{}: '{}' matches the scope of no forward op; `graphopt print` lists the scopes{}", option, glob,
         suggestion(glob, selectable_names(context.program())));
  return calls;
}

Segmentation by_selected_segments(const RematContext& context, const std::vector<std::string>& globs) {
  Segmentation segmentation{.method = "as selected"};
  std::vector<plan::Segment>& segments = segmentation.segments.all;
  for (const std::string& glob : globs) {
    if (glob == "marked") {
      const auto marked = find_marked_segments(context.program(), context.problem().backward_begin);
      if (marked.empty()) fail("segments: the program has no marked segment of more than one op");
      segments.insert(segments.end(), marked.begin(), marked.end());
      continue;
    }
    std::ranges::copy(require_calls(context, "segments", glob), std::back_inserter(segments));
  }
  std::ranges::sort(segments, {},
                    [](plan::Segment segment) { return std::pair(segment.begin, segment.end); });
  segments.erase(std::unique(segments.begin(), segments.end()), segments.end());
  const auto overlap =
      std::ranges::adjacent_find(segments, [](plan::Segment a, plan::Segment b) { return a.end > b.begin; });
  if (overlap != segments.end())
    fail("segments: {} is in two of them", context.program().place(std::next(overlap)->begin));
  return segmentation;
}

Segmentation by_layers(const RematContext& context, const RecomputeOptions& options) {
  const auto every = static_cast<std::size_t>(options.every.value_or(1));
  if (every == 0) fail("every: the value must be at least 1");
  const std::vector<OpRange> layers = options.layers
                                          ? require_calls(context, "layers", *options.layers)
                                          : find_layers(context.program(), context.problem().backward_begin);
  if (layers.empty())
    fail(
        "every: the program's scopes show no repeated layer; name them with layers=GLOB, or give "
        "checkpoints");
  Segmentation segmentation{
      .method = fmt::format("from {} in groups of {}", count_of(layers.size(), "layer"), every)};
  for (std::size_t first = 0; first < layers.size(); first += every) {
    // What lies between two layers, such as an activation, goes with the earlier one.
    const bool is_last = first + every >= layers.size();
    segmentation.segments.all.push_back(
        {layers[first].begin, is_last ? layers.back().end : layers[first + every].begin});
  }
  return segmentation;
}

}  // namespace

Segmentation divide_forward_pass(RematContext& context, const RecomputeOptions& options) {
  const bool has_layers = options.every || options.layers;
  const std::vector ways{!options.checkpoints.empty(), !options.segments.empty(), has_layers};
  if (std::count(ways.begin(), ways.end(), true) > 1)
    fail("give only one of checkpoints, segments and every");
  if (has_layers) return by_layers(context, options);
  if (!options.segments.empty()) return by_selected_segments(context, options.segments);
  if (options.checkpoints.empty()) {
    auto marked = find_marked_segments(context.program(), context.problem().backward_begin);
    if (!marked.empty()) return {{std::move(marked)}, "as marked in the program"};
  } else if (join(options.checkpoints) != "auto") {
    return by_checkpoints(context, options.checkpoints);
  }
  require_sizes(context.program());
  return {.segments = plan::find_segments(context.problem(), context.graph()),
          .method = "chosen for the lowest peak",
          .is_automatic = true};
}

}  // namespace graphopt
