#include <limits>
#include <numeric>

#include "dgc/staged_math.hpp"

namespace graphopt {
namespace {

std::vector<ValueId> split_vector(StagedMath& math, ValueId whole, const Integers& sizes) {
  if (sizes.size() == 1) return {whole};
  std::vector<ValueId> parts;
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back(math.slice(whole, start, size));
    start += size;
  }
  return parts;
}

class Bucket {
 public:
  Bucket(StagedMath& math, const DgcSettings& settings, const std::vector<SparseGradient>& selections)
      : math_(math), settings_(settings), selections_(selections) {
    for (const SparseGradient& selection : selections) sizes_.push_back(selection.elements);
    elements_ = std::reduce(sizes_.begin(), sizes_.end());
    gathering_stages_ =
        static_cast<std::size_t>(std::ranges::count(settings.stages, true, &DgcStage::gathers));
  }

  std::vector<ValueId> average() {
    const ValueId gathered = gathering_stages_ > 0 ? gather() : kNone;
    const ValueId reduced = gathering_stages_ < settings_.stages.size() ? reduce() : kNone;
    return split_vector(math_, is_mixed() ? math_.add(gathered, reduced) : std::min(gathered, reduced),
                        sizes_);
  }

 private:
  [[nodiscard]] bool is_mixed() const {
    return gathering_stages_ > 0 && gathering_stages_ < settings_.stages.size();
  }

  /// All of `vector` at the stages whose `gathers` matches, and its first element at the others.
  ValueId shorten(ValueId vector, bool gathers) {
    if (!is_mixed()) return vector;
    Integers lengths;
    for (const DgcStage& stage : settings_.stages) {
      std::int64_t length = 0;
      for (const std::int64_t size : sizes_) length += gathers ? entries_sent(size, stage.sparsity) : size;
      lengths.push_back(stage.gathers == gathers ? length : 1);
    }
    return math_.prefix(vector, math_.look_up(lengths));
  }

  /// This rank's share of the mean at the stages whose `gathers` matches, and zero at the others.
  ValueId share_of(const std::vector<ValueId>& parts, bool gathers) {
    const ValueId vector = shorten(math_.concatenate(parts), gathers);
    const double weight = share_of_mean(settings_.group);
    if (!is_mixed()) return math_.times(vector, weight);
    Integers is_used;
    for (const DgcStage& stage : settings_.stages) is_used.push_back(stage.gathers == gathers ? 1 : 0);
    const ValueId flag = math_.cast(math_.look_up(is_used), math_.type_of(vector).element);
    return math_.multiply(vector, math_.times(flag, weight));
  }

  ValueId reduce() {
    std::vector<ValueId> parts;
    for (const SparseGradient& selection : selections_) parts.push_back(selection.spread);
    return math_.finish_mean(share_of(parts, false), settings_.group);
  }

  ValueId gather() {
    std::vector<ValueId> positions;
    std::vector<ValueId> entries;
    std::int64_t start = 0;
    for (const SparseGradient& selection : selections_) {
      positions.push_back(start == 0 ? selection.positions
                                     : math_.add(selection.positions, math_.table({start})));
      entries.push_back(selection.entries);
      start += selection.elements;
    }
    const Element word = elements_ <= std::numeric_limits<std::int32_t>::max() ? Element::I32 : Element::I64;
    const ValueId own = math_.cast(shorten(math_.concatenate(positions), true), word);
    const ValueId all_positions = math_.all_gather(own, settings_.group);
    const ValueId all_entries = math_.all_gather(share_of(entries, true), settings_.group);
    return math_.add_up(elements_, all_positions, all_entries, settings_.group.ranks);
  }

  StagedMath& math_;
  const DgcSettings& settings_;
  const std::vector<SparseGradient>& selections_;
  Integers sizes_;
  std::int64_t elements_ = 0;
  std::size_t gathering_stages_ = 0;
};

}  // namespace

std::vector<ValueId> average_dense(StagedMath& math, const RankGroup& group,
                                   const std::vector<ValueId>& vectors) {
  std::vector<ValueId> shares;
  Integers sizes;
  for (const ValueId vector : vectors) {
    shares.push_back(math.times(vector, share_of_mean(group)));
    sizes.push_back(math.type_of(vector).elements());
  }
  return split_vector(math, math.finish_mean(math.concatenate(shares), group), sizes);
}

std::vector<ValueId> average_selected(StagedMath& math, const DgcSettings& settings,
                                      const std::vector<SparseGradient>& selections) {
  return Bucket(math, settings, selections).average();
}

}  // namespace graphopt
