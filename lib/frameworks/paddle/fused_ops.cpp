#include "frameworks/paddle/fused_ops.hpp"

namespace graphopt::paddle {
namespace {

/// The forms of flash attention 2, which share one kernel.
bool is_flash_attention(std::string_view short_name) {
  return short_name == "flash_attn" || short_name == "flash_attn_qkvpacked" ||
         short_name == "flash_attn_unpadded" || short_name == "flash_attn_varlen_qkvpacked" ||
         short_name == "flashmask_attention";
}

bool is_zero(const Op& op, std::string_view rate) { return op.get(rate, 1.0) == 0; }

bool is_unallocated(const Op& op, const Definition& definition, std::string_view result) {
  const std::string_view name = short_name(op.name);
  if (is_flash_attention(name)) return result == "softmax" && !op.get("return_softmax", false);
  if (name == "fused_gate_attention")
    return result == (op.get("use_flash_attn", false) ? "softmax_out" : "softmax_lse");
  if (name != "fused_attention") return false;
  if (result == "attn_dropout_mask_out" || result == "attn_dropout_out")
    return is_zero(op, "attn_dropout_rate");
  if (result == "dropout_mask_out") return is_zero(op, "dropout_rate");
  if (result == "src_mask_out") return op.operands[definition.operand("src_mask")] == kNone;
  return result == "qkv_bias_out" && op.operands[definition.operand("qkv_bias")] == kNone;
}

}  // namespace

// The other fused ops move the generator on even at a rate of 0, so a clone would change later masks. So does
// flash attention in test mode, if its rate is not 0.
bool draws_nothing(const Op& op) {
  const std::string_view name = short_name(op.name);
  if (is_flash_attention(name)) return is_zero(op, "dropout");
  return name == "fused_dropout_add" && op.get("is_test", false);
}

Placement placement_of(const Op& op, const Definition& definition, Slot result) {
  const std::string_view name = definition.results[result];
  if (name == "seed_offset" || name == "seed_and_offset") return Placement::Host;
  return is_unallocated(op, definition, name) ? Placement::Nowhere : Placement::Device;
}

}  // namespace graphopt::paddle
