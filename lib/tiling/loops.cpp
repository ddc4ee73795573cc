// `Loops` of region.hpp.

#include <numeric>

#include "tiling/region.hpp"

namespace graphopt::tiling {
namespace {

class EdgeFinder {
 public:
  EdgeFinder(const Dataflow& flow, Loops& loops) : flow_(flow), loops_(loops) {}

  // In reverse, so that it is known by then whether anything reads a view whole.
  void run() {
    for (const Output& output : flow_.program.outputs) loops_.is_needed_whole[output.value] = true;
    for (now_ = flow_.program.op_count(); now_-- > 0;) {
      const Op& op = flow_.program.ops[now_];
      if (const Region* region = loops_.region_of[now_]) {
        read_in_tiles(*region, now_);
        continue;
      }
      const bool is_on_demand = flow_.is_view(now_) || flow_.is_fill(now_) || op.facts.kind == OpKind::Pack;
      loops_.is_skipped[now_] = is_on_demand && std::ranges::none_of(op.results, [&](ValueId result) {
                                  return loops_.is_needed_whole[result];
                                });
      if (loops_.is_skipped[now_]) continue;
      op.for_each_use([&](Slot slot, ValueId value) {
        if (!loops_.takes_stand_in(flow_, op, slot)) read_whole(value);
      });
      follow_effects(now_);
    }
  }

 private:
  void follow_effects(OpId op) {
    for (const OpId earlier : flow_.after[op]) loops_.edges[now_].push_back({earlier});
  }

  void read_whole(ValueId value) {
    loops_.is_needed_whole[value] = true;
    if (flow_.producers[value] != kNone) loops_.edges[now_].push_back({flow_.producers[value]});
  }

  /// `op` is the current member, or a view that it reads.
  void read_in_tiles(const Region& region, OpId op) {
    const TilingRule& rule = *flow_.rule(op);
    follow_effects(op);
    for (TensorIndex place = 0; place < rule.operands; ++place) {
      const ValueId value = rule.values[place];
      const std::optional<Position>& position = region.positions[op][place];
      if (value == kNone || flow_.takes_any_value(rule, place)) continue;
      const TileSource source = position ? tile_source(flow_, region, value, *position) : TileSource::Slice;
      if (source == TileSource::Slice) read_whole(value);
      if (source == TileSource::View) read_in_tiles(region, flow_.producers[value]);
      if (source == TileSource::Tile) loops_.edges[now_].push_back({flow_.producers[value], true});
    }
  }

  const Dataflow& flow_;
  Loops& loops_;
  OpId now_ = 0;
};

void assign_levels(const Program& program, Loops& loops) {
  // A gradient that is an input arrives only when the whole forward pass has ended.
  constexpr std::uint32_t kAfterForward = 1U << 30U;
  std::vector<std::uint32_t>& level = loops.level;
  for (OpId id = 0; id < program.op_count(); ++id) {
    program.ops[id].for_each_use([&](Slot /*slot*/, ValueId value) {
      if (program.values[value].origin == Origin::Gradient) level[id] = kAfterForward;
    });
    for (const auto [from, is_tile] : loops.edges[id])
      level[id] = std::max(level[id], level[from] + (!is_tile && loops.region_of[from] != nullptr ? 1 : 0));
  }
  // A member whose tiles are all that is read of it waits for its first reader's loop.
  std::vector<std::uint32_t> latest(level.size(), kNone);
  for (OpId id = program.op_count(); id-- > 0;) {
    if (loops.region_of[id] != nullptr && latest[id] != kNone) level[id] = std::max(level[id], latest[id]);
    for (const auto [from, is_tile] : loops.edges[id])
      latest[from] = std::min(latest[from], is_tile ? level[id] : 0);
  }
}

void find_leaders(Loops& loops) {
  std::vector<OpId>& leader = loops.leader;
  std::iota(leader.begin(), leader.end(), 0);
  const auto find = [&](OpId op) {
    while (leader[op] != op) op = leader[op] = leader[leader[op]];
    return op;
  };
  for (OpId id = 0; id < leader.size(); ++id) {
    for (const auto [from, is_tile] : loops.edges[id]) {
      if (is_tile && loops.level[from] == loops.level[id]) leader[find(from)] = id;
    }
  }
  for (OpId id = 0; id < leader.size(); ++id) leader[id] = find(id);
}

}  // namespace

TileSource tile_source(const Dataflow& flow, const Region& region, ValueId value, const Position& position) {
  const OpId producer = flow.producers[value];
  if (flow.is_fill(producer)) return TileSource::Fill;
  if (producer == kNone || region.positions[producer].empty()) return TileSource::Slice;
  const Positions& positions = region.positions[producer];
  if (positions[flow.place_of(value)] != position) return TileSource::Slice;
  if (region.is_member[producer]) return TileSource::Tile;
  // The proof knows a tile by the tiles that it is made from, so a view needs one.
  const Slot viewed = flow.program.ops[producer].facts.views[0].operand;
  const bool has_tile =
      positions[viewed] && !flow.is_fill(flow.producers[flow.rule(producer)->values[viewed]]);
  return has_tile ? TileSource::View : TileSource::Slice;
}

bool Loops::takes_stand_in(const Dataflow& flow, const Op& op, Slot slot) const {
  if (op.facts.reads_contents(slot)) return false;
  const OpId producer = flow.producers[op.operands[slot]];
  const Type& type = flow.program.type_of(op.operands[slot]);
  return producer != kNone && region_of[producer] != nullptr && type.is_tensor() && !type.is_dynamic();
}

Loops::Loops(const Dataflow& flow, std::span<const Region* const> regions)
    : region_of(flow.program.ops.size()),
      edges(region_of.size()),
      is_skipped(region_of.size()),
      level(region_of.size()),
      leader(region_of.size()),
      is_needed_whole(flow.program.values.size()) {
  for (const Region* region : regions) {
    for (OpId id = 0; id < region_of.size(); ++id)
      region_of[id] = region->is_member[id] ? region : region_of[id];
  }
  EdgeFinder(flow, *this).run();
  assign_levels(flow.program, *this);
  find_leaders(*this);
}

}  // namespace graphopt::tiling
