#include "dgc/dgc.hpp"

#include <cmath>

#include <fmt/format.h>

#include "dgc/staged_math.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"

namespace graphopt {
namespace {

using Rule = OptimizerStep::Rule;

/// An update that waits for its bucket's exchange.
struct PendingUpdate {
  Op op;
  const DgcTarget* target = nullptr;
  SparseGradient selection;
  ValueId left = kNone;      ///< What stays in the residual.
  ValueId velocity = kNone;  ///< This rank's new one.
  ValueId skips = kNone;     ///< Under loss scaling: 1 if any rank's gradients have overflowed, and else 0.
};

class Compressor {
 public:
  Compressor(const Program& program, const DgcSettings& settings)
      : program_(program), settings_(settings), math_(builder_, settings.stages) {
    builder_.set_metadata({.phase = Phase::Update});
  }

  Program compress(const std::vector<DgcTarget>& targets) && {
    const auto first = std::ranges::find(targets, true, &DgcTarget::is_compressed);
    const ValueId counter = first == targets.end()
                                ? kNone
                                : math_.state(std::string(kDgcCounter), Type::tensor(Element::I64, {1}));
    for (const DgcTarget& target : targets) {
      if (target.is_compressed) plan_for(target);
    }
    auto next = targets.begin();
    for (OpId id = 0; id < program_.op_count(); ++id) {
      Op op = program_.ops[id];
      if (must_follow_bucket(op)) exchange();
      if (first != targets.end() && id == first->op) math_.advance(counter);
      for (auto [use, end] = clipped_.equal_range(id); use != end; ++use) clip(op, use->second);
      if (loosened_.contains(id)) loosened_[id]->scale_clipping(op, root_of_ranks());
      if (next != targets.end() && next->op == id) {
        add_to_bucket(std::move(op), *next++);
      } else {
        builder_.append(std::move(op));
      }
    }
    exchange();
    return finish_rewrite(std::move(builder_));
  }

 private:
  // Small contributions would be lost in half precision.
  [[nodiscard]] Element working_precision(const OptimizerStep& step) const {
    return program_.type_of(step.parameter).element == Element::F64 ? Element::F64 : Element::F32;
  }
  [[nodiscard]] bool rounds(const OptimizerStep& step) const {
    return program_.type_of(step.gradient).element != working_precision(step);
  }
  [[nodiscard]] bool is_single_rank() const { return settings_.group.ranks == 1; }

  // The paper clips a rank's share of the mean at C / sqrt(N), and a gradient here is N such shares.
  [[nodiscard]] double root_of_ranks() const {
    return std::sqrt(static_cast<double>(std::max<std::int64_t>(settings_.group.ranks, 1)));
  }

  void plan_for(const DgcTarget& target) {
    const OptimizerStep& step = target.step;
    const std::string name = fmt::format("{}residual.{}", kDgcPrefix, program_.label(step.parameter));
    const Type type = Type::tensor(working_precision(step), {program_.type_of(step.parameter).elements()});
    residuals_[target.op] = math_.state(name, type);
    if (settings_.clip_norm) clipped_.emplace(step.before_decay.op, step.before_decay.slot);
    if (step.clipping != kNone && !is_single_rank()) loosened_[step.clipping] = &step;
  }

  void clip(Op& op, Slot slot) {
    const Element element = math_.type_of(op.operands[slot]).element;
    const ValueId precise = math_.cast(op.operands[slot], element == Element::F64 ? element : Element::F32);
    const double norm = settings_.clip_norm.value_or(0) * root_of_ranks();
    op.operands[slot] = math_.cast(math_.clip_by_norm(precise, norm), element);
  }

  [[nodiscard]] bool must_follow_bucket(const Op& op) const {
    bool must = false;
    storages_.for_each_use(op, [&](Slot slot, StorageId storage) {
      const auto use = is_written_by_bucket_.find(storage);
      must |= use != is_written_by_bucket_.end() && (use->second || op.facts.may_write(slot));
    });
    return must;
  }

