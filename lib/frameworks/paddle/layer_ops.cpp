// Paddle's products, recurrent layers and dropout, and their gradients.

#include <limits>

#include "frameworks/paddle/paddle.hpp"
#include "frameworks/paddle/tiling.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

/// A stack of matrices times one matrix is one product.
View as_rows(Emitter& emit, const View& view) {
  return emit.reshape(view, {view.dim(-1) == 0 ? 0 : view.elements() / view.dim(-1), view.dim(-1)});
}

void product_of(Emitter& emit, const View& output, const View& a, const View& b) {
  b.rank == 2 && output.is_contiguous() ? matmul(emit, as_rows(emit, output), as_rows(emit, a), b)
                                        : matmul(emit, output, a, b);
}

double product_flops(const OpContext& call) {
  const Type& left = operand_type(call, {"x", "input"});
  const bool transposed =
      (call.op.get("transpose_x", false) || call.op.get("trans_x", false)) && left.dims.size() > 1;
  return 2 * element_count(output_type(call)) * axis_size(left, left.dims.size() - (transposed ? 2 : 1));
}

/// A product as one of matrices. A vector is a row on the left, and a column on the right.
struct Product {
  View x, y;
  bool transposes_x = false;
  bool transposes_y = false;

  // Each takes the tensor that it is named for, or its gradient.
  [[nodiscard]] View left(const View& view) const {
    return x.rank == 1 ? view.unsqueezed(0) : (transposes_x ? view.transposed() : view);
  }
  [[nodiscard]] View right(const View& view) const {
    return y.rank == 1 ? view.unsqueezed(1) : (transposes_y ? view.transposed() : view);
  }
  [[nodiscard]] View result(View view) const {
    if (y.rank == 1) view = view.unsqueezed(-1);
    return x.rank == 1 ? view.unsqueezed(-2) : view;
  }

  void compute(Emitter& emit, const View& output) const {
    product_of(emit, result(output), left(x), right(y));
  }

  void differentiate(Emitter& emit, const View& of_result, const View& of_x, const View& of_y) const {
    const View gradient = result(of_result);
    const auto store = [&](const View& target, const View& a, const View& b) {
      Dims shape = gradient.shape();
      shape.resize(static_cast<std::size_t>(gradient.axis(-2)));
      shape.insert(shape.end(), {target.dim(-2), target.dim(-1)});
      if (shape == target.shape()) return product_of(emit, target, a, b);
      if (target.rank == 2 && a.rank == gradient.rank && b.rank == gradient.rank)
        return matmul(emit, target, as_rows(emit, a.transposed()).transposed(), as_rows(emit, b));
      const View each = emit.scratch(shape, precision_for(target.element));
      matmul(emit, each, a, b);
      emit.sum({{target, each}});
    };
    if (of_x) store(left(of_x), gradient, right(y).transposed());
    if (of_y) store(right(of_y), left(x).transposed(), gradient);
  }
};

Product product_in(const Lowering& call) {
  return {call.in(0), call.in(1), call.flag("transpose_x"),
          call.flag("transpose_y") || call.flag("transpose_weight")};
}

void lower_matmul(Lowering& call) { product_in(call).compute(call.emit, call.out()); }

void linear(Lowering& call) {
  lower_matmul(call);
  call.emit.assign(call.out(), call.out() + call.in(2));
}

void linear_grad(Lowering& call) {
  product_in(call).differentiate(call.emit, call.in(3), call.out(0), call.out(1));
  store_gradient(call, call.out(2), call.in(3), call.in(3));
}

void addmm(Lowering& call) {
  call.emit.assign(call.out_in_place(), call.in(0) * call.real("beta"));
  matmul(call.emit, call.out(), call.in(1), call.in(2), call.real("alpha"), 1);
}

void addmm_grad(Lowering& call) {
  store_gradient(call, call.out(0), call.in(3) * call.real("beta"), call.in(3));
  if (call.out(1)) matmul(call.emit, call.out(1), call.in(3), call.in(2).transposed(), call.real("alpha"));
  if (call.out(2)) matmul(call.emit, call.out(2), call.in(1).transposed(), call.in(3), call.real("alpha"));
}

void dot_grad(Lowering& call) {
  for (const Slot slot : {0U, 1U}) {
    if (call.out(slot)) call.emit.assign(call.out(slot), call.in(2).unsqueezed(-1) * call.in(1 - slot));
  }
}

/// The operands and then the result, with the equation's letters. An ellipsis becomes digits.
std::vector<Lettered> lettered(const Lowering& call, std::vector<View> tensors, const View& result) {
  std::string equation = call.text("equation");
  const std::size_t arrow = equation.find("->");
  require(arrow != std::string::npos, "an equation without an arrow");
  equation.replace(arrow, 2, ",");
  tensors.push_back(result);
  const std::vector<std::string_view> words = split(equation, ',');
  if (words.size() != tensors.size()) fail("the op's equation does not fit its tensors");
  std::vector<Lettered> all;
  for (const View& tensor : tensors) {
    std::string letters(words[all.size()]);
    if (const std::size_t dots = letters.find("..."); dots != std::string::npos) {
      const auto count = static_cast<std::size_t>(std::max<Index>(tensor.rank + 3 - std::ssize(letters), 0));
      letters.replace(dots, 3, std::string("76543210").substr(kMostRank - count));
    }
    all.push_back({tensor, letters});
  }
  return all;
}

