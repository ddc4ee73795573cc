// The facts of each op in a Paddle program: its definition's, sharpened by its attributes and operands.

#include "frameworks/lengths.hpp"
#include "frameworks/paddle/fused_ops.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// Paddle's convention, which custom ops follow too: only a name that ends in `_` works in place.
bool may_work_in_place(const std::string& name) {
  const Definition* definition = find_definition(name);
  if (definition == nullptr) return name.ends_with('_') || name == "pd_op.share_var";
  return definition->facts.effect == Effect::Unknown || !definition->facts.writes.empty();
}

Facts undefined_op_facts(const Op& op) {
  if (op.name == "builtin.parameter" || op.name == "builtin.constant") return {.effect = Effect::Input};
  if (op.name == "builtin.shadow_output") return {.effect = Effect::Output};
  if (op.name == "builtin.combine") return {.effect = Effect::Pure, .kind = OpKind::Pack};
  if (op.name == "builtin.split" || op.name == "builtin.slice") {
    const auto index = std::clamp<std::int64_t>(op.get<std::int64_t>("index", 0), 0, kNone);
    return {.effect = Effect::Pure, .kind = OpKind::Unpack, .first_member = static_cast<Slot>(index)};
  }
  const bool writes = may_work_in_place(op.name) || std::ranges::any_of(op.nested_ops, may_work_in_place);
  return {.effect = writes ? Effect::Unknown : Effect::Ordered,
          .kind = op.name.ends_with("_grad") ? OpKind::Gradient : OpKind::Other};
}

void forget_absent_operands(const Op& op, Facts& facts) {
  const auto absent = [&](Slot slot) { return op.operands[slot] == kNone; };
  for (auto* slots : {&facts.writes, &facts.statistics, &facts.shape_only}) slots->erase_if(absent);
  for (auto* aliases : {&facts.views, &facts.reuses})
    aliases->erase_if([&](Alias a) { return absent(a.operand); });
}

void note_exchange(const Op& op, Facts& facts) {
  const std::string_view name = trim(short_name(op.name), "_");
  const auto reduction = op.get<std::int64_t>("reduce_type", kReduceBySum);
  if (name == "all_gather") facts.exchange = Exchange::Gather;
  if (name == "c_allreduce_sum" || (name == "all_reduce" && reduction == kReduceBySum))
    facts.exchange = Exchange::Sum;
  if (name == "all_reduce" && reduction == kReduceByMean) facts.exchange = Exchange::Mean;
  if (facts.exchange == Exchange::None) return;
  facts.ranks = op.get<std::int64_t>("nranks", 0);
  if (const auto ring = op.get<std::int64_t>("ring_id", 0); ring != 0) facts.group = std::to_string(ring);
}

bool matches(const Op& op, const Definition& definition) {
  return op.operands.size() == definition.operands.size() && op.results.size() == definition.results.size();
}

void place_results(Program& program, const Op& op) {
  const Definition* definition = op.results.size() > 1 ? find_definition(op.name) : nullptr;
  if (definition == nullptr || !matches(op, *definition)) return;
  for (Slot slot = 0; slot < op.results.size(); ++slot)
    program.values[op.results[slot]].placement = placement_of(op, *definition, slot);
}

class Describer {
 public:
  explicit Describer(const Program& program) : program_(program), producers_(program.producers()) {}

  [[nodiscard]] Facts facts_of(const Op& op) const {
    const Definition* definition = find_definition(op.name);
    if (definition == nullptr) return nests_tuples(op) ? Facts{} : undefined_op_facts(op);
    // Another Paddle release may define the op differently; then nothing is known of it.
    if (!matches(op, *definition)) return {};

    Facts facts = definition->facts;
    forget_absent_operands(op, facts);
    if (facts.kind == OpKind::Other) facts.kind = purpose_of(op);
    if (facts.kind == OpKind::Fence) {
      facts.writes.clear();
      facts.fusion = Fusion::Other;
    }
    if (!facts.statistics.empty() && uses_stored_statistics(op)) {
      facts.writes.clear();
      facts.statistics.clear();
    }
    facts.is_in_test_mode = op.get("is_test", false);
    facts.commutes = is_one_of(short_name(op.name),
                               {"add", "multiply", "maximum", "minimum", "equal", "not_equal", "logical_and",
                                "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"});
    if (facts.effect == Effect::Collective) note_exchange(op, facts);
    if (facts.effect == Effect::Random && draws_nothing(op)) facts.effect = Effect::Pure;
    if (short_name(op.name) == "dropout") sharpen_dropout(op, facts);
    return facts;
  }

 private:
  [[nodiscard]] bool nests_tuples(const Op& op) const {
    const auto is_tuple = [&](ValueId value) {
      return value != kNone && program_.type_of(value).kind == Type::Kind::Tuple;
    };
    return op.name == "builtin.combine" && std::ranges::any_of(op.operands, is_tuple);
  }