  /// Replaces a rank's own flag by one that is set if any rank's is, so that all skip the update or none
  /// does. Returns that as a number.
  ValueId agree_on_overflow(ValueId& flag) {
    const auto [agreed, is_new] = overflows_.try_emplace(flag);
    if (is_new) {
      const OpId source = producers_[flag];  // a collective cannot take the host's copy
      const bool is_copy = source != kNone && program_.ops[source].facts.is_copy();
      ValueId count =
          math_.reshape(math_.cast(is_copy ? program_.ops[source].operands[0] : flag, Element::F32), {1});
      if (!is_single_rank()) count = math_.all_reduce(count, settings_.group);
      const ValueId any = math_.greater_equal(count, math_.full_like(count, 1));
      agreed->second = {any, math_.cast(any, Element::F32)};
    }
    flag = agreed->second.first;
    return agreed->second.second;
  }

  void add_to_bucket(Op op, const DgcTarget& target) {
    op.for_each_use([&](Slot slot, ValueId value) {
      if (value >= program_.values.size()) return;
      for (const StorageId storage : storages_.of_value[value])
        is_written_by_bucket_[storage] |= op.facts.may_write(slot);
    });
    for (const ValueId result : op.results) {
      for (const StorageId storage : storages_.of_value[result]) is_written_by_bucket_[storage] = true;
    }
    const Element element = working_precision(target.step);
    const ValueId gradient = math_.flatten(op.operands[op.facts.update->gradient], element);
    PendingUpdate& pending =
        bucket_[{target.is_compressed, element}].emplace_back(PendingUpdate{std::move(op), &target});
    pending.selection = {.elements = math_.type_of(gradient).elements(), .spread = gradient};
    if (target.step.skip != kNone) pending.skips = agree_on_overflow(pending.op.operands[target.step.skip]);
    if (target.is_compressed) select(pending, gradient);
    bucket_bytes_ += math_.type_of(gradient).bytes();
    if (is_single_rank() || bucket_bytes_ >= settings_.bucket_bytes) exchange();
  }

  /// The new velocity, and what it adds to the residual.
  std::pair<ValueId, ValueId> correct_momentum(const OptimizerStep& step, ValueId gradient) {
    const Element element = math_.type_of(gradient).element;
    const double m = step.momentum;
    gradient = math_.times(gradient, step.gradient_scale);
    if (step.l2_decay != 0) {
      const ValueId weights = math_.flatten(step.master == kNone ? step.parameter : step.master, element);
      gradient = math_.add(gradient, math_.times(weights, step.l2_decay));
    }
    if (step.velocity == kNone) return {kNone, gradient};
    ValueId velocity = math_.flatten(step.velocity, element);
    if (!step.nesterov) {
      velocity = math_.add(math_.times(velocity, m), gradient);
      return {velocity, velocity};
    }
    // Dense: u = m u + g, and the step is m u + g. Sparse: u = m (u + g), and the step is u + g.
    velocity = math_.times(math_.add(math_.times(velocity, m, 1), gradient), 1, m);
    return {velocity, math_.add(math_.times(velocity, m, 1), gradient)};
  }

  /// Accumulates the gradient, and takes the k entries of largest magnitude out.
  void select(PendingUpdate& pending, ValueId increment) {
    const OptimizerStep& step = pending.target->step;
    SparseGradient& selection = pending.selection;
    if (step.rule == Rule::Momentum)
      std::tie(pending.velocity, increment) = correct_momentum(step, increment);
    const ValueId skips = pending.skips == kNone ? kNone : math_.cast(pending.skips, working_precision(step));
    if (skips != kNone) {  // such a step adds nothing to the residual, and takes nothing out
      const ValueId nothing = math_.full_like(increment, 0);
      increment = math_.where(math_.cast(math_.add(nothing, skips), Element::Bool), nothing, increment);
    }
    const ValueId state = residuals_.at(pending.target->op);
    const ValueId residual = math_.add(state, increment);

    std::vector<std::int64_t> counts;
    for (const DgcStage& stage : settings_.stages)  // a dense step ignores the selection, so make it cheap
      counts.push_back(stage.sparsity == 0 ? 1 : entries_sent(selection.elements, stage.sparsity));
    const ValueId count = math_.look_up(counts);
    selection.positions = math_.top_k(math_.abs(residual), count);
    selection.entries = math_.gather(residual, selection.positions);
    const ValueId zeros = math_.full_like(selection.entries, 0);
    const ValueId unsent = math_.scatter(math_.full_like(residual, 1), selection.positions, zeros);
    ValueId held_back = math_.times(unsent, 0, 1);
    if (skips != kNone) {
      held_back = math_.maximum(held_back, skips);
      selection.entries = math_.subtract(selection.entries, math_.multiply(selection.entries, skips));
    }
    pending.left = math_.multiply(residual, held_back);
    if (!std::ranges::all_of(settings_.stages, &DgcStage::gathers))
      selection.spread = math_.subtract(residual, pending.left);
    if (!rounds(step)) math_.store(state, pending.left);
    if (pending.velocity == kNone) return;
    const bool keeps_own = is_single_rank() && math_.starts_dense();
    pending.velocity = math_.multiply(
        pending.velocity,
        keeps_own ? math_.add(held_back, math_.switched(working_precision(step), 1, 0)) : held_back);
  }

