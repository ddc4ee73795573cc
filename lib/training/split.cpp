#include "training/split.hpp"

#include <map>
#include <set>

#include "analysis/phases.hpp"
#include "formats/formats.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"
#include "rewrite/simplify.hpp"
#include "rewrite/synchronization.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "training/backward.hpp"

namespace graphopt {
namespace {

/// Which ops and outputs belong to the forward program.
struct Partition {
  std::vector<bool> ops;
  std::vector<bool> outputs;
};

// Partitions by data flow, not by position, since a plan may put clones early and forward ops late.
Partition partition_ops(const Program& program) {
  const Phases phases = infer_phases(program);
  std::vector<bool> is_backward(program.values.size());  // it depends on a gradient
  for (const ValueId input : program.inputs)
    is_backward[input] = program.values[input].origin == Origin::Gradient;
  OpId cut = program.op_count();
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    if (op.is_declaration()) continue;
    const bool is_marked =
        op.metadata.phase.value_or(Phase::Forward) != Phase::Forward || id == phases.backward_begin;
    const bool is_seed = op.facts.kind == OpKind::OnesLike && id >= phases.backward_begin &&
                         program.bytes_of(op.results[0]) <= 8;
    bool late = (!op.metadata.recomputed && (is_marked || is_seed || op.facts.kind == OpKind::Gradient)) ||
                op.facts.update;
    op.for_each_use([&](Slot /*slot*/, ValueId value) { late |= is_backward[value]; });
    for (const ValueId result : op.results) is_backward[result] = late;
    if (late) cut = std::min(cut, id);
  }
  while (cut > 0 && cut < program.op_count() &&
         (program.ops[cut - 1].metadata.recomputed || program.ops[cut - 1].facts.kind == OpKind::ToDevice))
    --cut;

  Partition partition{std::vector<bool>(program.ops.size())};
  std::vector<bool> is_needed(program.values.size());
  for (const Output& output : program.outputs) {
    partition.outputs.push_back(!is_backward[output.value] && !output.name.ends_with(kGradientSuffix));
    is_needed[output.value] = is_needed[output.value] || partition.outputs.back();
  }
  for (OpId id = program.op_count(); id-- > 0;) {
    const Op& op = program.ops[id];
    partition.ops[id] =
        id < cut || std::ranges::any_of(op.results, [&](ValueId result) { return is_needed[result]; });
    if (partition.ops[id] && !op.is_declaration())
      op.for_each_use([&](Slot /*slot*/, ValueId value) { is_needed[value] = true; });
  }
  return partition;
}

/// One of the two programs. It declares an input when it first reads it.
class Half {
 public:
  Half(const Program& source, std::string role)
      : builder(source), source_(source), producers_(source.producers()), has_(source.values.size()) {
    builder.start_interface(std::move(role));
  }

  [[nodiscard]] bool has(ValueId value) const { return value >= has_.size() || has_[value]; }

  void add(const Op& op) {
    builder.append(op);
    for (const ValueId result : op.results) has_[result] = true;
  }

  void declare(ValueId input) {
    if (has(input)) return;
    has_[input] = true;
    builder.keep_input(input);
    if (producers_[input] != kNone) builder.append(source_.ops[producers_[input]]);
  }

  void receive(ValueId value, const std::string& name) {
    has_[value] = true;
    builder.make_input(value, name, Origin::Data);
    framework_of(source_).declare_input(builder, value);
  }

  void define(ValueId value) { has_[value] = true; }

  Program finish() && {
    Program program = finish_rewrite(std::move(builder));
    place_waits(program);
    return program;
  }

  Builder builder;

 private:
  const Program& source_;
  std::vector<OpId> producers_;
  std::vector<bool> has_;
};

Manifest::Entry entry_for(const Program& program, ValueId value, std::string name, std::string of = {}) {
  return {std::move(name), program.types.text(program.values[value].type), std::move(of)};
}

class Splitter {
 public:
  Splitter(const Program& program, Partition partition)
      : program_(program),
        partition_(std::move(partition)),
        is_written_(storages_.all.size()),
        is_read_in_backward_(storages_.all.size()),
        last_write_(storages_.all.size()),
        forward_(program, "forward"),
        backward_(program, "backward") {
    for (OpId id = 0; id < program.op_count(); ++id) {
      const Op& op = program.ops[id];
      storages_.for_each_use(op, [&](Slot slot, StorageId storage) {
        if (op.facts.may_write(slot)) is_written_[storage] = true;
        if (!partition_.ops[id] && reads_contents(op, slot) && !op.is_declaration())
          is_read_in_backward_[storage] = true;
      });
    }
    for (const ValueId input : program.inputs) names_.insert(program.values[input].name);
    for (std::size_t i = 0; i < program.outputs.size(); ++i) {
      names_.insert(program.outputs[i].name);
      if (partition_.outputs[i]) returned_as_.try_emplace(program.outputs[i].value, program.outputs[i].name);
    }
  }

