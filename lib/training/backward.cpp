#include "training/backward.hpp"

#include <map>

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"
#include "rewrite/loop_operands.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

bool is_differentiable(const Type& type) {
  if (type.kind == Type::Kind::Tuple) return std::ranges::any_of(type.members, is_differentiable);
  return type.kind == Type::Kind::Opaque ||
         (type.is_tensor() && (is_float(type.element) || type.element >= Element::C64));
}

bool has_test_mode_inside(const Op& op) {
  return std::ranges::any_of(op.blocks, [](const auto& block) {
    return std::ranges::any_of(block->ops, [](const Op& inner) {
      return inner.facts.is_in_test_mode || has_test_mode_inside(inner);
    });
  });
}

class Differentiator {
 public:
  Differentiator(const Program& program, const BackwardRequest& request)
      : program_(program),
        request_(request),
        is_active_(program.values.size()),
        gradients_(program.values.size()),
        writers_(storages_.all.size()) {}

  Differentiated run() && {
    for (const ValueId input : request_.inputs) is_active_[input] = !request_.stops_gradient[input];
    for (OpId id = 0; id < program_.op_count(); ++id) propagate_activity(id);
    const std::vector<OpId> path = find_path();
    seed();
    for (const OpId id : path) differentiate_op(id);
    builder_.set_metadata({.phase = Phase::Backward});
    Differentiated result;
    for (const ValueId input : request_.inputs) {
      if (gradients_[input].empty()) {
        result.unreached.push_back(input);
      } else {
        framework_.declare_output(builder_, gradients_[input][0],
                                  program_.values[input].name + std::string(kGradientSuffix));
      }
    }
    result.program = finish_rewrite(std::move(builder_));
    return result;
  }

 private:
  /// The operands whose gradients `op` would have to give.
  [[nodiscard]] std::vector<ValueId> active_operands(const Op& op,
                                                     std::vector<bool>* by_slot = nullptr) const {
    const auto slots = framework_.differentiable_operands(op);
    std::vector<ValueId> operands;
    op.for_each_use([&](Slot slot, ValueId value) {
      if (!is_active_[value] ||
          !(slots ? std::ranges::count(*slots, slot) > 0 : op.facts.reads_contents(slot)))
        return;
      operands.push_back(value);
      if (by_slot != nullptr) (*by_slot)[slot] = true;
    });
    return operands;
  }

