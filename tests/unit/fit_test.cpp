#include "plan/graph.hpp"
#include "rewrite/build_problem.hpp"
#include "tests/unit/generator.hpp"

namespace graphopt::testing {
namespace {

/// `layers` ops of a second each, whose gradients read their operands. Every value has 1000 bytes.
std::string slow_chain(int layers, std::string_view extra = "") {
  std::string text = "in h0:1000;";
  for (int i = 1; i <= layers; ++i)
    text +=
        fmt::format("h{0}:1000 = f{0} h{1} @seconds=1 @scope=net.{0} {2};", i, i - 1, i == 3 ? extra : "");
  text += fmt::format("backward; g{0}:1000 = seed h{0} @seconds=1;", layers);
  for (int i = layers; i >= 1; --i) text += fmt::format("g{1}:1000 = df{0} g{0} h{1} @seconds=1;", i, i - 1);
  return text + "out g0";
}

double added_seconds(const Program& program, const std::string& pipeline) {
  return log_of(program, pipeline).figures.at("added_seconds");
}

bool is_cloned(const Program& program, std::string_view name) {
  return std::ranges::any_of(program.ops,
                             [&](const Op& op) { return op.metadata.recomputed && op.name == name; });
}

}  // namespace

TEST_CASE("every budget from the lowest up is met, by repeated replays if need be") {
  const Program program = parse(slow_chain(16));
  REQUIRE(peak_of(program) == 17000);
  double previous = 0;
  for (std::int64_t budget = 16000; budget >= 3000; budget -= 1000) {
    const Program fitted = rewritten(program, fmt::format("fit{{budget={}}}", budget));
    CHECK(peak_of(fitted) <= budget);
    CHECK(cost_of(fitted, {}).seconds > previous);
    previous = cost_of(fitted, {}).seconds;
  }
  CHECK(previous == 33 + 14 * 15 / 2.0);  // with room for three values, each gradient starts from the input
  CHECK(peak_of(rewritten(program, "fit{budget=min}")) == 3000);
}

TEST_CASE("a budget that cannot be met names the lowest peak and the op") {
  const Program program =
      parse("in x; a:500 = left x; b:400 = right x; c:300 = matmul a b @scope=net.head; out c");
  const std::string message = error_of([&] { rewritten(program, "fit{budget=1199}"); });
  CHECK(contains(message, "(1200 bytes), at op 2 (matmul in net.head)"));
  CHECK(contains(log_of(program, "fit{budget=1200}").notes.at(0), "as it is"));
}

TEST_CASE("a budget may be a share, or what a device has left") {
  const Program program = parse(slow_chain(16));
  CHECK(log_of(program, "fit").counts.at("budget_bytes") == 8500);
  CHECK(log_of(program, "fit{device-memory=7kB allowance=0}").counts.at("budget_bytes") == 6000);
  CHECK(log_of(program, "fit{device-memory=7kB allowance=500}").counts.at("budget_bytes") == 5500);
  CHECK(contains(error_of([&] { rewritten(program, "fit{device_memory=7kB}"); }), "the allowance for"));
  CHECK(contains(error_of([&] { rewritten(program, "fit{allowance=1}"); }), "goes with device_memory"));
  CHECK(contains(error_of([&] { rewritten(program, "fit{device_memory=999}"); }), "alone take"));
  CHECK(contains(error_of([&] { rewritten(program, "fit{budget=1 device_memory=1g}"); }), "only one of"));
  CHECK(contains(log_of(parse(slow_chain(3)), "fit").warnings.at(0), "default budget"));
}

TEST_CASE("updates move up to their gradients") {
  std::string text = "in g0:10;";
  std::string updates = "update;";
  for (int i = 1; i <= 8; ++i) {
    text = fmt::format("param w{0}:1000; {1} g{0}:10 d{0}:1000 = back{0} g{2} w{0};", i, text, i - 1);
    updates += fmt::format("= sgd w{0}! d{0};", i);
  }
  const Program program = parse(text + updates + "out g8");
  CHECK(peak_of(program) == 8020);
  CHECK(added_seconds(program, "fit{budget=1020}") == 0);
}

TEST_CASE("an unknown op is passed by no other") {
  const std::string text =
      "in x; a:900 = big x; b:900 = mystery x @KIND; c:1 = small b; d:1 = last a c; out d";
  const auto with = [&](std::string_view kind) {
    return parse(std::string(text).replace(text.find("KIND"), 4, kind));
  };
  CHECK(peak_of(rewritten(with("collective"), "fit{budget=min}")) == 902);
  CHECK(peak_of(rewritten(with("unknown"), "fit{budget=min}")) == 1801);
}

TEST_CASE("an in-place chain is replayed from its head, or offloaded at its end") {
  std::string text = "in h0:1000;";
  std::string backward;
  for (int i = 1; i <= 6; ++i) {
    text += fmt::format(
        "a{0}:1000 = mm{0} h{1} @seconds=3; v{0}:1000 = view a{0}&; b{0}:1000 = add_ v{0}!& h0 @seconds=1;"
        "h{0}:1000 = relu_ b{0}!& @seconds=1;",
        i, i - 1);
    backward.insert(0, fmt::format("g{1}:1 = d{0} g{0} h{0} @seconds=1;", i, i - 1));
  }
  const Program program = parse(text + "backward; g6:1 = seed h6;" + backward + "out g0");
  REQUIRE(peak_of(program) == 6002);
  CHECK(added_seconds(program, "fit{budget=5002}") == 5);
  CHECK(contains(backward_of(rewritten(program, "fit{budget=5002}")), "' view' add_' relu_'"));
  CHECK(peak_of(rewritten(program, "fit{budget=min}")) == 2001);
  CHECK(added_seconds(program, "fit{budget=4002 host_memory=5000}") == 0);
}

TEST_CASE("a result whose gradient the caller gives is not put off until the backward pass") {
  const auto lowest_peak = [](std::string_view kind) {
    const std::string text = "in x:10; {} s:10; y:1000 = f x; backward; a:2000 = d s; g:10 = e a; out y g";
    return peak_of(rewritten(parse(fmt::format(fmt::runtime(text), kind)), "fit{budget=min}"));
  };
  CHECK(lowest_peak("in") == 2010);
  CHECK(lowest_peak("gradient") == 3010);
}

TEST_CASE("the graph of long in-place chains grows linearly") {
  const auto edges = [](int length) {
    std::string text = "in x; state s; t0 = f x; u0 = view s&;";
    std::string backward = "backward; g0 = seed x;";
    for (int i = 1; i <= length; ++i) {
      text += fmt::format("p{0} = peek t{1}; t{0} = add_ t{1}!& p{0}; u{0} = add_ u{1}!& x;", i, i - 1);
      backward += fmt::format("g{0} = d g{1} p{0};", i, i - 1);
    }
    plan::Problem problem = build_problem(parse(text + backward + "out g0"), {}, plan::Ordering::Free);
    const plan::Graph graph = plan::build_graph(problem, true);
    std::size_t count = 0;
    for (plan::ActionId id = 0; id < graph.actions.size(); ++id)
      count += graph.reads[id].size() + graph.after[id].size() + graph.clones[id].size();
    return count;
  };
  CHECK(edges(4000) < 11 * edges(400));
}

TEST_CASE("pins are obeyed, and a conflict names both rules") {
  const Program program = parse(slow_chain(12));
  const Program pinned = rewritten(program, "fit{budget=7000 keep=h1,h2 recompute=h10 offload=h5}");
  CHECK(peak_of(pinned) <= 7000);
  CHECK(is_cloned(pinned, "f10"));
  for (const char* name : {"f1", "f2"}) CHECK(!is_cloned(pinned, name));
  CHECK(cost_of(pinned, {}).link_bytes == 2000);
  CHECK(is_cloned(rewritten(program, "fit{budget=100% recompute=h4}"), "f4"));

  CHECK(contains(error_of([&] { rewritten(program, "fit{keep=net.3 offload=h3}"); }),
                 "keep=net.3 and offload=h3 conflict over h3"));
  CHECK(contains(error_of([&] { rewritten(parse(slow_chain(12, "@collective")), "fit{recompute=h3}"); }),
                 "recompute=h3 conflicts with the rule that op 2 (f3 in net.3) is never run twice, as the op "
                 "is a collective"));
}

TEST_CASE("pins on the results of one op hold for each result") {
  const Program program =
      parse("in x; u v = two x; c = f u v; l:4 = f c; backward; h:4 = d1 l u; i:4 = d0 h v; out i");
  const Program kept = rewritten(program, "fit{budget=1000 recompute=u keep=v}");
  CHECK(is_cloned(kept, "two"));
  CHECK(kept.label(kept.ops.back().operands[1]) == "v");
  CHECK(cost_of(rewritten(program, "fit{budget=1000 recompute=u offload=v}"), {}).link_bytes == 200);
  CHECK(contains(error_of([&] { rewritten(program, "offload{values=v},fit{budget=100% host_memory=10}"); }),
                 "more than host_memory"));
}

TEST_CASE("a view holds its base, and not its other operands") {
  const Program program =
      parse("in x; b:8000 = f x; v = view x& b; k:1000 = g x; c:8000 = h v; d:1 = last c k; out d");
  CHECK(peak_of(rewritten(program, "fit{budget=min}")) <= peak_of(program));
  CHECK(peak_of(rewritten(
            parse("in x; b:8000 = f x; v = view x& b; k:1000 = g x; c:8000 = h v; e:1 = small k; out c e"),
            "fit{budget=8001}")) == 8001);
}

TEST_CASE("transfers hide behind other work, queue on the link, and stay within the host's memory") {
  const Program program = parse(slow_chain(24));
  const auto fitted = [&](double link, std::int64_t host_bytes) {
    Program copy = program;
    const std::string pipeline = fmt::format("fit{{budget=12000 host_memory={}}}", host_bytes);
    const RewriteReport report =
        run_pipeline(copy, parse_pipeline(pipeline), {{.link_bytes_per_second = link}});
    CHECK(!report.failure);
    CHECK(report.after.memory.peak <= 12000);
    CHECK(report.after.memory.host_peak <= host_bytes);
    return report.after.cost.seconds - report.before.cost.seconds;
  };
  const double without = added_seconds(program, "fit{budget=12000}");
  CHECK(without == 13);
  CHECK(fitted(2000, 100'000) == 0);
  CHECK(fitted(2000, 5000) == without - 5);
  CHECK(fitted(250, 100'000) > 0);
  CHECK(fitted(250, 100'000) < without);
  CHECK(fitted(1, 100'000) == without);
}

TEST_CASE("the curve falls from the program as it is to the lowest peak") {
  const Program program = parse(slow_chain(16));
  const std::vector<CurvePoint> curve = log_of(program, "fit{curve}").curve;
  REQUIRE(curve.size() > 5);
  CHECK(curve.front().peak == 17000);
  CHECK(curve.back().peak == 3000);
  for (const CurvePoint point : curve) {
    if (point.peak < 17000)
      CHECK(33 + added_seconds(program, fmt::format("fit{{budget={}}}", point.peak)) <= point.seconds);
  }
}

TEST_CASE(
    "on random programs the lowest peak is proved, is named in a refusal, and is no faster than a looser "
    "budget") {
  unsigned lowered = 0;
  for (unsigned seed = 0; seed < scaled(60); ++seed) {
    const std::string text = Generator(seed).program();
    INFO("seed " << seed << "\n" << text);
    const Program program = parse(text);
    const std::string offloading = seed % 4 == 0 ? "host_memory=1000" : "";
    const std::int64_t lowest =
        log_of(program, fmt::format("fit{{budget=min {}}}", offloading)).counts.at("budget_bytes");
    REQUIRE(lowest <= peak_of(program));
    const auto fit = [&](std::int64_t budget) {
      return rewritten(program, fmt::format("fit{{budget={} {}}}", budget, offloading));
    };
    const Program tight = fit(lowest);
    REQUIRE(peak_of(tight) <= lowest);
    if (seed % 3 == 0) {
      REQUIRE(contains(error_of([&] { fit(1); }), fmt::format("({} bytes), at", lowest)));
      REQUIRE(cost_of(fit(lowest + 300), {}).seconds <= cost_of(tight, {}).seconds * (1 + 1e-9));
    }
    lowered += lowest < peak_of(program) ? 1 : 0;
  }
  CHECK(lowered > scaled(30));
}

}  // namespace graphopt::testing
