#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/program.hpp"

namespace graphopt {

/// The types by which a profile knows these operands or results.
std::vector<std::string> profile_types(const Program& program, const std::vector<ValueId>& values);

/// Measured times, by an op's name and the types of its operands and results, so they hold for clones too.
class Profile {
 public:
  void add(std::string_view op, const std::vector<std::string>& operands,
           const std::vector<std::string>& results, double seconds);
  [[nodiscard]] std::optional<double> seconds_of(const Program& program, const Op& op) const;
  [[nodiscard]] bool empty() const { return seconds_.empty(); }

 private:
  std::unordered_map<std::string, double> seconds_;
};

}  // namespace graphopt
