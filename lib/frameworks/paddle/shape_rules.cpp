// The sizes of dynamic dimensions that do not simply follow an operand's. Paddle computes shapes with
// ordinary ops, so a rule first works out the small vectors that an op is given.

#include <cmath>

#include "frameworks/paddle/paddle.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

using Numbers = std::optional<std::vector<double>>;

/// Follows a value back to constants and to the shapes of tensors.
class ShapeEvaluator {
 public:
  explicit ShapeEvaluator(const OpContext& call) : call_(call) {}

  Numbers evaluate(ValueId value) {
    const Op* op = call_.producer(value);
    if (op == nullptr || --visits_left_ < 0 || framework().ops.match(*op) == nullptr) return {};
    const std::string_view name = std::string_view(op->name).substr(op->name.find('.') + 1);
    if (name == "full") return call_.type(value).elements() == 1 ? numbers_in(*op, "value") : Numbers();
    if (name == "full_int_array") return numbers_in(*op, "value");
    if (op->operands.empty()) return {};
    if (name == "shape" || name == "shape64") {
      const Type& type = call_.type(op->operands[0]);
      return type.is_dynamic() ? Numbers() : std::vector<double>(type.dims.begin(), type.dims.end());
    }
    if (name == "combine") return joined(op->operands);
    Numbers result = evaluate(op->operands[0]);
    if (!result) return {};
    if (!apply(*op, name, *result)) return {};
    for (double& number : *result) number = is_float(call_.type(value).element) ? number : std::trunc(number);
    return result;
  }

 private:
  static Numbers numbers_in(const Op& op, std::string_view attribute) {
    const Attribute* found = op.attribute(attribute);
    if (found == nullptr) return {};
    std::vector<double> numbers;
    for (const AttributeValue& item :
         found->value.real() ? AttributeList{found->value} : found->value.items())
      numbers.push_back(item.real().value_or(NAN));
    return numbers;
  }

  Numbers joined(const std::vector<ValueId>& parts) {
    std::vector<double> all;
    for (const ValueId part : parts) {
      const Numbers numbers = evaluate(part);
      if (!numbers) return {};
      all.insert(all.end(), numbers->begin(), numbers->end());
    }
    return all;
  }

  /// Turns the numbers of operand 0 into those of the result. False if it cannot.
  bool apply(const Op& op, std::string_view name, std::vector<double>& numbers) {
    for (const char* keeper :
         {"cast", "assign", "stack", "concat", "reshape", "squeeze", "unsqueeze", "full_with_tensor"}) {
      if (name == keeper)
        return call_.type(op.results[0]).dims.size() <= 1 &&
               call_.type(op.results[0]).elements() == std::ssize(numbers);
    }
    const Numbers other = op.operands.size() > 1 ? evaluate(op.operands[1]) : Numbers();
    if (!other || (other->size() != 1 && other->size() != numbers.size()) || other->empty()) return false;
    if (name == "slice") {
      const Numbers end = evaluate(op.operands[2]);
      const auto size = static_cast<double>(numbers.size());
      const auto place = [&](double at) {
        return convert<Index>(std::clamp(at < 0 ? at + size : at, 0.0, size));
      };
      if (!end || end->size() != 1) return false;
      numbers.resize(static_cast<std::size_t>(place(end->front())));
      numbers.erase(numbers.begin(), numbers.begin() + std::min(place(other->front()), std::ssize(numbers)));
      return true;
    }
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      const std::optional<double> result = arithmetic(op, name, numbers[i], (*other)[i % other->size()]);
      if (!result) return false;
      numbers[i] = *result;
    }
    return true;
  }

  static std::optional<double> arithmetic(const Op& op, std::string_view name, double a, double b) {
    const double bias = op.get("bias", 0.0);
    if (name == "scale") return op.get("bias_after_scale", true) ? a * b + bias : (a + bias) * b;
    if (name == "add") return a + b;
    if (name == "subtract") return a - b;
    if (name == "multiply") return a * b;
    if (name == "divide") return a / b;
    if (name == "floor_divide") return std::floor(a / b);
    if (name == "remainder") return a - b * std::floor(a / b);
    return std::nullopt;
  }

  const OpContext& call_;
  int visits_left_ = 256;
};

