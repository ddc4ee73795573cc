#include "frameworks/shape_inference.hpp"

#include <cmath>
#include <map>

#include "frameworks/framework.hpp"
#include "ir/sizing.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

constexpr double kMostContents = 64;

/// Of Paddle's, such as an array or a sparse gradient. ATen's are generators and the like.
bool is_container(const Type& type) { return type.kind == Type::Kind::Opaque && !type.spelling.empty(); }

Inferred as_declared(const Type& type) {
  Inferred value;
  for (const std::int64_t size : type.dims)
    value.dims.push_back(size == kDynamic ? Size::unknown() : static_cast<double>(size));
  if (is_container(type)) value.dims = {Size::unknown()};
  for (const Type& member : type.members) value.members.push_back(as_declared(member));
  return value;
}

// A negative size is no answer: it is Paddle's -1, or that of an op which cannot run.
void fill(Sizes& dims, const Sizes& found) {
  for (std::size_t axis = 0; dims.size() == found.size() && axis < dims.size(); ++axis) {
    if (dims[axis].is_unknown() && !found[axis].is_unknown() && found[axis].high() >= 0)
      dims[axis] = found[axis].low() < 0 ? maximum(found[axis], 0) : found[axis];
  }
}

void fill(Inferred& value, const Inferred& found) {
  fill(value.dims, found.dims);
  for (std::size_t i = 0; i < std::min(value.members.size(), found.members.size()); ++i)
    fill(value.members[i], found.members[i]);
}

bool is_exact(const Inferred& value) {
  return std::ranges::all_of(value.dims, &Size::is_exact) && std::ranges::all_of(value.members, is_exact);
}

bool is_open(const Type& type) { return type.is_dynamic() || is_container(type); }

Type sized_type(Type type, const Inferred& value) {
  const auto whole = [](double size) {
    if (size > static_cast<double>(kMostBytes)) fail("the value is larger than {}", format_bytes(kMostBytes));
    return static_cast<std::int64_t>(size);
  };
  if (is_container(type)) {
    const double bytes = value.stack && !value.owns_stack ? 0 : most_bytes(type, value);
    type.dims = std::isfinite(bytes) && bytes > 0 ? Integers{whole(bytes)} : Integers();
    return type;
  }
  const bool is_empty = most_bytes(type, value) == 0;
  for (std::size_t axis = 0; axis < type.dims.size() && axis < value.dims.size(); ++axis) {
    const Size& size = value.dims[axis];
    if (type.dims[axis] != kDynamic || (!std::isfinite(size.high()) && !is_empty)) continue;
    type.dims[axis] = std::isfinite(size.high()) ? whole(size.high()) : 0;
    if (size.is_always(size.high())) continue;
    type.symbols.resize(type.dims.size());
    type.symbols[axis] = size.formula();
  }
  for (std::size_t i = 0; i < type.members.size() && i < value.members.size(); ++i)
    type.members[i] = sized_type(type.members[i], value.members[i]);
  return type;
}

class Inference {
 public:
  Inference(Program& program, const std::vector<OpId>& producers, Nesting& nesting)
      : program_(program), producers_(producers), nesting_(nesting), values_(program.values.size()) {}

  std::vector<Inferred> run(const std::vector<Inferred>* inputs) && {
    infer_all(inputs, [&](ValueId input, std::size_t axis) {
      return Size::named(dimension_name(program_, input, axis), program_.sized_type_of(input).dims[axis]);
    });
    for (ValueId id = 0; id < program_.values.size(); ++id) {
      if (inputs != nullptr || !program_.values[id].is_input() || primal_output(program_, id) != kNone)
        record_size(id);
    }
    for (OpId id = 0; id < program_.op_count(); ++id) note_lack_of_bound(id);
    std::vector<Inferred> outputs;
    for (const Output& output : program_.outputs) outputs.push_back(values_[output.value]);
    return outputs;
  }

  std::vector<Inferred> run_distrustfully(const InputLengths& length) && {
    checks_declared_sizes_ = true;
    infer_all(nullptr, length);
    return std::move(values_);
  }

 private:
  void infer_all(const std::vector<Inferred>* inputs, const InputLengths& length) {
    for (std::size_t i = 0; i < program_.inputs.size(); ++i) {
      const ValueId input = program_.inputs[i];
      values_[input] = as_declared(program_.type_of(input));
      inputs == nullptr ? bind_input(input, length) : take(values_[input], inputs->at(i));
    }
    for (OpId id = 0; id < program_.op_count(); ++id) {
      if (program_.ops[id].facts.effect != Effect::Input) infer(id);
    }
  }

