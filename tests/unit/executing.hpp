#pragma once

// Shared by the tests in which the runtime judges random steps.

#include <cstdlib>
#include <span>

#include "formats/formats.hpp"
#include "frameworks/prepare.hpp"
#include "runtime/inputs.hpp"
#include "tests/unit/step_generator.hpp"

namespace graphopt::testing {

inline unsigned setting(const char* name, unsigned fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : static_cast<unsigned>(parse_integer(text).value_or(fallback));
}

inline Program load(std::string text) {
  Program program = read_program(std::move(text));
  prepare(program);
  return program;
}

inline double element(const Tensor& tensor, kernels::Index i) {
  return kernels::load<double>(runtime::view_of(tensor), i);
}

/// The outputs and state after two steps. The inputs are first multiplied by `factor`.
inline runtime::NamedTensors results_of(const Program& program, double factor = 1) {
  runtime::Executable executable = runtime::compile(program);
  // Programs that are compared need the same inputs, even if one has lost a product that the other has.
  for (kernels::Buffer& buffer : executable.buffers) buffer.suggestion.is_factor = false;
  runtime::Executor machine(program, std::move(executable), runtime::make_cpu_backend());
  Tensors inputs;
  runtime::make_up_inputs(program, machine.executable(), 0, inputs);
  for (auto& [name, tensor] : inputs) {
    for (kernels::Index i = 0; factor != 1 && is_float(tensor.type.element) && i < tensor.type.elements();
         ++i)
      kernels::store(runtime::view_of(tensor), i, factor * element(tensor, i));
  }
  runtime::load_inputs(program, inputs, machine);
  for (int step = 0; step < 2; ++step) machine.step({.poisons = true});
  return runtime::read_results(program, machine);
}

/// Their bytes.
inline std::vector<std::string> execute(const Program& program) {
  std::vector<std::string> results;
  for (auto& [name, tensor] : results_of(program)) results.push_back(std::move(tensor.bytes));
  return results;
}

inline void corrupt(Program& program, StepGenerator& random) {
  const auto any_op = [&] { return program.ops.begin() + random.below(program.ops.size()); };
  const auto op = any_op();
  switch (random.below(4)) {
    case 0: program.ops.erase(op); break;
    case 1: {
      const auto other = any_op();
      op < other ? std::rotate(op, op + 1, other + 1) : std::rotate(other, op, op + 1);
      break;
    }
    case 2:
      if (op->facts.generator != kNone) op->operands.pop_back();
      op->facts.generator = kNone;
      break;
    default: {
      const Slot slot = random.below(op->operands.size() + 1);
      if (slot == op->operands.size() || op->operands[slot] == kNone) break;
      std::vector<ValueId> alike;  // so that the program can still run
      for (const Op& earlier : std::span(program.ops.begin(), op)) {
        std::ranges::copy_if(earlier.results, std::back_inserter(alike), [&](ValueId value) {
          return program.values[value].type == program.values[op->operands[slot]].type;
        });
      }
      if (!alike.empty()) op->operands[slot] = alike[random.below(alike.size())];
    }
  }
}

}  // namespace graphopt::testing
