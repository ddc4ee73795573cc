#include "kernels/emitter.hpp"

#include <algorithm>
#include <numbers>

#include "kernels/bodies.hpp"

namespace graphopt::kernels {
namespace {

constexpr Index kMostKnownBytes = 256;
constexpr std::size_t kMostKernels = 2'000'000;

template <typename T>
View add_vector(Emitter& emit, Element element, const std::vector<T>& values) {
  const View view = emit.allocate(Buffer::Region::Resident, element, {std::ssize(values)});
  emit.set_contents(view.buffer, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
  return view;
}

}  // namespace

View Emitter::allocate(Buffer::Region region, Element element, const Dims& dims, const Dims& order) {
  const View view = dense_view(static_cast<BufferId>(buffers.size()), element, dims, order);
  Buffer& buffer = buffers.emplace_back(Buffer{region, view.elements() * bytes_of(element)});
  if (region != Buffer::Region::Resident && buffer.bytes <= kMostKnownBytes)
    buffer.known.emplace(static_cast<std::size_t>(buffer.bytes), '\0');
  return view;
}

void Emitter::set_contents(BufferId buffer, std::string contents) {
  if (std::ssize(contents) <= kMostKnownBytes) buffers[buffer].known = contents;
  buffers[buffer].contents = std::move(contents);
}

View Emitter::constant(const std::vector<Index>& values) { return add_vector(*this, Element::I64, values); }
View Emitter::real_constant(const std::vector<double>& values) {
  return add_vector(*this, Element::F64, values);
}

View Emitter::iota(Index count, Element element) {
  const View positions = scratch({count}, element);
  emit({Sequence{}, {positions}});
  return positions;
}

std::optional<std::vector<double>> Emitter::known_values(const View& view) const {
  if (!view || !buffers[view.buffer].known || view.elements() > kMostKnownBytes) return std::nullopt;
  std::string bytes = *buffers[view.buffer].known;
  if (view.extent() * bytes_of(view.element) > std::ssize(bytes)) return std::nullopt;
  View held = view;
  held.data = bytes.data();
  std::vector<double> values;
  for (Index i = 0; i < view.elements(); ++i) values.push_back(load<double>(held, held.locate(i)));
  return values;
}

void Emitter::emit(Kernel kernel) {
  for (const View& view : kernel.views) {
    if (!view) fail("an operand or a result is missing");
    const Buffer& buffer = buffers[view.buffer];
    if (view.extent() * bytes_of(view.element) > buffer.bytes) fail("the op reaches beyond a tensor's end");
    if (buffer.region == Buffer::Region::Host) fail("the op computes on a tensor that is on the host");
  }
  if (kernels.size() == kMostKernels)
    fail("the program needs more than the limit of {} kernels", kMostKernels);
  if (std::holds_alternative<Map>(kernel.parameters) && kernel.views[0].elements() == 0) return;
  follow_inputs(kernel, buffers);
  fold(kernel, buffers);
  kernels.push_back(std::move(kernel));
}

void Emitter::assign(const View& output, const Formula& formula) {
  const View& input = formula.node().view;
  const bool is_there = input && is_same(input, output);
  if (!is_there) emit(make_map({{output, formula}}));
}

void Emitter::reduce(const Assignments& assignments, Reduction reduction, double scale) {
  Kernel kernel = make_map(assignments, reduction, scale);
  if (kernel.views[0].elements() > 0) return emit(std::move(kernel));
  for (const auto& [output, formula] : assignments) assign(output, identity_of<double>(reduction) * scale);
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
    fail("the op's indices must be whole numbers");
  for (const BufferId source : buffers[index.buffer].suggestion.sources) {
    Index& known = buffers[source].suggestion.limit;
    known = known == 0 ? limit : std::min(known, limit);
  }
}

void Emitter::gather(const View& output, const View& source, const std::vector<Lookup>& lookups, bool wraps) {
  if (lookups.size() > Gather::kMostIndices) fail("the op has more than {} indices", Gather::kMostIndices);
  if (output.element != source.element) fail("the op's result has another element type than its operand");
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

void Emitter::scatter(const View& target, Index axis, const View& index, const View& source,
                      Reduction reduction) {
  if (target.element != source.element) fail("the op writes another element type than its target's");
  Dims shape = target.shape();
  shape[static_cast<std::size_t>(target.axis(axis))] =
      index.broadcast(broadcast_dims(index.shape(), Dims(shape.size(), 1))).dim(axis);
  limit_indices(index, target.dim(axis));
  if (target.elements() == 0) return;
  emit({Scatter{reduction, op},
        {target.transposed(axis, -1), source.broadcast(shape).transposed(axis, -1), status,
         index.broadcast(shape).transposed(axis, -1)}});
}

void Emitter::draw(const View& output, Sequence sequence, const View& stream) {
  if (stream && stream.elements() == 0) fail("the op's seed is empty");
  emit({sequence, {output, stream ? stream : generator}});
  if (!stream) assign(generator, generator + 1);
  // Half precision rounds some draws up to the bound that they must stay below.
  if (sequence.kind == Sequence::Kind::Uniform && is_float(output.element) && bytes_of(output.element) < 4)
    assign(output, choose(less(output, sequence.start + sequence.step), output, sequence.start));
}

void Emitter::draw_seed(const View& seed, const View& stream) {
  assign(seed, stream ? stream : generator);
  if (!stream) assign(generator, generator + 1);
}

// The Box-Muller transform.
void Emitter::draw_normal(const View& output, const Formula& mean, const Formula& deviation,
                          const View& stream) {
  const View pairs = scratch({2, output.elements()});
  draw(pairs, {Sequence::Kind::Uniform}, stream);
  const auto half = [&](Index which) { return pairs.selected(0, which).reshaped(output.shape()); };
  const Formula normal =
      sqrt_of(log_of(1 - half(0)) * -2) * call(Function::Cos, half(1) * (2 * std::numbers::pi));
  assign(output, normal * deviation + mean);
}

void Emitter::suggest(const View& view, Suggestion::Range range) {
  if (view) buffers[view.buffer].suggestion.range = range;
}

}  // namespace graphopt::kernels
