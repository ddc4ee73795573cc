#include "analysis/cost.hpp"

namespace graphopt {
namespace {

bool moves_no_data(const Op& op) {
  if (op.is_declaration() || op.facts.purpose == Purpose::Pack) return true;
  if (op.results.empty() || op.facts.effect != Effect::Pure) return false;
  for (Slot slot = 0; slot < op.results.size(); ++slot) {
    if (op.facts.viewed_by(slot) == kNone) return false;
  }
  return op.facts.writes.empty() || op.facts.purpose == Purpose::Reshape;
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

Cost cost_of(const Program& program, const Op& op, const Device& device) {
  double read = 0;
  double written = 0;
  if (!moves_no_data(op)) {
    op.for_each_use([&](Slot slot, ValueId value) {
      if (op.facts.reads_contents(slot)) read += static_cast<double>(program.bytes_of(value));
    });
    for (const ValueId result : op.results) written += static_cast<double>(program.bytes_of(result));
  }
  Cost cost{.flops = op.facts.flops};
  if (op.facts.is_transfer()) {
    cost.link_bytes = written;
  } else {
    cost.memory_bytes = op.facts.bytes.value_or(read + written);
  }
  if (op.facts.effect == Effect::Collective) cost.collective_bytes = read;
  cost.seconds = op.facts.seconds.value_or(
      std::max({cost.flops / device.flops_per_second, cost.memory_bytes / device.bytes_per_second,
                cost.link_bytes / device.link_bytes_per_second}));
  return cost;
}

Cost cost_of(const Program& program, const Device& device) {
  Cost total;
  for (const Op& op : program.ops) total += cost_of(program, op, device);
  return total;
}

}  // namespace graphopt
