// How the ops that rescheduling adds are spelt, so that stock Paddle runs them.

#include "frameworks/paddle/paddle.hpp"

#include <limits>

#include <fmt/format.h>

#include "formats/pir_attributes.hpp"
#include "frameworks/paddle/op_table.hpp"

namespace graphopt::paddle {
namespace {

void copy_attribute(const Op& from, std::string_view name, Op& to) {
  const auto attribute = std::ranges::find(from.attributes, name, &Attribute::name);
  if (attribute != from.attributes.end()) to.set(*attribute);
}

class Paddle final : public Framework {
 public:
  void describe(Program& program) const override { paddle::describe(program); }
  [[nodiscard]] double flops(const Program& program, const Op& op) const override {
    return paddle::flops(program, op);
  }
  [[nodiscard]] const TensorBuilder& arithmetic() const override { return paddle::arithmetic(); }

  [[nodiscard]] const GradientRules* calculus() const override { return &paddle::calculus(); }

  [[nodiscard]] Facts facts_by_name(const std::string& name) const override {
    const Definition* definition = find_definition(name);
    return definition == nullptr ? Facts{} : definition->facts;
  }

  void size_result(const Program& program, const std::vector<OpId>& producers, const Op& op, Slot slot,
                   Type& type) const override {
    paddle::size_result(program, producers, op, slot, type);
  }

  void declare_input(Builder& builder, ValueId input) const override {
    const Type& type = builder.program().type_of(input);
    builder.append({.name = "pd_op.data",
                    .results = {input},
                    .attributes = {pir::string("name", builder.program().values[input].name),
                                   pir::shape(type.dims), pir::dtype(type.element), pir::default_place()}});
  }

  void declare_output(Builder& builder, ValueId value, const std::string& name) const override {
    const std::vector attributes{pir::string("name", name),
                                 pir::int32("col", std::ssize(builder.program().outputs))};
    builder.make_persistent(emit(builder, "fetch", {value}, attributes, builder.program().type_of(value)));
    builder.add_output(name, value);
  }

  void append_in_mode(Builder& builder, const Op& op, bool trains) const override {
    Op changed = op;
    if (op.get("is_test", !trains) == trains) {
      changed.set(pir::boolean("is_test", !trains));
      if (op.find<bool>("use_global_stats") != nullptr)
        changed.set(pir::boolean("use_global_stats", !trains));
    }
    builder.append(std::move(changed));
  }

  [[nodiscard]] bool has_stand_ins() const override { return true; }

  void stand_in(Builder& builder, ValueId value, ValueId shape) const override {
    const Type& type = builder.program().type_of(value);
    if (shape == kNone) {
      return builder.create({.name = "pd_op.full",
                             .results = {value},
                             .attributes = {pir::shape(type.dims), pir::float64("value", 0),
                                            pir::dtype(type.element), pir::default_place()}});
    }
    builder.create({.name = "pd_op.full_with_tensor",
                    .operands = {emit_scalar(builder, 0), shape},
                    .results = {value},
                    .attributes = {pir::dtype(type.element)}});
  }

  ValueId shape_of(Builder& builder, ValueId value) const override {
    return emit(builder, "shape64", {value}, {},
                Type::tensor(Element::I64, {std::ssize(builder.program().type_of(value).dims)}));
  }

  ValueId copy(Builder& builder, ValueId value, Copy kind) const override {
    const Type& type = builder.program().type_of(value);
    if (kind == Copy::Local) return emit(builder, "assign", {value}, {}, type);
    std::int64_t place = kCopyToCpu;
    if (kind == Copy::ToHost) place = kCopyToPinned;
    if (kind == Copy::ToDevice) place = kCopyToGpu;
    return emit(builder, "memcpy", {value}, {pir::int32("dst_place_type", place)}, type);
  }

  void mark_clone(Op& original, Op& clone, const Op& reader) const override {
    original.set(pir::boolean("is_recompute_op", true));
    clone.erase("is_recompute_op");
    clone.set(pir::boolean("is_recompute_bw_op", true));
    clone.erase("op_role");
    for (const char* name : {"op_role", "chunk_id"}) copy_attribute(reader, name, clone);
    if (const auto* segment = original.find<std::int64_t>("fwd_recompute_id")) {
      clone.erase("fwd_recompute_id");
      clone.set(pir::int32("bwd_recompute_id", *segment));
    }
  }