  Halves split(bool with_backward) && {
    for (OpId id = 0; id < program_.op_count(); ++id) {
      const Op& op = program_.ops[id];
      if (op.is_declaration() || !partition_.ops[id]) continue;
      op.for_each_use([&](Slot /*slot*/, ValueId value) { forward_.declare(value); });
      forward_.add(op);
      note_writes(id);
    }
    add_outputs(true);
    for (OpId id = 0; with_backward && id < program_.op_count(); ++id) {
      if (program_.ops[id].is_declaration() || partition_.ops[id]) continue;
      add_to_backward(program_.ops[id]);
      note_writes(id);
    }
    if (with_backward) add_outputs(false);
    list_inputs();
    return {std::move(forward_).finish(),
            with_backward ? std::optional(std::move(backward_).finish()) : std::nullopt,
            std::move(manifest_)};
  }

 private:
  void note_writes(OpId id) {
    storages_.for_each_use(program_.ops[id], [&](Slot slot, StorageId storage) {
      if (program_.ops[id].facts.may_write(slot)) last_write_[storage] = std::max(last_write_[storage], id);
    });
  }

  void add_outputs(bool of_forward) {
    const std::vector<std::string> owners = gradient_owners(program_);
    for (std::size_t i = 0; i < program_.outputs.size(); ++i) {
      if (partition_.outputs[i] != of_forward) continue;
      const auto& [name, value] = program_.outputs[i];
      if (of_forward) forward_.declare(value);
      framework_.declare_output((of_forward ? forward_ : backward_).builder,
                                of_forward ? value : import_value(value, true), name);
      (of_forward ? manifest_.outputs : manifest_.gradients)
          .push_back(entry_for(program_, value, name, of_forward ? "" : owners[i]));
    }
  }

  void add_to_backward(Op op) {
    for (ValueId& operand : op.operands) operand = operand == kNone ? kNone : import_value(operand);
    for (const ValueId value : op.captured) {
      if (import_value(value) != value)
        fail("a region in the backward pass reads {}, which the forward pass changes in place",
             program_.label(value));
    }
    manifest_.updates |= op.facts.update.has_value();
    backward_.add(op);
  }

  // Views and constants are rematerialized in the backward program, so that only whole storages are saved.
  [[nodiscard]] bool is_free_to_repeat(const Op& op) const {
    if (op.facts.effect != Effect::Pure || !op.facts.writes.empty() || op.facts.kind == OpKind::Fence)
      return false;
    if (op.facts.kind == OpKind::Pack) return true;
    if (op.facts.kind == OpKind::Unpack)
      return program_.ops[producers_[op.operands[0]]].facts.kind == OpKind::Pack;
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId result = op.results[slot];
      const bool is_constant = op.operands.empty() && !storages_.any_of(result, is_written_);
      if (!is_constant && op.facts.viewed_by(slot) == kNone &&
          program_.type_of(result).kind != Type::Kind::Opaque)
        return false;
      // To the proof, a view that is made after a write is another value than one that was written through.
      for (const StorageId storage : storages_.of_value[result]) {
        if (program_.type_of(result).is_tensor() && last_write_[storage] > producers_[result]) return false;
      }
    }
    return true;
  }

  /// Makes `value` available in the backward program: as an input, by repeating its op, or by saving it.
  ValueId import_value(ValueId value, bool needs_contents = false) {
    if (program_.values[value].is_input()) backward_.declare(value);
    if (backward_.has(value)) return value;
    const Op& op = program_.ops[producers_[value]];
    const Type& type = program_.type_of(value);
    if (type.is_tensor()) {  // such as a batch norm's new mean, which is the state itself
      const ValueId owner = storages_.all[storages_.of_value[value][0]].owner;
      if (!op.facts.statistics.empty() && program_.values[owner].persistent &&
          program_.values[owner].is_input() && program_.type_of(owner).dims == type.dims)
        return import_value(owner);
    }
    if (is_free_to_repeat(op) && !returned_as_.contains(value)) {
      add_to_backward(op);
      return value;
    }
    if (!type.is_tensor())
      fail("{}: the backward pass reads its result {}, which is no tensor and cannot be saved",
           program_.place(producers_[value]), program_.label(value));
    const bool is_shape_only =
        !needs_contents && !storages_.any_of(value, is_read_in_backward_) && !returned_as_.contains(value);
    const std::string name = name_for(value);
    if (is_shape_only) manifest_.shape_only.push_back(entry_for(program_, value, name));
    if (is_shape_only && !storages_.any_of(value, is_written_) && define_placeholder(value, name))
      return value;
    if (!returned_as_.contains(value)) save(value, name);
    backward_.receive(value, name);
    const auto slot = static_cast<std::size_t>(std::ranges::find(op.results, value) - op.results.begin());
    if (slot < op.facts.dim_orders.size() && !op.facts.dim_orders[slot].empty())
      backward_.builder.set_dim_order(value, op.facts.dim_orders[slot]);
    return value;
  }

