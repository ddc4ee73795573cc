// The dynamic dimensions of the ops whose results are not simply shaped like an operand.

#include <cmath>

#include "formats/pir_attributes.hpp"
#include "frameworks/paddle/op_table.hpp"
#include "frameworks/paddle/paddle.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

using Dims = std::vector<std::int64_t>;
constexpr std::int64_t kLargest = 1 << 24;  // of a stride or a kernel, so that no product overflows

class Sizer {
 public:
  Sizer(const Program& program, const std::vector<OpId>& producers, const Op& op)
      : program_(program), producers_(producers), op_(op) {}

  /// Empty, or with kDynamic in it, where it cannot tell.
  [[nodiscard]] Dims dims_of_first_result() const {
    const std::string_view name = trim(short_name(op_.name), "_");
    if (name == "conv2d" || name == "depthwise_conv2d") return slide(last_two(operand(1)), false);
    if (name == "conv2d_transpose") return constant(2).empty() ? slide(last_two(operand(1)), true) : Dims{};
    if (name == "pool2d") return op_.get("adaptive", false) ? Dims{} : slide(constant(1), false);
    if (name.ends_with("_interp")) return interpolate();
    if (name == "transpose") return transpose();
    if (name == "concat") return concatenate();
    if (name == "matmul") return multiply_matrices();
    if (name == "add" || name == "subtract" || name == "multiply" || name == "divide")
      return broadcast(operand(0), operand(1));
    return {};
  }

 private:
  [[nodiscard]] Dims operand(Slot slot) const {
    return op_.operands[slot] == kNone ? Dims{} : program_.sized_type_of(op_.operands[slot]).dims;
  }
  static Dims last_two(const Dims& dims) {
    return dims.size() < 2 ? Dims{} : Dims(dims.end() - 2, dims.end());
  }

  [[nodiscard]] Dims constant(Slot slot) const {
    const OpId producer = op_.operands[slot] == kNone ? kNone : producers_[op_.operands[slot]];
    if (producer == kNone) return {};
    const Op& op = program_.ops[producer];
    const auto* one = op.find<double>("value");
    return one != nullptr && std::abs(*one) < kLargest ? Dims{static_cast<std::int64_t>(*one)}
                                                       : op.get<Dims>("value", {});
  }

  [[nodiscard]] std::size_t first_spatial_axis() const {
    return op_.get<std::string>("data_format", "") == "NHWC" ? 1 : 2;
  }

  [[nodiscard]] std::int64_t setting(std::string_view name, std::size_t at, std::int64_t fallback) const {
    const Dims values = op_.get<Dims>(name, {});
    return at < values.size() ? std::clamp<std::int64_t>(values[at], fallback, kLargest) : fallback;
  }

  [[nodiscard]] Dims slide(const Dims& kernel, bool is_transposed) const {
    Dims dims = operand(0);
    if (dims.size() != 4 || kernel.size() != 2) return {};
    const auto algorithm = op_.get<std::string>("padding_algorithm", "EXPLICIT");
    const bool pads_each_side = op_.get<Dims>("paddings", {}).size() == 4;
    for (std::size_t i = 0; i < 2; ++i) {
      std::int64_t& size = dims[first_spatial_axis() + i];
      if (size < 0 || size > kLargest) return {};
      const std::int64_t stride = setting("strides", i, 1);
      const std::int64_t reach =
          setting("dilations", i, 1) * (std::clamp<std::int64_t>(kernel[i], 1, kLargest) - 1) + 1;
      const std::int64_t padding = algorithm == "VALID"
                                       ? 0
                                       : setting("paddings", pads_each_side ? 2 * i : i, 0) +
                                             setting("paddings", pads_each_side ? 2 * i + 1 : i, 0);
      if (algorithm == "SAME") {
        size = is_transposed ? size * stride : (size + stride - 1) / stride;
      } else if (is_transposed) {
        size = (size - 1) * stride - padding + reach + setting("output_padding", i, 0);
      } else {
        size = (size + padding - reach + (op_.get("ceil_mode", false) ? stride - 1 : 0)) / stride + 1;
      }
    }
    return dims;
  }

