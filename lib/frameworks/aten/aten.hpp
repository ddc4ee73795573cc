#pragma once

// The ATen dialect: PyTorch's ops, and graphopt's own. docs/torch.md says how arguments are spelt.

#include "frameworks/framework.hpp"
#include "frameworks/lowering.hpp"

namespace graphopt::aten {

const Framework& framework();

// The op families, a file each.
void add_elementwise_ops(OpTable& ops);
void add_view_ops(OpTable& ops);
void add_indexing_ops(OpTable& ops);
void add_layer_ops(OpTable& ops);
void add_graphopt_ops(OpTable& ops);

inline constexpr const char* kForeignOptimizer = "its optimizer op is not one that graphopt.torch exports";

/// Appends a new op, with the facts of its record.
void append(Builder& builder, Op op);
ValueId emit_primitive(Builder& builder, const Primitive& primitive);
Attribute dtype(Element element);

/// For inference: defines the results of `op` after the first as ones in the shape of `like`. Only the
/// backward pass and the update of statistics read them, so they are pruned later.
void fill_other_results(Builder& builder, const Op& op, ValueId like);

/// In an attribute, `{}` stands for the op's next operand.
bool is_operand(const AttributeValue& value);
bool is_operand(const Lowering& call, std::string_view attribute);

/// The attribute `name` if that is a number, and otherwise the operand in `slot`.
kernels::Formula tensor_or_number(const Lowering& call, Slot slot, std::string_view name);

/// An integer that a program with dynamic shapes may compute. If so it is operand `slot`, which advances.
kernels::Index size_argument(const Lowering& call, std::string_view name, Slot& slot,
                             std::optional<kernels::Index> fallback);

/// The part of `view` that the attributes dim, start, end and step select.
kernels::View slice_of(const Lowering& call, const kernels::View& view, Slot next_operand);

}  // namespace graphopt::aten
