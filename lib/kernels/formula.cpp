#include "kernels/formula.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace graphopt::kernels {
namespace {

bool is_constant(const Formula& formula, double value) {
  return formula.node().function == Function::Constant && formula.node().constant == value;
}

class Assembler {
 public:
  Map map;
  std::vector<View> views;

  std::uint8_t add(const Formula& formula) {
    const Formula::Node& node = formula.node();
    if (const auto known = registers_.find(&node); known != registers_.end()) return known->second;
    Instruction step{node.function, 0, 0, 0, node.constant};
    if (node.function == Function::Load) {
      for (int i = 0; i < map.size; ++i) {
        if (map.code[i].function == Function::Load && is_same(views[map.code[i].a], node.view))
          return static_cast<std::uint8_t>(i);
      }
      step.a = static_cast<std::uint8_t>(views.size());
      views.push_back(node.view);
    } else if (node.operands.empty()) {
      for (int i = 0; i < map.size; ++i) {
        if (map.code[i].function == Function::Constant &&
            from_bits<Index>(map.code[i].constant) == from_bits<Index>(node.constant))
          return static_cast<std::uint8_t>(i);
      }
    } else {
      step.a = step.b = step.c = add(node.operands[0]);
      if (node.operands.size() > 1) step.b = add(node.operands[1]);
      if (node.operands.size() > 2) step.c = add(node.operands[2]);
    }
    if (map.size == kMostInstructions || views.size() > kMostViews)
      fail("a formula is too long for one kernel");
    map.code[map.size] = step;
    return registers_[&node] = static_cast<std::uint8_t>(map.size++);
  }

 private:
  std::map<const Formula::Node*, std::uint8_t> registers_;
};

// Type promotion that keeps integers exact: int64 if there are no floats, and float64 if the two are mixed.
Element precision_of(const Map& map, const std::vector<View>& views) {
  const auto has = [&](auto test) { return std::ranges::any_of(views, test, &View::element); };
  const bool has_fractions = std::any_of(map.code, map.code + map.size, [](const Instruction& step) {
    return step.constant != std::trunc(step.constant) || std::isinf(step.constant);
  });
  if (!has(is_float)) return has_fractions ? Element::F64 : Element::I64;
  const auto is_wide = [](Element e) { return e == Element::F64 || e == Element::I64 || e == Element::I32; };
  return has(is_wide) ? Element::F64 : Element::F32;
}

// Dimension coalescing: sorts axes by the largest view's strides, and merges neighbours that are contiguous
// in every view.
void simplify_axes(std::vector<View>& views) {
  const View& guide = *std::ranges::max_element(views, {}, [](const View& view) {
    Index distinct = 1;
    for (int axis = 0; axis < view.rank; ++axis) distinct *= view.strides[axis] != 0 ? view.dims[axis] : 1;
    return distinct;
  });
  Dims order(static_cast<std::size_t>(guide.rank));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](Index axis) { return static_cast<std::uint64_t>(guide.strides[axis] - 1); });
  for (View& view : views) view = view.permuted(order);

  int rank = 0;
  for (int axis = 0; axis < std::ssize(order); ++axis) {
    if (views[0].dims[axis] == 1) continue;
    const bool merges = rank > 0 && std::ranges::all_of(views, [&](const View& view) {
                          return view.strides[rank - 1] == view.strides[axis] * view.dims[axis];
                        });
    rank += merges ? 0 : 1;
    for (View& view : views) {
      view.dims[rank - 1] = view.dims[axis] * (merges ? view.dims[rank - 1] : 1);
      view.strides[rank - 1] = view.strides[axis];
    }
  }
  for (View& view : views) {
    if (rank == 0) view.dims[0] = view.strides[0] = 1;
    view.rank = std::max(rank, 1);
  }
}

}  // namespace

Formula operator*(const Formula& a, const Formula& b) {
  return is_constant(b, 1) ? a : Formula(Function::Multiply, {a, b});
}

Formula power(const Formula& base, const Formula& exponent) {
  if (is_constant(exponent, 1)) return base;
  if (is_constant(exponent, 0.5)) return sqrt_of(base);
  if (is_constant(exponent, 2)) return base * base;
  if (is_constant(exponent, 3)) return base * base * base;
  return {Function::Power, {base, exponent}};
}

Kernel make_map(const Assignments& assignments, Reduction reduction, double scale) {
  Assembler assembler;
  Map& map = assembler.map;
  std::vector<View>& views = assembler.views;
  for (const auto& [output, formula] : assignments) {
    if (!output) fail("a result is missing");
    if (output.shape() != assignments[0].first.shape()) fail("the op's results differ in shape");
    views.push_back(output);
  }
  for (const auto& [output, formula] : assignments) map.results[map.outputs++] = assembler.add(formula);
  map.precision = precision_of(map, views);
  map.reduction = reduction;
  map.scale = scale;

  Dims shape = views[0].shape();
  if (reduction != Reduction::None) {
    for (const View& view : views) shape = broadcast_dims(shape, view.shape());
  }
  for (View& view : views) view = view.broadcast(shape);
  simplify_axes(views);
  return {map, std::move(views)};
}

}  // namespace graphopt::kernels
