// What a real card adds to a plan: waits for transfers, the allocator, and ranks that share it.

#include "analysis/allowance.hpp"
#include "frameworks/prepare.hpp"
#include "runtime/relayed_ranks.hpp"
#include "testing.hpp"

namespace graphopt::testing {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

TEST_CASE("the proof needs every wait, and in time") {
  const Program original = parse(chain(6));
  for (const char* pipeline : {"offload{min_size=1}", "offload{min_size=1 prefetch=3},recompute,cse,dce",
                               "offload{values=h1},fit{budget=min host_memory=1k}"}) {
    const Program offloaded = rewritten(original, pipeline);
    const auto is_wait = [](const Op& op) { return op.facts.kind == OpKind::Wait; };
    const auto is_transfer = [](const Op& op) { return op.facts.is_transfer(); };
    REQUIRE(std::ranges::count_if(offloaded.ops, is_wait) >= 2);
    CHECK(std::ranges::count_if(offloaded.ops, is_wait) == std::ranges::count_if(offloaded.ops, is_transfer));
    for (OpId id = 0; id < offloaded.op_count(); ++id) {
      if (!is_wait(offloaded.ops[id])) continue;
      Program without = offloaded;
      without.ops.erase(without.ops.begin() + id);
      CHECK(contains(check::prove(original, without).divergence, "wait"));
    }
  }
}

TEST_CASE("a value is not overwritten while it is copied") {
  const auto verdict = [](const std::string& middle) {
    Program program = parse("in x; a = f x; h = graphopt.to_host a; " + middle + "; out x");
    program.ops[1].attributes.push_back({"overlap", true});
    prepare(program);
    return check::prove(program, program).verdict;
  };
  CHECK(verdict("b = read a; = graphopt.wait a; = write a!") == check::Verdict::Proved);
  CHECK(verdict("b = read a; = write a!; = graphopt.wait a") == check::Verdict::Different);
}

TEST_CASE("offload holds values while they are copied, if there is room below the peak") {
  const Program program = parse(R"(in x; a = f x @seconds=1; b:1 = g a @seconds=1; c:1 = h b @seconds=1
      backward; s:1000 = seed c~; t:1 = e c s; u:1 = d a t; out u)");
  const auto forward_of = [&](double bytes_per_second) {
    Program result = program;
    run_pipeline(result, parse_pipeline("offload{values=a prefetch=0}"),
                 {{.link_bytes_per_second = bytes_per_second}});
    return result.ops[2].name + ' ' + result.ops[3].name + ' ' + result.ops[4].name;
  };
  CHECK(forward_of(1000) == "g graphopt.wait h");
  CHECK(forward_of(60) == "g h graphopt.wait");
}

TEST_CASE("a lasting value in a split block makes the allocator reserve another") {
  const auto reserved = [](const std::string& ops) { return simulate_reserved_bytes(parse(ops)) / kMiB; };
  const auto mebibytes = [](std::int64_t count) { return std::to_string(count * kMiB); };
  const std::string large = "a:" + mebibytes(100) + " = f; t:1 = g a; ";  // t takes a small segment of 2 MiB
  CHECK(reserved(large + "b:" + mebibytes(100) + " = f t; out b") == 102);
  CHECK(reserved(large + "k:" + mebibytes(12) + " = f t; b:" + mebibytes(100) + " = f k; out k b") == 202);
  CHECK(reserved("a:" + mebibytes(3) + " = f; b:" + mebibytes(9) + " = f a; out b") == 20);
}

/// Rank 0 of two, where the other always has the same.
class Twins final : public runtime::Ranks {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 2; }
  [[nodiscard]] double timeout_seconds() const override { return 1; }
  void sum(std::byte* to, const std::byte* from, std::size_t count, Element /*element*/) override {
    for (std::size_t i = 0; i < count; ++i)
      reinterpret_cast<float*>(to)[i] = 2 * reinterpret_cast<const float*>(from)[i];
  }
  void gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    std::copy_n(from, bytes, std::copy_n(from, bytes, to));
  }
};

TEST_CASE("ranks that share a card exchange by way of the host") {
  Twins hosts;
  const auto device = runtime::make_cpu_backend();
  runtime::RelayedRanks ranks(hosts, *device);
  const std::vector<float> own{1, 2};
  std::vector<float> result(4);
  auto* to = reinterpret_cast<std::byte*>(result.data());
  ranks.sum(to, reinterpret_cast<const std::byte*>(own.data()), 2, Element::F32);
  CHECK(result == std::vector<float>{2, 4, 0, 0});
  ranks.gather(to, reinterpret_cast<const std::byte*>(own.data()), 8);
  CHECK(result == std::vector<float>{1, 2, 1, 2});
}

}  // namespace
}  // namespace graphopt::testing
