// `grow_region` and `cuts_of` of region.hpp.

#include <deque>

#include "frameworks/framework.hpp"
#include "frameworks/named_lengths.hpp"
#include "tiling/region.hpp"

namespace graphopt::tiling {
namespace {

class Grower {
 public:
  Grower(const Dataflow& flow, const Seed& seed, const std::vector<bool>& taken)
      : flow_(flow),
        taken_(taken),
        region_{seed, std::vector<Positions>(taken.size()), std::vector<bool>(taken.size()),
                std::vector<bool>(taken.size())},
        is_reached_(flow.program.values.size()) {}

  Region run() && {
    // Large values come first, so that where two ways to cut an op meet, theirs wins.
    for (const ValueId value : region_.seed.values) {
      reach(value, {region_.seed.cut});
      spread(large_);
    }
    while (!small_.empty() || !large_.empty()) spread(large_.empty() ? small_ : large_);
    for (OpId id = 0; id < taken_.size(); ++id) {
      if (region_.is_member[id] && !reads_a_tile(id, false)) drop(id);
    }
    keep_between_core_ops(false);
    keep_between_core_ops(true);
    while (drop_useless()) {
    }
    measure();
    return std::move(region_);
  }

 private:
  using Queue = std::deque<std::pair<ValueId, Position>>;

  [[nodiscard]] bool is_large(ValueId value) const {
    return flow_.program.sized_type_of(value).elements() >= region_.seed.least_elements;
  }

  /// Attention's scratch shrinks with its tiles, as an inner value does.
  [[nodiscard]] bool has_large_scratch(OpId id) const {
    const Op& op = flow_.program.ops[id];
    const OpRecord* record = framework_of(flow_.program).ops.match(op);
    return op.facts.scratch_bytes >= region_.seed.least_elements && record != nullptr &&
           record->queries != kNone;
  }

  [[nodiscard]] std::int64_t offset_of(const Position& position) const {
    return std::max(std::abs(position.shift),
                    std::abs(position.cut.size.number - position.shift - region_.seed.cut.size.number));
  }

  [[nodiscard]] Loops find_loops() const { return {flow_, std::array{&region_}}; }

  void reach(ValueId value, const Position& position) {
    if (is_reached_[value]) return;
    is_reached_[value] = true;
    (is_large(value) ? large_ : small_).emplace_back(value, position);
  }

  void spread(Queue& queue) {
    for (; !queue.empty() && (&queue == &large_ || large_.empty()); queue.pop_front()) {
      const auto& [value, position] = queue.front();
      if (flow_.rule(flow_.producers[value]) != nullptr)
        visit(flow_.producers[value], flow_.place_of(value), position);
      for (const auto& [reader, place] : flow_.readers[value]) {
        if (!flow_.rule(reader)->is_idle(place)) visit(reader, place, position);
      }
    }
  }

  void visit(OpId op, TensorIndex place, const Position& position) {
    if (taken_[op] || flow_.is_fill(op) || !region_.positions[op].empty()) return;
    std::optional<Positions> positions = flow_.propagate(op, place, position);
    const auto is_near = [&](const std::optional<Position>& each) {
      return !each || 8 * offset_of(*each) <= region_.seed.cut.size.number;
    };
    if (!positions || !std::ranges::all_of(*positions, is_near)) return;
    const TilingRule& rule = *flow_.rule(op);
    region_.is_member[op] = !flow_.is_view(op);
    for (TensorIndex each = 0; each < rule.places(); ++each) {
      const std::optional<Position>& own = (*positions)[each];
      if (!own || rule.is_idle(each)) continue;
      reach(rule.values[each], *own);
      if (region_.is_member[op] && is_large(rule.values[each])) region_.is_core[op] = true;
    }
    region_.positions[op] = std::move(*positions);
  }

  void drop(OpId op) {
    region_.positions[op].clear();
    region_.is_member[op] = region_.is_core[op] = false;
  }

  /// With `from_members`, only a large tile that a member made counts.
  [[nodiscard]] bool reads_a_tile(OpId op, bool from_members) const {
    const TilingRule& rule = *flow_.rule(op);
    for (TensorIndex place = 0; place < rule.operands; ++place) {
      const std::optional<Position>& position = region_.positions[op][place];
      if (!position || rule.is_idle(place)) continue;
      const ValueId value = rule.values[place];
      const TileSource source = tile_source(flow_, region_, value, *position);
      if (!from_members && source != TileSource::Fill) return true;
      if (is_large(value) && (source == TileSource::Tile ||
                              (source == TileSource::View && reads_a_tile(flow_.producers[value], true))))
        return true;
    }
    return false;
  }

  // An op on small values is worth cutting only if it lets two ops of the core share a loop.
  void keep_between_core_ops(bool within_levels) {
    const Loops loops = find_loops();
    const auto for_each_source = [&](OpId op, const auto& visit) {
      for (const auto [from, is_tile] : loops.edges[op]) {
        if (is_tile && (!within_levels || loops.level[from] == loops.level[op])) visit(from);
      }
    };
    std::vector<bool> follows = region_.is_core;
    std::vector<bool> precedes = follows;
    for (OpId id = 0; id < follows.size(); ++id)
      for_each_source(id, [&](OpId from) { follows[id] = follows[id] || follows[from]; });
    for (OpId id = flow_.program.op_count(); id-- > 0;) {
      for_each_source(id, [&](OpId from) { precedes[from] = precedes[from] || precedes[id]; });
      if (region_.is_member[id] && !(follows[id] && precedes[id])) drop(id);
    }
  }

