// Paddle's `if` and `while`, and the stacks by which they hand tensors to their gradients. To the passes they
// are opaque. For the runtime their blocks become kernels of the op itself, with jumps between them.

#include "frameworks/paddle/paddle.hpp"

namespace graphopt::paddle {
namespace {

/// The constants in a tensor can no longer be folded.
void forget(Emitter& emit, Lowered& value) {
  value.numbers.reset();
  if (value.view) emit.buffers[value.view.buffer].known.reset();
}

/// Lowers a region's block, which takes `arguments`, and returns what it yields.
std::vector<Lowered> lower_block(Lowering& call, std::size_t region, std::vector<Lowered> arguments) {
  require(region < call.op.blocks.size(), "a block that cannot be sized");
  const Program& block = *call.op.blocks[region];
  for (const ValueId value : call.op.captured) arguments.push_back(call.frame.values[value]);
  // An outer tensor that the block changes in place is not what it was, on a later turn or afterwards.
  std::vector<std::size_t> changed;
  for (const Op& op : block.ops) {
    op.for_each_use([&](Slot slot, ValueId value) {
      if (value < arguments.size() && op.facts.may_write(slot)) changed.push_back(value);
    });
  }
  for (const std::size_t i : changed) forget(call.emit, arguments[i]);
  std::vector<Lowered> results = call.frame.lower_nested(block, arguments);
  for (const std::size_t i : changed) forget(call.emit, arguments[i]);
  return results;
}

/// Returns the jump's place, so that `land` can give it its target.
std::size_t jump(Emitter& emit, const View& unless = {}) {
  emit.emit({Jump{}, unless ? std::vector{emit.computed(unless.reshaped({}), {}, Element::Bool)}
                            : std::vector<View>()});
  return emit.kernels.size() - 1;
}

void land(Emitter& emit, std::size_t jump, std::size_t target) {
  std::get<Jump>(emit.kernels[jump].parameters).target = static_cast<std::uint32_t>(target);
}

// A branch that does not define a variable yields one element in its place.
void copy_yielded(Emitter& emit, const View& target, const View& source) {
  require(target && source, "a block that yields something other than a tensor");
  require(source.elements() == 1 || source.shape() == target.shape(),
          "a block whose tensors change their shapes");
  emit.assign(target, source.elements() == 1 ? source.reshaped({}) : source);
}

void lower_if(Lowering& call) {
  Emitter& emit = call.emit;
  const auto branch = [&](std::size_t region) {
    const std::vector<Lowered> yielded = lower_block(call, region, {});
    if (yielded.size() != call.op.results.size())
      fail("a branch yields {} values, not {}", yielded.size(), call.op.results.size());
    for (Slot slot = 0; slot < yielded.size(); ++slot) copy_yielded(emit, call.out(slot), yielded[slot].view);
  };
  const std::size_t to_else = jump(emit, call.in(0));
  branch(0);
  const std::size_t to_end = jump(emit);
  land(emit, to_else, emit.kernels.size());
  branch(1);
  land(emit, to_end, emit.kernels.size());
  for (Slot slot = 0; slot < call.op.results.size(); ++slot) forget(emit, call.result(slot));
}

// The results are the loop's variables. The body yields the next condition, and then their next values.
void lower_while(Lowering& call) {
  Emitter& emit = call.emit;
  const View condition = emit.computed(call.in(0).reshaped({}), {}, Element::Bool);
  std::vector<Lowered> variables;
  for (Slot slot = 0; slot < call.op.results.size(); ++slot) {
    require(call.out(slot) && call.optional(slot + 1), "a loop variable that is no tensor");
    copy_yielded(emit, call.out(slot), call.in(slot + 1));
    forget(emit, call.result(slot));
    variables.push_back(call.result(slot));
  }
  const std::size_t start = emit.kernels.size();
  const std::size_t to_end = jump(emit, condition);
  const std::vector<Lowered> yielded = lower_block(call, 0, variables);
  if (yielded.size() != variables.size() + 1)
    fail("the op's body yields {} values, not {}", yielded.size(), variables.size() + 1);
  std::vector<View> next;  // copies, as one variable may take another's value
  for (const Lowered& value : yielded)
    next.push_back(value.view ? emit.computed(value.view, value.view.shape(), value.view.element) : View());
  copy_yielded(emit, condition, next[0]);
  for (Slot slot = 0; slot < variables.size(); ++slot) {
    copy_yielded(emit, call.out(slot), next[slot + 1]);
    forget(emit, call.result(slot));
  }
  land(emit, jump(emit), start);
  land(emit, to_end, emit.kernels.size());
}

// Its results are the stack, the end that takes entries, and the end that gives them.
void stack_create(Lowering& call) {
  const auto stack = std::make_shared<Lowered::Stack>(Lowered::Stack{call.emit.stacks++});
  for (Slot slot = 0; slot < call.op.results.size(); ++slot) call.result(slot).stack = stack;
}

Lowered::Stack& stack_of(const Lowering& call) {
  require(call.operand(0).stack != nullptr, "a stack that another program made");
  return *call.operand(0).stack;
}

void tuple_push(Lowering& call) {
  Lowered::Stack& stack = stack_of(call);
  const auto push = [&](const View& view) {
    if (view) call.emit.emit({Stack{Stack::Action::Push, stack.id}, {view}});
  };
  stack.entry.clear();
  for (Slot slot = 1; slot < call.op.operands.size(); ++slot) {
    Lowered& value = stack.entry.emplace_back(call.operand(slot));
    if (!value.numbers) value.numbers = call.emit.known_values(value.view);
    push(value.view);
    for (const View& member : call.members(slot)) push(member);
  }
}

void tuple_pop(Lowering& call) {
  const Lowered::Stack& stack = stack_of(call);
  if (stack.entry.size() != call.op.results.size())
    fail("the op takes {} values from entries of {}", call.op.results.size(), stack.entry.size());
  const auto pop = [&](View& view) {
    if (!view) return;
    view = call.emit.allocate(call.frame.region, view.element, view.shape());
    call.emit.emit({Stack{Stack::Action::Pop, stack.id}, {view}});
  };
  for (auto slot = static_cast<Slot>(stack.entry.size()); slot-- > 0;) {
    Lowered& value = call.result(slot) = stack.entry[slot];
    for (std::size_t i = value.members.size(); i-- > 0;) pop(value.members[i].vector);
    pop(value.view);
  }
}

void has_elements(Lowering& call) {
  if (call.out().element != Element::Bool || call.out().elements() != 1)
    fail("the op's result must be one boolean");
  call.emit.emit({Stack{Stack::Action::HasElements, stack_of(call).id}, {call.out()}});
}

}  // namespace

void add_control_ops(OpTable& ops) {
  const auto add = [&](std::string_view name, const LoweringRule& rule) {
    ops.add(name, {.facts = {.effect = Effect::Ordered},
                   .refine = [](const OpContext& call, Facts& facts) { facts = undefined_op_facts(call.op); },
                   .lower = rule});
  };
  add("if", lower_if);
  add("while", lower_while);
  ops["while"].refine = [](const OpContext& call, Facts& facts) {
    facts = undefined_op_facts(call.op);
    if (!call.op.operands.empty()) facts.writes = {0};  // Paddle keeps each turn's condition in the first one
  };
  add("cf::stack_create", stack_create);
  add("cf::tuple_push", tuple_push);
  add("cf::tuple_pop", tuple_pop);
  add("cf::has_elements", has_elements);
}

}  // namespace graphopt::paddle
