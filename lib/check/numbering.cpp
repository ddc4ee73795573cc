#include "check/numbering.hpp"

#include <array>
#include <bit>

#include <fmt/format.h>

#include "analysis/storages.hpp"
#include "frameworks/prepare.hpp"

namespace graphopt::check {
namespace {

using Kind = Term::Kind;

// Everything that decides what an op computes from its operands. Its facts are included, because in
// graphopt JSON they are declared, and a rewrite must not pass by declaring others.
void write_signature(const Program& program, const Op& op, std::string& text) {
  std::vector<const Attribute*> attributes;
  for (const Attribute& attribute : op.attributes) {
    if (!attribute.annotation) attributes.push_back(&attribute);
  }
  std::ranges::sort(attributes, {}, &Attribute::name);

  text.clear();
  const auto add_number = [&](char tag, std::size_t number) {
    const auto bytes = std::bit_cast<std::array<char, 4>>(static_cast<std::uint32_t>(number));
    (text += tag).append(bytes.data(), bytes.size());
  };
  const auto add = [&](std::string_view part) {
    add_number('s', part.size());
    text += part;
  };
  add(op.name);
  add(op.body);
  for (const Attribute* attribute : attributes) {
    add(attribute->name);
    add(canonical_text(*attribute));
  }
  add_number('e', static_cast<std::size_t>(op.facts.effect));
  for (const ValueId result : op.results) add(program.types.text(program.values[result].type));
  for (const Slot slot : op.facts.writes) add_number('w', slot);
  for (const std::vector<std::int64_t>& order : op.facts.dim_orders) {
    for (const std::int64_t axis : order) add_number('d', static_cast<std::size_t>(axis));
  }
  add_number('g', op.facts.replayable ? 1 : 0);
  for (const Alias view : op.facts.views) {
    add_number('r', view.result);
    add_number('o', view.operand);
  }
}

class Numberer {
 public:
  Numberer(const Program& program, Terms& terms, bool notes_sites)
      : program_(program),
        terms_(terms),
        notes_sites_(notes_sites),
        storages_(program),
        producers_(program.producers()),
        untouched_(terms.atom("untouched storage")),
        absent_(terms.atom("nothing")),
        versions_(storages_.all.size(), untouched_),
        writers_(storages_.all.size()),
        version_at_birth_(program.values.size()) {
    numbering_.of_value.resize(program.values.size());
    numbering_.generator = note(terms.atom("the generator's first state"));
    numbering_.world = note(terms.atom("no side effect"));
    note(untouched_);
    note(absent_);
  }

  Numbering run(const std::vector<TermId>& inputs, const std::vector<bool>& is_apart = {}) && {
    is_apart_ = is_apart;
    for (std::size_t i = 0; i < inputs.size(); ++i) define(program_.inputs[i], inputs[i]);
    for (now_ = 0; now_ < program_.op_count(); ++now_) execute(program_.ops[now_]);
    now_ = kNone;
    if (numbering_.outputs.empty()) {  // no op declared them, so they are read at the end
      for (const Output& output : program_.outputs)
        numbering_.outputs.push_back(read_on_device(output.value));
    }
    for (const ValueId input : program_.inputs) {
      Numbering::Contents contents{input, numbering_.of_value[input], read(input)};
      for (const StorageId storage : storages_.of_value[input]) {
        contents.writers.insert(contents.writers.end(), writers_[storage].begin(), writers_[storage].end());
      }
      numbering_.inputs[program_.values[input].name] = std::move(contents);
    }
    return std::move(numbering_);
  }

 private:
  TermId note(TermId term, ValueId value = kNone) {
    if (!notes_sites_) return term;
    if (term >= numbering_.sites.size()) numbering_.sites.resize(terms_.size());
    Site& site = numbering_.sites[term];
    if (!site.occurs) site = {true, now_, value};
    return term;
  }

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