  void exchange() {
    for (auto& [kind, members] : bucket_) {
      std::vector<SparseGradient> selections;
      std::vector<ValueId> means;
      for (const PendingUpdate& member : members) {
        selections.push_back(member.selection);
        means.push_back(member.selection.spread);
      }
      if (!is_single_rank())
        means = kind.first ? average_selected(math_, settings_, selections)
                           : average_dense(math_, settings_.group, means);
      for (std::size_t i = 0; i < members.size(); ++i) apply(members[i], means[i]);
    }
    bucket_.clear();
    is_written_by_bucket_.clear();
    bucket_bytes_ = 0;
  }

  // In the dense steps before the ramp, velocity follows the mean gradient, so that all ranks agree on it.
  ValueId with_shared_velocity(const PendingUpdate& pending, ValueId mean) {
    if (is_single_rank() || !math_.starts_dense()) return pending.velocity;
    const OptimizerStep& step = pending.target->step;
    if (!step.nesterov) return math_.add(pending.velocity, math_.times(mean, 1, 0));
    const ValueId carried = math_.times(math_.flatten(step.velocity, working_precision(step)), step.momentum);
    return math_.add(pending.velocity, math_.times(math_.add(mean, carried), 1 / (1 + step.momentum), 0));
  }

  void apply(PendingUpdate& pending, ValueId mean) {
    const auto& [id, step, is_compressed] = *pending.target;
    const ValueId direction = math_.shape_like(mean, step.gradient);
    if (is_compressed && rounds(step)) {  // what rounding takes off an entry stays in the residual
      const ValueId lost = math_.subtract(mean, math_.flatten(direction, working_precision(step)));
      math_.store(residuals_.at(id), math_.add(pending.left, lost));
    }
    if (is_compressed && step.rule == Rule::Momentum) {
      const ValueId velocity = pending.velocity == kNone
                                   ? kNone
                                   : math_.shape_like(with_shared_velocity(pending, mean), step.velocity);
      return step.descend(builder_, pending.op, direction, velocity);
    }
    pending.op.operands[pending.op.facts.update->gradient] = direction;
    builder_.append(std::move(pending.op));
  }

  const Program& program_;
  const DgcSettings& settings_;
  Storages storages_{program_};
  std::vector<OpId> producers_ = program_.producers();
  Builder builder_{program_};
  StagedMath math_;
  std::map<OpId, ValueId> residuals_;
  std::multimap<OpId, Slot> clipped_;
  std::map<OpId, const OptimizerStep*> loosened_;  ///< By clipping op.
  std::map<ValueId, std::pair<ValueId, ValueId>>
      overflows_;  ///< By a rank's own flag: that of all, and as a number.

  std::map<std::pair<bool, Element>, std::vector<PendingUpdate>> bucket_;  ///< By whether it is compressed.
  std::map<StorageId, bool> is_written_by_bucket_;                         ///< For each that its updates use.
  std::int64_t bucket_bytes_ = 0;
};

}  // namespace

std::int64_t entries_sent(std::int64_t elements, double sparsity) {
  constexpr std::int64_t kParts = 1'000'000'000;
  const std::int64_t density = kParts - std::llround(sparsity * kParts);
  return std::max<std::int64_t>(1, elements / kParts * density + elements % kParts * density / kParts);
}

Program compress_gradients(const Program& program, const std::vector<DgcTarget>& targets,
                           const DgcSettings& settings) {
  return Compressor(program, settings).compress(targets);
}

}  // namespace graphopt
