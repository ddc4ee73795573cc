#pragma once

#include <array>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include <fmt/ranges.h>

#include "support/text.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {

/// Seeded training steps that the runtime can execute. The forward pass has tensors of rank 1 to 4 with odd
/// sizes and broadcasts, views, writes in place, randomness, ops of several results, shared weights,
/// collectives, and ops without facts. The backward pass is its gradient, by reverse-mode differentiation.
class StepGenerator {
 public:
  /// A step returns its loss, one more value, and then some of the gradients of the parameters in
  /// `differentiated`, or all of them.
  explicit StepGenerator(unsigned seed, bool returns_all_gradients = false)
      : random_(seed), returns_all_gradients_(returns_all_gradients) {}

  unsigned below(std::size_t limit) { return static_cast<unsigned>(random_() % limit); }

  std::string step() {
    Dims dims;
    while (elements(dims) < 24 || elements(dims) > kMostElements) {
      dims.resize(1 + below(4));
      for (std::int64_t& size : dims) size = any_size();
    }
    const Tensor rate = input("rate", {}, "data");
    const Tensor state = input("s", dims, "state");
    pool_ = {state, parameter(dims), input("x", dims, "data")};
    for (unsigned i = 5 + below(10); i > 0; --i) add_forward_op();
    const Tensor last = total(unary("sin", pool_.back()));
    const Tensor scaled = recent();
    const Tensor loss = binary("add", last, total(binary("mul", scaled, partner(scaled, false))));
    std::vector outputs{loss.name, any().name};

    phase_ = "backward";
    gradients_[loss.node] = {emit("aten.ones_like.default", {loss}, {}, "", kPure)};
    for (std::size_t node = tape_.size(); node-- > 0;) {
      if (gradients_.contains(node) && tape_[node]) tape_[node](gradients_[node].sum);
      if (below(40) != 0) continue;
      const Tensor noise = emit("aten.rand_like.default", {state}, dims, "", kRandom);
      preserve_saved(state);
      emit("aten.add_.Tensor", {state, noise}, dims, "", kInPlace);
    }

    phase_ = "update";
    for (const Tensor& weight : parameters_) {
      if (!gradients_.contains(weight.node)) continue;
      const Tensor gradient = gradients_[weight.node].sum;
      differentiated.push_back(weight.name);
      if (below(4) == 0 || returns_all_gradients_) outputs.push_back(gradient.name);
      const Tensor clipped = emit("aten.tanh.default", {gradient}, weight.dims, "", kPure);
      write("graphopt.sgd.default", {weight, clipped, rate, {}}, {}, "",
            R"("pure": true, "writes": [0], "update": {"parameter": 0, "gradient": 1})");
    }
    return fmt::format(
        R"({{"format": "graphopt", "version": 1, "inputs": [{}], "ops": [{}], "outputs": ["{}"]}})",
        join(inputs_), join(ops_, ",\n"), join(outputs, R"(", ")"));
  }

  std::vector<std::string> differentiated;

 private:
  using Dims = std::vector<std::int64_t>;
  struct Tensor {
    std::string name;  ///< Empty for an absent operand.
    Dims dims;
    std::string storage;
    bool is_transposed = false;  ///< Relative to its storage, in its last two axes.
    std::size_t node = 0;        ///< Its contents' place on the tape, which a write changes.
  };
  using Pullback = std::function<void(const Tensor&)>;
  struct Gradient {
    Tensor sum;
    bool is_unshared = false;
  };

  static constexpr std::int64_t kMostElements = 320;
  static constexpr const char* kPure = R"("pure": true, "fusion": "fusible")";
  static constexpr const char* kHeavy = R"("pure": true, "fusion": "heavy", "flops": 1e6)";
  static constexpr const char* kView = R"("pure": true, "views": [{"result": 0, "operand": 0}])";
  static constexpr const char* kInPlace =
      R"("pure": true, "views": [{"result": 0, "operand": 0}], "writes": [0])";
  static constexpr const char* kRandom = R"("random": true, "shape_only": [0])";
  static constexpr const char* kReplayable = R"("random": true, "replayable": true, "generator_bytes": 16)";
  static constexpr const char* kCollective = R"("collective": true)";

