#include "analysis/peak_formulas.hpp"

#include <cmath>
#include <utility>

#include "analysis/memory.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt {
namespace {

/// A polynomial's coefficients, by the position of their monomials in one list.
using Coefficients = std::vector<double>;

/// Whether some weighted mean of `a` and `b` is at least `sum` in every coefficient. No size is negative, so
/// `sum` is then never above both.
bool is_below_mean(const Coefficients& sum, const Coefficients& a, const Coefficients& b) {
  double least = 0;  // of the weight of `a`, as is the next
  double most = 1;
  for (std::size_t i = 0; i < sum.size() && least <= most; ++i) {
    if (sum[i] > std::max(a[i], b[i])) return false;
    if (a[i] > b[i]) least = std::max(least, (sum[i] - b[i]) / (a[i] - b[i]));
    if (a[i] < b[i]) most = std::min(most, (sum[i] - b[i]) / (a[i] - b[i]));
  }
  return least <= most;
}

/// The sums that may be the largest at some sizes.
class UpperHull {
 public:
  void add(const Coefficients& sum) {
    if (is_dominated(sum)) return;
    sums.push_back(sum);
    for (std::size_t i = sums.size() - 1; i-- > 0;) {
      if (is_dominated(sums[i])) sums.erase(sums.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }

  std::vector<Coefficients> sums;

 private:
  // Only means with the latest few are tried, which bounds the work. Repeated layers give sums on one line.
  [[nodiscard]] bool is_dominated(const Coefficients& sum) const {
    constexpr std::size_t kLatest = 4;
    for (std::size_t i = sums.size() - std::min(sums.size(), kLatest); i < sums.size(); ++i) {
      for (const Coefficients& other : sums) {
        if (&sum != &other && &sum != &sums[i] && is_below_mean(sum, sums[i], other)) return true;
      }
    }
    return false;
  }
};

/// The bytes of each live range.
struct RangeSizes {
  RangeSizes(const Program& program, const std::vector<LiveRange>& ranges) {
    const std::vector<OpId> producers = program.producers();
    std::map<ValueId, std::size_t> members_seen;
    for (const LiveRange& range : ranges) {
      const Polynomial bytes = formula_of(program, producers, range, members_seen[range.value]++);
      auto& terms = of_range.emplace_back();
      // Rounded up to a binary fraction, so that adding and taking away leave no error behind.
      for (const auto& [monomial, coefficient] : bytes.terms())
        terms.emplace_back(positions.try_emplace(monomial, positions.size()).first->second,
                           std::ceil(coefficient * 1024) / 1024);
    }
  }

  static Polynomial formula_of(const Program& program, const std::vector<OpId>& producers,
                               const LiveRange& range, std::size_t member) {
    if (range.value == kNone) return scratch_formula(program, producers, program.ops[range.defined_at]);
    const Type& whole = program.sized_type_of(range.value);
    const Type& type = member < whole.members.size() ? whole.members[member] : whole;
    if (type.symbols.empty()) return static_cast<double>(range.bytes);
    return elements_formula(type) * static_cast<double>(bytes_of(type.element));
  }

  [[nodiscard]] Polynomial polynomial_of(const Coefficients& sum) const {
    Polynomial result;
    for (const auto& [monomial, position] : positions) {
      Polynomial term = sum[position];
      for (const std::string& symbol : monomial) term = term * Polynomial(symbol);
      result += term;
    }
    return result;
  }

  std::map<Polynomial::Monomial, std::size_t> positions;
  std::vector<std::vector<std::pair<std::size_t, double>>> of_range;
};

/// The peak is at an op that is followed by a free, and that follows an allocation.
std::vector<Polynomial> sums_at_tops(const Program& program, std::vector<LiveRange> ranges,
                                     std::optional<Gpu> gpu) {
  std::erase_if(ranges, [&](const LiveRange& range) {
    const std::vector<ValueId>& results = program.ops[range.defined_at].results;
    const ValueId value = range.value != kNone || results.empty() ? range.value : results[0];
    const Gpu own = value == kNone ? 0 : program.values[value].gpu;
    return gpu.value_or(own) != own || (range.value != kNone && !program.is_on_device(value));
  });
  const RangeSizes sizes(program, ranges);
  Coefficients live(sizes.positions.size());
  UpperHull hull;
  std::multimap<OpId, std::size_t> by_last_use;
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    for (const auto& [position, coefficient] : sizes.of_range[i]) live[position] += coefficient;
    by_last_use.emplace(ranges[i].last, i);
    const OpId next = i + 1 < ranges.size() ? ranges[i + 1].defined_at : kNone;
    if (by_last_use.begin()->first < next) hull.add(live);
    while (!by_last_use.empty() && by_last_use.begin()->first < next) {
      for (const auto& [position, coefficient] :
           sizes.of_range[by_last_use.extract(by_last_use.begin()).mapped()])
        live[position] -= coefficient;
    }
  }
  std::vector<Polynomial> sums;
  for (const Coefficients& sum : hull.sums) sums.push_back(sizes.polynomial_of(sum));
  return sums.empty() ? std::vector<Polynomial>(1) : sums;
}

}  // namespace

PeakFormulas find_peak_formulas(const Program& program) {
  const std::vector<LiveRange> ranges = find_live_ranges(program, infer_phases(program));
  PeakFormulas formulas{.total = sums_at_tops(program, ranges, std::nullopt)};
  const std::size_t gpus = program.gpu_count();
  for (std::size_t gpu = 0; gpu < gpus; ++gpu)
    formulas.by_gpu.push_back(gpus == 1 ? formulas.total
                                        : sums_at_tops(program, ranges, static_cast<Gpu>(gpu)));
  return formulas;
}

}  // namespace graphopt