// Its third result is the operands again, for the gradient. The second is a cache, which that does not need.
void einsum(Lowering& call) {
  std::vector<Lettered> factors = lettered(call, call.members(0), call.out());
  const Lettered output = factors.back();
  factors.pop_back();
  contract(call.emit, output, factors);
  const std::vector<View> operands = call.members(0);
  for (const View& cache : call.out_members(1)) call.emit.assign(cache, 0);
  for (const View& operand : operands) {
    const View copy = call.emit.allocate(call.frame.region, operand.element, operand.shape());
    call.emit.assign(copy, operand);
    call.result(2).members.push_back({copy});
  }
}

// Its gradient op reads tuples of tensors whose declared types are wrong, and which `split` could not save.
// So the backward pass makes them anew, from the operands.
std::vector<ValueId> einsum_gradient(const GradientCall& call) {
  Op again = call.op;
  for (ValueId& result : again.results) result = call.builder.add_value_like(result, "again");
  append(call.builder, again);
  return call_gradient_op({call.builder, again, call.wanted, call.of_result});
}

void einsum_grad(Lowering& call) {
  const std::vector<Lettered> all = lettered(call, call.members(0), call.in(2));
  const std::vector<View> results = call.out_members();
  for (std::size_t i = 0; i < results.size() && i + 1 < all.size(); ++i) {
    std::vector<Lettered> others = all;
    others.erase(others.begin() + static_cast<std::ptrdiff_t>(i));
    if (results[i]) contract(call.emit, {results[i], all[i].letters}, others);
  }
}

/// The list has every layer's two weights, and then every layer's two biases.
Recurrence::Operands recurrent_operands(const View& input, const std::vector<View>& states,
                                        const std::vector<View>& list) {
  Recurrence::Operands operands{input, states.empty() ? View() : states[0],
                                states.size() < 2 ? View() : states[1]};
  if (list.size() % 4 != 0) fail("the op needs two weights and two biases for each layer");
  for (std::size_t i = 0, half = list.size() / 2; i < half; i += 2)
    operands.weights.push_back({list[i], list[i + 1], list[half + i], list[half + i + 1]});
  return operands;
}

Recurrence recurrence_of(const Lowering& call) {
  using Cell = Recurrence::Cell;
  const std::string mode = call.text("mode");
  Cell cell = mode == "RNN_RELU" ? Cell::Relu : Cell::Tanh;
  if (mode == "LSTM" || mode == "GRU") cell = mode == "LSTM" ? Cell::Lstm : Cell::Gru;
  return {cell, recurrent_operands(call.in(0), call.members(1), call.members(2)),
          call.flag("is_bidirec") ? 2 : 1, call.optional(3),
          call.flag("is_test") ? 0 : call.real("dropout_prob")};
}

// It draws, and has a state to write, only for the dropout between its layers.
void refine_rnn(const OpContext& call, Facts& facts) {
  if (call.op.get("dropout_prob", 1.0) != 0) return;
  facts.effect = Effect::Pure;
  facts.writes.clear();
}

std::vector<ValueId> rnn_gradient(const GradientCall& call) {
  if (call.op.facts.is_in_test_mode)
    fail(
        "the recurrent layer in '{}' is in test mode, and so keeps nothing for its gradient; give "
        "backward{{train}}",
        call.op.metadata.scope);
  return call_gradient_op(call);
}

// All that the runtime keeps in `reserve` is the seed of the dropout between layers.
void rnn(Lowering& call) {
  Recurrence recurrence = recurrence_of(call);
  recurrence.seed = call.result(3).view = call.emit.allocate(call.frame.region, Element::I64, {});
  recurrence.dropout > 0 ? call.emit.draw_seed(recurrence.seed, {}) : call.emit.assign(recurrence.seed, 0);
  call.result(1) = call.operand(4);
  const Recurrence::Operands states = recurrent_operands({}, call.out_members(2), {});
  recur(call.emit, recurrence, {call.out(), states.hidden, states.memory});
}

void rnn_grad(Lowering& call) {
  Recurrence recurrence = recurrence_of(call);
  recurrence.seed = call.in(6);
  const Recurrence::Operands states = recurrent_operands({}, call.members(8), {});
  recurrence_gradient(call.emit, recurrence, {call.optional(7), states.hidden, states.memory},
                      recurrent_operands(call.out(0), call.out_members(1), call.out_members(2)));
}

/// What dropout multiplies the elements that it keeps by.
double dropout_scale(const Lowering& call) {
  const double keep = 1 - call.number(2);
  const bool upscales = call.text("mode") == "upscale_in_train";
  if (call.flag("is_test")) return upscales ? 1 : keep;
  return upscales && keep > 0 ? 1 / keep : 1;
}

