#include "fit/streaming.hpp"

#include "analysis/cost.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"

namespace graphopt {
namespace {

/// A fetched copy can stand for an input unless an alias from before its first write is used afterwards.
std::vector<bool> find_fixed_storages(const Program& program, const Storages& storages,
                                      const std::vector<std::vector<OpId>>& writers) {
  const std::vector<OpId> producers = program.producers();
  std::vector<bool> is_fixed(storages.all.size());
  for (const Output& output : program.outputs) {
    for (const StorageId storage : storages.of_value[output.value]) is_fixed[storage] = true;
  }
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    op.for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : storages.of_value[value]) {
        const OpId write = writers[storage].empty() ? kNone : writers[storage][0];
        if ((write <= id && producers[value] < write) || op.facts.is_statistic(slot) ||
            op.facts.effect == Effect::Unknown || op.facts.kind == OpKind::Boundary)
          is_fixed[storage] = true;
      }
    });
  }
  return is_fixed;
}

}  // namespace

std::vector<ValueId> find_streamable_inputs(const Program& program) {
  constexpr std::int64_t kLeastBytes = 4096;
  if (framework_of(program).remat.fetch.empty() || program.gpu_count() > 1) return {};
  const Storages storages(program);
  const std::vector<std::vector<OpId>> writers = find_writers(program, storages);
  const std::vector<bool> is_fixed = find_fixed_storages(program, storages, writers);
  std::vector<ValueId> inputs;
  std::ranges::copy_if(program.inputs, std::back_inserter(inputs), [&](ValueId input) {
    const Origin origin = program.values[input].origin;
    const Type& type = program.type_of(input);
    return (origin == Origin::Parameter || origin == Origin::State) && type.is_tensor() &&
           !type.is_dynamic() && program.device_bytes_of(input) >= kLeastBytes &&
           !is_fixed[storages.of_value[input][0]];
  });
  // State crosses the link twice a step, as a frozen parameter does, and a trained one up to four times. The
  // largest stay longest, as their updates take the most memory.
  std::ranges::stable_sort(inputs, {}, [&](ValueId input) {
    const bool is_written = !writers[storages.of_value[input][0]].empty();
    return std::pair(is_written && program.values[input].origin == Origin::Parameter,
                     program.bytes_of(input));
  });
  return inputs;
}

Program stream_inputs(const Program& program, std::span<const ValueId> inputs) {
  const RematOps& names = framework_of(program).remat;
  const Storages storages(program);
  const std::vector<std::vector<OpId>> writers = find_writers(program, storages);
  const Phases phases = infer_phases(program);
  Builder builder(program);
  struct Copy {
    ValueId value = kNone;
    bool is_for_writes = false;
  };
  std::map<ValueId, Copy> copies;
  std::multimap<OpId, ValueId> by_last_write;
  for (const ValueId input : inputs) {
    copies[input] = {};
    const std::vector<OpId>& writes = writers[storages.of_value[input][0]];
    if (!writes.empty()) by_last_write.emplace(writes.back(), input);
  }
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    builder.set_metadata({.scope = op.metadata.scope, .phase = phases.of_op[id]});
    std::vector<ValueId> operands = op.operands;
    for (ValueId& operand : operands) {
      const auto found = copies.find(operand);
      if (found == copies.end()) continue;
      const std::vector<OpId>& writes = writers[storages.of_value[operand][0]];
      const bool is_for_writes = !writes.empty() && writes[0] <= id;
      Copy& copy = found->second;
      if (copy.value == kNone || copy.is_for_writes != is_for_writes) {
        copy = {builder.add_value(program.values[operand].type, program.label(operand) + ".fetched"),
                is_for_writes};
        builder.create({.name = names.fetch, .operands = {operand}, .results = {copy.value}});
      }
      operand = copy.value;
    }
    builder.append(op, operands);
    for (auto [stored, end] = by_last_write.equal_range(id); stored != end; ++stored)
      builder.create({.name = names.store, .operands = {copies[stored->second].value, stored->second}});
  }
  for (const ValueId input : inputs) builder.value(input).placement = Placement::Host;
  return finish_rewrite(std::move(builder));
}

double seconds_without_streaming(const Program& program, const Device& device) {
  if (!program.streams()) return cost_of(program, device).seconds;
  double seconds = 0;
  for (const Op& op : program.ops)
    seconds += op.facts.is_transfer() ? 0 : cost_of(program, op, device).seconds;
  return seconds;
}

std::int64_t bytes_worth_keeping(Planner& planner, const Program& program, std::int64_t budget,
                                 const Device& device) {
  constexpr double kExposedShare = 1.0 / 16;  // of the transfers that kernels can hide
  constexpr int kMostSteps = 8;
  const CurvePoint whole = planner.estimate(budget);
  // No kernel hides the transfers of an update that waits for the last gradient.
  const bool stores =
      std::ranges::count(program.ops, OpKind::Store, [](const Op& op) { return op.facts.kind; }) > 0;
  const bool waits =
      stores || 2 * cost_of(program, device).link_bytes > whole.seconds * device.link_bytes_per_second;
  const double seconds_per_byte = (waits ? 1 : kExposedShare) / device.link_bytes_per_second;
  std::int64_t best = 0;
  double most_gain = 0;
  std::int64_t lower = budget;
  for (int step = 0; step < kMostSteps; ++step) {
    lower -= lower / 4;
    const CurvePoint point = planner.estimate(lower);
    const double gain =
        seconds_per_byte * static_cast<double>(budget - lower) - (point.seconds - whole.seconds);
    if (point.peak > lower || gain < most_gain) break;
    std::tie(best, most_gain) = std::pair(budget - lower, gain);
  }
  return best;
}

}  // namespace graphopt
