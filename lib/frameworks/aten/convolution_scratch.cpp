#include "frameworks/aten/convolution_scratch.hpp"

#include <cmath>

namespace graphopt::aten {
namespace {

/// A call of the op or of its gradient. Sizes are in bytes.
class Convolution {
 public:
  /// `output` is the gradient of that, in a backward call.
  Convolution(const OpContext& call, ValueId input, ValueId weight, ValueId output, bool is_backward)
      : call_(call), input_(input), weight_(weight), output_(output), is_backward_(is_backward) {}

  [[nodiscard]] Polynomial scratch() const {
    const std::size_t rank = call_.type(weight_).dims.size();
    const auto is_sound = [&](ValueId value) {
      const Type& type = call_.type(value);
      return type.dims.size() == rank && type.elements() > 0;
    };
    if (rank < 3 || groups_ < 1 || !is_sound(input_) || !is_sound(weight_) || !is_sound(output_)) return 0;
    return copies() + (call_.op.facts.kernel == KernelKind::Unfolds ? unfolding() : reordering());
  }

 private:
  /// Of operands that are not in the layout that the kernel works in.
  [[nodiscard]] Polynomial copies() const {
    const auto copy_of = [&](ValueId value) {
      const Op* producer = call_.producer(value);
      const bool is_row_major =
          producer == nullptr || (producer->facts.views.empty() && producer->facts.dim_orders.empty());
      return is_row_major && !may_be_channels_last() ? 0 : bytes(value);
    };
    return bytes(weight_) + copy_of(input_) + (is_backward_ ? copy_of(output_) : 0);
  }

  // Groups are sliced, convolved one by one and concatenated, but for a plain convolution in three
  // dimensions.
  [[nodiscard]] Polynomial unfolding() const {
    const bool is_plain = !is_transposed_ && !is_dilated_;
    const Polynomial batch = length_formula(call_.program.sized_type_of(input_), 0);
    Polynomial images = 1;  // that are unfolded at once
    if (is_plain && is_3d()) {
      images = batch * groups_;
    } else if (!is_3d() && (is_plain ? !is_backward_ || makes(1) : is_transposed_ && !is_backward_)) {
      images = batch;
    }
    if (is_plain && window() == 1 && !is_strided_ && !exceeds("padding", 0) && !(is_3d() && groups_ > 1))
      images = 0;
    Polynomial sum = images * columns() * item() + 1024;
    if (groups_ > 1 || is_3d()) sum += bytes(input_) + bytes(output_);
    if (is_backward_ && is_half()) sum += bytes(output_) * 2;  // the bias's gradient is summed in float32
    return sum;
  }

  // oneDNN works on blocks of 16 channels, unless the channels are last.
  [[nodiscard]] Polynomial reordering() const {
    Polynomial sum = reordered_weights() + threads_buffers();
    if (is_transposed_) sum += blocked(output_) * (is_half() ? 3 : 1);
    if (is_channels_last()) return sum;
    return sum + blocked(input_) * (is_backward_ && is_strided_ ? 2 : 1) + blocked(output_);
  }

  // They count as float32. Each thread sums its own gradient.
  [[nodiscard]] double reordered_weights() const {
    const double inputs = channels(input_) / groups_;
    const double outputs = channels(output_) / groups_;
    const bool is_depthwise = inputs == 1 && outputs == 1;
    const double in_blocks = groups_ * padded(inputs) * padded(outputs);
    double count = groups_ == 1 ? in_blocks : is_depthwise ? padded(groups_) : groups_ * inputs * outputs;
    if (makes(1)) count *= unfolds_slices() ? kThreads * (kThreads + 1) : kThreads;
    const bool has_depthwise_kernel =
        is_depthwise && !is_transposed_ && !(makes(1) && (window() > 9 || is_3d() || is_dilated_));
    if (groups_ > 1 && may_be_channels_last() && !has_depthwise_kernel)
      count += in_blocks * (is_half() && makes(1) ? 3 : 1);
    return 4 * count * window();
  }

