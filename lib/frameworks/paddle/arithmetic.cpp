#include <array>

#include "formats/pir_attributes.hpp"
#include "frameworks/paddle/op_table.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

const Type& type_of(const Builder& builder, ValueId value) { return builder.program().type_of(value); }

/// kNone if the op has no such operand.
ValueId operand_named(const Op& op, std::string_view name) {
  const Slot slot = find_definition(op.name)->operand(name);
  return slot == kNone ? kNone : op.operands[slot];
}

// Paddle adds weight decay that the optimizer op cannot as add_n(gradient, scale(w or sign(w))).
std::optional<Use> use_before_decay(const Program& program, const std::vector<OpId>& producers,
                                    const OptimizerStep& step) {
  const auto through = [&](ValueId value, std::string_view name, Slot slot) {
    if (value == kNone || producers[value] == kNone) return kNone;
    const Op& op = program.ops[producers[value]];
    return op.name == name && slot < op.operands.size() ? op.operands[slot] : kNone;
  };
  const ValueId pair = through(step.gradient, "pd_op.add_n", 0);
  const ValueId decayed = through(through(pair, "builtin.combine", 1), "pd_op.scale", 0);
  if (decayed != step.parameter && through(decayed, "pd_op.sign", 0) != step.parameter) return std::nullopt;
  return Use{producers[pair], 0};
}

// Only all_gather has `nranks` by its definition. On all_reduce, Paddle ignores it and graphopt checks it.
std::vector<Attribute> attributes_of(const RankGroup& group) {
  return {pir::int32("ring_id", parse_integer(group.name).value_or(0)), pir::int32("nranks", group.ranks)};
}

class PaddleArithmetic final : public TensorBuilder {
 public:
  ValueId state(Builder& builder, const std::string& name, const Type& type) const override {
    const ValueId state = builder.add_state(name, type);
    framework().declare_input(builder, state);
    return state;
  }

  ValueId full(Builder& builder, const Type& type, double value) const override {
    return emit(
        builder, "full", {},
        {pir::shape(type.dims), pir::float64("value", value), pir::dtype(type.element), pir::default_place()},
        type);
  }

  ValueId full_like(Builder& builder, ValueId like, double value) const override {
    const Type& type = type_of(builder, like);
    return emit(builder, "full_like", {like, emit_scalar(builder, value)},
                {pir::dtype(type.element), pir::default_place()}, type);
  }

  ValueId integers(Builder& builder, const std::vector<std::int64_t>& values) const override {
    return emit_int_array(builder, values);
  }

  ValueId binary(Builder& builder, Binary kind, ValueId left, ValueId right) const override {
    constexpr std::array kNames{"add", "subtract", "multiply", "greater_equal"};
    return emit(builder, kNames.at(static_cast<std::size_t>(kind)), {left, right}, {},
                binary_type(builder, kind, left, right));
  }

  ValueId abs(Builder& builder, ValueId value) const override {
    return emit(builder, "abs", {value}, {}, type_of(builder, value));
  }

  ValueId cast(Builder& builder, ValueId value, Element element) const override {
    const Type& type = type_of(builder, value);
    if (type.element == element) return value;
    return emit(builder, "cast", {value}, {pir::dtype(element)}, Type::tensor(element, type.dims));
  }

  ValueId reshape(Builder& builder, ValueId value, const std::vector<std::int64_t>& dims) const override {
    const Type& type = type_of(builder, value);
    if (type.dims == dims) return value;
    return emit(builder, "reshape", {value, emit_int_array(builder, dims)}, {},
                Type::tensor(type.element, dims));
  }

  // x * (norm / max(|x|, norm)), since Paddle's clip_by_norm has only a float32 kernel on a CPU.
  ValueId clip_by_norm(Builder& builder, ValueId value, double norm) const override {
    const Type one = Type::tensor(type_of(builder, value).element, {1});
    const ValueId limit = full(builder, one, norm);
    const ValueId length =
        emit(builder, "sqrt", {emit(builder, "squared_l2_norm", {value}, {}, one)}, {}, one);
    const ValueId factor =
        emit(builder, "divide", {limit, emit(builder, "maximum", {length, limit}, {}, one)}, {}, one);
    return binary(builder, Binary::Multiply, value, factor);
  }

  ValueId positions_of_largest(Builder& builder, ValueId vector, ValueId count) const override {
    const std::vector types{builder.intern(Type::tensor(type_of(builder, vector).element, {kDynamic})),
                            builder.intern(Type::tensor(Element::I64, {kDynamic}))};
    const std::vector attributes{pir::int32("axis", -1), pir::boolean("largest", true),
                                 pir::boolean("sorted", false)};
    return builder.create("pd_op.topk", {vector, count}, attributes, types)[1];
  }

  ValueId gather(Builder& builder, ValueId vector, ValueId positions) const override {
    return emit(builder, "gather", {vector, positions, emit_scalar(builder, 0, Element::I32)}, {},
                Type::tensor(type_of(builder, vector).element, type_of(builder, positions).dims));
  }