  static std::int64_t elements(const Dims& dims) {
    return std::reduce(dims.begin(), dims.end(), std::int64_t{1}, std::multiplies());
  }

  /// Empty if the two do not broadcast.
  static Dims broadcast(Dims a, Dims b) {
    if (a.size() < b.size()) a.swap(b);
    b.insert(b.begin(), a.size() - b.size(), 1);
    for (std::size_t i = 0; i < a.size(); ++i) {
      if (a[i] != b[i] && a[i] != 1 && b[i] != 1) return {};
      a[i] = std::max(a[i], b[i]);
    }
    return a;
  }

  std::int64_t any_size() { return std::array{1, 2, 3, 5, 7, 8, 12, 29}.at(below(8)); }
  Tensor any() { return pool_[below(pool_.size())]; }
  Tensor recent() { return pool_[pool_.size() - 1 - below(2)]; }

  // Writing the program.

  static std::string value_json(const std::string& name, const Dims& dims, const char* element = "f32") {
    return fmt::format(R"("name": "{}", "type": "{}[{}]")", name, element, fmt::join(dims, ","));
  }

  Tensor input(const std::string& name, const Dims& dims, const char* kind) {
    inputs_.push_back(fmt::format(R"({{{}, "kind": "{}"}})", value_json(name, dims), kind));
    return record({name, dims, name}, nullptr);
  }

  void write(std::string_view op, const std::vector<Tensor>& operands, std::vector<std::string> results,
             std::string_view attributes, std::string_view facts) {
    std::vector<std::string> names;
    for (const Tensor& operand : operands)
      names.push_back(operand.name.empty() ? "null" : '"' + operand.name + '"');
    for (std::string& result : results) result = fmt::format("{{{}}}", result);
    ops_.push_back(fmt::format(
        R"({{"op": "{}", "in": [{}], "out": [{}], "attrs": {{{}}}, "facts": {{{}}}, "phase": "{}", "scope": "net.{}"}})",
        op, join(names), join(results), attributes, facts, phase_, ops_.size() / 3));
  }

  [[nodiscard]] std::string next_name(const char* suffix = "") const {
    return fmt::format("v{}{}", ops_.size(), suffix);
  }

  Tensor emit(std::string_view op, const std::vector<Tensor>& operands, const Dims& dims,
              std::string_view attributes, std::string_view facts,
              std::vector<std::string> more_results = {}) {
    const std::string name = next_name();
    more_results.insert(more_results.begin(), value_json(name, dims));
    write(op, operands, more_results, attributes, facts);
    if (facts != kView && facts != kInPlace) return {name, dims, name};
    return {name, dims, operands[0].storage, operands[0].is_transposed};
  }

  Tensor emit_transpose(const Tensor& x) {
    Dims dims = x.dims;
    std::swap(dims.back(), dims[dims.size() - 2]);
    Tensor result = emit("aten.transpose.int", {x}, dims, R"("dim0": -1, "dim1": -2)", kView);
    result.is_transposed = !x.is_transposed;
    return result;
  }

  Tensor emit_reshape(const Tensor& x, const Dims& dims) {
    if (x.dims == dims) return x;
    read_only_.insert(x.storage);
    return emit("aten.reshape.default", {x}, dims, fmt::format(R"("shape": {})", dims), kView);
  }

  Tensor emit_product(const Tensor& a, const Tensor& b) {
    Dims dims = a.dims;
    dims.back() = b.dims.back();
    return emit(dims.size() == 2 ? "aten.mm.default" : "aten.bmm.default", {a, b}, dims, "", kHeavy);
  }

  Tensor emit_mul(const Tensor& a, const Tensor& b) {
    return emit("aten.mul.Tensor", {a, b}, broadcast(a.dims, b.dims), "", kPure);
  }
  Tensor emit_unary(std::string_view name, const Tensor& x, std::string_view facts = kPure) {
    return emit(fmt::format("aten.{}.default", name), {x}, x.dims, "", facts);
  }

  // Differentiation.

  Tensor record(Tensor tensor, Pullback pullback) {
    tensor.node = tape_.size();
    tape_.push_back(std::move(pullback));
    return tensor;
  }

