// Arithmetic of the ops that a roofline finds compute-bound. For the others, bytes moved decide the time.

#include "frameworks/paddle/op_table.hpp"
#include "frameworks/paddle/paddle.hpp"

namespace graphopt::paddle {
namespace {

class Shapes {
 public:
  Shapes(const Program& program, const Op& op, const Definition& definition)
      : program_(program), op_(op), definition_(definition) {}

  /// The first of these operands that the op has.
  [[nodiscard]] const Type& operand(std::initializer_list<std::string_view> names) const {
    static const Type kAbsent;
    for (const std::string_view name : names) {
      const Slot slot = definition_.operand(name);
      if (slot != kNone && op_.operands[slot] != kNone) return program_.sized_type_of(op_.operands[slot]);
    }
    return kAbsent;
  }

  /// The forward op's result, whose shape a gradient op gets as `out_grad`.
  [[nodiscard]] const Type& out() const {
    return op_.facts.kind == OpKind::Gradient ? operand({"out_grad", "output_grad"})
                                              : program_.sized_type_of(op_.results[0]);
  }

 private:
  const Program& program_;
  const Op& op_;
  const Definition& definition_;
};

double elements(const Type& type) { return static_cast<double>(type.elements()); }

double dim(const Type& type, std::size_t axis) {
  return axis < type.dims.size() ? static_cast<double>(std::max<std::int64_t>(type.dims[axis], 1)) : 1;
}

double forward_flops(std::string_view name, const Op& op, const Shapes& shapes) {
  if (name.starts_with("conv") || name.starts_with("depthwise_conv")) {
    // Each element on the filter's first axis meets the rest of the filter once.
    const Type& filter = shapes.operand({"filter"});
    const Type& image =
        name.find("transpose") == std::string_view::npos ? shapes.out() : shapes.operand({"x"});
    return 2 * elements(image) * elements(filter) / dim(filter, 0);
  }
  if (name.starts_with("flash") || name == "memory_efficient_attention" ||
      name == "fused_dot_product_attention") {
    // Keys are [batch, length, ...], or [tokens, ...] with a table of where each sequence starts.
    const Type& keys = shapes.operand({"k", "key", "qkv"});
    const Type& starts = shapes.operand({"cu_seqlens_k"});
    const bool is_ragged = name.starts_with("flash") && starts.is_tensor();
    const double length = is_ragged ? dim(keys, 0) / std::max(1.0, dim(starts, 0) - 1) : dim(keys, 1);
    return 4 * elements(shapes.out()) * length;
  }
  if (name == "fused_feedforward") {
    const Type& weight = shapes.operand({"linear1_weight"});
    return 4 * elements(shapes.operand({"x"})) * dim(weight, 1);
  }
  if (name == "fused_attention") {
    const Type& x = shapes.operand({"x"});  // [batch, length, width]
    const double weights =
        elements(shapes.operand({"qkv_weight"})) + elements(shapes.operand({"out_linear_weight"}));
    return 2 * dim(x, 0) * dim(x, 1) * weights + 4 * elements(x) * dim(x, 1);
  }
  for (const std::string_view product :
       {"matmul", "bmm", "mv", "addmm", "baddbmm", "linear_v2", "fc", "fused_gemm_epilogue"}) {
    if (name != product) continue;
    const Type& left = shapes.operand({"x", "input"});
    const bool transposed =
        (op.get("transpose_x", false) || op.get("trans_x", false)) && left.dims.size() > 1;
    return 2 * elements(shapes.out()) * dim(left, left.dims.size() - (transposed ? 2 : 1));
  }
  return 0;
}

}  // namespace

double flops(const Program& program, const Op& op) {
  const Definition* definition = find_definition(op.name);
  if (definition == nullptr || op.facts.effect == Effect::Unknown || op.results.empty()) return 0;
  const Shapes shapes(program, op, *definition);
  std::string_view name = short_name(op.name);
  if (name.ends_with('_')) name.remove_suffix(1);
  constexpr std::string_view kGradient = "_grad";
  if (!name.ends_with(kGradient)) return forward_flops(name, op, shapes);

  // The gradient of each of the two factors costs as much as the product.
  name.remove_suffix(kGradient.size());
  const auto computed =
      std::ranges::count_if(op.results, [&](ValueId result) { return program.type_of(result).is_tensor(); });
  const bool is_packed = name.ends_with("qkvpacked");  // one result holds all three gradients
  return forward_flops(name, op, shapes) *
         static_cast<double>(is_packed ? 2 : std::min<std::ptrdiff_t>(computed, 2));
}

}  // namespace graphopt::paddle
