// `unroll` of region.hpp.

#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "frameworks/named_lengths.hpp"
#include "frameworks/prepare.hpp"
#include "rewrite/simplify.hpp"
#include "support/assert.hpp"
#include "tiling/pieces.hpp"
#include "tiling/region.hpp"

namespace graphopt::tiling {
namespace {

/// Where tile `index` starts on a static axis. Long tiles start at multiples of 8, which kernels prefer.
std::int64_t start_of(const Region& region, std::int64_t index, std::int64_t count) {
  const std::int64_t size = region.seed.cut.size.number;
  const std::int64_t start = size / count * index + size % count * index / count;
  return size / count >= 64 + region.max_offset ? start / 8 * 8 : start;
}

class Unroller {
 public:
  Unroller(const Dataflow& flow, const std::vector<const Region*>& regions,
           std::map<const Region*, std::int64_t> counts)
      : flow_(flow),
        program_(flow.program),
        loops_(flow, regions),
        counts_(std::move(counts)),
        ops_of_(program_.ops.size()),
        is_done_(program_.ops.size()),
        is_whole_(program_.values.size()) {
    for (OpId id = 0; id < program_.op_count(); ++id) ops_of_[loops_.leader[id]].push_back(id);
    for (const ValueId input : program_.inputs) is_whole_[input] = true;
  }

  Program run() && {
    for (OpId id = 0; id < program_.op_count(); ++id) {
      if (loops_.leader[id] == id) append_after_sources(id);
    }
    for (const Output& output : program_.outputs) whole(output.value);
    mark_phases();
    fuse_sums();
    return simplify(forget_names(finish_rewrite(std::move(builder_))), {.drops_unused = true}).program;
  }

 private:
  /// The latest tiles that were made of a value at one position.
  struct Tiles {
    const Region* region = nullptr;
    Position position;
    std::vector<std::pair<ValueId, OpId>> made;  ///< By index: the tile, and the loop that made it.
  };

  void append_after_sources(OpId leader) {
    for (std::vector open{std::pair(leader, false)}; !open.empty();) {
      const auto [next, has_sources] = open.back();
      open.pop_back();
      if (is_done_[next]) continue;
      if (has_sources) {
        loops_.region_of[next] == nullptr ? append_whole(next) : append_loop(next);
        is_done_[next] = true;
        continue;
      }
      open.emplace_back(next, true);
      std::set<OpId, std::greater<>> sources;
      for (const OpId op : ops_of_[next]) {
        for (const Loops::Edge edge : loops_.edges[op]) sources.insert(loops_.leader[edge.from]);
      }
      sources.erase(next);
      for (const OpId source : sources) open.emplace_back(source, false);
    }
  }

  void append_whole(OpId id) {
    if (loops_.is_skipped[id]) return;
    const Op& op = program_.ops[id];
    std::vector<ValueId> operands = op.operands;
    op.for_each_use([&](Slot slot, ValueId value) {
      if (!loops_.takes_stand_in(flow_, op, slot)) return void(whole(value));
      builder_.set_metadata(op.metadata);
      operands[slot] = stand_in(value, std::nullopt);
    });
    builder_.append(op, operands);
    for (const ValueId result : op.results) is_whole_[result] = true;
  }

  /// Tiles are joined only when the whole is first needed.
  ValueId whole(ValueId value) {
    if (is_whole_[value]) return value;
    const OpId producer = flow_.producers[value];
    const Region* region = loops_.region_of[producer];
    if (region == nullptr) throw InternalError("a value is read before its op is appended");
    const Op& op = program_.ops[producer];
    const TensorIndex place = flow_.place_of(value);
    const Position position = region->positions[producer][place].value_or(Position());
    const auto slot = static_cast<Slot>(std::ranges::find(op.results, value) - op.results.begin());
    builder_.set_metadata(op.metadata);
    cutter_.join(value, position.cut, own_tiles_.at(value),
                 slot < op.facts.dim_orders.size() ? op.facts.dim_orders[slot] : Integers());
    is_whole_[value] = true;
    return value;
  }

  void append_loop(OpId leader) {
    loop_ = leader;
    region_ = loops_.region_of[leader];
    count_ = counts_.at(region_);
    builder_.set_metadata(program_.ops[ops_of_[leader][0]].metadata);
    cutter_.measure_parts(region_->seed.cut.size, count_);
    std::map<ValueId, ValueId> totals;
    for (index_ = 0; index_ < count_; ++index_) {
      for (const OpId id : ops_of_[leader]) {
        const std::vector<ValueId> results = append_tile(id);
        for (Slot slot = 0; slot < results.size(); ++slot) {
          const ValueId result = program_.ops[id].results[slot];
          const TensorIndex place = flow_.rule(id)->result(slot);
          if (region_->positions[id][place] || flow_.rule(id)->is_idle(place)) {
            own_tiles_[result].push_back(results[slot]);
          } else if (loops_.is_needed_whole[result]) {
            ValueId& total = totals.try_emplace(result, kNone).first->second;
            total = cutter_.add(total, results[slot], count_);
            if (index_ < count_ - 1) continue;
            cutter_.finish_sum(result, total, flow_.is_overwritten[result]);
            is_whole_[result] = true;
          }
        }
      }
    }
    cutter_.forget_splits();
  }

