#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/program.hpp"

namespace graphopt {

/// The types by which a profile knows these operands or results.
std::vector<std::string> profile_types(const Program& program, const std::vector<ValueId>& values);

struct Measurement {
  double seconds = 0;
  std::optional<std::int64_t> scratch_bytes;
};

/// Measurements by an op's name and the types of its operands and results, so they hold for clones too.
class Profile {
 public:
  void add(std::string_view op, const std::vector<std::string>& operands,
           const std::vector<std::string>& results, Measurement measurement);

  /// Null if the op was not measured.
  [[nodiscard]] const Measurement* find(const Program& program, const Op& op) const;

  /// For an op that was not measured, such as a tile: in proportion to the largest of its name that was.
  [[nodiscard]] double guess_scratch(const Program& program, const Op& op) const;

  /// Whether ops that were not measured are taken to be like those that were, in scratch and in how far they
  /// are from their modelled time.
  bool extrapolates = false;

 private:
  std::unordered_map<std::string, Measurement> measurements_;
  std::map<std::string, std::pair<std::int64_t, std::int64_t>, std::less<>>
      largest_;  ///< By name: its largest tensor, and its scratch.
};

/// From the program's profile; null if it has none for the op.
inline const Measurement* measurement_of(const Program& program, const Op& op) {
  return program.profile ? program.profile->find(program, op) : nullptr;
}

}  // namespace graphopt
