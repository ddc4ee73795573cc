#include "formats/formats.hpp"
#include "frameworks/prepare.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {
namespace {

check::Proof prove(const std::string& a, const std::string& b) { return check::prove(parse(a), parse(b)); }

bool proved(const std::string& a, const std::string& b) {
  return prove(a, b).verdict == check::Verdict::Proved;
}

std::string divergence(const std::string& a, const std::string& b) {
  const check::Proof proof = prove(a, b);
  return proof.verdict == check::Verdict::Different ? proof.divergence : "not different";
}

}  // namespace

TEST_CASE("renaming, reordering and repeating pure ops changes nothing") {
  CHECK(proved("in x y; a = f x; b = g y; c = sub a b; out c",
               "in x y; q = g y; p = f x; again = f x; r = sub again q; out r"));
}

TEST_CASE("a swapped operand is the first divergence, however far it spreads") {
  CHECK(divergence("in x y; a = f x; c = sub a y; d = g c; out d",
                   "in x y; a = f x; c = sub y a; d = g c; out d") ==
        "op 1 (sub) of B takes as operand 0 input 'y' of type u8[100], where op 1 (sub) of A has a from op 0 "
        "(f)");
}

TEST_CASE("another op, type or interface is different") {
  CHECK(contains(divergence("in x; a = f x; out a", "in x; a = g x; out a"), "the op is a different one"));
  CHECK(contains(divergence("in x; a = f x; out a", "in x; a:4 = f x; out a"), "result types"));
  CHECK(contains(divergence("in x; a = f x; out a", "in x; a = f x; out a x"), "A has no output 1"));
  CHECK(contains(divergence("in x; out x", "in x:4; out x"), "and B input 'x' of type u8[4]"));
}

TEST_CASE("random draws can be neither repeated, swapped, added nor declared away") {
  const std::string original = "in x; a m = drop x @random; b = g a; c = d m b; out c";
  CHECK(contains(
      divergence(original, "in x; a m = drop x @random; b = g a; a2 m2 = drop x @random; c = d m2 b; out c"),
      "op 2 (drop) of B draws from the state left by op 0 (drop)"));
  CHECK_FALSE(proved(original, original + "; spare = drop x @random"));
  CHECK_FALSE(proved(original, "in x; a m = drop x; b = g a; c = d m b; out c"));
  CHECK_FALSE(proved("in x y; a = r x @random; b = r y @random; out a b",
                     "in x y; b = r y @random; a = r x @random; out a b"));
}

TEST_CASE("a draw can be replayed from the state saved just before it, and from no other") {
  const std::string draw = "a = drop x @random @replayable;";
  const std::string save = "s = graphopt.save_generator;";
  const std::string replay = "b = drop x s @random @replayable @generator=1; g = d b; out g";
  CHECK(proved("in x;" + draw + "g = d a; out g", "in x;" + save + draw + replay));
  CHECK_FALSE(proved("in x;" + draw + "g = d a; out g", "in x;" + draw + save + replay));
}

TEST_CASE("collectives keep their number and order") {
  const std::string original = "in x y; a = gather x @collective; b = gather y @collective; out a b";
  CHECK_FALSE(proved(original, original + "; again = gather x @collective"));
  CHECK_FALSE(proved(original, "in x y; b = gather y @collective; a = gather x @collective; out a b"));
}

TEST_CASE("statistics must be updated once") {
  const std::string start = "in x; state mean; a = norm x mean+; backward;";
  const check::Proof twice = prove(start + "g = d a; out g", start + "b = norm x mean+; g = d b; out g");
  CHECK(twice.different_states == std::vector<std::string>{"mean"});
  CHECK(twice.different_outputs.empty());
  CHECK(proved(start + "g = d a; out g", start + "c = graphopt.copy mean; b = norm x c+; g = d b; out g"));
}

TEST_CASE("a read after a write sees the write, through any view") {
  const std::string start = "state s; v = view s&; a = sin v; = increment s!;";
  CHECK(contains(divergence(start + "g = d a; out g", start + "b = sin v; g = d b; out g"),
                 "v after op 2 (increment) has overwritten it"));
  CHECK_FALSE(proved("in x; a = f x; v = view a&; = zero v!; out a",
                     "in x; a = f x; c = graphopt.copy a; v = view c&; = zero v!; out a"));
}

