// The `tile` pass: one region and a count that the user names.

#include "analysis/phases.hpp"
#include "analysis/selector.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tiling/tiling.hpp"

namespace graphopt::tiling {
namespace {

std::vector<ValueId> select_values(const Program& program, const std::vector<std::string>& selectors) {
  const OpId end = std::max<OpId>(infer_phases(program).backward_begin, 1);
  std::vector<ValueId> values;
  for (const std::string& selector : selectors)
    std::ranges::copy(within("values", [&] { return select(program, selector, end); }).values,
                      std::back_inserter(values));
  std::erase_if(values, [&](ValueId value) { return !program.type_of(value).is_tensor(); });
  if (values.empty() && !selectors.empty()) fail("values: they select no tensor");
  return values;
}

Tileable find_named(const Program& program, const std::vector<ValueId>& values, const TileOptions& options) {
  if (options.batch) return find_micro_batches(program, {});
  return values.empty() ? find_regions(program, {}) : find_region_around(program, values, options.axis);
}

}  // namespace

PassResult run_tile(const Program& program, const TileOptions& options) {
  constexpr std::int64_t kMostOps = 10'000'000;
  if (options.count < 2) fail("count: the value must be at least 2");
  if (options.batch && !options.values.empty()) fail("give only one of batch and values");
  if (options.axis && options.values.empty()) fail("axis: this option goes with values");
  const std::vector<ValueId> values = select_values(program, options.values);
  const auto tileable = std::make_shared<const Tileable>(find_named(program, values, options));
  PassResult result;
  if (tileable->regions.empty() && values.empty()) {
    result.log.notes.emplace_back(options.batch
                                      ? "the step has no batch, or an op that mixes examples or cannot be cut"
                                      : "no region was found that would save memory in tiles");
    return result;
  }
  if (tileable->regions.empty()) {
    const ValueId largest =
        std::ranges::max(values, {}, [&](ValueId value) { return program.bytes_of(value); });
    std::string reason = why_whole(*tileable, largest);
    if (options.axis && tileable->flow.rule(tileable->flow.producers[largest]) != nullptr) reason.clear();
    fail("{} ({}) cannot be tiled{}{}", program.label(largest), to_string(program.type_of(largest)),
         options.axis ? fmt::format(" along axis {}", *options.axis) : "",
         reason.empty() ? "" : ": " + reason);
  }
  const Region& region = tileable->regions[0];
  Tiling tiling{tileable, std::vector<std::int64_t>(tileable->regions.size(), 1)};
  tiling.counts[0] = std::min(options.count, region.most_tiles);
  if (tiling.counts[0] > kMostOps / region.members)
    fail("count: {} tiles of {} would be more than {} ops", tiling.counts[0],
         count_of(static_cast<std::size_t>(region.members), "op"), kMostOps);
  if (tiling.counts[0] < options.count)
    result.log.notes.push_back(fmt::format("the axis allows at most {} tiles", region.most_tiles));
  report_tiling(tiling, result.log);
  result.program = tiling.unroll();
  return result;
}

}  // namespace graphopt::tiling
