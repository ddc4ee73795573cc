// What `if` and `while` give, what their blocks hold while they run, and what they leave on their stacks.

#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "formats/pir.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/shapes/shapes.hpp"
#include "frameworks/prepare.hpp"
#include "ir/storages.hpp"

namespace graphopt::paddle {
namespace {

constexpr double kNoBound = std::numeric_limits<double>::infinity();
constexpr int kDeepestNesting = 32;

/// A region's one block, as a program. Its inputs are its arguments and then what the op captures, and its
/// outputs are what it yields.
class Block {
 public:
  Block(S call, std::size_t region)
      : call_(call), program_(std::make_shared<Program>(read_pir_region(call.program, call.op, region))) {
    if (call.nesting.depth >= kDeepestNesting) fail("the op's blocks are nested too deeply");
    std::vector<ValueId> yielded;
    if (!program_->ops.empty() && program_->ops.back().name == "cf.yield") {
      yielded = program_->ops.back().operands;
      program_->ops.pop_back();
    }
    derive_structure(*program_, producers_ = program_->producers());
    if (yielded.size() != call.op.results.size() + (call.op.name == "pd_op.while" ? 1 : 0))
      fail("the op's block yields other values");
    for (const ValueId value : yielded) {
      if (value == kNone) fail("a block yields a value that is absent");
      program_->outputs.push_back({"", value});
    }
  }

  /// Sizes the block for these arguments. What it pushes counts `repeats` times.
  std::vector<Inferred> run(std::vector<Inferred> arguments, double repeats) {
    for (const ValueId value : call_.op.captured) arguments.push_back(call_.of(value));
    if (arguments.size() != program_->inputs.size()) fail("the op's block takes other arguments");
    Nesting& shared = call_.nesting;
    Nesting inner{shared.ops_left - program_->op_count(),
                  repeats == 0 || shared.repeats == 0 ? 0 : repeats * shared.repeats, shared.depth + 1};
    shared.ops_left = inner.ops_left;
    if (inner.ops_left < -Nesting().ops_left) fail("the op's loops are too long to follow");
    for (Value& value : program_->values) value.sized = value.type;
    std::vector<Inferred> yielded = infer_shapes(*program_, producers_, inner, &arguments);
    shared.ops_left = inner.ops_left;
    derive_costs(*program_, producers_);
    return yielded;
  }

  /// The most that the last run held at once. The outputs stay to the end, if they count.
  [[nodiscard]] double peak(bool counts_outputs) const {
    if (!program_->unbounded.empty()) return kNoBound;
    Storages storages(*program_);
    for (const Output& output : program_->outputs) {
      for (const StorageId storage : storages.of_value[output.value]) {
        storages.last_read[storage] = program_->op_count();
        if (!counts_outputs) storages.all[storage].bytes = 0;
      }
    }
    std::vector<double> changes(program_->ops.size() + 2);
    for (StorageId id = 0; id < storages.all.size(); ++id) {
      if (storages.all[id].defined_at == kNone) continue;
      changes[storages.all[id].defined_at] += static_cast<double>(storages.all[id].bytes);
      changes[storages.last_read[id] + 1] -= static_cast<double>(storages.all[id].bytes);
    }
    double live = 0;
    double most = 0;
    for (OpId id = 0; id < program_->op_count(); ++id)
      most =
          std::max(most, (live += changes[id]) + static_cast<double>(program_->ops[id].facts.scratch_bytes));
    return most;
  }

  [[nodiscard]] const std::shared_ptr<Program>& program() const { return program_; }

