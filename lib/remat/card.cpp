#include "remat/card.hpp"

#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {

Card::Card(const Program& program, const Memory& memory, const FitOptions::Budget& budget)
    : bytes_(budget.bytes + (budget.is_free_memory ? memory.resident() : 0)),
      resident_(memory.resident()),
      is_free_memory_(budget.is_free_memory),
      lacks_optimizer_(
          !budget.is_free_memory && infer_phases(program).has_backward() &&
          std::ranges::none_of(program.ops, [](const Op& op) { return op.facts.update.has_value(); })),
      given_allowance_(budget.allowance) {
  if (bytes_ < resident_)
    throw Error(fmt::format("parameters, state and data alone take {}, which is more than device_memory",
                            format_bytes(resident_)),
                Error::Cause::BudgetNotMet);
  budget_ = room_for(program, memory);
  if (budget_ >= memory.peak || given_allowance_) return;
  // What the allocator strands of the input says little about a plan, so the first try hopes for little.
  const std::int64_t room = budget_ + estimate_.allocator;
  budget_ = std::min(room - room / 16, memory.peak - 1);
}

std::int64_t Card::room_for(const Program& program, const Memory& memory) {
  if (!given_allowance_) estimate_ = estimate_allowance(program, memory, bytes_);
  if (is_free_memory_) estimate_.context /= 4;  // for the kernels and workspaces that are loaded at first use
  return bytes_ - resident_ - allowance();
}

FitDriver::Result Card::fit(const std::function<FitDriver::Result(std::int64_t)>& plan_for,
                            const PassSettings& settings) {
  for (int tries = 1;; ++tries) {
    FitDriver::Result result = plan_for(std::max<std::int64_t>(budget_, 0));
    const std::int64_t peak = result.best.memory.peak;
    const std::int64_t room = room_for(result.best.program, result.best.memory);
    if (peak <= room) {
      if (peak > budget_) result.least_seconds = 0;  // the bound is for a budget that this plan exceeds
      budget_ = std::max(budget_, peak);
      return result;
    }
    if (peak > budget_) {
      settings.before_missing_budget(result.best.program, std::max<std::int64_t>(room, 0));
      throw Error(fmt::format("no plan was found for a card of {}. {} are resident, the lowest peak found is "
                              "{} ({} bytes), at {}, "
                              "and the allowance for the context, scratch and the allocator is {}; the "
                              "option allowance sets another",
                              format_bytes(bytes_), format_bytes(resident_), format_bytes(peak), peak,
                              peak > 0 ? result.best.program.place(result.best.memory.peak_op) : "no op",
                              format_bytes(allowance())),
                  Error::Cause::BudgetNotMet);
    }
    // Each plan strands another amount, so it gives up only half of the excess, and more with each try.
    budget_ = peak - (peak - room) / 2 - tries * (peak / 100) - 1;
  }
}

void Card::report(PassLog& log) const {
  log.counts["allowance_bytes"] = allowance();
  std::string parts;
  if (!given_allowance_) {
    log.counts["context_bytes"] = estimate_.context;
    log.counts["scratch_bytes"] = estimate_.scratch;
    log.counts["allocator_bytes"] = estimate_.allocator;
    parts = fmt::format(": {} for the context, {} for kernels' scratch and {} for the allocator",
                        format_bytes(estimate_.context), format_bytes(estimate_.scratch),
                        format_bytes(estimate_.allocator));
  }
  log.notes.push_back(fmt::format("of the card's {}, {} are resident, and the allowance is {}{}",
                                  format_bytes(bytes_), format_bytes(resident_), format_bytes(allowance()),
                                  parts));
  if (lacks_optimizer_)
    log.warnings.emplace_back(
        "the program has no update, so an optimizer's state is not counted; take that off device_memory");
}

}  // namespace graphopt
