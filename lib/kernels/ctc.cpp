#include "kernels/ctc.hpp"

#include "kernels/indexing.hpp"
#include "kernels/reductions.hpp"

namespace graphopt::kernels {
namespace {

constexpr double kNever = -1e30;  ///< The logarithm of no chance. It is finite, so that differences are too.

Formula log_sum(F a, F b) { return maximum(a, b) + log_of(exp_of(magnitude(a - b) * -1) + 1); }

/// Each label with a blank before and after each of its classes: [batch, states].
View spell_states(Emitter& emit, const CtcTargets& targets) {
  const Index longest = targets.labels.dim(1);
  const auto blank = static_cast<double>(targets.blank);
  const View states = emit.computed(blank, {targets.labels.dim(0), 2 * longest + 1}, Element::I64);
  emit.assign(states.sliced(1, 1, longest, 2),
              choose(less(emit.iota(longest), targets.label_lengths.unsqueezed(1)), targets.labels, blank));
  return states;
}

}  // namespace

void ctc_loss(Emitter& emit, const View& losses, const View& gradient, const View& scores,
              const CtcTargets& targets) {
  if (scores.rank != 3 || targets.labels.rank != 2)
    fail("the op needs scores of three axes and labels of two");
  const Index frames = scores.dim(0);
  const Index batch = scores.dim(1);
  emit.limit_indices(targets.labels, scores.dim(2));
  emit.limit_indices(targets.frame_counts, frames + 1);
  emit.limit_indices(targets.label_lengths, targets.labels.dim(1) + 1);
  const View states = spell_states(emit, targets);
  const Index count = states.dim(1);
  const Dims all{frames, batch, count};
  const View log_chances =
      emit.computed(log_sum_exp(emit, scores, {2}).subtract_from(scores), scores.shape(), Element::F64);
  const View emitted = emit.scratch(all, Element::F64);
  take_along(emit, emitted, log_chances, 2, states.broadcast(all));

  // A path may skip the blank between two classes that differ. Two more states on one side are never reached.
  const View skip_costs = emit.computed(kNever, {batch, count + 2}, Element::F64);
  if (count > 2)
    emit.assign(skip_costs.sliced(1, 2, count - 2),
                choose(equal(states.sliced(1, 2, count - 2), states.sliced(1, 0, count - 2)), kNever, 0));
  const View forward = emit.computed(kNever, {frames + 1, batch, count + 2}, Element::F64);
  const View backward = emit.computed(kNever, {frames + 1, batch, count + 2}, Element::F64);
  const auto at = [&](const View& table, Index frame, Index shift) {
    return table.selected(0, frame).sliced(1, shift, count);
  };
  const View last_frames = targets.frame_counts.unsqueezed(1);
  const View ended =
      emit.computed(choose(equal(emit.iota(count), targets.label_lengths.unsqueezed(1) * 2), 0, kNever),
                    {batch, count}, Element::F64);
  emit.assign(forward.selected(0, 0).selected(1, 2), 0);
  emit.assign(at(backward, frames, 0), ended);
  for (Index done = 0; done < frames; ++done) {
    const Formula arrives = log_sum(log_sum(at(forward, done, 2), at(forward, done, 1)),
                                    at(forward, done, 0) + skip_costs.sliced(1, 0, count));
    emit.assign(at(forward, done + 1, 2), arrives + emitted.selected(0, done));
    const Index frame = frames - 1 - done;
    const Formula leaves = log_sum(log_sum(at(backward, frame + 1, 0), at(backward, frame + 1, 1)),
                                   at(backward, frame + 1, 2) + skip_costs.sliced(1, 2, count));
    emit.assign(at(backward, frame, 0), choose(less(static_cast<double>(frame), last_frames),
                                               leaves + emitted.selected(0, frame), ended));
  }

  const View start = backward.selected(0, 0);
  const View likelihood =
      emit.computed(log_sum(start.sliced(1, 0, 1), start.sliced(1, 1, 1)), {batch, 1}, Element::F64);
  const Formula fits = less(kNever / 2, likelihood);
  emit.assign(losses.reshaped({batch, 1}), choose(fits, likelihood * -1, 0));
  const View counts = emit.computed(fits * less(emit.iota(frames).reshaped({frames, 1, 1}), last_frames),
                                    {frames, batch, 1}, Element::Bool);
  const Formula through =
      forward.sliced(0, 1, frames).sliced(2, 2, count) + backward.sliced(0, 0, frames).sliced(2, 0, count);
  emit.assign(gradient, choose(counts, exp_of(log_chances), 0));
  put_along(
      emit, gradient, 2, states.broadcast(all),
      emit.computed(choose(counts, exp_of(through - emitted - likelihood) * -1, 0), all, gradient.element),
      Reduction::Sum);
}

}  // namespace graphopt::kernels
