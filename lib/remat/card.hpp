#pragma once

// `fit{device_memory=...}`: how much of a card is left for the peak. That depends on the plan, since the
// order of its allocations decides how much the allocator strands.

#include "analysis/allowance.hpp"
#include "remat/fit_driver.hpp"

namespace graphopt {

class Card {
 public:
  /// Throws if what is resident does not fit.
  Card(const Program& program, const Memory& memory, const FitOptions::Budget& budget);

  /// At least the input's peak if the input fits, and otherwise the first budget to try.
  [[nodiscard]] std::int64_t budget() const { return budget_; }

  /// Lowers the budget until a plan fits with its allowance. Throws if none does.
  FitDriver::Result fit(const std::function<FitDriver::Result(std::int64_t budget)>& plan_for,
                        const PassSettings& settings);

  /// Notes the allowance of the last plan.
  void report(PassLog& log) const;

 private:
  /// What is left for the peak beside the allowance of `program`.
  std::int64_t room_for(const Program& program, const Memory& memory);
  [[nodiscard]] std::int64_t allowance() const { return given_allowance_.value_or(estimate_.total()); }

  std::int64_t bytes_;
  std::int64_t resident_;
  bool is_free_memory_;
  bool lacks_optimizer_;
  std::optional<std::int64_t> given_allowance_;
  Allowance estimate_;
  std::int64_t budget_ = 0;
};

}  // namespace graphopt
