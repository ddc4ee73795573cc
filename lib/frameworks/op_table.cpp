#include "frameworks/op_table.hpp"

#include "support/assert.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

Slot position_of(const std::vector<std::string_view>& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? kNone : static_cast<Slot>(found - names.begin());
}

}  // namespace

Slot Signature::operand(std::string_view name) const { return position_of(operands, name); }
Slot Signature::result(std::string_view name) const { return position_of(results, name); }

ValueId OpContext::operand(std::string_view name) const {
  const Slot slot = record.signature ? record.signature->operand(name) : kNone;
  return slot == kNone ? kNone : op.operands[slot];
}

const Type& OpContext::type(ValueId value) const {
  static const Type kAbsent;
  return value == kNone ? kAbsent : program.sized_type_of(value);
}

const Op* OpContext::producer(ValueId value) const {
  return value == kNone || producers[value] == kNone ? nullptr : &program.ops[producers[value]];
}

std::string OpTable::qualified(std::string_view name) const {
  const std::size_t colons = name.find("::");
  return colons == std::string_view::npos ? prefix_ + std::string(name)
                                          : std::string(name).replace(colons, 2, ".");
}

void OpTable::add(std::string_view names, const OpRecord& record) {
  for (const std::string_view name : split(names, ' ')) {
    if (!records_.emplace(qualified(name), record).second)
      throw InternalError(qualified(name) + " has two records");
  }
}

const OpRecord* OpTable::find(std::string_view name) const {
  constexpr std::string_view kDefault = ".default";
  if (name.ends_with(kDefault)) name.remove_suffix(kDefault.size());
  const auto found = records_.find(name);
  return found == records_.end() ? nullptr : &found->second;
}

const OpRecord& OpTable::at(std::string_view name) const {
  if (const OpRecord* record = find(name)) return *record;
  throw InternalError(std::string(name) + " has no record");
}

std::vector<std::string> OpTable::tileable() const {
  return names_where([](const OpRecord& record) { return static_cast<bool>(record.tiling); });
}

std::vector<std::string> OpTable::runnable() const {
  return names_where([](const OpRecord& record) {
    const Facts& facts = record.facts;
    return record.lower || facts.exchange != Exchange::None || facts.is_copy() ||
           facts.kind == OpKind::Pack || facts.kind == OpKind::Unpack || facts.kind == OpKind::Wait ||
           facts.kind == OpKind::SaveGenerator || facts.effect == Effect::Input ||
           facts.effect == Effect::Output;
  });
}

std::vector<std::string> OpTable::names_where(bool (*holds)(const OpRecord&)) const {
  std::vector<std::string> names;
  for (const auto& [name, record] : records_) {
    if (holds(record)) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

const OpRecord* OpTable::match(const Op& op) const {
  const OpRecord* record = find(op.name);
  if (record == nullptr || !record->signature) return record;
  const bool matches = op.operands.size() == record->signature->operands.size() &&
                       op.results.size() == record->signature->results.size();
  return matches ? record : nullptr;
}

}  // namespace graphopt
