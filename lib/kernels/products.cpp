// Matrix products, and what is made of them.

#include <algorithm>
#include <limits>
#include <optional>

#include <fmt/ranges.h>

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

int to_int(Index size) {
  if (size > std::numeric_limits<int>::max()) fail("a size of {} is too large for BLAS", size);
  return static_cast<int>(size);
}

/// How a column-major BLAS would take a [batch, rows, columns] view, if it can.
std::optional<Gemm::Matrix> as_matrix(const View& view) {
  if (!view || view.element != Element::F32) return std::nullopt;
  for (const int inner : {1, 2}) {
    const int outer = 3 - inner;
    const Index least = std::max<Index>(view.dims[inner], 1);
    const Index leading = view.dims[outer] == 1 ? least : view.strides[outer];
    if ((view.dims[inner] == 1 || view.strides[inner] == 1) && leading >= least)
      return Gemm::Matrix{inner == 2, to_int(leading), view.strides[0]};
  }
  return std::nullopt;
}

/// The axes of `factor` in the order of `letters`, with size 1 for those that it lacks.
View arranged(const Lettered& factor, const std::string& letters) {
  View view = dense_view(factor.view.buffer, factor.view.element, Dims(letters.size(), 1));
  view.offset = factor.view.offset;
  for (std::size_t i = 0; i < letters.size(); ++i) {
    view.strides[i] = 0;
    for (std::size_t axis = 0; axis < factor.letters.size(); ++axis) {
      if (factor.letters[axis] != letters[i]) continue;
      if (view.strides[i] != 0 && view.dims[i] != factor.view.dims[axis])
        fail("a diagonal's axes differ in size");
      view.dims[i] = factor.view.dims[axis];
      view.strides[i] += factor.view.strides[axis];  // a repeated letter takes a diagonal
    }
  }
  return view;
}

bool has(const std::string& letters, char letter) { return letters.find(letter) != std::string::npos; }

/// One batched matrix product. `needed` are the letters that must not be summed over yet.
Lettered contract_pair(Emitter& emit, const Lettered& a, const Lettered& b, const std::string& needed) {
  enum Role : std::uint8_t { Batch, Row, Column, Shared };
  std::array<std::string, 4> letters;
  std::array<Dims, 4> sizes;
  for (const char letter : a.letters + b.letters) {
    const bool is_in_both = has(a.letters, letter) && has(b.letters, letter);
    const Role role =
        !has(needed, letter) ? Shared : (is_in_both ? Batch : (has(a.letters, letter) ? Row : Column));
    if (has(letters.at(role), letter)) continue;
    letters.at(role) += letter;
    sizes.at(role).push_back(broadcast_dims(arranged(a, {letter}).shape(), arranged(b, {letter}).shape())[0]);
  }
  const auto shape_of = [&](Role rows, Role columns) {
    Dims shape = sizes[Batch];
    for (const Role role : {rows, columns})
      shape.insert(shape.end(), sizes.at(role).begin(), sizes.at(role).end());
    return shape;
  };
  const auto as_matrices = [&](const Lettered& factor, Role rows, Role columns) {
    const View view = arranged(factor, letters[Batch] + letters.at(rows) + letters.at(columns));
    return emit.reshape(view.broadcast(shape_of(rows, columns)),
                        {product(sizes[Batch]), product(sizes.at(rows)), product(sizes.at(columns))});
  };
  Lettered result{emit.scratch(shape_of(Row, Column), precision_for(a.view.element)),
                  letters[Batch] + letters[Row] + letters[Column]};
  matmul(emit, as_matrices(result, Row, Column), as_matrices(a, Row, Shared), as_matrices(b, Shared, Column));
  return result;
}

}  // namespace

