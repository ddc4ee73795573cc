#include <cmath>

#include "formats/formats.hpp"
#include "support/text.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {
namespace {

std::string after(const std::string& pipeline, const std::string& text) {
  return backward_of(rewritten(parse(text), pipeline));
}

std::string refusal(const std::string& pipeline, const std::string& text) {
  return error_of([&] { log_of(parse(text), pipeline); });
}

// Two blocks of three ops, marked as segments on two meshes.
constexpr const char* kBlocks = R"(in x
    a = mm x @segment=0 @mesh=p; b = relu a @segment=0 @mesh=p; c = mm b @segment=0 @mesh=p
    d = mm c @segment=1 @mesh=q; e = relu d @segment=1 @mesh=q; f = mm e @segment=1 @mesh=q
    backward; g = seed f; g1 = d1 e g; g2 = d0 b g1; out g2)";

}  // namespace

TEST_CASE("checkpoints bound the segments, and each clone comes just before its first use") {
  CHECK(after("recompute{checkpoints=h3,h6}", chain(7)) == "seed d6 f3' f4' d5 d4 d3 f0' f1' d2 d1 d0");
  CHECK(peak_of(parse(chain(16))) == 1700);
  CHECK(peak_of(rewritten(parse(chain(16)), "recompute{checkpoints=h4,h8,h12}")) == 800);
}

TEST_CASE("found checkpoints reach the best peak that any choice gives") {
  const Program program = parse(chain(10));
  std::int64_t best = peak_of(program);
  for (unsigned choice = 1; choice < 1U << 9; ++choice) {
    std::vector<std::string> names;
    for (unsigned i = 0; i < 9; ++i) {
      if ((choice >> i & 1) != 0) names.push_back(fmt::format("h{}", i + 1));
    }
    best = std::min(best, peak_of(rewritten(program, "recompute{checkpoints=" + join(names, ",") + "}")));
  }
  CHECK(peak_of(rewritten(program, "recompute")) == best);
}

TEST_CASE("reversed, repeated and unused checkpoints give the clean list's program, with warnings") {
  const Program program = parse("in z; spare = f z;" + chain(7));
  const std::string untidy = "recompute{checkpoints=h6,spare,h3,h6}";
  CHECK(write_program(rewritten(program, untidy)) ==
        write_program(rewritten(program, "recompute{checkpoints=h3,h6}")));
  CHECK(log_of(program, untidy).warnings ==
        std::vector<std::string>{"checkpoints given more than once: h6",
                                 "checkpoints ignored, as they do not lead to the loss: spare"});
}

TEST_CASE("24 layers in sevens are 7, 7, 7 and 3") {
  std::vector<std::string> spans;
  for (const Remark& segment : log_of(parse(chain(24)), "recompute{every=7}").decisions)
    spans.push_back(segment.subject);
  CHECK(join(spans) == "ops 0 to 6, ops 7 to 13, ops 14 to 20, ops 21 to 23");
}

TEST_CASE("only the ops that a gradient needs are cloned") {
  CHECK(after("recompute{checkpoints=e}",
              "in x; a = f x; b = side a; c = g a; e = h b c; backward; s = seed e; t = d c b~ s; out t") ==
        "seed f' g' d");
}

TEST_CASE("a value that passes a checkpoint is held, with a hint") {
  const std::string residual =
      "in x; z = e x; a = f z; b = g a; c = h b; r = add a c; backward; s = seed r; t = d z a b s; out t";
  CHECK(after("recompute{checkpoints=c}", residual) == "seed e' g' d");
  CHECK(contains(log_of(parse(residual), "recompute{checkpoints=c}").warnings.at(0),
                 "after op 3 (h) is poor: a (100 B) also cross"));
  CHECK(log_of(parse(chain(7)), "recompute{checkpoints=h3}").warnings.empty());
}