  ValueId scatter(Builder& builder, ValueId vector, ValueId positions, ValueId items) const override {
    return emit(builder, "scatter", {vector, positions, items}, {pir::boolean("overwrite", true)},
                type_of(builder, vector));
  }

  ValueId concatenate(Builder& builder, const std::vector<ValueId>& vectors) const override {
    const ValueId tuple = emit_tuple(builder, vectors);
    return emit(builder, "concat", {tuple, emit_scalar(builder, 0, Element::I32)}, {},
                joined_type(builder, vectors));
  }

  ValueId slice(Builder& builder, ValueId vector, std::int64_t start, std::int64_t length) const override {
    const ValueId starts = emit_int_array(builder, {start});
    return emit_slice(builder, vector, starts, emit_int_array(builder, {start + length}), length);
  }

  ValueId prefix(Builder& builder, ValueId vector, ValueId count) const override {
    return emit_slice(builder, vector, emit_int_array(builder, {0}), count, kDynamic);
  }

  ValueId add_up(Builder& builder, std::int64_t length, ValueId positions, ValueId items,
                 std::int64_t /*parts*/) const override {
    const Type type = Type::tensor(type_of(builder, items).element, {length});
    return emit(builder, "scatter", {full(builder, type, 0), positions, items},
                {pir::boolean("overwrite", false)}, type);
  }

  ValueId all_reduce(Builder& builder, ValueId vector, const RankGroup& group) const override {
    std::vector<Attribute> attributes = attributes_of(group);
    attributes.push_back(pir::int32("reduce_type", kReduceBySum));
    return emit(builder, "all_reduce", {vector}, attributes, type_of(builder, vector));
  }

  ValueId all_gather(Builder& builder, ValueId vector, const RankGroup& group) const override {
    return emit(builder, "all_gather", {vector}, attributes_of(group),
                joined_type(builder, {vector}, group.ranks));
  }

  void scale_in_place_of(Builder& builder, const Op& all_reduce, double factor) const override {
    builder.create({.name = all_reduce.facts.may_write(0) ? "pd_op.scale_" : "pd_op.scale",
                    .operands = {all_reduce.operands[0], emit_scalar(builder, factor)},
                    .results = all_reduce.results,
                    .attributes = {pir::float32("bias", 0), pir::boolean("bias_after_scale", true)}});
  }

  void loosen_clipping(Op& op, double factor) const override {
    op.set(pir::float32("max_norm", op.get("max_norm", 0.0) * factor));
  }

  void store(Builder& builder, ValueId state, ValueId value) const override {
    emit(builder, "assign_out_", {value, state}, {}, type_of(builder, state));
  }

  [[nodiscard]] OptimizerStep read_step(const Program& program, const std::vector<OpId>& producers,
                                        OpId id) const override {
    const Op& op = program.ops[id];
    const Update update = op.facts.update.value_or(Update{});
    OptimizerStep step{.parameter = op.operands[update.parameter],
                       .master = operand_named(op, "master_param"),
                       .gradient = op.operands[update.gradient]};
    step.before_decay = use_before_decay(program, producers, step).value_or(Use{id, update.gradient});
    const ValueId unregularized = program.ops[step.before_decay.op].operands[step.before_decay.slot];
    const OpId source = unregularized == kNone ? kNone : producers[unregularized];
    if (source != kNone && program.ops[source].name == "pd_op.clip_by_norm") step.clipping = source;
    if (operand_named(op, "skip_update") != kNone) {
      step.obstacle = "its update is skipped when gradients overflow, which would spoil the residual";
    }
    if (!op.metadata.mesh.empty()) step.obstacle = "it is on a process mesh";
    if (op.name == "pd_op.sgd_") step.rule = OptimizerStep::Rule::Sgd;
    if (op.name != "pd_op.momentum_") return step;

    step.rule = OptimizerStep::Rule::Momentum;
    step.velocity = operand_named(op, "velocity");
    if (step.velocity == kNone) step.obstacle = "its Momentum op has no velocity";
    step.momentum = op.get("mu", 0.0);
    step.nesterov = op.get("use_nesterov", false);
    step.gradient_scale = op.get("rescale_grad", 1.0);
    if (op.get<std::string>("regularization_method", "") == "l2_decay")
      step.l2_decay = op.get("regularization_coeff", 0.0);
    return step;
  }

  void descend(Builder& builder, const Op& momentum_op, ValueId direction, ValueId velocity) const override {
    const auto operand = [&](std::string_view name) { return operand_named(momentum_op, name); };
    const std::vector<ValueId>& results = momentum_op.results;
    builder.append(
        {.name = "pd_op.assign_out_", .operands = {velocity, operand("velocity")}, .results = {results[1]}});
    builder.append(
        {.name = "pd_op.sgd_",
         .operands = {operand("param"), operand("learning_rate"), direction, operand("master_param")},
         .results = {results[0], results[2]},
         .attributes = {pir::boolean("multi_precision", momentum_op.get("multi_precision", false))}});
  }
};

}  // namespace

const TensorBuilder& arithmetic() {
  static const PaddleArithmetic kArithmetic;
  return kArithmetic;
}

}  // namespace graphopt::paddle
