// Deep Gradient Compression: exchanges only the largest accumulated entries of each large gradient.

#include "dgc/driver.hpp"

#include "analysis/phases.hpp"
#include "analysis/traffic.hpp"
#include "dgc/dgc.hpp"
#include "frameworks/framework.hpp"
#include "ir/storages.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

constexpr std::int64_t kMostRanks = 1 << 20;
constexpr std::int64_t kMostSteps = std::int64_t{1} << 40;

std::vector<DgcStage> read_stages(const DgcOptions& options, PassLog& log) {
  const std::int64_t begin = options.ramp_begin;
  const std::int64_t ramp = options.ramp_steps;
  const std::vector<double>& sparsities = options.sparsities;
  if (ramp == 0) fail("rampup_step: the value must be at least 1");
  if (std::max(begin, ramp) > kMostSteps) fail("the ramp is longer than {} steps", kMostSteps);
  const auto start_of = [&, count = std::ssize(sparsities)](std::size_t stage) {
    return begin + (static_cast<std::int64_t>(stage) * ramp + count - 1) / count;
  };
  std::vector<DgcStage> stages(begin > 0 ? 1 : 0);
  for (std::size_t i = 0; i < sparsities.size(); ++i) {
    if (sparsities[i] <= 0 || sparsities[i] > 1)
      fail("sparsity: {} is not above 0 and at most 1", sparsities[i]);
    if (i + 1 < sparsities.size() && start_of(i + 1) == start_of(i)) {
      log.warnings.push_back(
          fmt::format("rampup_step={} leaves no step for sparsity {}", ramp, sparsities[i]));
    } else {
      stages.push_back({start_of(i), sparsities[i]});
    }
  }
  return stages;
}

DgcSettings read_settings(const DgcOptions& options, PassLog& log) {
  DgcSettings settings{.stages = read_stages(options, log), .group = {options.ranks.value_or(0)}};
  if (options.ranks == 0 || settings.group.ranks > kMostRanks)
    fail("nranks: the value must be from 1 to {}", kMostRanks);
  settings.clip_norm = options.clip_norm;
  if (settings.clip_norm == 0.0) fail("clip_norm: the value must be above 0");
  return settings;
}

/// The program without its own all-reduces of gradients, if it has any. The exchange goes to their group.
std::optional<Program> take_over_all_reduces(const Program& input, const DgcOptions& options,
                                             RankGroup& group, PassLog& log) {
  const Program& program = input;
  const GradientExchange exchange = find_gradient_exchange(program);
  std::int64_t count = 0;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (!exchange.averages[id]) continue;
    const Facts& facts = program.ops[id].facts;
    if (!options.ranks || (facts.ranks > 0 && facts.ranks != group.ranks))
      fail("nranks: {} all-reduces gradients; give the number of ranks that it is for", program.place(id));
    if (count++ > 0 && facts.group != group.name)
      fail("{}: the program all-reduces gradients in more than one group of ranks", program.place(id));
    group.name = facts.group;
  }
  if (count == 0) return std::nullopt;
  log.counts["replaced_all_reduces"] = count;
  return localize_gradients(program, exchange, group.ranks);
}

/// Why the gradient can be neither compressed nor averaged, or nothing.
std::string reason_to_leave(const Program& program, const OptimizerStep& step) {
  const Type& type = program.type_of(step.parameter);
  if (type.kind == Type::Kind::Tuple) return "one op updates it together with others";
  if (!type.is_tensor() || !program.type_of(step.gradient).is_tensor())
    return "the parameter or its gradient is sparse";
  if (type.is_dynamic() || program.type_of(step.gradient).dims != type.dims)
    return "the parameter's shape, or its gradient's, is not fixed";
  if (!is_float(type.element)) return fmt::format("the parameter's elements are {}", name_of(type.element));
  return step.obstacle;
}

