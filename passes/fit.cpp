// Meets a memory budget at the least added time that it can find.

#include <cmath>

#include "analysis/stats.hpp"
#include "passes/card.hpp"
#include "passes/rescheduling.hpp"
#include "rewrite/rng_seeds.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

using plan::Step;

/// Nothing for `min`.
std::optional<std::int64_t> read_budget(const PassInput& input, const Memory& memory) {
  const Options& options = input.options;
  const auto part = [](std::int64_t bytes, double share) {
    return share == 1 ? bytes
                      : static_cast<std::int64_t>(
                            std::min(static_cast<double>(bytes) * share, static_cast<double>(kMostBytes)));
  };
  if (options.given("allowance")) fail("allowance: it goes with device_memory");
  if (options.text("budget") == "min") return std::nullopt;
  if (options.text("budget").ends_with('%')) return part(memory.peak, options.number("budget"));
  return part(options.bytes("budget"), input.settings.budget_share);
}

[[noreturn]] void fail_to_fit(std::int64_t budget, const Fitted& smallest) {
  const Memory& memory = smallest.memory;
  const Op& op = smallest.program.ops[memory.peak_op];
  std::int64_t results = 0;
  for (Slot slot = 0; slot < op.results.size(); ++slot)
    results += op.facts.viewed_by(slot) == kNone ? smallest.program.device_bytes_of(op.results[slot]) : 0;
  throw Error(fmt::format("no plan was found within {} ({} bytes). The lowest peak found is {} ({} bytes), "
                          "at {}{}, which allocates {}; {} of that peak are gradients",
                          format_bytes(budget), budget, format_bytes(memory.peak), memory.peak,
                          op.metadata.recomputed ? "a clone, " : "", smallest.program.place(memory.peak_op),
                          format_bytes(results), format_bytes(memory.gradients)),
              Error::Cause::BudgetNotMet);
}

/// The points that no other beats in both peak and time, from the highest peak down.
std::vector<CurvePoint> frontier(std::vector<CurvePoint> points) {
  std::ranges::sort(points, {}, [](CurvePoint point) { return std::pair(point.peak, point.seconds); });
  std::vector<CurvePoint> kept;
  for (const CurvePoint point : points) {
    if (kept.empty() || point.seconds < kept.back().seconds * (1 - 1e-12)) kept.push_back(point);
  }
  std::reverse(kept.begin(), kept.end());
  return kept;
}

std::size_t count_ops(const Program& program, bool (*counts)(const Op&)) {
  return static_cast<std::size_t>(std::ranges::count_if(program.ops, counts));
}

void summarize(const Program& before, const Program& after, double seconds, double added, double least,
               PassLog& log) {
  const auto more = [&](bool (*counts)(const Op&)) {
    return count_ops(after, counts) - count_ops(before, counts);
  };
  const std::size_t clones = more([](const Op& op) { return op.metadata.recomputed; });
  const std::size_t copies = more([](const Op& op) { return op.facts.kind == OpKind::ToHost; });
  log.counts["recomputed_ops"] = static_cast<std::int64_t>(clones);
  log.counts["offloaded_values"] = static_cast<std::int64_t>(copies);
  log.figures["added_seconds"] = added;
  // A plan that offloads, or works in place, can beat the bound, which then says nothing about it.
  const bool is_bounded = least <= added * (1 + 1e-9);
  log.figures["least_added_seconds"] = is_bounded ? std::min(least, added) : 0;
  const auto percent = [&](double part) { return seconds > 0 ? 100 * part / seconds : 0; };
  log.notes.push_back(fmt::format("within {}: {} recomputed, {} offloaded",
                                  format_bytes(log.counts["budget_bytes"]), count_of(clones, "op"),
                                  count_of(copies, "value")));
  log.notes.push_back(
      !is_bounded
          ? fmt::format(
                "adds {:.2f}% time, which is less than reordering and repeating these ops alone can reach",
                percent(added))
          : fmt::format(
                "adds {:.2f}% time; the lower bound is {:.2f}%, for plans that obey the pins and only "
                "reorder and repeat these ops, with no offloading and nothing in place",
                percent(added), percent(least)));
}