  // A large result that must exist whole is best made whole, unless its operands would then have to be too.
  bool drop_useless() {
    const Loops loops = find_loops();
    bool has_dropped = false;
    for (OpId id = 0; id < taken_.size(); ++id) {
      if (!region_.is_member[id]) continue;
      const TilingRule& rule = *flow_.rule(id);
      bool has_inner_result = has_large_scratch(id);
      bool is_wrong = false;
      for (TensorIndex place = rule.result(); place < rule.places(); ++place) {
        const ValueId result = rule.values[place];
        const bool is_whole = loops.is_needed_whole[result];
        has_inner_result |=
            region_.positions[id][place] && is_large(result) && !is_whole && !rule.is_idle(place);
        is_wrong |= is_whole &&
                    (rule.is_idle(place) || !rule.shapes[place] || !flow_.program.is_on_device(result) ||
                     std::ranges::count(flow_.program.ops[id].facts.unreliable, place - rule.operands) > 0);
      }
      if (!is_wrong && (!region_.is_core[id] || has_inner_result || reads_a_tile(id, true))) continue;
      drop(id);
      has_dropped = true;
    }
    return has_dropped;
  }

  void measure() {
    const Loops loops = find_loops();
    std::optional<std::uint32_t> level;
    region_.is_one_loop_deep = true;
    for (OpId id = 0; id < taken_.size(); ++id) {
      for (const std::optional<Position>& position : region_.positions[id])
        region_.max_offset = std::max(region_.max_offset, position ? offset_of(*position) : 0);
      if (region_.is_member[id]) measure_member(id, loops);
      if (!region_.is_core[id]) continue;
      region_.is_one_loop_deep &= level.value_or(loops.level[id]) == loops.level[id];
      level = loops.level[id];
    }
    const Extent& cut = region_.seed.cut.size;
    std::int64_t size = evaluate(cut.formula(), bound_lengths(flow_.program)).value_or(kMostBytes);
    if (!cut.is_static()) size = std::min(size, framework_of(flow_.program).tiles.most_parts);
    region_.most_tiles = size / (region_.max_offset + 1);
  }

  void measure_member(OpId id, const Loops& loops) {
    const TilingRule& rule = *flow_.rule(id);
    double width = has_large_scratch(id) ? static_cast<double>(flow_.program.ops[id].facts.scratch_bytes) : 0;
    region_.inner_bytes += width;
    for (TensorIndex place = 0; place < rule.places(); ++place) {
      const std::optional<Position>& position = region_.positions[id][place];
      if (!rule.shapes[place] || rule.is_idle(place)) continue;
      const ValueId value = rule.values[place];
      const auto bytes = static_cast<double>(flow_.program.device_bytes_of(value));
      const bool is_whole = loops.is_needed_whole[value];
      if (position && !is_whole) width += bytes;
      if (place < rule.operands) {
        const bool is_strided = position && !position->cut.outer.is_one() && !reads_a_tile(id, true);
        region_.sliced_bytes += is_strided ? bytes : 0;
      } else if (position) {
        (is_whole ? region_.joined_bytes : region_.inner_bytes) += bytes;
      } else {
        region_.summed_bytes += bytes;
      }
    }
    region_.widest_bytes = std::max(region_.widest_bytes, width);
    ++region_.members;
  }

  const Dataflow& flow_;
  const std::vector<bool>& taken_;
  Region region_;
  std::vector<bool> is_reached_;  ///< By value.
  Queue large_;
  Queue small_;
};

}  // namespace

Region grow_region(const Dataflow& flow, const Seed& seed, const std::vector<bool>& taken) {
  return Grower(flow, seed, taken).run();
}

std::vector<Cut> cuts_of(const Dataflow& flow, ValueId value) {
  const std::optional<Shape> own = shape_of(flow.program.type_of(value));
  if (!own) return {};
  std::vector<Shape> shapes{*own};
  for (const auto& [reader, place] : flow.readers[value]) {
    const TilingRule& rule = *flow.rule(reader);
    if (rule.role == TilingRule::Role::Reshape)
      shapes.push_back(rule.shapes[rule.result()].value_or(Shape()));
  }
  // The rows of a matrix may be a batch of sequences, as another tensor of its op shows.
  if (const TilingRule* rule = flow.rule(flow.producers[value])) {
    if (rule->role == TilingRule::Role::Reshape && !flow.is_view(flow.producers[value]))
      shapes.push_back(rule->shapes[rule->source].value_or(Shape()));
    for (TensorIndex place = 0; place < rule->operands; ++place) {
      const TilingRule* before =
          rule->shapes[place] ? flow.rule(flow.producers[rule->values[place]]) : nullptr;
      if (before != nullptr && before->role == TilingRule::Role::Reshape)
        shapes.push_back(before->shapes[before->source].value_or(Shape()));
    }
  }
  std::vector<Cut> cuts;
  for (const Shape& shape : shapes) {
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const Cut cut{extent_before(shape, axis), shape[axis]};
      if (!cut.size.is_one() && locate(*own, cut) && std::ranges::count(cuts, cut) == 0) cuts.push_back(cut);
    }
  }
  return cuts;
}

}  // namespace graphopt::tiling