std::vector<DgcTarget> choose_targets(const Program& program, const DgcSettings& settings,
                                      std::int64_t least_elements, PassLog& log) {
  const Storages storages(program);
  const std::vector<OpId> producers = program.producers();
  const std::vector<std::vector<OpId>> writers = find_writers(program, storages);
  // Ops that follow the update, such as a constraint on weights, do not matter.
  const Phases phases = infer_phases(program);
  const auto matters = [&](OpId id) {
    return program.ops[id].facts.update || phases.of_op[id] != Phase::Update;
  };
  const std::vector<bool> is_shared = find_gradient_exchange(program).is_shared;
  std::vector<DgcTarget> targets;
  for (OpId id = 0; id < program.op_count(); ++id) {
    if (!program.ops[id].facts.update) continue;
    const OptimizerStep step = read_optimizer_step(program, producers, id);
    const std::string obstacle = is_shared[id] ? "more than the update uses its gradient's all-reduce"
                                               : reason_to_leave(program, step);
    for (const StorageId storage : storages.of_value[step.parameter]) {
      const std::string name = program.label(storages.all[storage].owner);
      if (!obstacle.empty()) {
        if (settings.group.ranks != 1 && !is_shared[id])
          fail(
              "nranks: the gradient of '{}' cannot be averaged over ranks, as {}; nranks=1 is for a single "
              "rank",
              name, obstacle);
        log.decisions.push_back({name, "skipped", obstacle});
        continue;
      }
      const std::int64_t elements = program.type_of(step.parameter).elements();
      std::string reason = std::ranges::count_if(writers[storage], matters) > 1
                               ? "another op may write it during the step"
                               : "";
      if (elements < std::max<std::int64_t>(least_elements, 1))
        reason = fmt::format("the parameter has fewer than min_elements={} elements", least_elements);
      if (reason.empty() || (settings.group.ranks != 1 && elements > 0))
        targets.push_back({id, step, reason.empty()});
      const std::int64_t sent = entries_sent(elements, settings.stages.back().sparsity);
      log.decisions.push_back(
          {name, reason.empty() ? "compressed" : "skipped",
           reason.empty() ? fmt::format("{} of {} entries a step", sent, elements) : reason});
    }
  }
  return targets;
}

std::int64_t count_entries(const Program& program, const std::vector<DgcTarget>& targets, double sparsity) {
  std::int64_t entries = 0;
  for (const DgcTarget& target : targets)
    entries +=
        target.is_compressed ? entries_sent(program.type_of(target.step.parameter).elements(), sparsity) : 0;
  return entries;
}

// With N ranks, gathering brings each N - 1 times two words an entry, and an all-reduce 2 (N - 1) / N words
// an element.
void plan_exchange(const Program& input, const DgcOptions& options, const std::vector<DgcTarget>& targets,
                   DgcSettings& settings) {
  const std::int64_t elements = count_entries(input, targets, 0);
  const std::int64_t ranks = settings.group.ranks;
  for (DgcStage& stage : settings.stages)
    stage.gathers =
        ranks > 1 && count_entries(input, targets, stage.sparsity) < (elements + ranks - 1) / ranks;
  settings.bucket_bytes = options.bucket_bytes.value_or(std::max<std::int64_t>(25 << 20, elements / 2));
}

void describe_stages(const DgcSettings& settings, const Traffic& traffic, PassLog& log) {
  const bool is_alone = settings.group.ranks == 1;
  for (std::size_t i = 0; i < settings.stages.size(); ++i) {
    const auto& [first_step, sparsity, gathers] = settings.stages[i];
    std::string note = fmt::format(
        "{} from step {}", sparsity == 0 ? "dense" : fmt::format("sparsity {}", sparsity), first_step);
    if (!is_alone) note += fmt::format(": a rank sends {} a step", format_bytes(traffic.stage_bytes.at(i)));
    if (settings.group.ranks > 1 && sparsity > 0 && !gathers)
      note += fmt::format(", by dense all-reduce, as gathering would cost more at {} ranks",
                          settings.group.ranks);
    log.notes.push_back(std::move(note));
  }
  if (is_alone) {
    log.warnings.emplace_back(
        "on one rank nothing is exchanged: the updates are DGC's, but no traffic is saved; set nranks");
  } else if (settings.group.ranks == 0) {
    log.warnings.emplace_back(
        "without nranks the result runs on any number of ranks, but uses a dense all-reduce; set nranks to "
        "save traffic");
  } else if (!settings.stages.back().gathers) {
    log.warnings.push_back(
        fmt::format("from {} ranks on, gathering the selected entries exceeds a dense all-reduce, so an "
                    "all-reduce is used and no traffic is saved; try a higher sparsity",
                    traffic.break_even_ranks));
  }
}

