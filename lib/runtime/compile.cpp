#include <map>
#include <set>

#include "analysis/memory.hpp"
#include "analysis/traffic.hpp"
#include "formats/formats.hpp"
#include "formats/tensors.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/lowering.hpp"
#include "frameworks/prepare.hpp"
#include "runtime/executable.hpp"
#include "support/text.hpp"

namespace graphopt::runtime {
namespace {

constexpr int kDeepestNesting = 32;

/// The calls of one op that cannot be run.
struct Refusal {
  std::int64_t calls = 0;
  std::set<std::string> reasons;
};

class Compiler {
 public:
  Compiler(const Program& program, std::int64_t ranks)
      : program_(program),
        ranks_(ranks),
        step_(frame_for(program, Region::Arena)),
        is_streamed_(program.values.size()) {
    for (const Op& op : program.ops) {
      if (op.facts.streams) is_streamed_[op.operands[op.facts.leaves_device() ? 1 : 0]] = true;
    }
  }

  Executable compile() && {
    const std::vector<InputDetails> details = read_input_details(program_);
    for (std::size_t i = 0; i < details.size(); ++i)
      within(fmt::format("input '{}'", program_.label(program_.inputs[i])),
             [&] { add_input(program_.inputs[i], details[i]); });
    for (OpId id = 0; id < program_.op_count(); ++id) {
      emitter_.op = static_cast<std::int32_t>(id);
      auto kernel = static_cast<std::uint32_t>(emitter_.kernels.size());
      add_op(step_, id);
      while (kernel < emitter_.kernels.size())
        work_.push_back({Command::Kind::Launch, Queue::Compute, id, kernel++});
    }
    if (!refusals_.empty())
      throw Error("the runtime has no kernels for:", Error::Cause::CannotRun, refused_ops());

    for (const Output& output : program_.outputs) {
      if (step_.values[output.value].count)
        cannot_run("the size of the output '{}' depends on the data", output.name);
      if (step_.values[output.value].view) hold(program_.op_count(), step_.values[output.value].view);
    }
    Executable result{.buffers = std::move(emitter_.buffers), .kernels = std::move(emitter_.kernels)};
    for (const Lowered& value : step_.values) result.values.push_back(value.view);
    result.generator = emitter_.generator;
    result.status = emitter_.status;
    schedule(result, std::move(work_), program_.op_count());
    return result;
  }

 private:
  Frame frame_for(const Program& program, Region region) {
    return {program, std::vector<Lowered>(program.values.size()), find_reuses(program), region,
            [this](const Program& nested, std::vector<Lowered> inputs) {
              return lower_nested(nested, std::move(inputs));
            }};
  }

  std::vector<Lowered> lower_nested(const Program& nested, std::vector<Lowered> inputs) {
    if (inputs.size() != nested.inputs.size())
      fail("the op's body takes {} values, not {}", nested.inputs.size(), inputs.size());
    if (++depth_ > kDeepestNesting) fail("the op's bodies are nested more than {} deep", kDeepestNesting);
    Frame frame = frame_for(nested, Region::Scratch);
    for (std::size_t i = 0; i < inputs.size(); ++i) frame.values[nested.inputs[i]] = std::move(inputs[i]);
    for (OpId id = 0; id < nested.op_count(); ++id) add_op(frame, id);
    --depth_;
    std::vector<Lowered> outputs;
    for (const Output& output : nested.outputs) outputs.push_back(frame.values[output.value]);
    return outputs;
  }

  [[nodiscard]] std::vector<std::string> refused_ops() const {
    std::vector<std::string> lines;
    for (const auto& [name, refusal] : refusals_) {
      lines.push_back(fmt::format("{} ({}){}{}", name, count_of(refusal.calls, "call"),
                                  refusal.reasons.empty() ? "" : ": ",
                                  join({refusal.reasons.begin(), refusal.reasons.end()}, "; ")));
    }
    return lines;
  }

  void hold(OpId op, const View& view) {
    work_.push_back({Command::Kind::Hold, Queue::Compute, op, view.buffer});
  }

