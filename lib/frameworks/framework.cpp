#include "frameworks/framework.hpp"

#include "frameworks/aten/arithmetic.hpp"
#include "frameworks/lengths.hpp"
#include "frameworks/paddle/paddle.hpp"

namespace graphopt {
namespace {

constexpr const char* kCopy = "graphopt.copy";
constexpr const char* kToHost = "graphopt.to_host";
constexpr const char* kToDevice = "graphopt.to_device";
constexpr const char* kOverlap = "overlap";
constexpr const char* kWait = "graphopt.wait";
constexpr const char* kSaveGenerator = "graphopt.save_generator";

void note_exchange(Op& op) {
  const auto reduction = op.get<std::string>("reduce_op", "sum");
  const bool reduces =
      op.name == "graphopt.all_reduce.default" || op.name.starts_with("_c10d_functional.all_reduce");
  if (reduces && reduction == "sum") op.facts.exchange = Exchange::Sum;
  if (reduces && reduction == "avg") op.facts.exchange = Exchange::Mean;
  if (op.name == "graphopt.all_gather.default" ||
      op.name == "_c10d_functional.all_gather_into_tensor.default")
    op.facts.exchange = Exchange::Gather;
  if (op.facts.exchange == Exchange::None) return;
  op.facts.ranks = op.get<std::int64_t>("group_size", 0);
  const auto group = op.get<std::string>("group_name", "");
  op.facts.group = group == "0" ? "" : group;  // which is what PyTorch calls the default one
}

/// Programs in graphopt JSON declare their ops' facts themselves. Only graphopt's own ops are known.
class Declared final : public Framework {
 public:
  void describe(Program& program) const override {
    for (Op& op : program.ops) {
      if (op.facts.effect == Effect::Collective) note_exchange(op);
      if (op.name.starts_with("aten._assert") && op.facts.effect == Effect::Ordered)
        op.facts.kind = OpKind::Assert;
      op.facts.commutes = aten::commutes(op);
      if (!op.name.starts_with("graphopt.")) continue;
      if (op.name == kWait) op.facts = {.effect = Effect::Pure, .kind = OpKind::Wait};
      if (op.name == kCopy) op.facts = {.effect = Effect::Pure, .kind = OpKind::Copy};
      if (op.name == kToHost) op.facts = {.effect = Effect::Pure, .kind = OpKind::ToHost};
      if (op.name == kToDevice) op.facts = {.effect = Effect::Pure, .kind = OpKind::ToDevice};
      op.facts.needs_wait = op.facts.is_transfer() && op.get(kOverlap, false);
      if (op.name == kSaveGenerator) op.facts = {.effect = Effect::Ordered, .kind = OpKind::SaveGenerator};
    }
    note_staged_lengths(program, {"graphopt.integers.default", "values", "aten.index_select.default",
                                  "aten.topk.default", "aten.slice.Tensor", "aten.cat.default"});
  }

  [[nodiscard]] const TensorBuilder& arithmetic() const override { return aten::arithmetic(); }

  void append_in_mode(Builder& builder, const Op& op, bool trains) const override {
    if (trains || !aten::append_in_test_mode(builder, op)) builder.append(op);
  }

  [[nodiscard]] bool overlaps_transfers() const override { return true; }
  void wait_for_copy(Builder& builder, ValueId value) const override {
    builder.create({.name = kWait, .operands = {value}});
  }

  ValueId save_generator(Builder& builder, const Op& op) const override {
    const std::string name =
        op.results.empty() ? "added.generator" : builder.program().label(op.results[0]) + ".generator";
    const ValueId state =
        builder.add_value(builder.intern(Type::tensor(Element::U8, {op.facts.generator_bytes})), name);
    builder.create({.name = kSaveGenerator, .results = {state}});
    return state;
  }

  ValueId copy(Builder& builder, ValueId value, Copy kind) const override {
    const char* name = kCopy;
    if (kind == Copy::ToHost) name = kToHost;
    if (kind == Copy::ToDevice) name = kToDevice;
    const ValueId result = builder.add_value_like(value, kind == Copy::ToHost ? "host" : "copy");
    Op op{.name = name, .operands = {value}, .results = {result}};
    if (op.name != kCopy) op.attributes.push_back({kOverlap, "true", true});
    builder.create(std::move(op));
    return result;
  }
};

}  // namespace

const Framework& framework_of(const Program& program) {
  static const Declared kDeclared;
  return program.envelope.format == Format::Pir ? paddle::framework() : kDeclared;
}

}  // namespace graphopt
