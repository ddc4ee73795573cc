// Seeded random steps of real ops. The runtime judges the passes, and the proof too.
// GRAPHOPT_PROGRAMS says how many, and GRAPHOPT_FIRST_SEED where to begin.

#include "tests/unit/executing.hpp"

namespace graphopt::testing {
namespace {

std::string random_pipeline(StepGenerator& random, std::int64_t peak) {
  const std::vector<std::string> passes{"recompute",
                                        "recompute{every=1 layers=net.*}",
                                        "recompute{every=2 layers=net.* exclude=op:*}",
                                        "auto-recompute",
                                        "auto-recompute{policy=fusion aggressive}",
                                        "offload{min_size=1}",
                                        "offload{min_size=1 prefetch=0}",
                                        "simplify",
                                        "cse",
                                        "dce"};
  std::vector<std::string> chosen;
  for (unsigned count = 1 + random.below(3); count > 0; --count)
    chosen.push_back(passes[random.below(passes.size())]);
  if (random.below(12) == 0)
    chosen.push_back(fmt::format("fit{{budget={}{}}}", peak * (60 + random.below(40)) / 100,
                                 random.below(4) == 0 ? " host_memory=1MiB" : ""));
  return join(chosen, ",");
}

}  // namespace

TEST_CASE("random pipelines are proved, execute to the same bits and keep their budgets") {
  const unsigned first = setting("GRAPHOPT_FIRST_SEED", 0);
  const unsigned count = setting("GRAPHOPT_PROGRAMS", scaled(300));
  unsigned changed = 0;
  unsigned fitted = 0;
  unsigned spoilt = 0;
  unsigned harmless = 0;
  for (unsigned seed = first; seed < first + count; ++seed) {
    StepGenerator random(seed);
    const std::string text = random.step();
    const Program original = load(text);
    const std::string pipeline = random_pipeline(random, peak_of(original));
    INFO("seed " << seed << ": " << pipeline << "\n" << text);
    Program program = original;
    try {
      const RewriteReport report =
          run_pipeline(program, parse_pipeline(pipeline), {{.link_bytes_per_second = 1e13}});
      REQUIRE((report.failure ? report.failure->divergence : "proved") == "proved");
      if (const auto& counts = report.passes.back().log.counts; counts.contains("budget_bytes")) {
        REQUIRE(peak_of(program) <= counts.at("budget_bytes"));
        ++fitted;
      }
    } catch (const Error& error) {
      INFO(error.what());
      REQUIRE(error.cause() == Error::Cause::BudgetNotMet);
      REQUIRE(std::string_view(error.what()).starts_with("fit: no plan was found within "));
    }
    program = load(write_program(program));
    changed += program.ops.size() != original.ops.size() ? 1 : 0;
    const std::vector<std::string> expected = execute(original);
    REQUIRE((execute(program) == expected));

    for (int trial = 0; trial < 3; ++trial) {
      Program corrupted = program;
      corrupt(corrupted, random);
      std::vector<std::string> results;
      const std::string error = error_of([&] { prepare(corrupted), results = execute(corrupted); });
      if (error != "no error") {
        INFO(error);
        REQUIRE((error.ends_with(" before that is defined") || error.ends_with(" is never defined") ||
                 error.ends_with(": the op computes on a tensor that is on the host")));
        continue;
      }
      const bool is_proved = check::prove(original, corrupted).verdict == check::Verdict::Proved;
      REQUIRE((results == expected || !is_proved));
      spoilt += results != expected ? 1 : 0;
      harmless += is_proved ? 1 : 0;
    }
  }
  fmt::print(
      "{} programs: {} changed and {} fitted; {} corruptions spoilt the results, and {} were proved "
      "harmless\n",
      count, changed, fitted, spoilt, harmless);
  CHECK(changed >= count / 2);
  CHECK(fitted >= count / 100);
  CHECK(spoilt >= count / 10);
}

TEST_CASE("the backward pass of a random step is its gradient, by central differences") {
  std::set<std::size_t> ranks;
  unsigned sloped = 0;
  for (unsigned seed = 0; seed < scaled(150); ++seed) {
    StepGenerator random(seed, true);
    const std::string text = random.step();
    INFO("seed " << seed << "\n" << text);
    const Program program = load(text);
    for (const Output& output : program.outputs) ranks.insert(program.type_of(output.value).dims.size());
    runtime::Executor machine(program, runtime::compile(program), runtime::make_cpu_backend());
    Tensors inputs;
    runtime::make_up_inputs(program, machine.executable(), 0, inputs);
    const auto outputs_for = [&](const Tensors& tensors) {
      runtime::load_inputs(program, tensors, machine);
      machine.step();
      return runtime::read_results(program, machine);
    };
    const runtime::NamedTensors outputs = outputs_for(inputs);

    // Every parameter moves along a random direction, those that were given no gradient too.
    std::map<std::string, std::vector<double>> direction;
    double expected = 0;
    for (const auto& [name, tensor] : inputs) {
      const auto found = std::ranges::find(random.differentiated, name);
      for (kernels::Index i = 0; name[0] == 'w' && i < tensor.type.elements(); ++i) {
        const double part = direction[name].emplace_back(random.below(2001) / 1000.0 - 1);
        if (found != random.differentiated.end())
          expected += part * element(outputs.at(2 + (found - random.differentiated.begin())).second, i);
      }
    }
    const auto loss_at = [&](double distance) {
      Tensors moved = inputs;
      for (const auto& [name, parts] : direction) {
        for (kernels::Index i = 0; i < std::ssize(parts); ++i)
          kernels::store(runtime::view_of(moved[name]), i, element(inputs[name], i) + distance * parts[i]);
      }
      return element(outputs_for(moved)[0].second, 0);
    };
    double error = HUGE_VAL;  // in float32, a steep loss needs a short step and a flat one a long step
    for (const double step : {1e-3, 1e-4, 1e-5})
      error = std::min(error, std::abs((loss_at(step) - loss_at(-step)) / (2 * step) - expected));
    REQUIRE(error <= 0.01 * (1 + std::abs(expected)));
    sloped += std::abs(expected) > 0.5 ? 1 : 0;
  }
  CHECK(sloped >= scaled(100));
  CHECK(ranks == std::set<std::size_t>{0, 1, 2, 3, 4});
}

TEST_CASE("random steps are split with proof") {
  const unsigned first = setting("GRAPHOPT_FIRST_SEED", 0);
  for (unsigned seed = first; seed < first + setting("GRAPHOPT_PROGRAMS", scaled(300)); ++seed) {
    const std::string text = StepGenerator(seed).step();
    for (const char* pipeline : {"split", "recompute,split"}) {
      INFO("seed " << seed << ": " << pipeline << "\n" << text);
      Program program = load(text);
      const RewriteReport report = run_pipeline(program, parse_pipeline(pipeline), {});
      REQUIRE((report.failure ? report.failure->divergence : "proved") == "proved");
    }
  }
}

}  // namespace graphopt::testing
