// Chooses seeds, and among the regions that grow from them.

#include "frameworks/decompositions.hpp"
#include "frameworks/named_lengths.hpp"
#include "support/error.hpp"
#include "tiling/tiling.hpp"

namespace graphopt::tiling {
namespace {

using Values = std::vector<ValueId>;

Program prepare_for_tiling(const Program& program, bool draws_masks_apart) {
  return decompose_for_tiling(
      lacks_names(program) ? name_lengths(program, find_equal_lengths(program)) : program, draws_masks_apart);
}

/// The temporaries by type and GPU, the largest first. Repeated layers have values of one type, and so share
/// a region.
std::vector<Values> group_by_type(const Dataflow& flow) {
  const Program& program = flow.program;
  std::map<std::tuple<std::int64_t, std::string_view, Gpu>, Values> by_type;
  for (const Op& op : program.ops) {
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId value = op.results[slot];
      if (op.facts.viewed_by(slot) == kNone && !program.values[value].is_input() &&
          !flow.is_returned[value] && program.type_of(value).is_tensor() &&
          flow.rule(flow.producers[value]) != nullptr)
        by_type[{-program.device_bytes_of(value), program.types.text(program.values[value].type),
                 program.values[value].gpu}]
            .push_back(value);
    }
  }
  std::vector<Values> groups;
  for (auto& [type, values] : by_type) groups.push_back(std::move(values));
  return groups;
}

bool pays(const Region& region) { return region.most_tiles > 1 && region.inner_bytes > region.joined_bytes; }

/// The one that can save more. Between two that save about as much, the one that moves fewer bytes in 8
/// tiles.
bool is_better(const Region& a, const Region& b) {
  const auto saving = [](const Region& region) {
    return region.inner_bytes * (1 - 1 / static_cast<double>(std::min<std::int64_t>(region.most_tiles, 16)));
  };
  const auto traffic = [](const Region& region) {
    return 2 * (region.joined_bytes + region.sliced_bytes) + 8 * 5 * region.summed_bytes;
  };
  if (std::abs(saving(a) - saving(b)) > 0.1 * std::max(saving(a), saving(b))) return saving(a) > saving(b);
  return traffic(a) < traffic(b);
}

std::optional<Region> best_region(const Dataflow& flow, const Values& values, const std::vector<Cut>& cuts,
                                  const std::vector<bool>& taken) {
  const std::int64_t least_elements = (flow.program.sized_type_of(values[0]).elements() + 1) / 2;
  std::optional<Region> best;
  for (const Cut& cut : cuts) {
    Region region = grow_region(flow, {values, cut, least_elements}, taken);
    if (region.members > 0 && region.most_tiles > 1 && (!best || is_better(region, *best)))
      best = std::move(region);
  }
  return best;
}

/// Makes `region` the first one, with its gradients taken early if that leaves it a single loop.
void start_with(Region region, const Values& kept_whole, Tileable& tileable) {
  auto early = region.is_one_loop_deep ? std::nullopt : take_gradients_early(tileable.flow, region);
  if (early) {
    Dataflow flow(std::move(early->first), kept_whole);
    Region joint = grow_region(flow, early->second, std::vector<bool>(flow.program.ops.size()));
    if (joint.is_one_loop_deep && joint.most_tiles > 1 && joint.inner_bytes >= region.inner_bytes * 0.9) {
      tileable.flow = std::move(flow);
      tileable.has_early_gradients = true;
      region = std::move(joint);
    }
  }
  tileable.regions.push_back(std::move(region));
}

}  // namespace

Tileable find_regions(const Program& program, const Values& kept_whole) {
  const std::size_t most_regions = 4 * program.gpu_count();
  const std::size_t most_tries = 10 * program.gpu_count();
  Tileable tileable{{prepare_for_tiling(program, false), kept_whole}};
  const Dataflow& flow = tileable.flow;
  std::vector<Values> groups = group_by_type(flow);
  std::vector<bool> taken(flow.program.ops.size());
  std::size_t tries = 0;
  for (std::size_t i = 0; i < groups.size() && tries < most_tries && tileable.regions.size() < most_regions;
       ++i) {
    Values values = groups[i];
    std::erase_if(values, [&](ValueId value) {
      return flow.producers[value] == kNone || taken[flow.producers[value]];
    });
    if (values.empty() || program.ignored_gpus[flow.program.values[values[0]].gpu]) continue;
    ++tries;
    std::optional<Region> region = best_region(flow, values, cuts_of(flow, values[0]), taken);
    if (!region || !pays(*region)) continue;
    if (tileable.regions.empty()) {
      start_with(std::move(*region), kept_whole, tileable);
      taken = tileable.regions[0].is_member;
      continue;
    }
    for (OpId id = 0; id < taken.size(); ++id) taken[id] = taken[id] || region->is_member[id];
    tileable.regions.push_back(std::move(*region));
  }
  return tileable;
}

