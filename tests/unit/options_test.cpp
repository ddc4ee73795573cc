#include "dgc/dgc.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {

TEST_CASE("pipelines are spelt as in mlir-opt") {
  const auto stages = parse_pipeline(
      R"( recompute{checkpoints="a b,c",x[0,1] fences=false} , dgc{ rampup-step=8 sparsity=0.75,99.9% })");
  REQUIRE(stages.size() == 2);
  CHECK(stages[0].options.list("checkpoints") == std::vector<std::string>{"a b,c", "x[0,1]"});
  CHECK_FALSE(stages[0].options.flag("fences"));
  CHECK(stages[1].options.count("rampup_step") == 8);
  CHECK(entries_sent(1'000'000, stages[1].options.numbers("sparsity").at(1)) == 1000);
  CHECK(stages[1].options.count("min_elements") == 16384);
}

TEST_CASE("sizes are read as people type them") {
  const auto bytes = [](const std::string& text) {
    return parse_pipeline("offload{min_size=" + text + "}")[0].options.bytes("min_size");
  };
  CHECK(bytes("4096") == 4096);
  CHECK(bytes("1.5KiB") == 1536);
  CHECK(bytes("'8 GB'") == 8'000'000'000);
  CHECK(bytes("8g") == std::int64_t{8} << 30);
}

TEST_CASE("a malformed pipeline says what is wrong") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"recompute,", "there is no pass ''"},
      {"recompute{every=2", "lacks a closing }"},
      {"recompute}", "closes nothing"},
      {"recompute{}dgc", "a comma is missing"},
      {"recompute{evry=2}", "recompute: there is no option 'evry'; the pass has checkpoints"},
      {"recompute{every}", "a value is missing; write every=N"},
      {"recompute{every=2x}", "'2x' is not a whole number"},
      {"recompute{every=2 every=3}", "given twice"},
      {"recompute{every=2,sr=1}", "separated by spaces"},
      {"recompute{dropout=keep}", "not one of mask|seed"},
      {"offload{min_size=4XB}", "not a size"},
      {"dgc{sparsity=nan}", "not a number"}};
  for (const auto& entry : cases) {
    const std::string message = error_of([&] { parse_pipeline(entry.first); });
    INFO(message);
    CHECK(contains(message, entry.second));
  }
}

TEST_CASE("DGC's counts are exact") {
  CHECK(entries_sent(1'000'000, 0.999) == 1000);
  CHECK(entries_sent(10, 0.999) == 1);
  CHECK(entries_sent(10, 1) == 1);
  CHECK(entries_sent(std::int64_t{1} << 50, 0.75) == std::int64_t{1} << 48);
}

}  // namespace graphopt::testing
