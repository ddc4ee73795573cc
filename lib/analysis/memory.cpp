#include "analysis/memory.hpp"

#include <array>
#include <numeric>

#include "ir/storages.hpp"

namespace graphopt {
namespace {

struct Liveness {
  explicit Liveness(const Program& program) : storages(program), reused(program.values.size(), kNone) {
    std::vector<OpId> last_use = last_read;  // counts uses for shape alone too
    for (OpId id = 0; id < program.op_count(); ++id)
      storages.for_each_use(program.ops[id],
                            [&](Slot /*slot*/, StorageId storage) { last_use[storage] = id; });
    const auto keep_to_end = [&](ValueId value) {
      for (const StorageId storage : storages.of_value[value]) last_read[storage] = program.op_count();
    };
    for (const Output& output : program.outputs) keep_to_end(output.value);
    for (ValueId value = 0; value < program.values.size(); ++value) {
      if (program.values[value].persistent) keep_to_end(value);
    }

    // Buffer reuse: an operand that a result is built over ends one op sooner, so the two never add up.
    for (OpId id = 0; id < program.op_count(); ++id) {
      for (const Alias reuse : program.ops[id].facts.reuses) {
        const ValueId operand = program.ops[id].operands[reuse.operand];
        const ValueId result = program.ops[id].results[reuse.result];
        if (!program.type_of(operand).is_tensor() || storages.of_value[operand].size() != 1) continue;
        const StorageId old = storages.of_value[operand][0];
        const bool fits = program.bytes_of(result) == storages.all[old].bytes &&
                          program.type_of(result).element == program.type_of(operand).element;
        if (!fits || last_use[old] != id || last_read[old] != id || storages.all[old].defined_at == kNone)
          continue;
        last_read[old] = id - 1;
        reused[result] = operand;
      }
    }
  }

  Storages storages;
  std::vector<OpId> last_read = storages.last_read;  ///< The op count for one that outlives the step.
  std::vector<ValueId> reused;
};

/// The bytes of the storages that are alive during each op.
std::vector<std::int64_t> live_bytes(const Program& program, const Liveness& liveness, bool on_host) {
  std::vector<std::int64_t> live(program.ops.size() + 2);
  for (StorageId id = 0; id < liveness.last_read.size(); ++id) {
    const Storage& storage = liveness.storages.all[id];
    if (storage.defined_at == kNone || storage.on_host != on_host) continue;
    live[storage.defined_at] += storage.bytes;
    live[liveness.last_read[id] + 1] -= storage.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return live;
}

MemoryUse use_of(const Program& program, const Phases& phases, OpId defined_at, OpId last_read) {
  if (program.ops[defined_at].metadata.recomputed) return MemoryUse::Recomputed;
  if (phases.of_op[defined_at] == Phase::Forward) return MemoryUse::Activation;
  const bool outlives_backward = last_read == program.op_count() || phases.of_op[last_read] == Phase::Update;
  return phases.of_op[defined_at] == Phase::Backward && outlives_backward ? MemoryUse::Gradient
                                                                          : MemoryUse::Temporary;
}

void add_streamed_inputs(const Program& program, const Phases& phases, Memory& memory) {
  std::vector<bool> is_gradient(program.values.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.facts.kind == OpKind::Store && phases.of_op[id] == Phase::Backward)
      is_gradient[op.operands[1]] = true;
  }
  for (const ValueId input : program.inputs) {
    const Value& value = program.values[input];
    if (value.placement != Placement::Host || value.origin == Origin::Data) continue;
    (is_gradient[input]              ? memory.streamed_gradients
     : value.origin == Origin::State ? memory.streamed_state
                                     : memory.streamed_parameters) += program.bytes_of(input);
  }
}

}  // namespace

std::string_view name_of(MemoryUse use) {
  return std::array{"activations", "recomputed", "gradients", "temporaries"}.at(
      static_cast<std::size_t>(use));
}

std::vector<LiveRange> find_live_ranges(const Program& program, const Phases& phases) {
  const Liveness liveness(program);
  std::vector<LiveRange> ranges;
  for (StorageId id = 0; id < liveness.last_read.size(); ++id) {
    const auto& [owner, defined_at, bytes, on_host] = liveness.storages.all[id];
    const OpId last = liveness.last_read[id];
    if (defined_at != kNone && !on_host)
      ranges.push_back({owner, defined_at, last, bytes, use_of(program, phases, defined_at, last)});
  }
  const auto storages = std::ssize(ranges);
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (const std::int64_t bytes = program.ops[id].facts.scratch_bytes; bytes > 0)
      ranges.push_back({kNone, id, id, bytes});
  }
  std::ranges::inplace_merge(ranges, ranges.begin() + storages, {}, &LiveRange::defined_at);
  return ranges;
}

