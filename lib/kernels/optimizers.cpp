#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

/// Computed once, and not for each element.
View scalar(Emitter& emit, const View& parameter, const Formula& formula) {
  return emit.computed(formula, {}, precision_for(parameter.element));
}

void suggest_start(Emitter& emit, const View& rate, std::initializer_list<View> moments) {
  emit.suggest(rate, {1e-3, 1e-3});
  for (const View& moment : moments) emit.suggest(moment, {0, 0});
}

}  // namespace

void descend(Emitter& emit, const Momentum& step) {
  suggest_start(emit, step.rate, {step.velocity});
  const View rate = scalar(emit, step.parameter, step.rate);
  Formula gradient = step.gradient * step.gradient_scale;
  if (step.decay != 0) gradient = gradient + step.parameter * step.decay;
  if (!step.velocity) return emit.assign(step.parameter, step.parameter - rate * gradient);
  const Formula velocity = step.velocity * step.momentum + gradient;
  const Formula direction = step.nesterov ? gradient + velocity * step.momentum : velocity;
  emit.assign({{step.parameter, step.parameter - rate * direction}, {step.velocity, velocity}});
}

void descend(Emitter& emit, const Adam& step, const std::array<Formula, 2>& powers) {
  suggest_start(emit, step.rate, {step.mean, step.mean_square});
  const Formula rate = step.rate * step.rate_scale;
  const View length = scalar(emit, step.parameter, rate / (1 - powers[0]));
  const View correction = scalar(emit, step.parameter, 1 / sqrt_of(1 - powers[1]));
  const View shrinkage = scalar(emit, step.parameter, 1 - rate * step.decoupled_decay);
  const Formula gradient = step.decay != 0 ? step.gradient + step.parameter * step.decay : step.gradient;
  const Formula mean = step.mean * step.betas[0] + gradient * (1 - step.betas[0]);
  const Formula mean_square = step.mean_square * step.betas[1] + gradient * gradient * (1 - step.betas[1]);
  const Formula change = length * mean / (sqrt_of(mean_square) * correction + step.epsilon);
  emit.assign({{step.parameter, step.parameter * shrinkage - change},
               {step.mean, mean},
               {step.mean_square, mean_square}});
}

}  // namespace graphopt::kernels