  [[nodiscard]] Dims interpolate() const {
    Dims dims = operand(0);
    const std::vector<double> scales = pir::reals_of(op_, "scale");
    if (dims.size() != 4 || scales.size() != 2 || op_.operands.size() != 4 ||
        std::ranges::count(op_.operands, kNone) != 3)
      return {};
    for (std::size_t i = 0; i < 2; ++i) {
      std::int64_t& size = dims[first_spatial_axis() + i];
      if (size < 0 || size > kLargest || scales[i] <= 0 || scales[i] > kLargest) return {};
      size = static_cast<std::int64_t>(static_cast<double>(size) * scales[i]);
    }
    return dims;
  }

  [[nodiscard]] Dims transpose() const {
    const Dims source = operand(0);
    Dims dims;
    for (const std::int64_t axis : op_.get<Dims>("perm", {})) {
      if (axis < -std::ssize(source) || axis >= std::ssize(source)) return {};
      dims.push_back(source[static_cast<std::size_t>(axis < 0 ? axis + std::ssize(source) : axis)]);
    }
    return dims;
  }

  [[nodiscard]] Dims concatenate() const {
    if (op_.operands[0] == kNone || constant(1).size() != 1) return {};
    Dims dims;
    for (const Type& part : program_.sized_type_of(op_.operands[0]).members) {
      const std::int64_t axis = constant(1)[0] + (constant(1)[0] < 0 ? std::ssize(part.dims) : 0);
      if (part.is_dynamic() || axis < 0 || axis >= std::ssize(part.dims)) return {};
      const auto at = static_cast<std::size_t>(axis);
      const std::int64_t before = at < dims.size() ? dims[at] : 0;
      dims = part.dims;
      dims[at] = std::min(dims[at] + before, kMostBytes);
    }
    return dims;
  }

  [[nodiscard]] Dims multiply_matrices() const {
    const Dims x = operand(0);
    const Dims y = operand(1);
    if (x.size() < 2 || y.size() < 2) return {};
    Dims dims = broadcast({x.begin(), x.end() - 2}, {y.begin(), y.end() - 2});
    dims.push_back(last_two(x)[op_.get("transpose_x", false) ? 1 : 0]);
    dims.push_back(last_two(y)[op_.get("transpose_y", false) ? 0 : 1]);
    return dims;
  }

  static Dims broadcast(Dims longer, Dims shorter) {
    if (longer.size() < shorter.size()) std::swap(longer, shorter);
    auto size = longer.end() - std::ssize(shorter);
    for (const std::int64_t other : shorter) {
      if (*size == 1 || other > 1) *size = other;
      ++size;
    }
    return longer;
  }

  const Program& program_;
  const std::vector<OpId>& producers_;
  const Op& op_;
};

}  // namespace

void size_result(const Program& program, const std::vector<OpId>& producers, const Op& op, Slot slot,
                 Type& type) {
  const auto take = [](Type& target, const Dims& dims) {
    for (std::size_t i = 0; dims.size() == target.dims.size() && i < dims.size(); ++i) {
      if (target.dims[i] == kDynamic && dims[i] >= 0) target.dims[i] = dims[i];
    }
  };
  const auto take_all = [&](const Type& model) {
    take(type, model.dims);
    for (std::size_t i = 0; i < std::min(type.members.size(), model.members.size()); ++i)
      take(type.members[i], model.members[i].dims);
  };
  if (op.facts.kind == OpKind::Pack) {
    for (Slot i = 0; i < op.operands.size(); ++i) {
      if (op.operands[i] != kNone) take(type.members[i], program.sized_type_of(op.operands[i]).dims);
    }
  }
  if (op.facts.kind == OpKind::Unpack)
    take_all(program.sized_type_of(op.operands[0]).members[op.facts.first_member + slot]);
  const Definition* definition = find_definition(op.name);
  if (definition == nullptr || op.facts.effect == Effect::Unknown) return;
  if (slot == 0) take(type, Sizer(program, producers, op).dims_of_first_result());
  const std::string_view name = definition->results[slot];
  const Slot like = name.ends_with("_grad") ? definition->operand(name.substr(0, name.size() - 5)) : kNone;
  if (like != kNone && op.operands[like] != kNone) take_all(program.sized_type_of(op.operands[like]));
}

}  // namespace graphopt::paddle
