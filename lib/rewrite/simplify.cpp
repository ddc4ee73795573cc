#include "rewrite/simplify.hpp"

#include <numeric>
#include <unordered_map>

#include "analysis/phases.hpp"
#include "check/identities.hpp"
#include "frameworks/prepare.hpp"
#include "ir/builder.hpp"
#include "ir/storages.hpp"

namespace graphopt {
namespace {

constexpr std::int64_t kTinyBytes = 64;

bool is_barrier(const Op& op) { return op.facts.kind == OpKind::Wait || op.facts.kind == OpKind::Fence; }

class Simplifier {
 public:
  Simplifier(const Program& program, const SimplifyOptions& options)
      : program_(program),
        options_(options),
        written_(storages_.all.size()),
        writes_so_far_(storages_.all.size()),
        escapes_(storages_.all.size()),

        replacement_(program.values.size()),
        removed_(program.ops.size()) {
    if (options.drops_copies) is_removable_copy_ = check::find_removable_copies(program);
    std::iota(replacement_.begin(), replacement_.end(), 0);
    for (OpId id = 0; id < program.op_count(); ++id) {
      const Op& op = program.ops[id];
      storages_.for_each_use(op, [&](Slot slot, StorageId storage) {
        // A fence is a write to Paddle's executor, and a region's uses cannot be renamed.
        if (op.facts.may_write(slot) || (slot == 0 && op.facts.kind == OpKind::Fence))
          written_[storage] = true;
        if (slot >= op.operands.size()) escapes_[storage] = true;
      });
      for (const ValueId result : op.results) {
        if (program.values[result].persistent && op.facts.effect != Effect::Input) mark_escaping(result);
      }
    }
    for (const Output& output : program.outputs) mark_escaping(output.value);
  }

  Simplified run() && {
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      if (is_replaceable(op)) removed_[id] = drop_copy(id) || drop_duplicate(id);
      for_each_write(op, [&](StorageId storage) { ++writes_so_far_[storage]; });
    }
    drop_unused();
    Builder builder(program_);
    builder.reserve(program_.ops.size());
    for (OpId id = 0; id < program_.op_count(); ++id) {
      if (!removed_[id]) builder.append(program_.ops[id], operands_of(program_.ops[id]));
    }
    result_.program = finish_rewrite(std::move(builder));
    return std::move(result_);
  }

 private:
  void mark_escaping(ValueId value) {
    for (const StorageId storage : storages_.of_value[value]) escapes_[storage] = true;
  }

  template <typename Visit>
  void for_each_write(const Op& op, const Visit& visit) const {
    op.for_each_use([&](Slot slot, ValueId value) {
      if (op.facts.may_write(slot)) std::ranges::for_each(storages_.of_value[value], visit);
    });
  }

  // Replacing a result makes two values alias, which is safe only if it is neither written nor returned.
  [[nodiscard]] bool is_replaceable(const Op& op) const {
    if (op.facts.effect != Effect::Pure || !op.facts.writes.empty() || is_barrier(op) ||
        op.metadata.recomputed || op.results.empty())
      return false;
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId result = op.results[slot];
      if (storages_.any_of(result, escapes_) ||
          (op.facts.viewed_by(slot) == kNone && storages_.any_of(result, written_)))
        return false;
    }
    return true;
  }

  [[nodiscard]] std::vector<ValueId> operands_of(const Op& op) const {
    std::vector<ValueId> operands = op.operands;
    for (ValueId& operand : operands) operand = operand == kNone ? kNone : replacement_[operand];
    return operands;
  }

  bool drop_copy(OpId id) {
    const Op& op = program_.ops[id];
    if (!options_.drops_copies || !is_removable_copy_[id] || op.metadata.keep) return false;
    const ValueId operand = op.operands[0];
    const bool is_same_type = program_.values[operand].type == program_.values[op.results[0]].type;
    if (!is_same_type || (op.facts.viewed_by(0) == kNone && storages_.any_of(operand, written_)))
      return false;
    replacement_[op.results[0]] = replacement_[operand];
    ++result_.copies;
    return true;
  }