  void add_input(ValueId id, const InputDetails& details) {
    const Type& type = program_.sized_type_of(id);
    if (!type.is_tensor() || type.is_dynamic()) return;  // a kernel may have no need of it
    kernels::require(kernels::is_supported(type.element), name_of(type.element));
    const View view = emitter_.allocate(Region::Resident, type.element, type.dims,
                                        details.contents ? kernels::Dims{} : details.dim_order);
    Buffer& buffer = emitter_.buffers[view.buffer];
    if (is_streamed_[id]) {
      buffer.region = Region::Host;
      for (const OpId op : {OpId{0}, program_.op_count()}) hold(op, view);
    }
    buffer.suggestion.sources = {view.buffer};
    if (details.contents && std::ssize(*details.contents) != buffer.bytes)
      fail("the op's constant has {} bytes, not {}", details.contents->size(), buffer.bytes);
    if (details.contents) emitter_.set_contents(view.buffer, *details.contents);
    step_.values[id].view = view;
  }

  // It continues after an op that has no kernels, so that one error lists them all.
  void add_op(Frame& frame, OpId id) {
    Lowering call(frame, id, emitter_);
    try {
      lower(call);
      follow_constants(call);
    } catch (const Error& error) {
      if (!program_.unbound.empty())
        fail("the runtime needs the sizes of dynamic dimensions ({}); bind them as in --dim {}=32",
             join_some(program_.unbound), program_.unbound[0]);
      if (error.cause() == Error::Cause::CannotRun) {
        Refusal& refusal = refusals_[call.op.name];
        ++refusal.calls;
        if (*error.what() != '\0') refusal.reasons.insert(error.what());
      }
      if (refusals_.empty()) fail("{}: {}", frame.program.place(id), error.what());
      for (const ValueId result : call.op.results)
        frame.values[result] = stand_in(frame.program.sized_type_of(result));
    }
  }

  /// A constant that an op writes in place is no longer what it was, by whichever name it is read.
  void follow_constants(const Lowering& call) {
    std::vector<Lowered>& values = call.frame.values;
    call.op.for_each_use([&](Slot slot, ValueId written) {
      const BufferId buffer = values[written].view.buffer;
      if (!call.op.facts.may_write(slot) || !constants_.contains(buffer)) return;
      for (Lowered& value : values) {
        if (value.view.buffer == buffer) value.numbers.reset();
      }
    });
    for (const ValueId result : call.op.results) {
      if (values[result].numbers && values[result].view) constants_.insert(values[result].view.buffer);
    }
  }

  Lowered stand_in(const Type& type) {
    Lowered value;
    if (type.is_tensor() && !type.is_dynamic() && type.dims.size() <= kernels::kMostRank)
      value.view = emitter_.allocate(Region::Arena, type.element, type.dims);
    for (const Type& member : type.members) value.members.push_back({stand_in(member).view});
    return value;
  }

  void lower(Lowering& call) {
    const Facts& facts = call.op.facts;
    const auto id = static_cast<OpId>(emitter_.op);
    const OpRecord* record = framework_of(call.frame.program).ops.find(call.op.name);
    if (record != nullptr && record->lower) return lower_op(*record, call);
    if (facts.exchange != Exchange::None) return lower_exchange(call, ranks_);
    call.takes_padding = true;
    if (facts.effect == Effect::Input) return;
    if (facts.effect == Effect::Output) {
      if (!call.op.results.empty()) call.result() = call.operand(0);
      return;
    }
    switch (facts.kind) {
      case OpKind::Pack:
        for (Slot slot = 0; slot < call.op.operands.size(); ++slot)
          call.result().members.push_back(call.padded(slot));
        return;
      case OpKind::Unpack:
        kernels::require(facts.first_member + call.op.results.size() <= call.operand(0).members.size(),
                         "such a tuple");
        for (Slot slot = 0; slot < call.op.results.size(); ++slot) {
          call.result(slot).view = call.members(0)[facts.first_member + slot];
          call.result(slot).count = call.operand(0).count;  // of equal parts
        }
        return;
      case OpKind::Copy: return emitter_.assign(copy_of(call, call.frame.region), call.in(0));
      case OpKind::ToHost:
      case OpKind::ToDevice: {
        kernels::require(&call.frame == &step_, "a transfer inside another op");
        const View copy = copy_of(call, facts.kind == OpKind::ToHost ? Region::Host : Region::Arena);
        emitter_.buffers[copy.buffer].known = emitter_.buffers[call.in(0).buffer].known;
        return work_.push_back({Command::Kind::Copy, Queue::Copy, id, copy.buffer, call.in(0).buffer});
      }
      case OpKind::Store: return store(call);
      case OpKind::Wait: return hold(id, call.in(0));
      case OpKind::SaveGenerator: return save_generator(call);
      default: return decompose(call);
    }
  }

