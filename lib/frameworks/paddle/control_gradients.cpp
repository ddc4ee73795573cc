// The gradients of `if` and `while`. The forward op stays as it is, and its blocks run again: the branch that
// was taken, or the loop, which then keeps only its variables at each turn.

#include "formats/pir_regions.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "support/error.hpp"

namespace graphopt::paddle {
namespace {

void require_repeatable(const Program& block) {
  for (OpId id = 0; id < block.op_count(); ++id) {
    const Op& op = block.ops[id];
    for (const auto& inner : op.blocks) require_repeatable(*inner);
    if (op.facts.effect == Effect::Random || op.facts.effect == Effect::Collective ||
        op.facts.effect == Effect::Unknown || (op.name.ends_with('_') && op.name != "pd_op.share_data_"))
      fail("the op's gradient runs its block again, in which {} draws, communicates or works in place",
           block.place(id));
  }
}

/// A block with its backward pass, to be written as a new block.
class Pullback {
 public:
  Pullback(const Builder& outer, const Program& block, const std::vector<bool>& wanted,
           const BlockDifferentiator& differentiate)
      : block_(block), whole_(differentiate(numbered_after(outer, block), wanted)), builder(whole_) {}

  /// Appends both passes, without what declares their inputs and outputs. Paddle crashes on a stack that is
  /// made in a block, so those are made outside; each is empty again when the block ends.
  void append_passes(Builder& outer, std::map<ValueId, ValueId>& captured) {
    for (Op op : whole_.ops) {
      if (op.name == "cf.stack_create") {
        for (ValueId& result : op.results)
          result = captured[result] = outer.add_values({whole_.type_of(result)})[0];
        append(outer, std::move(op));
      } else if (!op.is_declaration()) {
        builder.append(std::move(op));
      }
    }
  }

  /// The value for the gradient of what the block yields at `position`. It may have no use.
  ValueId seed(std::size_t position) {
    const std::string name = fmt::format("{}{}", kOutputGradientPrefix, position);
    const auto found =
        std::ranges::find(whole_.inputs, name, [&](ValueId input) { return whole_.values[input].name; });
    return found != whole_.inputs.end()
               ? *found
               : builder.add_values({block_.type_of(block_.outputs[position].value)})[0];
  }

  ValueId gradient_of(ValueId input) {
    const auto found = std::ranges::find(
        whole_.outputs, block_.values[input].name + std::string(kGradientSuffix), &Output::name);
    return found != whole_.outputs.end() ? found->value : TensorBuilder(builder).full_like(input, 0);
  }

  static Program numbered_after(const Builder& outer, Program block) {
    block.last_number = outer.program().last_number;
    return block;
  }

 private:
  const Program& block_;
  Program whole_;