std::int64_t times(std::int64_t a, std::int64_t b) {
  return a < 0 || b < 0 || (b > 0 && a > kMostBytes / b) ? kDynamic : a * b;
}

/// The place of an axis in `dims`, if it has one.
std::int64_t* axis_in(Integers& dims, std::int64_t axis) {
  if (axis < -std::ssize(dims) || axis >= std::ssize(dims)) return nullptr;
  return &dims[static_cast<std::size_t>(axis < 0 ? axis + std::ssize(dims) : axis)];
}

constexpr std::int64_t kDropped = -2;

Integers without_axes(Integers dims, const Integers& axes) {
  for (const std::int64_t axis : axes) {
    if (std::int64_t* size = axis_in(dims, axis)) *size = kDropped;
  }
  std::erase(dims, kDropped);
  return dims;
}

Integers given_shape(const OpContext& call) {
  return known_integers(call, call.op.name.ends_with("full_with_tensor") ? 1 : 0);
}

Integers broadcast_shape(const OpContext& call) {
  Integers dims;
  for (Slot slot = 0; slot < call.op.operands.size(); ++slot) dims = broadcast_dims(dims, call.dims(slot));
  return dims;
}

// A size of 0 is the operand's. One of -1 is left to the count of elements.
Integers reshape_shape(const OpContext& call) {
  const Type& source = call.type(call.op.operands[0]);
  Integers dims = known_integers(call, 1);
  std::int64_t others = 1;
  for (std::size_t i = 0; i < dims.size(); ++i) {
    if (dims[i] == 0 && i < source.dims.size()) dims[i] = source.dims[i];
    if (dims[i] != kDynamic) others = times(others, dims[i]);
  }
  if (others > 0 && !source.is_dynamic() && std::ranges::count(dims, kDynamic) == 1)
    std::ranges::replace(dims, kDynamic, source.elements() / others);
  return dims;
}

/// For expand and tile, whose numbers line up with the operand's last axes.
template <bool kRepeats>
Integers spread_shape(const OpContext& call) {
  Integers dims = call.dims(0);
  Integers numbers = known_integers(call, 1);
  if (numbers.empty()) return {};
  while (dims.size() < numbers.size()) dims.insert(dims.begin(), 1);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    std::int64_t& size = dims[dims.size() - numbers.size() + i];
    size = kRepeats ? times(size, numbers[i]) : (numbers[i] < 0 ? size : numbers[i]);
  }
  return dims;
}

Integers arange_shape(const OpContext& call) {
  ShapeEvaluator evaluator(call);
  std::vector<double> bounds;
  for (const ValueId operand : call.op.operands) {
    const Numbers numbers = evaluator.evaluate(operand);
    if (!numbers || numbers->size() != 1) return {};
    bounds.push_back(numbers->front());
  }
  return {std::clamp<Index>(convert<Index>(std::ceil((bounds[1] - bounds[0]) / bounds[2])), 0, kMostBytes)};
}

Integers slice_shape(const OpContext& call) {
  Integers dims = call.dims(0);
  const Integers axes = call.op.get("axes", Integers());
  const Integers starts = known_integers(call, 1);
  const Integers ends = known_integers(call, 2);
  const Integers steps = call.op.operands.size() > 3 ? known_integers(call, 3) : Integers(axes.size(), 1);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    std::int64_t* size = axis_in(dims, axes[i]);
    if (size == nullptr) return {};
    if (*size < 0 || std::min({starts.size(), ends.size(), steps.size()}) <= i || steps[i] == 0) {
      *size = kDynamic;
      continue;
    }
    const Index back = steps[i] < 0 ? 1 : 0;
    const auto place = [&](Index at) {
      return std::clamp<Index>(at < 0 ? at + *size : at, -back, *size - back);
    };
    const Index step = std::abs(std::clamp(steps[i], -kMostBytes, kMostBytes));
    *size = (std::max<Index>((place(ends[i]) - place(starts[i])) * (1 - 2 * back), 0) + step - 1) / step;
  }
  return without_axes(dims, call.op.get("decrease_axis", Integers()));
}

