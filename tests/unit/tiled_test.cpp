// Seeded random steps, tiled at random. They are in float64, so that rounding cannot hide a mistake, and the
// runtime judges both the passes and the proof. GRAPHOPT_PROGRAMS says how many are tiled, and
// GRAPHOPT_FIRST_SEED where to begin.

#include "runtime/comparison.hpp"
#include "tests/unit/executing.hpp"
#include "tiling/tiling.hpp"

namespace graphopt::testing {
namespace {

constexpr double kRounding = 1e-9;

/// In every other step the loss's gradient depends on the loss, as it does on the caller under torch.compile.
std::string step_in_float64(StepGenerator& random) {
  std::string text = random.step();
  for (std::size_t at = 0; (at = text.find("f32[", at)) != std::string::npos;) text.replace(at, 3, "f64");
  constexpr std::string_view kSeed = "aten.ones_like.default";
  return random.below(2) == 0 ? text : text.replace(text.find(kSeed), kSeed.size(), "aten.cos.default");
}

std::string random_tiling(const Program& program, StepGenerator& random) {
  const unsigned count = 2 + random.below(6);
  const unsigned kind = random.below(40);
  if (kind == 0 && random.below(4) == 0) return fmt::format("fit{{budget={}% tile}}", 30 + random.below(50));
  if (kind < 4) return fmt::format("tile{{batch count={}}}", count);
  if (kind < 8) return fmt::format("tile{{{}count={}}},tile{{count=2}}", kind < 6 ? "batch " : "", count);
  const Op& op = program.ops[random.below(program.ops.size() / 2)];
  if (kind < 14 || op.results.empty()) return fmt::format("tile{{count={}}}", count);
  const std::size_t rank = program.type_of(op.results[0]).dims.size();
  return fmt::format(
      "tile{{values={} axis={} count={}}}{}", program.label(op.results[0]),
      random.below(std::max<std::size_t>(rank, 1)), count,
      std::array{"", "", "", ",recompute", ",auto-recompute", ",offload{min_size=1}"}.at(random.below(6)));
}

/// The mistakes that only a tiled program can have: a tile is shifted, takes another's place, or is not
/// added.
void corrupt_tiles(Program& program, StepGenerator& random) {
  std::vector<Op*> seams;
  for (Op& op : program.ops) {
    if (op.name == "aten.slice.Tensor" || op.name == "aten.cat.default" || op.name == "aten.add_.Tensor" ||
        op.name == "aten.full.default")
      seams.push_back(&op);
  }
  if (seams.empty()) return;
  Op& op = *seams[random.below(seams.size())];
  if (op.name == "aten.slice.Tensor" && op.get<std::int64_t>("start", 0) > 0) {
    for (const char* bound : {"start", "end"}) op.set({bound, op.get<std::int64_t>(bound, 0) - 1});
  } else if (op.name == "aten.cat.default") {
    std::swap(op.operands[0], op.operands[1 + random.below(op.operands.size() - 1)]);
  } else if (op.name == "aten.add_.Tensor") {
    random.below(2) == 0 ? op.set({"alpha", 2 * static_cast<std::int64_t>(random.below(2))})
                         : void(op.name = "aten.sub_.Tensor");
  } else if (op.name == "aten.full.default") {
    op.set({"fill_value", 2.0});
  }
}

bool agree(const runtime::NamedTensors& results, const runtime::NamedTensors& expected,
           double tolerance = kRounding) {
  Tensors by_name;
  for (std::size_t i = 0; i < std::min(results.size(), expected.size()); ++i)
    by_name[expected[i].first] = results[i].second;
  return results.size() == expected.size() &&
         runtime::compare(expected, by_name, tolerance).different.empty();
}

/// A step that takes the sine of a huge number, say, magnifies rounding itself, and so can judge no tiling.
bool is_well_conditioned(const Program& program, const runtime::NamedTensors& results) {
  return agree(results_of(program, 1 + 0x1p-50), results, kRounding / 10);
}

}  // namespace

TEST_CASE("random steps are tiled, proved and executed, and no harmful corruption is accepted") {
  const unsigned count = setting("GRAPHOPT_PROGRAMS", scaled(300));
  unsigned tiled = 0;
  unsigned early = 0;
  unsigned unproved = 0;
  unsigned spoilt = 0;
  unsigned harmless = 0;
  std::set<std::size_t> ranks;
  unsigned seed = setting("GRAPHOPT_FIRST_SEED", 0);
  for (const unsigned last = seed + 10 * count; tiled < count && seed < last; ++seed) {
    StepGenerator random(seed);
    const std::string text = step_in_float64(random);
    const Program original = load(text);
    const std::string pipeline = random_tiling(original, random);
    INFO("seed " << seed << ": " << pipeline << "\n" << text);
    Program program = original;
    RewriteReport report;
    if (const std::string error =
            error_of([&] { report = run_pipeline(program, parse_pipeline(pipeline), {}); });
        error != "no error") {
      INFO(error);
      REQUIRE((contains(error, "cannot be tiled") || contains(error, "has no axis") ||
               contains(error, "no plan was found")));
      continue;
    }
    REQUIRE((report.failure ? report.failure->divergence : "proved") == "proved");
    if (!report.passes[0].log.counts.contains("tiled_ops")) continue;
    const runtime::NamedTensors expected = results_of(original);
    if (!is_well_conditioned(original, expected)) continue;
    ++tiled;
    early += contains(report.passes[0].log.decisions.at(0).detail, "at once") ? 1 : 0;
    ranks.insert(original.type_of(original.inputs[1]).dims.size());
    program = load(write_program(program));
    const check::Proof proof = check::prove(original, program);
    INFO(proof.divergence);
    // Each of two tilings was proved. Both at once are not, if they cut one axis through a slice along it.
    REQUIRE((proof.is_equal() || contains(pipeline, ",tile")));
    unproved += proof.is_equal() ? 0 : 1;
    REQUIRE(agree(results_of(program), expected));

    for (int trial = 0; trial < 4; ++trial) {
      Program corrupted = program;
      trial % 2 == 0 ? corrupt(corrupted, random) : corrupt_tiles(corrupted, random);
      runtime::NamedTensors results;
      if (error_of([&] { prepare(corrupted), results = results_of(corrupted); }) != "no error") continue;
      const bool is_accepted = check::prove(original, corrupted).is_equal();
      const bool is_right = agree(results, expected);
      INFO(write_program(corrupted));
      REQUIRE((is_right || !is_accepted));
      spoilt += is_right ? 0 : 1;
      harmless += is_accepted ? 1 : 0;
    }
  }
  fmt::print(
      "{} programs were tiled, {} with early gradients; {} pairs of tilings were proved only one at a time; "
      "{} corruptions spoilt the results, and {} were proved harmless\n",
      tiled, early, unproved, spoilt, harmless);
  CHECK(tiled == count);
  CHECK(unproved <= count / 200);
  CHECK(early >= count / 100);
  CHECK(spoilt >= count / 2);
  CHECK(ranks == std::set<std::size_t>{1, 2, 3, 4});
}

TEST_CASE("tiles within tiles, as fit makes them, are proved at once") {
  const unsigned first = setting("GRAPHOPT_FIRST_SEED", 0);
  const unsigned count = setting("GRAPHOPT_PROGRAMS", scaled(300));
  unsigned nested = 0;
  for (unsigned seed = first; seed < first + count; ++seed) {
    StepGenerator random(seed);
    const std::string text = step_in_float64(random);
    INFO("seed " << seed << "\n" << text);
    const Program original = load(text);
    const auto with_counts = [&](tiling::Tileable tileable) {
      tiling::Tiling result{std::make_shared<tiling::Tileable>(std::move(tileable))};
      for (const tiling::Region& region : result.tileable->regions)
        result.counts.push_back(std::min<std::int64_t>(region.most_tiles, 2 + random.below(2)));
      return result;
    };
    const tiling::Tiling outer = with_counts(tiling::find_micro_batches(original, {}));
    if (outer.counts.empty()) continue;
    const tiling::Tiling inner = with_counts(tiling::find_regions(outer.unroll(), {}));
    nested += inner.counts.empty() ? 0 : 1;
    const Program program = inner.unroll();
    const check::Proof proof = check::prove(original, program);
    INFO(proof.divergence);
    REQUIRE(proof.is_equal());
    const runtime::NamedTensors expected = results_of(original);
    REQUIRE((agree(results_of(program), expected) || !is_well_conditioned(original, expected)));
  }
  fmt::print("{} programs were tiled within micro-batches\n", nested);
  CHECK(nested >= count / 50);
}

}  // namespace graphopt::testing
