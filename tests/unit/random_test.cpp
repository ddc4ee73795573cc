// The planners and the proof are written apart, so on seeded random programs each tests the other.

#include <random>

#include "plan/min_cut.hpp"
#include "plan/transfers.hpp"
#include "rewrite/apply.hpp"
#include "rewrite/pose.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {
namespace {

class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed) {}

  unsigned below(std::size_t limit) { return static_cast<unsigned>(random_() % limit); }

  std::string program() {
    std::string text = "in x; param w; state s;";
    for (unsigned i = 5 + below(25); i > 0; --i) text += op(true);
    text += "backward;";
    for (unsigned i = 3 + below(12); i > 0; --i) text += op(false);
    return text + "out " + values_.back() + " " + values_[below(values_.size())];
  }

 private:
  std::string op(bool forward) {
    const std::size_t recent = values_.size() - 1 - below(std::min<std::size_t>(3, values_.size()));
    const std::string first = values_[recent];
    const std::string second = values_[below(values_.size())];
    const std::string name = fmt::format("v{}", ++count_);
    std::string results = fmt::format("{}:{}", name, 300 * (1 + below(3)));
    std::string rest = first + " " + second;
    switch (below(forward ? 16 : 40)) {
      case 0:
      case 1: rest = first + "&"; break;
      case 2:
      case 3:
        rest = first + "!& " + second;
        if (below(4) != 0 && recent > 2) values_.erase(values_.begin() + static_cast<std::ptrdiff_t>(recent));
        break;
      case 4: rest += "~"; break;
      case 5: rest = first + " s+"; break;
      case 6: rest += std::array{" @random", " @collective", " @unknown", "!"}.at(below(4)); break;
      case 8: rest += " @random @replayable"; break;
      case 9:
        results = name + ":300";
        rest = first + " @copy";
        break;
      case 7:
        results += " " + name + "b";
        values_.push_back(name + "b");
        break;
      default: rest += below(2) == 0 ? " @fusible" : " @heavy";
    }
    values_.push_back(name);
    return fmt::format("{} = op{} {}\n", results, rest.find_first_of("!+~") == std::string::npos ? 0 : count_, rest);
  }

  std::mt19937 random_;
  std::vector<std::string> values_{"w", "s", "x"};
  int count_ = 0;
};

}  // namespace

TEST_CASE("whatever is wished for, the schedule keeps results") {
  std::size_t replays = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    Generator generator(seed);
    const std::string text = generator.program();
    const Program program = parse(text);
    const plan::Problem problem = pose_problem(program, infer_phases(program), {});
    plan::Fates wishes(program.values.size());
    for (plan::Fate& wish : wishes)
      wish = static_cast<plan::Fate>(std::array{0, 1, 1, 1, 2}.at(generator.below(5)));
    const plan::Schedule schedule =
        plan::prefetch(problem, plan::make_schedule(problem, wishes), generator.below(3));
    replays += plan::count_steps(schedule, plan::Step::Kind::Replay);
    const check::Proof proof = check::prove(program, apply_schedule(program, problem, schedule, {}));
    INFO("seed " << seed << ": " << proof.divergence << "\n" << text);
    REQUIRE(proof.verdict == check::Verdict::Proved);
  }
  CHECK(replays > 3000);
}

TEST_CASE("pipelines keep results, and auto-recompute never raises the peak") {
  int lowered = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    const std::string text = Generator(seed).program();
    INFO("seed " << seed << "\n" << text);
    const Program program = parse(text);
    const std::int64_t peak = peak_of(rewritten(program, "auto-recompute"));
    REQUIRE(peak <= peak_of(program));
    lowered += peak < peak_of(program) ? 1 : 0;
    rewritten(program, "simplify,recompute,simplify");
    rewritten(program, "recompute,auto-recompute{policy=fusion aggressive},offload{min_size=1},recompute");
  }
  CHECK(lowered > 100);
}

TEST_CASE("the cut is the cheapest of all, and nearest the sink") {
  constexpr unsigned kVertices = 8;
  for (unsigned seed = 0; seed < 300; ++seed) {
    Generator generator(seed);
    plan::Network network(kVertices);
    std::vector<std::array<unsigned, 3>> edges(24);
    for (auto& [from, to, capacity] : edges) {
      from = generator.below(kVertices + 1);
      to = (from + 1 + generator.below(kVertices + 1)) % (kVertices + 2);
      capacity = generator.below(6);
      network.add_edge(from, to, capacity);
    }
    std::pair<unsigned, unsigned> best{1000, 0};  // a subset of a sink side is a smaller number
    for (unsigned inner = 0; inner < 1U << kVertices; ++inner) {
      const unsigned side = inner | 1U << network.sink();
      unsigned cost = 0;
      for (const auto& [from, to, capacity] : edges) cost += (~side >> from & side >> to & 1) * capacity;
      best = std::min(best, {cost, side});
    }
    const std::vector<bool> sink_side = network.sink_side();
    for (unsigned vertex = 0; vertex < kVertices; ++vertex)
      REQUIRE(sink_side[vertex] == ((best.second >> vertex & 1) != 0));
  }
}

}  // namespace graphopt::testing
