"""How much arithmetic an op does, by PyTorch's formulas where it has them, and in which precision."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from graphopt.torch._ir.arguments import signature_of
from graphopt.torch._ir.types import example, example_shape, is_dense


def _product(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    """FLOPs of a plain or grouped matrix product. Groups split a 2-D operand, so they add no work then."""
    groups = len(left) if left.dim() == right.dim() == 3 else 1
    return int(2 * groups * math.prod(left.shape[-2:]) * right.shape[-1])


def _product_after_bias(_: Tensor, left: Tensor, right: Tensor, *__: Any, **___: Any) -> int:
    return _product(left, right)


def _product_with_packed_weight(left: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return int(2 * out_val.numel() * left.shape[-1])


_GROUPED = ("grouped_mm", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_PACKED = ("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu", "gemm_4bit")
_OWN_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys([*_GROUPED, "_scaled_mm_v2", "_int_mm"], _product),
    **dict.fromkeys(["addbmm", "_addmm_activation"], _product_after_bias),
    **dict.fromkeys(_PACKED, _product_with_packed_weight),
}
_FUSED_ATTENTION = re.compile(r"aten\._(scaled_dot_product_)?(flash|efficient|cudnn|fused)_attention")


def _attention(name: str, given: dict[str, Any]) -> int:
    """PyTorch's formulas count the masked half of causal scores, which kernels skip. Some also raise if
    queries share key heads, or if there are fewer keys than queries.
    """
    query, key, value = given["query"], given["key"], given["value"]
    has_heads_first = "scaled_dot_product" in name or "cudnn" in name
    longest_of_ragged = given.get("max_k") or given.get("max_seqlen_k")
    scores = math.prod(query.shape[:-1]) * (longest_of_ragged or key.shape[-2 if has_heads_first else -3])
    # The backward pass computes the scores again, and two gradients for each of the two products.
    of_keys, of_values = (3, 2) if "backward" in name else (1, 1)
    flops = int(2 * scores * (of_keys * key.shape[-1] + of_values * value.shape[-1]))
    return flops // 2 if given.get("is_causal") or given.get("custom_mask_type") else flops


@functools.cache
def _formula(op: Any) -> Any:
    packet = op.overloadpacket
    if _FUSED_ATTENTION.match(str(packet)):
        names = signature_of(op).arguments
        return lambda *args, **kwargs: _attention(
            packet.__name__, dict(zip(names, args, strict=False)) | kwargs
        )
    own = (
        _OWN_FORMULAS.get(packet.__name__)
        if str(packet).startswith(("aten.", "graphopt.", "bitsandbytes."))
        else None
    )
    return own or flop_registry.get(packet)


def count_flops(node: fx.Node) -> int:
    formula = _formula(node.target)
    if formula is None:
        return 0

    def at_example_sizes(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return fx.node.map_aggregate(value.meta.get("val"), at_example_sizes)
        if is_dense(value) and not all(isinstance(size, int) for size in value.shape):
            return torch.empty(example_shape(value), dtype=value.dtype, device="meta")
        return example(value) if isinstance(value, torch.SymInt) else value

    args, kwargs = fx.map_arg((node.args, node.kwargs), at_example_sizes)
    return int(formula(*args, **kwargs, out_val=at_example_sizes(node)))


def uses_tf32(node: fx.Node) -> bool:
    """Whether PyTorch's present settings let the op use TF32. By default only convolutions may."""
    first, name = node.all_input_nodes[0].meta.get("val"), node.target.overloadpacket.__name__
    if not is_dense(first) or not first.is_cuda or first.dtype != torch.float32 or "attention" in name:
        return False
    backend = torch.backends.cudnn.conv if "convolution" in name else torch.backends.cuda.matmul
    return bool(backend.fp32_precision == "tf32")