  [[nodiscard]] const Op* producer(ValueId value) const {
    return value == kNone || producers_[value] == kNone ? nullptr : &program_.ops[producers_[value]];
  }

  [[nodiscard]] std::optional<double> constant(ValueId value) const {
    const Op* op = producer(value);
    const auto* filling = op != nullptr && op->name == "pd_op.full" ? op->find<double>("value") : nullptr;
    return filling == nullptr ? std::nullopt : std::optional(*filling);
  }

  [[nodiscard]] OpKind purpose_of(const Op& op) const {
    const std::string_view name = short_name(op.name);
    if (name == "add_n") return OpKind::Sum;
    if (name == "assert") return OpKind::Assert;
    if (name == "shape64" && op.operands[0] != kNone) return OpKind::ShapeOf;
    if (name == "full_with_tensor" && op.operands[1] != kNone) return OpKind::OfShape;
    if (name == "assign") return OpKind::Copy;
    if (name == "memcpy_d2h") return OpKind::ToHost;
    if (name == "memcpy_h2d") return OpKind::ToDevice;
    if (name == "memcpy") {
      const auto place = op.get<std::int64_t>("dst_place_type", kCopyToCpu);
      if (place == kCopyToCpu) return OpKind::Copy;
      return place == kCopyToPinned ? OpKind::ToHost : OpKind::ToDevice;
    }
    if (name == "ones_like" || (name == "full_like" && constant(op.operands[1]) == 1.0))
      return OpKind::OnesLike;
    if (name == "unsqueeze_" && op.operands[1] != kNone &&
        program_.type_of(op.operands[1]).dims == std::vector<std::int64_t>{0}) {
      return OpKind::Fence;  // it is given no axis to add
    }
    if (is_one_of(name,
                  {"reshape", "reshape_", "flatten", "flatten_", "squeeze", "unsqueeze", "transpose"})) {
      return OpKind::Reshape;
    }
    return OpKind::Other;
  }

  static bool uses_stored_statistics(const Op& op) {
    return op.get("use_global_stats", false) ||
           (op.get("is_test", false) && !op.get("trainable_statistics", false));
  }

  // A seed of zero means "use the global generator", so only a seed known to be otherwise fixes the mask.
  [[nodiscard]] bool is_real_seed(ValueId seed) const {
    const Op* op = producer(seed);
    if (op == nullptr) return false;
    if (op->name == "pd_op.randint") return op->get<std::int64_t>("low", 0) > 0;
    return op->name == "pd_op.seed" || constant(seed).value_or(0) >= 1;
  }

  void sharpen_dropout(const Op& op, Facts& facts) const {
    if (!op.get("is_test", false)) facts.unreliable.clear();  // in training there is always a mask
    const ValueId seed = op.operands[1];
    const bool fixed = seed == kNone ? op.get("fix_seed", false) && op.get<std::int64_t>("seed", 0) != 0
                                     : is_real_seed(seed);
    if (fixed || op.get("is_test", false)) {
      facts.effect = Effect::Pure;
    } else if (op.operands[0] != kNone && op.metadata.mesh.empty() &&
               program_.type_of(op.results[1]).is_tensor()) {
      facts.mask = 1;
    }
  }

  const Program& program_;
  std::vector<OpId> producers_;
};

std::string declared_name(const Program& program, OpId id) {
  for (const char* attribute : {"name", "parameter_name", "output_name", "value"}) {
    if (const auto* name = program.ops[id].find<std::string>(attribute)) return *name;
  }
  fail("{}: it has no name", program.place(id));
}

void declare(Program& program, OpId id) {
  const Op& op = program.ops[id];
  if (op.facts.effect == Effect::Output) {
    if (op.operands.size() != 1) fail("{}: it must have one operand", program.place(id));
    program.outputs.push_back({declared_name(program, id), op.operands[0]});
    return;
  }
  if (op.results.size() != 1) fail("{}: it must have one result", program.place(id));
  Value& value = program.values[op.results[0]];
  value.name = declared_name(program, id);
  value.origin = value.persistent ? Origin::State : Origin::Data;
  if (op.name == "builtin.parameter") value.origin = Origin::Parameter;
  if (value.origin == Origin::Data && value.name.starts_with(kOutputGradientPrefix))
    value.origin = Origin::Gradient;
  program.inputs.push_back(op.results[0]);
}

}  // namespace

void describe(Program& program) {
  program.inputs.clear();
  program.outputs.clear();
  const Describer describer(program);
  for (OpId id = 0; id < program.op_count(); ++id) {
    program.ops[id].facts = describer.facts_of(program.ops[id]);
    place_results(program, program.ops[id]);
    if (program.ops[id].is_declaration()) declare(program, id);
  }
  note_staged_lengths(program, {"pd_op.full_int_array", "value", "pd_op.gather", "pd_op.topk", "pd_op.slice",
                                "pd_op.concat"});
}

}  // namespace graphopt::paddle
