#include "fit/tile_search.hpp"

#include <bit>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "analysis/cost.hpp"

namespace graphopt {
namespace {

using tiling::Region;
using tiling::Tileable;
using tiling::Tiling;
using Counts = std::vector<std::int64_t>;

/// If launches were free, tiles of one row would look as good as any.
constexpr double kLeastLaunchSeconds = 5e-6;

/// Estimates differ by this share of the time by chance, so more tiles have to gain more.
constexpr double kLeastGain = 0.001;

/// How many ops the candidates for one budget may have between them, for each round of effort.
constexpr std::int64_t kWorkPerRound = 80'000;

/// The most ops, views aside, that the tiles of one region may have, unless that leaves fewer than 4 tiles.
constexpr std::int64_t kMostTileOps = 16'000;

/// Four times as many are allowed if an op of one tile still holds this much.
constexpr double kHugeTileBytes = 0x1p32;

PassSettings with_launches(PassSettings settings) {
  settings.device.launch_seconds = std::max(settings.device.launch_seconds, kLeastLaunchSeconds);
  return settings;
}

bool is_better(CurvePoint a, CurvePoint b, std::int64_t budget) {
  return std::pair(std::max(a.peak, budget), a.seconds) < std::pair(std::max(b.peak, budget), b.seconds);
}

std::int64_t most_count(const Region& region) {
  const std::int64_t usual = std::max<std::int64_t>(4, kMostTileOps / region.members);
  const auto while_huge = static_cast<std::int64_t>(region.widest_bytes / kHugeTileBytes);
  return std::min(region.most_tiles, std::clamp(while_huge, usual, 4 * usual));
}

/// The fewest tiles, as powers of two, with which no op holds more than a third of the budget.
Counts guess_counts(const Tileable& tileable, std::int64_t budget) {
  const double bytes = static_cast<double>(budget) / 3;
  Counts counts;
  for (const Region& region : tileable.regions) {
    const std::int64_t most = most_count(region);
    std::int64_t count = 1;
    while (count < most && region.widest_bytes > bytes * static_cast<double>(count)) count *= 2;
    counts.push_back(std::min(count, most));
  }
  return counts;
}

/// With no counts yet.
Tiling regions_of(const Program& program, const Pinned& pinned) {
  return {std::make_shared<Tileable>(tiling::find_regions(program, pinned.kept))};
}

bool cuts_anything(const Tiling& tiling) {
  return std::ranges::any_of(tiling.counts, [](std::int64_t count) { return count > 1; });
}

}  // namespace

TileSearch::Candidate::Candidate(std::vector<Tiling> steps, Program tiled, const TileSearch& search)
    : tilings(std::move(steps)),
      program(std::move(tiled)),
      driver(program, search.pinned_, search.settings_, search.options_, search.host_bytes_) {}

TileSearch::TileSearch(const Program& program, const Pinned& pinned, const PassSettings& settings,
                       const FitOptions& options, std::int64_t host_bytes, FitDriver& plain)
    : program_(program),
      pinned_(pinned),
      device_(settings.device),
      settings_(with_launches(settings)),
      options_(options),
      host_bytes_(host_bytes),
      plain_(plain),
      regions_(regions_of(program, pinned).tileable) {}

const std::shared_ptr<const Tileable>& TileSearch::batches() {
  if (!batches_) batches_ = std::make_shared<Tileable>(tiling::find_micro_batches(program_, pinned_.kept));
  return batches_;
}

std::shared_ptr<TileSearch::Candidate> TileSearch::make_candidate(std::vector<Tiling> tilings) const {
  std::erase_if(tilings, [](const Tiling& tiling) { return !cuts_anything(tiling); });
  Program tiled = tilings.empty() ? program_ : tilings.back().unroll();
  return std::make_shared<Candidate>(std::move(tilings), std::move(tiled), *this);
}

TileSearch::Scored TileSearch::score(std::vector<Tiling> tilings, std::int64_t budget) {
  std::shared_ptr<Candidate> candidate = make_candidate(std::move(tilings));
  work_left_ -= candidate->program.op_count();
  const CurvePoint estimate = candidate->driver.estimate(budget);
  return {candidate->tilings.empty() ? nullptr : std::move(candidate), estimate};
}

// Starts from a guess at the counts of the last tiling, and doubles or halves one at a time while that helps.
TileSearch::Scored TileSearch::climb(std::vector<Tiling> tilings, std::int64_t budget) {
  Counts& counts = tilings.back().counts;
  const std::vector<Region>& regions = tilings.back().tileable->regions;
  counts = guess_counts(*tilings.back().tileable, budget);
  std::set<Counts> seen{counts};
  Scored best = score(tilings, budget);
  const auto improves = [&](std::size_t i, std::int64_t count) {
    const std::int64_t before =
        std::exchange(counts[i], std::clamp<std::int64_t>(count, 1, most_count(regions[i])));
    if (work_left_ > 0 && seen.insert(counts).second) {
      Scored other = score(tilings, budget);
      CurvePoint to_beat = best.estimate;
      if (counts[i] > before) to_beat.seconds *= 1 - kLeastGain;
      if (is_better(other.estimate, to_beat, budget)) {
        best = std::move(other);
        return true;
      }
    }
    counts[i] = before;
    return false;
  };
  const auto width = [&](std::size_t i) { return regions[i].widest_bytes / static_cast<double>(counts[i]); };
  for (bool has_improved = true; has_improved;) {
    has_improved = false;
    std::vector<std::size_t> order(regions.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), width);
    for (const std::size_t i : order) {
      // Tiles help only where they are a good part of the peak, and no other region's are much larger.
      const bool may_help = 16 * width(i) > static_cast<double>(budget) && 4 * width(i) >= width(order[0]);
      has_improved |= (may_help && improves(i, 2 * counts[i])) || improves(i, counts[i] / 2);
    }
  }
  return best;
}

