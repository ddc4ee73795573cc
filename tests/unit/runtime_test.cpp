// The executor's waits, the arena, and the kernel bodies that otherwise only a GPU would run.

#include <random>

#include "formats/formats.hpp"
#include "frameworks/prepare.hpp"
#include "kernels/bodies.hpp"
#include "runtime/buffer_assignment.hpp"
#include "runtime/comparison.hpp"
#include "support/text.hpp"
#include "testing.hpp"

namespace graphopt::testing {
namespace {

using namespace runtime;
using kernels::Index;
using kernels::View;

// `a` goes to the host and comes back, and other values take its memory meanwhile.
Program round_trip() {
  std::string ops;
  const auto add = [&](std::string_view op, std::string_view operands, std::string_view result) {
    ops += fmt::format(
        R"({}{{"op": "{}", "in": [{}], "out": [{{"name": "{}", "type": "f32[256]"}}], "facts": {{"pure": true}}}})",
        ops.empty() ? "" : ",", op, operands, result);
  };
  add("aten.sin.default", R"("x")", "a");
  add("graphopt.to_host", R"("a")", "away");
  add("aten.cos.default", R"("a")", "b");
  add("aten.exp.default", R"("b")", "c");
  add("aten.sin.default", R"("c")", "d");
  add("graphopt.to_device", R"("away")", "back");
  add("aten.mul.Tensor", R"("d", "back")", "y");
  Program program = read_program(fmt::format(
      R"({{"format": "graphopt", "version": 1, "inputs": [{{"name": "x", "type": "f32[256]"}}], "ops": [{}], "outputs": ["y"]}})",
      ops));
  prepare(program);
  return program;
}

std::string result_of(const Program& program, const Executable& executable, Delays delays) {
  Executor machine(program, executable, make_cpu_backend(delays));
  Tensors inputs;
  make_up_inputs(program, executable, 0, inputs);
  load_inputs(program, inputs, machine);
  machine.step({.poisons = true});
  return read_results(program, machine)[0].second.bytes;
}

TEST_CASE("every wait between the queues is needed, and together they are enough") {
  const Program program = round_trip();
  const Executable whole = compile(program);
  const std::string expected = result_of(program, whole, {});
  const auto survives_delays = [&](const Executable& executable) {
    return result_of(program, executable, {.compute_microseconds = 20'000}) == expected &&
           result_of(program, executable, {.copy_microseconds = 100'000}) == expected;
  };
  CHECK(survives_delays(whole));
  int waits = 0;
  for (std::size_t i = 0; i < whole.commands.size(); ++i) {
    if (whole.commands[i].kind != Command::Kind::Wait) continue;
    Executable lacking = whole;
    lacking.commands.erase(lacking.commands.begin() + static_cast<std::ptrdiff_t>(i));
    CAPTURE(i);
    CHECK_FALSE(survives_delays(lacking));
    ++waits;
  }
  CHECK(waits == 4);
}

TEST_CASE("compute goes on while a copy runs") {
  const Executable executable = compile(round_trip());
  const auto position = [&](Command::Kind kind, OpId op) {
    return std::ranges::find_if(executable.commands, [&](const Command& command) {
      return command.kind == kind && command.op == op && command.queue == Queue::Compute;
    });
  };
  CHECK(position(Command::Kind::Launch, 2) < position(Command::Kind::Wait, 2));
  CHECK(position(Command::Kind::Wait, 1) == executable.commands.end());
}

TEST_CASE("buffers that are live together never overlap") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<BufferInterval> intervals;
    for (int i = 0; i < 40; ++i) {
      const std::uint32_t first = random() % 30;
      intervals.push_back({static_cast<std::int64_t>(1 + random() % 100), first,
                           static_cast<std::uint32_t>(first + random() % 10)});
    }
    const std::int64_t top = lay_out_arena(intervals);
    for (const BufferInterval& a : intervals) {
      const auto meets = [&](const BufferInterval& b) {
        return a.first <= b.last && b.first <= a.last && a.offset < b.offset + b.bytes &&
               b.offset < a.offset + a.bytes;
      };
      REQUIRE(std::ranges::count_if(intervals, meets) == 1);
      REQUIRE(a.offset + a.bytes <= top);
    }
  }
}

template <typename T>
void run_as_a_gpu_would(const kernels::Map& map, const View* views) {
  if (map.reduction == kernels::Reduction::None) {
    for (Index item = 0; item < views[0].elements(); ++item) kernels::map_element<T>(map, views, item);
    return;
  }
  constexpr Index kThreads = 7;
  for (Index result = 0; result < kernels::count_of_reduction(views[0], false); ++result) {
    std::array<std::array<kernels::Total<T>, kernels::kMostOutputs>, kThreads> totals{};
    for (Index thread = 0; thread < kThreads; ++thread)
      kernels::reduce_terms<T>(map, views, result, thread, kThreads, totals.at(thread).data());
    for (int output = 0; output < map.outputs; ++output) {
      auto total = kernels::identity_of<kernels::Total<T>>(map.reduction);
      for (const auto& of_thread : totals)
        total = kernels::combine(map.reduction, total, of_thread.at(output));
      kernels::store_total(map, views[output], kernels::locate_term(views[output], views[0], result, 0),
                           total);
    }
  }
}

/// The CPU, except that maps go element by element through a GPU thread's code.
class GpuLikeBackend final : public Backend {
 public:
  [[nodiscard]] std::string description() const override { return "gpu-like"; }
  std::size_t prepare(const kernels::Kernel& kernel) override { return cpu_->prepare(kernel); }
  std::byte* allocate(std::size_t bytes, bool on_host) override { return cpu_->allocate(bytes, on_host); }
  void upload(std::byte* to, const char* from, std::size_t bytes) override { cpu_->upload(to, from, bytes); }
  void download(char* to, const std::byte* from, std::size_t bytes) override {
    cpu_->download(to, from, bytes);
  }
  void fill(std::byte* to, std::byte value, std::size_t bytes) override { cpu_->fill(to, value, bytes); }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { cpu_->copy(to, from, bytes); }
  void record(Queue queue, EventId event) override { cpu_->record(queue, event); }
  void wait(Queue queue, EventId event) override { cpu_->wait(queue, event); }
  void finish() override { cpu_->finish(); }
  [[nodiscard]] double seconds_between(EventId first, EventId second) const override {
    return cpu_->seconds_between(first, second);
  }

  void launch(const kernels::Kernel& kernel) override {
    const auto* map = std::get_if<kernels::Map>(&kernel.parameters);
    if (map == nullptr) return cpu_->launch(kernel);
    cpu_->finish();
    if (map->precision == Element::F32) return run_as_a_gpu_would<float>(*map, kernel.views.data());
    (map->precision == Element::F64 ? run_as_a_gpu_would<double>
                                    : run_as_a_gpu_would<Index>)(*map, kernel.views.data());
  }

 private:
  std::unique_ptr<Backend> cpu_ = make_cpu_backend();
};

TEST_CASE("a GPU thread's way through a map gives what the CPU's does") {
  const auto op = [](std::string_view name, std::string_view operands, std::string_view attributes,
                     std::initializer_list<std::string_view> results) {
    std::vector<std::string> values;
    for (const std::string_view result : results)
      values.push_back(
          fmt::format(R"({{"name": "{}", "type": "{}"}})", result.substr(0, 1), result.substr(2)));
    return fmt::format(
        R"({{"op": "aten.{}", "in": [{}], "attrs": {{{}}}, "out": [{}], "facts": {{"pure": true}}}})", name,
        operands, attributes, join(values, ","));
  };
  const std::vector ops{op("permute.default", R"("x")", R"("dims": [2, 0, 1])", {"a f32[11,3,20]"}),
                        op("_softmax.default", R"("a")", R"("dim": 1)", {"b f32[11,3,20]"}),
                        op("native_layer_norm.default", R"("b", "w", "w")", R"("eps": 1e-5)",
                           {"c f32[11,3,20]", "m f32[11,3,1]", "r f32[11,3,1]"}),
                        op("native_layer_norm_backward.default", R"("a", "b", "m", "r", "w", "w")", "",
                           {"d f32[11,3,20]", "e f32[20]", "f f32[20]"}),
                        op("mean.dim", R"("x")", R"("dim": [0, 2])", {"g f32[20]"}),
                        op("gt.Scalar", R"("a")", R"("other": 0)", {"h bool[11,3,20]"}),
                        op("sum.dim_IntList", R"("h")", R"("dim": [0])", {"i i64[3,20]"}),
                        op("mul.Tensor", R"("i", "w")", "", {"j f32[3,20]"}),
                        op("gelu.default", R"("y")", "", {"k bf16[40]"})};
  Program program = read_program(fmt::format(
      R"({{"format": "graphopt", "version": 1, "ops": [{}], "outputs": ["c", "d", "e", "f", "g", "i", "j", "k"], "inputs": [
          {{"name": "x", "type": "f32[3,20,11]"}}, {{"name": "w", "type": "f32[20]"}}, {{"name": "y", "type": "bf16[40]"}}]}})",
      join(ops, ",")));
  prepare(program);
  const auto results_on = [&](std::unique_ptr<Backend> backend) {
    Executor machine(program, compile(program), std::move(backend));
    Tensors inputs;
    make_up_inputs(program, machine.executable(), 0, inputs);
    load_inputs(program, inputs, machine);
    machine.step();
    return read_results(program, machine);
  };
  const NamedTensors on_gpu = results_on(std::make_unique<GpuLikeBackend>());
  const Comparison comparison = compare(results_on(make_cpu_backend()), {on_gpu.begin(), on_gpu.end()}, 1e-6);
  CHECK(comparison.compared == 9);
  CHECK(comparison.first_difference.empty());
  CHECK(comparison.not_finite.empty());
}

