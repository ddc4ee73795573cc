// One libFuzzer program for all the parsers; GRAPHOPT_FUZZ names which. Anything but an Error is a fault.

#include <array>
#include <cstdlib>
#include <map>

#include "analysis/selector.hpp"
#include "diff/diff.hpp"
#include "formats/formats.hpp"
#include "frameworks/prepare.hpp"
#include "pipeline/pipeline.hpp"
#include "report/report.hpp"
#include "runtime/inputs.hpp"
#include "support/error.hpp"

namespace graphopt {
namespace {

Program load(std::string text) {
  Program program = read_program(std::move(text));
  prepare(program);
  return program;
}

template <typename Work>
void attempt(const Work& work) {
  try {
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
}

// The arena is one block, in which the sanitizer would not see a kernel stray, so each buffer gets its own.
void execute(const Program& program) {
  constexpr std::int64_t kMostBytes = 1 << 18;
  if (std::ranges::any_of(program.values,
                          [&](const Value& value) { return program.types.bytes(value.sized) > kMostBytes; }))
    return;
  runtime::Executable executable = runtime::compile(program);
  if (std::ranges::any_of(executable.buffers,
                          [](const kernels::Buffer& buffer) { return buffer.bytes > 8 * kMostBytes; }))
    return;
  std::vector<std::string> memory;
  for (const kernels::Buffer& buffer : executable.buffers)
    memory.push_back(
        buffer.contents.empty()
            ? std::string(static_cast<std::size_t>(std::max<std::int64_t>(buffer.bytes, 16)), '\0')
            : buffer.contents + std::string(buffer.bytes < 16 ? 16 : 0, '\0'));
  static const std::unique_ptr<runtime::Backend> kBackend = runtime::make_cpu_backend();
  for (kernels::Kernel& kernel : executable.kernels) {
    for (kernels::View& view : kernel.views) view.data = memory[view.buffer].data();
    if (kBackend->prepare(kernel) > 64 * kMostBytes) break;
    kBackend->launch(kernel);
  }
  kBackend->finish();
}

void try_program(const std::string& text) {
  const Program program = load(text);
  program_text(program);
  try {
    if (write_program(load(write_program(program))) != write_program(program)) std::abort();
  } catch (const Error&) {
    std::abort();  // what was read and written must be read again
  }
  attempt([&] { execute(program); });
  const std::array pipelines{"recompute,offload{min_size=1}",
                             "auto-recompute,split",
                             "cse,dce,remove-asserts",
                             "dgc{min_elements=1 nranks=2}",
                             "backward{train},optimizer{kind=adamw}",
                             "split{inference}",
                             "simplify,recompute{every=1 dropout=seed}"};
  Program rewritten = program;
  run_pipeline(rewritten, parse_pipeline(pipelines.at(text.size() % pipelines.size())), {});
  diff::diff(program, rewritten);
}

const Program& sample() {
  static const Program kSample = load(read_file(GRAPHOPT_TESTDATA "/paddle/mlp.json"));
  return kSample;
}

void try_pipeline(const std::string& text) {
  const std::vector<Stage> stages = parse_pipeline(text);
  Program program = sample();
  // A search takes as long as it is told to.
  if (stages.size() < 4 && text.find("effort") == std::string::npos) run_pipeline(program, stages, {});
}

void try_tensors(const std::string& text) {
  attempt([&] { read_profile(text); });
  for (const auto& [name, tensor] : read_tensors(text, "x")) {
    if (std::ssize(tensor.bytes) != tensor.type.bytes()) std::abort();
  }
}

}  // namespace
}  // namespace graphopt

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graphopt;
  static const std::map<std::string, void (*)(const std::string&)> kTargets{
      {"graphopt", try_program},
      {"pir", try_program},
      {"tensors", try_tensors},
      {"pipeline", try_pipeline},
      {"selector", [](const std::string& text) { select_inputs(sample(), {text}); }}};
  static const char* const kName = std::getenv("GRAPHOPT_FUZZ");
  attempt([&] {
    kTargets.at(kName == nullptr ? "graphopt" : kName)({reinterpret_cast<const char*>(data), size});
  });
  return 0;
}