TEST_CASE("marked segments and Paddle's ways of sparing parts of them") {
  CHECK(after("recompute", kBlocks) == "seed mm' relu' d1 mm' relu' d0");
  CHECK(after("recompute{no_recompute_segments=0}", kBlocks) == "seed mm' relu' d1 d0");
  CHECK(after("recompute{exclude=d}", kBlocks) == "seed relu' d1 mm' relu' d0");
  CHECK(after("recompute{refined_ops_patterns=:mm:relu}", kBlocks) == "seed relu' d1 relu' d0");
  CHECK(after("recompute{refined_ops_patterns=mm:relu:mm:0}", kBlocks) == "seed mm' relu' d1 mm' relu' d0");
  CHECK(after("recompute{sr=1}", kBlocks) == "seed d1 d0");
  CHECK(contains(refusal("recompute{no_recompute_segments=2}", kBlocks), "there is no segment 2"));
  CHECK(contains(refusal("recompute{no_recompute_segments=1,1}", kBlocks), "given twice"));
  CHECK(contains(refusal("recompute{no_recompute_segments=-1}", kBlocks), "'-1' is not a whole number"));
  CHECK(contains(refusal("recompute{refined_ops_patterns=relu:relu:}", kBlocks), "matches no forward ops"));
  CHECK(contains(
      refusal("recompute",
              "in x; a = f x @segment=0; b = f a @segment=1; c = f b @segment=0; backward; g = d c; out g"),
      "op 2 (f)"));
}

TEST_CASE("sr spares the first chunks of every mesh") {
  std::string text = "in h0;";
  for (int i = 0; i < 4; ++i) {
    text += fmt::format("t{0} = f{0} h{0} @segment={0} @mesh=m{2}; h{1} = g t{0} @segment={0} @mesh=m{2};", i,
                        i + 1, i % 2);
  }
  CHECK(after("recompute{sr=1}", text + "backward; s = seed h4; r = d t0 t1 t2 t3 s; out r") ==
        "seed f2' f3' d");
}

TEST_CASE("patterns count per mesh in sequence, and per segment along chains") {
  const std::string text = R"(in x
      a = mm x @segment=0; z = other x @segment=0; b = relu a @segment=0; c = mm b z @segment=0
      d = mm c @segment=1; e = relu d @segment=1; f = mm e @segment=1; backward; g = seed f; g1 = d1 e g; g2 = d0 b g1; out g2)";
  CHECK(after("recompute{refined_ops_patterns=:mm:relu:1}", text) == "seed relu' d1 mm' relu' d0");
  CHECK(after("recompute{refined_ops_patterns=:mm:relu:1 pattern_match=chain}", text) ==
        "seed relu' d1 relu' d0");
}

TEST_CASE("ops that cannot be repeated are kept, and the rest recomputed around them") {
  for (const std::string tag : {"@random", "@collective", "@selects", "@unknown"}) {
    CHECK(after("recompute{checkpoints=e}",
                "in x; a = f x; b = odd a " + tag +
                    "; c = g b; e = h c; backward; s = seed e; t = d c s; out t") == "seed g' d");
  }
}

TEST_CASE("a clone never reads a buffer that has changed") {
  CHECK(after("recompute{checkpoints=y}",
              "param w; state s; v = view s&; a = sin v; b = g a; y = mul w b; = increment s!; backward; t = "
              "seed y; u = d b t; out u") == "seed g' d");
  CHECK(after("recompute{checkpoints=y}",
              "in x; param w; a = f x w; y = g a; backward; t = seed y; = step w! t; u = d a t; out u") ==
        "seed step d");
}

TEST_CASE("an in-place chain is replayed in fresh storage") {
  CHECK(after("recompute{checkpoints=y}",
              "in x; a = f x; p = peek a; b = relu_ a!&; y = g b p; backward; s = seed y; t = d1 b s; u = d0 "
              "p t; out u") == "seed f' relu_' d1 f' peek' d0");
}

