#include "frameworks/paddle/shapes/shapes.hpp"

#include <cmath>
#include <map>

#include "frameworks/paddle/paddle.hpp"
#include "support/assert.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

std::pair<std::string_view, std::string_view> name_and_axes(std::string_view word) {
  const std::size_t sign = word.find('=');
  return {word.substr(0, sign), sign == std::string_view::npos ? "*" : word.substr(sign + 1)};
}

void read_axes(std::string_view letters, const Sizes& dims, std::map<char, Sizes>& found) {
  const bool has_star = letters.find('*') != std::string_view::npos;
  if (has_star ? dims.size() + 1 < letters.size() : dims.size() != letters.size())
    fail("an operand has another rank");
  std::size_t axis = 0;
  for (const char letter : letters) {
    const std::size_t end = axis + (letter == '*' ? dims.size() + 1 - letters.size() : 1);
    if (letter != '_') found[letter] = broadcast(found[letter], part_of(dims, axis, end));
    axis = end;
  }
}

void follow_pattern(std::string_view pattern, S call) {
  const std::size_t arrow = pattern.find(" -> ");
  std::map<char, Sizes> found{{'1', {1}}};
  for (const std::string_view word : split(pattern.substr(0, arrow), ' ')) {
    const auto [name, letters] = name_and_axes(word);
    GRAPHOPT_ASSERT(call.slot(name) != kNone);
    if (call.has(call.slot(name))) read_axes(letters, call.shape(name), found);
  }
  for (const std::string_view word : split(pattern.substr(arrow + 4), ' ')) {
    const auto [name, letters] = name_and_axes(word);
    Sizes dims;
    for (const char letter : letters)
      dims = joined(std::move(dims), found.contains(letter) ? found[letter] : Sizes{Size::unknown()});
    const Slot result = call.record.signature ? call.record.signature->result(name) : kNone;
    GRAPHOPT_ASSERT(result != kNone);
    call.set(result, dims);
  }
}

}  // namespace

void add_shapes(OpTable& ops, std::string_view names, const ShapeRule& rule) {
  for (const std::string_view name : split(names, ' ')) ops[name].shape = rule;
}

ShapeRule spelt(std::string_view pattern) {
  return [pattern](S call) { follow_pattern(pattern, call); };
}

Sizes part_of(const Sizes& dims, std::size_t first, std::size_t end) {
  if (first > end || end > dims.size()) fail("an operand has too few axes");
  return {dims.begin() + static_cast<std::ptrdiff_t>(first), dims.begin() + static_cast<std::ptrdiff_t>(end)};
}

Sizes with_axis(Sizes dims, std::int64_t axis, const Size& size) {
  dims[axis_at(axis, dims.size())] = size;
  return dims;
}

Sizes without_axis(Sizes dims, std::int64_t axis) {
  dims.erase(dims.begin() + static_cast<std::ptrdiff_t>(axis_at(axis, dims.size())));
  return dims;
}

Sizes joined(Sizes a, const Sizes& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

std::pair<Size, Size> slice_of(const Size& length, const Size& start, const Size& end, const Size& step) {
  const Size any = Size::between(0, length.high());
  if (!step.is_exact() || step.high() == 0) return {any, any};
  const double back = step.high() < 0 ? 1 : 0;
  const auto place = [&](const Size& at) {
    if (at.low() < 0 && at.high() >= 0) return Size::between(-back, length.high() - back);
    return at.high() < 0 ? maximum(at + length, -back) : minimum(at, length - back);
  };
  const Size first = place(start);
  const Size count = ceil_divide(maximum((place(end) - first) * (1 - 2 * back), 0), std::abs(step.high()));
  // A window that starts anywhere is still no longer than it is wide.
  const Size width = end - start;
  const bool is_window =
      !count.is_exact() && count.formula().empty() && width.is_exact() && width.high() > 0 && back == 0;
  return {first, is_window ? Size::between(0, std::min(count.high(), width.high())) : count};
}

void add_shape_rules(OpTable& ops) {
  for (const auto add_family :
       {add_tensor_shapes, add_layer_shapes, add_image_shapes, add_control_shapes, add_contents_rules})
    add_family(ops);
}

}  // namespace graphopt::paddle
