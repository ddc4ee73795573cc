#include "frameworks/prepare.hpp"

#include <cmath>

#include "frameworks/framework.hpp"
#include "frameworks/shape_inference.hpp"
#include "ir/polynomial.hpp"
#include "ir/profile.hpp"
#include "ir/sizing.hpp"
#include "support/assert.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

/// How much longer an axis is at the bound sizes than at the file's example sizes.
double growth_of(const Program& program, ValueId value, std::size_t axis) {
  const Type& type = program.type_of(value);
  if (axis >= type.symbols.size() || type.symbols[axis].empty()) return 1;
  const std::int64_t example = evaluate(type.symbols[axis], program.example_bindings).value_or(0);
  const std::int64_t bound = program.sized_type_of(value).dims[axis];
  return example > 0 && bound >= 0 ? static_cast<double>(bound) / static_cast<double>(example) : 1;
}

double growth_of(const Program& program, ValueId value) {
  double growth = 1;
  for (std::size_t axis = 0; axis < program.type_of(value).dims.size(); ++axis)
    growth *= growth_of(program, value, axis);
  return growth;
}

// A product or a convolution does a fixed amount of work for each element of the tensor that has the most
// dynamic axes.
void follow_sizes(const Program& program, const OpRecord* record, Op& op) {
  std::vector<ValueId> tensors = op.results;
  op.for_each_use([&](Slot /*slot*/, ValueId value) { tensors.push_back(value); });
  double flops = 1;
  std::size_t most_symbols = 0;
  double bound_bytes = 0;
  double example_bytes = 0;
  for (const ValueId value : tensors) {
    const double growth = growth_of(program, value);
    std::size_t symbols = 0;
    for (const std::string& formula : program.type_of(value).symbols)
      symbols += formula.empty() ? 0 : symbols_in(formula).size();
    if (symbols > most_symbols) std::tie(flops, most_symbols) = std::pair(growth, symbols);
    bound_bytes += static_cast<double>(program.bytes_of(value));
    example_bytes += growth > 0 ? static_cast<double>(program.bytes_of(value)) / growth : 0;
  }
  if (record != nullptr && record->queries != kNone && record->queries + 1 < op.operands.size()) {
    const ValueId queries = op.operands[record->queries];
    const ValueId keys = op.operands[record->queries + 1];
    if (queries != kNone && keys != kNone) flops = growth_of(program, queries) * growth_of(program, keys, 2);
  }
  op.facts.flops_growth = static_cast<float>(flops);
  op.facts.bytes_growth = static_cast<float>(example_bytes > 0 ? bound_bytes / example_bytes : 1);
}

// So that sums cannot overflow, whatever a file or a profile says.
std::int64_t bounded(double size, const Program& program) {
  const double most = static_cast<double>(kMostBytes) / 16 / static_cast<double>(program.ops.size());
  return static_cast<std::int64_t>(std::clamp(size, 0.0, most));
}

void size_workspace(Program& program, const OpContext& call) {
  const ValueId result = call.op.results.back();
  if (!program.type_of(result).is_tensor()) return;
  const Integers dims{bounded(call.record.workspace(call), program)};
  program.values[result].sized = program.types.intern(Type::tensor(program.type_of(result).element, dims));
}

const OpRecord* record_of(const Program& program, const Op& op) {
  return op.facts.effect == Effect::Unknown || op.results.empty() ? nullptr
                                                                  : framework_of(program).ops.match(op);
}

void derive_sizes(Program& program, const std::vector<OpId>& producers) {
  bind_sizes(program);
  Nesting nesting;
  infer_shapes(program, producers, nesting);
  derive_costs(program, producers);
}

}  // namespace

void derive_structure(Program& program, const std::vector<OpId>& producers) {
  framework_of(program).describe(program, producers);
  infer_lengths(program, producers);
  verify_structure(program);
}

