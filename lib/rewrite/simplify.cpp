#include "rewrite/simplify.hpp"

#include <numeric>
#include <unordered_map>

#include "analysis/storages.hpp"
#include "frameworks/prepare.hpp"
#include "ir/builder.hpp"

namespace graphopt {
namespace {

bool only_makes_results(const Op& op) {
  return op.facts.effect == Effect::Pure && op.facts.writes.empty() && op.facts.purpose != Purpose::Wait;
}

class Simplifier {
 public:
  explicit Simplifier(const Program& program)
      : program_(program),
        storages_(program),
        written_(storages_.all.size()),
        writes_so_far_(storages_.all.size()),
        returned_(storages_.all.size()),
        stand_in_(program.values.size()),
        removed_(program.ops.size()) {
    std::iota(stand_in_.begin(), stand_in_.end(), 0);
    for (OpId id = 0; id < program.op_count(); ++id)
      for_each_write(id, [&](StorageId storage) { written_[storage] = true; });
    for (const Output& output : program.outputs) {
      for (const StorageId storage : storages_.of_value[output.value]) returned_[storage] = true;
    }
  }

  Simplified run() && {
    for (OpId id = 0; id < program_.op_count(); ++id) {
      if (is_replaceable(program_.ops[id])) removed_[id] = drop_copy(program_.ops[id]) || drop_duplicate(id);
      for_each_write(id, [&](StorageId storage) { ++writes_so_far_[storage]; });
    }
    drop_unused();
    Builder builder(program_);
    builder.reserve(program_.ops.size());
    for (OpId id = 0; id < program_.op_count(); ++id) {
      if (!removed_[id]) builder.append(program_.ops[id], operands_of(program_.ops[id]));
    }
    result_.program = std::move(builder).finish();
    prepare(result_.program);
    return std::move(result_);
  }

 private:
  template <typename Visit>
  void for_each_write(OpId id, const Visit& visit) const {
    const Op& op = program_.ops[id];
    op.for_each_use([&](Slot slot, ValueId value) {
      if (op.facts.may_write(slot)) std::ranges::for_each(storages_.of_value[value], visit);
    });
  }

  [[nodiscard]] bool is_written(ValueId value) const {
    return std::ranges::any_of(storages_.of_value[value],
                               [&](StorageId storage) { return written_[storage]; });
  }

  // Results may come to share storage only if nobody could tell: by writing one, or by getting one back.
  [[nodiscard]] bool is_replaceable(const Op& op) const {
    if (!only_makes_results(op) || op.marks.recomputed || op.results.empty()) return false;
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId result = op.results[slot];
      const bool is_returned = std::ranges::any_of(storages_.of_value[result],
                                                   [&](StorageId storage) { return returned_[storage]; });
      if (is_returned || (op.facts.viewed_by(slot) == kNone && is_written(result))) return false;
    }
    return true;
  }

  [[nodiscard]] std::vector<ValueId> operands_of(const Op& op) const {
    std::vector<ValueId> operands = op.operands;
    for (ValueId& operand : operands) operand = operand == kNone ? kNone : stand_in_[operand];
    return operands;
  }

  bool drop_copy(const Op& op) {
    if (op.facts.purpose != Purpose::Copy || op.results.size() != 1) return false;
    const ValueId operand = op.operands[0];
    const bool is_same_type = program_.values[operand].type == program_.values[op.results[0]].type;
    if (!is_same_type || (op.facts.viewed_by(0) == kNone && is_written(operand))) return false;
    stand_in_[op.results[0]] = stand_in_[operand];
    ++result_.copies;
    return true;
  }

  bool drop_duplicate(OpId id) {
    const Op& op = program_.ops[id];
    if (op.facts.is_copy()) return false;
    std::string key = op.name + ' ' + op.body;
    for (const Attribute& attribute : op.attributes) key += attribute.name + '=' + attribute.json + ' ';
    for (const ValueId operand : operands_of(op)) {
      key += '<' + std::to_string(operand);
      if (operand == kNone) continue;
      for (const StorageId storage : storages_.of_value[operand])
        key += '@' + std::to_string(writes_so_far_[storage]);
    }
    for (const ValueId result : op.results) key += '>' + std::to_string(program_.values[result].type);

    const auto [first, is_new] = first_.try_emplace(std::move(key), id);
    const Op& twin = program_.ops[first->second];
    if (is_new || twin.facts.views != op.facts.views || (op.marks.keep && !twin.marks.keep)) return false;
    for (Slot slot = 0; slot < op.results.size(); ++slot) stand_in_[op.results[slot]] = twin.results[slot];
    ++result_.duplicates;
    return true;
  }

  void drop_unused() {
    std::vector<bool> used(program_.values.size());
    for (const Output& output : program_.outputs) used[output.value] = true;
    for (OpId id = program_.op_count(); id-- > 0;) {
      const Op& op = program_.ops[id];
      if (removed_[id]) continue;
      if (only_makes_results(op) &&
          std::ranges::none_of(op.results, [&](ValueId result) { return used[result]; })) {
        removed_[id] = true;
        ++result_.unused;
      } else {
        op.for_each_use([&](Slot /*slot*/, ValueId value) { used[stand_in_[value]] = true; });
      }
    }
  }

  const Program& program_;
  Storages storages_;
  std::vector<bool> written_;  ///< By storage, as are the next two.
  std::vector<std::uint32_t> writes_so_far_;
  std::vector<bool> returned_;
  std::vector<ValueId> stand_in_;
  std::vector<bool> removed_;
  std::unordered_map<std::string, OpId> first_;
  Simplified result_;
};

}  // namespace

Simplified simplify(const Program& program) { return Simplifier(program).run(); }

}  // namespace graphopt
