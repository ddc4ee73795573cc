#include "frameworks/aten/arithmetic.hpp"

#include <array>

#include <fmt/ranges.h>

#include "formats/document.hpp"
#include "support/text.hpp"

namespace graphopt::aten {
namespace {

constexpr const char* kSgd = "graphopt.sgd.default";  // parameter, gradient, rate, velocity
constexpr const char* kAdam = "graphopt.adam.default";
constexpr const char* kIntegers = "graphopt.integers.default";
constexpr const char* kNextOperand = "{}";

const Type& type_of(const Builder& builder, ValueId value) { return builder.program().type_of(value); }

Attribute real(std::string name, double value) {
  return {std::move(name), fmt::format("{:.17e}", value), value};
}

Attribute whole(std::string name, std::int64_t value) {
  return {std::move(name), std::to_string(value), value};
}

std::vector<Attribute> attributes_of(const RankGroup& group) {
  std::vector attributes{whole("group_size", group.ranks)};
  if (group.name.empty()) return attributes;
  append_quoted(group.name, attributes.emplace_back(Attribute{"group_name", "", group.name}).json);
  return attributes;
}

Attribute list(std::string name, const std::vector<std::int64_t>& values) {
  std::vector<std::string> items;
  for (const std::int64_t value : values) items.push_back(std::to_string(value));
  return {std::move(name), '[' + join(items, ",") + ']', values};
}

Attribute dtype(Element element) {
  std::string_view name = "float32";
  if (element == Element::F64) name = "float64";
  if (element == Element::F16) name = "float16";
  if (element == Element::BF16) name = "bfloat16";
  if (element == Element::Bool) name = "bool";
  if (element == Element::I32) name = "int32";
  if (element == Element::I64) name = "int64";
  return {"dtype", fmt::format(R"({{"dtype":"{}"}})", name)};
}

// In graphopt JSON an op declares its own facts, so each is given both as text and as read.
struct Declaration {
  std::string_view json;
  Facts facts;
};

Declaration view() {
  return {R"("pure": true, "views": [{"result": 0, "operand": 0}])",
          {.effect = Effect::Pure, .views = {{0, 0}}}};
}
Declaration collective() { return {R"("collective": true)", {.effect = Effect::Collective}}; }
Declaration pure() { return {R"("pure": true)", {.effect = Effect::Pure}}; }

void declare_last(Builder& builder, const Declaration& declared) {
  Op& op = builder.op(builder.program().op_count() - 1);
  op.facts = declared.facts;
  op.source = fmt::format(R"({{"op": "{}", "facts": {{{}}}}})", op.name, declared.json);
  op.edited = true;
}

bool is_on_host(const Builder& builder, ValueId value) {
  return value != kNone && !builder.program().is_on_device(value);
}

// Counters and tables stay on the host, with all that is computed from them alone. The host needs them to
// size later kernels, and would have to wait for the device each time that it read one from there.
std::vector<ValueId> emit_all(Builder& builder, const std::string& name, std::vector<ValueId> operands,
                              std::vector<Attribute> attributes, const std::vector<Type>& types,
                              const Declaration& declared = pure()) {
  std::vector<TypeId> ids;
  for (const Type& type : types) ids.push_back(builder.intern(type));
  const bool on_host =
      name == kIntegers || (!operands.empty() && std::ranges::all_of(operands, [&](ValueId operand) {
        return is_on_host(builder, operand);
      }));
  std::vector<ValueId> results = builder.create(name, std::move(operands), std::move(attributes), ids);
  for (const ValueId result : results) {
    if (on_host) builder.place_on_host(result);
  }
  declare_last(builder, declared);
  return results;
}

ValueId emit(Builder& builder, const std::string& name, std::vector<ValueId> operands,
             std::vector<Attribute> attributes, const Type& type) {
  return emit_all(builder, name, std::move(operands), std::move(attributes), {type})[0];
}

ValueId as_number(Builder& builder, ValueId tensor) {
  return emit(builder, "aten._local_scalar_dense.default", {tensor}, {}, parse_type("opaque"));
}

class AtenArithmetic final : public TensorBuilder {
 public:
  ValueId state(Builder& builder, const std::string& name, const Type& type) const override {
    const ValueId state = builder.add_state(name, type);
    if (!is_float(type.element)) builder.place_on_host(state);
    return state;
  }

  ValueId full(Builder& builder, const Type& type, double value) const override {
    return emit(builder, "aten.full.default", {},
                {list("size", type.dims), real("fill_value", value), dtype(type.element)}, type);
  }

  ValueId full_like(Builder& builder, ValueId like, double value) const override {
    return emit(builder, "aten.full_like.default", {like}, {real("fill_value", value)},
                type_of(builder, like));
  }

  ValueId integers(Builder& builder, const std::vector<std::int64_t>& values) const override {
    return emit(builder, kIntegers, {}, {list("values", values)},
                Type::tensor(Element::I64, {std::ssize(values)}));
  }