void derive_costs(Program& program, const std::vector<OpId>& producers) {
  std::int64_t total = 0;
  for (const Value& value : program.values) {
    total += program.types.bytes(value.sized);
    if (total > kMostBytes) fail("the program's values add up to more than {}", format_bytes(kMostBytes));
  }
  const bool is_resized = !program.example_bindings.empty() && program.bindings != program.example_bindings;
  for (Op& op : program.ops) {
    const OpRecord* record = record_of(program, op);
    if (record != nullptr && record->flops) op.facts.flops = record->flops({program, producers, op, *record});
    if (is_resized && (op.facts.flops > 0 || op.facts.bytes)) follow_sizes(program, record, op);
    if (record != nullptr && record->workspace != nullptr)
      size_workspace(program, {program, producers, op, *record});
    const bool may_have_scratch = program.profile || op.block_bytes > 0 ||
                                  op.facts.kernel != KernelKind::Unknown ||
                                  (record != nullptr && record->scratch != nullptr);
    op.facts.scratch_bytes =
        may_have_scratch ? bounded(scratch_formula(program, producers, op).at(program.bindings), program) : 0;
  }
}

Polynomial scratch_formula(const Program& program, const std::vector<OpId>& producers, const Op& op) {
  if (program.ignored_gpus[op.results.empty() ? 0 : program.values[op.results[0]].gpu]) return 0;
  if (op.block_bytes > 0) return std::isfinite(op.block_bytes) ? op.block_bytes : 0;
  const Measurement* measured = measurement_of(program, op);
  if (measured != nullptr && measured->scratch_bytes) return static_cast<double>(*measured->scratch_bytes);
  constexpr std::string_view kWrapped =
      "wrapped.";  // before the name of an op that runs under settings of its own
  if (op.facts.kernel != KernelKind::Unknown && op.name.starts_with(kWrapped)) {
    Op bare = op;
    bare.name = op.name.substr(kWrapped.size());
    return scratch_formula(program, producers, bare);
  }
  // The rule of an ATen op with several kernels is for the one that the file names.
  const bool is_known = program.dialect != Dialect::Aten || op.facts.kernel != KernelKind::Unknown;
  if (const OpRecord* record = record_of(program, op);
      record != nullptr && record->scratch != nullptr && (is_known || record->queries != kNone))
    return record->scratch({program, producers, op, *record});
  return program.profile ? program.profile->guess_scratch(program, op) : 0;
}

Program counting_only(Program program, GpuSet gpus) {
  program.ignored_gpus = ~gpus;
  derive_sizes(program, program.producers());
  return program;
}

void prepare(Program& program) {
  const std::vector<OpId> producers = program.producers();
  derive_structure(program, producers);
  derive_sizes(program, producers);
}

Program finish_rewrite(Builder&& builder) {
  Program program = std::move(builder).finish();
  const std::vector<OpId> producers = program.producers();
  try {
    derive_structure(program, producers);
  } catch (const Error& error) {
    throw InternalError(fmt::format("a rewrite made a malformed program: {}", error.what()));
  }
  derive_sizes(program, producers);
  return program;
}

Program mask_replay(const Program& program, const Op& op) {
  Program frame{
      .dialect = program.dialect, .envelope = {.names_temporaries = false}, .profile = program.profile};
  const auto renumber = [&](ValueId& value, bool is_input) {
    if (value == kNone) return;
    frame.values.push_back({.name = std::to_string(frame.values.size()),
                            .type = frame.types.intern(program.sized_type_of(value)),
                            .sized = frame.types.intern(program.sized_type_of(value)),
                            .origin = is_input ? Origin::Data : Origin::Temporary});
    value = static_cast<ValueId>(frame.values.size() - 1);
    if (is_input) frame.inputs.push_back(value);
  };
  Op alone = op;
  for (ValueId& operand : alone.operands) renumber(operand, true);
  for (Slot slot = 0; slot < alone.results.size(); ++slot)
    renumber(alone.results[slot], slot == op.facts.mask);

  Builder builder(frame);
  const ValueId result = framework_of(program).ops.at(op.name).apply_mask(builder, alone);
  Program replay = std::move(builder).finish();
  framework_of(program).describe(replay, replay.producers());
  replay.inputs = frame.inputs;
  replay.outputs = {{"result", result}};
  return replay;
}

}  // namespace graphopt
