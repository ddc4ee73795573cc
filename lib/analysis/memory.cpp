#include "analysis/memory.hpp"

#include <array>

#include "analysis/storages.hpp"

namespace graphopt {
namespace {

struct Lifetimes {
  std::vector<OpId> last_read;     ///< By storage; the op count for one that outlives the step.
  std::vector<OpId> last_mention;  ///< Counts uses for shape alone too.
};

Lifetimes find_lifetimes(const Program& program, const Storages& storages) {
  Lifetimes lives;
  for (const Storage& storage : storages.all) lives.last_read.push_back(storage.born);
  lives.last_mention = lives.last_read;
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    op.for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : storages.of_value[value]) {
        lives.last_mention[storage] = id;
        if (reads_contents(op, slot)) lives.last_read[storage] = id;
      }
    });
  }
  const auto keep_to_end = [&](ValueId value) {
    for (const StorageId storage : storages.of_value[value]) {
      lives.last_read[storage] = lives.last_mention[storage] = program.op_count();
    }
  };
  for (const Output& output : program.outputs) keep_to_end(output.value);
  for (ValueId value = 0; value < program.values.size(); ++value) {
    if (program.values[value].persistent) keep_to_end(value);
  }
  return lives;
}

// A storage that a result is built over is counted as freed one op sooner, so that the two never add up.
std::vector<ValueId> hand_over_reused_storage(const Program& program, const Storages& storages,
                                              Lifetimes& lives) {
  std::vector<ValueId> reused(program.values.size(), kNone);
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    for (const Alias reuse : op.facts.reuses) {
      const ValueId operand = op.operands[reuse.operand];
      const ValueId result = op.results[reuse.result];
      if (!program.type_of(operand).is_tensor() || storages.of_value[operand].size() != 1) continue;
      const StorageId old = storages.of_value[operand][0];
      const bool fits = program.bytes_of(result) == storages.all[old].bytes &&
                        program.type_of(result).element == program.type_of(operand).element;
      if (!fits || lives.last_mention[old] != id || lives.last_read[old] != id ||
          storages.all[old].born == kNone)
        continue;
      lives.last_read[old] = id - 1;
      reused[result] = operand;
    }
  }
  return reused;
}

std::pair<std::int64_t, OpId> find_peak(const Program& program, const Storages& storages,
                                        const Lifetimes& lives, bool on_host) {
  std::vector<std::int64_t> change(program.ops.size() + 2);
  for (StorageId id = 0; id < storages.all.size(); ++id) {
    const Storage& storage = storages.all[id];
    if (storage.born == kNone || storage.on_host != on_host) continue;
    change[storage.born] += storage.bytes;
    change[lives.last_read[id] + 1] -= storage.bytes;
  }
  std::pair<std::int64_t, OpId> peak{0, kNone};
  std::int64_t live = 0;
  for (OpId id = 0; id < program.op_count(); ++id) {
    live += change[id];
    if (live > peak.first) peak = {live, id};
  }
  return peak;
}

std::int64_t& resident_total(Memory& memory, Origin origin) {
  if (origin == Origin::Parameter) return memory.parameters;
  return origin == Origin::State ? memory.state : memory.data;
}

MemoryUse use_of(const Program& program, const Phases& phases, OpId born, OpId last_read) {
  if (program.ops[born].metadata.recomputed) return MemoryUse::Recomputed;
  if (phases.of_op[born] == Phase::Forward) return MemoryUse::Activation;
  const bool outlives_backward = last_read == program.op_count() || phases.of_op[last_read] == Phase::Update;
  return phases.of_op[born] == Phase::Backward && outlives_backward ? MemoryUse::Gradient
                                                                    : MemoryUse::Temporary;
}

}  // namespace

std::string_view name_of(MemoryUse use) {
  return std::array{"activations", "recomputed", "gradients", "temporaries"}.at(
      static_cast<std::size_t>(use));
}

std::vector<LiveRange> find_live_ranges(const Program& program, const Phases& phases) {
  const Storages storages(program);
  Lifetimes lifetimes = find_lifetimes(program, storages);
  hand_over_reused_storage(program, storages, lifetimes);
  std::vector<LiveRange> lives;
  for (StorageId id = 0; id < storages.all.size(); ++id) {
    const auto& [owner, born, bytes, on_host] = storages.all[id];
    const OpId last = lifetimes.last_read[id];
    if (born != kNone && !on_host)
      lives.push_back({owner, born, last, bytes, use_of(program, phases, born, last)});
  }
  return lives;
}

std::vector<ValueId> find_reuses(const Program& program) {
  const Storages storages(program);
  Lifetimes lives = find_lifetimes(program, storages);
  return hand_over_reused_storage(program, storages, lives);
}

Memory measure_memory(const Program& program, const Phases& phases) {
  const Storages storages(program);
  Lifetimes lives = find_lifetimes(program, storages);
  hand_over_reused_storage(program, storages, lives);

  Memory memory;
  std::tie(memory.peak, memory.peak_op) = find_peak(program, storages, lives, false);
  memory.host_peak = find_peak(program, storages, lives, true).first;
  for (StorageId id = 0; id < storages.all.size(); ++id) {
    const Storage& storage = storages.all[id];
    if (storage.born == kNone) {
      resident_total(memory, program.values[storage.owner].origin) += storage.bytes;
    } else if (!storage.on_host && storage.born <= memory.peak_op && memory.peak_op <= lives.last_read[id]) {
      const std::array shares{&memory.activations, &memory.recomputed, &memory.gradients,
                              &memory.temporaries};
      *shares.at(static_cast<std::size_t>(use_of(program, phases, storage.born, lives.last_read[id]))) +=
          storage.bytes;
    }
  }
  return memory;
}

}  // namespace graphopt
