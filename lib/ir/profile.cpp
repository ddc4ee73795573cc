#include "ir/profile.hpp"

#include <fmt/format.h>

#include "support/text.hpp"

namespace graphopt {
namespace {

std::string key_of(std::string_view op, const std::vector<std::string>& operands,
                   const std::vector<std::string>& results) {
  std::string key = fmt::format("{}({}){}", op, join(operands, ";"), join(results, ";"));
  std::erase(key, ' ');
  return key;
}

}  // namespace

std::vector<std::string> profile_types(const Program& program, const std::vector<ValueId>& values) {
  std::vector<std::string> types;
  for (const ValueId value : values) {
    if (value != kNone) types.push_back(program.types.text(program.values[value].sized));
  }
  return types;
}

void Profile::add(std::string_view op, const std::vector<std::string>& operands,
                  const std::vector<std::string>& results, double seconds) {
  seconds_[key_of(op, operands, results)] = seconds;
}

std::optional<double> Profile::seconds_of(const Program& program, const Op& op) const {
  if (empty()) return std::nullopt;
  const auto found =
      seconds_.find(key_of(op.name, profile_types(program, op.operands), profile_types(program, op.results)));
  return found == seconds_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace graphopt