TEST_CASE("the values behind long skip connections are recomputed when that lowers the peak") {
  // Each skip is live at the bottom of the U, and its gradient at the bottom of the backward pass.
  constexpr int kDepth = 36;
  std::string down = "in d0;";
  std::string up = fmt::format("u{0} = turn d{0};", kDepth);
  std::string back_up = "backward; g0 = seed u0~;";
  std::string back_down = fmt::format("e{0} = dturn g{0};", kDepth);
  for (int i = 1; i <= kDepth; ++i) {
    const int level = kDepth + 1 - i;
    down += fmt::format("d{} = down d{} @seconds=1;", i, i - 1);
    up += fmt::format("j{0} = join u{0} d{0} @seconds=1; u{1} = up j{0} @seconds=1;", level, level - 1);
    back_up += fmt::format("g{0} = dup g{1} j{0} @seconds=2;", i, i - 1);
    back_down += fmt::format("e{1} = ddown e{0} g{0} d{1} @seconds=2;", level, level - 1);
  }
  const Program program = parse(down + up + back_up + back_down + "out e0");
  for (const char* pass : {"recompute", "auto-recompute"})
    CHECK(peak_of(rewritten(program, pass)) <= peak_of(program) * 6 / 10);
}

TEST_CASE("an unknown op does not stop the views after it from following their base") {
  CHECK(
      after(
          "recompute{checkpoints=y}",
          "in x; = log x @unknown; a = f x; v = view a&; y = g v; backward; s = seed y; t = d v s; out t") ==
      "seed f' view' d");
}

TEST_CASE("the memory policy recomputes the cheap ops and keeps the dear ones") {
  std::string forward = "in h0;";
  std::string backward;
  for (int i = 0; i < 3; ++i) {
    forward += fmt::format("m{0} = mm h{0} @seconds=100; h{1} = act m{0} @seconds=1;", i, i + 1);
    backward.insert(0, fmt::format("g{0}:1 = d h{0} m{0} g{1} @seconds=200;", i, i + 1));
  }
  const std::string text = forward + "backward; g3:1 = seed h3;" + backward + "out g0";
  CHECK(after("auto-recompute{max_overhead=1%}", text) == "seed act' d act' d d");
  CHECK(after("auto-recompute{max_overhead=0}", text) == "seed d d d");
  CHECK(after("auto-recompute{recomputable_ops=seed,act,absent}", text) == "seed act' d act' d d");
}

TEST_CASE("the fusion policy follows Paddle's rules") {
  const auto fused = [](const std::string& text, const std::string& options = "") {
    return after("auto-recompute{policy=fusion " + options + "}", text);
  };
  const std::string sine =
      "in x; y = sin x @fusible; z = cos y @fusible; backward; g = seed z~; t = mul y g ";
  CHECK(fused(sine + "@fusible; out t") == "seed sin' mul");
  CHECK(fused(sine + "@fusible; out t", "recomputable_ops=cos,mul") == "seed mul");
  CHECK(fused(sine + "@heavy; out t") == "seed mul");  // it has to be in memory for that op anyway
  CHECK(fused(sine + "@heavy; out t", "aggressive") == "seed sin' mul");
  CHECK(fused("in x:500; y = sum x @fusible; backward; g = seed y~; t = mul y g @fusible; out t") ==
        "seed mul");
  // A matmul's operand can be recomputed, unless the matmul lies between it and another of its readers.
  const std::string operand = "in x; y = sin x @fusible; m = mm y @heavy;";
  const std::string gradient = "backward; g = seed m~; t = mul y g @fusible; out t";
  CHECK(fused(operand + gradient) == "seed sin' mul");
  CHECK(fused(operand + "r = add y m @fusible;" + gradient) == "seed mul");
}