  [[nodiscard]] Span span_at(const Position& position) const {
    if (!position.cut.size.is_static())
      return {index_, count_, 0, part_length(position.cut.size, index_, count_)};
    const std::int64_t begin = index_ == 0 ? 0 : start_of(*region_, index_, count_) + position.shift;
    const std::int64_t end = index_ == count_ - 1 ? position.cut.size.number
                                                  : start_of(*region_, index_ + 1, count_) + position.shift;
    GRAPHOPT_ASSERT(begin < end);
    return {index_, count_, begin, {end - begin}};
  }

  Tiles& tiles_of(ValueId value, const Position& position) {
    std::vector<Tiles>& all = tiles_[value];
    const auto found = std::ranges::find_if(
        all, [&](const Tiles& tiles) { return tiles.region == region_ && tiles.position == position; });
    return found != all.end() ? *found
                              : all.emplace_back(Tiles{
                                    region_, position,
                                    std::vector(static_cast<std::size_t>(count_), std::pair(kNone, kNone))});
  }

  /// kNone if there is none yet.
  ValueId& latest(ValueId value, const Position& position, bool within_loop) {
    auto& [tile, loop] = tiles_of(value, position).made[static_cast<std::size_t>(index_)];
    if (within_loop && std::exchange(loop, loop_) != loop_) tile = kNone;
    return tile;
  }

  // Slices and views are made afresh in each loop, so that none is held from one to the next.
  ValueId tile(ValueId value, const Position& position, const Metadata& metadata) {
    if (const ValueId known = latest(value, position, true); known != kNone) return known;
    const OpId producer = flow_.producers[value];
    const TileSource source = tile_source(flow_, *region_, value, position);
    ValueId made = kNone;
    if (source == TileSource::View) {
      append_tile(producer);
      return latest(value, position, true);
    }
    // Once they are joined the tiles can go, and the whole may have been changed in place.
    if (source == TileSource::Tile && !is_whole_[value]) {
      made = own_tiles_.at(value)[static_cast<std::size_t>(index_)];
    } else {
      if (source != TileSource::Fill) whole(value);
      builder_.set_metadata(metadata);
      made = source == TileSource::Fill
                 ? cutter_.fill(cutter_.type_of(value, position.cut, span_at(position)),
                                flow_.rule(producer)->number)
                 : cutter_.slice(value, position.cut, span_at(position));
    }
    return latest(value, position, true) = made;
  }

  /// For an operand whose contents do not matter: anything of the right type.
  ValueId stand_in(ValueId value, const std::optional<Position>& position) {
    if (!position && is_whole_[value]) return value;
    if (const auto own = own_tiles_.find(value);
        !position && own != own_tiles_.end() &&
        flow_.rule(flow_.producers[value])->is_idle(flow_.place_of(value)))
      return own->second[std::min(static_cast<std::size_t>(index_), own->second.size() - 1)];
    if (!position) return cutter_.fill(program_.type_of(value), 1);
    const ValueId known = latest(value, *position, false);
    return known != kNone ? known
                          : cutter_.fill(cutter_.type_of(value, position->cut, span_at(*position)), 1);
  }

  std::vector<ValueId> operands_for(OpId id) {
    const TilingRule& rule = *flow_.rule(id);
    const Op& op = program_.ops[id];
    std::vector<ValueId> opened(rule.operands, kNone);
    for (const bool idle : {false, true}) {
      for (TensorIndex place = 0; place < rule.operands; ++place) {
        const ValueId value = rule.values[place];
        const std::optional<Position>& position = region_->positions[id][place];
        if (value == kNone || flow_.takes_any_value(rule, place) != idle) continue;
        if (!idle) opened[place] = position ? tile(value, *position, op.metadata) : whole(value);
        builder_.set_metadata(op.metadata);
        if (idle) opened[place] = stand_in(value, position);
        if (std::ranges::count(rule.dense, place) > 0) opened[place] = cutter_.dense(opened[place]);
      }
    }
    std::vector<ValueId> operands;
    auto next = opened.begin();
    for (const ValueId operand : op.operands) {
      const OpId producer = operand == kNone ? kNone : flow_.producers[operand];
      const bool is_pack = producer != kNone && program_.ops[producer].facts.kind == OpKind::Pack;
      const auto end = next + (is_pack ? std::ssize(program_.ops[producer].operands) : 1);
      operands.push_back(
          is_pack ? framework_of(program_).training.value_or(TrainingOps()).pack(builder_, {next, end})
                  : *next);
      next = end;
    }
    return operands;
  }

