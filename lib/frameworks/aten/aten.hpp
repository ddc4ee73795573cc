#pragma once

// The ATen dialect: PyTorch's ops, and graphopt's own. docs/formats.md says how arguments are spelt.

#include "frameworks/framework.hpp"
#include "frameworks/lowering.hpp"

namespace graphopt::aten {

using namespace kernels;  // the vocabulary of every lowering rule

const Framework& framework();

// The op families, a file each.
void add_elementwise_ops(OpTable& ops);
void add_activation_ops(OpTable& ops);
void add_filling_ops(OpTable& ops);
void add_view_ops(OpTable& ops);
void add_indexing_ops(OpTable& ops);
void add_reduction_ops(OpTable& ops);
void add_layer_ops(OpTable& ops);
void add_norm_ops(OpTable& ops);
void add_image_ops(OpTable& ops);
void add_attention_ops(OpTable& ops);
void add_graphopt_ops(OpTable& ops);
void add_tiling_families(OpTable& ops);  ///< It comes after the others.

inline constexpr const char* kForeignOptimizer =
    "the program's optimizer op is not one that graphopt.torch exports";

/// Appends a new op, with the facts of its record.
void append(Builder& builder, Op op);
ValueId emit_primitive(Builder& builder, const Primitive& primitive);
Attribute dtype(Element element);

/// For inference: defines the results of `op` after the first as ones in the shape of `like`. Only the
/// backward pass and the update of statistics read them, so they are pruned later.
void fill_other_results(Builder& builder, const Op& op, ValueId like);

/// In an attribute, `{}` stands for the op's next operand.
inline bool is_operand(const AttributeValue& value) {
  return std::holds_alternative<AttributeDict>(value) && std::get<AttributeDict>(value).empty();
}
inline bool is_operand(const Lowering& call, std::string_view attribute) {
  return call.attribute(attribute) != nullptr && is_operand(*call.attribute(attribute));
}

/// How many operands a size, or a list of sizes, takes up where dynamic shapes have it computed.
inline Slot computed_sizes_in(const Lowering& call, std::string_view attribute) {
  const auto is_computed = [](const AttributeValue& item) { return is_operand(item); };
  return is_operand(call, attribute)
             ? 1
             : static_cast<Slot>(std::ranges::count_if(call.items(attribute), is_computed));
}

/// Arguments that may each be a tensor or a number, by their names from operand `first` on. One that is left
/// out, or None, gives nothing.
std::vector<std::optional<Formula>> arguments(const Lowering& call,
                                              std::initializer_list<std::string_view> names, Slot first = 0);
Formula argument(const Lowering& call, std::string_view name, Slot slot);

}  // namespace graphopt::aten
