// Appends a loss, in the ops that Paddle's function of that name uses, with its mean over the batch.

#include <limits>

#include "frameworks/paddle/output_origin.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "support/error.hpp"

namespace graphopt::paddle {
namespace {

class LossBuilder {
 public:
  LossBuilder(Builder& builder, const Program& source, const LossSettings& settings)
      : builder_(builder), source_(source), settings_(settings) {}

  AddedLoss append(ValueId output) && {
    using Kind = LossSettings::Kind;
    sizes_ = source_.sized_type_of(output).dims;
    ValueId losses = kNone;
    switch (settings_.kind) {
      case Kind::CrossEntropy: losses = cross_entropy(logits(output, "softmax")); break;
      case Kind::BinaryCrossEntropy: losses = binary_cross_entropy(logits(output, "sigmoid")); break;
      case Kind::MeanSquare: losses = distance("square", widened(output)); break;
      case Kind::MeanAbsolute: losses = distance("abs", widened(output)); break;
      case Kind::Ctc: losses = ctc(logits(output, "softmax")); break;
    }
    added_.loss = emit(builder_, "mean", {losses, emit_int_array(builder_, {})},
                       {pir::boolean("keepdim", false)}, Type::tensor(type_of(losses).element, {}));
    return std::move(added_);
  }

 private:
  [[nodiscard]] const Type& type_of(ValueId value) const { return builder_.program().type_of(value); }
  ValueId widened(ValueId value) { return math_.cast(value, precision_for(type_of(value).element)); }

  // An export may end each output with a scaling by one.
  [[nodiscard]] bool changes_nothing(const Op& op) const {
    return op.facts.kind == OpKind::Copy || scales_by_one(source_, producers_, op);
  }

  /// The scores that the loss's own `activation` turns into the model's probabilities. If the model ends with
  /// that, they are its operand, which is more exact.
  ValueId logits(ValueId output, std::string_view activation) {
    if (settings_.takes_probabilities == false) return widened(output);
    OpId last = producers_[output];
    while (last != kNone && changes_nothing(source_.ops[last]))
      last = producers_[source_.ops[last].operands[0]];
    if (last != kNone && stem_of(source_.ops[last]) == activation) {
      added_.bypassed = last;
      class_axis_ = source_.ops[last].get<std::int64_t>("axis", -1);
      return widened(source_.ops[last].operands[0]);
    }
    const OutputOrigin origin = find_output_origin(source_, output);
    if (!settings_.takes_probabilities && origin.activation == kNone) return widened(output);
    if (!settings_.takes_probabilities) {
      const bool adds_up_to_one = stem_of(source_.ops[origin.activation]) == "softmax";
      if (origin.obstacle != kNone || (activation == "softmax" && !adds_up_to_one))
        fail(
            "the output comes from {}{}, so it may hold scores or probabilities; give takes=scores or "
            "takes=probabilities",
            source_.place(origin.activation),
            origin.obstacle == kNone ? "" : " by way of " + source_.place(origin.obstacle));
    }
    if (origin.activation != kNone) class_axis_ = origin.class_axis;
    added_.takes_probabilities = true;
    const ValueId chances = widened(output);
    if (activation == "softmax") return logarithm(chances);
    return math_.subtract(logarithm(chances),
                          logarithm(math_.subtract(math_.full_like(chances, 1), chances)));
  }

  // A probability that has underflowed would make the loss infinite.
  ValueId logarithm(ValueId chances) {
    const ValueId least =
        math_.full(Type::tensor(type_of(chances).element, {}), std::numeric_limits<float>::min());
    return emit(builder_, "log", {emit(builder_, "maximum", {chances, least}, {}, type_of(chances))}, {},
                type_of(chances));
  }

  ValueId add_label(const std::string& name, const Type& type, const Integers& sizes) {
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (type.dims[axis] == kDynamic && sizes[axis] != kDynamic)
        added_.sizes[fmt::format("{}.{}", name, axis)] = sizes[axis];
    }
    const ValueId label = builder_.add_input(name, type, Origin::Data);
    framework().declare_input(builder_, label);
    return label;
  }

  ValueId label_like(ValueId value) {
    return add_label(settings_.label, Type::tensor(type_of(value).element, type_of(value).dims), sizes_);
  }

  [[nodiscard]] std::int64_t class_axis() const {
    const std::int64_t rank = std::ssize(sizes_);
    if (!settings_.axis && !class_axis_)
      fail("axis: say which of the output's {} axes has the classes", rank);
    const std::int64_t axis = settings_.axis.value_or(class_axis_.value_or(-1));
    if (axis < -rank || axis >= rank) fail("axis: the output has {} axes, and so no axis {}", rank, axis);
    return axis < 0 ? axis + rank : axis;
  }

