// The contents of small tensors, from which programs compute shapes and the conditions of loops.

#include <cmath>
#include <numeric>

#include "frameworks/paddle/shapes/shapes.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

using Binary = Size (*)(const Size&, const Size&);

bool is_whole(const Size& size) {
  return size.low() == std::floor(size.low()) && size.high() == std::floor(size.high());
}

Size truth(bool may_be_false, bool may_be_true) {
  return may_be_false && may_be_true ? Size::between(0, 1) : Size(may_be_true ? 1 : 0);
}

Size is_nonzero(const Size& size) {
  return truth(size.low() <= 0 && size.high() >= 0, !size.is_exact() || size.low() != 0);
}

Size is_less(const Size& a, const Size& b) { return truth((b - a).low() <= 0, (b - a).high() > 0); }

/// As the result's type holds it.
Size converted(const Size& size, Element element) {
  if (element == Element::Bool) return is_nonzero(size);
  if (element == Element::F64 || (is_whole(size) && !is_float(element))) return size;
  if (!is_float(element)) return size.through(std::trunc);
  const double most_exact = element == Element::F32 ? 0x1p24 : 0x1p8;
  if (is_whole(size) && std::max(-size.low(), size.high()) <= most_exact) return size;
  if (element != Element::F32 || std::max(-size.low(), size.high()) > 1e38) return Size::unknown();
  return size.through([](double number) { return static_cast<double>(static_cast<float>(number)); });
}

void give(S c, Sizes numbers) {
  for (Size& number : numbers) number = converted(number, c.type(c.op.results[0]).element);
  c.set_numbers(std::move(numbers));
}

void fill(S c, const Size& number) {
  give(c, Sizes(static_cast<std::size_t>(product(c.results[0].dims).high()), number));
}

/// For any rank if all elements keep their order.
void keep_order(S c) {
  const bool joins = !c.in(0).members.empty();
  if (!joins || c.results[0].dims.size() <= 1) give(c, c.numbers(0));
}

template <typename Function>
void map_numbers(S c, const Function& function) {
  Sizes numbers = c.numbers(0);
  for (Size& number : numbers) number = function(number);
  give(c, std::move(numbers));
}

ShapeRule binary(Binary function) {
  return [function](S c) {
    const Sizes a = c.numbers(0);
    const Sizes b = c.numbers(1);
    if (a.size() != 1 && b.size() != 1 && (c.results[0].dims.size() > 1 || a.size() != b.size())) return;
    Sizes numbers;
    for (std::size_t i = 0; i < std::max(a.size(), b.size()); ++i)
      numbers.push_back(function(a.at(a.size() == 1 ? 0 : i), b.at(b.size() == 1 ? 0 : i)));
    give(c, std::move(numbers));
  };
}

Size divide(const Size& a, const Size& b) {
  if (!b.is_exact() || b.high() == 0) return Size::unknown();
  const auto [low, high] = std::minmax({a.low() / b.high(), a.high() / b.high()});
  const Size whole = floor_divide(a, b);
  return (whole * b).is_same_as(a) ? whole : Size::between(low, high);
}

Size remainder(const Size& a, const Size& b) {
  if (a.is_exact() && b.is_exact()) return a - floor_divide(a, b) * b;
  return b.low() > 0 ? Size::between(0, b.high()) : Size::unknown();
}

void scale(S c) {
  const Size factor = c.size("scale");
  const Size bias = c.size("bias");
  const bool adds_last = c.op.get("bias_after_scale", true);
  // A formula has whole coefficients.
  const auto times = [&](const Size& size) {
    return is_whole(factor) ? size * factor : (size * factor).through([](double number) { return number; });
  };
  map_numbers(c, [&](const Size& size) { return adds_last ? times(size) + bias : times(size + bias); });
}

template <double (*kFunction)(double)>
void round_numbers(S c) {
  map_numbers(c, [](const Size& size) { return is_whole(size) ? size : size.through(kFunction); });
}

void power(S c) {
  const Size exponent = c.size("y");
  map_numbers(c, [&](const Size& size) {
    const double result = std::pow(size.high(), exponent.high());
    if (exponent.is_always(2)) return size * size;
    return size.is_exact() && std::isfinite(result) ? Size::between(result, result) : Size::unknown();
  });
}

std::size_t position(const Size& at, std::size_t count) {
  if (!at.is_exact() || std::abs(at.high()) > static_cast<double>(count))
    fail("the op's position is not known");
  return axis_at(static_cast<std::int64_t>(at.high()), count);
}

