#pragma once

#include "ir/builder.hpp"

namespace graphopt {

class Polynomial;

/// Readies a program that was just read or built: derives its facts, checks its structure, and sizes its
/// values by `program.bindings`. Facts of Paddle ops are derived afresh; those of ATen ops are completed.
void prepare(Program& program);

/// The prepared result of a rewrite. If it is malformed that is an internal error, not the input's fault.
Program finish_rewrite(Builder&& builder);

/// The steps of `prepare` before shape inference, and after it.
void derive_structure(Program& program, const std::vector<OpId>& producers);
void derive_costs(Program& program, const std::vector<OpId>& producers);

/// A step of `derive_structure`. Sets the `lengths` fact of ops on dynamic vectors whose length is looked up
/// in a constant table, as `dgc` does for the stages of its ramp. It is forward propagation, guided by each
/// record's `length_role`.
void infer_lengths(Program& program, const std::vector<OpId>& producers);

/// The ops that rebuild result 0 of `op` from its mask, as a sized program of their own, for the planner to
/// price. Its inputs stand for the op's present operands and then the mask.
Program mask_replay(const Program& program, const Op& op);

/// What the kernel of `op` holds while it runs, at any sizes of the named dynamic dimensions.
Polynomial scratch_formula(const Program& program, const std::vector<OpId>& producers, const Op& op);

/// The prepared program, in which only the memory of `gpus` counts.
Program counting_only(Program program, GpuSet gpus);

}  // namespace graphopt
