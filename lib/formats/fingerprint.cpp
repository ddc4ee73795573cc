#include "formats/fingerprint.hpp"

#include <array>
#include <bit>
#include <cmath>

namespace graphopt {
namespace {

struct Hasher {
  std::uint64_t state = 0;

  // The finalizer of SplitMix64: every bit of the word reaches every bit of the state.
  void operator()(std::integral auto word) {
    state = (state ^ static_cast<std::uint64_t>(word)) + 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30U) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27U) * 0x94d049bb133111eb;
    state ^= state >> 31U;
  }
  void operator()(std::monostate /*null*/) {}
  void operator()(double number) { (*this)(std::bit_cast<std::uint64_t>(number)); }
  void operator()(std::string_view text) { (*this)(text.empty() ? 0 : std::hash<std::string_view>()(text)); }
  void operator()(const std::string& text) { (*this)(std::string_view(text)); }
  void operator()(const Attribute& attribute) { add(attribute.name, attribute.value, attribute.type); }
  void operator()(const AttributeValue& value) {
    (*this)(value.index());
    std::visit(*this, value);
  }
  template <typename Item>
  void operator()(const std::vector<Item>& items) {
    (*this)(items.size());
    for (const Item& item : items) (*this)(item);
  }

  void add(const auto&... parts) { ((*this)(parts), ...); }
};

/// A whole number is written without a fraction, as the bridges write it.
AttributeValue amount(double number) {
  if (number != std::floor(number) || number >= 0x1p63) return number;
  return static_cast<std::int64_t>(number);
}

}  // namespace

std::uint64_t fingerprint(const Program& program, const Op& op) {
  // The binding stops compiling if Metadata gains a field.
  const auto& [scope, source, mesh, phase, segment, keep, recomputed] = op.metadata;
  Hasher hash;
  hash.add(op.name, op.attributes, op.operands.size(), scope, source, mesh,
           phase ? static_cast<int>(*phase) : -1, segment.has_value(), segment.value_or(0), keep, recomputed);
  const bool is_pir = program.envelope.format == Format::Pir;
  const auto add_id = [&](ValueId id) {
    if (id == kNone) return hash(0);
    is_pir ? hash(program.values[id].number) : hash(program.values[id].name);
  };
  std::ranges::for_each(op.operands, add_id);
  for (const ValueId id : op.results) {
    const Value& value = program.values[id];
    add_id(id);
    hash.add(program.types.text(value.type), program.type_of(id).spelling);
    is_pir ? hash.add(value.persistent, value.stops_gradient)
           : hash.add(value.placement == Placement::Host, value.gpu, value.original);
  }
  return hash.state;
}

std::uint64_t fingerprint(const Facts& facts) {
  Hasher hash;
  for_each_declared_fact(facts,
                         [&](std::string_view key, const AttributeValue& value) { hash.add(key, value); });
  return hash.state;
}

void for_each_declared_fact(const Facts& facts,
                            const std::function<void(std::string_view, const AttributeValue&)>& visit) {
  const auto flag = [&](std::string_view key, bool holds) {
    if (holds) visit(key, true);
  };
  const auto slots = [&](std::string_view key, const ThinVector<Slot>& list) {
    if (!list.empty()) visit(key, Integers(list.begin(), list.end()));
  };
  const auto entry = [](const char* key, Slot slot) { return Attribute{key, std::int64_t{slot}}; };
  if (facts.effect == Effect::Ordered) visit("pure", false);
  flag("pure", facts.effect == Effect::Pure);
  flag("random", facts.effect == Effect::Random);
  flag("collective", facts.effect == Effect::Collective);
  flag("copy", facts.kind == OpKind::Copy);
  flag("gradient", facts.kind == OpKind::Gradient);
  flag("selects", facts.kind == OpKind::Select);
  flag("replayable", facts.replayable);
  flag("tf32", facts.uses_tf32);
  slots("writes", facts.writes);
  slots("statistics", facts.statistics);
  slots("next_statistics", facts.next_statistics);
  slots("shape_only", facts.shape_only);
  AttributeList views;
  for (const Alias view : facts.views)
    views.emplace_back(AttributeDict{entry("operand", view.operand), entry("result", view.result)});
  if (!views.empty()) visit("views", std::move(views));
  if (!facts.dim_orders.empty())
    visit("dim_orders", AttributeList(facts.dim_orders.begin(), facts.dim_orders.end()));
  if (const auto update = facts.update)
    visit("update",
          AttributeDict{entry("gradient", update->gradient), entry("parameter", update->parameter)});
  if (facts.generator != kNone) visit("generator", std::int64_t{facts.generator});
  if (facts.replayable || facts.generator_bytes != 0) visit("generator_bytes", facts.generator_bytes);
  constexpr std::array kFusions{"", "fusible", "constant", "heavy"};
  if (facts.fusion != Fusion::Other) visit("fusion", kFusions.at(static_cast<std::size_t>(facts.fusion)));
  if (facts.kernel != KernelKind::Unknown)
    visit("kernel", facts.kernel == KernelKind::Unfolds ? "unfolds" : "reorders");
  if (facts.flops != 0) visit("flops", amount(facts.flops));
  if (facts.bytes) visit("bytes", amount(*facts.bytes));
  if (facts.seconds) visit("seconds", *facts.seconds);
}

}  // namespace graphopt
