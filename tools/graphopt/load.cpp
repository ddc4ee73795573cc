#include <filesystem>

#include <spdlog/spdlog.h>

#include "formats/files.hpp"
#include "formats/formats.hpp"
#include "frameworks/prepare.hpp"
#include "ir/sizing.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "tools/graphopt/commands.hpp"

namespace graphopt::cli {
namespace {

Bindings parse_bindings(const std::vector<std::string>& dims) {
  Bindings bindings;
  for (const std::string& dim : dims) {
    const std::size_t equals = dim.rfind('=');
    const auto size = equals == std::string::npos ? std::nullopt : parse_integer(dim.substr(equals + 1));
    if (!size || *size < 0) fail("--dim: '{}' is not NAME=SIZE", dim);
    if (!bindings.emplace(dim.substr(0, equals), *size).second)
      fail("--dim: '{}' is bound twice", dim.substr(0, equals));
  }
  return bindings;
}

void reject_unused_bindings(const Program& program, const Bindings& bindings) {
  if (bindings.empty()) return;
  const std::vector<std::string> names = dimension_names(program);
  for (const auto& [name, size] : bindings) {
    if (std::ranges::count(names, name) > 0) continue;
    fail("--dim: the program has no dynamic dimension '{}'; it has {}{}", name,
         names.empty() ? "none" : join_some(names, 10), suggestion(name, names));
  }
}

// Paddle names a saved model by its prefix, and people name it by its folder or its weights.
void reject_other_names_of_model(const std::filesystem::path& path) {
  std::error_code ignored;  // reading the file reports it
  const auto is_file = [&](const std::filesystem::path& other) { return is_regular_file(other, ignored); };
  const bool is_weights = path.extension() == ".pdiparams" || path.extension() == ".pdparams";
  if (path == "-" || (exists(path, ignored) && !is_directory(path, ignored) && !is_weights)) return;
  for (const std::filesystem::path& meant :
       {is_weights ? std::filesystem::path(path).replace_extension(".json") : path / "inference.json",
        path / "model.json", std::filesystem::path(path) += ".json"})
    if (is_file(meant))
      fail("{}: this is not a program's file; did you mean '{}'?", path.string(), meant.string());
}

std::shared_ptr<const Profile> load_profile(const std::string& path) {
  if (path.empty()) return nullptr;
  const std::string text = read_file(path);
  return std::make_shared<Profile>(
      within(display_name(path), [&] { return read_profile(as_json_text(text)); }));
}

// Small ops match at any size, so what counts is the share of the traffic.
void require_measured_ops(const Program& program, const std::string& profile) {
  std::size_t timed = 0;
  std::array<double, 2> bytes{};  // moved by the ops that it lacks, and by those that it has
  for (const Op& op : program.ops) {
    const bool is_timed = measurement_of(program, op) != nullptr;
    timed += is_timed ? 1 : 0;
    if (!op.facts.update && !op.metadata.recomputed)
      bytes.at(is_timed ? 1 : 0) += cost_of(program, op, {}).memory_bytes;
  }
  if (timed == 0)
    fail("{}: the profile times none of the program's ops; names and types must match, at the bound sizes",
         profile);
  spdlog::info("{} times {}", profile, count_of(timed, "op"));
  if (program.profile->extrapolates && bytes[0] > bytes[1] / 2)
    spdlog::warn(
        "{}: the profile covers only {:.0f}% of the step's memory traffic; is it of another model, or other "
        "sizes?",
        profile, 100 * bytes[1] / (bytes[0] + bytes[1]));
}

}  // namespace

Device load_device(const Arguments& arguments, const Program& program) {
  const std::string& card = program.envelope.card;
  const std::optional<Device> preset = arguments.hardware ? arguments.hardware : find_device(card);
  if (!preset && !card.empty() && arguments.rates.empty())
    spdlog::warn("there is no preset for the GPU '{}', so times are for the default rates; give --hardware",
                 card);
  Device device = preset.value_or(Device());
  for (const auto& set_rate : arguments.rates) set_rate(device);
  if (program.profile && program.profile->extrapolates) device.slowdown = measured_slowdown(program, device);
  return device;
}

std::pair<Program, Program> load_both(const Arguments& arguments) {
  if (arguments.files[0] == "-" && arguments.files[1] == "-")
    fail("only one of A and B can be standard input");
  return {load(arguments, 0), load(arguments, 1)};
}

Program load(const Arguments& arguments, std::size_t position) {
  const Bindings bindings = parse_bindings(arguments.dims);
  const std::string& path = arguments.files.at(position);
  reject_other_names_of_model(path);
  std::string text = read_file(path, kMostProgramBytes);
  const std::shared_ptr<const Profile> profile = load_profile(arguments.profile);
  Program loaded = within(display_name(path), [&] {
    Program program = read_program(std::move(text));
    program.profile = profile;
    for (const auto& [name, size] : bindings) program.bindings[name] = size;
    prepare(program);
    reject_unused_bindings(program, bindings);
    return program;
  });
  if (profile) require_measured_ops(loaded, arguments.profile);
  return loaded;
}

}  // namespace graphopt::cli
