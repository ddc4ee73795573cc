// The ops that make and join tiles, and those that compute dynamic lengths. A length is an i64[1].

#include "frameworks/named_lengths.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"
#include "frameworks/tile_cuts.hpp"
#include "ir/sizing.hpp"

namespace graphopt::paddle::tiling {
namespace {

constexpr std::int64_t kMostParts = 64;  ///< Shape inference follows the contents of no longer vector.

Type lengths_type(std::size_t count) {
  return Type::tensor(Element::I64, {static_cast<std::int64_t>(count)});
}

ValueId read_length(Builder& builder, ValueId tensor, std::size_t axis) {
  const ValueId shape =
      emit(builder, "shape64", {tensor}, {}, lengths_type(builder.program().type_of(tensor).dims.size()));
  return TensorBuilder(builder).slice(shape, static_cast<std::int64_t>(axis), 1);
}

ValueId multiply_lengths(Builder& builder, const std::vector<ValueId>& lengths, std::int64_t number) {
  if (number == 1 && lengths.size() == 1) return lengths[0];
  ValueId product = emit_int_array(builder, {number});
  for (const ValueId length : lengths)
    product = emit(builder, "multiply", {product, length}, {}, lengths_type(1));
  return product;
}

ValueId shorten_length(Builder& builder, ValueId length, std::int64_t by) {
  return by == 0 ? length
                 : emit(builder, "subtract", {length, emit_int_array(builder, {by})}, {}, lengths_type(1));
}

ValueId fill_tile(Builder& builder, const Type& type, double number, const LengthSource& length) {
  if (!type.is_dynamic()) return TensorBuilder(builder).full(type, number);
  return emit(builder, "full_with_tensor",
              {emit_scalar(builder, number, Element::F64), emit_shape(builder, type, length)},
              {pir::dtype(type.element)}, type);
}

ValueId reshape_tile(Builder& builder, ValueId value, const Type& type, const LengthSource& length) {
  return emit(builder, "reshape", {value, emit_shape(builder, type, length)}, {}, type);
}

ValueId slice_tile(Builder& builder, ValueId value, std::size_t axis, std::int64_t start, const Type& type) {
  const std::vector attributes{pir::int64_list("axes", {static_cast<std::int64_t>(axis)}),
                               pir::int64_list("infer_flags", {1}), pir::int64_list("decrease_axis", {})};
  return emit(builder, "slice",
              {value, emit_int_array(builder, {start}), emit_int_array(builder, {start + type.dims[axis]})},
              attributes, type);
}

ValueId concatenate_tiles(Builder& builder, const std::vector<ValueId>& parts, std::size_t axis,
                          const Type& type) {
  return emit(builder, "concat",
              {emit_tuple(builder, parts), emit_scalar(builder, static_cast<double>(axis), Element::I32)}, {},
              type);
}

ValueId accumulate_tile(Builder& builder, ValueId total, ValueId addend) {
  const Type& type = builder.program().type_of(total);
  return emit(builder, "add_", {total, TensorBuilder(builder).cast(addend, type.element)}, {}, type);
}

// Both factors must have one type, so the product is taken in the wider.
ValueId scale_tile(Builder& builder, ValueId value, ValueId factor) {
  TensorBuilder tensors(builder);
  const Element own = builder.program().type_of(value).element;
  const Element other = builder.program().type_of(factor).element;
  Element wider = own == Element::F64 || other == Element::F64 ? Element::F64 : Element::F32;
  if (own == other) wider = own;
  const ValueId wide = tensors.cast(value, wider);
  const ValueId scalar = tensors.cast(tensors.reshape(factor, {}), wider);
  return tensors.cast(emit(builder, "multiply", {wide, scalar}, {}, builder.program().type_of(wide)), own);
}

/// The inputs' dynamic dimensions, by their own names.
std::map<std::string, std::pair<ValueId, std::size_t>> list_dimensions(const Program& program) {
  std::map<std::string, std::pair<ValueId, std::size_t>> dimensions;
  for (const ValueId input : program.inputs) {
    const Type& type = program.type_of(input);
    for (std::size_t axis = 0; axis < type.symbols.size() && primal_output(program, input) == kNone; ++axis) {
      if (!type.symbols[axis].empty()) dimensions[own_name(program, input, axis)] = {input, axis};
    }
  }
  return dimensions;
}

/// Of a product of the inputs' dimensions.
ValueId unchecked_length(Builder& builder, const Extent& extent) {
  const auto dimensions = list_dimensions(builder.program());
  std::vector<ValueId> factors;
  for (const std::string& symbol : extent.symbols) {
    const Shortened factor(symbol);
    const auto [input, axis] = dimensions.at(factor.name);
    factors.push_back(shorten_length(builder, read_length(builder, input, axis), factor.by));
  }
  return multiply_lengths(builder, factors, extent.number);
}

// Paddle raises if two columns that are put side by side differ in length.
ValueId check_equal(Builder& builder, const Extent& first, const Extent& second) {
  const Program& program = builder.program();
  const auto column = [](const Extent& rows) { return tensor_type(Element::Bool, {rows, {}}); };
  const Type pair{.kind = Type::Kind::Tuple, .members = {column(first), column(second)}};
  const auto earlier = std::ranges::find_if(program.ops, [&](const Op& op) {
    return op.name == "pd_op.concat" && program.type_of(op.results[0]).element == Element::Bool &&
           program.values[op.results[0]].is_added &&
           to_string(program.type_of(op.operands[0])) == to_string(pair);
  });
  if (earlier != program.ops.end()) return earlier->results[0];
  const LengthSource length = std::bind_front(unchecked_length, std::ref(builder));
  return concatenate_tiles(
      builder, {fill_tile(builder, column(first), 0, length), fill_tile(builder, column(second), 0, length)},
      1, Type::tensor(Element::Bool, {kDynamic, kDynamic}));
}

// So that no pass drops the checks, the length depends on the number of columns of each.
ValueId after_checks(Builder& builder, ValueId length) {
  for (const auto& [name, dimension] : list_dimensions(builder.program())) {
    const std::string equal = builder.program().type_of(dimension.first).symbols[dimension.second];
    if (equal == name) continue;
    const ValueId columns = read_length(builder, check_equal(builder, {1, {name}}, parse_extent(equal)), 1);
    length = emit(builder, "add", {length, shorten_length(builder, columns, 2)}, {}, lengths_type(1));
  }
  return length;
}

std::optional<std::pair<Extent, Extent>> checked_lengths(const Program& program,
                                                         const std::vector<OpId>& producers, const Op& op) {
  if (op.name != "pd_op.concat") return std::nullopt;
  const std::vector<ValueId> operands = open_packs(program, producers, op);
  std::vector<Extent> rows;
  for (const ValueId column : operands) {
    const Shape shape = shape_of(program.type_of(column)).value_or(Shape());
    if (shape.size() == 2 && shape[1].is_one() && program.type_of(column).element == Element::Bool &&
        producers[column] != kNone && program.ops[producers[column]].name == "pd_op.full_with_tensor")
      rows.push_back(shape[0]);
  }
  const OpContext call{program, producers, op, framework().ops.at(op.name)};
  if (rows.size() != 2 || operands.size() != 3 || constant_number(call, operands[2]) != 1)
    return std::nullopt;
  return std::pair(rows[0], rows[1]);
}

ValueId length_of(Builder& builder, ValueId tensor, std::size_t axis) {
  const ValueId length = read_length(builder, tensor, axis);
  return builder.program().values[tensor].is_input() ? after_checks(builder, length) : length;
}

// Part i of n elements has (n + count - 1 - i) / count.
std::vector<ValueId> split_tiles(Builder& builder, ValueId value, std::size_t axis,
                                 const std::vector<Type>& types, const LengthSource& length) {
  const std::int64_t count = std::ssize(types);
  Integers addends;
  for (std::int64_t i = 0; i < count; ++i) addends.push_back(count - 1 - i);
  const Type vector = lengths_type(types.size());
  const ValueId whole = length(shape_of(builder.program().type_of(value)).value_or(Shape()).at(axis));
  const ValueId sums = emit(builder, "add", {whole, emit_int_array(builder, addends)}, {}, vector);
  const ValueId sections =
      emit(builder, "floor_divide", {sums, emit_int_array(builder, {count})}, {}, vector);
  const ValueId tuple =
      emit(builder, "split", {value, sections, emit_scalar(builder, static_cast<double>(axis), Element::I32)},
           {}, {.kind = Type::Kind::Tuple, .members = types});
  return emit_members(builder, tuple);
}

ValueId split_source(const Program& program, const std::vector<OpId>& producers, const Op& op) {
  return tiled_axis(program, producers, op) ? program.ops[producers[op.operands[0]]].operands[0] : kNone;
}

}  // namespace

ValueId emit_shape(Builder& builder, const Type& type, const LengthSource& length) {
  if (!type.is_dynamic()) return emit_int_array(builder, type.dims);
  std::vector<ValueId> lengths;
  for (const Extent& extent : shape_of(type).value_or(Shape()))
    lengths.push_back(extent.is_static() ? emit_int_array(builder, {extent.number}) : length(extent));
  return concatenate_tiles(builder, lengths, 0, lengths_type(lengths.size()));
}

// The tensors that measure and check lengths are Boolean, so a second pass leaves their shapes alone.
bool shape_from_inputs(Builder& builder, Call call) {
  const Type& type = call.program.type_of(call.op.operands[0]);
  const std::optional<Shape> shape = shape_of(type);
  if (!call.program.has_inferred_names || !shape || shape->empty() || !is_float(type.element) ||
      call.program.values[call.op.operands[0]].is_input())
    return false;
  const auto dimensions = list_dimensions(call.program);
  for (const Extent& extent : *shape) {
    if (!std::ranges::all_of(extent.symbols, [&](const std::string& name) {
          return dimensions.contains(Shortened(name).name);
        }))
      return false;
  }
  const ValueId lengths = emit_shape(builder, type, [&](const Extent& extent) {
    return after_checks(builder, unchecked_length(builder, extent));
  });
  builder.rename_last(TensorBuilder(builder).cast(lengths, call.type(call.op.results[0]).element),
                      call.op.results[0]);
  return true;
}

bool with_gradients_of_tiles(Builder& builder, Call call) {
  if (!call.program.has_inferred_names || !call.record.signature) return false;
  Op op = call.op;
  for (Slot slot = 0; slot < op.results.size(); ++slot) {
    const std::string_view name = call.record.signature->results[slot];
    const ValueId operand = call.operand(name.substr(0, name.rfind("_grad")));
    if (operand != kNone && call.program.type_of(operand).is_dynamic() &&
        !call.type(op.results[slot]).is_tensor())
      op.results[slot] = builder.add_values({call.program.type_of(operand)})[0];
  }
  if (op.results == call.op.results) return false;
  append(builder,
         {.name = op.name, .operands = op.operands, .results = op.results, .attributes = op.attributes});
  return true;
}

std::optional<std::size_t> tiled_axis(const Program& program, const std::vector<OpId>& producers,
                                      const Op& op) {
  if (!program.has_inferred_names || op.name != "builtin.split" || op.operands.size() != 1 ||
      op.operands[0] == kNone || producers[op.operands[0]] == kNone || op.results.empty())
    return std::nullopt;
  const Op& split = program.ops[producers[op.operands[0]]];
  if (split.name != "pd_op.split" || split.operands.empty() || split.operands[0] == kNone)
    return std::nullopt;
  const Shape whole = shape_of(program.type_of(split.operands[0])).value_or(Shape());
  const Shape first = shape_of(program.type_of(op.results[0])).value_or(Shape());
  for (std::size_t axis = 0; axis < whole.size() && axis < first.size(); ++axis) {
    if (first[axis] == part_length(whole[axis], 0, std::ssize(op.results))) return axis;
  }
  return std::nullopt;
}

TileOps tile_ops() {
  return {.slice = slice_tile,
          .concatenate = concatenate_tiles,
          .reshape = reshape_tile,
          .fill = fill_tile,
          .accumulate = accumulate_tile,
          .scale = scale_tile,
          .split = split_tiles,
          .length_of = length_of,
          .multiply_lengths = multiply_lengths,
          .shorten_length = shorten_length,
          .most_parts = kMostParts,
          .checked_lengths = checked_lengths,
          .split_source = split_source};
}

}  // namespace graphopt::paddle::tiling
