#include "frameworks/lowering.hpp"

#include <fmt/ranges.h>

namespace graphopt {

using namespace kernels;

const Lowered& Lowering::operand(Slot slot) const {
  if (slot >= op.operands.size() || op.operands[slot] == kNone) fail("the op has no operand {}", slot);
  return frame.values[op.operands[slot]];
}

View Lowering::optional(Slot slot) const {
  if (slot >= op.operands.size() || op.operands[slot] == kNone || slot == op.facts.generator) return {};
  require(!frame.program.values[op.operands[slot]].is_input() ||
              !frame.program.sized_type_of(op.operands[slot]).is_dynamic(),
          "an input of unknown size");
  require(!operand(slot).numbers || operand(slot).view, "a computed size in place of a tensor");
  require(takes_padding || !operand(slot).count, "an operand whose size depends on the data");
  return operand(slot).view;
}

View Lowering::in(Slot slot) const {
  const View view = optional(slot);
  if (!view) fail("the op's operand {} is missing, or is no tensor", slot);
  return view;
}

std::vector<double> Lowering::numbers(Slot slot) const {
  const Lowered& value = operand(slot);
  if (value.numbers) return *value.numbers;
  const bool is_tuple = frame.program.type_of(op.operands[slot]).kind == Type::Kind::Tuple;
  std::vector<double> all;
  for (const View& part : is_tuple ? members(slot) : std::vector{value.view}) {
    const auto known = emit.known_values(part);
    if (!known) cannot_run("the op has no kernel for an operand {} that depends on the data", slot);
    all.insert(all.end(), known->begin(), known->end());
  }
  return all;
}

Dims Lowering::whole_numbers(Slot slot) const {
  Dims whole;
  for (const double each : numbers(slot)) whole.push_back(convert<Index>(each));
  return whole;
}

Formula Lowering::scalar(Slot slot) const {
  return operand(slot).numbers ? Formula(number(slot)) : Formula(in(slot).reshaped({}));
}

double Lowering::number(Slot slot) const {
  if (numbers(slot).size() != 1) fail("the op's operand {} must be one number", slot);
  return numbers(slot)[0];
}

ValueId Lowering::result_id(Slot slot) const {
  if (slot >= op.results.size()) fail("the op has no result {}", slot);
  return op.results[slot];
}

View Lowering::out(Slot slot) {
  if (slot >= op.results.size() || !frame.program.type_of(op.results[slot]).is_tensor()) return {};
  View& view = result(slot).view;
  const Type& type = frame.program.sized_type_of(op.results[slot]);
  require(is_supported(type.element), name_of(type.element));
  require(!type.is_dynamic() && !frame.program.values[op.results[slot]].has_bound_for_size,
          "a result whose size is not known beforehand");
  const Dims order = slot < op.facts.dim_orders.size() ? op.facts.dim_orders[slot] : Dims{};
  const Slot viewed = op.facts.viewed_by(slot);
  const bool is_copied_back = viewed != kNone && op.facts.may_write(viewed);
  if (!view)
    view = emit.allocate(is_copied_back ? Buffer::Region::Scratch : frame.region, type.element, type.dims,
                         order);
  return view;
}

View Lowering::out_in_place(Slot slot) {
  if (const Slot written = op.facts.viewed_by(slot); written != kNone && op.facts.may_write(written))
    set(slot, in(written));
  if (slot < op.results.size() && frame.reused[op.results[slot]] != kNone && !result(slot).view) {
    const View& old = frame.values[frame.reused[op.results[slot]]].view;
    if (old && old.is_contiguous() && !frame.values[frame.reused[op.results[slot]]].count)
      set(slot, old.reshaped(result_shape(slot)));
  }
  return out(slot);
}

std::vector<View> Lowering::out_members(Slot slot) {
  std::vector<View> views;
  require(!frame.program.values[result_id(slot)].has_bound_for_size,
          "a result whose size is not known beforehand");
  for (const Type& type : frame.program.sized_type_of(result_id(slot)).members) {
    require(!type.is_tensor() || (is_supported(type.element) && !type.is_dynamic()), "such a tuple");
    views.push_back(type.is_tensor() ? emit.allocate(frame.region, type.element, type.dims) : View());
    result(slot).members.push_back({views.back()});
  }
  return views;
}

std::vector<View> Lowering::members(Slot slot) const {
  std::vector<View> views;
  for (const auto& [view, count] : operand(slot).members) {
    require(!count, "an operand whose size depends on the data");
    views.push_back(view);
  }
  return views;
}

void Lowering::set(Slot slot, const View& view) {
  if (slot >= op.results.size() || !frame.program.type_of(op.results[slot]).is_tensor()) return;
  const Type& type = frame.program.sized_type_of(op.results[slot]);
  require(!type.is_dynamic(), "a result whose size is not known beforehand");
  if (!view || view.element != type.element || view.shape() != type.dims)
    fail("the op's result {} is declared as {}, but comes to {}{}", slot, to_string(type),
         name_of(view.element), view.shape());
  result(slot).view = view;
}

void Lowering::set_numbers(const std::vector<double>& numbers) {
  result().numbers = numbers;
  const View view = out();
  if (!view || numbers.empty()) return;
  if (numbers.size() == 1) return emit.assign(view, numbers[0]);
  std::vector<Index> whole;
  for (const double number : numbers) whole.push_back(convert<Index>(number));
  emit.assign(view, emit.constant(whole));
}

View Lowering::stream() const {
  if (op.facts.generator == kNone) return {};
  return dense_view(operand(op.facts.generator).view.buffer, Element::I64, {});
}

const AttributeValue* Lowering::attribute(std::string_view name) const {
  const Attribute* found = op.attribute(name);
  return found == nullptr || std::holds_alternative<std::monostate>(found->value) ? nullptr : &found->value;
}

AttributeList Lowering::items(std::string_view name) const {
  return attribute(name) == nullptr ? AttributeList() : attribute(name)->items();
}

Dims Lowering::integers(std::string_view name) const {
  if (const auto* one = op.find<Index>(name)) return {*one};
  if (attribute(name) != nullptr && op.find<Integers>(name) == nullptr)
    cannot_run("the op has no kernel for a '{}' that is not a list of fixed whole numbers", name);
  return op.get(name, Integers());
}

std::vector<double> Lowering::reals(std::string_view name) const {
  std::vector<double> all;
  for (const AttributeValue& item : items(name)) {
    const std::optional<double> number = item.real();
    if (!number) cannot_run("the op has no kernel for a '{}' that is not a list of fixed numbers", name);
    all.push_back(*number);
  }
  return all;
}

double Lowering::real(std::string_view name, std::optional<double> fallback) const {
  const std::optional<double> number = attribute(name) == nullptr ? fallback : attribute(name)->real();
  if (!number) fail("the op's attribute '{}' is missing, or is not a real number", name);
  return *number;
}

Index Lowering::integer(std::string_view name, std::optional<Index> fallback) const {
  if (const auto* number = op.find<Index>(name)) return *number;
  if (attribute(name) != nullptr || !fallback)
    fail("the op's attribute '{}' is missing, or is not a whole number", name);
  return *fallback;
}

View Lowering::inverse_deviation(const View& variance, std::string_view epsilon) {
  emit.suggest(variance, {0.5, 1.5});
  return emit.computed(1 / sqrt_of(variance + real(epsilon)), variance.shape(),
                       precision_for(variance.element));
}

LoweringRule elementwise(const std::function<Formula(Lowering&)>& formula) {
  return [=](Lowering& call) { call.emit.assign(call.out_in_place(), formula(call)); };
}

LoweringRule unary(Formula (*formula)(F)) {
  return elementwise([=](Lowering& call) { return formula(call.in(0)); });
}

LoweringRule unary(Function function) {
  return elementwise([=](Lowering& call) { return kernels::call(function, call.in(0)); });
}

void lower_top_k(Lowering& call, const View& count, Index axis) {
  const View input = call.in(0);
  const bool is_largest = call.flag("largest", true);
  if (!call.pads() && (!is_largest || input.rank != 1 || input.element != Element::F32))
    return sort(call.emit, call.out(0), call.out(1), input, axis, is_largest);
  require(is_largest, "a computed count of the smallest entries");
  top_k(call.emit, call.out(0), call.out(1), input, count);
  if (call.pads()) call.result(0).count = call.result(1).count = make_count(call.emit, count.reshaped({}));
}

void lower_op(const OpRecord& record, Lowering& call) {
  call.takes_padding = record.takes_padding;
  record.lower(call);
  for (const auto [result, operand] : call.op.facts.views) {
    const View made = call.result(result).view;
    if (!made || call.emit.buffers[made.buffer].region != Buffer::Region::Scratch ||
        !call.op.facts.may_write(operand) || made.buffer == call.in(operand).buffer)
      continue;
    call.emit.assign(call.in(operand), made);
    call.set(result, call.in(operand));
  }
  if (!record.takes_padding || !call.pads()) return;
  for (Slot slot = 0; !call.result().count && slot < call.op.operands.size(); ++slot)
    call.result().count = call.operand(slot).count;
}

void lower_exchange(Lowering& call, Index ranks) {
  const Facts& facts = call.op.facts;
  const bool gathers = facts.exchange == Exchange::Gather;
  require(facts.group.empty(), "a group that is not all the ranks");
  Emitter& emit = call.emit;
  call.takes_padding = true;
  for (Slot slot = 0; slot < call.op.operands.size(); ++slot) {
    const auto [source, count] = call.padded(slot);
    Element element = source.element;
    if (!gathers && element != Element::F64) element = is_float(element) ? Element::F32 : Element::I64;
    const Index parts = gathers ? ranks : 1;
    const View own = emit.contiguous(source, element).reshaped({source.elements()});
    const View all = ranks == 1 ? own : emit.scratch({own.elements() * parts}, element);
    const View sent = count ? count : emit.constant({own.elements()});
    if (ranks > 1) emit.emit({Collective{gathers}, {all, own, sent}});
    if (count) call.result(slot).count = make_count(emit, count * static_cast<double>(parts));
    pad(emit, {all, call.result(slot).count});
    const View result = call.out_in_place(slot);
    if (!result || result.elements() != all.elements()) fail("the op's result does not fit {} ranks", ranks);
    const View shaped = all.reshaped(result.shape());
    emit.assign(result, facts.exchange == Exchange::Mean ? shaped / static_cast<double>(ranks) : shaped);
  }
}

}  // namespace graphopt
