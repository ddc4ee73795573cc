#pragma once

#include "frameworks/framework.hpp"

namespace graphopt::paddle {

const Framework& framework();

// Its parts, a file each.
void describe(Program& program);
double flops(const Program& program, const Op& op);
const Arithmetic& arithmetic();

/// The values of `dst_place_type`.
inline constexpr std::int64_t kCopyToCpu = 0;
inline constexpr std::int64_t kCopyToGpu = 1;
inline constexpr std::int64_t kCopyToPinned = 2;

/// Appends a `pd_op.` op with one result.
ValueId emit(Builder& builder, std::string_view name, std::vector<ValueId> operands,
             std::vector<Attribute> attributes, const Type& type);

/// The constants that Paddle passes as operands.
ValueId emit_scalar(Builder& builder, double value, Element element = Element::F32);
ValueId emit_int_array(Builder& builder, const std::vector<std::int64_t>& values);

}  // namespace graphopt::paddle
