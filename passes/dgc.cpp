// Deep Gradient Compression: applies only the largest accumulated entries of each large gradient.

#include "rewrite/dgc.hpp"

#include "analysis/phases.hpp"
#include "analysis/storages.hpp"
#include "frameworks/framework.hpp"
#include "ir/error.hpp"
#include "ir/text.hpp"
#include "passes/pass.hpp"

namespace graphopt {
namespace {

DgcSettings read_settings(const Options& options) {
  if (options.count("nranks") != 1) fail("nranks: this release compresses on one rank only");
  DgcSettings settings{options.count("rampup_begin_step"), options.count("rampup_step"),
                       options.numbers("sparsity")};
  if (settings.rampup_step == 0) fail("rampup_step: it must be at least 1");
  for (const double sparsity : settings.sparsity) {
    if (sparsity <= 0 || sparsity > 1) fail("sparsity: {} is not above 0 and at most 1", sparsity);
  }
  if (options.given("clip_norm")) settings.clip_norm = options.number("clip_norm");
  if (settings.clip_norm == 0.0) fail("clip_norm: it must be above 0");
  return settings;
}

/// Empty if the parameter is to be compressed.
std::string reason_to_skip(const Program& program, const OptimizerStep& step, std::size_t updates,
                           std::int64_t least_elements) {
  const Type& type = program.type_of(step.parameter);
  if (type.kind == Type::Kind::Tuple) return "one op updates it together with others";
  if (!type.is_tensor() || !program.type_of(step.gradient).is_tensor()) return "it or its gradient is sparse";
  if (type.is_dynamic() || program.type_of(step.gradient).dims != type.dims)
    return "its shape, or its gradient's, is not fixed";
  if (!is_float(type.element)) return fmt::format("its elements are {}", name_of(type.element));
  if (type.elements() < std::max<std::int64_t>(least_elements, 1))
    return fmt::format("it has fewer than min_elements={} elements", least_elements);
  if (updates > 1) return "another op may write it during the step";
  return step.obstacle;
}

std::vector<DgcTarget> choose_targets(const PassInput& input, const DgcSettings& settings, PassLog& log) {
  const Program& program = input.program;
  const Storages storages(program);
  const std::vector<OpId> producers = program.producers();
  const Phases phases = infer_phases(program);
  std::vector<DgcTarget> steps;
  std::vector<std::size_t> updates(storages.all.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Facts& facts = program.ops[id].facts;
    if (facts.update)
      steps.push_back({id, framework_of(program).arithmetic().read_step(program, producers, id)});
    if (!facts.update && phases.of_op[id] == Phase::Update) continue;  // a constraint on the weights, say
    program.ops[id].for_each_use([&](Slot slot, ValueId value) {
      for (const StorageId storage : storages.of_value[value])
        updates[storage] += facts.may_write(slot) ? 1 : 0;
    });
  }

  std::vector<DgcTarget> targets;
  for (const DgcTarget& target : steps) {
    for (const StorageId storage : storages.of_value[target.step.parameter]) {
      const std::string name = program.label(storages.all[storage].owner);
      const std::string reason =
          reason_to_skip(program, target.step, updates[storage], input.options.count("min_elements"));
      if (!reason.empty()) {
        log.decisions.push_back({name, "skipped", reason});
        continue;
      }
      const std::int64_t elements = program.type_of(target.step.parameter).elements();
      const std::int64_t sent = entries_sent(elements, settings.sparsity.back());
      log.decisions.push_back({name, "compressed", fmt::format("{} of {} entries a step", sent, elements)});
      log.counts["compressed_elements"] += elements;
      log.counts["selected_elements"] += sent;
      targets.push_back(target);
    }
  }
  return targets;
}

void summarize(const std::vector<DgcTarget>& targets, const DgcSettings& settings, PassLog& log) {
  log.counts["compressed_parameters"] = std::ssize(targets);
  log.counts["skipped_parameters"] = std::ssize(log.decisions) - std::ssize(targets);
  log.notes.push_back(fmt::format("{} of {} compressed, to {} of their {} entries a step", targets.size(),
                                  count_of(log.decisions.size(), "parameter"),
                                  log.counts["selected_elements"], log.counts["compressed_elements"]));
  std::vector<std::string> stages;
  if (settings.rampup_begin_step > 0) stages.emplace_back("dense from step 0");
  const std::vector<std::int64_t> starts = stage_starts(settings);
  for (std::size_t i = 0; i < starts.size(); ++i) {
    if (i + 1 < starts.size() && starts[i + 1] == starts[i]) {
      log.warnings.push_back(fmt::format("rampup_step={} leaves no step for sparsity {}",
                                         settings.rampup_step, settings.sparsity[i]));
    } else {
      stages.push_back(fmt::format("sparsity {} from step {}", settings.sparsity[i], starts[i]));
    }
  }
  log.notes.push_back(join(stages));
  log.warnings.emplace_back(
      "on one rank nothing is exchanged: the updates are DGC's, but no traffic is saved");
  if (std::ranges::any_of(
          targets, [](const DgcTarget& target) { return target.step.rule == OptimizerStep::Rule::Other; })) {
    log.warnings.emplace_back(
        "optimizers other than Momentum and SGD get top-k with error feedback, which is not the paper's "
        "method");
  }
}

PassResult run(const PassInput& input) {
  const DgcSettings settings = read_settings(input.options);
  const Program& program = input.program;
  PassResult result;
  const auto is_counter = [&](ValueId value) { return program.values[value].name == kDgcCounter; };
  if (std::ranges::any_of(program.inputs, is_counter)) {
    result.log.notes.emplace_back("the program is compressed already");
  } else if (const std::vector<DgcTarget> targets = choose_targets(input, settings, result.log);
             targets.empty()) {
    result.log.notes.emplace_back(result.log.decisions.empty() ? "the program has no optimizer op"
                                                               : "every parameter is skipped");
  } else {
    summarize(targets, settings, result.log);
    result.program = compress_gradients(program, targets, settings);
  }
  return result;
}

}  // namespace

Pass dgc_pass() {
  using Kind = OptionSpec::Kind;
  return {
      "dgc",
      "Deep Gradient Compression. Momentum, Nesterov, weight decay and clipping are taken from the program's "
      "optimizer.",
      Claim::SameGradients,
      {{"sparsity", Kind::Numbers, "0.999", "the share of entries held back at each stage of the ramp"},
       {"rampup_begin_step", Kind::Count, "0", "steps of ordinary dense updates before compression starts"},
       {"rampup_step", Kind::Count, "1", "steps that the whole ramp takes"},
       {"min_elements", Kind::Count, "16384", "leave smaller parameters dense"},
       {"clip_norm", Kind::Number, "",
        "clip each compressed gradient to this norm before decay and accumulation"},
       {"nranks", Kind::Count, "1", "the number of ranks; only 1 is supported"}},
      run};
}

}  // namespace graphopt
