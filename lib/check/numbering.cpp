#include "check/numbering.hpp"

#include <array>
#include <bit>

#include <fmt/format.h>

#include "analysis/traffic.hpp"
#include "check/identities.hpp"
#include "frameworks/tiling_rule.hpp"
#include "ir/storages.hpp"

namespace graphopt::check {
namespace {

using Kind = Term::Kind;

/// Appends in binary, with lengths, so that unequal things never give equal text. JSON would be slower.
struct Encoder {
  template <typename Item>
  void operator()(const Item& item) {
    if constexpr (std::is_arithmetic_v<Item>) {
      text.append(std::bit_cast<std::array<char, sizeof item>>(item).data(), sizeof item);
    } else if constexpr (!std::is_empty_v<Item>) {
      (*this)(static_cast<std::uint32_t>(item.size()));
      for (const auto& each : item) (*this)(each);
    }
  }
  void operator()(const std::string& item) {
    (*this)(static_cast<std::uint32_t>(item.size()));
    text += item;
  }
  void operator()(const AttributeValue& value) {
    text += static_cast<char>(value.index());
    std::visit(*this, value);
  }
  void operator()(const Attribute& attribute) { add(attribute.name, attribute.type, attribute.value); }
  void operator()(const Attribute* attribute) { (*this)(*attribute); }
  void operator()(Alias view) { add(view.result, view.operand); }
  void add(const auto&... items) { ((*this)(items), ...); }

  std::string& text;
};

// Everything that decides what an op computes from its operands. Its facts are included, because in
// graphopt JSON they are declared, and a rewrite must not pass by declaring others.
void write_signature(const Program& program, const Op& op, std::string& text) {
  std::vector<const Attribute*> attributes;
  attributes.reserve(op.attributes.size());
  for (const Attribute& attribute : op.attributes) {
    if (!attribute.annotation) attributes.push_back(&attribute);
  }
  std::ranges::sort(attributes, {}, &Attribute::name);
  text.clear();
  Encoder encoder{text};
  const Facts& facts = op.facts;
  encoder.add(op.name, op.body, attributes, static_cast<char>(facts.effect), facts.replayable, facts.writes,
              facts.views, facts.dim_orders);
  for (const ValueId result : op.results)
    encoder.add(type_text(program, result), program.is_on_device(result), program.values[result].gpu);
}

class Numberer {
 public:
  Numberer(Numbering& numbering, Terms& terms, const NumberingOptions& options)
      : program_(numbering.program), terms_(terms), options_(options), numbering_(numbering) {
    if (options.local_ranks > 0) exchange_ = find_gradient_exchange(program_);
  }

  void run() {
    numbering_.generator = atom("the generator's first state");
    numbering_.effects = atom("no side effect");
    for (const ValueId input : program_.inputs) {
      const std::string& name = program_.values[input].name;
      define(input, terms_.atom(fmt::format("input '{}' of type {}", name, type_text(program_, input))));
    }
    const std::vector<TermId> at_start = numbering_.of_value;  // a store defines its input anew
    for (now_ = 0; now_ < program_.op_count(); ++now_) execute(program_.ops[now_]);
    now_ = kNone;
    if (numbering_.outputs.empty()) {  // no op declared them, so they are read at the end
      for (const Output& output : program_.outputs)
        numbering_.outputs.push_back(read_on_device(output.value));
    }
    for (const ValueId value : program_.inputs) {
      Numbering::Input input{value, at_start[value], read(value)};
      for (const StorageId storage : storages_.of_value[value])
        std::ranges::copy(writers_[storage], std::back_inserter(input.writers));
      numbering_.inputs[program_.values[value].name] = std::move(input);
    }
  }

 private:
  TermId note(TermId term, ValueId value = kNone) {
    if (term >= numbering_.sites.size()) numbering_.sites.resize(terms_.size());
    Numbering::Site& site = numbering_.sites[term];
    if (!site.occurs) site = {true, now_, value};
    return term;
  }

  TermId atom(const std::string& text) { return note(terms_.atom(text)); }

  TermId make(Kind kind, std::uint32_t label, std::span<const TermId> children, ValueId value = kNone) {
    return note(terms_.make(kind, label, children), value);
  }

  TermId version_of(ValueId value) {
    const auto storages = storages_.of_value[value];
    if (storages.size() == 1) return versions_[storages[0]];
    std::vector<TermId> versions;
    for (const StorageId storage : storages) versions.push_back(versions_[storage]);
    return make(Kind::Tuple, 0, versions);
  }

