#include "frameworks/lengths.hpp"

#include "formats/fingerprint.hpp"
#include "frameworks/framework.hpp"

namespace graphopt {
namespace {

bool is_dynamic_vector(const Type& type) {
  if (type.kind == Type::Kind::Tuple) return std::ranges::any_of(type.members, is_dynamic_vector);
  return type.is_tensor() && type.dims == Integers{kDynamic};
}

class LengthTracer {
 public:
  LengthTracer(const Program& program, const std::vector<OpId>& producers)
      : program_(program), producers_(producers) {}

  [[nodiscard]] LengthRole role_of(const Op& op) const {
    const OpRecord* record = framework_of(program_).ops.find(op.name);
    return record == nullptr ? LengthRole::None : record->length_role;
  }

  [[nodiscard]] Integers lengths_of(const Op& op) const {
    if (role_of(op) == LengthRole::TopK || role_of(op) == LengthRole::Prefix) return table_behind(op);
    const bool joins = role_of(op) == LengthRole::Concatenation || op.facts.kind == OpKind::Pack;
    Integers lengths;
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      if (producers_[value] == kNone || !is_dynamic_vector(program_.type_of(value))) return;
      const Integers& part = program_.ops[producers_[value]].facts.lengths.all();
      if (lengths.empty()) {
        lengths = part;
      } else if (joins && part.size() == lengths.size()) {
        for (std::size_t i = 0; i < part.size(); ++i) lengths[i] = std::min(lengths[i] + part[i], kMostBytes);
      }
    });
    const std::int64_t parts =
        op.facts.exchange == Exchange::Gather ? std::max<std::int64_t>(1, op.facts.ranks) : 1;
    for (std::int64_t& length : lengths) length = std::min(length, kMostBytes / parts) * parts;
    return lengths;
  }

 private:
  // The last operand is an entry of the table, perhaps turned into a number.
  [[nodiscard]] Integers table_behind(const Op& reader) const {
    if (reader.operands.size() < 2 || reader.operands[0] == kNone) return {};
    const Type& vector = program_.type_of(reader.operands[0]);
    ValueId value = reader.operands.back();
    for (int hops = 0; hops < 3 && value != kNone && producers_[value] != kNone; ++hops) {
      const Op& op = program_.ops[producers_[value]];
      if (role_of(op) == LengthRole::Table && hops > 0) {
        auto table = op.get("values", op.get("value", Integers()));
        for (std::int64_t& length : table)
          length = std::clamp<std::int64_t>(length, 0, vector.is_dynamic() ? kMostBytes : vector.elements());
        return table;
      }
      const bool looks_up = role_of(op) == LengthRole::Lookup ||
                            (op.results.size() == 1 && !program_.type_of(op.results[0]).is_tensor());
      value = looks_up && !op.operands.empty() ? op.operands[0] : kNone;
    }
    return {};
  }

  const Program& program_;
  const std::vector<OpId>& producers_;
};

}  // namespace

void infer_lengths(Program& program, const std::vector<OpId>& producers) {
  const LengthTracer tracer(program, producers);
  for (Op& op : program.ops) {
    op.facts.lengths.clear();
    if (op.results.empty() || !is_dynamic_vector(program.type_of(op.results[0]))) continue;
    op.facts.lengths = tracer.lengths_of(op);
    if (tracer.role_of(op) == LengthRole::TopK)
      derive_facts(op, [](Facts& facts) { facts.kind = OpKind::Select; });
  }
}

}  // namespace graphopt