void dropout(Lowering& call) {
  if (call.flag("is_test")) return call.emit.assign(call.out(), call.in(0) * dropout_scale(call));
  View seed = call.optional(1);
  if (!seed && call.flag("fix_seed") && call.integer("seed") != 0)
    seed = call.emit.constant({call.integer("seed")});
  call.emit.draw(call.out(1), {Sequence::Kind::Bernoulli, 0, 1 - call.number(2)}, seed);
  call.emit.assign(call.out(), choose(call.out(1), call.in(0) * dropout_scale(call), 0));
}

void dropout_grad(Lowering& call) {
  call.emit.assign(call.out(),
                   (call.flag("is_test") ? call.in(1) : call.in(1) * call.in(0)) * dropout_scale(call));
}

// A seed of zero means the global generator, so only a seed that is known not to be zero fixes the mask.
bool has_fixed_seed(const OpContext& call) {
  const ValueId seed = call.op.operands[1];
  if (seed == kNone) return call.op.get("fix_seed", false) && call.op.get<std::int64_t>("seed", 0) != 0;
  const Op* source = call.producer(seed);
  if (source == nullptr) return false;
  if (source->name == "pd_op.randint") return source->get<std::int64_t>("low", 0) > 0;
  return source->name == "pd_op.seed" || constant_number(call, seed).value_or(0) >= 1;
}

void refine_dropout(const OpContext& call, Facts& facts) {
  const Op& op = call.op;
  if (!facts.is_in_test_mode) facts.unreliable.clear();  // in training there is always a mask
  if (facts.is_in_test_mode || has_fixed_seed(call)) {
    facts.effect = Effect::Pure;
  } else if (op.operands[0] != kNone && op.metadata.mesh.empty() && call.type(op.results[1]).is_tensor()) {
    facts.mask = 1;
  }
}

// dropout_grad scales the kept elements just as dropout does. It multiplies the others by zero, which
// would give -0 or NaN where dropout gives 0, so those are cleared first.
ValueId apply_dropout_mask(Builder& builder, const Op& op) {
  const ValueId input = op.operands[0];
  const ValueId mask = op.results[1];
  const Type& type = builder.program().type_of(input);
  const ValueId kept = TensorBuilder(builder).cast(mask, Element::Bool);
  const ValueId zeros = TensorBuilder(builder).full_like(input, 0);
  const ValueId cleared = emit(builder, "where", {kept, input, zeros}, {}, type);
  const std::vector attributes{pir::boolean("is_test", false),
                               pir::string("mode", op.get<std::string>("mode", ""))};
  return emit(builder, "dropout_grad", {mask, cleared, op.operands[2]}, attributes, type);
}

// Paddle's own `seed` op takes system entropy; `randint` obeys paddle.seed, and can leave out zero.
void add_dropout_seed(Builder& builder, Op& op) {
  if (op.facts.mask == kNone || op.operands[1] != kNone || op.get("fix_seed", false)) return;
  const std::vector attributes{pir::int32("low", 1),
                               pir::int32("high", std::numeric_limits<std::int32_t>::max()),
                               pir::dtype(Element::I32), pir::cpu_place()};
  op.operands[1] =
      emit(builder, "randint", {emit_int_array(builder, {1})}, attributes, Type::tensor(Element::I32, {1}));
}

}  // namespace

void add_layer_ops(OpTable& ops) {
  ops.add("matmul", {.flops = product_flops, .lower = lower_matmul, .tiling = tiling::matmul});
  ops.add("bmm mv", {.flops = product_flops, .lower = lower_matmul});
  ops.add("matmul_grad bmm_grad mv_grad",
          {.lower = [](C c) { product_in(c).differentiate(c.emit, c.in(2), c.out(0), c.out(1)); }});
  ops.add("addmm baddbmm", {.flops = product_flops, .lower = addmm});
  ops.add("addmm_grad baddbmm_grad", {.lower = addmm_grad});
  ops.add("fc fused_gemm_epilogue", {.flops = product_flops});
  ops.add("linear_v2", {.flops = product_flops, .lower = linear, .tiling = tiling::linear});
  ops.add("linear_v2_grad", {.lower = linear_grad});
  for (const char* name : {"matmul_grad", "linear_v2_grad"}) ops[name].decompose = tiling::kForEmptyTiles;
  ops.add("dot", {.lower = [](C c) { sum_over(c.emit, c.out(), c.in(0) * c.in(1), c.in(0), {-1}, false); }});
  ops.add("dot_grad", {.lower = dot_grad});
  ops.add("einsum", {.lower = einsum, .gradient = einsum_gradient});
  ops.add("einsum_grad", {.lower = einsum_grad});
  ops.add("rnn", {.refine = refine_rnn, .lower = rnn, .gradient = rnn_gradient});
  ops.add("rnn_grad", {.lower = rnn_grad});

  ops.add("dropout", {.refine = refine_dropout,
                      .lower = dropout,
                      .apply_mask = apply_dropout_mask,
                      .add_seed = add_dropout_seed});
  ops.add("dropout_grad", {.lower = dropout_grad, .tiling = tiling::pointwise});
}

}  // namespace graphopt::paddle