  /// It keeps the declared rank, as a branch yields one element for a variable that it does not define.
  static void take(Inferred& value, Inferred found) {
    fill(value, found);
    found.dims = std::move(value.dims);
    if (found.members.size() != value.members.size()) found.members = std::move(value.members);
    value = std::move(found);
  }

  void bind_input(ValueId input, const InputLengths& length) {
    const Type& type = program_.type_of(input);
    if (is_container(type)) values_[input].dims = {0};
    // An output's gradient may be declared before the output is computed.
    if (const ValueId output = primal_output(program_, input); output != kNone) {
      gradients_.emplace(output, input);
      return;
    }
    for (std::size_t axis = 0; axis < type.dims.size(); ++axis) {
      if (type.dims[axis] == kDynamic) values_[input].dims[axis] = length(input, axis);
    }
  }

  void infer(OpId id) {
    static const OpRecord kNoRecord;
    Op& op = program_.ops[id];
    const OpRecord* record = framework_of(program_).ops.match(op);
    ShapeCall call({program_, producers_, op, record == nullptr ? kNoRecord : *record}, values_, nesting_);
    for (const ValueId result : op.results)
      call.results.push_back(as_declared(program_.sized_type_of(result)));
    const bool has_open_result = std::ranges::any_of(
        op.results, [&](ValueId result) { return is_open(program_.sized_type_of(result)); });
    if (!op.facts.lengths.empty() && has_open_result) set_lengths(call);
    const bool is_misdeclared =
        checks_declared_sizes_ && has_open_result && op.nested_ops.empty() && contradicts_rule(call);
    const std::vector<Inferred> declared = doubt_ones(call);
    if ((has_open_result || !declared.empty() || !call.record.signature) && !is_misdeclared)
      attempt(call.record.shape, call);
    follow_facts(call);
    settle_ones(call, declared);
    if (!op.results.empty() && is_small(call.results[0])) attempt(call.record.contents, call);
    follow_writes(call);
    op.blocks = std::move(call.blocks);
    op.block_bytes = op.nested_ops.empty() || !op.blocks.empty() ? call.block_bytes : INFINITY;
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      for (auto [each, end] = gradients_.equal_range(op.results[slot]); each != end; ++each)
        values_[each->second].dims = call.results[slot].dims;
      values_[op.results[slot]] = std::move(call.results[slot]);
    }
  }

  static void attempt(const ShapeRule& rule, ShapeCall& call) {
    try {
      if (rule) rule(call);
    } catch (const Error&) {
      call.blocks.clear();
    } catch (const std::out_of_range&) {
      call.blocks.clear();
    }
  }

  /// Paddle declares a length of 1 for some broadcasts of 1 with a dynamic length. So a result's ones are
  /// left to the rule if an operand's lengths vary. Returns the results as they were, if any had a one.
  [[nodiscard]] std::vector<Inferred> doubt_ones(ShapeCall& call) const {
    bool varies = false;
    call.op.for_each_use([&](Slot /*slot*/, ValueId value) {
      varies |= !std::ranges::all_of(values_[value].dims,
                                     [](const Size& size) { return size.is_always(size.low()); });
    });
    if (!varies || program_.dialect != Dialect::Paddle || !call.op.nested_ops.empty()) return {};
    std::vector<Inferred> declared;
    for (Inferred& result : call.results) {
      for (Size& size : result.dims) {
        if (!size.is_always(1)) continue;
        if (declared.empty()) declared = call.results;
        size = Size::unknown();
      }
    }
    return declared;
  }

  static void settle_ones(ShapeCall& call, const std::vector<Inferred>& declared) {
    for (Slot slot = 0; slot < declared.size(); ++slot) {
      Sizes& dims = call.results[slot].dims;
      for (std::size_t axis = 0; axis < dims.size() && axis < declared[slot].dims.size(); ++axis) {
        const bool varies = !dims[axis].formula().empty() && !dims[axis].is_always(dims[axis].low());
        if (declared[slot].dims[axis].is_always(1) && !varies) dims[axis] = 1;
      }
    }
  }

  /// Whether the rule gives result 0 another fixed size than the file does.
  static bool contradicts_rule(ShapeCall call) {
    const Sizes declared = call.results[0].dims;
    std::ranges::generate(call.results[0].dims, Size::unknown);
    attempt(call.record.shape, call);
    return !std::ranges::equal(declared, call.results[0].dims, [](const Size& given, const Size& found) {
      return !given.is_exact() || !found.is_exact() || given.high() == found.high();
    });
  }

  static bool is_small(const Inferred& value) {
    double elements = 1;
    for (const Size& size : value.dims) elements *= size.is_exact() ? size.high() : INFINITY;
    return elements <= kMostContents;
  }

  // The runtime holds such a vector at its longest, so that is its size.
  static void set_lengths(ShapeCall& call) {
    const auto longest = static_cast<double>(std::ranges::max(call.op.facts.lengths));
    for (Slot slot = 0; slot < call.results.size(); ++slot) call.set(slot, {longest});
  }

  void follow_facts(ShapeCall& call) const {
    const Op& op = call.op;
    const Facts& facts = op.facts;
    if (op.results.empty() || op.operands.empty()) return;
    if (facts.kind == OpKind::Pack) {
      for (Slot slot = 0; slot < call.results[0].members.size(); ++slot) {
        if (call.has(slot)) take(call.results[0].members[slot], call.in(slot));
      }
    }
    for (Slot slot = 0; slot < op.results.size(); ++slot) {
      const Slot viewed = facts.viewed_by(slot);
      if (facts.kind == OpKind::Unpack && facts.first_member + slot < call.in(0).members.size()) {
        take(call.results[slot], call.in(0).members[facts.first_member + slot]);
      } else if (viewed != kNone && (facts.update || facts.is_statistic(viewed))) {
        fill(call.results[slot], call.in(viewed));
      }
    }
    if ((facts.is_copy() || facts.kind == OpKind::Wait) && call.has(0)) fill(call.results[0], call.in(0));
    if (!call.record.signature) return;
    for (const Alias like : call.record.signature->shaped_like) {
      if (call.has(like.operand)) fill(call.results[like.result], call.in(like.operand));
    }
  }

  /// The ops in a block have counted their own.
  void follow_writes(ShapeCall& call) {
    const Op& op = call.op;
    const auto count = [](const auto& self, const Inferred& value) -> void {
      ++*value.writes;
      for (const Inferred& member : value.members) self(self, member);
    };
    op.for_each_use([&](Slot slot, ValueId value) {
      if (call.blocks.empty() ? op.facts.may_write(slot) : std::ranges::count(op.facts.writes, slot) > 0)
        count(count, values_[value]);
    });
    for (const Alias view : op.facts.views) {
      Inferred& result = call.results[view.result];
      result.writes = call.in(view.operand).writes;
      result.writes_seen = *result.writes;
    }
  }

  void record_size(ValueId id) {
    const Type type = with_true_ones(program_.sized_type_of(id), values_[id]);
    if (!is_open(type)) return;
    Value& value = program_.values[id];
    value.has_bound_for_size = !is_exact(values_[id]) && most_bytes(type, values_[id]) > 0;
    try {
      value.sized = program_.types.intern(sized_type(type, values_[id]));
    } catch (const Error& error) {
      throw error.at(program_.label(id));
    }
  }

  /// Only where it starts, and not at each op that follows.
  void note_lack_of_bound(OpId id) {
    const Op& op = program_.ops[id];
    const auto lacks_bound = [&](ValueId value) {
      return program_.is_on_device(value) && !values_[value].stack && is_open(program_.type_of(value)) &&
             !std::isfinite(most_bytes(program_.type_of(value), values_[value]));
    };
    bool inherits =
        op.facts.effect == Effect::Output || (op.facts.effect == Effect::Input && nesting_.depth == 0);
    op.for_each_use([&](Slot /*slot*/, ValueId value) { inherits |= lacks_bound(value); });
    if (!inherits && (!std::isfinite(op.block_bytes) || std::ranges::any_of(op.results, lacks_bound)))
      program_.unbounded.push_back(program_.place(id));
  }

  Program& program_;
  const std::vector<OpId>& producers_;
  Nesting& nesting_;
  std::vector<Inferred> values_;
  std::multimap<ValueId, ValueId> gradients_;
  bool checks_declared_sizes_ = false;
};

}  // namespace

