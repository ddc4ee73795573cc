#include <set>

#include "analysis/memory.hpp"
#include "analysis/traffic.hpp"
#include "formats/tensors.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/lowering.hpp"
#include "runtime/executable.hpp"
#include "support/text.hpp"

namespace graphopt::runtime {
namespace {

class Compiler {
 public:
  Compiler(const Program& program, std::int64_t ranks)
      : program_(program), ranks_(ranks), values_(program.values.size()), reused_(find_reuses(program)) {}

  Executable compile() && {
    const std::vector<InputDetails> details = read_input_details(program_);
    for (std::size_t i = 0; i < details.size(); ++i)
      within(fmt::format("input '{}'", program_.label(program_.inputs[i])),
             [&] { add_input(program_.inputs[i], details[i]); });
    for (OpId id = 0; id < program_.op_count(); ++id) add_op(id);
    if (!refusals_.empty())
      throw Error("the runtime has no kernels for:", Error::Cause::CannotRun,
                  {refusals_.begin(), refusals_.end()});

    for (const Output& output : program_.outputs) {
      if (values_[output.value].count)
        cannot_run("the size of the output '{}' depends on the data", output.name);
      if (values_[output.value].view) hold(program_.op_count(), values_[output.value].view);
    }
    Executable result{.buffers = std::move(emitter_.buffers), .kernels = std::move(emitter_.kernels)};
    for (const Lowered& value : values_) result.values.push_back(value.view);
    result.generator = emitter_.generator;
    result.status = emitter_.status;
    schedule(result, std::move(work_), program_.op_count());
    return result;
  }

 private:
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
    buffer.sources = {view.buffer};
    buffer.contents = details.contents.value_or("");
    if (details.contents && std::ssize(buffer.contents) != buffer.bytes)
      fail("its constant has {} bytes, not {}", buffer.contents.size(), buffer.bytes);
    values_[id].view = view;
  }

  // It continues after an op that has no kernels, so that one error lists them all.
  void add_op(OpId id) {
    Lowering call(program_, id, emitter_, values_, reused_);
    emitter_.op = static_cast<std::int32_t>(id);
    auto kernel = static_cast<std::uint32_t>(emitter_.kernels.size());
    try {
      lower(id, call);
    } catch (const Error& error) {
      if (!program_.unbound.empty())
        fail("it needs the sizes of dynamic dimensions ({}); bind them as in --dim {}=32",
             join_some(program_.unbound), program_.unbound[0]);
      if (error.cause() == Error::Cause::CannotRun)
        refusals_.insert(call.op.name + (*error.what() == '\0' ? "" : ": ") + error.what());
      if (refusals_.empty()) fail("{}: {}", program_.place(id), error.what());
      allocate_results(call.op);
    }
    while (kernel < emitter_.kernels.size())
      work_.push_back({Command::Kind::Launch, Queue::Compute, id, kernel++});
  }

  void allocate_results(const Op& op) {
    for (const ValueId result : op.results) {
      const Type& type = program_.sized_type_of(result);
      if (type.is_tensor() && !type.is_dynamic() && type.dims.size() <= kernels::kMostRank)
        values_[result].view = emitter_.allocate(Region::Arena, type.element, type.dims);
    }
  }

  void lower(OpId id, Lowering& call) {
    const Facts& facts = call.op.facts;
    const OpRecord* record = framework_of(program_).ops.find(call.op.name);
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
        for (Slot slot = 0; slot < call.op.results.size(); ++slot)
          call.set(slot, call.members(0)[facts.first_member + slot]);
        return;
      case OpKind::Copy: return emitter_.assign(copy_of(call, Region::Arena), call.in(0));
      case OpKind::ToHost:
      case OpKind::ToDevice: {
        const View copy = copy_of(call, facts.kind == OpKind::ToHost ? Region::Host : Region::Arena);
        return work_.push_back({Command::Kind::Copy, Queue::Copy, id, copy.buffer, call.in(0).buffer});
      }
      case OpKind::Wait: return hold(id, call.in(0));
      case OpKind::SaveGenerator: return save_generator(call);
      default: throw Error("", Error::Cause::CannotRun);
    }
  }

  // The runtime's state is one word, which goes first in the room that the framework's would take.
  void save_generator(Lowering& call) {
    const bool has_room = !call.op.results.empty() && program_.bytes_of(call.op.results[0]) >= 8;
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
    emitter_.buffers[view.buffer].sources = emitter_.buffers[original].sources;
    call.set(0, view);
    call.result().numbers = call.operand(0).numbers;
    call.result().count = call.operand(0).count;
    return view;
  }

  const Program& program_;
  std::int64_t ranks_;
  kernels::Emitter emitter_;
  std::vector<Lowered> values_;
  std::vector<ValueId> reused_;
  std::vector<Command> work_;
  std::set<std::string> refusals_;
};

}  // namespace

Executable compile(const Program& program, std::int64_t ranks) {
  if (const std::int64_t wanted = declared_ranks(program); wanted > 0 && wanted != ranks)
    fail("it is for {0} ranks, but runs on {1}; start it with mpirun -n {0}", wanted, ranks);
  return Compiler(program, ranks).compile();
}

}  // namespace graphopt::runtime
