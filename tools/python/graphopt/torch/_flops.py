"""How much arithmetic an op does, by PyTorch's formulas where it has them, and in which precision."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from graphopt.torch._types import example, example_shape, is_dense


def _product(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    """FLOPs of a plain or grouped matrix product. Groups split a 2-D operand, so they add no work then."""
    groups = len(left) if left.dim() == right.dim() == 3 else 1
    return int(2 * groups * math.prod(left.shape[-2:]) * right.shape[-1])


def _product_after_bias(_: Tensor, left: Tensor, right: Tensor, *__: Any, **___: Any) -> int:
    return _product(left, right)


def _product_with_packed_weight(left: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return int(2 * out_val.numel() * left.shape[-1])


_OWN_FORMULAS: dict[str, Callable[..., int]] = (
    dict.fromkeys(
        [
            "grouped_mm",
            "_grouped_mm",
            "_scaled_grouped_mm",
            "_scaled_grouped_mm_v2",
            "_scaled_mm_v2",
            "_int_mm",
        ],
        _product,
    )
    | dict.fromkeys(["addbmm", "_addmm_activation"], _product_after_bias)
    | dict.fromkeys(
        ["_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"],
        _product_with_packed_weight,
    )
)


@functools.cache
def _formula(packet: Any) -> Any:
    """An op's FLOP formula. The CPU's fused attention has none, and takes that of the GPU's."""
    name = packet.__name__
    twin = getattr(torch.ops.aten, name.replace("_for_cpu", ""), None) if "_for_cpu" in name else None
    own = _OWN_FORMULAS.get(name) if str(packet).startswith(("aten.", "graphopt.")) else None
    return own or flop_registry.get(packet) or flop_registry.get(twin)


def count_flops(node: fx.Node) -> int:
    formula = _formula(node.target.overloadpacket)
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
