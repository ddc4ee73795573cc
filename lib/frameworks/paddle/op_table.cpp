#include "frameworks/paddle/op_table.hpp"

#include <unordered_map>

#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

struct Row {
  std::string_view name;
  Effect effect;
  OpKind kind;
  Fusion fusion;
  std::string_view operands;
  std::string_view results;
};

// NOLINTNEXTLINE(modernize-avoid-c-arrays): the generated file decides the length
constexpr Row kRows[] = {
#include "frameworks/paddle/op_table.inc"
};

Slot position_of(const std::vector<std::string_view>& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? kNone : static_cast<Slot>(found - names.begin());
}

Definition parse(const Row& row) {
  Definition definition{.facts = {.effect = row.effect, .kind = row.kind, .fusion = row.fusion}};
  Facts& facts = definition.facts;
  for (const std::string_view word : split(row.operands, ' ')) {
    const auto slot = static_cast<Slot>(definition.operands.size());
    if (word.ends_with('~')) facts.shape_only.push_back(slot);
    if (word.ends_with('!') || word.ends_with('+')) facts.writes.push_back(slot);
    if (word.ends_with('+')) facts.statistics.push_back(slot);
    definition.operands.push_back(trim(word, "~!+"));
  }
  for (const std::string_view word : split(row.results, ' ')) {
    const auto slot = static_cast<Slot>(definition.results.size());
    definition.results.push_back(word.substr(0, word.find_first_of("=<?")));
    if (word.ends_with('?')) facts.unreliable.push_back(slot);
    const std::size_t sign = word.find_first_of("=<");
    if (sign == std::string_view::npos) continue;
    const auto operand = static_cast<Slot>(parse_integer(word.substr(sign + 1)).value_or(0));
    (word[sign] == '=' ? facts.views : facts.reuses).push_back({slot, operand});
  }
  for (const auto& [parameter, gradient] : {std::pair{"param", "grad"}, std::pair{"params", "grads"}}) {
    const Update update{definition.operand(parameter), definition.operand(gradient)};
    if (update.gradient != kNone && std::ranges::count(facts.writes, update.parameter) > 0)
      facts.update = update;
  }
  return definition;
}

}  // namespace

Slot Definition::operand(std::string_view name) const { return position_of(operands, name); }
Slot Definition::result(std::string_view name) const { return position_of(results, name); }

std::string_view short_name(std::string_view op_name) {
  constexpr std::string_view kDialect = "pd_op.";
  return op_name.starts_with(kDialect) ? op_name.substr(kDialect.size()) : std::string_view();
}

const Definition* find_definition(std::string_view op_name) {
  static const auto kDefinitions = [] {
    std::unordered_map<std::string_view, Definition> definitions;
    for (const Row& row : kRows) definitions.emplace(row.name, parse(row));
    return definitions;
  }();
  const auto found = kDefinitions.find(short_name(op_name));
  return found == kDefinitions.end() ? nullptr : &found->second;
}

}  // namespace graphopt::paddle