  bool is_overwritten(ValueId value) { return version_of(value) != version_at_definition_[value]; }

  void define(ValueId value, TermId term) {
    numbering_.of_value[value] = note(term, value);
    version_at_definition_[value] = version_of(value);
  }

  void write(ValueId value, Slot slot, TermId call) {
    for (const StorageId storage : storages_.of_value[value]) {
      versions_[storage] = make(Kind::Store, slot, std::array{call, versions_[storage]});
      writers_[storage].push_back(now_);
    }
  }

  TermId read(ValueId value) {
    if (const auto alias = aliases_.find(value); alias != aliases_.end()) return read(alias->second);
    const TermId term = numbering_.of_value[value];
    return is_overwritten(value) ? make(Kind::Load, 0, std::array{term, version_of(value)}, value) : term;
  }

  // Only a copy can make use of host memory, so to any other op it is not the same value.
  TermId read_on_device(ValueId value) {
    const bool on_host = std::ranges::any_of(storages_.of_value[value],
                                             [&](StorageId id) { return storages_.all[id].on_host; });
    return on_host ? make(Kind::OnHost, 0, std::array{read(value)}, value) : read(value);
  }

  [[nodiscard]] const Op* producer(ValueId value, OpKind kind) const {
    const OpId id = producers_[value];
    return id != kNone && program_.ops[id].facts.kind == kind ? &program_.ops[id] : nullptr;
  }

  /// x for fill(shape_of(x)), and otherwise `value`.
  ValueId shape_source(ValueId value) {
    const Op* fill = producer(value, OpKind::OfShape);
    const Op* shape = fill == nullptr ? nullptr : producer(fill->operands.back(), OpKind::ShapeOf);
    if (shape == nullptr) return value;
    const ValueId source = shape->operands[0];
    const bool is_intact =
        !is_overwritten(value) && !is_overwritten(fill->operands.back()) && !is_overwritten(source);
    return is_intact && type_text(program_, source) == type_text(program_, value) ? source : value;
  }

  TermId read_shape(ValueId value) {
    const Type& type = program_.type_of(value);
    const bool is_known = !type.is_dynamic() || (program_.has_inferred_names && shape_of(type));
    if (type.is_tensor() && is_known && !is_overwritten(value))
      return atom("the shape " + type_text(program_, value));
    return make(Kind::ShapeOf, 0, std::array{read(value)}, value);
  }

  // A pack refers to its members, so they are read as they are when it is used.
  TermId read_operand(ValueId value, bool contents = true) {
    if (value == kNone) return absent_;
    const Op* pack = producer(value, OpKind::Pack);
    if (pack == nullptr) return contents ? read_on_device(value) : read_shape(shape_source(value));
    std::vector<TermId> members;
    for (const ValueId member : pack->operands) members.push_back(read_operand(member, contents));
    return make(Kind::Tuple, 0, members, value);
  }

  void execute(const Op& op) {
    if (op.facts.effect == Effect::Input) return;
    const CopyKind copy = copy_kind(program_, op);
    if (op.facts.effect == Effect::Output) {
      numbering_.outputs.push_back(read_operand(op.operands[0]));
      for (const ValueId result : op.results) define(result, numbering_.outputs.back());
    } else if (op.facts.kind == OpKind::Pack) {
      define(op.results[0], read_operand(op.results[0]));
    } else if (op.facts.kind == OpKind::SaveGenerator) {
      for (const ValueId result : op.results) define(result, numbering_.generator);
    } else if (op.facts.kind == OpKind::Store) {
      const TermId stored = read_operand(op.operands[0]);
      write(op.operands[1], 1, make(Kind::Call, terms_.label_of("a store"), std::array{stored}));
      if (type_text(program_, op.operands[0]) == type_text(program_, op.operands[1]))
        define(op.operands[1], stored);
    } else if (copy == CopyKind::Known || (copy == CopyKind::Declared && options_.assumes_copies)) {
      define(op.results[0], read(op.operands[0]));
    } else {
      arguments_.clear();
      for (Slot slot = 0; slot < op.operands.size(); ++slot)
        arguments_.push_back(read_operand(op.operands[slot], op.facts.reads_contents(slot)));
      canonicalize(numbering_, op, arguments_);
      if (const auto result = match_dropout(numbering_, op, arguments_))
        return define(op.results[0], *result);
      if (const auto factor = local_scaling(op)) return scale(op, *factor);
      options_.observe ? call_and_show(op) : call(op);
    }
  }

