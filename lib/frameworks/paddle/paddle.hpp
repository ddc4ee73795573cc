#pragma once

#include "frameworks/framework.hpp"

namespace graphopt::paddle {

const Framework& framework();

// Its parts, a file each.
void describe(Program& program);
double flops(const Program& program, const Op& op);
const TensorBuilder& arithmetic();
const GradientRules& calculus();
void append_update(Builder& builder, const OptimizerSettings& settings, std::vector<Trainable> trainables);
void size_result(const Program& program, const std::vector<OpId>& producers, const Op& op, Slot slot,
                 Type& type);

/// The values of `dst_place_type`.
inline constexpr std::int64_t kCopyToCpu = 0;
inline constexpr std::int64_t kCopyToGpu = 1;
inline constexpr std::int64_t kCopyToPinned = 2;

/// Values of `reduce_type`.
inline constexpr std::int64_t kReduceBySum = 0;
inline constexpr std::int64_t kReduceByMean = 4;

/// Appends a `pd_op.` op with one result.
ValueId emit(Builder& builder, std::string_view name, std::vector<ValueId> operands,
             std::vector<Attribute> attributes, const Type& type);

/// The constants that Paddle passes as operands.
ValueId emit_scalar(Builder& builder, double value, Element element = Element::F32);
ValueId emit_int_array(Builder& builder, const std::vector<std::int64_t>& values);

ValueId emit_scale(Builder& builder, ValueId value, ValueId factor, const Type& type);
ValueId emit_tuple(Builder& builder, const std::vector<ValueId>& members);

/// Of a vector; `length` is that of the result.
ValueId emit_slice(Builder& builder, ValueId vector, ValueId starts, ValueId ends, std::int64_t length);

}  // namespace graphopt::paddle