  // Some kernels unfold an image after all, or gather or transpose one.
  [[nodiscard]] Polynomial threads_buffers() const {
    Polynomial sum = (is_backward_ ? 128 : 32) * 1024;
    if (groups_ > 1 || (is_dilated_ && makes(1))) sum += columns() * 4;
    const bool copies_images = is_backward_ || is_transposed_ || window() == 1;
    if (copies_images && (is_half() || is_strided_)) sum += blocked(input_, 1);
    if (is_transposed_ || (copies_images && is_half())) sum += blocked(output_, 1);
    if (unfolds_slices()) sum += columns(3) * 4 + blocked(input_, 1);
    return sum * kThreads;
  }

  // Without AVX-512, the weight's gradient is a product of matrices for each slice of a volume.
  [[nodiscard]] bool unfolds_slices() const { return is_3d() && makes(1) && may_be_channels_last(); }

  /// The elements of one image's matrix, for one group; from axis 3, of one slice's.
  [[nodiscard]] Polynomial columns(std::size_t first_axis = 2) const {
    return elements_formula(call_.program.sized_type_of(weight_), 1) *
           elements_formula(call_.program.sized_type_of(is_transposed_ ? input_ : output_), first_axis);
  }

  [[nodiscard]] Polynomial bytes(ValueId value) const {
    return elements_formula(call_.program.sized_type_of(value)) * item();
  }
  [[nodiscard]] Polynomial blocked(ValueId value, std::size_t first_axis = 0) const {
    if (value == input_ && channels(value) <= 3 && is_strided_ &&
        !is_transposed_)  // a first layer's kernel needs no blocks
      return elements_formula(call_.program.sized_type_of(value), first_axis) * item();
    return elements_formula(call_.program.sized_type_of(value), first_axis) *
           (item() * padded(channels(value)) / channels(value));
  }
  static double padded(double channels) { return 16 * std::ceil(channels / 16); }

  [[nodiscard]] double channels(ValueId value) const {
    return static_cast<double>(std::max<std::int64_t>(call_.type(value).dims[1], 1));
  }
  [[nodiscard]] double window() const {
    return elements_formula(call_.program.sized_type_of(weight_), 2).at(call_.program.bindings);
  }
  [[nodiscard]] double item() const { return static_cast<double>(bytes_of(call_.type(input_).element)); }
  [[nodiscard]] bool is_half() const { return item() == 2; }
  [[nodiscard]] bool is_3d() const { return call_.type(weight_).dims.size() == 5; }

  [[nodiscard]] bool makes(Slot result) const {
    return result < call_.op.results.size() && call_.type(call_.op.results[result]).is_tensor();
  }

  // The results have the layout that the kernel works in, but that of some weights is both.
  [[nodiscard]] bool is_channels_last() const {
    return std::ranges::any_of(call_.op.facts.dim_orders,
                               [](const Integers& order) { return !order.empty() && order.back() == 1; });
  }
  [[nodiscard]] bool may_be_channels_last() const { return is_channels_last() || !makes(0); }

  [[nodiscard]] bool exceeds(std::string_view attribute, std::int64_t usual) const {
    return std::ranges::any_of(call_.op.get(attribute, Integers()),
                               [&](std::int64_t each) { return each > usual; });
  }

  /// A file does not say how many there will be. More take more.
  static constexpr double kThreads = 4;

  const OpContext& call_;
  ValueId input_;
  ValueId weight_;
  ValueId output_;
  bool is_backward_;
  bool is_transposed_ = call_.op.get("transposed", false);
  bool is_strided_ = exceeds("stride", 1);
  bool is_dilated_ = exceeds("dilation", 1);
  double groups_ = static_cast<double>(call_.op.get<std::int64_t>("groups", 1));
};

}  // namespace

Polynomial convolution_scratch(const OpContext& call) {
  const Op& op = call.op;
  if (op.operands.size() < 2) return 0;
  return Convolution(call, op.operands[0], op.operands[1], op.results[0], false).scratch();
}

Polynomial convolution_backward_scratch(const OpContext& call) {
  const Op& op = call.op;
  if (op.operands.size() < 3) return 0;
  return Convolution(call, op.operands[1], op.operands[2], op.operands[0], true).scratch();
}

}  // namespace graphopt::aten
