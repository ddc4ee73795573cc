#include "ir/program.hpp"

#include <array>

#include <fmt/format.h>

namespace graphopt {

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
  const Marks& marks = ops[op].marks;
  return fmt::format("op {} ({}{}{}{}{})", op, ops[op].name, marks.scope.empty() ? "" : " in ", marks.scope,
                     marks.source.empty() ? "" : " at ", marks.source);
}

std::vector<OpId> Program::producers() const {
  std::vector<OpId> producer(values.size(), kNone);
  for (OpId op = 0; op < op_count(); ++op) {
    for (const ValueId result : ops[op].results) producer[result] = op;
  }
  return producer;
}

}  // namespace graphopt
