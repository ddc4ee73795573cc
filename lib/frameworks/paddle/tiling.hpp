#pragma once

// The tiling rules that Paddle's op records choose from. They go by the names in an op's signature, so a
// gradient op takes its forward op's rule. tests/paddle/test_tiling_rules.py holds them to Paddle.

#include "frameworks/op_table.hpp"

namespace graphopt::paddle::tiling {

using Call = const OpContext&;

/// Words such as `x=n*`: a name in the signature, and letters as for `TilingRule::label`.
TilingRuleMaker spelt(const char* words);

void pointwise(Call call, TilingRule& rule);
void addition(Call call, TilingRule& rule);
void multiplication(Call call, TilingRule& rule);
void conversion(Call call, TilingRule& rule);
void scaling(Call call, TilingRule& rule);
void fill(Call call, TilingRule& rule);

void reshape(Call call, TilingRule& rule);
void transpose(Call call, TilingRule& rule);
void slice(Call call, TilingRule& rule);
void unpack(Call call, TilingRule& rule);
void concat(Call call, TilingRule& rule);
void sum(Call call, TilingRule& rule);
void reduction(Call call, TilingRule& rule);

/// Its tensors have one rank, and it mixes elements along the attribute `axis`.
void along_axis(Call call, TilingRule& rule);
void matmul(Call call, TilingRule& rule);
void linear(Call call, TilingRule& rule);
void layer_norm(Call call, TilingRule& rule);

bool scalar_fill_as_constant(Builder& builder, Call call);

// In tile_ops.cpp.

/// For `shape` and `shape64`: the shape of a tensor that may be tiled, from those of the inputs.
bool shape_from_inputs(Builder& builder, Call call);

/// For a gradient op whose kernel fails on an empty tile unless it gives that tile's gradient too.
bool with_gradients_of_tiles(Builder& builder, Call call);
inline constexpr Decomposition kForEmptyTiles{with_gradients_of_tiles,
                                              "a gradient op may give one more gradient"};

/// The operand that gives an op's result this type.
ValueId emit_shape(Builder& builder, const Type& type, const LengthSource& length);

/// If the op unpacks the parts of a dynamic length, as `TileOps::split` makes them: their axis.
std::optional<std::size_t> tiled_axis(const Program& program, const std::vector<OpId>& producers,
                                      const Op& op);

TileOps tile_ops();

}  // namespace graphopt::paddle::tiling