 private:
  S call_;
  std::shared_ptr<Program> program_;
  std::vector<OpId> producers_;
};

void set_results(S c, const std::vector<Inferred>& values) {
  for (Slot slot = 0; slot < c.results.size(); ++slot) {
    const Inferred& value = values.at(slot);
    c.set(slot, value.dims);
    c.results[slot].stack = value.stack;
    if (const Sizes* contents = value.known_contents()) c.results[slot].contents = *contents;
  }
}

// Both branches are sized, for the runtime. One that the condition rules out counts for nothing.
void branch(S c) {
  if (c.op.operands.size() != 1) fail("the op has more than its condition");
  const Size condition = c.number(0);
  std::optional<std::vector<Inferred>> results;
  for (const std::size_t region : {0U, 1U}) {
    const bool may_run = !condition.is_exact() || (condition.high() != 0) == (region == 0);
    Block block(c, region);
    std::vector<Inferred> yielded = block.run({}, may_run ? 1 : 0);
    c.blocks.push_back(block.program());
    if (!may_run) continue;
    c.block_bytes = std::max(c.block_bytes, block.peak(false));
    for (std::size_t i = 0; results && i < yielded.size(); ++i)
      yielded[i] = either(results->at(i), yielded[i]);
    results = std::move(yielded);
  }
  set_results(c, results.value_or(std::vector<Inferred>()));
}

/// Lets a loop's variable stand for `next` too. A size that changes twice may go on growing.
bool widen(Sizes& sizes, const Sizes& next, double least, bool gives_up) {
  bool has_changed = false;
  for (std::size_t i = 0; i < sizes.size() && i < next.size(); ++i) {
    const bool is_within =
        std::max(next[i].low(), least) >= sizes[i].low() && next[i].high() <= sizes[i].high();
    if (is_within && (!sizes[i].is_exact() || sizes[i].is_same_as(next[i]) || gives_up)) continue;
    sizes[i] = gives_up ? Size::between(least, kNoBound) : either(sizes[i], next[i]);
    has_changed = true;
  }
  return has_changed;
}

bool widen(Inferred& variable, const Inferred& next, bool gives_up) {
  const bool has_grown = widen(variable.dims, next.dims, 0, gives_up);
  if (variable.known_contents() == nullptr || !variable.contents) return has_grown;
  const Sizes* contents = next.known_contents();
  if (contents != nullptr && contents->size() == variable.contents->size())
    return widen(*variable.contents, *contents, -kNoBound, gives_up) || has_grown;
  variable.contents.reset();
  return true;
}

/// Sizes the body for all turns at once, and returns what the variables can be.
std::vector<Inferred> run_any_turn(Block& body, std::vector<Inferred> variables, double repeats) {
  for (int round = 0;; ++round) {
    const std::vector<Inferred> yielded = body.run(variables, repeats);
    bool has_changed = round == 0;  // the first run has shown which tensors are written in place
    for (std::size_t i = 0; i < variables.size(); ++i)
      has_changed |= widen(variables[i], yielded.at(i + 1), round > 1);
    if (!has_changed) return variables;
  }
}

// The operands are the condition and the variables, and the body yields the next of each. The loop is
// followed turn by turn while the condition is known.
void loop(S c) {
  if (c.op.operands.size() != c.op.results.size() + 1) fail("the op's variables are not its results");
  Block body(c, 0);
  std::vector<Inferred> first;
  for (Slot slot = 1; slot < c.op.operands.size(); ++slot) first.push_back(c.in(slot));
  std::vector<Inferred> variables = first;
  Size condition = c.number(0);
  while (condition.is_exact() && condition.high() != 0 && c.nesting.ops_left > 0) {
    variables = body.run(variables, 1);
    const Sizes* next = variables.at(0).known_contents();
    condition = next == nullptr ? Size::unknown() : next->at(0);
    variables.erase(variables.begin());
    c.block_bytes = std::max(c.block_bytes, body.peak(true));
  }
  const bool has_ended = condition.is_exact() && condition.high() == 0;
  const std::vector<Inferred> any = run_any_turn(body, first, has_ended ? 0 : kNoBound);
  if (!has_ended) c.block_bytes = body.peak(true);
  for (const ValueId value : c.op.captured) {
    const auto& stack = c.of(value).stack;
    if (stack && !std::isfinite(stack->bytes)) c.block_bytes = kNoBound;
  }
  set_results(c, has_ended ? variables : any);
  c.blocks = {body.program()};
}

// Its results are the stack, the end that takes entries, and the end that gives them, which lives longest.
void create_stack(S c) {
  const auto stack = std::make_shared<Inferred::Stack>();
  for (Inferred& result : c.results) result.stack = stack;
  c.results.at(2).owns_stack = true;
}

void push(S c) {
  if (!c.in(0).stack) return;
  Inferred::Stack& stack = *c.in(0).stack;
  const bool is_first = stack.entry.size() + 1 != c.op.operands.size();
  std::set<const void*> counted;
  std::vector<Inferred> entry;
  double bytes = 0;
  for (Slot slot = 1; slot < c.op.operands.size(); ++slot) {
    const Inferred& value = c.in(slot);
    if (value.stack == c.in(0).stack) fail("the op pushes a stack on itself");
    entry.push_back(either(is_first ? value : stack.entry[slot - 1], value));
    if (counted.insert(value.stack ? static_cast<const void*>(value.stack.get()) : value.writes.get()).second)
      bytes += most_bytes(c.program.type_of(c.op.operands[slot]), value);
  }
  if (c.nesting.repeats > 0 && bytes > 0) stack.bytes += bytes * c.nesting.repeats;
  if (c.nesting.repeats > 0 || is_first) stack.entry = std::move(entry);
}

void pop(S c) {
  if (!c.in(0).stack) return;
  const std::vector<Inferred>& entry = c.in(0).stack->entry;
  set_results(c, entry);
  for (Slot slot = 0; slot < c.results.size(); ++slot) {
    if (entry[slot].members.size() == c.results[slot].members.size())
      c.results[slot].members = entry[slot].members;
  }
}

}  // namespace

void add_control_shapes(OpTable& ops) {
  add_shapes(ops, "if", branch);
  add_shapes(ops, "while", loop);
  add_shapes(ops, "cf::stack_create", create_stack);
  add_shapes(ops, "cf::tuple_push", push);
  add_shapes(ops, "cf::tuple_pop", pop);
}

}  // namespace graphopt::paddle
