// Scaled dot-product attention. Scores are computed for one item of the batch at a time, to bound scratch
// memory.

#include <algorithm>

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

/// [batch, heads, ...] as [batch, groups, heads of a group, ...].
View by_key_head(const View& view, const Attention& attention) {
  return in_groups(view, attention.key.dim(1));
}

/// The parts of attention that its gradient repeats.
class Scorer {
 public:
  Scorer(Emitter& emit, const Attention& attention) : emit_(emit), attention_(attention) {
    if (attention.query.rank != 4) fail("its query must have four axes");
    scores = emit.scratch({attention.query.dims[1], attention.query.dims[2], attention.key.dim(2)},
                          precision_for(attention.query.element));
    if (attention.is_causal) positions_ = emit.iota(std::max(scores.dims[1], scores.dims[2]), Element::F32);
    if (attention.dropout > 0) is_kept_ = emit.scratch(scores.shape(), Element::Bool);
    key = for_each_head(attention.key);
    value = for_each_head(attention.value);
  }

  /// Fills `scores` with an item's products, and returns them as masked.
  Formula masked_scores(Index item) {
    matmul(emit_, scores, attention_.query.selected(0, item), key.selected(0, item).transposed(),
           attention_.scale);
    Formula result = scores;
    if (attention_.mask) {
      const Dims shape{attention_.query.dims[0], scores.dims[0], scores.dims[1], scores.dims[2]};
      const View mask = attention_.mask.broadcast(shape).selected(0, item);
      result = mask.element == Element::Bool ? choose(mask, result, -HUGE_VAL) : result + mask;
    }
    if (!positions_) return result;
    const View rows = positions_.sliced(0, 0, scores.dims[1]).unsqueezed(1);
    return choose(at_most(positions_.sliced(0, 0, scores.dims[2]), rows), result, -HUGE_VAL);
  }

  /// What dropout multiplies an item's weights by.
  Formula dropout_factor(Index item) {
    if (!is_kept_) return 1;
    const double keep = 1 - attention_.dropout;
    emit_.draw(is_kept_, {Sequence::Kind::Bernoulli, 0, keep}, emit_.substream(attention_.seed, item));
    return is_kept_ * (keep > 0 ? 1 / keep : 0);
  }

  View scores;
  View key, value;  ///< With a head for each of the query's.

 private:
  View for_each_head(const View& shared) {
    Dims shape = shared.shape();
    if (shared.dim(1) == attention_.query.dims[1]) return shared;
    shape[1] = attention_.query.dims[1];
    const View repeated = emit_.scratch(shape, scores.element);
    emit_.assign(by_key_head(repeated, attention_), shared.unsqueezed(2));
    return repeated;
  }

  Emitter& emit_;
  const Attention& attention_;
  View positions_;
  View is_kept_;
};

}  // namespace

void attend(Emitter& emit, const Attention& attention) {
  Scorer scorer(emit, attention);
  const View scores = scorer.scores;
  const View sums = emit.scratch({scores.dims[0], scores.dims[1], attention.output.dim(3)}, scores.element);
  for (Index item = 0; item < attention.query.dims[0] && sums.elements() > 0; ++item) {
    emit.assign(scores, scorer.masked_scores(item));
    const View largest = row_offsets(emit, scores, {-1});
    emit.assign(scores, exp_of(scores - largest));
    const View total = emit.summed(scores, largest.shape(), scores.element);
    emit.assign(scores, scores * scorer.dropout_factor(item));
    matmul(emit, sums, scores, scorer.value.selected(0, item));
    emit.assign(attention.output.selected(0, item), choose(total, sums / total, 0));
    if (attention.log_sum)
      emit.assign(attention.log_sum.selected(0, item).unsqueezed(-1),
                  choose(total, log_of(total) + largest, 0));
  }
}

void attention_gradient(Emitter& emit, const Attention& attention, const View& gradient,
                        const std::array<View, 4>& results) {
  Scorer scorer(emit, attention);
  const View weights = scorer.scores;
  const View slopes = emit.scratch(weights.shape(), weights.element);
  const View mean = emit.scratch(reduced_shape(weights, {-1}), weights.element);
  const auto room_for = [&](const View& result, const View& like) {
    return result && result.shape() == like.shape() ? result : emit.scratch(like.shape(), weights.element);
  };
  const View of_key = room_for(results[1], scorer.key);
  const View of_value = room_for(results[2], scorer.value);
  for (Index item = 0; item < attention.query.dims[0] && gradient.elements() > 0; ++item) {
    const auto of_item = [&](const View& view) { return view.selected(0, item); };
    emit.assign(weights, exp_of(scorer.masked_scores(item) - of_item(attention.log_sum).unsqueezed(-1)));
    const Formula factor = scorer.dropout_factor(item);
    matmul(emit, slopes, of_item(gradient), of_item(scorer.value).transposed());
    emit.sum({{mean, of_item(gradient) * of_item(attention.output)}});
    emit.assign(slopes, weights * (slopes * factor - mean));
    emit.assign(weights, weights * factor);
    matmul(emit, of_item(of_value), weights.transposed(), of_item(gradient));
    matmul(emit, of_item(of_key), slopes.transposed(), of_item(attention.query), attention.scale);
    if (results[0]) matmul(emit, of_item(results[0]), slopes, of_item(scorer.key), attention.scale);
    if (results[3]) emit.assign(of_item(results[3]), slopes);
  }
  for (const auto& [result, by_head] : {std::pair(results[1], of_key), std::pair(results[2], of_value)}) {
    if (result && !is_same(result, by_head))
      emit.sum({{result.unsqueezed(2), by_key_head(by_head, attention)}});
  }
}

}  // namespace graphopt::kernels
