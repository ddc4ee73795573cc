// Scaled dot-product attention, a block of queries at a time. That bounds scratch memory, and under a causal
// mask it leaves out the keys that come after the block.

#include <algorithm>

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

/// Some queries of one item of the batch, in all heads, and the keys that they see.
struct Block {
  Index number, item, first, rows, keys;

  [[nodiscard]] View of_queries(const View& view) const {
    return view.selected(0, item).sliced(1, first, rows);
  }
  [[nodiscard]] View of_keys(const View& view) const { return view.selected(0, item).sliced(1, 0, keys); }
  [[nodiscard]] View of_pairs(const View& view) const { return of_queries(view).sliced(2, 0, keys); }
};

/// The parts of attention that its gradient repeats.
class Scorer {
 public:
  Scorer(Emitter& emit, const Attention& attention) : emit_(emit), attention_(attention) {
    if (attention.query.rank != 4) fail("the op's query must have four axes");
    query = widened(attention.query);
    key = for_each_head(attention.key);
    value = for_each_head(attention.value);
    if (attention.is_causal) positions_ = emit.iota(std::max(query.dims[2], keys_), Element::F32);
    if (attention.dropout > 0) is_kept_ = room();
  }

  /// In the precision that is computed in.
  View widened(const View& view) {
    return view.element == precision_for(view.element) ? view : emit_.contiguous(view, Element::F32);
  }

  template <typename Visit>
  void for_each_block(const Visit& visit) const {
    Index number = 0;
    for (Index item = 0; item < query.dims[0] && query.elements() > 0; ++item) {
      for (Index first = 0; first < query.dims[2]; first += rows_) {
        const Index rows = std::min(rows_, query.dims[2] - first);
        visit(
            Block{number++, item, first, rows, attention_.is_causal ? std::min(first + rows, keys_) : keys_});
      }
    }
  }

  /// Scratch memory for any block, with `width` numbers for each query, or else one for each key.
  View room(Index width = 0) {
    return emit_.scratch({heads_ * rows_ * (width > 0 ? width : keys_)}, query.element);
  }
  [[nodiscard]] View part(const View& room, const Block& block, Index width) const {
    return room.sliced(0, 0, heads_ * block.rows * width).reshaped({heads_, block.rows, width});
  }

  /// Fills `scores` with a block's products, and returns them as masked.
  Formula masked(const View& scores, const Block& block) {
    matmul(emit_, scores, block.of_queries(query), block.of_keys(key).transposed(), attention_.scale);
    Formula result = scores;
    if (attention_.mask) {
      const View mask =
          block.of_pairs(attention_.mask.broadcast({query.dims[0], heads_, query.dims[2], keys_}));
      result = mask.element == Element::Bool ? choose(mask, result, -HUGE_VAL) : result + mask;
    }
    if (!attention_.is_causal) return result;
    const View rows = positions_.sliced(0, block.first, block.rows).unsqueezed(1);
    return choose(at_most(positions_.sliced(0, 0, block.keys), rows), result, -HUGE_VAL);
  }

  /// `weights`, as dropout leaves them. A block's mask is drawn by `draw_mask`.
  [[nodiscard]] Formula dropped(F weights, const Block& block) const {
    const double keep = 1 - attention_.dropout;
    return is_kept_ ? weights * part(is_kept_, block, block.keys) * (keep > 0 ? 1 / keep : 0) : weights;
  }

  void draw_mask(const Block& block) {
    if (!is_kept_) return;
    emit_.draw(part(is_kept_, block, block.keys), {Sequence::Kind::Bernoulli, 0, 1 - attention_.dropout},
               emit_.substream(attention_.seed, block.number));
  }

  View query, key, value;  ///< Widened, and all with the query's heads.

 private:
  View for_each_head(const View& shared) {
    if (shared.dim(1) == heads_) return widened(shared);
    const View repeated = emit_.scratch({shared.dim(0), heads_, keys_, shared.dim(3)}, query.element);
    emit_.assign(in_groups(repeated, shared.dim(1)), shared.unsqueezed(2));
    return repeated;
  }

