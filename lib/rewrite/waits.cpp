#include <deque>
#include <map>
#include <numeric>

#include "analysis/cost.hpp"
#include "analysis/memory.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"
#include "rewrite/synchronization.hpp"

namespace graphopt {
namespace {

class WaitPlacer {
 public:
  explicit WaitPlacer(const Program& program) : program_(program) {}

  std::vector<Op> place() && {
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      op.facts.kind == OpKind::Wait ? keep_if_needed(op) : add(id);
    }
    return std::move(builder_).finish().ops;
  }

 private:
  using InFlight = std::map<StorageId, ValueId>;  ///< The device's end of each transfer that is under way.

  template <typename Visit>
  void for_each_read(const Op& op, const Visit& visit) const {
    storages_.for_each_use(op, [&](Slot slot, StorageId storage) {
      if (reads_contents(op, slot)) visit(slot, storage);
    });
  }

  [[nodiscard]] StorageId storage_of(ValueId value) const { return storages_.of_value[value][0]; }

  void wait(InFlight& transfers, StorageId storage) {
    if (const auto transfer = transfers.extract(storage))
      builder_.append({.name = framework_of(program_).remat.wait, .operands = {transfer.mapped()}});
  }

  // Drops a wait that rescheduling has left with no transfer in flight.
  void keep_if_needed(const Op& op) {
    std::size_t ended = 0;
    for_each_read(op, [&](Slot /*slot*/, StorageId storage) {
      ended += offloads_.erase(storage) + fetches_.erase(storage);
    });
    if (ended > 0) builder_.append(op);
  }

  void add(OpId id) {
    const Op& op = program_.ops[id];
    const Facts& facts = op.facts;
    // Such an op may hand control to the caller, who knows nothing of transfers.
    const bool may_leave =
        facts.effect == Effect::Unknown || (facts.effect == Effect::Ordered && facts.kind == OpKind::Other);
    while (may_leave && !fetches_.empty()) wait(fetches_, fetches_.begin()->first);
    for_each_read(op, [&](Slot slot, StorageId storage) {
      wait(fetches_, storage);
      if (facts.may_write(slot)) wait(offloads_, storage);
    });
    builder_.append(op);
    if (facts.leaves_device()) offloads_[storage_of(op.operands[0])] = op.operands[0];
    if (facts.kind == OpKind::ToDevice) {
      const StorageId target = storage_of(op.results[0]);
      fetches_[target] = op.results[0];
      if (storages_.last_read[target] == id) wait(fetches_, target);
    }
    for_each_read(op, [&](Slot /*slot*/, StorageId storage) {
      if (storages_.last_read[storage] == id) wait(offloads_, storage);
    });
  }

  const Program& program_;
  Storages storages_{program_};
  Builder builder_{program_};

  InFlight offloads_;
  InFlight fetches_;
};

}  // namespace

void place_waits(Program& program) {
  if (std::ranges::none_of(program.ops, [](const Op& op) { return op.facts.needs_wait; })) return;
  program.ops = WaitPlacer(program).place();
  prepare(program);
}

void delay_waits(Program& program, const Device& device) {
  if (std::ranges::none_of(program.ops, [](const Op& op) { return op.facts.needs_wait; })) return;
  const Phases phases = infer_phases(program);
  std::vector<std::int64_t> memory(program.ops.size() + 2);  // in use during each op
  std::map<ValueId, LiveRange> lives;
  for (const LiveRange& life : find_live_ranges(program, phases)) {
    memory[life.defined_at] += life.bytes;
    memory[life.last + 1] -= life.bytes;
    lives[life.value] = life;
  }
  std::partial_sum(memory.begin(), memory.end(), memory.begin());
  // A quarter of the peak stays free, since memory that is full for long cannot be packed without gaps.
  const std::int64_t limit = std::ranges::max(memory) / 4 * 3;

  std::map<ValueId, double> copy_ends;
  std::deque<Op> held;
  std::int64_t held_bytes = 0;
  double now = 0;
  double link_is_free = 0;
  std::vector<Op> ops;
  for (OpId id = 0; id < program.op_count(); ++id) {
    Op& op = program.ops[id];
    const ValueId operand = op.operands.empty() ? kNone : op.operands[0];
    const bool is_forward = id < phases.backward_begin;
    if (is_forward && op.facts.kind == OpKind::Wait && lives.contains(operand) && lives[operand].last == id) {
      held_bytes += lives[operand].bytes;
      held.push_back(std::move(op));
      continue;
    }
    for (; !held.empty(); held.pop_front()) {
      const ValueId oldest = held.front().operands[0];
      if (is_forward && now < copy_ends[oldest] && memory[id] + held_bytes <= limit) break;
      now = std::max(now, copy_ends[oldest]);
      held_bytes -= lives[oldest].bytes;
      ops.push_back(std::move(held.front()));
    }
    const double seconds = cost_of(program, op, device).seconds;
    if (op.facts.kind == OpKind::ToHost) {
      copy_ends[operand] = link_is_free = std::max(now, link_is_free) + seconds;
    } else {
      now += seconds;
    }
    ops.push_back(std::move(op));
  }
  std::ranges::move(held, std::back_inserter(ops));
  program.ops = std::move(ops);
}

}  // namespace graphopt
