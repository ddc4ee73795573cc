#include "rewrite/apply.hpp"

#include <map>
#include <numeric>

#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "rewrite/build_problem.hpp"
#include "rewrite/synchronization.hpp"
#include "support/assert.hpp"

namespace graphopt {
namespace {

using plan::Step;

bool needs_generator_state(const Op& op) { return op.facts.replayable && op.facts.generator == kNone; }

class Rewriter {
 public:
  Rewriter(const Program& program, const plan::Problem& problem, const ApplyOptions& options)
      : program_(program),
        problem_(problem),
        options_(options),
        latest_(program.values.size()),
        on_host_(program.values.size(), kNone),
        read_by_clone_(program.values.size()),
        new_position_(program.ops.size(), kNone) {
    std::iota(latest_.begin(), latest_.end(), 0);
  }

  Program rewrite(const plan::Schedule& schedule) && {
    builder_.reserve(schedule.size() + schedule.size() / 16);
    std::vector<Fence> fences;
    if (options_.fences && remat_.fence != nullptr) {
      fences = place_fences(program_, problem_, schedule, options_.host_to_host);
    }
    for (const Step step : schedule) {
      if (step.kind == Step::Kind::Replay && needs_generator_state(program_.ops[step.id]))
        generator_states_[step.id] = kNone;
    }
    auto fence = fences.begin();
    for (std::size_t at = 0; at < schedule.size(); ++at) {
      if (schedule[at].kind != Step::Kind::Run && (at == 0 || schedule[at - 1].kind == Step::Kind::Run))
        find_reader(schedule, at);
      if (fence != fences.end() && fence->step == at) add_fence(*fence++);
      add_step(schedule[at]);
    }
    Program result = finish_rewrite(std::move(builder_));
    place_waits(result);
    return result;
  }

 private:
  // Clones take Paddle's role attributes from the next original op, which they are computed for.
  void find_reader(const plan::Schedule& schedule, std::size_t at) {
    while (at < schedule.size() && schedule[at].kind != Step::Kind::Run) ++at;
    reader_ = at < schedule.size() ? schedule[at].id : program_.op_count() - 1;
  }

  void add_fence(const Fence& fence) {
    std::vector<ValueId> values;
    for (const ValueId tensor : fence.tensors) values.push_back(latest_[tensor]);
    for (const ValueId tensor : fence.host_copies) values.push_back(on_host_[tensor]);
    builder_.set_metadata({});
    remat_.fence(builder_, values, fence.anchor);
  }

  void add_step(Step step) {
    switch (step.kind) {
      case Step::Kind::Run: return run(step.id);
      case Step::Kind::Replay: return replay(step.id);
      case Step::Kind::Offload: on_host_[step.id] = transfer(latest_[step.id], Copy::ToHost); return;
      case Step::Kind::Wait: return wait(latest_[step.id]);
      case Step::Kind::Fetch: latest_[step.id] = transfer(on_host_[step.id], Copy::ToDevice); return;
    }
  }

  void wait(ValueId value) {
    if (!remat_.wait.empty()) builder_.append({.name = remat_.wait, .operands = {value}});
  }

  ValueId save_generator(const Op& op) {
    GRAPHOPT_ASSERT(!remat_.save_generator.empty());
    const ValueId state =
        builder_.add_value(builder_.intern(Type::tensor(Element::U8, {op.facts.generator_bytes})),
                           (op.results.empty() ? "added" : program_.label(op.results[0])) + ".generator");
    if (!op.results.empty()) builder_.set_gpu(state, program_.values[op.results[0]].gpu);
    builder_.append(
        {.name = remat_.save_generator, .results = {state}, .metadata = {.phase = Phase::Forward}});
    return state;
  }

  ValueId transfer(ValueId value, Copy direction) {
    builder_.set_metadata({.phase = direction == Copy::ToHost ? Phase::Forward : Phase::Backward});
    return remat_.copy(builder_, value, options_.host_to_host ? Copy::HostToHost : direction);
  }