  ValueId cross_entropy(ValueId scores) {
    const std::int64_t axis = class_axis();
    Type each = Type::tensor(type_of(scores).element, type_of(scores).dims);
    if (each.dims[static_cast<std::size_t>(axis)] == 1)
      fail("the output has one class on axis {}; give another axis, or kind=bce", axis);
    each.dims[static_cast<std::size_t>(axis)] = 1;
    Integers dims = each.dims;
    dims.erase(dims.begin() + axis);
    sizes_.erase(sizes_.begin() + axis);
    const ValueId label = add_label(settings_.label, Type::tensor(Element::I64, dims), sizes_);
    const ValueId classes = emit(builder_, "unsqueeze", {label, emit_int_array(builder_, {axis})}, {},
                                 Type::tensor(Element::I64, each.dims));
    return emit_all(builder_, "cross_entropy_with_softmax", {scores, classes},
                    {pir::boolean("soft_label", false), pir::boolean("use_softmax", true),
                     pir::boolean("numeric_stable_mode", true), pir::int32("ignore_index", kIgnored),
                     pir::int32("axis", axis)},
                    {type_of(scores), each})[1];
  }

  ValueId binary_cross_entropy(ValueId scores) {
    return emit(builder_, "sigmoid_cross_entropy_with_logits", {scores, label_like(scores), kNone},
                {pir::boolean("normalize", false), pir::int32("ignore_index", kIgnored)}, type_of(scores));
  }

  ValueId distance(std::string_view measure, ValueId values) {
    const ValueId errors = emit(builder_, "subtract", {values, label_like(values)}, {}, type_of(values));
    return emit(builder_, measure, {errors}, {}, type_of(values));
  }

  // Every sample has all the frames. Its loss is divided by the length of its label.
  ValueId ctc(ValueId scores) {
    const Type& type = type_of(scores);
    if (type.dims.size() != 3 || class_axis() != 2)
      fail("kind=ctc needs an output of [batch, frames, classes], not {}", to_string(type));
    if (type.dims[2] != kDynamic && settings_.blank >= type.dims[2])
      fail("blank: the output has only {} classes", type.dims[2]);
    const std::int64_t batch = type.dims[0];
    const ValueId label =
        add_label(settings_.label, Type::tensor(Element::I32, {batch, kDynamic}), {sizes_[0], sizes_[1]});
    const ValueId lengths =
        add_label(settings_.label + "_length", Type::tensor(Element::I64, {batch}), {sizes_[0]});
    const ValueId shape = framework().interface->shape_of(builder_, scores);
    const ValueId count = math_.slice(shape, 1, 1);
    const ValueId frames = math_.multiply(math_.full_like(lengths, 1), count);
    const Type by_frame = Type::tensor(type.element, {type.dims[1], batch, type.dims[2]});
    const ValueId sequence =
        emit(builder_, "transpose", {scores}, {pir::make("perm", Integers{1, 0, 2}, "0.a_i32[]")}, by_frame);
    const ValueId losses =
        emit_all(builder_, "warpctc", {sequence, label, frames, lengths},
                 {pir::int32("blank", settings_.blank), pir::boolean("norm_by_times", false)},
                 {Type::tensor(type.element, {batch, 1}), by_frame})[0];
    const ValueId row = emit(builder_, "squeeze", {losses, emit_int_array(builder_, {1})}, {},
                             Type::tensor(type.element, {batch}));
    const ValueId length = math_.cast(lengths, type.element);
    const ValueId divisor = math_.maximum(length, math_.full_like(length, 1));  // a label may be empty
    return emit(builder_, "divide", {row, divisor}, {}, type_of(row));
  }

  static constexpr std::int64_t kIgnored = -100;

  Builder& builder_;
  const Program& source_;
  const LossSettings& settings_;
  std::vector<OpId> producers_ = source_.producers();
  TensorBuilder math_{builder_};
  Integers sizes_;                               ///< The output's dimensions, as far as they are bound.
  std::optional<std::int64_t> class_axis_ = -1;  ///< Nothing if the model does not tell.
  AddedLoss added_;
};

}  // namespace

AddedLoss append_loss(Builder& builder, const Program& source, ValueId output, const LossSettings& settings) {
  return LossBuilder(builder, source, settings).append(output);
}

}  // namespace graphopt::paddle