void matmul(Emitter& emit, const View& output, const View& a, const View& b, double alpha, double beta) {
  const Index m = output.dim(-2);
  const Index n = output.dim(-1);
  const Index k = a.dim(-1);
  if (a.dim(-2) != m || b.dim(-2) != k || b.dim(-1) != n)
    fail("{} times {} is not {}", a.shape(), b.shape(), output.shape());
  if (output.elements() == 0) return;
  if (k == 0) return emit.assign(output, beta == 0 ? Formula(0) : output * beta);
  if (output.element == Element::F64 || !is_float(output.element)) {  // a plain sum: slow, but seldom needed
    const View sums = emit.scratch(output.shape(), output.element);
    emit.sum({{sums.unsqueezed(-2), a.unsqueezed(-1) * b.unsqueezed(-3)}}, alpha);
    return emit.assign(output, beta == 0 ? Formula(sums) : sums + output * beta);
  }
  const Dims leading(output.dims, output.dims + output.rank - 2);
  const Index batch = product(leading);
  const auto operand = [&](const View& view, Index rows, Index columns) {
    Dims shape = leading;
    shape.insert(shape.end(), {rows, columns});
    const View whole = view.broadcast(shape);
    const View stacked = whole.reshaped({batch, rows, columns});
    return as_matrix(stacked) ? stacked
                              : emit.contiguous(whole, Element::F32).reshaped({batch, rows, columns});
  };
  View c = output.reshaped({batch, m, n});
  const bool is_staged = !as_matrix(c);
  if (is_staged) c = beta == 0 ? emit.scratch({batch, m, n}) : operand(output, m, n);
  std::vector<View> views{c, operand(a, m, k), operand(b, k, n)};
  // BLAS writes columns, so a result in rows is computed as its transpose.
  if (as_matrix(c)->is_transposed) views = {c.transposed(), views[2].transposed(), views[1].transposed()};
  emit.emit({Gemm{to_int(views[0].dims[1]), to_int(views[0].dims[2]), to_int(k), to_int(batch),
                  *as_matrix(views[0]), *as_matrix(views[1]), *as_matrix(views[2]), static_cast<float>(alpha),
                  static_cast<float>(beta)},
             views});
  if (is_staged) emit.assign(output, c.reshaped(output.shape()));
}

// The groups' sizes are data, so each group is a whole product with the other groups' part masked.
void grouped_matmul(Emitter& emit, const View& output, const View& a, const View& b, const View& ends) {
  if (!ends) return matmul(emit, output, a, b);
  const bool splits_columns = a.rank == 3;
  const bool splits_shared = output.rank == 3;
  const View& split = splits_columns ? b : a;
  const Index length = split.dim(splits_columns || splits_shared ? 1 : 0);
  const View positions = emit.iota(length);
  const View is_member = emit.scratch({length}, Element::Bool);
  const View part = emit.scratch(split.shape(), precision_for(split.element));
  const View other = splits_shared ? emit.scratch(b.shape(), part.element) : View();
  const View total = emit.computed(0, output.shape(), part.element);
  for (Index group = 0; group < ends.dim(0); ++group) {
    const Formula start = group == 0 ? Formula(0) : ends.selected(0, group - 1);
    emit.assign(is_member, at_most(start, positions) * less(positions, ends.selected(0, group)));
    emit.assign(part,
                choose(splits_columns || splits_shared ? is_member : is_member.unsqueezed(1), split, 0));
    if (splits_shared) {
      emit.assign(other, choose(is_member.unsqueezed(1), b, 0));
      matmul(emit, total.selected(0, group), part, other);
    } else {
      matmul(emit, total, splits_columns ? a.selected(0, group) : part,
             splits_columns ? part : b.selected(0, group), 1, 1);
    }
  }
  emit.assign(output, total);
}

void contract(Emitter& emit, const Lettered& output, std::vector<Lettered> factors) {
  const auto is_spelt = [](const Lettered& each) { return each.view.rank == std::ssize(each.letters); };
  if (factors.empty() || !is_spelt(output) || !std::ranges::all_of(factors, is_spelt))
    fail("the op's equation does not fit its tensors");
  while (factors.size() > 1) {
    std::string needed = output.letters;
    for (std::size_t i = 2; i < factors.size(); ++i) needed += factors[i].letters;
    factors[1] = contract_pair(emit, factors[0], factors[1], needed);
    factors.erase(factors.begin());
  }
  std::string letters;
  for (const char letter : output.letters + factors[0].letters) {
    if (!has(letters, letter)) letters += letter;
  }
  emit.assign(output.view, 0);  // what is off a diagonal
  emit.sum({{arranged(output, letters), arranged(factors[0], letters)}});
}

}  // namespace graphopt::kernels
