// How the ops that rewrites add are spelt, so that stock Paddle runs them.

#include "frameworks/paddle/paddle.hpp"

#include "frameworks/paddle/tiling.hpp"

namespace graphopt::paddle {
namespace {

ValueId emit_copy(Builder& builder, ValueId value, Copy kind) {
  const Type& type = builder.program().type_of(value);
  if (kind == Copy::Local) return emit(builder, "assign", {value}, {}, type);
  std::int64_t place = kCopyToCpu;
  if (kind == Copy::ToHost) place = kCopyToPinned;
  if (kind == Copy::ToDevice) place = kCopyToGpu;
  return emit(builder, "memcpy", {value}, {pir::int32("dst_place_type", place)}, type);
}

void mark_clone(Op& original, Op& clone, const Op& reader) {
  original.set(pir::boolean("is_recompute_op", true));
  clone.erase("is_recompute_op");
  clone.set(pir::boolean("is_recompute_bw_op", true));
  clone.erase("op_role");
  for (const char* name : {"op_role", "chunk_id"}) {
    if (const Attribute* attribute = reader.attribute(name)) clone.set(*attribute);
  }
  if (const auto* segment = original.find<std::int64_t>("fwd_recompute_id")) {
    clone.erase("fwd_recompute_id");
    clone.set(pir::int32("bwd_recompute_id", *segment));
  }
}

ValueId shape_of(Builder& builder, ValueId value) {
  return emit(builder, "shape64", {value}, {},
              Type::tensor(Element::I64, {std::ssize(builder.program().type_of(value).dims)}));
}

// Paddle's executor orders ops only by what they read and write, and its `depend` op fails under PIR.
// An in-place unsqueeze counts as a write. With no axes it does nothing, and its empty list of axes can be
// cut from the anchor's shape.
void fence(Builder& builder, const std::vector<ValueId>& values, ValueId anchor) {
  const auto rank = static_cast<std::int64_t>(builder.program().type_of(anchor).dims.size());
  ValueId no_axes = shape_of(builder, anchor);
  if (rank > 0) {
    const ValueId zero = emit_int_array(builder, {0});
    no_axes = emit_slice(builder, no_axes, zero, zero, 0);
  }
  for (const ValueId value : values)
    emit(builder, "unsqueeze_", {value, no_axes}, {}, builder.program().type_of(value));
}

void declare_input(Builder& builder, ValueId input) {
  const Type& type = builder.program().type_of(input);
  builder.value(input).stops_gradient = true;
  builder.append({.name = "pd_op.data",
                  .results = {input},
                  .attributes = {pir::string("name", builder.value(input).name), pir::shape(type.dims),
                                 pir::dtype(type.element), pir::default_place()}});
}

void declare_output(Builder& builder, ValueId value, const std::string& name) {
  const std::vector attributes{pir::string("name", name),
                               pir::int32("col", std::ssize(builder.program().outputs))};
  const ValueId fetched = emit(builder, "fetch", {value}, attributes, builder.program().type_of(value));
  builder.value(fetched).persistent = true;
}

void store_in_scope(Builder& builder, ValueId value, const std::string& name) {
  builder.value(value).persistent = true;
  append(builder, {.name = "builtin.shadow_output",
                   .operands = {value},
                   .attributes = {pir::string("output_name", name)}});
}

void define_placeholder(Builder& builder, ValueId value, ValueId shape) {
  const Type& type = builder.program().type_of(value);
  if (shape == kNone) {
    return append(builder, {.name = "pd_op.full",
                            .results = {value},
                            .attributes = {pir::shape(type.dims), pir::float64("value", 0),
                                           pir::dtype(type.element), pir::default_place()}});
  }
  append(builder, {.name = "pd_op.full_with_tensor",
                   .operands = {emit_scalar(builder, 0), shape},
                   .results = {value},
                   .attributes = {pir::dtype(type.element)}});
}

}  // namespace

const Framework& framework() {
  static const OpTable kOps(
      "pd_op.", {add_builtin_ops, add_control_ops, add_elementwise_ops, add_activation_ops, add_filling_ops,
                 add_tensor_ops, add_indexing_ops, add_reduction_ops, add_layer_ops, add_norm_ops,
                 add_loss_ops, add_image_ops, add_fused_ops, add_optimizer_ops, add_shape_rules,
                 add_scratch_rules, add_generated_defaults});
  static const Framework kPaddle{
      .ops = kOps,
      .describe = describe,
      .emit = emit_primitive,
      .norm_dims = {1},
      .remat = {.copy = emit_copy,
                .mark_clone = mark_clone,
                .fence = fence,
                .order_advice =
                    "to reach this peak in Paddle, run with graphopt.paddle or set "
                    "FLAGS_enable_pir_in_executor_trace_run=1; Paddle's CSE pass may undo recomputation"},
      .tiles = tiling::tile_ops(),
      .interface = InterfaceOps{declare_input, declare_output, shape_of, define_placeholder},
      .training = TrainingOps{emit_sum, emit_tuple, emit_members, append_update, append_loss, store_in_scope,
                              differentiate_blocks},
      .inference_flags = {"is_test", "use_global_stats"}};
  return kPaddle;
}

}  // namespace graphopt::paddle
