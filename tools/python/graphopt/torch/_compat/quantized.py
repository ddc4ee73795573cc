"""The 4-bit weights of bitsandbytes."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_4_bit(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "Params4bit"


def quantized(weight: Any) -> tuple[Tensor, Any]:
    """Its packed data and `quant_state`. One that has not been quantized yet gets them on the meta device."""
    if weight.bnb_quantized:
        return weight.data, weight.quant_state
    options = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    data, state = importlib.import_module("bitsandbytes.functional").quantize_4bit(
        torch.empty(weight.shape, dtype=weight.dtype, device="meta"),
        **{name: getattr(weight, name) for name in options},
    )
    return data, state


def map_tensors(state: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a `quant_state`, which may hold another."""
    twin = copy.copy(state)
    for name, item in vars(state).items():
        if isinstance(item, Tensor | type(state)):
            setattr(twin, name, change(item) if isinstance(item, Tensor) else map_tensors(item, change))
    return twin