  // Activity analysis: a value is active if it depends on an input that is differentiated.
  void propagate_activity(OpId id) {
    const Op& op = program_.ops[id];
    // The gradient of a loop runs it again, so this run writes only copies.
    std::vector<ValueId> operands = op.operands;
    for (const Slot slot : op.blocks.empty() ? ThinVector<Slot>() : op.facts.writes)
      operands[slot] = framework_.remat.copy(builder_, operands[slot], Copy::Local);
    builder_.append(op, operands);
    if (op.is_declaration()) return;
    const bool is_active = !active_operands(op).empty();
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId result = op.results[slot];
      const bool is_tuple = program_.type_of(result).kind == Type::Kind::Tuple;
      is_active_[result] = is_active && is_differentiable(program_.type_of(result)) &&
                           (is_tuple || !request_.stops_gradient[result]) &&
                           !op.facts.is_next_statistic(slot);
      if (op.facts.kind == OpKind::Unpack)
        members_.try_emplace({op.operands[0], op.facts.first_member + slot}, result);
    }
    for (const Slot slot : op.facts.writes) {
      for (const StorageId storage : storages_.of_value[op.operands[slot]]) {
        if (!op.facts.is_statistic(slot) && op.blocks.empty()) writers_[storage].push_back(id);
      }
    }
  }

  /// The ops between the inputs and what is differentiated, from the last to the first.
  [[nodiscard]] std::vector<OpId> find_path() const {
    std::vector<bool> is_needed(program_.values.size());
    for (const Output& output : program_.outputs)
      is_needed[output.value] =
          is_active_[output.value] && (request_.loss == kNone || output.value == request_.loss);
    std::vector<OpId> path;
    std::map<std::string, OpId> ruleless;
    for (OpId id = program_.op_count(); id-- > 0;) {
      const Op& op = program_.ops[id];
      if (op.is_declaration() ||
          std::ranges::none_of(op.results, [&](ValueId result) { return is_needed[result]; }))
        continue;
      path.push_back(id);
      for (const ValueId operand : active_operands(op)) {
        is_needed[operand] = true;
        require_unchanged(operand, id, id, false);
      }
      const bool has_rule = op.facts.kind == OpKind::Pack || op.facts.kind == OpKind::Unpack ||
                            !op.blocks.empty() || framework_.differentiable_operands(op);
      if (!has_rule) ruleless[op.name] = id;
    }
    std::vector<std::string> places;
    for (const auto& [name, id] : ruleless) places.push_back(program_.place(id));
    if (!places.empty())
      throw Error("these kinds of op have no gradient rule; to stop gradients at them, give no_grad=op:TYPE",
                  Error::Cause::BadInput, places);
    return path;
  }

  /// Throws if an op before `end` has written over `value`.
  void require_unchanged(ValueId value, OpId end, OpId reader, bool only_shape) const {
    for (const StorageId storage : storages_.of_value[value]) {
      for (const OpId writer : writers_[storage]) {
        const bool is_between =
            writer < end && (program_.values[value].is_input() || writer > producers_[value]);
        if (is_between && (!only_shape || program_.ops[writer].facts.kind == OpKind::Reshape))
          fail("{}: the op's gradient needs {}, which {} changes in place", program_.place(reader),
               program_.label(value), program_.place(writer));
      }
    }
  }

  void seed() {
    if (request_.loss != kNone) {
      if (is_active_[request_.loss])
        add(request_.loss, 0, TensorBuilder(builder_).full_like(request_.loss, 1));
      return;
    }
    std::vector<std::pair<ValueId, ValueId>> seeds;
    for (std::size_t i = 0; i < program_.outputs.size(); ++i) {
      const ValueId output = program_.outputs[i].value;
      if (!is_active_[output]) continue;
      const ValueId gradient = builder_.add_input(fmt::format("{}{}", kOutputGradientPrefix, i),
                                                  program_.type_of(output), Origin::Gradient);
      framework_.declare_input(builder_, gradient);
      seeds.emplace_back(output, gradient);
    }
    for (const auto& [output, gradient] : seeds) add(output, 0, gradient);
  }

  // Terms are added as they come, so that no more than two are alive at once.
  void add(ValueId value, std::size_t member, ValueId term) {
    if (term == kNone || value == kNone || !is_active_[value]) return;
    gradients_[value].resize(std::max<std::size_t>(1, program_.type_of(value).members.size()), kNone);
    ValueId& sum = gradients_[value][member];
    sum = sum == kNone ? term : training_.sum(builder_, {sum, term});
  }

  [[nodiscard]] ValueId known_gradient(ValueId value, std::size_t member) const {
    return gradients_[value].empty() ? kNone : gradients_[value][member];
  }

  /// With zeros for what nothing uses.
  ValueId whole_gradient(ValueId value) {
    TensorBuilder math(builder_);
    const Type& type = program_.type_of(value);
    if (type.kind == Type::Kind::Absent) return kNone;
    if (type.kind != Type::Kind::Tuple)
      return gradients_[value].empty() ? math.full_like(value, 0) : gradients_[value][0];
    std::vector<ValueId> members;
    for (Slot i = 0; i < type.members.size(); ++i) {
      members.push_back(known_gradient(value, i));
      if (members.back() != kNone) continue;
      const auto known = members_.find({value, i});
      members.back() =
          math.full_like(known == members_.end() ? training_.unpack(builder_, value)[i] : known->second, 0);
    }
    return training_.pack(builder_, members);
  }

  void differentiate_op(OpId id) {
    const Op& op = program_.ops[id];
    builder_.set_metadata({.scope = op.metadata.scope, .phase = Phase::Backward});
    if (op.facts.kind == OpKind::Pack) {
      for (Slot slot = 0; slot < op.operands.size(); ++slot)
        add(op.operands[slot], 0, known_gradient(op.results[0], slot));
    } else if (op.facts.kind == OpKind::Unpack) {
      for (Slot slot = 0; slot < op.results.size(); ++slot)
        add(op.operands[0], op.facts.first_member + slot, known_gradient(op.results[slot], 0));
    } else if (std::ranges::any_of(op.results, [&](ValueId result) { return !gradients_[result].empty(); })) {
      pull_back(id);
    }
  }

  [[nodiscard]] Program differentiate_block(const Program& block, const std::vector<bool>& wanted) const {
    BackwardRequest request{.undetaches = request_.undetaches};
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) request.inputs.push_back(block.inputs[i]);
    }
    request.stops_gradient =
        request.undetaches ? std::vector<bool>(block.values.size()) : find_detached(block, request.inputs);
    Program whole = Differentiator(block, request).run().program;
    copy_loop_operands(whole);
    return whole;
  }

  void pull_back(OpId id) {
    const Op& op = program_.ops[id];
    std::vector<ValueId> uses = op.operands;
    uses.insert(uses.end(), op.captured.begin(), op.captured.end());
    std::vector<bool> wanted(uses.size());
    static_cast<void>(active_operands(op, &wanted));
    const OpId first = builder_.program().op_count();
    const GradientCall call{builder_, op, wanted,
                            [&](Slot slot) { return whole_gradient(op.results[slot]); }};
    const std::vector<ValueId> gradients =
        op.blocks.empty() ? framework_.ops.at(op.name).gradient(call) : within(program_.place(id), [&] {
          return training_.differentiate_blocks(call,
                                                std::bind_front(&Differentiator::differentiate_block, this));
        });
    for (OpId added = first; added < builder_.program().op_count(); ++added) {
      const Op& reader = builder_.program().ops[added];
      const Facts& facts = framework_.ops.at(reader.name).facts;
      reader.for_each_use([&](Slot slot, ValueId value) {
        if (value < program_.values.size()) require_unchanged(value, kNone, id, !facts.reads_contents(slot));
      });
    }
    for (Slot slot = 0; slot < gradients.size(); ++slot) {
      if (gradients[slot] == kNone) continue;
      const bool is_tuple = program_.type_of(uses[slot]).kind == Type::Kind::Tuple;
      const std::vector<ValueId> members =
          is_tuple ? training_.unpack(builder_, gradients[slot]) : std::vector{gradients[slot]};
      for (std::size_t i = 0; i < members.size(); ++i) add(uses[slot], i, members[i]);
    }
  }

  const Program& program_;
  const BackwardRequest& request_;
  const Framework& framework_ = framework_of(program_);
  const TrainingOps& training_ = framework_.training.value();
  Storages storages_{program_};
  std::vector<OpId> producers_ = program_.producers();
  Builder builder_{program_};
  std::vector<bool> is_active_;                  ///< By value.
  std::vector<std::vector<ValueId>> gradients_;  ///< By value: none, its sum so far, or one for each member.
  std::vector<std::vector<OpId>> writers_;       ///< By storage.
  std::map<std::pair<ValueId, Slot>, ValueId> members_;
};

}  // namespace

