#include "fit/fit.hpp"

#include "passes/remat_options.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

FitOptions::Budget read_budget(const Options& options) {
  using Kind = FitOptions::Budget::Kind;
  const bool is_free = options.given("free_memory");
  if (is_free && options.given("device_memory")) fail("give only one of device_memory and free_memory");
  if (const char* name = is_free ? "free_memory" : "device_memory"; options.given(name)) {
    if (options.given("budget")) fail("give only one of budget and {}", name);
    return {is_free ? Kind::FreeMemory : Kind::DeviceMemory, options.sizes(name), 0,
            options.if_given("allowance", &Options::bytes)};
  }
  if (options.given("allowance")) fail("allowance: this option goes with device_memory");
  if (options.text("budget") == "min") return {Kind::Lowest};
  if (!options.text("budget").ends_with('%')) return {Kind::Bytes, options.sizes("budget")};
  return {options.given("budget") ? Kind::Share : Kind::Default, {}, options.number("budget")};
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
        "in place of budget: the size of the GPU that the step must run on"},
       {"free_memory", Kind::Sizes, "",
        "in place of budget: what each GPU has free, with the context and all that is resident already on "
        "it"},
       {"allowance", Kind::Bytes, "",
        "what device_memory leaves for the context, scratch and the allocator, if not the estimate"},
       {"prefer", Kind::Sizes, "",
        "a lower budget, device_memory or free_memory, which is met if a plan can"},
       {"margins", Kind::Flag, "false",
        "if a plan can, leave room for kernels' scratch and for longer batches"},
       {"outgrown", Kind::Flag, "false", "with margins: leave more room for longer batches"},
       {"late_frees", Kind::Flag, "false", "if a plan can, leave room for Paddle's late frees on a CPU"},
       {"or_lowest", Kind::Flag, "false",
        "if no plan meets the budget, take the lowest peak and do not fail"},
       {"host_memory", Kind::Bytes, "",
        "allow this much to be offloaded; with device_memory, also parameters and state"},
       {"residency", Kind::Flag, "false", "also report how much memory is better spent on streamed inputs"},
       {"tile", Kind::Flag, "false",
        "also cut regions into tiles where that pays; sums then round differently"},
       {"keep", Kind::List, "", "selectors of values that are never recomputed or offloaded"},
       {"recompute", Kind::List, "", "selectors of values that the backward pass must recompute"},
       {"offload", Kind::List, "", "selectors of values that the backward pass must fetch from the host"},
       {"effort", Kind::Number, "1", "rounds of search, of about a second each, or a fraction of one round"},
       {"curve", Kind::Flag, "false",
        "also report the trade-off of peak against time; alone, it changes nothing"},
       target_option(),
       dropout_option(),
       fences_option()},
      [](const Program& program, const Options& options, const PassSettings& settings) {
        return fit(program,
                   {.remat = read_remat_options(options),
                    .budget = read_budget(options),
                    .preferred = options.sizes("prefer"),
                    .margins = options.flag("margins"),
                    .is_outgrown = options.flag("outgrown"),
                    .frees_late = options.flag("late_frees"),
                    .or_lowest = options.flag("or_lowest"),
                    .reports_residency = options.flag("residency"),
                    .host_bytes = options.if_given("host_memory", &Options::bytes),
                    .keep = options.list("keep"),
                    .recompute = options.list("recompute"),
                    .offload = options.list("offload"),
                    .effort = options.number("effort"),
                    .curve = options.flag("curve"),
                    .tile = options.flag("tile")},
                   settings);
      }};
}

}  // namespace graphopt
