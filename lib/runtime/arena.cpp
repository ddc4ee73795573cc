#include "runtime/arena.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

namespace graphopt::runtime {
namespace {

std::int64_t most_alive(const std::vector<Tenant>& tenants) {
  std::map<std::uint32_t, std::int64_t> changes;
  for (const Tenant& tenant : tenants) {
    changes[tenant.first] += tenant.bytes;
    changes[tenant.last + 1] -= tenant.bytes;
  }
  std::int64_t alive = 0;
  std::int64_t most = 0;
  for (const auto& [op, change] : changes) most = std::max(most, alive += change);
  return most;
}

/// Puts each tenant in turn as low as it fits.
std::int64_t stack_up(std::vector<Tenant>& tenants, const std::vector<std::size_t>& order) {
  std::vector<Tenant> placed;  // by offset
  placed.reserve(tenants.size());
  std::int64_t top = 0;
  for (const std::size_t i : order) {
    Tenant& tenant = tenants[i];
    tenant.offset = 0;
    for (const Tenant& other : placed) {
      if (other.offset >= tenant.offset + tenant.bytes) break;
      if (other.first <= tenant.last && tenant.first <= other.last)
        tenant.offset = std::max(tenant.offset, other.offset + other.bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, tenant.offset, {}, &Tenant::offset), tenant);
    top = std::max(top, tenant.offset + tenant.bytes);
  }
  return top;
}

}  // namespace

// It starts from several orders. In each round the tenants that ended up too high are placed earlier.
std::int64_t lay_out_arena(std::vector<Tenant>& tenants) {
  const std::int64_t least = most_alive(tenants);
  const std::size_t rounds =
      std::clamp<std::size_t>(200'000'000 / (tenants.size() * tenants.size() + 1), 1, 300);
  std::vector<Tenant> trial = tenants;
  std::int64_t best = std::numeric_limits<std::int64_t>::max();
  for (int start = 0; start < 3; ++start) {
    std::vector<double> priority;
    for (const Tenant& tenant : tenants) {
      const double life = tenant.last - tenant.first + 1;
      const auto bytes = static_cast<double>(tenant.bytes);
      priority.push_back(start == 0 ? bytes * (1 + 1e-9 * life) : (start == 1 ? life : life * bytes));
    }
    std::vector<std::size_t> order(tenants.size());
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t round = 0; round < rounds && best - least / 100 > least; ++round) {
      std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return priority[i]; });
      if (const std::int64_t top = stack_up(trial, order); top < best) {
        best = top;
        tenants = trial;
      }
      for (std::size_t i = 0; i < trial.size(); ++i)
        priority[i] *= trial[i].offset + trial[i].bytes > least + least / 100 ? 1.3 : 1;
    }
  }
  return best;
}

}  // namespace graphopt::runtime