  Emitter& emit_;
  const Attention& attention_;
  Index heads_ = attention_.query.dim(1);
  Index keys_ = attention_.key.dim(2);
  Index rows_ = std::min(attention_.query.dim(2),
                         std::max<Index>(attention_.query.dim(2) / 16, attention_.is_causal ? 64 : 256));
  View positions_;
  View is_kept_;
};

}  // namespace

void attend(Emitter& emit, const Attention& attention) {
  Scorer scorer(emit, attention);
  const Index width = attention.output.dim(3);
  const std::array rooms{scorer.room(), scorer.room(width), scorer.room(1), scorer.room(1)};
  scorer.for_each_block([&](const Block& block) {
    const View scores = scorer.part(rooms[0], block, block.keys);
    const View sums = scorer.part(rooms[1], block, width);
    const View largest = scorer.part(rooms[2], block, 1);
    const View total = scorer.part(rooms[3], block, 1);
    const Formula masked = scorer.masked(scores, block);
    emit.reduce({{largest, masked}}, Reduction::Maximum);
    emit.assign(largest, choose(is_infinite(largest), 0, largest));
    emit.assign(scores, exp_of(masked - largest));
    emit.sum({{total, scores}});
    scorer.draw_mask(block);
    emit.assign(scores, scorer.dropped(scores, block));
    matmul(emit, sums, scores, block.of_keys(scorer.value));
    emit.assign(block.of_queries(attention.output), choose(total, sums / total, 0));
    if (attention.log_sum)
      emit.assign(block.of_queries(attention.log_sum.unsqueezed(-1)),
                  choose(total, log_of(total) + largest, 0));
  });
}

void attention_gradient(Emitter& emit, const Attention& attention, const View& gradient,
                        const std::array<View, 4>& results) {
  Scorer scorer(emit, attention);
  const std::array rooms{scorer.room(), scorer.room(), scorer.room(1)};
  const auto total_for = [&](const View& result, const View& like) {
    const bool fits = result && result.shape() == like.shape() && result.element == like.element;
    const View total = fits ? result : emit.scratch(like.shape(), like.element);
    emit.assign(total, 0);
    return total;
  };
  const View slope = scorer.widened(gradient);
  const std::array totals{total_for(results[0], scorer.query), total_for(results[1], scorer.key),
                          total_for(results[2], scorer.value)};
  if (results[3]) emit.assign(results[3], 0);
  scorer.for_each_block([&](const Block& block) {
    const View weights = scorer.part(rooms[0], block, block.keys);
    const View slopes = scorer.part(rooms[1], block, block.keys);
    const View mean = scorer.part(rooms[2], block, 1);
    emit.assign(weights,
                exp_of(scorer.masked(weights, block) - block.of_queries(attention.log_sum.unsqueezed(-1))));
    scorer.draw_mask(block);
    matmul(emit, slopes, block.of_queries(slope), block.of_keys(scorer.value).transposed());
    emit.sum({{mean, block.of_queries(slope) * block.of_queries(attention.output)}});
    emit.assign(slopes, weights * (scorer.dropped(slopes, block) - mean));
    emit.assign(weights, scorer.dropped(weights, block));
    matmul(emit, block.of_queries(totals[0]), slopes, block.of_keys(scorer.key), attention.scale, 1);
    matmul(emit, block.of_keys(totals[1]), slopes.transposed(), block.of_queries(scorer.query),
           attention.scale, 1);
    matmul(emit, block.of_keys(totals[2]), weights.transposed(), block.of_queries(slope), 1, 1);
    if (results[3]) emit.assign(block.of_pairs(results[3]), slopes);
  });
  for (std::size_t i = 0; i < totals.size(); ++i) {
    const View& result = results.at(i);
    if (result && !is_same(result, totals.at(i)))
      emit.sum({{result.unsqueezed(2), in_groups(totals.at(i), result.dim(1))}});
  }
}

}  // namespace graphopt::kernels