  void define(ValueId value, TermId term) {
    numbering_.of_value[value] = note(term, value);
    version_at_birth_[value] = version_of(value);
  }

  // A statistic that is updated in place and returned is the same tensor under another name.
  void define_as_operand(ValueId value, ValueId operand) {
    define(value, read(operand));
    other_names_[value] = operand;
  }

  TermId read(ValueId value) {
    if (const auto other = other_names_.find(value); other != other_names_.end()) return read(other->second);
    const TermId version = version_of(value);
    const TermId term = numbering_.of_value[value];
    return version == version_at_birth_[value] ? term
                                               : make(Kind::Reread, 0, std::array{term, version}, value);
  }

  // Only a copy can make use of host memory, so to any other op it is not the same value.
  TermId read_on_device(ValueId value) {
    const bool on_host = std::ranges::any_of(storages_.of_value[value],
                                             [&](StorageId id) { return storages_.all[id].on_host; });
    return on_host ? make(Kind::OnHost, 0, std::array{read(value)}, value) : read(value);
  }

  /// The value whose shape `value` was made to have, if that has not changed since.
  [[nodiscard]] ValueId model_of(ValueId value) {
    const auto made_by = [&](ValueId each, OpKind kind) {
      const OpId producer = producers_[each];
      const bool is_so = producer != kNone && program_.ops[producer].facts.kind == kind &&
                         version_of(each) == version_at_birth_[each];
      return is_so ? &program_.ops[producer] : nullptr;
    };
    const Op* fill = made_by(value, OpKind::OfShape);
    const Op* measure = fill == nullptr ? nullptr : made_by(fill->operands.back(), OpKind::ShapeOf);
    const ValueId model = measure == nullptr ? kNone : measure->operands[0];
    const bool is_alike =
        model != kNone && version_of(model) == version_at_birth_[model] &&
        program_.types.text(program_.values[model].type) == program_.types.text(program_.values[value].type);
    return is_alike ? model : kNone;
  }

  TermId read_shape(ValueId value) {
    if (const ValueId model = model_of(value); model != kNone) value = model;
    const bool is_known = program_.type_of(value).is_tensor() && !program_.type_of(value).is_dynamic() &&
                          version_of(value) == version_at_birth_[value];
    if (!is_known) return make(Kind::ShapeOf, 0, std::array{read(value)}, value);
    return note(terms_.atom("the shape " + program_.types.text(program_.values[value].type)));
  }

  // A pack refers to its members, so they are read as they are when it is used.
  TermId read_operand(ValueId value, bool contents) {
    if (value == kNone) return absent_;
    const OpId producer = producers_[value];
    if (producer == kNone || program_.ops[producer].facts.kind != OpKind::Pack) {
      return contents ? read_on_device(value) : read_shape(value);
    }
    std::vector<TermId> members;
    for (const ValueId member : program_.ops[producer].operands)
      members.push_back(read_operand(member, contents));
    return make(Kind::Tuple, 0, members, value);
  }

  [[nodiscard]] bool passes_operand_on(const Op& op) const {
    return (op.facts.is_copy() || op.facts.kind == OpKind::Fence) && op.results.size() == 1 &&
           program_.types.text(program_.values[op.operands[0]].type) ==
               program_.types.text(program_.values[op.results[0]].type);
  }

  void execute(const Op& op) {
    if (op.facts.effect == Effect::Input) return;
    if (op.facts.effect == Effect::Output) {
      numbering_.outputs.push_back(read_operand(op.operands[0], true));
      for (const ValueId result : op.results) define(result, numbering_.outputs.back());
    } else if (op.facts.kind == OpKind::Pack) {
      define(op.results[0], read_operand(op.results[0], true));
    } else if (op.facts.kind == OpKind::SaveGenerator) {
      for (const ValueId result : op.results) define(result, numbering_.generator);
    } else if (passes_operand_on(op)) {
      define(op.results[0], read(op.operands[0]));
    } else {
      call(op);
    }
  }

