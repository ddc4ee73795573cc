#include "rewrite/dgc.hpp"

#include <cmath>
#include <map>

#include <fmt/format.h>

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {
namespace {

using Binary = Arithmetic::Binary;
using Rule = OptimizerStep::Rule;

// The step is straight-line code. Dense and sparse steps differ by factors of exactly 0 or 1, which is why
// one recurrence can serve both without changing a bit of either.
class Compressor {
 public:
  Compressor(const Program& program, const DgcSettings& settings)
      : program_(program), settings_(settings), math_(framework_of(program).arithmetic()), builder_(program) {
    builder_.set_marks({.phase = Phase::Update});
  }

  Program compress(const std::vector<DgcTarget>& targets) && {
    const ValueId counter = math_.state(builder_, std::string(kDgcCounter), Type::tensor(Element::I64, {1}));
    std::map<OpId, std::pair<const OptimizerStep*, ValueId>> residuals;
    std::multimap<OpId, Slot> clipped;
    for (const auto& [op, step] : targets) {
      const std::string name = fmt::format("graphopt.dgc.residual.{}", program_.label(step.parameter));
      const Type type = Type::tensor(working_precision(step), {program_.type_of(step.parameter).elements()});
      residuals[op] = {&step, math_.state(builder_, name, type)};
      if (settings_.clip_norm) clipped.emplace(step.before_decay.op, step.before_decay.slot);
    }

    for (OpId id = 0; id < program_.op_count(); ++id) {
      Op op = program_.ops[id];
      if (id == targets.front().op) advance(counter);
      for (auto [use, end] = clipped.equal_range(id); use != end; ++use) clip(op, use->second);
      if (const auto target = residuals.find(id); target != residuals.end()) {
        update(std::move(op), *target->second.first, target->second.second);
      } else {
        builder_.append(std::move(op));
      }
    }
    Program result = std::move(builder_).finish();
    prepare(result);
    return result;
  }

 private:
  // Small contributions would be lost in a half-precision residual.
  [[nodiscard]] Element working_precision(const OptimizerStep& step) const {
    return program_.type_of(step.parameter).element == Element::F64 ? Element::F64 : Element::F32;
  }

  [[nodiscard]] const Type& type_of(ValueId value) const { return builder_.program().type_of(value); }
  ValueId add(ValueId left, ValueId right) { return math_.binary(builder_, Binary::Add, left, right); }
  ValueId subtract(ValueId left, ValueId right) {
    return math_.binary(builder_, Binary::Subtract, left, right);
  }
  ValueId multiply(ValueId left, ValueId right) {
    return math_.binary(builder_, Binary::Multiply, left, right);
  }
  ValueId scalar(Element element, double value) {
    return math_.full(builder_, Type::tensor(element, {1}), value);
  }
  ValueId times(ValueId value, double factor) {
    return factor == 1 ? value : multiply(value, scalar(type_of(value).element, factor));
  }

  ValueId flatten(ValueId value, Element element) {
    return math_.cast(builder_, math_.reshape(builder_, value, {type_of(value).elements()}), element);
  }

  ValueId shape_like(ValueId vector, ValueId like) {
    return math_.reshape(builder_, math_.cast(builder_, vector, type_of(like).element), type_of(like).dims);
  }

  void clip(Op& op, Slot slot) {
    const Element element = type_of(op.operands[slot]).element;
    const ValueId precise =
        math_.cast(builder_, op.operands[slot], element == Element::F64 ? element : Element::F32);
    op.operands[slot] =
        math_.cast(builder_, math_.clip_by_norm(builder_, precise, settings_.clip_norm.value_or(0)), element);
    op.edited = true;
  }

  // Works out the stage from the counter, which then counts this step.
  void advance(ValueId counter) {
    for (const std::int64_t start : stage_starts(settings_)) {
      const ValueId reached =
          math_.binary(builder_, Binary::GreaterEqual, counter, math_.integers(builder_, {start}));
      if (is_sparse_ == kNone) is_sparse_ = reached;
      const ValueId one_more = math_.cast(builder_, reached, Element::I64);
      stage_ = stage_ == kNone ? one_more : add(stage_, one_more);
    }
    math_.store(builder_, counter, add(counter, math_.integers(builder_, {1})));
  }

  [[nodiscard]] bool starts_dense() const { return settings_.rampup_begin_step > 0; }

  /// A scalar that is `dense` before the ramp begins and `sparse` from then on.
  ValueId switched(Element element, double dense, double sparse) {
    const auto [entry, is_new] = switched_.try_emplace({element, dense, sparse});
    if (is_new) {
      const ValueId on = math_.cast(builder_, is_sparse_, element);
      entry->second = add(times(on, sparse), times(subtract(scalar(element, 1), on), dense));
    }
    return entry->second;
  }

  ValueId times(ValueId value, double dense, double sparse) {
    return starts_dense() ? multiply(value, switched(type_of(value).element, dense, sparse))
                          : times(value, sparse);
  }

  /// Zero at the k entries of largest magnitude, and one elsewhere.
  ValueId unsent_mask(ValueId residual) {
    const Type& type = type_of(residual);
    std::vector<std::int64_t> counts{1};  // a dense step ignores the selection, so make it cheap
    for (const double sparsity : settings_.sparsity)
      counts.push_back(entries_sent(type.elements(), sparsity));
    const ValueId count = math_.gather(builder_, math_.integers(builder_, counts), stage_);
    const ValueId largest = math_.positions_of_largest(builder_, math_.abs(builder_, residual), count);
    const ValueId zeros = math_.full_like(builder_, math_.gather(builder_, residual, largest), 0);
    return math_.scatter(builder_, math_.full_like(builder_, residual, 1), largest, zeros);
  }

  /// The new velocity, and what it adds to the residual.
  std::pair<ValueId, ValueId> correct_momentum(const OptimizerStep& step, ValueId gradient) {
    const Element element = type_of(gradient).element;
    const double m = step.momentum;
    gradient = times(gradient, step.gradient_scale);
    if (step.l2_decay != 0) {
      gradient = add(gradient, times(flatten(step.master == kNone ? step.parameter : step.master, element),
                                     step.l2_decay));
    }
    if (step.velocity == kNone) return {kNone, gradient};
    ValueId velocity = flatten(step.velocity, element);
    if (!step.nesterov) {
      velocity = add(times(velocity, m), gradient);
      return {velocity, velocity};
    }
    // Dense: u = m u + g, and the step is m u + g. Sparse: u = m (u + g), and the step is u + g.
    velocity = times(add(times(velocity, m, 1), gradient), 1, m);
    return {velocity, add(times(velocity, m, 1), gradient)};
  }

  void update(Op op, const OptimizerStep& step, ValueId residual_state) {
    const Slot slot = op.facts.update.value_or(Update{}).gradient;
    const Element element = working_precision(step);
    ValueId increment = flatten(op.operands[slot], element);
    ValueId velocity = kNone;
    if (step.rule == Rule::Momentum) std::tie(velocity, increment) = correct_momentum(step, increment);

    const ValueId residual = add(residual_state, increment);
    const ValueId unsent = unsent_mask(residual);
    const ValueId held_back = times(unsent, 0, 1);
    const ValueId left = multiply(residual, held_back);
    const ValueId direction = shape_like(subtract(residual, left), step.gradient);
    // What rounding to half precision takes off an entry stays in the residual.
    const bool rounds = type_of(direction).element != element;
    math_.store(builder_, residual_state, rounds ? subtract(residual, flatten(direction, element)) : left);

    if (step.rule == Rule::Momentum) {
      if (velocity != kNone) {
        const ValueId mask = starts_dense() ? add(held_back, switched(element, 1, 0)) : held_back;
        velocity = shape_like(multiply(velocity, mask), step.velocity);
      }
      math_.descend(builder_, op, direction, velocity);
    } else {
      op.operands[slot] = direction;
      op.edited = true;
      builder_.append(std::move(op));
    }
  }

  const Program& program_;
  const DgcSettings& settings_;
  const Arithmetic& math_;
  Builder builder_;
  ValueId is_sparse_ = kNone;
  ValueId stage_ = kNone;  ///< 0 while dense, then 1 for the first sparsity, and so on.
  std::map<std::tuple<Element, double, double>, ValueId> switched_;
};

}  // namespace

std::int64_t entries_sent(std::int64_t elements, double sparsity) {
  constexpr std::int64_t kParts = 1'000'000'000;
  const std::int64_t density = kParts - std::llround(sparsity * kParts);
  return std::max<std::int64_t>(1, elements / kParts * density + elements % kParts * density / kParts);
}

std::vector<std::int64_t> stage_starts(const DgcSettings& settings) {
  const auto stages = static_cast<std::int64_t>(settings.sparsity.size());
  std::vector<std::int64_t> starts;
  for (std::int64_t stage = 0; stage < stages; ++stage) {
    starts.push_back(settings.rampup_begin_step + (stage * settings.rampup_step + stages - 1) / stages);
  }
  return starts;
}

Program compress_gradients(const Program& program, const std::vector<DgcTarget>& targets,
                           const DgcSettings& settings) {
  return Compressor(program, settings).compress(targets);
}

}  // namespace graphopt
