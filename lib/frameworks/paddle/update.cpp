// Appends the update of a training step, in the ops that Paddle's optimizers use. Added state starts at zero,
// so Paddle's initial values are added to it while a flag is still zero.

#include <map>

#include "frameworks/paddle/paddle.hpp"

namespace graphopt::paddle {
namespace {

using Clipping = OptimizerSettings::Clipping;
using Optimizer = OptimizerSettings::Kind;

class UpdateBuilder {
 public:
  UpdateBuilder(Builder& builder, const OptimizerSettings& settings)
      : builder_(builder), settings_(settings) {}

  void append(std::vector<Trainable> trainables) {
    const Type one = Type::tensor(Element::F32, {1});
    const ValueId chosen = math_.state("graphopt.learning_rate", one);
    rate_ = with_initial_value(chosen, math_.state("graphopt.learning_rate_is_set", one), settings_.rate);
    if (settings_.kind == Optimizer::AdamW) has_begun_ = math_.state("graphopt.adamw.has_begun", one);
    if (settings_.clipping == Clipping::GlobalNorm) find_global_factor(trainables);
    for (Trainable& trainable : trainables) {
      if (settings_.has_master_weights &&
          precision_of(trainable.parameter) != type_of(trainable.parameter).element)
        move_to_master(trainable);
      trainable.gradient = clip(trainable.gradient);
      if (settings_.kind == Optimizer::Sgd) sgd(trainable);
      if (settings_.kind == Optimizer::Momentum) momentum(trainable);
      if (settings_.kind == Optimizer::AdamW) adamw(trainable);
    }
    for (const auto& [master, parameter] : owners_)
      math_.store(parameter, math_.cast(master, type_of(parameter).element));
    if (has_begun_ != kNone) math_.store(has_begun_, math_.full(one, 1));
  }

 private:
  [[nodiscard]] const Type& type_of(ValueId value) const { return builder_.program().type_of(value); }
  [[nodiscard]] Element precision_of(ValueId value) const { return precision_for(type_of(value).element); }
  ValueId scalar(Element element, double value) { return math_.full(Type::tensor(element, {1}), value); }

  /// `state`, plus `start` while `flag` is zero.
  ValueId with_initial_value(ValueId state, ValueId flag, double start) {
    const Element element = type_of(state).element;
    const ValueId is_first = math_.subtract(scalar(Element::F32, 1), flag);
    const ValueId factor = math_.cast(is_first, element);
    return math_.add(state, math_.multiply(factor, scalar(element, start)));
  }

  ValueId state_for(ValueId parameter, std::string_view name, const std::optional<Integers>& dims = {}) {
    const ValueId owner = owners_.contains(parameter) ? owners_.at(parameter) : parameter;
    return math_.state(fmt::format("graphopt.{}.{}", name, builder_.program().label(owner)),
                       Type::tensor(precision_of(parameter), dims.value_or(type_of(parameter).dims)));
  }

  // An entry of the master copy counts only while it rounds to the parameter's. So it needs no initial value,
  // and follows weights that are loaded later.
  void move_to_master(Trainable& trainable) {
    const ValueId master = state_for(trainable.parameter, "master");
    const ValueId present = math_.cast(trainable.parameter, Element::F32);
    const ValueId rounded =
        math_.cast(math_.cast(master, type_of(trainable.parameter).element), Element::F32);
    const ValueId holds =
        emit(builder_, "equal", {rounded, present}, {}, Type::tensor(Element::Bool, type_of(master).dims));
    math_.store(master, math_.where(holds, master, present));
    owners_[master] = std::exchange(trainable.parameter, master);
    trainable.gradient = math_.cast(trainable.gradient, Element::F32);
  }

  void find_global_factor(const std::vector<Trainable>& trainables) {
    const bool is_wide = std::ranges::any_of(
        trainables, [&](const Trainable& each) { return precision_of(each.gradient) == Element::F64; });
    const Type one = Type::tensor(is_wide ? Element::F64 : Element::F32, {1});
    std::vector<ValueId> squares;
    for (const Trainable& trainable : trainables)
      squares.push_back(
          emit(builder_, "squared_l2_norm", {math_.cast(trainable.gradient, one.element)}, {}, one));
    const ValueId norm = emit(builder_, "sqrt", {emit_sum(builder_, squares)}, {}, one);
    global_factor_ = math_.clipping_factor(norm, math_.full(one, settings_.clipping_limit));
  }