Inferred either(const Inferred& a, const Inferred& b) {
  if (a.dims.size() != b.dims.size() || a.members.size() != b.members.size())
    return {.dims = a.dims.size() > b.dims.size() ? a.dims : b.dims};
  Inferred both{.stack = a.stack ? a.stack : b.stack};
  for (std::size_t i = 0; i < a.dims.size(); ++i) both.dims.push_back(either(a.dims[i], b.dims[i]));
  for (std::size_t i = 0; i < a.members.size(); ++i)
    both.members.push_back(either(a.members[i], b.members[i]));
  const Sizes* first = a.known_contents();
  const Sizes* second = b.known_contents();
  if (first == nullptr || second == nullptr || first->size() != second->size()) return both;
  both.contents.emplace();
  for (std::size_t i = 0; i < first->size(); ++i) both.contents->push_back(either((*first)[i], (*second)[i]));
  return both;
}

Type with_true_ones(Type type, const Inferred& value) {
  for (std::size_t axis = 0; type.is_tensor() && axis < type.dims.size() && axis < value.dims.size();
       ++axis) {
    if (type.dims[axis] == 1 && !value.dims[axis].is_always(1)) type.dims[axis] = kDynamic;
  }
  return type;
}

double most_bytes(const Type& type, const Inferred& value) {
  if (value.stack) return value.stack->bytes;
  double bytes =
      type.is_tensor() ? static_cast<double>(bytes_of(type.element)) : (is_container(type) ? 1 : 0);
  for (const Size& size : value.dims) bytes = bytes == 0 || size.high() == 0 ? 0 : bytes * size.high();
  for (std::size_t i = 0; i < type.members.size() && i < value.members.size(); ++i)
    bytes += most_bytes(type.members[i], value.members[i]);
  return bytes;
}

