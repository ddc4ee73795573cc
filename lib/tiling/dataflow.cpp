#include "tiling/dataflow.hpp"

#include <set>

#include "frameworks/framework.hpp"
#include "ir/sizing.hpp"
#include "ir/storages.hpp"
#include "rewrite/build_problem.hpp"

namespace graphopt::tiling {
namespace {

/// Tiles of views are made by recursion, which this bounds.
constexpr int kLongestChainOfViews = 32;

std::set<std::string> find_known_lengths(const Program& program) {
  std::set<std::string> symbols;
  for (const ValueId input : program.inputs) {
    if (primal_output(program, input) != kNone) continue;
    for (const Extent& extent : shape_of(program.type_of(input)).value_or(Shape())) {
      if (extent.number == 1 && extent.symbols.size() == 1) symbols.insert(extent.symbols[0]);
    }
  }
  return symbols;
}

bool has_only(const TilingRule& rule, const std::set<std::string>& symbols, bool may_shorten) {
  return std::ranges::all_of(rule.shapes, [&](const std::optional<Shape>& shape) {
    return !shape || std::ranges::all_of(*shape, [&](const Extent& extent) {
      return std::ranges::all_of(extent.symbols, [&](const std::string& name) {
        return symbols.contains(name) || (may_shorten && symbols.contains(Shortened(name).name));
      });
    });
  });
}

bool spans_gpus(const Program& program, const TilingRule& rule) {
  GpuSet gpus;
  for (const ValueId value : rule.values) {
    if (value != kNone && program.is_on_device(value) && program.type_of(value).is_tensor())
      gpus.set(program.values[value].gpu);
  }
  return gpus.count() > 1;
}

std::string_view obstacle_in_effects(const Op& op) {
  if (op.facts.effect == Effect::Random) return "a tile of it would draw other random numbers";
  if (op.facts.effect == Effect::Unknown) return "nothing is known of it";
  if (op.facts.effect != Effect::Pure) return "the op has side effects";
  return op.facts.writes.empty() ? "" : "the op works in place";
}

}  // namespace

Dataflow::Dataflow(Program prepared, const std::vector<ValueId>& kept_whole)
    : program(std::move(prepared)),
      producers(program.producers()),
      rules(program.ops.size()),
      obstacles(program.ops.size()),
      readers(program.values.size()),
      is_returned(program.values.size()),
      is_overwritten(is_returned) {
  plan::Problem problem{.dependencies = std::vector<plan::Dependencies>(program.ops.size()),
                        .backward_begin = infer_phases(program).backward_begin};
  add_dependencies(program, problem);
  for (plan::Dependencies& dependencies : problem.dependencies)
    after.push_back(std::move(dependencies.after));

  const Storages storages(program);
  std::vector<bool> is_output(storages.all.size());
  for (const Output& output : program.outputs) {
    for (const StorageId storage : storages.of_value[output.value]) is_output[storage] = true;
  }
  for (ValueId value = 0; value < is_returned.size(); ++value)
    is_returned[value] = storages.any_of(value, is_output);
  for (const ValueId value : kept_whole) {
    if (producers[value] != kNone) obstacles[producers[value]] = "the op's result is to be kept whole";
  }

  const std::set<std::string> lengths = find_known_lengths(program);
  const std::vector<std::vector<OpId>> writers = find_writers(program, storages);
  std::vector<int> views_before(program.values.size());
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    std::string_view& obstacle = obstacles[id];
    if (obstacle.empty()) obstacle = obstacle_in_effects(op);
    if (program.outputs.empty()) obstacle = "the program declares no output, so any value may be asked for";
    if (!obstacle.empty()) continue;
    std::optional<TilingRule> rule = find_tiling_rule(program, producers, op);
    if (!rule || (!op.facts.views.empty() && op.facts.views.size() != op.results.size())) {
      obstacle = "graphopt has no rule for cutting it";
      continue;
    }
    if (op.facts.is_copy() && op.facts.views.empty()) {
      const OpId source = producers[op.operands[0]];
      if (source == kNone || program.ops[source].facts.is_copy() || !program.ops[source].facts.views.empty())
        obstacle = "the op copies a layout that its tiles could not be joined in";
    }
    if (spans_gpus(program, *rule)) obstacle = "the op's tensors are on several GPUs";
    if (!has_only(*rule, lengths, framework_of(program).tiles.shorten_length != nullptr))
      obstacle = "one of its dynamic lengths is that of no input";
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const ValueId result = op.results[slot];
      const Slot viewed = op.facts.viewed_by(slot);
      if (program.values[result].persistent) obstacle = "the op's result is persistent";
      is_overwritten[result] = std::ranges::any_of(storages.of_value[result], [&](StorageId storage) {
        return !writers[storage].empty() && writers[storage].back() > id;
      });
      if (viewed != kNone && is_overwritten[result]) obstacle = "the op views what is later changed in place";
      if (viewed != kNone) views_before[result] = views_before[op.operands[viewed]] + 1;
      if (views_before[result] > kLongestChainOfViews) obstacle = "the op ends a long chain of views";
    }
    if (!obstacle.empty()) continue;
    for (TensorIndex place = 0; place < rule->operands; ++place) {
      if (rule->values[place] != kNone) readers[rule->values[place]].emplace_back(id, place);
    }
    rules[id] = std::move(rule);
  }
}

TensorIndex Dataflow::place_of(ValueId value) const {
  const TilingRule& of = *rule(producers[value]);
  return static_cast<TensorIndex>(std::find(of.values.begin() + of.operands, of.values.end(), value) -
                                  of.values.begin());
}

bool Dataflow::takes_any_value(const TilingRule& reader, TensorIndex place) const {
  if (!reader.is_idle(place)) return false;
  const ValueId value = reader.values[place];
  const TilingRule* producer = rule(producers[value]);
  return reader.shapes[place] || (producer != nullptr && producer->is_idle(place_of(value)));
}

std::optional<Positions> Dataflow::propagate(OpId op, TensorIndex place, const Position& position) const {
  const TilingRule* of = rule(op);
  const std::optional<OpCut> cut =
      of == nullptr ? std::nullopt : cut_op(*of, of->shapes, place, position.cut);
  if (!cut) return std::nullopt;
  const auto shift_at = [&](TensorIndex each) -> std::int64_t {
    if (!cut->in_window || cut->cuts[each].value_or(Cut()).size == cut->cuts[of->source].value_or(Cut()).size)
      return 0;
    return of->role == TilingRule::Role::Slice ? -of->start : of->start;
  };
  Positions positions(of->places());
  for (TensorIndex each = 0; each < of->places(); ++each) {
    const ValueId value = of->values[each];
    const std::optional<Cut>& own = cut->cuts[each];
    if (!of->shapes[each] || (!own && (each < of->operands || of->is_idle(each)))) continue;
    if (program.values[value].placement == Placement::Host) return std::nullopt;
    if (!own && (is_view(op) || program.type_of(value).element == Element::Bool)) return std::nullopt;
    if (own) positions[each] = Position{*own, position.shift - shift_at(place) + shift_at(each)};
  }
  return positions;
}

std::pair<ValueId, std::size_t> find_input_with(const Program& program, const std::string& symbol) {
  for (const ValueId input : program.inputs) {
    const Shape shape = shape_of(program.type_of(input)).value_or(Shape());
    const auto axis = std::ranges::find(shape, Extent{1, {symbol}});
    if (axis != shape.end() && primal_output(program, input) == kNone) return {input, axis - shape.begin()};
  }
  return {kNone, 0};
}

}  // namespace graphopt::tiling
