#include "analysis/scopes.hpp"
#include "analysis/selector.hpp"
#include "ir/sizing.hpp"
#include "support/text.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {

TEST_CASE("storage is freed after its last reader, and outputs stay") {
  CHECK(peak_of(parse("in x:1000; a:10 = f x; b:20 = f a; c:40 = f b; out c")) == 60);
  CHECK(peak_of(parse("in x:1000; a:10 = f x; b:20 = f a; c:40 = f b; out a c")) == 70);
  CHECK(peak_of(parse("in x; a:10 unused:500 = f x; b:20 = f a; out b")) == 510);
}

TEST_CASE("a view holds its base, and a use for shape alone holds nothing") {
  CHECK(peak_of(parse("in x; a = f x; v:1 = view a&; b:30 = f x; c:1 = f v b; out c")) == 131);
  CHECK(peak_of(parse("in x; a = f x; b:30 = f x; c:1 = f a~ b; out c")) == 100);
  CHECK(peak_of(parse("in x; a = f x; b = f_ a!&; c = f_ b!&; out c")) == 100);
}

TEST_CASE("the peak is split by who made it, and inputs are apart") {
  const Memory memory = gather_stats(parse(R"(in x:7; param w:11; state m:13
      a = f x w; backward; dw:11 t:5 = d a; dx:3 = d a t; update; = step w! dw m!; out a)"),
                                     {})
                            .memory;
  CHECK(std::tuple(memory.activations, memory.gradients, memory.temporaries) == std::tuple(100, 11, 8));
  CHECK(std::tuple(memory.data, memory.parameters, memory.state, memory.peak) == std::tuple(7, 11, 13, 119));
}

TEST_CASE("an op costs the slower of its arithmetic and its traffic") {
  Program program = parse("in x:600; a:400 = f x; v = view a&; b = f v @seconds=7; out b");
  const Device device{.flops_per_second = 10, .bytes_per_second = 100};
  CHECK(cost_of(program, device).seconds == 10 + 0 + 7);
  program.ops[0].facts.flops = 250;
  CHECK(cost_of(program, device).seconds == 25 + 0 + 7);
}

TEST_CASE("dimensions follow their formulas") {
  Program program = parse("in x:n y:n+1; a:2*n*m-1 = f x y; out a");
  CHECK(program.unbound == std::vector<std::string>{"m", "n"});
  program.bindings = {{"n", 8}, {"m", 3}};
  bind_sizes(program);
  CHECK(std::tuple(program.bytes_of(0), program.bytes_of(1), program.bytes_of(2)) == std::tuple(8, 9, 47));
  program.bindings["n"] = std::int64_t{1} << 62;
  CHECK(contains(error_of([&] { bind_sizes(program); }), "larger than"));
}

TEST_CASE("selectors pick by name, op type and scope") {
  const Program program = parse(R"(in x
      a = aten.mm.default x @scope=net.h.0.fc; b c = aten.split.Tensor a @scope=net.h.0
      d = aten.mm.default c @scope=net.h.1.fc; e = relu d @scope=net.h.1; f = relu e @scope=net.head; out f)");
  const auto results = [&](const std::string& selector) {
    std::vector<std::string> names;
    for (const ValueId value : select(program, selector, program.op_count()).results)
      names.push_back(program.label(value));
    return join(names, " ");
  };
  CHECK(results("d") == "d");
  CHECK(results("name:[ab]") == "a b");
  CHECK(results("mm") == "a d");
  CHECK(results("op:aten.split*") == "b");
  CHECK(results("h.?") == "b c e");
  CHECK(results("scope:fc") == "a d");
  CHECK(contains(error_of([&] { results("scope:/fc"); }), "'scope:/fc' matches no"));
  CHECK(contains(error_of([&] { results("op:d"); }), "matches no"));
}

TEST_CASE("layers are the finest blocks that cover the repeated part") {
  const Program program = parse(R"(in x; s = f x @scope=Net/Stem
      a = f s @scope=Net/Stage/Block/Conv;     b = f a @scope=Net/Stage/Block
      c = f b @scope=Net/Stage/Block_1/Conv;   d = f c @scope=Net/Stage/Block_1
      e = f d @scope=Net/Stage_1/Block/Conv;   g = f e @scope=Net/Stage_1/Block; out g)");
  CHECK(find_layers(program, program.op_count()) == std::vector<OpRange>{{1, 3}, {3, 5}, {5, 7}});
}

TEST_CASE("facts that do not fit their op are rejected") {
  CHECK(contains(error_of([] { parse("in x; = f x&; out x"); }),
                 "op 0 (f): the op's 'views' fact names result 0"));
  CHECK(contains(error_of([] { parse("in x; a = f x~!; out a"); }), "shape only, yet is written"));
  CHECK(
      contains(error_of([] { parse("in x; a = f x @optimizer; out a"); }), "'update' fact names operand 1"));
}

}  // namespace graphopt::testing
