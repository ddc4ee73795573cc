#pragma once

// The Paddle dialect.

#include "formats/pir_attributes.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/lowering.hpp"

namespace graphopt::paddle {

using namespace kernels;  // the vocabulary of every lowering rule

const Framework& framework();
void describe(Program& program, const std::vector<OpId>& producers);

// The op families, a file each.
void add_builtin_ops(OpTable& ops);
void add_control_ops(OpTable& ops);
void add_elementwise_ops(OpTable& ops);
void add_activation_ops(OpTable& ops);
void add_filling_ops(OpTable& ops);
void add_tensor_ops(OpTable& ops);
void add_indexing_ops(OpTable& ops);
void add_reduction_ops(OpTable& ops);
void add_layer_ops(OpTable& ops);
void add_norm_ops(OpTable& ops);
void add_loss_ops(OpTable& ops);
void add_image_ops(OpTable& ops);
void add_fused_ops(OpTable& ops);
void add_optimizer_ops(OpTable& ops);

void add_shape_rules(OpTable& ops);
void add_scratch_rules(OpTable& ops);

/// Fills in, from Paddle's own op definitions, what the families leave out. It comes after them.
void add_generated_defaults(OpTable& ops);

// The default rules, for records that build on them.
std::vector<ValueId> call_gradient_op(const GradientCall& call);
void read_any_optimizer(const OpContext& call, OptimizerStep& step);

/// For an op whose gradient is made of ordinary ops. `rule` gives that of operand 0, which has `type`.
using FirstGradient = std::function<ValueId(Builder&, const Op&, ValueId gradient, const Type& type)>;
GradientRule first_gradient(const FirstGradient& rule);

/// The contents of a `full` op of one number, or of a `full_int_array`. Empty for any other value.
Integers constant_integers(const OpContext& call, Slot operand);

std::optional<double> constant_number(const OpContext& call, ValueId value);

/// The facts of an op that has no definition, from its name and the ops in its regions.
Facts undefined_op_facts(const Op& op);

/// An operand by its name in the signature; absent if the op has none such.
View named(const Lowering& call, std::string_view operand);

/// With the channels on axis 1, wherever the attribute `data_format` puts them.
View channels_first(const Lowering& call, const View& view);

/// The attribute `values`, as a constant of that shape.
View listed_values(Lowering& call, const Dims& shape);

/// Writes a gradient, summed over the axes along which its operand was broadcast to `like`. It may be absent.
void store_gradient(Lowering& call, const View& result, F terms, const View& like);

/// Whether a batch norm, or its gradient, leaves its running statistics alone.
bool uses_stored_statistics(const Op& op);

// For counting FLOPs.
double element_count(const Type& type);
double axis_size(const Type& type, std::size_t axis);

/// The first of these operands that the op has.
const Type& operand_type(const OpContext& call, std::initializer_list<std::string_view> names);

/// The forward op's result, which a gradient op gets as `out_grad`.
const Type& output_type(const OpContext& call);

/// The values of `dst_place_type`.
inline constexpr std::int64_t kCopyToCpu = 0;
inline constexpr std::int64_t kCopyToGpu = 1;
inline constexpr std::int64_t kCopyToPinned = 2;

/// Values of `reduce_type`.
inline constexpr std::int64_t kReduceBySum = 0;
inline constexpr std::int64_t kReduceByMean = 4;

/// Appends a new op, whose results stop gradients.
void append(Builder& builder, Op op);

/// The same with new results, for a `pd_op.` op by its short name.
std::vector<ValueId> emit_all(Builder& builder, std::string_view name, std::vector<ValueId> operands,
                              std::vector<Attribute> attributes, const std::vector<Type>& types);
ValueId emit(Builder& builder, std::string_view name, std::vector<ValueId> operands,
             std::vector<Attribute> attributes, const Type& type);
ValueId emit_primitive(Builder& builder, const Primitive& primitive);

/// The constants that Paddle passes as operands.
ValueId emit_scalar(Builder& builder, double value, Element element = Element::F32);
ValueId emit_int_array(Builder& builder, const Integers& values);

ValueId emit_scale(Builder& builder, ValueId value, ValueId factor, const Type& type);
ValueId emit_tuple(Builder& builder, const std::vector<ValueId>& members);
std::vector<ValueId> emit_members(Builder& builder, ValueId tuple);
ValueId emit_sum(Builder& builder, const std::vector<ValueId>& terms);

/// Of a vector; `length` is that of the result.
ValueId emit_slice(Builder& builder, ValueId vector, ValueId starts, ValueId ends, std::int64_t length);

std::vector<ValueId> differentiate_blocks(const GradientCall& call, const BlockDifferentiator& differentiate);
void append_update(Builder& builder, const OptimizerSettings& settings, std::vector<Trainable> trainables);
AddedLoss append_loss(Builder& builder, const Program& source, ValueId output, const LossSettings& settings);

}  // namespace graphopt::paddle