  void run(OpId id) {
    const Op& op = program_.ops[id];
    const std::vector<ValueId> operands =
        op.facts.kind == OpKind::Pack ? op.operands : current_operands(op, false);
    if (const auto state = generator_states_.find(id); state != generator_states_.end())
      state->second = save_generator(op);
    new_position_[id] = builder_.program().op_count();
    builder_.append(op, operands);
    overlap_if_streaming();
  }

  void overlap_if_streaming() {
    Op& op = builder_.op(builder_.program().op_count() - 1);
    if (op.facts.streams) op.set({"overlap", true});
  }

  void replay(OpId id) {
    Op op = program_.ops[id];
    builder_.set_metadata({.recomputed = true});
    const OpId first = builder_.program().op_count();
    op.operands = current_operands(op, true);
    if (op.facts.mask != kNone) {
      const ValueId result = op.results[0];
      op.results[op.facts.mask] = latest_[op.results[op.facts.mask]];
      latest_[result] = framework_of(program_).ops.at(op.name).apply_mask(builder_, op);
    } else {
      // The clone updates a scratch copy, so the running statistics advance only once.
      for (const Slot slot : op.facts.statistics) {
        op.operands[slot] = op.facts.may_write(slot) ? remat_.copy(builder_, op.operands[slot], Copy::Local)
                                                     : latest_[statistic_for_replay(program_.ops[id], slot)];
      }
      if (needs_generator_state(op)) {
        op.facts.generator = static_cast<Slot>(op.operands.size());
        op.operands.push_back(generator_states_.at(id));
      }
      for (ValueId& result : op.results) {
        const ValueId original = result;
        result = builder_.add_value_like(original, "re");
        if (problem_.tensors[original].replayable) latest_[original] = result;
      }
      builder_.append(std::move(op));
      overlap_if_streaming();
    }
    for (OpId added = first; added < builder_.program().op_count(); ++added)
      mark_clone(id, builder_.op(added));
  }

  void mark_clone(OpId original, Op& clone) {
    clone.metadata.recomputed = true;
    clone.metadata.segment.reset();
    clone.metadata.phase = Phase::Backward;
    if (remat_.mark_clone != nullptr)
      remat_.mark_clone(builder_.op(new_position_[original]), clone, program_.ops[reader_]);
  }

  // Maps operands to their latest copies. One that is read only for its shape stays the original.
  std::vector<ValueId> current_operands(const Op& op, bool for_clone) {
    std::vector<ValueId> operands = op.operands;
    for (Slot slot = 0; slot < operands.size(); ++slot) {
      ValueId& operand = operands[slot];
      if (operand == kNone) continue;
      const bool contents = op.facts.reads_contents(slot);
      const OpId producer = producers_[operand];
      if (producer != kNone && program_.ops[producer].facts.kind == OpKind::Pack) {
        operand = repack(program_.ops[producer], contents);
      } else if (contents) {
        if (for_clone && latest_[operand] == operand) read_by_clone_[operand] = true;
        operand = latest_[operand];
      }
    }
    return operands;
  }

  // Paddle's executor does not see uses through an old pack, and could let a clone overwrite its member.
  ValueId repack(Op pack, bool contents) {
    bool needed = false;
    for (ValueId& member : pack.operands) {
      if (member == kNone) continue;
      needed |= read_by_clone_[member] || (contents && latest_[member] != member);
      if (contents) member = latest_[member];
    }
    if (!needed) return pack.results[0];
    const ValueId result = pack.results[0] = builder_.add_value_like(pack.results[0], "re");
    builder_.append(std::move(pack));
    return result;
  }

  const Program& program_;
  const plan::Problem& problem_;
  const ApplyOptions& options_;
  const RematOps& remat_ = framework_of(program_).remat;
  Builder builder_{program_};
  std::vector<OpId> producers_ = program_.producers();
  std::vector<ValueId> latest_;
  std::vector<ValueId> on_host_;
  std::vector<bool> read_by_clone_;
  std::vector<OpId> new_position_;
  std::map<OpId, ValueId> generator_states_;  ///< Of the random ops that are replayed.
  OpId reader_ = 0;
};

}  // namespace

Program apply_schedule(const Program& program, const plan::Problem& problem, const plan::Schedule& schedule,
                       const ApplyOptions& options) {
  return Rewriter(program, problem, options).rewrite(schedule);
}

}  // namespace graphopt
