#include "kernels/padding.hpp"

#include "kernels/indexing.hpp"

namespace graphopt::kernels {
namespace {

View iota(Emitter& emit, const View& vector) {
  if (vector.rank != 1) fail("the op needs a vector");
  return emit.iota(vector.dims[0]);
}

// A separate kernel, so that positions are compared as integers and not as floats.
View valid_mask(Emitter& emit, const Padded& padded) {
  return emit.computed(less(iota(emit, padded.vector), padded.count), padded.vector.shape(), Element::Bool);
}

}  // namespace

View make_count(Emitter& emit, const Formula& count) {
  const View scalar = emit.allocate(Buffer::Region::Resident, Element::I64, {});
  emit.assign(scalar, count);
  return scalar;
}

void pad(Emitter& emit, const Padded& padded) {
  if (!padded.count || padded.vector.elements() == 0) return;
  const View first = emit.computed(padded.vector.selected(0, 0), {}, padded.vector.element);
  emit.assign(padded.vector, choose(valid_mask(emit, padded), padded.vector, first));
}

View take_prefix(Emitter& emit, const View& output, const View& vector, const View& count) {
  const Padded result{output, make_count(emit, count.reshaped({}))};
  emit.assign(output, vector.sliced(0, 0, output.dim(0)));
  pad(emit, result);
  return result.count;
}

View concatenate_padded(Emitter& emit, const View& output, const std::vector<Padded>& parts) {
  const View end = make_count(emit, 0);
  for (const auto& [vector, count] : parts) {
    const Formula length = count ? Formula(count) : Formula(static_cast<double>(vector.elements()));
    const View positions = iota(emit, vector);
    emit.assign(positions, end + choose(less(positions, length), positions, 0));
    emit.scatter(output, 0, positions, vector, Reduction::None);
    emit.assign(end, end + length);
  }
  pad(emit, {output, end});
  return end;
}

View split_padded(Emitter& emit, const std::vector<View>& equal_parts, const Padded& whole) {
  const View quotient = emit.computed(whole.count, {}, Element::F64);
  const View count = make_count(emit, quotient / static_cast<double>(equal_parts.size()));
  for (double index = 0; const View& part : equal_parts) {
    const View positions = iota(emit, part);
    emit.assign(positions, count * index++ + choose(less(positions, count), positions, 0));
    take(emit, part, whole.vector, 0, positions);
  }
  return count;
}

void add_at(Emitter& emit, const View& target, const View& positions, const Padded& items) {
  const View terms = items.count ? emit.scratch(items.vector.shape(), items.vector.element) : items.vector;
  if (items.count) emit.assign(terms, choose(valid_mask(emit, items), items.vector, 0));
  emit.scatter(target, 0, positions, terms, Reduction::Sum);
}

}  // namespace graphopt::kernels
