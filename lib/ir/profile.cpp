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
                  const std::vector<std::string>& results, Measurement measurement) {
  measurements_[key_of(op, operands, results)] = measurement;
  if (!extrapolates) return;
  auto& largest = largest_[std::string(op)];
  for (const auto* types : {&operands, &results}) {
    for (const std::string& type : *types) {
      if (type.ends_with(']'))
        largest = std::max(largest, {parse_type(type).bytes(), measurement.scratch_bytes.value_or(0)});
    }
  }
}

double Profile::guess_scratch(const Program& program, const Op& op) const {
  const auto like = largest_.find(op.name);
  if (like == largest_.end() || like->second.first == 0) return 0;
  std::int64_t bytes = 0;
  for (const auto* values : {&op.operands, &op.results}) {
    for (const ValueId value : *values) {
      if (value != kNone && program.type_of(value).is_tensor())
        bytes = std::max(bytes, program.bytes_of(value));
    }
  }
  return static_cast<double>(bytes) * static_cast<double>(like->second.second) /
         static_cast<double>(like->second.first);
}

const Measurement* Profile::find(const Program& program, const Op& op) const {
  const auto found = measurements_.find(
      key_of(op.name, profile_types(program, op.operands), profile_types(program, op.results)));
  return found == measurements_.end() ? nullptr : &found->second;
}

}  // namespace graphopt
