#include "fit/margins.hpp"

#include "ir/profile.hpp"

namespace graphopt {
namespace {

/// Of a budget, for what kernels allocate inside themselves, which no plan sees.
constexpr double kScratchShare = 0.08;

// Where lengths vary, a plan gets these shares of the budget's variable part, so that it serves longer
// batches too.
constexpr double kFirstShare = 0.85;
constexpr double kOutgrownShare = 0.65;

std::int64_t part_of(std::int64_t bytes, double share) {
  return static_cast<std::int64_t>(static_cast<double>(bytes) * share);
}

/// The outputs that no length changes, such as parameters' gradients.
Sizes fixed_bytes(const Program& program, std::size_t count) {
  Sizes fixed(count);
  for (const LiveRange& range : find_live_ranges(program, infer_phases(program))) {
    if (range.last == program.op_count() && !program.type_of(range.value).is_dynamic())
      fixed[count == 1 ? 0 : program.values[range.value].gpu] += range.bytes;
  }
  return fixed;
}

void add_margins(const Program& program, const Sizes& sizes, const FitOptions& options,
                 std::vector<Aim>& aims) {
  // A GPU's allowance has its own part for scratch, and a framework's profile has measured it.
  const bool counts_scratch =
      options.budget.is_of_gpus() || (program.profile && program.profile->extrapolates);
  Sizes usable = sizes;
  for (std::int64_t& size : usable) size -= counts_scratch ? 0 : part_of(size, kScratchShare);
  aims.push_back({usable, false});

  const auto is_dynamic = [&](ValueId input) { return program.type_of(input).is_dynamic(); };
  if (std::ranges::any_of(program.inputs, is_dynamic)) {
    const Sizes fixed = fixed_bytes(program, sizes.size());
    for (const double share :
         options.is_outgrown ? std::vector{kOutgrownShare, kFirstShare} : std::vector{kFirstShare}) {
      Sizes& roomy = aims.emplace_back(Aim{usable}).sizes;
      for (std::size_t i = 0; i < sizes.size(); ++i)
        roomy[i] = std::min(usable[i], fixed[i] + part_of(sizes[i] - fixed[i], share));
    }
  }
  aims.push_back({usable});
}

}  // namespace

std::vector<Aim> list_aims(const Program& program, const Sizes& limit, const FitOptions& options) {
  Sizes preferred = limit;
  for (std::size_t i = 0; !options.preferred.empty() && i < limit.size(); ++i)
    preferred[i] = std::min(limit[i], options.preferred[options.preferred.size() == 1 ? 0 : i]);
  std::vector<Aim> aims;
  for (const Sizes& sizes : preferred == limit ? std::vector<Sizes>{limit} : std::vector{preferred, limit}) {
    if (options.margins) add_margins(program, sizes, options, aims);
    aims.push_back({sizes});
  }
  for (Aim& aim : aims) aim.late_limit = options.frees_late ? std::optional(limit[0]) : std::nullopt;
  const auto is_same = [](const Aim& a, const Aim& b) {
    return a.sizes == b.sizes && a.is_searched == b.is_searched;
  };
  aims.erase(std::unique(aims.begin(), aims.end(), is_same), aims.end());
  return aims;
}

}  // namespace graphopt