void TileSearch::try_micro_batches(std::int64_t budget, Scored& best) {
  if (batches()->regions.empty()) return;
  const Region& region = batches()->regions[0];
  const Memory memory = measure_memory(program_);
  std::int64_t count = 2;
  while (count < most_count(region) &&
         memory.peak / count + static_cast<std::int64_t>(2 * region.summed_bytes) > budget)
    count *= 2;
  std::optional<CurvePoint> last;
  for (count = std::min(count, most_count(region)); count > 1 && work_left_ > 0;
       count = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)) / 2)) {
    const Tiling batch{batches(), {count}};
    const Program unrolled = batch.unroll();
    if (best.estimate.peak <= budget && cost_of(unrolled, settings_.device).seconds >= best.estimate.seconds)
      continue;
    Scored other = climb({batch, regions_of(unrolled, pinned_)}, budget);
    if (last && !is_better(other.estimate, *last, budget)) return;
    last = other.estimate;
    if (is_better(other.estimate, best.estimate, budget)) best = std::move(other);
  }
}

FitDriver::Result TileSearch::choose(std::shared_ptr<Candidate> candidate, FitDriver::Result result) {
  chosen_ = std::move(candidate);
  if (chosen_) {
    result.best.seconds = cost_of(result.best.program, device_).seconds;
    result.least_seconds = 0;
  }
  return result;
}

std::optional<std::int64_t> TileSearch::estimate_peak(std::int64_t budget) {
  if (regions_->regions.empty() && batches()->regions.empty()) return std::nullopt;
  return search(budget).estimate.peak;
}

CurvePoint TileSearch::estimate(std::int64_t budget) {
  return score({{regions_, guess_counts(*regions_, budget)}}, budget).estimate;
}