  void call_and_show(const Op& op) {
    std::vector<TermId> operands;
    for (const ValueId value : open_packs(program_, producers_, op)) operands.push_back(read_operand(value));
    // One operand may have been simplified, and cannot have been reordered.
    if (operands.size() == 1 && op.facts.shape_only.empty() && op.facts.kind != OpKind::Unpack &&
        terms_[arguments_[0]].kind != Kind::Tuple)
      operands = arguments_;
    call(op);
    std::vector<TermId> results;
    for (const ValueId result : op.results) results.push_back(numbering_.of_value[result]);
    options_.observe(now_, operands, results);
    for (Slot slot = 0; slot < results.size(); ++slot) define(op.results[slot], results[slot]);
  }

  // If every rank held this rank's values, an all-reduce would scale them. Ops that scale get the same terms.
  [[nodiscard]] std::optional<double> local_scaling(const Op& op) const {
    if (!exchange_) return std::nullopt;
    if (!exchange_->averages[now_]) return match_scaling(numbering_, op, arguments_);
    return op.facts.exchange == Exchange::Sum ? static_cast<double>(options_.local_ranks) : 1;
  }

  void scale(const Op& op, double factor) {
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const std::string signature = fmt::format("{} times {}", type_text(program_, op.results[slot]), factor);
      const TermId call = make(Kind::Call, terms_.label_of(signature), std::array{arguments_[slot]});
      if (op.facts.may_write(slot)) write(op.operands[slot], 0, call);
      define(op.results[slot], terms_.make(Kind::Result, 0, std::array{call}));
    }
  }

  void call(const Op& op) {
    const Facts& facts = op.facts;
    for (const ValueId value : op.captured) arguments_.push_back(read_operand(value));
    write_signature(program_, op, signature_);
    const std::uint32_t label = terms_.label_of(signature_);
    if (facts.kind == OpKind::Assert && op.results.empty())
      return numbering_.asserts.push_back(make(Kind::Call, label, arguments_));

    // A saved state is the last operand, so it stands just where the generator's token would.
    const bool draws =
        facts.effect != Effect::Pure && facts.effect != Effect::Collective && facts.generator == kNone;
    const bool has_effect = facts.effect != Effect::Pure && facts.effect != Effect::Random &&
                            !(exchange_ && exchange_->feeds_update[now_]);
    if (draws) arguments_.push_back(numbering_.generator);
    if (has_effect) arguments_.push_back(numbering_.effects);

    const TermId whole = make(Kind::Call, label, arguments_);
    if (draws) numbering_.generator = whole;
    if (has_effect) numbering_.effects = whole;
    op.for_each_use([&](Slot slot, ValueId value) {
      if (facts.may_write(slot)) write(value, slot, whole);
    });

    for (const Slot slot : facts.statistics) arguments_[slot] = absent_;
    const TermId without_statistics = facts.statistics.empty() ? whole : make(Kind::Call, label, arguments_);
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const Slot viewed = facts.viewed_by(slot);
      if (facts.is_statistic(viewed) && facts.may_write(viewed)) {
        define(op.results[slot], read(op.operands[viewed]));
        aliases_[op.results[slot]] = op.operands[viewed];
      } else {
        const TermId source = viewed == kNone && !facts.is_next_statistic(slot) ? without_statistics : whole;
        define(op.results[slot], terms_.make(Kind::Result, slot, std::array{source}));
      }
    }
  }

  const Program& program_;
  Terms& terms_;
  const NumberingOptions& options_;
  Numbering& numbering_;
  OpId now_ = kNone;
  Storages storages_{program_};
  std::vector<OpId> producers_ = program_.producers();
  TermId absent_ = atom("nothing");
  std::vector<TermId> versions_ = std::vector(storages_.all.size(), atom("untouched storage"));
  std::vector<std::vector<OpId>> writers_{storages_.all.size()};
  std::vector<TermId> version_at_definition_ = std::vector<TermId>(program_.values.size());
  std::map<ValueId, ValueId> aliases_;  ///< From a returned statistic to the operand that it was updated in.
  std::optional<GradientExchange> exchange_;
  std::vector<TermId> arguments_;  ///< Of the current op, as is the signature.
  std::string signature_;
};

}  // namespace

Numbering::Numbering(const Program& source, Terms& table, const NumberingOptions& options)
    : program(source), terms(table), of_value(source.values.size()) {
  Numberer(*this, table, options).run();
}

}  // namespace graphopt::check
