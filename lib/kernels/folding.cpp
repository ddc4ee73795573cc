// Paddle computes shapes, axes and bounds with ordinary ops. Running their kernels while compiling tells the
// ops that read them what they are.

#include <algorithm>
#include <array>

#include "kernels/bodies.hpp"
#include "kernels/emitter.hpp"

namespace graphopt::kernels {
namespace {

constexpr Index kMostFoldedItems = 1024;

template <typename T>
void run_here(const Map& map, const View* views) {
  if (map.reduction == Reduction::None) {
    for (Index item = 0; item < views[0].elements(); ++item) map_element<T>(map, views, item);
    return;
  }
  for (Index result = 0; result < count_of_reduction(views[0], false); ++result) {
    std::array<Total<T>, kMostOutputs> totals{};
    reduce_terms<T>(map, views, result, 0, 1, totals.data());
    for (int output = 0; output < map.outputs; ++output)
      store_total(map, views[output], locate_term(views[output], views[0], result, 0), totals.at(output));
  }
}

/// False for a kernel that shapes are not computed with.
bool run_here(const Kernel& kernel) {
  const View* views = kernel.views.data();
  if (const auto* map = std::get_if<Map>(&kernel.parameters)) {
    if (map->precision == Element::F32) run_here<float>(*map, views);
    if (map->precision == Element::F64) run_here<double>(*map, views);
    if (map->precision == Element::I64) run_here<Index>(*map, views);
    return true;
  }
  const auto run_items = [&](const auto* parameters) {
    for (Index item = 0; parameters != nullptr && item < count_of(*parameters, views); ++item)
      run_item(*parameters, views, item);
    return parameters != nullptr;
  };
  return run_items(std::get_if<Gather>(&kernel.parameters)) ||
         run_items(std::get_if<Sequence>(&kernel.parameters));
}

}  // namespace

void fold(Kernel kernel, std::vector<Buffer>& buffers) {
  std::int32_t status = 0;  // a bad index is reported when the step runs
  for (View& view : kernel.views)
    view.data = buffers[view.buffer].known ? buffers[view.buffer].known->data() : nullptr;
  if (std::holds_alternative<Gather>(kernel.parameters)) kernel.views[2].data = &status;
  const auto is_at_hand = [](const View& view) {
    return view.data != nullptr && view.elements() <= kMostFoldedItems;
  };
  if (std::ranges::all_of(kernel.views, is_at_hand) && run_here(kernel)) return;
  for (std::size_t i = 0; i < kernel.views.size(); ++i) {
    if (may_write(kernel, i)) buffers[kernel.views[i].buffer].known.reset();
  }
}

}  // namespace graphopt::kernels