  ValueId clip(ValueId gradient) {
    const Type& type = type_of(gradient);
    const double limit = settings_.clipping_limit;
    switch (settings_.clipping) {
      case Clipping::None: return gradient;
      case Clipping::Value:
        return emit(builder_, "clip", {gradient, emit_scalar(builder_, -limit), emit_scalar(builder_, limit)},
                    {}, type);
      case Clipping::Norm:
        if (type.element != Element::F32) return math_.clip_by_norm(gradient, limit);
        return emit(builder_, "clip_by_norm", {gradient}, {pir::float32("max_norm", limit)}, type);
      default:
        return emit(builder_, "multiply",
                    {gradient, math_.reshape(math_.cast(global_factor_, type.element), {})}, {}, type);
    }
  }

  /// Its results are the operands in `written`, each in place.
  void update(std::string_view name, std::vector<ValueId> operands, std::initializer_list<Slot> written,
              std::vector<Attribute> attributes) {
    std::vector<Type> types;
    for (const Slot slot : written)
      types.push_back(operands[slot] == kNone ? Type() : type_of(operands[slot]));
    attributes.push_back(pir::boolean("multi_precision", false));
    emit_all(builder_, name, std::move(operands), std::move(attributes), types);
  }

  ValueId rate_for(ValueId parameter) { return math_.cast(rate_, precision_of(parameter)); }

  void sgd(Trainable trainable) {
    auto& [parameter, gradient, decays] = trainable;
    if (decays && settings_.weight_decay != 0) {
      const ValueId decay =
          emit_scale(builder_, parameter, emit_scalar(builder_, settings_.weight_decay), type_of(parameter));
      gradient = emit_sum(builder_, {gradient, decay});
    }
    update("sgd_", {parameter, rate_for(parameter), gradient, kNone}, {0, 3}, {});
  }

  void momentum(const Trainable& trainable) {
    const auto& [parameter, gradient, decays] = trainable;
    const double decay = decays ? settings_.weight_decay : 0;
    update("momentum_", {parameter, gradient, state_for(parameter, "velocity"), rate_for(parameter), kNone},
           {0, 2, 4},
           {pir::float32("mu", settings_.momentum), pir::boolean("use_nesterov", settings_.nesterov),
            pir::string("regularization_method", decay != 0 ? "l2_decay" : ""),
            pir::float32("regularization_coeff", decay), pir::float32("rescale_grad", 1)});
  }

  /// Each parameter has its own power of a beta, since the op writes it.
  ValueId power_for(ValueId parameter, std::string_view name, double beta) {
    const ValueId state = state_for(parameter, name, Integers{1});
    const auto [start, is_new] = first_powers_.try_emplace({precision_of(parameter), beta});
    if (is_new) start->second = with_initial_value(scalar(precision_of(parameter), 0), has_begun_, beta);
    return emit(builder_, "add_", {state, start->second}, {}, type_of(state));
  }

  void adamw(const Trainable& trainable) {
    const auto& [parameter, gradient, decays] = trainable;
    update("adamw_",
           {parameter, gradient, rate_for(parameter), state_for(parameter, "moment1"),
            state_for(parameter, "moment2"), kNone, power_for(parameter, "beta1_power", settings_.beta1),
            power_for(parameter, "beta2_power", settings_.beta2), kNone, kNone,
            emit_scalar(builder_, settings_.beta1), emit_scalar(builder_, settings_.beta2),
            emit_scalar(builder_, settings_.epsilon)},
           {0, 3, 4, 5, 6, 7, 8},
           {pir::float32("lr_ratio", 1), pir::float32("coeff", settings_.weight_decay),
            pir::boolean("with_decay", decays), pir::boolean("lazy_mode", false),
            pir::int64("min_row_size_to_use_multithread", 1000), pir::boolean("use_global_beta_pow", false),
            pir::boolean("amsgrad", false)});
  }

  Builder& builder_;
  const OptimizerSettings& settings_;
  TensorBuilder math_{builder_};
  ValueId rate_ = kNone;
  ValueId has_begun_ = kNone;
  ValueId global_factor_ = kNone;
  std::map<std::pair<Element, double>, ValueId> first_powers_;
  std::map<ValueId, ValueId> owners_;  ///< The parameter of each master copy.
};

}  // namespace

void append_update(Builder& builder, const OptimizerSettings& settings, std::vector<Trainable> trainables) {
  UpdateBuilder(builder, settings).append(std::move(trainables));
}

}  // namespace graphopt::paddle
