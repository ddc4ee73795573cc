#include "kernels/emitter.hpp"

#include <algorithm>

namespace graphopt::kernels {

View Emitter::allocate(Buffer::Region region, Element element, const Dims& dims, const Dims& order) {
  const View view = dense_view(static_cast<BufferId>(buffers.size()), element, dims, order);
  buffers.push_back({region, view.elements() * bytes_of(element)});
  return view;
}

View Emitter::constant(const std::vector<Index>& values) {
  const View view = allocate(Buffer::Region::Resident, Element::I64, {std::ssize(values)});
  buffers.back().contents.assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Index));
  return view;
}

void Emitter::emit(Kernel kernel) {
  std::vector<BufferId> sources;
  for (const View& view : kernel.views) {
    if (!view) fail("an operand or a result is missing");
    const Buffer& buffer = buffers[view.buffer];
    if (view.extent() * bytes_of(view.element) > buffer.bytes) fail("it reaches beyond a tensor's end");
    if (buffer.region == Buffer::Region::Host) fail("it computes on a tensor that is on the host");
  }
  const auto* map = std::get_if<Map>(&kernel.parameters);
  const std::size_t inputs =
      map != nullptr ? kernel.views.size() : std::min<std::size_t>(2, kernel.views.size());
  for (std::size_t i = 0; i < inputs; ++i)
    std::ranges::copy(buffers[kernel.views[i].buffer].sources, std::back_inserter(sources));
  if (kernel.views[0].element == Element::I64 || kernel.views[0].element == Element::I32) {
    std::ranges::sort(sources);
    buffers[kernel.views[0].buffer].sources.assign(sources.begin(),
                                                   std::unique(sources.begin(), sources.end()));
  }
  if (map == nullptr || kernel.views[0].elements() > 0) kernels.push_back(std::move(kernel));
}

void Emitter::assign(const View& output, const Formula& formula) {
  const View& input = formula.node().view;
  const bool is_there = input && input.buffer == output.buffer && input.offset == output.offset &&
                        input.shape() == output.shape() && input.is_contiguous() && output.is_contiguous();
  if (!is_there) emit(make_map({{output, formula}}));
}

void Emitter::sum(const Assignments& assignments, double scale) {
  Kernel kernel = make_map(assignments, Reduction::Sum, scale);
  if (kernel.views[0].elements() > 0) return emit(std::move(kernel));
  for (const auto& [output, formula] : assignments) assign(output, 0 * scale);
}

View Emitter::computed(const Formula& formula, const Dims& dims, Element element) {
  const View result = scratch(dims, element);
  assign(result, formula);
  return result;
}

View Emitter::summed(const Formula& terms, const Dims& dims, Element element, double scale) {
  const View result = scratch(dims, element);
  sum({{result, terms}}, scale);
  return result;
}

View Emitter::contiguous(const View& view, Element element) {
  return view.is_contiguous() && view.element == element ? view : computed(view, view.shape(), element);
}

View Emitter::reshape(const View& view, const Dims& dims) {
  const View reshaped = view.reshaped(dims);
  return reshaped ? reshaped : contiguous(view, view.element).reshaped(dims);
}

void Emitter::limit_indices(const View& index, Index limit) {
  if (!index || is_float(index.element) || index.element == Element::Bool)
    fail("its indices must be whole numbers");
  for (const BufferId source : buffers[index.buffer].sources) {
    Index& known = buffers[source].limit;
    known = known == 0 ? limit : std::min(known, limit);
  }
}

void Emitter::gather(const View& output, const View& source, const std::vector<Lookup>& lookups, bool wraps) {
  if (lookups.size() > Gather::kMostIndices) fail("it has more than {} indices", Gather::kMostIndices);
  if (output.element != source.element) fail("its result has another element type than its operand");
  Gather gather{.wraps = wraps, .op = op};
  std::vector<View> views{output, source.broadcast(output.shape()), status};
  for (const auto& [index, limit, stride] : lookups) {
    limit_indices(index, limit);
    gather.limits[gather.indices] = limit;
    gather.strides[gather.indices++] = stride;
    views.push_back(index.broadcast(output.shape()));
  }
  emit({gather, std::move(views)});
}

void Emitter::scatter(const View& target, Index axis, const View& index, const View& source, bool adds) {
  if (target.element != source.element) fail("it writes another element type than its target's");
  Dims shape = target.shape();
  shape[static_cast<std::size_t>(target.axis(axis))] =
      index.broadcast(broadcast_dims(index.shape(), Dims(shape.size(), 1))).dim(axis);
  limit_indices(index, target.dim(axis));
  if (target.elements() == 0) return;
  emit({Scatter{adds, op},
        {target.transposed(axis, -1), source.broadcast(shape).transposed(axis, -1), status,
         index.broadcast(shape).transposed(axis, -1)}});
}

void Emitter::draw(const View& output, Sequence sequence, const View& stream) {
  if (stream && stream.elements() == 0) fail("its seed is empty");
  emit({sequence, {output, stream ? stream : generator}});
  if (!stream) assign(generator, generator + 1);
}

void Emitter::suggest(const View& view, Buffer::Start start, double value) {
  if (!view) return;
  buffers[view.buffer].start = start;
  buffers[view.buffer].start_value = value;
}

}  // namespace graphopt::kernels
