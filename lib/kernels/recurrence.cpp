// Recurrent layers, unrolled over time. Gates are in cuDNN's order: input, forget, candidate and output for
// an LSTM, and reset, update and candidate for a GRU.

#include "kernels/layers.hpp"

namespace graphopt::kernels {
namespace {

using Cell = Recurrence::Cell;

Formula tanh_of(F x) { return call(Function::Tanh, x); }
Formula or_zero(const View& view) { return view ? Formula(view) : Formula(0); }
View flat_in_time(const View& view) { return view.reshaped({view.dim(0) * view.dim(1), view.dim(2)}); }

/// One direction of one layer. It keeps what its gradient needs.
class Sweep {
 public:
  Sweep(Emitter& emit, const Recurrence& recurrence, Index number, const View& input)
      : emit_(emit),
        recurrence_(recurrence),
        weights_(recurrence.operands.weights.at(static_cast<std::size_t>(number))),
        number_(number),
        input_(input) {}

  /// `output` is that of all directions.
  void run(const View& output, const Recurrence::Results& results) {
    emit_.assign(hidden_, or_zero(own(recurrence_.operands.hidden)));
    emit_.assign(memory_, or_zero(own(recurrence_.operands.memory)));
    emit_.assign(from_input_, or_zero(weights_.input_bias));
    emit_.assign(from_hidden_, or_zero(weights_.hidden_bias));
    matmul(emit_, flat_in_time(from_input_), flat_in_time(input_), weights_.of_input.transposed(), 1, 1);
    for (Index step = 0; step < steps_; ++step) {
      go_to(step);
      emit_.assign({{now(hidden_before_), hidden_}, {now(memory_before_), memory_}});
      matmul(emit_, now(from_hidden_), hidden_, hidden_weights_.transposed(), 1, 1);
      if (cell() == Cell::Lstm)
        emit_.assign(memory_,
                     if_active(sigmoid(gate(1)) * memory_ + sigmoid(gate(0)) * tanh_of(gate(2)), memory_));
      emit_.assign(hidden_, if_active(next_hidden(), hidden_));
      emit_.assign(now(own_columns(output)), if_active(hidden_, 0));
    }
    if (results.hidden) emit_.assign(own(results.hidden), hidden_);
    if (results.memory) emit_.assign(own(results.memory), memory_);
  }

  /// It adds to `of_input`. The two states now hold their gradients.
  void run_backward(const View& gradient, const Recurrence::Results& gradients, const View& of_input,
                    const Recurrence::Operands& results) {
    input_slopes_ = room(from_input_.shape());
    hidden_slopes_ = cell() == Cell::Gru ? room(from_input_.shape()) : input_slopes_;
    const View total = room(hidden_.shape());
    emit_.assign(hidden_, or_zero(own(gradients.hidden)));
    emit_.assign(memory_, or_zero(own(gradients.memory)));
    for (Index step = steps_ - 1; step >= 0; --step) {
      go_to(step);
      emit_.assign(total, if_active(hidden_ + now(own_columns(gradient)), 0));
      emit_.assign(hidden_, if_active(cell() == Cell::Gru ? total * sigmoid(gate(1)) : 0, hidden_));
      find_slopes(total);
      matmul(emit_, hidden_, now(hidden_slopes_), hidden_weights_, 1, 1);
    }
    matmul(emit_, flat_in_time(of_input), flat_in_time(input_slopes_), weights_.of_input, 1, 1);
    if (results.hidden) emit_.assign(own(results.hidden), hidden_);
    if (results.memory) emit_.assign(own(results.memory), memory_);
    if (results.weights.empty()) return;
    const Recurrence::Weights& of = results.weights.at(static_cast<std::size_t>(number_));
    if (of.of_input)
      matmul(emit_, of.of_input, flat_in_time(input_slopes_).transposed(), flat_in_time(input_));
    if (of.of_hidden)
      matmul(emit_, of.of_hidden, flat_in_time(hidden_slopes_).transposed(), flat_in_time(hidden_before_));
    if (of.input_bias) emit_.sum({{of.input_bias, input_slopes_}});
    if (of.hidden_bias) emit_.sum({{of.hidden_bias, hidden_slopes_}});
  }

