#include "frameworks/lengths.hpp"

namespace graphopt {
namespace {

using Lengths = std::vector<std::int64_t>;

bool is_dynamic_vector(const Type& type) {
  if (type.kind == Type::Kind::Tuple) return std::ranges::any_of(type.members, is_dynamic_vector);
  return type.is_tensor() && type.dims == Lengths{kDynamic};
}

class Tracer {
 public:
  Tracer(const Program& program, const LengthOps& names)
      : program_(program), names_(names), producers_(program.producers()) {}

  [[nodiscard]] Lengths lengths_of(const Op& op) const {
    if (op.name == names_.top_k || op.name == names_.prefix) return table_behind(op);
    const bool joins = op.name == names_.concatenation || op.facts.kind == OpKind::Pack;
    Lengths lengths;
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      if (producers_[value] == kNone || !is_dynamic_vector(program_.type_of(value))) return;
      const Lengths& part = program_.ops[producers_[value]].facts.lengths.all();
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
  [[nodiscard]] Lengths table_behind(const Op& reader) const {
    if (reader.operands.size() < 2 || reader.operands[0] == kNone) return {};
    const Type& vector = program_.type_of(reader.operands[0]);
    ValueId value = reader.operands.back();
    for (int hops = 0; hops < 3 && value != kNone && producers_[value] != kNone; ++hops) {
      const Op& op = program_.ops[producers_[value]];
      if (op.name == names_.table && hops > 0) {
        auto table = op.get<Lengths>(names_.values, {});
        for (std::int64_t& length : table)
          length = std::clamp<std::int64_t>(length, 0, vector.is_dynamic() ? kMostBytes : vector.elements());
        return table;
      }
      const bool looks_up = op.name == names_.lookup ||
                            (op.results.size() == 1 && !program_.type_of(op.results[0]).is_tensor());
      value = looks_up && !op.operands.empty() ? op.operands[0] : kNone;
    }
    return {};
  }

  const Program& program_;
  const LengthOps& names_;
  std::vector<OpId> producers_;
};

}  // namespace

void note_staged_lengths(Program& program, const LengthOps& names) {
  std::optional<Tracer> tracer;
  for (Op& op : program.ops) {
    op.facts.lengths.clear();
    if (op.results.empty() || !is_dynamic_vector(program.type_of(op.results[0]))) continue;
    if (!tracer) tracer.emplace(program, names);
    op.facts.lengths = tracer->lengths_of(op);
    if (op.name == names.top_k) op.facts.kind = OpKind::Select;
  }
}

}  // namespace graphopt