void slice_numbers(S c) {
  if (c.shape(0).size() != 1) return;
  const Sizes all = c.numbers(0);
  const Size step = c.has(3) ? c.number(3) : 1;
  const auto [first, count] = slice_of(c.shape(0)[0], c.number(1), c.number(2), step);
  Sizes numbers;
  while (static_cast<double>(numbers.size()) < count.high())
    numbers.push_back(all[position(first + step * static_cast<double>(numbers.size()), all.size())]);
  give(c, std::move(numbers));
}

void gather_numbers(S c) {
  if (c.shape(0).size() != 1) return;
  const Sizes all = c.numbers(0);
  Sizes numbers;
  for (const Size& at : c.numbers(1)) numbers.push_back(all[position(at, all.size())]);
  give(c, std::move(numbers));
}

void split_numbers(S c) {
  if (c.shape(0).size() != 1) return;
  const Sizes all = c.numbers(0);
  std::size_t next = 0;
  for (Inferred& member : c.results[0].members) {
    const Size count = product(member.dims);
    if (!count.is_exact() || count.high() > static_cast<double>(all.size())) return;
    member.contents = part_of(all, next, next + static_cast<std::size_t>(count.high()));
    next += member.contents->size();
  }
}

ShapeRule reduction(Binary function) {
  return [function](S c) {
    const Sizes all = c.numbers(0);
    if (!all.empty()) give(c, {std::accumulate(all.begin() + 1, all.end(), all[0], function)});
  };
}

Size add(const Size& a, const Size& b) { return a + b; }
Size multiply(const Size& a, const Size& b) { return a * b; }

}  // namespace

void add_contents_rules(OpTable& ops) {
  const auto rule = [&](std::string_view names, const ShapeRule& contents) {
    for (const std::string_view name : split(names, ' ')) ops[name].contents = contents;
  };
  rule("full full_with_tensor full_like", [](S c) { fill(c, c.size("value")); });
  rule("full_int_array", [](S c) { give(c, c.setting("value")); });
  rule("assign_value assign_value_", [](S c) { give(c, c.setting("values")); });
  rule("shape shape64", [](S c) { give(c, c.shape(0)); });
  rule("numel", [](S c) { give(c, {product(c.shape(0))}); });
  rule(
      "cast assign assign_out_ share_data memcpy memcpy_d2h memcpy_h2d reshape squeeze unsqueeze flatten "
      "stack concat",
      keep_order);
  rule("slice strided_slice", slice_numbers);
  rule("gather index_select", gather_numbers);
  rule("split split_with_num unstack unbind", split_numbers);

  rule("scale", scale);
  rule("increment", [](S c) { give(c, {c.number(0) + c.size("value")}); });
  rule("floor", round_numbers<std::floor>);
  rule("ceil", round_numbers<std::ceil>);
  rule("trunc", round_numbers<std::trunc>);
  rule("sqrt", [](S c) { map_numbers(c, [](const Size& size) { return size.through(std::sqrt); }); });
  rule("pow", power);
  rule("clip", [](S c) {
    map_numbers(c, [&](const Size& size) { return minimum(maximum(size, c.size("min")), c.size("max")); });
  });
  rule("add", binary(add));
  rule("subtract", binary([](const Size& a, const Size& b) { return a - b; }));
  rule("multiply", binary(multiply));
  rule("divide", binary(divide));
  rule("floor_divide", binary(floor_divide));
  rule("remainder", binary(remainder));
  rule("maximum logical_or", binary(maximum));
  rule("minimum logical_and", binary(minimum));
  rule("sum", reduction(add));
  rule("prod", reduction(multiply));
  rule("max any", reduction(maximum));
  rule("min all", reduction(minimum));

  rule("less_than", binary(is_less));
  rule("greater_than", binary([](const Size& a, const Size& b) { return is_less(b, a); }));
  rule("less_equal", binary([](const Size& a, const Size& b) { return 1 - is_less(b, a); }));
  rule("greater_equal", binary([](const Size& a, const Size& b) { return 1 - is_less(a, b); }));
  rule("not_equal", binary([](const Size& a, const Size& b) { return is_nonzero(a - b); }));
  rule("equal", binary([](const Size& a, const Size& b) { return 1 - is_nonzero(a - b); }));
  rule("logical_not", [](S c) { map_numbers(c, [](const Size& size) { return 1 - is_nonzero(size); }); });
}

}  // namespace graphopt::paddle
