#include "analysis/cost.hpp"

#include "frameworks/framework.hpp"
#include "ir/profile.hpp"
#include "ir/storages.hpp"

namespace graphopt {
namespace {

bool moves_no_data(const Op& op) {
  if (op.is_declaration() || op.facts.kind == OpKind::Pack || op.facts.kind == OpKind::Wait) return true;
  if (op.results.empty() || op.facts.effect != Effect::Pure) return false;
  for (Slot slot = 0; slot < op.results.size(); ++slot) {
    if (op.facts.viewed_by(slot) == kNone) return false;
  }
  return op.facts.writes.empty() || op.facts.kind == OpKind::Reshape;
}

// The precision of the first matrix that the op reads. A bias or a scale may come before it, in another type.
Precision precision_of(const Program& program, const Op& op) {
  const Type* matrix = nullptr;
  op.for_each_use([&](Slot /*slot*/, ValueId value) {
    const Type& type = program.type_of(value);
    if (type.is_tensor() && (matrix == nullptr || (matrix->dims.size() < 2 && type.dims.size() >= 2)))
      matrix = &type;
  });
  const Element element = matrix == nullptr ? Element::F32 : matrix->element;
  if (element == Element::F64 || element == Element::C128) return Precision::F64;
  if (element == Element::F16) return Precision::F16;
  if (element == Element::BF16) return Precision::BF16;
  if (bytes_of(element) == 1) return Precision::F8;
  return op.facts.uses_tf32 ? Precision::TF32 : Precision::F32;
}

// Simulates three queues: one for kernels, and one for each direction of the link.
double seconds_with_overlap(const Program& program, const Device& device) {
  const Storages storages(program);

  const auto for_each_read = [&](const Op& op, const auto& visit) {
    storages.for_each_use(op, [&](Slot slot, StorageId storage) {
      if (reads_contents(op, slot)) visit(storage);
    });
  };

  std::vector<double> ready_at(storages.all.size());
  std::vector<double> copied_at(storages.all.size());
  double now = 0;
  double to_host_free_at = 0;
  double to_device_free_at = 0;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    const double seconds = cost_of(program, op, device).seconds;
    if (op.facts.is_transfer()) {
      double& free_at = op.facts.leaves_device() ? to_host_free_at : to_device_free_at;
      for_each_read(op, [&](StorageId storage) { free_at = std::max(free_at, ready_at[storage]); });
      free_at = std::max(now, free_at) + seconds;
      const ValueId target = op.facts.kind == OpKind::Store ? op.operands[1] : op.results[0];
      for (const StorageId storage : storages.of_value[target]) ready_at[storage] = free_at;
      for (const StorageId storage : storages.of_value[op.operands[0]])
        copied_at[storage] = op.facts.leaves_device() ? free_at : 0;
    } else {
      for_each_read(op, [&](StorageId storage) { now = std::max(now, ready_at[storage]); });
      now += seconds;
    }
    for_each_read(op, [&](StorageId storage) {
      if (storages.last_read[storage] == id) now = std::max(now, copied_at[storage]);
    });
  }
  return std::max({now, to_host_free_at, to_device_free_at});
}

}  // namespace

Cost& Cost::operator+=(const Cost& other) {
  seconds += other.seconds;
  flops += other.flops;
  memory_bytes += other.memory_bytes;
  link_bytes += other.link_bytes;
  collective_bytes += other.collective_bytes;
  return *this;
}

std::int64_t bytes_sent(const Program& program, const Op& op, std::size_t stage) {
  const Facts& facts = op.facts;
  if (facts.writes.empty() && !op.results.empty() && facts.views.size() == op.results.size())
    return 0;  // it only waits
  if (facts.exchange != Exchange::None && !facts.lengths.empty()) {
    const std::int64_t parts =
        facts.exchange == Exchange::Gather ? std::max<std::int64_t>(1, facts.ranks) : 1;
    return facts.lengths[std::min(stage, facts.lengths.size() - 1)] / parts *
           bytes_of(program.type_of(op.operands[0]).element);
  }
  std::int64_t bytes = 0;
  op.for_each_use([&](Slot slot, ValueId value) {
    if (facts.reads_contents(slot)) bytes = std::min(bytes + program.bytes_of(value), kMostBytes);
  });
  return bytes;
}

static Cost modelled_cost(const Program& program, const Op& op, const Device& device) {
  double read = 0;
  double written = 0;
  if (!moves_no_data(op)) {
    op.for_each_use([&](Slot slot, ValueId value) {
      if (op.facts.reads_contents(slot)) read += static_cast<double>(program.device_bytes_of(value));
    });
    for (const ValueId result : op.results) written += static_cast<double>(program.device_bytes_of(result));
  }
  Cost cost{.flops = op.facts.flops * op.facts.flops_growth};
  if (op.facts.is_transfer()) {
    cost.link_bytes = op.facts.kind == OpKind::Store
                          ? static_cast<double>(program.device_bytes_of(op.operands[0]))
                          : written;
  } else {
    cost.memory_bytes = op.facts.bytes ? *op.facts.bytes * op.facts.bytes_growth : read + written;
  }
  if (op.facts.effect == Effect::Collective)
    cost.collective_bytes = static_cast<double>(bytes_sent(program, op));
  const double arithmetic =
      cost.flops > 0 ? cost.flops / device.flops_per_second_in(precision_of(program, op)) : 0;
  const double busy = std::max({arithmetic, cost.memory_bytes / device.bytes_per_second,
                                cost.link_bytes / device.link_bytes_per_second});
  cost.seconds = op.facts.seconds.value_or(busy > 0 ? busy + device.launch_seconds : 0);
  return cost;
}

Cost cost_of(const Program& program, const Op& op, const Device& device) {
  Cost cost = modelled_cost(program, op, device);
  if (const Measurement* measured = measurement_of(program, op)) {
    cost.seconds = measured->seconds;
  } else if (!op.facts.is_transfer() && !op.facts.seconds) {
    cost.seconds *= device.slowdown;
  }
  return cost;
}

double measured_slowdown(const Program& program, const Device& device) {
  double measured = 0;
  double modelled = 0;
  for (const Op& op : program.ops) {
    const Measurement* measurement = measurement_of(program, op);
    if (measurement == nullptr) continue;
    measured += measurement->seconds;
    modelled += modelled_cost(program, op, device).seconds;
  }
  return modelled > 0 ? measured / modelled : 1;
}

Cost cost_of(const Program& program, const Device& device) {
  Cost total;
  for (const Op& op : program.ops) total += cost_of(program, op, device);
  if (total.link_bytes > 0 && framework_of(program).overlaps_transfers())
    total.seconds = seconds_with_overlap(program, device);
  return total;
}

}  // namespace graphopt