 private:
  [[nodiscard]] Cell cell() const { return recurrence_.cell; }
  [[nodiscard]] Index direction() const { return number_ % recurrence_.directions; }
  [[nodiscard]] View own(const View& states) const { return states ? states.selected(0, number_) : states; }
  [[nodiscard]] View own_columns(const View& both) const {
    return both.sliced(2, direction() * width_, width_);
  }
  [[nodiscard]] View now(const View& sequence) const { return sequence.selected(0, time_); }
  [[nodiscard]] View part(const View& gates, Index which) const {
    return now(gates).sliced(1, which * width_, width_);
  }
  [[nodiscard]] Formula gate(Index which) const {
    return part(from_input_, which) + part(from_hidden_, which);
  }
  View room(const Dims& shape) { return emit_.scratch(shape, input_.element); }

  void go_to(Index step) {
    time_ = direction() == 0 ? step : steps_ - 1 - step;
    if (is_active_)
      emit_.assign(is_active_, less(static_cast<double>(time_), recurrence_.lengths.unsqueezed(1)));
  }

  /// A sequence that has ended keeps its state.
  [[nodiscard]] Formula if_active(F value, F otherwise) const {
    return is_active_ ? choose(is_active_, value, otherwise) : value;
  }

  [[nodiscard]] Formula gru_candidate() const {
    return tanh_of(part(from_input_, 2) + sigmoid(gate(0)) * part(from_hidden_, 2));
  }

  [[nodiscard]] Formula next_hidden() const {
    if (cell() == Cell::Lstm) return sigmoid(gate(3)) * tanh_of(memory_);
    if (cell() != Cell::Gru) return cell() == Cell::Relu ? maximum(gate(0), 0) : tanh_of(gate(0));
    const Formula candidate = gru_candidate();
    return candidate + sigmoid(gate(1)) * (hidden_ - candidate);
  }

  /// The gradients of the gates before their activations, from that of the new hidden state.
  void find_slopes(const View& total) {
    const auto slope = [&](Index which) { return part(input_slopes_, which); };
    const auto through_sigmoid = [&](Index which, F outer) {
      const Formula open = sigmoid(gate(which));
      emit_.assign(slope(which), outer * open * (1 - open));
    };
    if (cell() == Cell::Relu) return emit_.assign(slope(0), total * less(0, gate(0)));
    if (cell() == Cell::Tanh) return emit_.assign(slope(0), total * (1 - power(tanh_of(gate(0)), 2)));
    if (cell() == Cell::Gru) {
      emit_.assign(first_, gru_candidate());
      emit_.assign(slope(2), total * (1 - sigmoid(gate(1))) * (1 - power(first_, 2)));
      through_sigmoid(1, total * (now(hidden_before_) - first_));
      through_sigmoid(0, slope(2) * part(from_hidden_, 2));
      emit_.assign(now(hidden_slopes_), now(input_slopes_));
      return emit_.assign(part(hidden_slopes_, 2), slope(2) * sigmoid(gate(0)));
    }
    const View& squashed = first_;
    const View& of_memory = second_;
    emit_.assign(squashed,
                 tanh_of(sigmoid(gate(1)) * now(memory_before_) + sigmoid(gate(0)) * tanh_of(gate(2))));
    emit_.assign(of_memory, if_active(memory_ + total * sigmoid(gate(3)) * (1 - power(squashed, 2)), 0));
    through_sigmoid(0, of_memory * tanh_of(gate(2)));
    through_sigmoid(1, of_memory * now(memory_before_));
    emit_.assign(slope(2), of_memory * sigmoid(gate(0)) * (1 - power(tanh_of(gate(2)), 2)));
    through_sigmoid(3, total * squashed);
    emit_.assign(memory_, if_active(of_memory * sigmoid(gate(1)), memory_));
  }