  void store(Lowering& call) {
    const View from = call.in(0);
    const View to = call.in(1);
    kernels::require(&call.frame == &step_, "a transfer inside another op");
    bool is_alike = from.element == to.element && from.shape() == to.shape() && from.offset == 0;
    for (int axis = 0; is_alike && axis < to.rank; ++axis)
      is_alike = to.dim(axis) == 1 || from.strides[axis] == to.strides[axis];
    kernels::require(is_alike, "a store into another type or layout");
    emitter_.buffers[to.buffer].known.reset();
    work_.push_back(
        {Command::Kind::Copy, Queue::Copy, static_cast<OpId>(emitter_.op), to.buffer, from.buffer});
  }

  /// By the decomposition that the file has for this very call, if it has one.
  void decompose(Lowering& call) {
    if (&call.frame != &step_) throw Error("", Error::Cause::CannotRun);
    if (!decompositions_) decompositions_ = read_decompositions(program_);
    const auto found = decompositions_->find(call_signature(program_, call.op));
    if (found == decompositions_->end() || !call.op.facts.views.empty() || !call.op.facts.writes.empty())
      throw Error("", Error::Cause::CannotRun);
    call.takes_padding = false;
    within("its decomposition", [&] {
      Program body = read_program(found->second);
      prepare(body);
      std::vector<Lowered> operands;
      call.op.for_each_use([&](Slot slot, ValueId /*value*/) { operands.push_back({call.in(slot)}); });
      const std::vector<Lowered> results = lower_nested(body, std::move(operands));
      auto next = results.begin();
      for (Slot slot = 0; slot < call.op.results.size(); ++slot) {
        if (call.out(slot) && next == results.end()) fail("it has too few outputs");
        if (call.out(slot)) emitter_.assign(call.out(slot), (next++)->view);
      }
    });
  }

  // The runtime's state is one word, which goes first in the room that the framework's would take.
  void save_generator(Lowering& call) {
    const bool has_room = !call.op.results.empty() && call.frame.program.bytes_of(call.op.results[0]) >= 8;
    const View room =
        has_room ? call.out() : call.result().view = emitter_.allocate(Region::Arena, Element::I64, {});
    emitter_.assign(room, 0);
    emitter_.assign(kernels::dense_view(room.buffer, Element::I64, {}), emitter_.generator);
  }

  // It has the same strides, which later views depend on.
  View copy_of(Lowering& call, Region region) {
    View view = call.in(0);
    const BufferId original = view.buffer;
    view.buffer = emitter_.allocate(region, view.element, {view.extent()}).buffer;
    emitter_.buffers[view.buffer].suggestion.sources = emitter_.buffers[original].suggestion.sources;
    call.set(0, view);
    call.result().numbers = call.operand(0).numbers;
    call.result().count = call.operand(0).count;
    return view;
  }

  const Program& program_;
  std::int64_t ranks_;
  kernels::Emitter emitter_;
  Frame step_;
  std::vector<bool> is_streamed_;  ///< By value.
  int depth_ = 0;
  std::set<BufferId> constants_;
  std::vector<Command> work_;
  std::map<std::string, Refusal> refusals_;
  std::optional<std::map<std::string, std::string>> decompositions_;
};

}  // namespace

Executable compile(const Program& program, std::int64_t ranks) {
  const std::int64_t wanted = required_ranks(program);
  if (wanted == 1 && ranks > 1 && is_compressed(program))
    fail("the program is for 1 rank, but runs on {0}; rewrite the original with dgc{{nranks={0}}}", ranks);
  if (wanted > 0 && wanted != ranks)
    fail("the program is for {0} ranks, but runs on {1}; start it with mpirun -n {0}", wanted, ranks);
  return Compiler(program, ranks).compile();
}

}  // namespace graphopt::runtime
