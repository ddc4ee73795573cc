#include "ir/program.hpp"

#include <array>

#include <fmt/format.h>

#include "support/text.hpp"

namespace graphopt {
namespace {

struct ContentText {
  const Attribute& attribute;

  std::string operator()(std::monostate /*undecoded*/) const { return attribute.json; }
  std::string operator()(const std::string& text) const { return '"' + text + '"'; }
  std::string operator()(const std::vector<std::int64_t>& numbers) const {
    std::vector<std::string> items;
    items.reserve(numbers.size());
    for (const std::int64_t number : numbers) items.push_back(std::to_string(number));
    return '[' + join(items, ",") + ']';
  }
  std::string operator()(const auto& scalar) const { return fmt::format("{}", scalar); }
};

}  // namespace

std::string to_string(const Attribute& attribute) {
  return std::visit(ContentText{attribute}, attribute.content);
}

std::string canonical_text(const Attribute& attribute) { return attribute.json; }

bool same_value(const Attribute& a, const Attribute& b) { return a.json == b.json; }

std::string_view brief_op_name(std::string_view name) {
  name.remove_prefix(name.find('.') + 1);
  return name.substr(0, name.find('.'));
}

std::string_view name_of(Format format) { return format == Format::Pir ? "paddle-pir" : "graphopt"; }

std::string_view name_of(Phase phase) {
  return std::array{"forward", "backward", "update"}.at(static_cast<std::size_t>(phase));
}

std::string_view name_of(Origin origin) {
  return std::array{"temporary", "data", "parameter", "state", "gradient"}.at(
      static_cast<std::size_t>(origin));
}

void Op::set(Attribute attribute) {
  const auto old = std::ranges::find(attributes, attribute.name, &Attribute::name);
  if (old == attributes.end()) {
    attributes.push_back(std::move(attribute));
  } else {
    *old = std::move(attribute);
  }
  edited = true;
}

void Op::erase(std::string_view attribute) {
  edited |= std::erase_if(attributes, [&](const Attribute& old) { return old.name == attribute; }) > 0;
}

std::string Program::label(ValueId value) const {
  if (value == kNone) return "_";
  return values[value].name.empty() ? fmt::format("%{}", values[value].number) : values[value].name;
}

std::string Program::place(OpId op) const {
  const Metadata& metadata = ops[op].metadata;
  return fmt::format("op {} ({}{}{}{}{})", op, ops[op].name, metadata.scope.empty() ? "" : " in ",
                     metadata.scope, metadata.source.empty() ? "" : " at ", metadata.source);
}

std::vector<OpId> Program::producers() const {
  std::vector<OpId> producer(values.size(), kNone);
  for (OpId op = 0; op < op_count(); ++op) {
    for (const ValueId result : ops[op].results) producer[result] = op;
  }
  return producer;
}

}  // namespace graphopt