  ValueId binary(Builder& builder, Binary kind, ValueId left, ValueId right) const override {
    constexpr std::array kNames{"aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.ge.Tensor"};
    const Type type = binary_type(builder, kind, left, right);
    if (is_on_host(builder, left) != is_on_host(builder, right)) {
      ValueId& number = is_on_host(builder, left) ? left : right;
      number = reshape(builder, number, {});  // a device's kernel takes a host tensor only if it has no axes
    }
    return emit(builder, kNames.at(static_cast<std::size_t>(kind)), {left, right}, {}, type);
  }

  ValueId abs(Builder& builder, ValueId value) const override {
    return emit(builder, "aten.abs.default", {value}, {}, type_of(builder, value));
  }

  ValueId cast(Builder& builder, ValueId value, Element element) const override {
    const Type& type = type_of(builder, value);
    if (type.element == element) return value;
    return emit(builder, "aten._to_copy.default", {value}, {dtype(element)},
                Type::tensor(element, type.dims));
  }

  // It copies a tensor that is not contiguous; taking it for a view is the safe assumption.
  ValueId reshape(Builder& builder, ValueId value, const std::vector<std::int64_t>& dims) const override {
    const Type& type = type_of(builder, value);
    if (type.dims == dims) return value;
    return emit_all(builder, "aten.reshape.default", {value}, {list("shape", dims)},
                    {Type::tensor(type.element, dims)}, view())[0];
  }

  ValueId clip_by_norm(Builder& builder, ValueId value, double norm) const override {
    const Type one = Type::tensor(type_of(builder, value).element, {});
    const ValueId limit = full(builder, one, norm);
    const ValueId length = emit(builder, "aten.linalg_vector_norm.default", {value}, {}, one);
    const ValueId larger = emit(builder, "aten.maximum.default", {length, limit}, {}, one);
    return binary(builder, Binary::Multiply, value,
                  emit(builder, "aten.div.Tensor", {limit, larger}, {}, one));
  }

  ValueId positions_of_largest(Builder& builder, ValueId vector, ValueId count) const override {
    const ValueId number = as_number(builder, count);
    const std::vector types{Type::tensor(type_of(builder, vector).element, {kDynamic}),
                            Type::tensor(Element::I64, {kDynamic})};
    return emit_all(builder, "aten.topk.default", {vector, number},
                    {{"k", kNextOperand}, {"sorted", "false"}}, types)[1];
  }

  ValueId gather(Builder& builder, ValueId vector, ValueId positions) const override {
    return emit(builder, "aten.index_select.default", {vector, positions}, {whole("dim", 0)},
                Type::tensor(type_of(builder, vector).element, type_of(builder, positions).dims));
  }

  ValueId scatter(Builder& builder, ValueId vector, ValueId positions, ValueId items) const override {
    return emit(builder, "aten.scatter.src", {vector, positions, items}, {whole("dim", 0)},
                type_of(builder, vector));
  }

  ValueId concatenate(Builder& builder, const std::vector<ValueId>& vectors) const override {
    const std::string list = '[' + join(std::vector<std::string>(vectors.size(), kNextOperand), ",") + ']';
    return emit(builder, "aten.cat.default", vectors, {{"tensors", list}}, joined_type(builder, vectors));
  }

  ValueId slice(Builder& builder, ValueId vector, std::int64_t start, std::int64_t length) const override {
    return emit_all(builder, "aten.slice.Tensor", {vector},
                    {whole("dim", 0), whole("start", start), whole("end", start + length)},
                    {Type::tensor(type_of(builder, vector).element, {length})}, view())[0];
  }

  ValueId prefix(Builder& builder, ValueId vector, ValueId count) const override {
    return emit_all(builder, "aten.slice.Tensor", {vector, as_number(builder, count)},
                    {whole("dim", 0), whole("start", 0), {"end", kNextOperand}},
                    {Type::tensor(type_of(builder, vector).element, {kDynamic})}, view())[0];
  }

  ValueId add_up(Builder& builder, std::int64_t length, ValueId positions, ValueId items,
                 std::int64_t parts) const override {
    return emit(builder, "graphopt.add_up.default", {positions, items},
                {whole("length", length), whole("parts", parts)},
                Type::tensor(type_of(builder, items).element, {length}));
  }

  ValueId all_reduce(Builder& builder, ValueId vector, const RankGroup& group) const override {
    return emit_all(builder, "graphopt.all_reduce.default", {vector}, attributes_of(group),
                    {type_of(builder, vector)}, collective())[0];
  }

  ValueId all_gather(Builder& builder, ValueId vector, const RankGroup& group) const override {
    return emit_all(builder, "graphopt.all_gather.default", {vector}, attributes_of(group),
                    {joined_type(builder, {vector}, group.ranks)}, collective())[0];
  }