TileSearch::Scored TileSearch::search(std::int64_t budget) {
  work_left_ = kWorkPerRound * std::llround(std::max(options_.effort, 1.0));
  Scored best = score({{regions_, Counts(regions_->regions.size(), 1)}}, budget);
  Scored tiled = climb({{regions_}}, budget);
  if (is_better(tiled.estimate, best.estimate, budget)) best = std::move(tiled);
  // With checkpoints on the host, one layer's tiles are what must fit, and all regions have to shrink at
  // once.
  for (std::int64_t parts = 2; parts <= 4 && host_bytes_ > 0 && best.estimate.peak > budget; parts *= 2) {
    Scored finer = score({{regions_, guess_counts(*regions_, budget / parts)}}, budget);
    if (is_better(finer.estimate, best.estimate, budget)) best = std::move(finer);
  }
  work_left_ = std::max(work_left_, kWorkPerRound / 2);
  try_micro_batches(budget, best);
  return best;
}

FitDriver::Result TileSearch::fit(std::int64_t budget) {
  if (regions_->regions.empty() && batches()->regions.empty()) return choose(nullptr, plain_.fit(budget));
  // The full search seldom lowers an estimate's peak by a quarter.
  if (const Scored best = search(budget); best.estimate.peak - best.estimate.peak / 4 <= budget) {
    FitDriver::Result result = (best.candidate ? best.candidate->driver : plain_).fit(budget);
    if (result.best.memory.peak <= budget) return choose(best.candidate, std::move(result));
  }
  if (FitDriver::Result low = lowest(); low.best.memory.peak > budget) return low;
  return choose(chosen_, (chosen_ ? chosen_->driver : plain_).fit(budget));
}

// Halves the budget while a guess at the counts meets it, and then climbs for a budget that is out of reach,
// where the lower peak wins. The result does not depend on any budget that was asked for.
const std::shared_ptr<TileSearch::Candidate>& TileSearch::finest() {
  if (finest_) return *finest_;
  Scored best{nullptr, {measure_memory(program_).peak}};
  const auto keeps = [&](Scored other, std::int64_t budget) {
    const bool is_met = other.estimate.peak <= budget;
    if (other.estimate.peak < best.estimate.peak) best = std::move(other);
    return is_met && budget > 0;
  };
  const auto descend = [&](std::vector<Tiling> tilings) {
    for (bool is_met = true; is_met;) {
      const std::int64_t budget = best.estimate.peak / 2;
      tilings.back().counts = guess_counts(*tilings.back().tileable, budget);
      Scored other = score(tilings, budget);
      if (other.estimate.peak / 2 > best.estimate.peak) return;
      is_met = keeps(std::move(other), budget);
    }
    for (bool is_met = true; is_met;) {
      const std::int64_t budget = best.estimate.peak - best.estimate.peak / 4 - 1;
      work_left_ = kWorkPerRound * std::llround(std::max(options_.effort, 1.0));
      is_met = keeps(climb(tilings, budget), budget);
    }
  };
  descend({{regions_}});
  if (!batches()->regions.empty()) {
    const Tiling batch{batches(), {most_count(batches()->regions[0])}};
    descend({batch, regions_of(batch.unroll(), pinned_)});
  }
  return finest_.emplace(std::move(best.candidate));
}

FitDriver::Result TileSearch::lowest() {
  const std::shared_ptr<Candidate>& candidate = finest();
  const bool is_lower =
      candidate && (candidate->driver.lowest().best.memory.peak < plain_.least_peak() ||
                    candidate->driver.lowest().best.memory.peak < plain_.lowest().best.memory.peak);
  return is_lower ? choose(candidate, candidate->driver.lowest()) : choose(nullptr, plain_.lowest());
}

std::vector<CurvePoint> TileSearch::curve() {
  std::vector<CurvePoint> points = plain_.curve(device_);
  for (const std::shared_ptr<Candidate>& candidate : {chosen_, finest()}) {
    if (candidate) std::ranges::copy(candidate->driver.curve(device_), std::back_inserter(points));
  }
  return points;
}

}  // namespace graphopt