Slot ShapeCall::slot(std::string_view operand) const {
  return record.signature ? record.signature->operand(operand) : kNone;
}

bool ShapeCall::has(Slot operand) const {
  return operand < op.operands.size() && op.operands[operand] != kNone &&
         program.type_of(op.operands[operand]).kind != Type::Kind::Absent;
}

const Inferred& ShapeCall::in(Slot operand) const { return values_.at(op.operands.at(operand)); }

Sizes ShapeCall::numbers(Slot operand) const {
  const Inferred& value = in(operand);
  const bool is_tuple = program.type_of(op.operands[operand]).kind == Type::Kind::Tuple;
  Sizes all;
  for (const Inferred& part : is_tuple ? value.members : std::vector{value}) {
    if (const Sizes* contents = part.known_contents()) {
      all.insert(all.end(), contents->begin(), contents->end());
      continue;
    }
    const Size count = product(part.dims);
    if (!count.is_exact() || count.high() > kMostContents) fail("the value's contents are not followed");
    std::generate_n(std::back_inserter(all), static_cast<std::size_t>(count.high()), Size::unknown);
  }
  return all;
}

Sizes ShapeCall::setting(std::string_view name) const {
  if (has(slot(name))) return numbers(slot(name));
  Sizes all;
  if (const Attribute* found = op.attribute(name)) {
    for (const AttributeValue& item :
         found->value.real() ? AttributeList{found->value} : found->value.items()) {
      const double number = item.real().value_or(NAN);
      all.push_back(std::isfinite(number) ? number : Size::unknown());
    }
  }
  return all;
}

Integers ShapeCall::integers(std::string_view name) const {
  Integers all;
  for (const Size& number : setting(name)) {
    if (!number.is_exact() || std::abs(number.high()) > static_cast<double>(kMostBytes))
      fail("the value is not known");
    all.push_back(static_cast<std::int64_t>(number.high()));
  }
  return all;
}

void ShapeCall::set(Slot result, const Sizes& dims) {
  fill(results.at(result).dims, dims);
  for (Inferred& member : results[result].members) fill(member.dims, dims);
}

void ShapeCall::set_member(Slot result, std::size_t member, const Sizes& dims) {
  fill(results.at(result).members.at(member).dims, dims);
}

void ShapeCall::set_numbers(Sizes numbers) {
  Inferred& result = results.at(0);
  if (product(result.dims).high() == static_cast<double>(numbers.size()))
    result.contents = std::move(numbers);
}

std::size_t axis_at(std::int64_t axis, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  if (axis < -count || axis >= count) fail("there is no axis {}", axis);
  return static_cast<std::size_t>(axis < 0 ? axis + count : axis);
}

std::vector<Inferred> infer_formulas(Program program, const InputLengths& length) {
  program.bindings.clear();
  bind_sizes(program);
  const std::vector<OpId> producers = program.producers();
  Nesting nesting;
  return Inference(program, producers, nesting).run_distrustfully(length);
}

std::vector<Inferred> infer_shapes(Program& program, const std::vector<OpId>& producers, Nesting& nesting,
                                   const std::vector<Inferred>* inputs) {
  program.unbounded.clear();
  const auto needs_inference = [&](const Op& op) {
    return !op.nested_ops.empty() || std::ranges::any_of(op.results, [&](ValueId result) {
      return is_open(program.dialect == Dialect::Paddle ? program.type_of(result)
                                                        : program.sized_type_of(result));
    });
  };
  if (inputs == nullptr && std::ranges::none_of(program.ops, needs_inference)) return {};
  std::vector<Inferred> outputs = Inference(program, producers, nesting).run(inputs);
  if (!program.unbound.empty()) program.unbounded.clear();
  return outputs;
}

}  // namespace graphopt