  void scale_in_place_of(Builder& builder, const Op& all_reduce, double factor) const override {
    const Declaration in_place{R"("pure": true, "writes": [0], "views": [{"result": 0, "operand": 0}])",
                               {.effect = Effect::Pure, .views = {{0, 0}}, .writes = {0}}};
    for (Slot slot = 0; slot < all_reduce.operands.size(); ++slot) {
      const bool writes = all_reduce.facts.may_write(slot);
      builder.create({.name = writes ? "aten.mul_.Scalar" : "aten.mul.Scalar",
                      .operands = {all_reduce.operands[slot]},
                      .results = {all_reduce.results[slot]},
                      .attributes = {real("other", factor)}});
      declare_last(builder, writes ? in_place : pure());
    }
  }

  void store(Builder& builder, ValueId state, ValueId value) const override {
    emit_all(builder, "aten.copy_.default", {state, value}, {}, {},
             {R"("pure": true, "writes": [0])", {.effect = Effect::Pure, .writes = {0}}});
  }

  [[nodiscard]] OptimizerStep read_step(const Program& program, const std::vector<OpId>& /*producers*/,
                                        OpId id) const override {
    const Op& op = program.ops[id];
    const Update update = op.facts.update.value_or(Update{});
    OptimizerStep step{.parameter = op.operands[update.parameter],
                       .gradient = op.operands[update.gradient],
                       .before_decay = {id, update.gradient}};
    if (op.name == kAdam) return step;
    if (op.name != kSgd || op.operands.size() != 4 || !op.results.empty()) {
      step.obstacle = "its optimizer op is not one that graphopt.torch exports";
      return step;
    }
    // With no momentum, weight decay still has to pass through the residual, so that too takes this rule.
    step.rule = OptimizerStep::Rule::Momentum;
    step.velocity = op.operands[3];
    step.momentum = op.get("momentum", 0.0);
    step.nesterov = op.get("nesterov", false);
    step.l2_decay = op.get("weight_decay", 0.0);
    return step;
  }

  void descend(Builder& builder, const Op& momentum_op, ValueId direction, ValueId velocity) const override {
    const std::vector<ValueId>& operands = momentum_op.operands;
    if (velocity != kNone) store(builder, operands[3], velocity);
    const Declaration update{R"("pure": true, "writes": [0], "update": {"parameter": 0, "gradient": 1})",
                             {.effect = Effect::Pure, .writes = {0}, .update = Update{0, 1}}};
    emit_all(builder, kSgd, {operands[0], direction, operands[2], kNone}, {}, {}, update);
  }
};

}  // namespace

bool commutes(const Op& op) {
  constexpr std::array<std::string_view, 12> kNames{
      "add.Tensor",          "mul.Tensor",         "maximum.default",     "minimum.default",
      "eq.Tensor",           "ne.Tensor",          "logical_and.default", "logical_or.default",
      "logical_xor.default", "bitwise_and.Tensor", "bitwise_or.Tensor",   "bitwise_xor.Tensor"};
  return op.operands.size() == 2 && op.attributes.empty() && op.name.starts_with("aten.") &&
         std::ranges::count(kNames, std::string_view(op.name).substr(5)) > 0;
}

bool append_in_test_mode(Builder& builder, const Op& op) {
  const bool drops =
      op.name == "aten.native_dropout.default" && op.results.size() == 2 && !op.operands.empty();
  const bool normalizes = op.name == "aten._native_batch_norm_legit_functional.default" &&
                          op.results.size() == 5 && op.operands.size() == 5;
  if (!drops && !normalizes) return false;
  builder.set_metadata(op.metadata);
  if (drops) {
    builder.create({.name = "aten.clone.default", .operands = {op.operands[0]}, .results = {op.results[0]}});
  } else {
    Op stored{.name = "aten._native_batch_norm_legit_no_training.default",
              .operands = op.operands,
              .results = {op.results[0]},
              .attributes = op.attributes};
    stored.erase("training");
    for (int i = 0; i < 2; ++i)
      stored.results.push_back(
          builder.add_value(builder.intern(Type::tensor(Element::F32, {0})), "added.statistic"));
    builder.create(std::move(stored));
  }
  const bool is_laid_out = !op.facts.dim_orders.empty();
  const std::string layout = is_laid_out
                                 ? fmt::format(R"("pure": true, "dim_orders": [{}])", op.facts.dim_orders[0])
                                 : R"("pure": true)";
  declare_last(builder, {layout, {.effect = Effect::Pure}});
  // Only the backward pass and the update of statistics read its other results, and pruning removes those.
  for (Slot slot = 1; slot < op.results.size(); ++slot) {
    const Type& type = type_of(builder, op.results[slot]);
    builder.create({.name = "aten.ones_like.default",
                    .operands = {op.operands[drops ? 0 : 3]},
                    .results = {op.results[slot]},
                    .attributes = {dtype(type.element)}});
    declare_last(builder, pure());
  }
  return true;
}

const TensorBuilder& arithmetic() {
  static const AtenArithmetic kArithmetic;
  return kArithmetic;
}

}  // namespace graphopt::aten
