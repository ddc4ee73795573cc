// What Paddle's convolutions, broadcasts and recurrent layers allocate beyond the types in a file. The
// formulas follow its CPU kernels. cuDNN takes other amounts, which only a profile can tell.

#include "frameworks/paddle/paddle.hpp"
#include "ir/polynomial.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

/// The default of FLAGS_conv_workspace_size_limit, which a convolution on a GPU keeps to.
constexpr double kLargestConvolutionWorkspace = 512 << 20;

double byte_count(const Type& type) { return static_cast<double>(type.bytes()); }

// The kernel unfolds one image and one group at a time into a matrix (im2col), unless its window is one
// pixel. Images with their channels last are transposed first.
Polynomial convolution_scratch(const OpContext& call) {
  const Op& op = call.op;
  const Type& input = operand_type(call, {"input", "x"});
  const Type& filter = operand_type(call, {"filter"});
  const Type& output = output_type(call);
  const Type& image = op.name.find("transpose") == std::string::npos ? output : input;
  const double window = element_count(filter) / axis_size(filter, 0) / axis_size(filter, 1);
  const bool unfolds = window > 1 || element_count(input) / axis_size(filter, 1) !=
                                         element_count(output) / axis_size(filter, 0) *
                                             static_cast<double>(op.get<std::int64_t>("groups", 1));
  const double pixels = element_count(image) / axis_size(image, 0) / axis_size(filter, 0);
  double bytes = unfolds ? pixels * byte_count(filter) / axis_size(filter, 0) : 0;
  const bool makes_input_gradient = op.facts.kind == OpKind::Gradient && call.type(op.results[0]).is_tensor();
  if (op.get<std::string>("data_format", "").ends_with('C'))
    bytes += byte_count(output) + byte_count(input) * (makes_input_gradient ? 2 : 1);
  return std::min(bytes, kLargestConvolutionWorkspace);
}

// Where an operand was broadcast along an axis other than its leading or trailing ones, as a convolution's
// bias is, the kernel first makes its gradient in the result's shape.
Polynomial broadcast_gradient_scratch(const OpContext& call) {
  const Type& whole = output_type(call);
  for (const ValueId result : call.op.results) {
    Integers dims = call.type(result).dims;
    if (dims.size() > whole.dims.size()) continue;
    const auto first = whole.dims.end() - std::ssize(dims);
    while (!dims.empty() && dims.back() == 1) dims.pop_back();
    if (!std::equal(dims.begin(), dims.end(), first))
      return elements_formula(whole) * static_cast<double>(bytes_of(whole.element));
  }
  return 0;
}

struct RecurrentSizes {
  explicit RecurrentSizes(const OpContext& call)
      : layers(static_cast<double>(call.op.get<std::int64_t>("num_layers", 1))),
        directions(call.op.get("is_bidirec", false) ? 2 : 1) {
    const Type& input = operand_type(call, {"x"});
    const auto mode = call.op.get<std::string>("mode", "");
    if (mode == "LSTM") std::tie(gates, kept) = std::pair(4, 6);
    if (mode == "GRU") std::tie(gates, kept) = std::pair(3, 4);
    elements = axis_size(input, 0) * axis_size(input, 1) *
               static_cast<double>(call.op.get<std::int64_t>("hidden_size", 0));
    bytes = elements * static_cast<double>(bytes_of(input.element));
  }

  double layers;
  double directions;
  double gates = 1;
  double kept = 1;      ///< Sequences that a layer keeps for its gradient: the gates, and the cell's states.
  double elements = 0;  ///< Of one sequence of hidden states, as are the bytes.
  double bytes = 0;
};

double recurrent_reserve(const OpContext& call) {
  const RecurrentSizes sizes(call);
  constexpr double kMask = 0.25;  // dropout's is a byte an element, and is allocated even if unused
  if (call.op.facts.is_in_test_mode) return 1;
  return sizes.directions * sizes.elements * (sizes.layers * (sizes.kept + 1) - 1 + kMask);
}

Polynomial recurrent_scratch(const OpContext& call) {
  const RecurrentSizes sizes(call);
  return sizes.bytes * ((sizes.layers > 1 ? sizes.directions : 0) + 2 * (sizes.directions - 1));
}

Polynomial recurrent_gradient_scratch(const OpContext& call) {
  const RecurrentSizes sizes(call);
  const double between_layers = sizes.layers > 1 ? std::min(sizes.layers, 3.0) : 0;
  const double unwanted =
      call.type(call.op.results[0]).is_tensor() ? 0 : byte_count(operand_type(call, {"x"}));
  return unwanted +
         sizes.bytes * (sizes.directions * (sizes.gates + between_layers) + 4 * (sizes.directions - 1));
}

}  // namespace

void add_scratch_rules(OpTable& ops) {
  for (const std::string_view name :
       split("conv2d depthwise_conv2d conv3d conv2d_transpose depthwise_conv2d_transpose conv3d_transpose",
             ' ')) {
    ops[name].scratch = convolution_scratch;
    ops[std::string(name) + "_grad"].scratch = convolution_scratch;
  }
  for (const std::string_view name : split("add_grad subtract_grad multiply_grad divide_grad", ' '))
    ops[name].scratch = broadcast_gradient_scratch;
  ops["rnn"].scratch = recurrent_scratch;
  ops["rnn"].workspace = recurrent_reserve;
  ops["rnn_grad"].scratch = recurrent_gradient_scratch;
}

}  // namespace graphopt::paddle
