// What is written is what was proved: a program that is written and read back equals the one in memory.

#include <filesystem>

#include <fmt/ranges.h>

#include "formats/formats.hpp"
#include "formats/pir_attributes.hpp"
#include "frameworks/prepare.hpp"
#include "ir/builder.hpp"
#include "support/assert.hpp"
#include "testing.hpp"

namespace graphopt::testing {
namespace {

constexpr const char* kTorchStep = "released/2b245fd/torch.json";
constexpr const char* kPaddleStep = "released/2b245fd/paddle.json";

std::string sample_text(const char* name) {
  const auto testdata = std::filesystem::path(__FILE__).parent_path() / "../../testdata";
  return read_file((testdata / name).string(), kMostProgramBytes);
}

Program read_prepared(std::string text) {
  Program program = read_program(std::move(text));
  prepare(program);
  return program;
}

Program written_and_read(const Program& program) { return read_prepared(write_program(program)); }

// These spell out each field without the writers' code. Their bindings stop compiling if a field is added.
std::string dump(const Facts& facts) {
  const auto& [effect, kind, fusion, kernel, views, reuses, writes, statistics, next_statistics, shape_only,
               unreliable, dim_orders, commutes, is_in_test_mode, uses_tf32, needs_wait, streams,
               first_member, mask, replayable, generator_bytes, generator, update, exchange, ranks, group,
               lengths, flops, bytes, seconds, scratch_bytes, flops_growth, bytes_growth] = facts;
  std::string text = fmt::format("effect {} kind {} fusion {} kernel {} exchange {}",
                                 static_cast<int>(effect), static_cast<int>(kind), static_cast<int>(fusion),
                                 static_cast<int>(kernel), static_cast<int>(exchange));
  for (const Alias view : views) text += fmt::format(" view {}={}", view.result, view.operand);
  for (const Alias reuse : reuses) text += fmt::format(" reuse {}={}", reuse.result, reuse.operand);
  if (update) text += fmt::format(" update {} {}", update->parameter, update->gradient);
  return text + fmt::format(" {}", std::tuple(writes.all(), statistics.all(), next_statistics.all(),
                                              shape_only.all(), unreliable.all(), dim_orders.all(), commutes,
                                              is_in_test_mode, uses_tf32, needs_wait, streams, first_member,
                                              mask, replayable, generator_bytes, generator, ranks, group,
                                              lengths.all(), flops, bytes.value_or(-1), seconds.value_or(-1),
                                              scratch_bytes, flops_growth, bytes_growth));
}

std::string dump(const Metadata& metadata, bool with_phase) {
  const auto& [scope, source, mesh, phase, segment, keep, recomputed] = metadata;
  return fmt::format("{}",
                     std::tuple(scope, source, mesh, std::string(phase && with_phase ? name_of(*phase) : ""),
                                segment.value_or(-1), keep, recomputed));
}

std::string dump(const Program& program, ValueId id) {
  if (id == kNone) return "absent";
  const auto& [name, number, type, sized, origin, placement, has_bound_for_size, persistent, stops_gradient,
               gpu, is_added, original] = program.values[id];
  const bool stores_original = program.envelope.names_temporaries && origin == Origin::Temporary;
  return fmt::format(
      "{}",
      std::tuple(name, program.envelope.names_temporaries ? 0 : number, program.types.text(type),
                 program.types.text(sized), static_cast<int>(origin), static_cast<int>(placement),
                 has_bound_for_size, persistent, stops_gradient, int{gpu}, stores_original ? original : ""));
}

std::vector<std::string> dump(const Program& program) {
  // PIR stores phases only in a program that has Paddle's roles, and otherwise they are inferred.
  const bool has_phases = program.dialect == Dialect::Aten || std::ranges::any_of(program.ops, pir::has_role);
  std::vector<std::string> lines;
  for (const ValueId input : program.inputs) lines.push_back("input " + dump(program, input));
  for (const Op& op : program.ops) {
    lines.push_back(
        fmt::format("{} {} {} {}", op.name, op.body, dump(op.metadata, has_phases), dump(op.facts)));
    for (const ValueId operand : op.operands) lines.push_back(op.name + " operand " + dump(program, operand));
    for (const ValueId result : op.results) lines.push_back(op.name + " result " + dump(program, result));
    const auto first = std::ssize(lines);
    for (const Attribute& attribute : op.attributes) {
      if (!attribute.annotation)  // which the metadata covers
        lines.push_back(fmt::format("{} {}={}", op.name, attribute.name, canonical_text(attribute)));
    }
    std::sort(lines.begin() + first, lines.end());
  }
  for (const Output& output : program.outputs)
    lines.push_back(fmt::format("output {} {}", program.dialect == Dialect::Paddle ? output.name : "",
                                dump(program, output.value)));
  return lines;
}

/// Returns the program that was read.
Program require_write_back(const Program& program) {
  Program read = written_and_read(program);
  const std::vector<std::string> in_memory = dump(program);
  const std::vector<std::string> in_file = dump(read);
  const auto [own, other] = std::ranges::mismatch(in_memory, in_file);
  if (own != in_memory.end() && other != in_file.end()) REQUIRE(*other == *own);
  REQUIRE(in_file.size() == in_memory.size());
  return read;
}

Op& first_op(Program& program, std::string_view name) {
  const auto op = std::ranges::find(program.ops, name, &Op::name);
  REQUIRE(op != program.ops.end());
  return *op;
}

bool is_gelu(const Op& op) { return brief_op_name(op.name) == "gelu"; }

/// Puts what `make` appends after the first GELU.
Program with_op(const Program& program, void (*make)(Builder&, const Op& gelu)) {
  Builder builder(program);
  for (const Op& op : program.ops) {
    builder.append(op);
    if (&op == &*std::ranges::find_if(program.ops, is_gelu)) make(builder, op);
  }
  return written_and_read(std::move(builder).finish());
}

Program with_duplicate(const Program& program) {
  return with_op(program, [](Builder& builder, const Op& gelu) {
    Op twin = gelu;
    twin.results = {builder.add_value_like(gelu.results[0], "twin")};
    builder.append(twin);
  });
}

Program with_assert(const Program& program) {
  return with_op(program, [](Builder& builder, const Op& gelu) {
    const bool is_paddle = builder.program().dialect == Dialect::Paddle;
    builder.append({.name = is_paddle ? "pd_op.assert" : "aten._assert_async.default",
                    .operands = is_paddle ? std::vector{gelu.results[0], kNone} : gelu.results,
                    .facts = {.effect = Effect::Ordered}});
  });
}

Program with_checkpoints(const Program& original) {
  Program program = original;
  for (Op& op : program.ops) {
    if (!op.is_declaration() && !op.facts.update) op.metadata.segment = 0;
  }
  return written_and_read(program);
}

Program after(const Program& original, const std::string& pipeline) {
  Program program = original;
  run_pipeline(program, parse_pipeline(pipeline), {.prove = false});
  return written_and_read(program);
}

Program without_loss(const Program& step) {
  Program program = after(step, "split{inference}");
  first_op(program, "pd_op.fetch").set(pir::string("name", "result"));
  prepare(program);
  return program;
}

struct PassCase {
  std::string options;
  Program (*input)(const Program& step) = [](const Program& step) { return step; };
  bool takes_torch = true;
  const char* paddle_step = kPaddleStep;
};

const std::map<std::string, PassCase>& pass_cases() {
  static const std::map<std::string, PassCase> kCases{
      {"recompute", {}},
      {"auto-recompute", {}},
      {"offload", {"min_size=1"}},
      {"fit", {"budget=min"}},
      {"tile", {"count=3"}},
      {"apply-checkpoints", {"", with_checkpoints}},
      {"dgc", {"nranks=4 min_elements=1 rampup_begin_step=2 rampup_step=4 sparsity=0.5,0.999 clip_norm=1"}},
      {"split", {}},
      {"cse", {"", with_duplicate}},
      {"dce", {"", with_duplicate}},
      {"simplify", {"", with_duplicate}},
      {"remove-asserts", {"", with_assert}},
      {"seed-dropout", {.takes_torch = false, .paddle_step = "paddle/transformer.json"}},
      {"loss", {"kind=mse keep_outputs", without_loss, false}},
      {"backward", {"loss=loss", [](const Program& step) { return after(step, "split{inference}"); }, false}},
      {"optimizer",
       {"kind=adamw clip_global_norm=1",
        [](const Program& step) { return after(after(step, "split{inference}"), "backward{loss=loss}"); },
        false}}};
  return kCases;
}

void check_pass(const Pass& pass, const PassCase& known, const char* step) {
  CAPTURE(step);
  const Program input = known.input(read_prepared(sample_text(step)));
  Program result = input;
  std::optional<Companions> companions;
  const RewriteReport report = run_pipeline(
      result, parse_pipeline(fmt::format("{}{{{}}}", pass.name, known.options)), {}, &companions);
  REQUIRE_FALSE(report.failure);
  REQUIRE(report.passes.back().changed);
  const Program read = require_write_back(result);
  CHECK(check::prove(result, read).verdict == check::Verdict::Proved);
  if (companions && companions->backward) {
    const Program backward = require_write_back(*companions->backward);
    CHECK(check::prove(*companions->backward, backward).verdict == check::Verdict::Proved);
  } else if (pass.claim != Claim::Nothing) {
    const check::Proof proof = check::prove(input, read, pass.claim == Claim::SameForward);
    INFO(proof.divergence);
    const auto verdict =
        pass.claim == Claim::SameUpToRounding ? check::Verdict::Rounding : check::Verdict::Proved;
    CHECK((pass.claim == Claim::SameGradients ? proof.only_updates_differ : proof.verdict == verdict));
  }
}

TEST_CASE("the result of every pass is written as it was proved, in both formats") {
  for (const Pass& pass : all_passes()) {
    CAPTURE(pass.name);
    REQUIRE(pass_cases().contains(pass.name));
    const PassCase& known = pass_cases().at(pass.name);
    check_pass(pass, known, known.paddle_step);
    if (known.takes_torch) {
      check_pass(pass, known, kTorchStep);
      continue;
    }
    const std::string text = sample_text(kTorchStep);
    Program program = read_prepared(text);
    error_of([&] { run_pipeline(program, parse_pipeline(pass.name), {}); });
    CHECK(write_program(program) == text);
  }
}

using Edit = std::function<void(Program&, Op&)>;

/// Each edit is made alone, to the first op of this name, with no call that tells the writer of it.
void check_edits(const char* file, std::string_view op, const std::vector<Edit>& edits) {
  const Program original = read_prepared(sample_text(file));
  for (const Edit& edit : edits) {
    CAPTURE(op, &edit - edits.data());
    Program program = original;
    edit(program, first_op(program, op));
    prepare(program);
    REQUIRE_FALSE(dump(program) == dump(original));
    require_write_back(program);
  }
}

AttributeValue& value_of(Op& op, std::string_view name) {
  REQUIRE(op.attribute(name) != nullptr);
  return std::ranges::find(op.attributes, name, &Attribute::name)->value;
}

void change_result_type(Program& program, Op& op) {
  Type type = program.type_of(op.results[0]);  // with PIR's spelling of the old type
  type.element = Element::BF16;
  type.dims.back() /= 2;
  program.values[op.results[0]].type = program.types.intern(type);
}

TEST_CASE("graphopt JSON is written with every edit") {
  const AttributeValue nested = AttributeList{AttributeValue(),
                                              AttributeDict{{"a\"\n", -HUGE_VAL}, {"b", Integers{1, 2}}},
                                              1.0,
                                              -0.0,
                                              std::uint64_t{UINT64_MAX},
                                              AttributeDict()};
  check_edits(
      "graphopt/v1.json", "demo.norm",
      {[](Program&, Op& op) { value_of(op, "epsilon") = 0.25; },
       [&](Program&, Op& op) { value_of(op, "epsilon") = nested; },
       [](Program&, Op& op) {
         op.set({"axis", std::int64_t{1}});
       },
       [](Program&, Op& op) { op.attributes.clear(); }, [](Program&, Op& op) { op.name = "demo.other"; },
       [](Program&, Op& op) { op.operands[2] = op.operands[0]; },
       [](Program&, Op& op) { op.operands.pop_back(); }, change_result_type,
       [](Program& program, Op& op) { program.values[op.results[0]].name = "renamed"; },
       [](Program& program, Op& op) { program.values[op.results[0]].placement = Placement::Host; },
       [](Program& program, Op& op) { program.values[op.operands[1]].origin = Origin::Parameter; },
       [](Program& program, Op& op) {
         program.values[op.operands[1]].type = program.types.intern(parse_type("f64[256]"));
       }});
  check_edits(
      "graphopt/v1.json", "demo.norm",
      {[](Program&, Op& op) { op.facts = {}; }, [](Program&, Op& op) { op.facts.effect = Effect::Ordered; },
       [](Program&, Op& op) { op.facts.effect = Effect::Collective; },
       [](Program&, Op& op) {
         op.facts = {.effect = Effect::Random, .replayable = true, .generator_bytes = 8};
       },
       [](Program&, Op& op) { op.facts = {.effect = Effect::Pure, .kind = OpKind::Copy}; },
       [](Program&, Op& op) { op.facts.kind = OpKind::Select; },
       [](Program&, Op& op) { op.facts.kind = OpKind::Gradient; },
       [](Program&, Op& op) { op.facts.fusion = Fusion::Constant; },
       [](Program&, Op& op) {
         op.facts.views = {{0, 1}};
       },
       [](Program&, Op& op) {
         op.facts.writes = {0, 1};
       },
       [](Program&, Op& op) { op.facts.statistics.clear(); },
       [](Program&, Op& op) { op.facts.next_statistics = {0}; },
       [](Program&, Op& op) { op.facts.shape_only = {0}; },
       [](Program&, Op& op) {
         op.facts.dim_orders = {Integers{1, 0}};
       },
       [](Program&, Op& op) {
         op.facts.update = Update{1, 0};
       },
       [](Program&, Op& op) { op.facts.uses_tf32 = true; }, [](Program&, Op& op) { op.facts.flops = 2.5; },
       [](Program&, Op& op) { op.facts.bytes = 0; }, [](Program&, Op& op) { op.facts.seconds = 1e-7; }});
  check_edits(
      "graphopt/v1.json", "demo.sin",
      {[](Program&, Op& op) { op.metadata = {}; }, [](Program&, Op& op) { op.metadata.scope = "net.9"; },
       [](Program&, Op& op) { op.metadata.source = "net.py:13"; },
       [](Program&, Op& op) { op.metadata.mesh = "gpu1"; },
       [](Program&, Op& op) { op.metadata.phase = Phase::Forward; },
       [](Program&, Op& op) { op.metadata.segment = 3; }, [](Program&, Op& op) { op.metadata.keep = true; },
       [](Program&, Op& op) { op.metadata.recomputed = true; }});
}

// PIR stores no facts, which follow from the op's name and attributes.
TEST_CASE("PIR JSON is written with every edit") {
  check_edits(
      kPaddleStep, "pd_op.matmul",
      {[](Program&, Op& op) { value_of(op, "transpose_x") = true; },
       [](Program&, Op& op) {
         op.set(pir::int64_list("axes", {1, 2}));
       },
       [](Program&, Op& op) {
         op.set({"scales", AttributeList{0.5, HUGE_VAL, NAN}, "0.a_f32[]"});
       },
       [](Program&, Op& op) { op.erase("transpose_y"); }, [](Program&, Op& op) { op.name = "pd_op.bmm"; },
       [](Program&, Op& op) { std::swap(op.operands[0], op.operands[1]); },
       [](Program&, Op& op) { op.operands.pop_back(); }, change_result_type,
       [](Program& program, Op& op) { program.values[op.results[0]].persistent = true; },
       [](Program& program, Op& op) { program.values[op.results[0]].stops_gradient = true; },
       [](Program&, Op& op) { op.metadata.scope = "Net/Other"; },
       [](Program&, Op& op) { op.metadata.segment = 3; },
       [](Program&, Op& op) { op.metadata.recomputed = true; },
       [](Program&, Op& op) {
         op.set(pir::int32("op_role", 0));
         op.metadata.phase = Phase::Update;
       }});
  check_edits(
      kPaddleStep, "builtin.parameter",
      {change_result_type, [](Program&, Op& op) { value_of(op, "parameter_name") = std::string("renamed"); },
       [](Program& program, Op& op) { program.values[op.results[0]].stops_gradient = true; }});
}

TEST_CASE("the proof sees a change of placement, in memory as in the written file") {
  const Program original = read_prepared(sample_text("graphopt/v1.json"));
  Program program = original;
  program.values[first_op(program, "demo.sin").results[0]].placement = Placement::Host;
  prepare(program);
  CHECK(check::prove(original, program).verdict == check::Verdict::Different);
  CHECK(check::prove(original, written_and_read(program)).verdict == check::Verdict::Different);
}

TEST_CASE("an edited op keeps the keys that graphopt does not know") {
  Program program =
      read_prepared(R"({"format": "graphopt", "version": 1, "inputs": [], "outputs": [], "ops": [
      {"op": "f", "in": [], "out": [{"name": "y", "type": "f32[2]", "at": [0]}], "facts": {"pure": true, "acme": 1}, "note": "kept"}]})");
  change_result_type(program, program.ops[0]);
  program.ops[0].facts.flops = 8;
  CHECK(contains(
      write_program(program),
      R"("out": [{"name": "y", "type": "bf16[1]", "at": [0]}], "facts": {"acme": 1, "flops": 8, "pure": true}, "note": "kept"})"));
}

}  // namespace
TEST_CASE("a malformed rewrite is an internal error, not bad input") {
  const Program program = parse("in x; a = f x; b = g a; out b");
  Builder builder(program);
  builder.append(program.ops[1]);
  CHECK_THROWS_AS(finish_rewrite(std::move(builder)), InternalError);
}

}  // namespace graphopt::testing