std::vector<ValueId> find_reuses(const Program& program) { return Liveness(program).reused; }

std::int64_t peak_without_scratch(const Program& program) {
  return std::ranges::max(live_bytes(program, Liveness(program), false));
}

std::int64_t peak_with_late_frees(const Program& program) {
  constexpr std::int64_t kFewBytes = 1024;  // an op that makes no more ends before that thread wakes
  Liveness liveness(program);
  std::vector<OpId> next_to_allocate(program.ops.size() + 2, program.op_count());
  for (const Storage& storage : liveness.storages.all) {
    if (storage.defined_at != kNone && storage.bytes > kFewBytes)
      next_to_allocate[storage.defined_at] = storage.defined_at;
  }
  for (OpId id = program.op_count(); id-- > 0;)
    next_to_allocate[id] = std::min(next_to_allocate[id], next_to_allocate[id + 1]);
  std::vector<bool> is_reused(liveness.last_read.size());
  for (const ValueId operand : liveness.reused) {
    if (operand != kNone) is_reused[liveness.storages.of_value[operand][0]] = true;
  }
  for (StorageId id = 0; id < is_reused.size(); ++id) {
    OpId& last = liveness.last_read[id];
    if (!is_reused[id] && last < program.op_count()) last = next_to_allocate[last + 1];
  }
  std::vector<std::int64_t> live = live_bytes(program, liveness, false);
  for (OpId id = 0; id < program.op_count(); ++id) live[id] += program.ops[id].facts.scratch_bytes;
  return std::ranges::max(live);
}

Memory measure_memory(const Program& program, const Phases& phases) {
  const Liveness liveness(program);
  std::vector<std::int64_t> live = live_bytes(program, liveness, false);
  for (OpId id = 0; id < program.op_count(); ++id) live[id] += program.ops[id].facts.scratch_bytes;
  const auto peak = std::ranges::max_element(live);
  Memory memory{.peak = *peak, .host_peak = std::ranges::max(live_bytes(program, liveness, true))};
  if (memory.peak > 0) {
    memory.peak_op = static_cast<OpId>(peak - live.begin());
    memory.temporaries = memory.scratch = program.ops[memory.peak_op].facts.scratch_bytes;
  }
  const std::array by_use{&memory.activations, &memory.recomputed, &memory.gradients, &memory.temporaries};
  for (StorageId id = 0; id < liveness.last_read.size(); ++id) {
    const auto& [owner, defined_at, bytes, on_host] = liveness.storages.all[id];
    const OpId last = liveness.last_read[id];
    const Origin origin = program.values[owner].origin;
    if (defined_at == kNone) {
      (origin == Origin::Parameter ? memory.parameters
       : origin == Origin::State   ? memory.state
                                   : memory.data) += bytes;
    } else if (!on_host && defined_at <= memory.peak_op && memory.peak_op <= last) {
      *by_use.at(static_cast<std::size_t>(use_of(program, phases, defined_at, last))) += bytes;
    }
  }
  if (program.streams()) add_streamed_inputs(program, phases, memory);
  return memory;
}

}  // namespace graphopt