TEST_CASE("half precision rounds to the nearest, and to even on a tie") {
  CHECK(kernels::Float16(1 + 0x1p-11F).bits == 0x3c00);
  CHECK(kernels::Float16(1 + 0x3p-11F).bits == 0x3c02);
  CHECK(kernels::Float16(65519.0F).bits == 0x7bff);
  CHECK(kernels::Float16(65520.0F).bits == 0x7c00);
  CHECK(kernels::Float16(-0x1p-24F).bits == 0x8001);
  CHECK(static_cast<float>(kernels::Float16(0x3p-24F)) == 0x3p-24F);
  CHECK(kernels::BFloat16(1 + 0x1p-8F).bits == 0x3f80);
  CHECK(kernels::BFloat16(1 + 0x3p-8F).bits == 0x3f82);
  CHECK(std::isnan(static_cast<float>(kernels::BFloat16(NAN))));
}

TEST_CASE("random draws are even, and streams are unrelated") {
  constexpr Index kCount = 100'000;
  double sum = 0;
  double products = 0;
  for (Index i = 0; i < kCount; ++i) {
    const double first = kernels::uniform(kernels::scramble(1), i) - 0.5;
    sum += first;
    products += first * (kernels::uniform(kernels::scramble(2), i) - 0.5);
  }
  CHECK(std::abs(sum / kCount) < 0.003);  // three standard errors
  CHECK(std::abs(products / kCount) < 0.0008);
}

TEST_CASE("tensors whose norms overflow are not taken to be within a tolerance") {
  const auto scalar = [](double value) {
    Tensor tensor{Type::tensor(Element::F64, {}), std::string(sizeof value, '\0')};
    kernels::store(view_of(tensor), 0, value);
    return tensor;
  };
  CHECK(compare({{"x", scalar(1e200)}}, {{"x", scalar(-1e200)}}, 1e-4).different.size() == 1);
  CHECK(compare({{"x", scalar(1e200)}}, {{"x", scalar(1e200)}}, 1e-4).different.empty());
}

}  // namespace
}  // namespace graphopt::testing