  /// Returns a place in `saved_`, where the backward pass finds `x` or a copy of it.
  std::size_t save(const Tensor& x) {
    saved_.push_back(x);
    return saved_.size() - 1;
  }

  void preserve_saved(const Tensor& target) {
    for (Tensor& each : saved_) {
      if (each.storage == target.storage)
        each = emit_unary("clone", each, each.is_transposed ? kPure : R"("pure": true, "copy": true)");
    }
  }

  /// Adds to the gradient of `x`, after summing over the axes along which `x` was broadcast.
  void accumulate(const Tensor& x, Tensor part) {
    Dims kept = x.dims;
    kept.insert(kept.begin(), part.dims.size() - kept.size(), 1);
    Dims axes;
    for (std::size_t i = 0; i < kept.size(); ++i) {
      if (kept[i] != part.dims[i]) axes.push_back(static_cast<std::int64_t>(i));
    }
    if (!axes.empty())
      part = emit("aten.sum.dim_IntList", {part}, kept, fmt::format(R"("dim": {}, "keepdim": true)", axes),
                  kPure);
    part = emit_reshape(part, x.dims);
    const auto [entry, is_first] = gradients_.try_emplace(x.node, Gradient{part});
    if (is_first) return;
    auto& [sum, is_unshared] = entry->second;
    sum = emit(is_unshared ? "aten.add_.Tensor" : "aten.add.Tensor", {sum, part}, x.dims, "",
               is_unshared ? kInPlace : kPure);
    is_unshared = true;
  }

  /// After a write to `target`, each view of its storage has the new contents.
  Tensor record_write(const Tensor& target, Pullback pullback) {
    Tensor written = record(target, std::move(pullback));
    for (Tensor& view : pool_) {
      if (view.storage != target.storage) continue;
      view.node = view.is_transposed == target.is_transposed ? written.node : transposed(view, written).node;
    }
    return written;
  }

  // The forward ops, each with its gradient.

  Tensor transposed(const Tensor& result, const Tensor& x) {
    return record(result, [=, this](const Tensor& g) { accumulate(x, emit_transpose(g)); });
  }

  Tensor reshape(const Tensor& x, const Dims& dims) {
    return record(emit_reshape(x, dims),
                  [=, this](const Tensor& g) { accumulate(x, emit_reshape(g, x.dims)); });
  }

  Tensor unary(std::string_view name, const Tensor& x, std::string_view facts = kPure) {
    const Tensor y = emit_unary(name, x, facts);
    const std::size_t saved = save(name == "tanh" ? y : x);
    return record(y, [=, this](const Tensor& g) {
      if (name == "tanh")
        return accumulate(x, emit("aten.tanh_backward.default", {g, saved_[saved]}, x.dims, "", kPure));
      const Tensor slope = emit_unary(name == "sin" ? "cos" : "sin", saved_[saved]);
      accumulate(x, emit_mul(g, name == "sin" ? slope : emit_unary("neg", slope)));
    });
  }

  Pullback sum_pullback(const Tensor& a, const Tensor& b, bool subtracts) {
    return [=, this](const Tensor& g) {
      accumulate(a, g);
      accumulate(b, subtracts ? emit_unary("neg", g) : g);
    };
  }

  Tensor binary(std::string_view name, const Tensor& a, const Tensor& b) {
    const Tensor y = emit(fmt::format("aten.{}.Tensor", name), {a, b}, broadcast(a.dims, b.dims), "", kPure);
    if (name != "mul") return record(y, sum_pullback(a, b, name == "sub"));
    const std::array saved{save(a), save(b)};
    return record(y, [=, this](const Tensor& g) {
      accumulate(a, emit_mul(g, saved_[saved[1]]));
      accumulate(b, emit_mul(g, saved_[saved[0]]));
    });
  }

  Tensor add_in_place(const Tensor& target, const Tensor& other, bool subtracts) {
    preserve_saved(target);
    Tensor result =
        emit(subtracts ? "aten.sub_.Tensor" : "aten.add_.Tensor", {target, other}, target.dims, "", kInPlace);
    result.node = record_write(target, sum_pullback(target, other, subtracts)).node;
    if (below(4) != 0 && target.name[0] == 'v')
      std::erase_if(pool_, [&](const Tensor& old) { return old.name == target.name; });
    return result;
  }