  void save(ValueId value, const std::string& name) {
    framework_.declare_output(forward_.builder, value, name);
    manifest_.saved.push_back(entry_for(forward_.builder.program(), value, name));
  }

  // For a value that is read only for its shape. Nothing is saved, except that shape if it is dynamic.
  bool define_placeholder(ValueId value, const std::string& name) {
    if (!framework_.interface) return false;
    ValueId shape = kNone;
    if (program_.type_of(value).is_dynamic()) {
      const std::string shape_name = unique(name + ".shape");
      const ValueId measured = framework_.interface->shape_of(forward_.builder, value);
      save(measured, shape_name);
      shape =
          backward_.builder.add_input(shape_name, forward_.builder.program().type_of(measured), Origin::Data);
      framework_.declare_input(backward_.builder, shape);
    }
    framework_.interface->define_placeholder(backward_.builder, value, shape);
    backward_.define(value);
    return true;
  }

  std::string unique(std::string name) {
    while (!names_.insert(name).second) name += '_';
    return name;
  }

  std::string name_for(ValueId value) {
    if (const auto output = returned_as_.find(value); output != returned_as_.end()) return output->second;
    const Value& entry = program_.values[value];
    return entry.name.empty() ? unique(fmt::format("middle_{}", entry.number)) : entry.name;
  }

  void list_inputs() {
    for (const ValueId input : program_.inputs) {
      const Value& value = program_.values[input];
      if (value.origin == Origin::Data) manifest_.inputs.push_back(entry_for(program_, input, value.name));
      if (!forward_.has(input) && !backward_.has(input)) continue;
      if (value.origin == Origin::Parameter)
        manifest_.parameters.push_back(entry_for(program_, input, value.name));
      if (value.origin == Origin::State) manifest_.state.push_back(entry_for(program_, input, value.name));
      if (value.origin != Origin::Gradient) continue;
      const auto position = parse_integer(value.name.starts_with(kOutputGradientPrefix)
                                              ? value.name.substr(kOutputGradientPrefix.size())
                                              : "");
      const bool is_known = position && *position >= 0 && *position < std::ssize(program_.outputs);
      manifest_.output_gradients.push_back(
          entry_for(program_, input, value.name,
                    is_known ? program_.outputs[static_cast<std::size_t>(*position)].name : ""));
    }
  }

  const Program& program_;
  const Framework& framework_ = framework_of(program_);
  Partition partition_;
  Storages storages_{program_};
  std::vector<OpId> producers_ = program_.producers();
  std::vector<bool> is_written_;  ///< By storage, as are the next two.
  std::vector<bool> is_read_in_backward_;
  std::vector<OpId> last_write_;  ///< Among the ops that have been placed.
  std::set<std::string> names_;
  std::map<ValueId, std::string> returned_as_;
  Half forward_;
  Half backward_;
  Manifest manifest_;
};

}  // namespace

Halves split_step(const Program& program) {
  Partition partition = partition_ops(program);
  const bool has_backward =
      std::ranges::count(partition.ops, false) > 0 || std::ranges::count(partition.outputs, false) > 0;
  return Splitter(program, std::move(partition)).split(has_backward);
}

Halves keep_inference(const Program& program) {
  const Program forward = in_mode(Splitter(program, partition_ops(program)).split(false).forward, false);
  const Program pruned = simplify(forward, {.drops_unused = true, .keeps_only_outputs = true}).program;
  Halves halves =
      Splitter(pruned, {std::vector(pruned.ops.size(), true), std::vector(pruned.outputs.size(), true)})
          .split(false);
  std::erase_if(halves.manifest.inputs, [&](const Manifest::Entry& entry) {
    return std::ranges::none_of(halves.forward.inputs, [&](ValueId input) {
      return halves.forward.values[input].name == entry.name;
    });
  });
  return halves;
}

}  // namespace graphopt