TEST_CASE("offload fetches a chosen number of values ahead") {
  const auto brief = [](const std::string& options) {
    std::string text = after("offload{min_size=1 " + options + "}", chain(4));
    for (std::size_t at = 0; (at = text.find("graphopt.to_device")) != std::string::npos;)
      text.replace(at, 18, "fetch");
    for (std::size_t at = 0; (at = text.find("graphopt.")) != std::string::npos;) text.erase(at, 9);
    return text;
  };
  CHECK(brief("prefetch=0") == "seed fetch wait d3 fetch wait d2 fetch wait d1 d0");
  CHECK(brief("prefetch=1") == "seed fetch fetch wait d3 fetch wait d2 wait d1 d0");
  CHECK(brief("prefetch=9") == "seed fetch fetch fetch wait d3 wait d2 wait d1 d0");
  CHECK(brief("values=h4 prefetch=2") == "fetch wait seed d3 d2 d1 d0");
  const Memory memory = gather_stats(rewritten(parse(chain(16)), "offload{min_size=1}"), {}).memory;
  CHECK(std::pair(memory.peak, memory.host_peak) == std::pair<std::int64_t, std::int64_t>(400, 1500));
}

TEST_CASE("offload takes residual links, results of one op, any shapes, and views by their base") {
  const Program program = parse(R"(in x; a:10 b:20 = two x; v:5 = view b&; t:30 = f a; r:40 = add a t v
      backward; s:1 = seed r~; g:1 = d2 a s; h:1 = d1 v t g; k:1 = d0 a h; out k)");
  CHECK(log_of(program, "offload{values=a,v,t}").counts["offloaded_bytes"] == 60);
  CHECK(contains(backward_of(rewritten(program, "offload{values=a,v,t}")),
                 "graphopt.wait view' graphopt.wait d1"));
  CHECK(log_of(program, "offload{values=r,a}").warnings.at(0) ==
        "'r' is not offloaded: the backward pass does not need the value from the forward pass");
}

TEST_CASE("a time limit is spent layer by layer") {
  const Program program = parse(chain(64));
  const Program result = rewritten(program, "auto-recompute{max_overhead=10%}");
  CHECK(cost_of(result, {}).seconds <= 1.1 * cost_of(program, {}).seconds);
  CHECK(peak_of(result) <= peak_of(program) * 8 / 10);
}

TEST_CASE(
    "simplify removes repeats, copies and unused ops, but no clone and nothing that a write could tell "
    "apart") {
  CHECK(
      after(
          "simplify",
          "in x; a = f x; backward; s = seed a; b = f x; c = clone b @copy; z = spare c; g = d c s; out g") ==
      "seed d");
  CHECK(
      after(
          "simplify",
          "state x; a = f x; backward; = add x!; b = f x; c = clone b @copy; = add c!; g = d a b c; out g") ==
      "add f clone add d");
  CHECK(after("simplify", "in x; backward; a = f x; b = f x; out a b") == "f f");
  CHECK(after("recompute,simplify", chain(9)) == after("recompute", chain(9)));
}

TEST_CASE("a hundred thousand ops in stacked diamonds") {
  constexpr int kDiamonds = scaled(20'000);
  std::string text = "in h0;";
  for (int i = 0; i < kDiamonds; ++i)
    text += fmt::format("l{0} = left h{0}; r{0} = right h{0}; h{1} = join l{0} r{0};", i, i + 1);
  text += fmt::format("backward; g{0} = seed h{0};", kDiamonds);
  for (int i = kDiamonds - 1; i >= 0; --i)
    text += fmt::format("t{0} = d l{0} r{0} g{1}; g{0} = d h{0} t{0};", i, i + 1);
  const Program program = parse(text + "out g0");
  const double limit = static_cast<double>(peak_of(program)) / (0.36 * std::sqrt(kDiamonds));
  CHECK(static_cast<double>(peak_of(rewritten(program, "recompute"))) < limit);
  CHECK(static_cast<double>(peak_of(rewritten(program, "auto-recompute"))) < limit);
}

}  // namespace graphopt::testing