void describe_gain(const Traffic& traffic, PassLog& log) {
  log.figures["compression"] = traffic.compression();
  log.figures["break_even_bytes_per_second"] = traffic.break_even_bytes_per_second;
  std::string note = fmt::format("a rank sends {:.0f} times fewer bytes", traffic.compression());
  if (traffic.break_even_bytes_per_second > 0)
    note += fmt::format(", which saves time on a network slower than {} Gbit/s",
                        three_digits(traffic.break_even_bytes_per_second * 8e-9));
  log.notes.push_back(std::move(note));
  const auto is_small = [](const Remark& decision) {
    return decision.detail.find("min_elements") != std::string::npos;
  };
  if (traffic.skipped_bytes > traffic.selected_bytes / 2 && std::ranges::any_of(log.decisions, is_small))
    log.notes.push_back(
        fmt::format("{} of what a rank sends is dense; min_elements=1 compresses small parameters too",
                    format_bytes(traffic.skipped_bytes)));
}

void summarize(const Program& before, const Program& after, const std::vector<DgcTarget>& targets,
               const DgcSettings& settings, const Device& device, PassLog& log) {
  const auto compressed = std::ranges::count(targets, true, &DgcTarget::is_compressed);
  const Traffic traffic = measure_traffic(after, device).value_or(Traffic{});
  log.counts["compressed_parameters"] = compressed;
  log.counts["skipped_parameters"] = std::ssize(log.decisions) - compressed;
  log.counts["compressed_elements"] = count_entries(before, targets, 0);
  log.counts["selected_elements"] = count_entries(before, targets, settings.stages.back().sparsity);
  log.counts["collectives"] = traffic.collectives;
  log.notes.push_back(fmt::format("{} of {} compressed; a step sends {} of their {} entries", compressed,
                                  count_of(log.decisions.size(), "parameter"),
                                  log.counts["selected_elements"], log.counts["compressed_elements"]));
  if (settings.group.ranks != 1) {
    const auto replaced = static_cast<std::size_t>(log.counts["replaced_all_reduces"]);
    log.notes.push_back(
        fmt::format("{} a step among {} ranks{}; the dense gradients are {}",
                    count_of(static_cast<std::size_t>(traffic.collectives), "collective"),
                    settings.group.ranks == 0 ? "any number of" : std::to_string(settings.group.ranks),
                    replaced > 0 ? ", in place of " + count_of(replaced, "all-reduce") : "",
                    format_bytes(traffic.dense_bytes)));
  }
  if (compressed > 0) describe_stages(settings, traffic, log);
  if (traffic.selected_bytes > 0 && settings.stages.back().gathers) describe_gain(traffic, log);
  if (std::ranges::any_of(targets, [](const DgcTarget& target) {
        return target.is_compressed && target.step.rule == OptimizerStep::Rule::Other;
      })) {
    log.warnings.emplace_back(
        "optimizers other than Momentum and SGD get top-k with error feedback, which is not the paper's "
        "method");
  }
}

}  // namespace

PassResult run_dgc(const Program& input, const DgcOptions& options, const Device& device) {
  PassResult result;
  DgcSettings settings = read_settings(options, result.log);
  if (is_compressed(input)) {
    const std::int64_t ranks = required_ranks(input);
    if (options.ranks && ranks != settings.group.ranks)
      fail("nranks: the program is compressed already, for {}",
           ranks == 0 ? "any number of ranks" : count_of(static_cast<std::size_t>(ranks), "rank"));
    return {.log = {.notes = {"the program is compressed already"}}};
  }
  const std::optional<Program> local = take_over_all_reduces(input, options, settings.group, result.log);
  const Program& program = local ? *local : input;
  const std::vector<DgcTarget> targets = choose_targets(program, settings, options.min_elements, result.log);
  const std::string way_to_update = framework_of(input).training
                                        ? "the passes backward and optimizer add one"
                                        : "give the optimizer to graphopt.torch.export";
  if (result.log.decisions.empty() && settings.group.ranks > 1)
    fail("nranks: the program has no optimizer op, so there is no gradient to exchange; {}", way_to_update);
  if (targets.empty() || (local && std::ranges::none_of(targets, &DgcTarget::is_compressed))) {
    result.log.notes.emplace_back(result.log.decisions.empty()
                                      ? "the program has no optimizer op; " + way_to_update
                                      : "every parameter is skipped");
    result.log.counts.clear();
    return result;
  }
  plan_exchange(input, options, targets, settings);
  result.program = compress_gradients(program, targets, settings);
  summarize(program, *result.program, targets, settings, device, result.log);
  return result;
}

}  // namespace graphopt