Differentiated differentiate(const Program& program, const BackwardRequest& request) {
  Differentiated result = Differentiator(program, request).run();
  if (result.unreached.size() == request.inputs.size())
    fail("no gradient reaches a parameter: every way there stops gradients, or none is trainable{}",
         describe_detach(program, request, request.inputs));
  return result;
}

std::string describe_detach(const Program& program, const BackwardRequest& request,
                            const std::vector<ValueId>& inputs) {
  if (request.undetaches || inputs.empty()) return "";
  const std::vector<OpId> producers = program.producers();
  std::vector<bool> follows(program.values.size());
  for (const ValueId input : inputs) follows[input] = true;
  for (const Op& op : program.ops) {
    const auto slots = framework_of(program).differentiable_operands(op);
    ValueId detached = kNone;
    bool reads = false;
    op.for_each_use([&](Slot slot, ValueId value) {
      if (!follows[value] || (slots && std::ranges::count(*slots, slot) == 0)) return;
      reads = true;
      if (program.values[value].stops_gradient && !program.values[value].is_input() &&
          program.type_of(value).is_tensor())
        detached = value;
    });
    if (detached != kNone)
      return fmt::format(
          "; the model detaches the result of {}, and backward{{undetach}} lets gradients pass it",
          program.place(producers[detached]));
    for (const ValueId result : op.results)
      follows[result] = follows[result] || (reads && is_differentiable(program.type_of(result)));
  }
  return "";
}

Program in_mode(const Program& program, bool trains) {
  const Framework& framework = framework_of(program);
  const std::vector<std::string>& flags = framework.inference_flags;
  Builder builder(program);
  for (OpId id = 0; trains && id < program.op_count(); ++id) {
    if (has_test_mode_inside(program.ops[id]))
      fail(
          "train: {} has an op in test mode in its block, which cannot be switched; export the model in "
          "training mode",
          program.place(id));
  }
  for (Op op : program.ops) {
    const OpRecord* record = trains ? nullptr : framework.ops.match(op);
    if (record != nullptr && record->append_for_inference != nullptr) {
      builder.set_metadata(op.metadata);
      if (record->append_for_inference(builder, op)) continue;
    }
    const bool switches = !flags.empty() && op.get(flags[0], !trains) == trains;
    for (Attribute& attribute : op.attributes) {
      if (switches && std::ranges::count(flags, attribute.name) > 0) attribute.value = !trains;
    }
    builder.append(std::move(op));
  }
  return finish_rewrite(std::move(builder));
}

std::vector<bool> find_detached(const Program& program, const std::vector<ValueId>& variables) {
  std::vector<bool> is_mismarked(program.values.size());
  for (const ValueId variable : variables) is_mismarked[variable] = program.values[variable].stops_gradient;
  for (const Op& op : program.ops) {
    bool reads_mismarked = false;
    bool reads_unmarked = false;
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      reads_mismarked |= is_mismarked[value];
      reads_unmarked |= !program.values[value].stops_gradient;
    });
    const bool detaches = !op.facts.views.empty() && op.facts.writes.empty();
    const bool is_wrong = op.nested_ops.empty() ? reads_mismarked && !reads_unmarked && !detaches
                                                : reads_mismarked || reads_unmarked;
    for (const ValueId result : op.results)
      is_mismarked[result] = is_mismarked[result] || (is_wrong && program.values[result].stops_gradient);
  }
  std::vector<bool> is_detached;
  for (ValueId id = 0; id < program.values.size(); ++id)
    is_detached.push_back(program.values[id].stops_gradient && !is_mismarked[id]);
  return is_detached;
}

}  // namespace graphopt