  void copy_into(const Tensor& target, const Tensor& source) {
    preserve_saved(target);
    write("aten.copy_.default", {target, source}, {}, "",
          below(2) == 0 ? "" : R"("pure": true, "writes": [0])");
    record_write(target, [=, this](const Tensor& g) { accumulate(source, g); });
  }

  Tensor linear(Tensor x) {
    if (x.dims.size() != 2 && (x.dims.size() != 3 || below(2) == 0))
      x = reshape(x, {elements(x.dims) / x.dims.back(), x.dims.back()});
    Dims dims = x.dims;
    dims[dims.size() - 2] = x.dims.back();
    dims.back() = std::min(any_size(), kMostElements * x.dims.back() / elements(x.dims));
    const Tensor weight = find_or_add(dims, [&](const Tensor& other) {
      return other.dims.size() == dims.size() &&
             std::equal(dims.begin(), dims.end() - 1, other.dims.begin()) &&
             elements(x.dims) / x.dims.back() * other.dims.back() <= kMostElements;
    });
    const std::array saved{save(x), save(weight)};
    return record(emit_product(x, weight), [=, this](const Tensor& g) {
      accumulate(x, emit_product(g, emit_transpose(saved_[saved[1]])));
      accumulate(weight, emit_product(emit_transpose(saved_[saved[0]]), g));
    });
  }

  Tensor dropout(const Tensor& x) {
    const Tensor mask{next_name("_mask"), x.dims};
    const Tensor y = emit("aten.native_dropout.default", {x}, x.dims, R"("p": 0.2, "train": true)",
                          kReplayable, {value_json(mask.name, x.dims, "bool")});
    return record(y, [=, this](const Tensor& g) {
      accumulate(x,
                 emit("aten.native_dropout_backward.default", {g, mask}, x.dims, R"("scale": 1.25)", kPure));
    });
  }

  Tensor layer_norm(const Tensor& x) {
    Dims rows = x.dims;
    rows.back() = 1;
    const Tensor mean{next_name("_mean")};
    const Tensor scale{next_name("_scale")};
    const Tensor y = emit("aten.native_layer_norm.default", {x}, x.dims, R"("eps": 1e-2)", kPure,
                          {value_json(mean.name, rows), value_json(scale.name, rows)});
    return record(y, [=, this, saved = save(x)](const Tensor& g) {
      const auto absent = [&](const char* suffix) {
        return fmt::format(R"("name": "{}", "type": "none")", next_name(suffix));
      };
      accumulate(x, emit("aten.native_layer_norm_backward.default", {g, saved_[saved], mean, scale}, x.dims,
                         "", kPure, {absent("_weight"), absent("_bias")}));
    });
  }

  Tensor softmax(const Tensor& x, unsigned axis) {
    const std::string attributes = fmt::format(R"("dim": {})", axis);
    const Tensor y = emit("aten._softmax.default", {x}, x.dims, attributes, kPure);
    return record(y, [=, this, saved = save(y)](const Tensor& g) {
      accumulate(x,
                 emit("aten._softmax_backward_data.default", {g, saved_[saved]}, x.dims, attributes, kPure));
    });
  }

  Tensor sum(const Tensor& x, const Dims& axes, const Dims& dims) {
    const std::string attributes =
        fmt::format(R"("dim": {}, "keepdim": {})", axes, dims.size() == x.dims.size());
    return record(emit("aten.sum.dim_IntList", {x}, dims, attributes, kPure), [=, this](const Tensor& g) {
      accumulate(x, emit("aten.expand.default", {g}, x.dims, fmt::format(R"("size": {})", x.dims), kView));
    });
  }

  Tensor total(const Tensor& x) {
    Dims axes(x.dims.size());
    std::iota(axes.begin(), axes.end(), 0);
    return sum(x, axes, {});
  }

  Tensor drop_first(const Tensor& x, unsigned axis) {
    Dims dims = x.dims;
    --dims[axis];
    read_only_.insert(x.storage);
    const std::string range =
        fmt::format(R"("dim": {}, "start": 1, "end": {}, "step": 1)", axis, x.dims[axis]);
    return record(emit("aten.slice.Tensor", {x}, dims, range, kView), [=, this](const Tensor& g) {
      accumulate(x, emit("aten.slice_backward.default", {g}, x.dims, range, kPure));
    });
  }