  [[nodiscard]] std::string key_of(OpId id) const {
    const Op& op = program_.ops[id];
    std::string key = op.name + ' ' + op.body;
    for (const Attribute& attribute : op.attributes) {
      if (!attribute.annotation) key += attribute.name + '=' + canonical_text(attribute) + ' ';
    }
    std::vector<ValueId> operands = operands_of(op);
    if (op.facts.commutes) std::ranges::sort(operands);
    for (const ValueId operand : operands) {
      key += '<' + std::to_string(operand);
      if (operand == kNone) continue;
      for (const StorageId storage : storages_.of_value[operand])
        key += '@' + std::to_string(writes_so_far_[storage]);
    }
    bool is_tiny_constant = operands.empty();
    for (const ValueId result : op.results) {
      key +=
          (program_.values[result].stops_gradient ? '|' : '>') + std::to_string(program_.values[result].type);
      if (!program_.is_on_device(result)) key += 'h';
      key += ':' + std::to_string(program_.values[result].gpu);
      is_tiny_constant &= program_.bytes_of(result) <= kTinyBytes;
    }
    if (options_.merging != Merging::Anywhere && !is_tiny_constant) key += name_of(phases_.of_op[id]);
    return key;
  }

  [[nodiscard]] bool is_alive_at(const Op& op, OpId now) const {
    return std::ranges::all_of(op.results, [&](ValueId result) {
      return std::ranges::all_of(storages_.of_value[result],
                                 [&](StorageId storage) { return storages_.last_read[storage] > now; });
    });
  }

  bool drop_duplicate(OpId id) {
    const Op& op = program_.ops[id];
    if (options_.merging == Merging::Nowhere || op.facts.is_copy()) return false;
    const auto [first, is_new] = first_.try_emplace(key_of(id), id);
    const Op& twin = program_.ops[first->second];
    if (is_new || twin.facts.views != op.facts.views || twin.facts.dim_orders != op.facts.dim_orders ||
        (op.metadata.keep && !twin.metadata.keep))
      return false;
    if (options_.merging == Merging::WhileAlive && !is_alive_at(twin, id)) {
      first->second = id;
      return false;
    }
    for (Slot slot = 0; slot < op.results.size(); ++slot) replacement_[op.results[slot]] = twin.results[slot];
    ++result_.duplicates;
    return true;
  }

  /// `is_read` is by storage: something later reads it, or it outlives the step.
  [[nodiscard]] bool is_needed(const Op& op, const std::vector<bool>& used,
                               const std::vector<bool>& is_read) const {
    const bool may_go = op.facts.effect == Effect::Pure ||
                        (options_.keeps_only_outputs &&
                         (op.facts.effect == Effect::Random || op.facts.kind == OpKind::SaveGenerator));
    bool needed = !may_go || std::ranges::any_of(op.results, [&](ValueId result) { return used[result]; });
    for_each_write(op, [&](StorageId storage) { needed |= is_read[storage]; });
    return needed || (is_barrier(op) && !options_.keeps_only_outputs);
  }

  void drop_unused() {
    std::vector<bool> used(program_.values.size());
    std::vector<bool> is_read(storages_.all.size());
    std::vector<bool> was_asserted(program_.values.size());
    const auto use = [&](ValueId value) {
      used[value] = true;
      for (const StorageId storage : storages_.of_value[value]) is_read[storage] = true;
    };
    for (const Output& output : program_.outputs) use(output.value);
    for (ValueId value = 0; value < used.size() && !options_.keeps_only_outputs; ++value) {
      if (program_.values[value].persistent || program_.values[value].is_input()) use(value);
    }
    for (OpId id = program_.op_count(); id-- > 0;) {
      const Op& op = program_.ops[id];
      if (removed_[id]) continue;
      const bool packs_for_assert = op.facts.kind == OpKind::Pack && was_asserted[op.results[0]];
      if (options_.drops_asserts && op.facts.kind == OpKind::Assert && op.results.empty()) {
        removed_[id] = true;
        ++result_.asserts;
        op.for_each_use([&](Slot /*slot*/, ValueId value) { was_asserted[value] = true; });
      } else if ((options_.drops_unused || packs_for_assert) && !is_needed(op, used, is_read)) {
        removed_[id] = true;
        ++result_.unused;
      } else {
        op.for_each_use([&](Slot /*slot*/, ValueId value) { use(replacement_[value]); });
      }
    }
  }

  const Program& program_;
  const SimplifyOptions& options_;
  Storages storages_{program_};
  Phases phases_ = infer_phases(program_);
  std::vector<bool> written_;  ///< By storage, as are the next two.
  std::vector<std::uint32_t> writes_so_far_;
  std::vector<bool> escapes_;

  std::vector<ValueId> replacement_;
  std::vector<bool> removed_;
  std::vector<bool> is_removable_copy_;
  std::unordered_map<std::string, OpId> first_;
  Simplified result_;
};

}  // namespace

Simplified simplify(const Program& program, const SimplifyOptions& options) {
  return Simplifier(program, options).run();
}

}  // namespace graphopt