TEST_CASE("a host copy must come back before it is used") {
  const std::string original = "in x; a = f x; g = d a; out g";
  CHECK(proved(original, "in x; a = f x; h = graphopt.to_host a; b = graphopt.to_device h; g = d b; out g"));
  CHECK(contains(divergence(original, "in x; a = f x; h = graphopt.to_host a; g = d h; out g"),
                 "h, which is in host memory"));
}

TEST_CASE("what hangs on an undeclared op is unknown") {
  CHECK(prove("in x; a = f x; b = g a; c = custom a @unknown; out b c",
              "in x; a = f x; c = custom a @unknown; b = g a; out b c")
            .verdict == check::Verdict::Unknown);
}

TEST_CASE("only the updates may differ, and they must rest on the right gradients") {
  const std::string forward =
      "in x; param v w; state mean; h = f x v mean+; loss = f h w; out loss; backward;";
  const std::string backward = "dh dw = d h w loss; dv = d x dh; update;";
  const std::string original = forward + backward + "= sgd v! dv @optimizer; = sgd w! dw @optimizer";
  const auto only_updates_differ = [&](const std::string& changed) {
    return prove(original, changed).only_updates_differ;
  };
  const std::string rest = "; = sgd w! dw @optimizer";
  CHECK(
      only_updates_differ(forward + backward + "state r; top = topk dv r!; = sgd v! top @optimizer" + rest));
  CHECK_FALSE(only_updates_differ(forward + backward + "top = topk dw; = sgd v! top @optimizer" + rest));
  CHECK_FALSE(only_updates_differ(forward + backward +
                                  "wrong = d dh x; top = topk dv wrong; = sgd v! top @optimizer" + rest));
  CHECK_FALSE(only_updates_differ(forward + backward + "= zero mean!; = sgd v! dv @optimizer" + rest));
  CHECK_FALSE(only_updates_differ(forward + backward + rest));
}

TEST_CASE("a rewrite must scale as the all-reduce did, even within the update") {
  const auto step = [](std::string_view exchange, std::string_view after) {
    Program program = read_program(fmt::format(
        R"({{"format": "graphopt", "version": 1, "outputs": ["y"],
        "inputs": [{{"name": "x", "type": "f32[4]"}}, {{"name": "w", "type": "f32[4]", "kind": "parameter"}}],
        "ops": [{{"op": "f", "in": ["x", "w"], "out": [{{"name": "y", "type": "f32[4]"}}], "facts": {{"pure": true}}}},
        {{"op": "d", "in": ["x"], "out": [{{"name": "g", "type": "f32[4]"}}], "facts": {{"pure": true}}, "phase": "backward"}},
        {{{}, "in": ["g"], "out": [{{"name": "own", "type": "f32[4]"}}], "phase": "update"}},
        {{{}, "in": ["own"], "out": [{{"name": "applied", "type": "f32[4]"}}], "phase": "update"}},
        {{"op": "sgd", "in": ["w", "applied"], "facts": {{"pure": true, "writes": [0], "update": {{"parameter": 0, "gradient": 1}}}}}}]}})",
        exchange, after));
    prepare(program);
    return program;
  };
  const Program original = step(R"("op": "graphopt.all_reduce.default", "facts": {"collective": true})",
                                R"("op": "clip", "facts": {"pure": true})");
  for (const int factor : {1, 3, 4}) {
    const Program local = step(
        fmt::format(R"("op": "aten.mul.Scalar", "attrs": {{"other": {}}}, "facts": {{"pure": true}})",
                    factor),
        R"("op": "graphopt.all_gather.default", "attrs": {"group_size": 4}, "facts": {"collective": true})");
    CHECK(check::prove(original, local).only_updates_differ);
    CHECK(check::prove(original, local, false, true).only_updates_differ == (factor == 4));
  }
}

}  // namespace graphopt::testing