  void call(const Op& op) {
    const Facts& facts = op.facts;
    std::vector<TermId> arguments;
    arguments.reserve(op.operands.size() + 2);
    for (Slot slot = 0; slot < op.operands.size(); ++slot)
      arguments.push_back(read_operand(op.operands[slot], facts.reads_contents(slot)));
    if (facts.commutes) std::ranges::sort(arguments);
    for (const ValueId value : op.captured) arguments.push_back(read_operand(value, true));
    write_signature(program_, op, signature_);
    const std::uint32_t label = terms_.label_of(signature_);
    if (facts.kind == OpKind::Assert && op.results.empty())
      return numbering_.asserts.push_back(make(Kind::Call, label, arguments));

    // A saved state is the last operand, so it stands just where the generator would.
    const bool draws =
        facts.effect != Effect::Pure && facts.effect != Effect::Collective && facts.generator == kNone;
    const bool acts = facts.effect != Effect::Pure && facts.effect != Effect::Random &&
                      (is_apart_.empty() || !is_apart_[now_]);
    if (draws) arguments.push_back(numbering_.generator);
    if (acts) arguments.push_back(numbering_.world);

    const TermId whole = make(Kind::Call, label, arguments);
    if (draws) numbering_.generator = whole;
    if (acts) numbering_.world = whole;
    op.for_each_use([&](Slot slot, ValueId value) {
      if (!facts.may_write(slot)) return;
      for (const StorageId storage : storages_.of_value[value]) {
        versions_[storage] = make(Kind::Written, slot, std::array{whole, versions_[storage]});
        writers_[storage].push_back(now_);
      }
    });

    for (const Slot slot : facts.statistics) arguments[slot] = absent_;
    const TermId without_statistics = facts.statistics.empty() ? whole : make(Kind::Call, label, arguments);
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const TermId source =
          facts.viewed_by(slot) == kNone && !facts.is_next_statistic(slot) ? without_statistics : whole;
      if (facts.is_statistic(facts.viewed_by(slot)) && facts.may_write(facts.viewed_by(slot))) {
        define_as_operand(op.results[slot], op.operands[facts.viewed_by(slot)]);
      } else {
        define(op.results[slot], terms_.make(Kind::Result, slot, std::array{source}));
      }
    }
    if (facts.mask != kNone) learn_mask_identity(op, arguments);
  }

  // The one identity between different ops that the proof accepts. Tests check it against the framework.
  void learn_mask_identity(const Op& op, const std::vector<TermId>& arguments) {
    std::vector<TermId> inputs;
    op.for_each_use([&](Slot slot, ValueId /*value*/) { inputs.push_back(arguments[slot]); });
    inputs.push_back(numbering_.of_value[op.results[op.facts.mask]]);
    const Program replay = mask_replay(program_, op);
    terms_.identify(Numberer(replay, terms_, false).run(inputs).outputs[0],
                    numbering_.of_value[op.results[0]]);
  }

  const Program& program_;
  Terms& terms_;
  bool notes_sites_;
  Storages storages_;
  std::vector<OpId> producers_;
  TermId untouched_;
  TermId absent_;
  std::vector<TermId> versions_;  ///< By storage.
  std::vector<std::vector<OpId>> writers_;
  std::vector<TermId> version_at_birth_;  ///< By value.
  Numbering numbering_;
  std::map<ValueId, ValueId> other_names_;
  std::string signature_;
  std::vector<bool> is_apart_;
  OpId now_ = kNone;
};

}  // namespace

Numbering number(const Program& program, Terms& terms, const std::vector<bool>& is_apart) {
  std::vector<TermId> inputs;
  for (const ValueId input : program.inputs) {
    const Value& value = program.values[input];
    inputs.push_back(
        terms.atom(fmt::format("input '{}' of type {}", value.name, program.types.text(value.type))));
  }
  return Numberer(program, terms, true).run(inputs, is_apart);
}

}  // namespace graphopt::check
