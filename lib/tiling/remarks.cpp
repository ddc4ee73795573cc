// Says what was tiled, and what stopped it.

#include <set>

#include "analysis/scopes.hpp"
#include "support/text.hpp"
#include "tiling/tiling.hpp"

namespace graphopt::tiling {
namespace {

/// The modules of the core's products, or else of all its ops, with the numbers of repeated layers folded.
std::string name_region(const Program& program, const Region& region) {
  const std::vector<std::string_view> scopes = inherit_scopes(program);
  std::vector<std::string> names;
  for (const bool takes_any : {false, true}) {
    for (OpId id = 0; id < program.op_count(); ++id) {
      const bool counts = region.is_core[id] && (takes_any || program.ops[id].facts.flops > 0);
      const std::string name = counts ? without_numbers(scopes[id]) : "";
      if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
    }
    if (!names.empty()) break;
  }
  return names.empty() ? "the ops around " + program.label(region.seed.values[0]) : join_some(names, 3);
}

std::string describe_cut(const Program& program, ValueId value, const Cut& cut) {
  const Shape shape = shape_of(program.type_of(value)).value_or(Shape());
  const std::size_t axis = locate(shape, cut).value_or(AxisCut()).axis;
  return fmt::format("along {}axis {} of {}",
                     shape.at(axis) == cut.size
                         ? ""
                         : "a dimension of length " + cut.size.formula() + " that is folded into ",
                     axis, to_string(program.type_of(value)));
}

/// An op that reads the value's storage and is no member of `region`, or kNone.
OpId find_whole_reader(const Dataflow& flow, const Region* region, ValueId value) {
  std::set<ValueId> aliases{value};
  for (OpId id = flow.producers[value] + 1; id < flow.program.op_count(); ++id) {
    const Op& op = flow.program.ops[id];
    bool reads = false;
    op.for_each_use([&](Slot /*slot*/, ValueId used) { reads |= aliases.contains(used); });
    if (reads && (flow.is_view(id) || op.facts.kind == OpKind::Pack)) {
      aliases.insert(op.results.begin(), op.results.end());
    } else if (reads && (region == nullptr ? flow.rule(id) == nullptr : !region->is_member[id])) {
      return id;
    }
  }
  return kNone;
}

}  // namespace

void report_tiling(const Tiling& tiling, PassLog& log) {
  const auto& [flow, regions, has_early_gradients, is_batch] = *tiling.tileable;
  for (std::size_t i = 0; i < regions.size(); ++i) {
    const Region& region = regions[i];
    const std::int64_t count = tiling.counts[i];
    if (count == 1) continue;
    const std::string subject = is_batch ? "the whole step" : name_region(flow.program, region);
    std::string detail =
        is_batch ? fmt::format("in {} micro-batches, as no op mixes examples", count)
                 : fmt::format("in {} tiles {}, so that one op holds {} in place of {}", count,
                               describe_cut(flow.program, region.seed.values[0], region.seed.cut),
                               format_bytes(static_cast<std::int64_t>(region.widest_bytes) / count),
                               format_bytes(static_cast<std::int64_t>(region.widest_bytes)));
    if (i == 0 && has_early_gradients)
      detail += "; each tile's gradients are taken at once, and scaled later";
    log.notes.push_back(fmt::format("tiled {} {}", subject, detail));
    log.decisions.push_back({subject, "tiled", detail});
    log.counts["tiled_ops"] += region.members;
    ++log.counts["tiled_regions"];
  }
}

std::optional<std::string> describe_tiles(const Tiling& tiling, ValueId value) {
  const Dataflow& flow = tiling.tileable->flow;
  const OpId producer = value < flow.producers.size() ? flow.producers[value] : kNone;
  for (std::size_t i = 0; flow.rule(producer) != nullptr && i < tiling.counts.size(); ++i) {
    const Region& region = tiling.tileable->regions[i];
    if (tiling.counts[i] == 1 || region.positions[producer].empty()) continue;
    if (const std::optional<Position>& position = region.positions[producer][flow.place_of(value)])
      return fmt::format("the value exists only in {} tiles, {}", tiling.counts[i],
                         describe_cut(flow.program, value, position->cut));
  }
  return std::nullopt;
}

std::string why_whole(const Tileable& tileable, ValueId value) {
  const Dataflow& flow = tileable.flow;
  const OpId producer = value < flow.producers.size() ? flow.producers[value] : kNone;
  if (producer == kNone) return "";
  if (flow.is_returned[value]) return "the program returns the value";
  if (flow.rule(producer) == nullptr)
    return fmt::format("the op cannot be tiled, as {}", flow.obstacles[producer]);
  const auto region =
      std::ranges::find_if(tileable.regions, [&](const Region& each) { return each.is_member[producer]; });
  const bool is_member = region != tileable.regions.end();
  const OpId reader = find_whole_reader(flow, is_member ? &*region : nullptr, value);
  if (reader == kNone) return is_member ? "" : "tiling the ops around the value would save no memory";
  const Op& op = flow.program.ops[reader];
  return fmt::format("{}{} reads the value whole{}", op.name,
                     op.metadata.scope.empty() ? "" : " in " + op.metadata.scope,
                     flow.rule(reader) == nullptr ? ", as " + std::string(flow.obstacles[reader]) : "");
}

}  // namespace graphopt::tiling