  Tensor all_reduce(const Tensor& x) {
    return record(emit("graphopt.all_reduce.default", {x}, x.dims, "", kCollective),
                  [=, this](const Tensor& g) {
                    accumulate(x, emit("graphopt.all_reduce.default", {g}, x.dims, "", kCollective));
                  });
  }

  // Choosing ops.

  Tensor parameter(const Dims& dims) {
    return parameters_.emplace_back(input(fmt::format("w{}", parameters_.size()), dims, "parameter"));
  }

  /// Usually a tensor that `suits`, and otherwise a new parameter.
  Tensor find_or_add(const Dims& dims, const std::function<bool(const Tensor&)>& suits) {
    std::vector<Tensor> found;
    std::ranges::copy_if(pool_, std::back_inserter(found), suits);
    if (!found.empty() && below(4) != 0) return found[below(found.size())];
    return *pool_.insert(pool_.begin(), parameter(dims));
  }

  /// A second operand for `x`. Frameworks refuse a write that overlaps its source.
  Tensor partner(const Tensor& x, bool writes) {
    Dims dims(x.dims.begin() + below(x.dims.size()), x.dims.end());
    if (below(2) == 0) dims[below(dims.size())] = 1;
    return find_or_add(dims, [&](const Tensor& other) {
      const Dims both = broadcast(x.dims, other.dims);
      return writes ? both == x.dims && other.storage != x.storage
                    : !both.empty() && elements(both) <= kMostElements;
    });
  }

  void add_forward_op() {
    const Tensor x = recent();
    const unsigned axis = below(x.dims.size());
    const unsigned kind = below(24);
    const auto keep = [&](const Tensor& result) { pool_.push_back(result); };
    if (kind <= 2 && x.dims.size() >= 2) return keep(transposed(emit_transpose(x), x));
    if (kind <= 5 && !read_only_.contains(x.storage))
      return keep(add_in_place(x, partner(x, true), kind == 5));
    if (const Tensor target = any(); kind == 6 && !read_only_.contains(target.storage))
      return copy_into(target, partner(target, true));
    if (kind <= 9) return keep(binary(std::array{"add", "sub", "mul"}.at(kind % 3), x, partner(x, false)));
    if (kind <= 13) return keep(linear(x));
    if (kind == 14) return keep(dropout(x));
    if (kind == 15) return keep(layer_norm(x));
    if (kind == 16) return keep(softmax(x, axis));
    if (kind == 17) return keep(change_shape(x, axis));
    if (kind == 18) return keep(awkward_op(x));
    if (kind == 19) return keep(binary("mul", x, partner(x, false)));
    keep(unary(kind % 2 == 0 ? "tanh" : "sin", x));
  }

  Tensor change_shape(const Tensor& x, unsigned axis) {
    Dims dims = x.dims;
    if (dims[axis] > 1 && below(2) == 0) return drop_first(x, axis);
    if (dims.size() < 4 && below(2) == 0) {
      dims.insert(dims.begin() + axis, 1);
      return reshape(x, dims);
    }
    dims[axis] = 1;
    return sum(x, {axis}, dims);
  }

  Tensor awkward_op(const Tensor& x) {
    const unsigned kind = below(3);
    if (kind == 0) return record(emit_unary("rand_like", x, kRandom), nullptr);
    return kind == 1 ? all_reduce(x) : unary("cos", x, "");
  }

  std::mt19937 random_;
  bool returns_all_gradients_;
  std::string phase_ = "forward";
  std::vector<std::string> inputs_;
  std::vector<std::string> ops_;
  std::vector<Tensor> pool_;  ///< What later forward ops may read.
  std::vector<Tensor> parameters_;
  std::set<std::string> read_only_;  ///< Storages with a view that is no transpose.
  std::vector<Tensor> saved_;
  std::vector<Pullback> tape_;  ///< By node; null for a leaf.
  std::map<std::size_t, Gradient> gradients_;
};

}  // namespace graphopt::testing