 public:
  Builder builder;
};

void yield(Builder& builder, std::vector<ValueId> values) {
  append(builder, {.name = "cf.yield", .operands = std::move(values)});
}

/// The block's last inputs are what its op captures.
std::map<ValueId, ValueId> captured_by(const Op& op, const Program& block) {
  std::map<ValueId, ValueId> captured;
  for (std::size_t i = 0; i < op.captured.size(); ++i)
    captured[block.inputs[block.inputs.size() - op.captured.size() + i]] = op.captured[i];
  return captured;
}

std::vector<ValueId> append_with_blocks(Builder& builder, const std::string& name,
                                        std::vector<ValueId> operands, const std::vector<Type>& types,
                                        const std::vector<NewBlock>& blocks) {
  std::vector<ValueId> results = builder.add_values(types);
  Op op{.name = name, .operands = std::move(operands), .results = results};
  set_pir_regions(builder, op, blocks);
  append(builder, std::move(op));
  return results;
}

bool has_gradient(const Type& type) { return type.is_tensor() && is_float(type.element); }

/// The positions in `op.captured` of the values whose gradients are wanted.
std::vector<std::size_t> wanted_captures(const GradientCall& call) {
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < call.op.captured.size(); ++i) {
    if (!call.wanted[call.op.operands.size() + i]) continue;
    if (!has_gradient(call.builder.program().type_of(call.op.captured[i])))
      fail("the op's block uses {}, which needs a gradient and is no tensor of real numbers",
           call.builder.program().label(call.op.captured[i]));
    positions.push_back(i);
  }
  return positions;
}

std::vector<ValueId> differentiate_branches(const GradientCall& call,
                                            const BlockDifferentiator& differentiate) {
  const auto& [builder, op, wanted, of_result] = call;
  const std::vector<std::size_t> positions = wanted_captures(call);
  std::map<Slot, ValueId> seeds;
  for (Slot slot = 0; slot < op.results.size(); ++slot) {
    if (has_gradient(builder.program().type_of(op.results[slot]))) seeds[slot] = of_result(slot);
  }
  std::deque<Pullback> branches;
  std::vector<NewBlock> blocks;
  for (const auto& block : op.blocks) {
    Pullback& branch =
        branches.emplace_back(builder, *block, std::vector(wanted.begin() + 1, wanted.end()), differentiate);
    std::map<ValueId, ValueId> captured = captured_by(op, *block);
    branch.append_passes(builder, captured);
    for (const auto& [slot, seed] : seeds) captured[branch.seed(slot)] = seed;
    std::vector<ValueId> gradients;
    for (const std::size_t i : positions) gradients.push_back(branch.gradient_of(block->inputs[i]));
    yield(branch.builder, gradients);
    blocks.push_back({branch.builder.program(), {}, captured});
  }
  std::vector<Type> types;
  for (const std::size_t i : positions) types.push_back(builder.program().type_of(op.captured[i]));
  const std::vector<ValueId> results = append_with_blocks(builder, op.name, op.operands, types, blocks);
  std::vector<ValueId> gradients(wanted.size(), kNone);
  for (std::size_t i = 0; i < positions.size(); ++i) gradients[1 + positions[i]] = results[i];
  return gradients;
}

class LoopGradient {
 public:
  explicit LoopGradient(const GradientCall& call)
      : call_(call),
        outer_(call.builder),
        op_(call.op),
        body_(*op_.blocks[0]),
        variables_(body_.inputs.begin(), body_.inputs.begin() + std::ssize(op_.results)) {
    std::vector<Type> types;
    for (const char* part : {"stack", "inlet", "outlet"})
      types.push_back({.kind = Type::Kind::Opaque, .spelling = fmt::format(R"({{"#":"2.t_{}"}})", part)});
    stack_ = outer_.add_values(types);
    append(outer_, {.name = "cf.stack_create", .results = stack_});
  }

  /// Runs the loop again, and pushes its variables as each turn starts.
  void record_turns() {
    const Program source = Pullback::numbered_after(outer_, body_);
    Builder body(source);
    std::map<ValueId, ValueId> captured = captured_by(op_, body_);
    std::vector<ValueId> pushed = variables_;
    pushed.insert(pushed.begin(), capture(body, captured, stack_[1]));
    for (const Op& op : source.ops) {
      if (!op.is_declaration()) body.append(op);
    }
    append(body, {.name = "cf.tuple_push", .operands = pushed});
    std::vector<ValueId> yielded;
    for (const Output& output : source.outputs) yielded.push_back(output.value);
    yield(body, yielded);
    std::vector<Type> types;
    for (const ValueId result : op_.results) types.push_back(outer_.program().type_of(result));
    std::vector<ValueId> operands = op_.operands;
    operands[0] = framework().remat.copy(outer_, operands[0], Copy::Local);
    append_with_blocks(outer_, op_.name, operands, types, {{body.program(), variables_, captured}});
  }

  /// A loop over the turns, from the last. It carries the variables' gradients, and sums those of what is
  /// captured.
  std::vector<ValueId> pull_back(const BlockDifferentiator& differentiate) {
    std::vector<Slot> slots;  // in `wanted`
    std::vector<bool> inputs;
    for (Slot slot = 0; slot < variables_.size(); ++slot) {
      inputs.push_back(has_gradient(body_.type_of(variables_[slot])));
      if (inputs.back()) slots.push_back(1 + slot);
    }
    for (const std::size_t i : wanted_captures(call_))
      slots.push_back(static_cast<Slot>(op_.operands.size() + i));
    inputs.insert(inputs.end(), call_.wanted.begin() + std::ssize(op_.operands), call_.wanted.end());
    Pullback turn(outer_, body_, inputs, differentiate);
    Builder& body = turn.builder;
    std::map<ValueId, ValueId> captured = captured_by(op_, body_);
    append(body,
           {.name = "cf.tuple_pop", .operands = {capture(body, captured, stack_[2])}, .results = variables_});
    turn.append_passes(outer_, captured);

    std::vector<ValueId> operands{has_turns(outer_, stack_[0])};
    std::vector<ValueId> arguments;
    std::vector<ValueId> yielded{has_turns(body, capture(body, captured, stack_[0]))};
    std::vector<Type> types;
    for (const Slot slot : slots) {
      const ValueId input = body_.inputs[slot - 1];
      const bool is_variable = slot < op_.operands.size();
      types.push_back(body_.type_of(input));
      operands.push_back(is_variable ? call_.of_result(slot - 1)
                                     : TensorBuilder(outer_).full_like(captured.at(input), 0));
      arguments.push_back(is_variable ? turn.seed(slot) : body.add_values({types.back()})[0]);
      const ValueId gradient = turn.gradient_of(input);
      yielded.push_back(is_variable ? gradient : emit_sum(body, {arguments.back(), gradient}));
    }
    yield(body, yielded);
    const std::vector<ValueId> results =
        append_with_blocks(outer_, op_.name, operands, types, {{body.program(), arguments, captured}});
    std::vector<ValueId> gradients(call_.wanted.size(), kNone);
    for (std::size_t i = 0; i < slots.size(); ++i) gradients[slots[i]] = results[i];
    return gradients;
  }

 private:
  ValueId capture(Builder& body, std::map<ValueId, ValueId>& captured, ValueId value) const {
    const ValueId inner = body.add_values({outer_.program().type_of(value)})[0];
    captured[inner] = value;
    return inner;
  }

  static ValueId has_turns(Builder& builder, ValueId stack) {
    const std::vector<ValueId> results = builder.add_values({Type::tensor(Element::Bool, {1})});
    append(builder, {.name = "cf.has_elements", .operands = {stack}, .results = results});
    return results[0];
  }

  const GradientCall& call_;
  Builder& outer_;
  const Op& op_;
  const Program& body_;
  std::vector<ValueId> variables_;
  std::vector<ValueId> stack_;  ///< With its inlet and its outlet.
};

}  // namespace

std::vector<ValueId> differentiate_blocks(const GradientCall& call,
                                          const BlockDifferentiator& differentiate) {
  const Op& op = call.op;
  for (const auto& block : op.blocks) require_repeatable(*block);
  for (const ValueId result : op.results) {
    const Type& type = call.builder.program().type_of(result);
    if (!type.is_tensor())
      fail("the op gives {}, which is no tensor, such as a list that grows",
           call.builder.program().label(result));
  }
  if (op.name == "pd_op.if") return differentiate_branches(call, differentiate);
  LoopGradient loop(call);
  loop.record_turns();
  return loop.pull_back(differentiate);
}

}  // namespace graphopt::paddle