  Emitter& emit_;
  const Recurrence& recurrence_;
  const Recurrence::Weights& weights_;
  Index number_;
  View input_;
  Index steps_ = input_.dim(0);
  Index batch_ = input_.dim(1);
  Index width_ = weights_.of_hidden.dim(1);
  Index time_ = 0;
  View hidden_weights_ = emit_.contiguous(weights_.of_hidden, input_.element);
  View is_active_ = recurrence_.lengths ? emit_.scratch({batch_, 1}, Element::Bool) : View();
  View hidden_ = room({batch_, width_});
  View memory_ = room({batch_, width_});
  View first_ = room({batch_, width_});  ///< Room for one step's work, as is the next.
  View second_ = room({batch_, width_});

  // For each time.
  View from_input_ = room({steps_, batch_, weights_.of_hidden.dim(0)});
  View from_hidden_ = room(from_input_.shape());
  View hidden_before_ = room({steps_, batch_, width_});
  View memory_before_ = room({steps_, batch_, width_});
  View input_slopes_;
  View hidden_slopes_;
};

struct Layer {
  View input;
  View output;
  Formula dropout = 1;  ///< What its input was multiplied by.
  std::vector<Sweep> sweeps;
};

std::vector<Layer> run_layers(Emitter& emit, const Recurrence& recurrence,
                              const Recurrence::Results& results) {
  const Recurrence::Operands& operands = recurrence.operands;
  if (operands.weights.empty() || std::ssize(operands.weights) % recurrence.directions != 0)
    fail("the op's weights do not make whole layers");
  if (recurrence.lengths) emit.suggest(recurrence.lengths, {1, static_cast<double>(operands.input.dim(0))});
  std::vector<Layer> layers;
  View input = emit.contiguous(operands.input, precision_for(operands.input.element));
  for (Index number = 0; number < std::ssize(operands.weights); input = layers.back().output) {
    const Index width = recurrence.directions * operands.weights[0].of_hidden.dim(1);
    Layer& layer =
        layers.emplace_back(Layer{input, emit.scratch({input.dim(0), input.dim(1), width}, input.element)});
    if (const double keep = 1 - recurrence.dropout; number > 0 && keep < 1) {
      const View is_kept = emit.scratch(input.shape(), Element::Bool);
      emit.draw(is_kept, {Sequence::Kind::Bernoulli, 0, keep}, emit.substream(recurrence.seed, number));
      layer.dropout = is_kept * (keep > 0 ? 1 / keep : 0);
      emit.assign(input, input * layer.dropout);
    }
    while (std::ssize(layer.sweeps) < recurrence.directions)
      layer.sweeps.emplace_back(emit, recurrence, number++, input).run(layer.output, results);
  }
  return layers;
}

}  // namespace

void recur(Emitter& emit, const Recurrence& recurrence, const Recurrence::Results& results) {
  emit.assign(results.output, run_layers(emit, recurrence, results).back().output);
}

void recurrence_gradient(Emitter& emit, const Recurrence& recurrence, const Recurrence::Results& gradients,
                         const Recurrence::Operands& results) {
  std::vector<Layer> layers = run_layers(emit, recurrence, {});
  View gradient =
      emit.computed(or_zero(gradients.output), layers.back().output.shape(), layers.back().output.element);
  for (; !layers.empty(); layers.pop_back()) {
    Layer& layer = layers.back();
    const View of_input = emit.computed(0, layer.input.shape(), layer.input.element);
    for (Sweep& sweep : layer.sweeps) sweep.run_backward(gradient, gradients, of_input, results);
    emit.assign(of_input, of_input * layer.dropout);
    gradient = of_input;
  }
  if (results.input) emit.assign(results.input, gradient);
}

}  // namespace graphopt::kernels