PassResult run_fit(const PassInput& input) {
  const Options& options = input.options;
  require_sizes(input.program);
  if (options.count("effort") == 0) fail("effort: it must be at least 1");
  const Stats before = gather_stats(input.program, input.device);
  std::optional<Card> card;
  if (options.given("device_memory")) card.emplace(input, before.memory);
  std::optional<std::int64_t> budget = card ? card->budget() : read_budget(input, before.memory);
  const bool is_asked = options.given("budget") || options.given("device_memory");
  if (!is_asked && options.flag("curve")) budget = before.memory.peak;

  PassResult result;
  const ApplyOptions spelling{.fences = options.flag("fences"),
                              .host_to_host = options.text("target") == "cpu"};
  if (options.text("dropout") == "seed") result.baseline = seed_random_ops(input.program);
  const Program& source = result.baseline ? *result.baseline : input.program;
  const Pinned pinned = apply_pins(source, input, spelling, result.log);
  const Program& program = pinned.program ? *pinned.program : source;
  const bool fits_already = budget && before.memory.peak <= *budget && !pinned.program;
  if (budget) result.log.counts["budget_bytes"] = *budget;
  if (fits_already) result = {.log = std::move(result.log)};
  if (fits_already)
    result.log.notes.push_back(fmt::format("the program is within {} as it is", format_bytes(*budget)));
  if (fits_already && card) card->report(result.log);
  if (fits_already && !options.flag("curve")) return result;

  const std::int64_t host_bytes =
      options.given("host_memory") && !spelling.host_to_host
          ? options.bytes("host_memory") -
                measure_memory(fits_already ? input.program : program,
                               infer_phases(fits_already ? input.program : program))
                    .host_peak
          : 0;
  if (host_bytes < 0)
    fail("what is offloaded already, or by the option offload, takes more than host_memory");
  Fitter fitter(fits_already ? input.program : program, pinned, input.settings, spelling, host_bytes);
  std::vector<CurvePoint> curve{{before.memory.peak, before.cost.seconds}};
  if (!fits_already) {
    if (!budget) budget = fitter.lowest_peak();
    const std::int64_t effort = options.count("effort");
    Fitter::Result fitted = card ? card->fit(fitter, effort) : fitter.fit(*budget, effort);
    if (card) {
      budget = card->budget();
      card->report(result.log);
    }
    if (fitted.best.memory.peak > *budget) {
      if (is_asked) fail_to_fit(*budget, fitted.best);
      result.log.warnings.emplace_back(
          "no plan was found within the default budget of 50%, so this one has the lowest peak found");
      budget = fitted.best.memory.peak;
      fitted.least_seconds = 0;
    }
    result.log.counts["budget_bytes"] = *budget;
    const double pinned_seconds = cost_of(program, input.device).seconds - before.cost.seconds;
    const double added =
        fitted.best.seconds - before.cost.seconds;  // in another order, a sum rounds differently
    summarize(source, fitted.best.program, before.cost.seconds,
              added > 1e-12 * before.cost.seconds ? added : 0, pinned_seconds + fitted.least_seconds,
              result.log);
    curve.push_back({fitted.best.memory.peak, fitted.best.seconds});
    const auto pin_of = [&](ValueId value, plan::Decision /*decision*/) {
      return std::ranges::count(pinned.kept, value) > 0 ? "the option keep pins it" : "";
    };
    if (pinned.program && !input.settings.explain.empty())
      result.log.notes.emplace_back(
          "the values that the options recompute and offload select count as freed below, since their pins "
          "are applied first");
    result.log.explanations =
        explain_plan(program, fitter.problem(), fitted.best.schedule, input.settings, pin_of);
    if (result.baseline) result.log.warnings.push_back(seeded_dropout_warning());
    result.program = std::move(fitted.best.program);
  }
  if (options.flag("curve")) {
    std::ranges::copy(fitter.curve(), std::back_inserter(curve));
    result.log.curve = frontier(std::move(curve));
  }
  return result;
}

}  // namespace

Pass fit_pass() {
  using Kind = OptionSpec::Kind;
  return {
      "fit",
      "Meet a memory budget at the least added time, by reordering, recomputing and offloading.",
      Claim::SameResults,
      {{"budget", Kind::Budget, "50%",
        "the most that a step may allocate: bytes, a share of the present peak, or the lowest found"},
       {"device_memory", Kind::Bytes, "",
        "in place of budget: the size of the card that the step must run on"},
       {"allowance", Kind::Bytes, "",
        "what device_memory leaves for the context, scratch and the allocator, if not the estimate"},
       {"host_memory", Kind::Bytes, "", "allow this much to be offloaded, over a link of --link-bandwidth"},
       {"keep", Kind::List, "", "selectors of values that are never recomputed or offloaded"},
       {"recompute", Kind::List, "", "selectors of values that the backward pass must recompute"},
       {"offload", Kind::List, "", "selectors of values that the backward pass must fetch from the host"},
       {"effort", Kind::Count, "1", "rounds of search, of about a second each; more is never worse"},
       {"curve", Kind::Flag, "false",
        "also report the trade-off of peak against time; alone, it changes nothing"},
       target_option(),
       dropout_option(),
       fences_option()},
      run_fit};
}

}  // namespace graphopt
