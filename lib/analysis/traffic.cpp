#include "analysis/traffic.hpp"

#include <bit>

#include "analysis/phases.hpp"

namespace graphopt {
namespace {

constexpr std::int64_t kMostRanks = 4096;

// Recursive doubling, which has both the least latency and the least bytes (Thakur et al., 2005). An
// all-reduce is a reduce-scatter and then an all-gather of the parts.
double gather_seconds(double bytes_of_each, std::int64_t ranks, const Device& device) {
  if (bytes_of_each == 0) return 0;
  const auto rounds = static_cast<double>(std::bit_width(static_cast<std::uint64_t>(ranks - 1)));
  return rounds * device.network_latency +
         static_cast<double>(ranks - 1) * bytes_of_each / device.network_bytes_per_second;
}

double reduce_seconds(std::int64_t bytes, std::int64_t ranks, const Device& device) {
  return 2 * gather_seconds(static_cast<double>(bytes) / static_cast<double>(ranks), ranks, device);
}

void count_gradients(const Program& program, Traffic& traffic) {
  std::int64_t float32_bytes = 0;
  for (const Op& op : program.ops) {
    if (op.facts.update) {
      const ValueId gradient = op.operands[op.facts.update->gradient];
      const Type& type = program.sized_type_of(gradient);
      traffic.dense_bytes += program.bytes_of(gradient);
      float32_bytes += std::max(program.bytes_of(gradient), type.is_tensor() ? 4 * type.elements() : 0);
    }
    if (op.facts.kind == OpKind::Select && !op.facts.lengths.empty()) {
      traffic.compressed_bytes += program.bytes_of(op.operands[0]);
      traffic.selected_bytes +=
          op.facts.lengths.back() * (4 + bytes_of(program.type_of(op.operands[0]).element));
    }
  }
  if (traffic.selected_bytes == 0) return;
  traffic.skipped_bytes = std::max<std::int64_t>(0, float32_bytes - traffic.compressed_bytes);
  const std::int64_t saved = std::max<std::int64_t>(0, traffic.dense_bytes - traffic.skipped_bytes);
  traffic.break_even_ranks = (2 * saved + traffic.selected_bytes - 1) / traffic.selected_bytes;
}

void count_exchanges(const Program& program, Traffic& traffic) {
  if (std::ranges::all_of(program.ops, [](const Op& op) { return op.facts.exchange == Exchange::None; }))
    return;
  const std::vector<bool> counts = find_gradient_exchange(program).feeds_update;
  for (const Op& op : program.ops)
    traffic.stage_bytes.resize(
        std::max({std::size_t{1}, traffic.stage_bytes.size(), op.facts.lengths.size()}));
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (!counts[id]) continue;
    ++traffic.collectives;
    for (std::size_t stage = 0; stage < traffic.stage_bytes.size(); ++stage)
      traffic.stage_bytes[stage] += bytes_sent(program, program.ops[id], stage);
  }
}

double exchange_seconds(const Traffic& traffic, std::int64_t ranks, const Device& device) {
  // One all-gather is of positions, and one of values.
  return 2 * gather_seconds(static_cast<double>(traffic.selected_bytes) / 2, ranks, device) +
         reduce_seconds(traffic.skipped_bytes, ranks, device);
}

// All of the update but its optimizer ops and collectives is put down to compression.
double find_break_even_bandwidth(const Program& program, const Traffic& traffic, const Device& device) {
  const Phases phases = infer_phases(program);
  double added_seconds = 0;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (phases.of_op[id] == Phase::Update && !op.facts.update && op.facts.effect != Effect::Collective)
      added_seconds += cost_of(program, op, device).seconds;
  }
  const std::int64_t ranks = std::max<std::int64_t>(traffic.ranks, 2);
  const auto saving_on = [&](double bytes_per_second, double latency) {
    const Device link{.network_bytes_per_second = bytes_per_second, .network_latency = latency};
    return reduce_seconds(traffic.dense_bytes, ranks, link) - exchange_seconds(traffic, ranks, link);
  };
  added_seconds -= saving_on(std::numeric_limits<double>::infinity(), device.network_latency);
  return added_seconds > 0 ? std::max(0.0, saving_on(1, 0)) / added_seconds : 0;
}

}  // namespace

std::optional<Traffic> measure_traffic(const Program& program, const Device& device) {
  Traffic traffic{.ranks = declared_ranks(program)};
  count_gradients(program, traffic);
  if (traffic.dense_bytes == 0) return std::nullopt;
  count_exchanges(program, traffic);
  for (const ValueId input : program.inputs) {
    if (program.values[input].name.starts_with(kDgcPrefix))
      traffic.added_state_bytes += program.bytes_of(input);
  }
  for (std::int64_t ranks = 2; ranks <= kMostRanks; ranks *= 2)
    traffic.scaling.push_back({ranks, reduce_seconds(traffic.dense_bytes, ranks, device),
                               exchange_seconds(traffic, ranks, device)});
  if (traffic.selected_bytes > 0)
    traffic.break_even_bytes_per_second = find_break_even_bandwidth(program, traffic, device);
  return traffic;
}

}  // namespace graphopt
