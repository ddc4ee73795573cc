#include <set>

#include "formats/files.hpp"
#include "frameworks/framework.hpp"
#include "frameworks/tile_cuts.hpp"
#include "ir/extent.hpp"
#include "support/text.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {

TEST_CASE("formulas divide, round down and nest") {
  const Bindings bindings{{"n", 10}};
  CHECK(evaluate("(n+3)/4", bindings) == 3);
  CHECK(evaluate("2*((n+1)/4)-1", bindings) == 3);
  CHECK(evaluate("m/2", bindings) == std::nullopt);
  for (const char* formula : {"n/0", "n/n", "(n", "n)", "n/"})
    CHECK(contains(error_of([&] { evaluate(formula, bindings); }), "is not a number"));
}

TEST_CASE("the parts of a dynamic length add up to it, and the longer come first") {
  for (std::int64_t size = 0; size < 20; ++size) {
    std::int64_t total = 0;
    for (std::int64_t i = 0; i < 6; ++i) {
      const std::int64_t length =
          evaluate(part_length({1, {"n"}}, i, 6).formula(), {{"n", size}}).value_or(-1);
      CHECK(length == size / 6 + (i < size % 6 ? 1 : 0));
      total += length;
    }
    CHECK(total == size);
  }
}

// The tests that hold the rules to the frameworks take their list of ops from the manual.
TEST_CASE("the manual lists the ops that have a tiling rule") {
  const std::string manual = read_file(GRAPHOPT_DOCS "/tiling.md");
  for (const Dialect dialect : {Dialect::Aten, Dialect::Paddle}) {
    const OpTable& ops = framework_of({.dialect = dialect}).ops;
    std::set<std::string> names;
    for (const std::string& full_name : ops.tileable()) {
      const std::string_view name = brief_op_name(full_name);
      if (!name.ends_with("_grad") && !name.ends_with('_') && !full_name.starts_with("builtin"))
        names.emplace(name);
    }
    const std::string_view heading = dialect == Dialect::Aten ? "In PyTorch:\n\n" : "In Paddle:\n\n";
    REQUIRE(contains(manual, heading));
    std::string_view text = std::string_view(manual).substr(manual.find(heading) + heading.size());
    std::vector<std::string> listed;
    for (const std::string_view word : split(text.substr(0, text.find("\n\n")), ' ')) {
      if (!trim(word).empty()) listed.emplace_back(trim(word));
    }
    CHECK(join(listed, " ") == join({names.begin(), names.end()}, " "));
  }
}

}  // namespace graphopt::testing
