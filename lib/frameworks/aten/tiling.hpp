#pragma once

// The tiling rules that ATen's op records choose from. tests/torch/test_tiling_rules.py holds them to
// PyTorch.

#include "frameworks/op_table.hpp"

namespace graphopt::aten::tiling {

using Linear = std::vector<std::vector<TensorIndex>>;
using Call = const OpContext&;

/// `words` are as for `TilingRule::label`.
TilingRuleMaker spelt(const char* words, const Linear& linear = {});
TilingRuleMaker pointwise(const Linear& linear = {});

/// Its tensors have one shape, and it mixes elements along the axis of the attribute `dim`.
TilingRuleMaker along_dim(const Linear& linear = {});

/// Over the axes of the attribute `dim`. They can be cut only in a sum.
TilingRuleMaker reduction(bool is_sum, const Linear& linear = {});

/// The attribute `sizes` has the result's shape. With none, the op adds or drops axes of length 1.
TilingRuleMaker reshape(const char* sizes = nullptr);

/// Every element is `number`, or the attribute of that name.
TilingRuleMaker fill(double number);
TilingRuleMaker fill(const char* attribute);

void addition(Call call, TilingRule& rule);
void subtraction(Call call, TilingRule& rule);
void multiplication(Call call, TilingRule& rule);
void conversion(Call call, TilingRule& rule);
void copy_into(Call call, TilingRule& rule);
void masked_fill(Call call, TilingRule& rule);

void expand(Call call, TilingRule& rule);
void transposition(Call call, TilingRule& rule);
void slice(Call call, TilingRule& rule);
void slice_backward(Call call, TilingRule& rule);
void select(Call call, TilingRule& rule);
void select_backward(Call call, TilingRule& rule);
void split(Call call, TilingRule& rule);
void tensor_split(Call call, TilingRule& rule);
void cat(Call call, TilingRule& rule);
void stack(Call call, TilingRule& rule);
void pad(Call call, TilingRule& rule);

void gather(Call call, TilingRule& rule);
void scatter(Call call, TilingRule& rule);
void index_select(Call call, TilingRule& rule);
void embedding_backward(Call call, TilingRule& rule);
void nll_loss(Call call, TilingRule& rule);
void nll_loss_backward(Call call, TilingRule& rule);

void addmm(Call call, TilingRule& rule);
void layer_norm(Call call, TilingRule& rule);
void layer_norm_backward(Call call, TilingRule& rule);
void convolution(Call call, TilingRule& rule);
void convolution_backward(Call call, TilingRule& rule);
void packed_product(Call call, TilingRule& rule);
void attention(Call call, TilingRule& rule);
void attention_backward(Call call, TilingRule& rule);

/// Attention in its CUDA forms. Only the batch can be cut, as each kernel has its own layout of the heads.
void card_attention(Call call, TilingRule& rule);
void card_attention_backward(Call call, TilingRule& rule);

// Decompositions.
bool mean_as_sum(Builder& builder, Call call);
bool mean_loss_as_sum(Builder& builder, Call call);
bool scalar_ones_as_constant(Builder& builder, Call call);
bool size_from_input(Builder& builder, Call call);
bool fused_sum_as_product(Builder& builder, Call call);
bool dropout_as_mask(Builder& builder, Call call);

/// Sets an attribute to the shape of `type`, and appends the dynamic lengths to the op's operands.
void spell_shape(Op& op, const char* attribute, const Type& type, const LengthSource& length);

TileOps tile_ops();

}  // namespace graphopt::aten::tiling