Tileable find_micro_batches(const Program& program, const Values& kept_whole) {
  Tileable tileable{.flow = {prepare_for_tiling(program, true), kept_whole}, .is_batch = true};
  const Program& source = tileable.flow.program;
  // The largest input that is data and has rows tells the batch. Whatever is no larger than the labels, such
  // as their count, can be worked out ahead of the loop.
  Values data;
  std::ranges::copy_if(source.inputs, std::back_inserter(data), [&](ValueId input) {
    return source.values[input].origin == Origin::Data &&
           !shape_of(source.type_of(input)).value_or(Shape()).empty();
  });
  if (data.empty() || program.gpu_count() > 1) return tileable;
  const auto rows = [&](ValueId input) { return shape_of(source.type_of(input)).value_or(Shape()).at(0); };
  const ValueId largest = std::ranges::max(data, {}, [&](ValueId input) { return source.bytes_of(input); });
  const Extent batch = rows(largest);
  const auto is_flattened = [&](ValueId input) {
    return source.bytes_of(input) == source.bytes_of(largest) &&
           locate(shape_of(source.type_of(input)).value_or(Shape()), {{}, batch});
  };
  std::erase_if(data, [&](ValueId input) { return rows(input) != batch && !is_flattened(input); });
  std::int64_t labels = kMostBytes;
  for (const ValueId input : source.inputs) {  // the caller's loss may have labels that no model's call had
    const Shape shape = shape_of(source.type_of(input)).value_or(Shape());
    const bool has_rows = std::ranges::count(data, input) > 0 || (!shape.empty() && shape[0] == batch);
    if (has_rows && source.is_on_device(input) && !is_float(source.type_of(input).element))
      labels = std::min(labels, source.sized_type_of(input).elements());
  }
  if (batch.is_one()) return tileable;
  const Seed seed{data, {{}, batch}, labels == kMostBytes ? 2 : 2 * labels};
  Region region = grow_region(tileable.flow, seed, std::vector<bool>(source.ops.size()));
  if (!pays(region) || region.max_offset > 0) return tileable;  // a slice along the batch mixes examples
  start_with(std::move(region), kept_whole, tileable);
  if (!tileable.regions[0].is_one_loop_deep) tileable.regions.clear();
  return tileable;
}

Tileable find_region_around(const Program& program, const Values& values, std::optional<std::int64_t> axis) {
  Tileable tileable{{prepare_for_tiling(program, false), {}}};
  const Dataflow& flow = tileable.flow;
  const auto bytes = [&](ValueId value) { return flow.program.bytes_of(value); };
  const ValueId largest = std::ranges::max(values, {}, bytes);
  const Type& type = flow.program.type_of(largest);
  Values alike;
  std::ranges::copy_if(values, std::back_inserter(alike), [&](ValueId value) {
    return to_string(flow.program.type_of(value)) == to_string(type) &&
           flow.program.values[value].gpu == flow.program.values[largest].gpu;
  });
  std::vector<Cut> cuts = cuts_of(flow, largest);
  if (axis) {
    const Shape shape = shape_of(type).value_or(Shape());
    if (!shape_of(type)) return tileable;
    if (*axis >= std::ssize(shape))
      fail("axis: {} is {}, which has no axis {}", flow.program.label(largest), to_string(type), *axis);
    const auto at = static_cast<std::size_t>(*axis);
    cuts = {{extent_before(shape, at), shape[at]}};
  }
  auto region = best_region(flow, alike, cuts, std::vector<bool>(flow.program.ops.size()));
  const OpId producer = flow.producers[largest];
  if (region && (flow.program.values[largest].is_input() || flow.is_fill(producer) ||
                 (producer != kNone && !region->positions[producer].empty())))
    start_with(std::move(*region), {}, tileable);
  return tileable;
}

}  // namespace graphopt::tiling
