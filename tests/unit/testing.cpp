#include "tests/unit/testing.hpp"

#include <span>

#include "formats/formats.hpp"
#include "frameworks/prepare.hpp"
#include "support/text.hpp"

namespace graphopt::testing {
namespace {

using Words = std::vector<std::string_view>;

std::string value_json(std::string_view word, std::string_view more = "") {
  const Words parts = split(word, ':');
  return fmt::format(R"({{"name": "{}", "type": "u8[{}]"{}}})", parts[0], parts.size() > 1 ? parts[1] : "100",
                     more);
}

struct OpText {
  std::vector<std::string> in;
  std::vector<std::string> out;
  std::map<std::string, std::vector<std::string>> lists;
  std::string effect = R"("pure": true)";
  std::string facts;
  std::string metadata;

  void add_operand(std::string_view word) {
    const std::string slot = std::to_string(in.size());
    const auto has = [&](char sign) { return word.find(sign) != std::string_view::npos; };
    if (has('!') || has('+')) lists["writes"].push_back(slot);
    if (has('+')) lists["statistics"].push_back(slot);
    if (has('~')) lists["shape_only"].push_back(slot);
    if (has('&')) lists["views"].push_back(R"({"result": 0, "operand": )" + slot + "}");
    in.push_back(fmt::format("\"{}\"", trim(word, "!+~&")));
  }

  void add_tag(std::string_view tag) {
    if (tag == "random" || tag == "collective") effect = fmt::format(R"("{}": true)", tag);
    if (tag == "unknown") effect = R"("flops": 0)";
    if (tag == "selects" || tag == "copy" || tag == "replayable")
      facts += fmt::format(R"(, "{}": true)", tag);
    if (tag.starts_with("generator=")) facts += fmt::format(R"(, "generator": {})", split(tag, '=')[1]);
    if (tag == "optimizer") facts += R"(, "update": {"parameter": 0, "gradient": 1})";
    if (tag == "fusible" || tag == "heavy") facts += fmt::format(R"(, "fusion": "{}")", tag);
    if (tag.starts_with("seconds=")) facts += fmt::format(R"(, "seconds": {})", split(tag, '=')[1]);
    if (tag.starts_with("segment=")) metadata += fmt::format(R"(, "segment": {})", split(tag, '=')[1]);
    if (tag.starts_with("scope=") || tag.starts_with("mesh="))
      metadata += fmt::format(R"(, "{}": "{}")", split(tag, '=')[0], split(tag, '=')[1]);
  }
};

std::string op_json(const Words& words, std::string_view phase) {
  OpText op;
  auto word = words.begin();
  for (; *word != "="; ++word) op.out.push_back(value_json(*word));
  const std::string_view name = *++word;
  while (++word != words.end()) {
    if (word->starts_with('@')) {
      op.add_tag(word->substr(1));
    } else {
      op.add_operand(*word);
    }
  }
  for (const auto& [key, items] : op.lists) op.facts += fmt::format(R"(, "{}": [{}])", key, join(items));
  if (!phase.empty()) op.metadata += fmt::format(R"(, "phase": "{}")", phase);
  return fmt::format(R"({{"op": "{}", "in": [{}], "out": [{}], "facts": {{{}{}}}{}}})", name, join(op.in),
                     join(op.out), op.effect, op.facts, op.metadata);
}

Program read(const std::string& json) {
  Program program = read_program(json);
  prepare(program);
  return program;
}

}  // namespace

Program parse(const std::string& text) {
  const std::map<std::string_view, std::string> kinds{
      {"in", "data"}, {"param", "parameter"}, {"state", "state"}, {"gradient", "gradient"}};
  std::string statements = text;
  std::ranges::replace(statements, '\n', ';');
  std::vector<std::string> inputs;
  std::vector<std::string> ops;
  std::vector<std::string> outputs;
  std::string_view phase;
  for (const std::string_view statement : split(statements, ';')) {
    Words words = split(statement, ' ');
    std::erase(words, "");
    if (words.empty()) continue;
    const std::span rest = std::span(words).subspan(1);
    if (kinds.contains(words[0])) {
      for (const auto word : rest)
        inputs.push_back(value_json(word, R"(, "kind": ")" + kinds.at(words[0]) + '"'));
    } else if (words[0] == "out") {
      for (const auto word : rest) outputs.push_back(fmt::format("\"{}\"", word));
    } else if (rest.empty()) {
      phase = words[0];
    } else {
      ops.push_back(op_json(words, phase));
    }
  }
  return read(
      fmt::format(R"({{"format": "graphopt", "version": 1, "inputs": [{}], "ops": [{}], "outputs": [{}]}})",
                  join(inputs), join(ops), join(outputs)));
}

Program rewritten(const Program& program, const std::string& pipeline) {
  Program result = program;
  run_pipeline(result, parse_pipeline(pipeline), {.prove = false});
  result = read(write_program(result));
  const check::Proof proof = check::prove(program, result);
  INFO(proof.divergence);
  REQUIRE(proof.verdict == check::Verdict::Proved);
  return result;
}

PassLog log_of(Program program, const std::string& pipeline) {
  return run_pipeline(program, parse_pipeline(pipeline), {}).passes.back().log;
}

std::string backward_of(const Program& program) {
  std::vector<std::string> names;
  for (OpId id = infer_phases(program).backward_begin; id < program.op_count(); ++id) {
    names.push_back(program.ops[id].name + (program.ops[id].metadata.recomputed ? "'" : ""));
  }
  return join(names, " ");
}

std::int64_t peak_of(const Program& program) { return gather_stats(program, {}).memory.peak; }

std::string chain(int layers) {
  std::string text = "in h0\n";
  for (int i = 0; i < layers; ++i) text += fmt::format("h{} = f{} h{} @scope=net.{}\n", i + 1, i, i, i);
  text += fmt::format("backward; g{0} = seed h{0}\n", layers);
  for (int i = layers - 1; i >= 0; --i) text += fmt::format("g{0} = d{0} h{0} g{1}\n", i, i + 1);
  return text + "out g0";
}

}  // namespace graphopt::testing