Integers reduction_shape(const OpContext& call) {
  const Integers axes =
      call.op.operands.size() > 1 ? known_integers(call, 1) : call.op.get("axis", Integers());
  if (axes.empty()) return {};
  const Integers dims = call.dims(0);
  return call.type(call.op.results[0]).dims.size() == dims.size() ? dims : without_axes(dims, axes);
}

Integers stack_shape(const OpContext& call) {
  const std::vector<Type>& parts = call.type(call.op.operands[0]).members;
  if (parts.empty()) return {};
  Integers dims = parts[0].dims;
  const auto axis = std::clamp(call.op.get<std::int64_t>("axis", 0), -std::ssize(dims) - 1, std::ssize(dims));
  dims.insert(axis < 0 ? dims.end() + axis + 1 : dims.begin() + axis, std::ssize(parts));
  return dims;
}

Integers gather_shape(const OpContext& call) {
  Integers dims = call.dims(0);
  const Integers axis =
      call.op.operands.size() > 2 ? known_integers(call, 2) : Integers{call.op.get<std::int64_t>("axis", 0)};
  std::int64_t* size = axis.size() == 1 ? axis_in(dims, axis[0]) : nullptr;
  if (size == nullptr) return {};
  *size = call.dims(1).empty() ? kDropped : call.dims(1)[0];
  return without_axes(dims, {});
}

Integers pad3d_shape(const OpContext& call) {
  Integers dims = call.dims(0);
  const Integers amounts = known_integers(call, 1);
  if (dims.size() != 5 || amounts.size() != 6) return {};
  const std::size_t last = call.op.get<std::string>("data_format", "").ends_with('C') ? 3 : 4;
  for (std::size_t i = 0; i < 6; ++i) {
    std::int64_t& size = dims[last - i / 2];
    if (size >= 0) size = std::max<Index>(size + std::clamp(amounts[i], -kMostBytes, kMostBytes), 0);
  }
  return dims;
}

}  // namespace

Integers known_integers(const OpContext& call, Slot operand) {
  Integers integers;
  for (const double number :
       ShapeEvaluator(call).evaluate(call.op.operands[operand]).value_or(std::vector<double>()))
    integers.push_back(convert<Index>(number));
  return integers;
}

void add_shape_rules(OpTable& ops) {
  const auto add = [&](std::string_view names, Integers (*rule)(const OpContext&)) {
    for (const std::string_view name : split(names, ' ')) ops[name].shape = rule;
  };
  add("full_with_tensor empty uniform gaussian randint", given_shape);
  add("add subtract multiply divide maximum minimum elementwise_pow floor_divide remainder less_than "
      "less_equal "
      "greater_than greater_equal equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or "
      "bitwise_xor where masked_fill",
      broadcast_shape);
  add("reshape", reshape_shape);
  add("expand", spread_shape<false>);
  add("tile", spread_shape<true>);
  add("arange", arange_shape);
  add("linspace", [](const OpContext& call) { return known_integers(call, 2); });
  add("slice strided_slice", slice_shape);
  add("sum mean prod max min amax amin any all logsumexp argmax argmin", reduction_shape);
  add("stack", stack_shape);
  add("gather index_select", gather_shape);
  add("expand_as take_along_axis index_sample", [](const OpContext& call) { return call.dims(1); });
  add("pad3d", pad3d_shape);
}

}  // namespace graphopt::paddle