  // dropout_grad scales the kept elements just as dropout does. It multiplies the others by zero, which
  // would give -0 or NaN where dropout gives 0, so those are cleared first.
  ValueId apply_mask(Builder& builder, const Op& op) const override {
    const ValueId input = op.operands[0];
    const ValueId mask = op.results[1];
    const Type& type = builder.program().type_of(input);
    const ValueId kept = paddle::arithmetic().cast(builder, mask, Element::Bool);
    const ValueId zeros = paddle::arithmetic().full_like(builder, input, 0);
    const ValueId cleared = emit(builder, "where", {kept, input, zeros}, {}, type);
    const std::vector attributes{pir::boolean("is_test", false),
                                 pir::string("mode", op.get<std::string>("mode", ""))};
    return emit(builder, "dropout_grad", {mask, cleared, op.operands[2]}, attributes, type);
  }

  // Paddle's own `seed` op takes system entropy; `randint` obeys paddle.seed, and can leave out zero.
  std::optional<std::vector<ValueId>> draw_seed(Builder& builder, const Op& op) const override {
    if (op.facts.mask == kNone || op.operands[1] != kNone || op.get("fix_seed", false)) return std::nullopt;
    const std::vector attributes{pir::int32("low", 1),
                                 pir::int32("high", std::numeric_limits<std::int32_t>::max()),
                                 pir::dtype(Element::I32), pir::cpu_place()};
    std::vector<ValueId> operands = op.operands;
    operands[1] =
        emit(builder, "randint", {emit_int_array(builder, {1})}, attributes, Type::tensor(Element::I32, {1}));
    return operands;
  }

  [[nodiscard]] std::string order_advice() const override {
    return "Paddle keeps file order, and so reaches this peak, with "
           "FLAGS_enable_pir_in_executor_trace_run=1; "
           "graphopt.paddle sets it. Paddle's CSE pass, which Executor.run does not apply, would merge "
           "clones";
  }

  // Paddle's executor orders ops only by what they read and write, and its `depend` op fails under PIR.
  // An in-place unsqueeze counts as a write. With no axes it does nothing, and its empty list of axes can be
  // cut from the anchor's shape.
  void fence(Builder& builder, const std::vector<ValueId>& values, ValueId anchor) const override {
    const auto rank = static_cast<std::int64_t>(builder.program().type_of(anchor).dims.size());
    ValueId no_axes = shape_of(builder, anchor);
    if (rank > 0) {
      const ValueId zero = emit_int_array(builder, {0});
      no_axes = emit_slice(builder, no_axes, zero, zero, 0);
    }
    for (const ValueId value : values)
      emit(builder, "unsqueeze_", {value, no_axes}, {}, builder.program().type_of(value));
  }
};

}  // namespace

const Framework& framework() {
  static const Paddle kPaddle;
  return kPaddle;
}

ValueId emit(Builder& builder, std::string_view name, std::vector<ValueId> operands,
             std::vector<Attribute> attributes, const Type& type) {
  return builder.create(fmt::format("pd_op.{}", name), std::move(operands), std::move(attributes),
                        {builder.intern(type)})[0];
}

ValueId emit_scalar(Builder& builder, double value, Element element) {
  return emit(builder, "full", {},
              {pir::shape({1}), pir::float64("value", value), pir::dtype(element), pir::cpu_place()},
              Type::tensor(element, {1}));
}

ValueId emit_int_array(Builder& builder, const std::vector<std::int64_t>& values) {
  return emit(builder, "full_int_array", {},
              {pir::int64_list("value", values), pir::dtype(Element::I64), pir::cpu_place()},
              Type::tensor(Element::I64, {static_cast<std::int64_t>(values.size())}));
}

ValueId emit_scale(Builder& builder, ValueId value, ValueId factor, const Type& type) {
  return emit(builder, "scale", {value, factor},
              {pir::float32("bias", 0), pir::boolean("bias_after_scale", true)}, type);
}

ValueId emit_tuple(Builder& builder, const std::vector<ValueId>& members) {
  Type type{.kind = Type::Kind::Tuple};
  for (const ValueId member : members) type.members.push_back(builder.program().type_of(member));
  return builder.create("builtin.combine", members, {}, {builder.intern(type)})[0];
}

ValueId emit_slice(Builder& builder, ValueId vector, ValueId starts, ValueId ends, std::int64_t length) {
  const std::vector attributes{pir::int64_list("axes", {0}),
                               pir::int64_list("infer_flags", {length == kDynamic ? -1 : 1}),
                               pir::int64_list("decrease_axis", {})};
  return emit(builder, "slice", {vector, starts, ends}, attributes,
              Type::tensor(builder.program().type_of(vector).element, {length}));
}

}  // namespace graphopt::paddle
