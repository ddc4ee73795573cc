#include "formats/fingerprint.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {
namespace {

bool is_dynamic_vector(const Type& type) {
  if (type.kind == Type::Kind::Tuple) return std::ranges::any_of(type.members, is_dynamic_vector);
  return type.is_tensor() && type.dims == Integers{kDynamic};
}

LengthRole role_of(const Program& program, const Op& op) {
  const OpRecord* record = framework_of(program).ops.find(op.name);
  return record == nullptr ? LengthRole::None : record->length_role;
}

// The last operand is an entry of the table, perhaps turned into a number.
Integers table_behind(const Program& program, const std::vector<OpId>& producers, const Op& reader) {
  if (reader.operands.size() < 2 || reader.operands[0] == kNone) return {};
  const Type& vector = program.type_of(reader.operands[0]);
  ValueId value = reader.operands.back();
  for (int hops = 0; hops < 3 && value != kNone && producers[value] != kNone; ++hops) {
    const Op& op = program.ops[producers[value]];
    if (role_of(program, op) == LengthRole::Table && hops > 0) {
      auto table = op.get("values", op.get("value", Integers()));
      for (std::int64_t& length : table)
        length = std::clamp<std::int64_t>(length, 0, vector.is_dynamic() ? kMostBytes : vector.elements());
      return table;
    }
    const bool looks_up = role_of(program, op) == LengthRole::Lookup ||
                          (op.results.size() == 1 && !program.type_of(op.results[0]).is_tensor());
    value = looks_up && !op.operands.empty() ? op.operands[0] : kNone;
  }
  return {};
}

Integers lengths_of(const Program& program, const std::vector<OpId>& producers, const Op& op) {
  const LengthRole role = role_of(program, op);
  if (role == LengthRole::TopK || role == LengthRole::Prefix) return table_behind(program, producers, op);
  const bool joins = role == LengthRole::Concatenation || op.facts.kind == OpKind::Pack;
  Integers lengths;
  op.for_each_use([&](Slot /*slot*/, ValueId value) {
    if (producers[value] == kNone || !is_dynamic_vector(program.type_of(value))) return;
    const Integers& part = program.ops[producers[value]].facts.lengths.all();
    if (lengths.empty()) {
      lengths = part;
    } else if (joins && part.size() == lengths.size()) {
      for (std::size_t i = 0; i < part.size(); ++i) lengths[i] = std::min(lengths[i] + part[i], kMostBytes);
    }
  });
  const std::int64_t parts =
      op.facts.exchange == Exchange::Gather ? std::max<std::int64_t>(1, op.facts.ranks) : 1;
  for (std::int64_t& length : lengths) length = std::min(length, kMostBytes / parts) * parts;
  if (role == LengthRole::EqualParts) {
    for (std::int64_t& length : lengths) length /= std::ssize(program.type_of(op.results[0]).members);
  }
  return lengths;
}

}  // namespace

void infer_lengths(Program& program, const std::vector<OpId>& producers) {
  for (Op& op : program.ops) {
    op.facts.lengths.clear();
    if (op.results.empty() || !is_dynamic_vector(program.type_of(op.results[0]))) continue;
    op.facts.lengths = lengths_of(program, producers, op);
    if (role_of(program, op) == LengthRole::TopK)
      derive_facts(op, [](Facts& facts) { facts.kind = OpKind::Select; });
  }
}

}  // namespace graphopt
