#include "ir/program.hpp"

#include <array>

#include <fmt/format.h>

namespace graphopt {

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

const Attribute* Op::attribute(std::string_view key) const {
  const auto found = std::ranges::find(attributes, key, &Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

void Op::set(Attribute changed) {
  const auto old = std::ranges::find(attributes, changed.name, &Attribute::name);
  (old == attributes.end() ? attributes.emplace_back() : *old) = std::move(changed);
}

void Op::erase(std::string_view key) {
  std::erase_if(attributes, [&](const Attribute& old) { return old.name == key; });
}

std::size_t Program::gpu_count() const {
  return values.empty() ? 1 : std::ranges::max_element(values, {}, &Value::gpu)->gpu + 1U;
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