  /// Returns its results.
  std::vector<ValueId> append_tile(OpId id) {
    const TilingRule& rule = *flow_.rule(id);
    const Positions& positions = region_->positions[id];
    Op op = program_.ops[id];
    op.operands = operands_for(id);
    builder_.set_metadata(op.metadata);
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId result = op.results[slot];
      const std::optional<Position>& position = positions[rule.result(slot)];
      op.results[slot] =
          builder_.add_value_like(result, fmt::format("tile{}{}", index_, flow_.is_view(id) ? ".view" : ""));
      if (!position) continue;
      Value& value = builder_.value(op.results[slot]);
      value.type = value.sized = builder_.intern(cutter_.type_of(result, position->cut, span_at(*position)));
      latest(result, *position, true) = op.results[slot];
    }
    if (flow_.is_view(id)) {
      ValueId& base = op.operands[op.facts.views[0].operand];
      if (rule.role == TilingRule::Role::Reshape)
        base = cutter_.ready_for_reshape(base, builder_.program().type_of(op.results[0]));
      for (const ValueId result : op.results) cutter_.note_view(result, base);
    }
    if (rule.resize) rule.resize({builder_, op, cutter_.length(), window_start(rule, positions)});
    scale_costs(op.facts, rule, positions);
    builder_.append(op);
    return op.results;
  }

  /// The tile's own `TilingRule::start`.
  [[nodiscard]] std::int64_t window_start(const TilingRule& rule, const Positions& positions) const {
    const std::optional<Position>& source = positions[rule.source];
    const std::optional<Position>& result = positions[rule.result()];
    if (!rule.has_window() || !source || !result || source->cut.size == result->cut.size) return rule.start;
    const std::int64_t offset = span_at(*result).begin - span_at(*source).begin;
    return rule.role == TilingRule::Role::Slice ? rule.start + offset : rule.start - offset;
  }

  void scale_costs(Facts& facts, const TilingRule& rule, const Positions& positions) const {
    double share = 1 / static_cast<double>(count_);
    double cut_bytes = 0;
    double all_bytes = 1;
    for (TensorIndex place = 0; place < rule.places(); ++place) {
      const std::optional<Position>& position = positions[place];
      const auto bytes = static_cast<double>(rule.shapes[place] ? program_.bytes_of(rule.values[place]) : 0);
      all_bytes += bytes;
      if (!position) continue;
      cut_bytes += bytes;
      if (position->cut.size.is_static())
        share = static_cast<double>(span_at(*position).length.number) /
                static_cast<double>(position->cut.size.number);
    }
    facts.flops *= share;
    if (facts.seconds) facts.seconds = *facts.seconds * share;
    if (facts.bytes) facts.bytes = std::floor(*facts.bytes * (1 - (1 - share) * cut_bytes / all_bytes));
  }

  // A product that is then unused goes with the other dead code.
  void fuse_sums() {
    const Program& program = builder_.program();
    const auto fuse = framework_of(program).tiles.fuse;
    const std::vector<OpId> producers = program.producers();
    std::vector<std::uint32_t> uses(program.values.size());
    for (const Op& op : program.ops) op.for_each_use([&](Slot /*slot*/, ValueId value) { ++uses[value]; });
    for (OpId id = 1; fuse != nullptr && id < program.op_count(); ++id) {
      const Op& product = program.ops[id - 1];
      if (product.results.size() == 1 && uses[product.results[0]] == 1)
        fuse(program, producers, product, builder_.op(id));
    }
  }

  // Which pass an op is in is decided by its side of the boundary.
  void mark_phases() {
    const std::vector<Op>& ops = builder_.program().ops;
    const auto boundary = static_cast<OpId>(
        std::ranges::find(ops, OpKind::Boundary, [](const Op& op) { return op.facts.kind; }) - ops.begin());
    for (OpId id = 0; boundary < ops.size() && id < ops.size(); ++id)
      builder_.op(id).metadata.phase = id < boundary ? Phase::Forward : Phase::Backward;
  }

  const Dataflow& flow_;
  const Program& program_;
  Loops loops_;
  std::map<const Region*, std::int64_t> counts_;
  Builder builder_{program_};
  Cutter cutter_{builder_};
  std::vector<std::vector<OpId>> ops_of_;  ///< By leader, as is the next.
  std::vector<bool> is_done_;
  std::vector<bool> is_whole_;                         ///< By value: it has been defined.
  std::map<ValueId, std::vector<ValueId>> own_tiles_;  ///< Of members' results.
  std::map<ValueId, std::vector<Tiles>> tiles_;

  // The tile that is being appended.
  OpId loop_ = kNone;
  const Region* region_ = nullptr;
  std::int64_t count_ = 1;
  std::int64_t index_ = 0;
};

}  // namespace

Program unroll(const Dataflow& flow, std::span<const Region> regions, std::span<const std::int64_t> counts) {
  std::vector<const Region*> chosen;
  std::map<const Region*, std::int64_t> count_of;
  for (std::size_t i = 0; i < regions.size(); ++i) {
    GRAPHOPT_ASSERT(counts[i] >= 1 && counts[i] <= regions[i].most_tiles);
    if (counts[i] > 1) count_of[chosen.emplace_back(&regions[i])] = counts[i];
  }
  return Unroller(flow, chosen, std::move(count_of)).run();
}

}  // namespace graphopt::tiling
