"""Fake kernels for the ops whose own refuse a call, or give other types or strides than the real kernel."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._meta_registrations import _create_grouped_mm_output_tensor
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """It takes other types than bfloat16."""
    return _create_grouped_mm_output_tensor(a, b, offs, out_dtype)


def _batch_norm_backward(gradient: Tensor, given: Tensor, *rest: Any) -> Any:
    """On a CPU, the gradient has the input's memory format."""
    if given.is_cpu:
        gradient, given = (
            x.contiguous(memory_format=suggest_memory_format(given)) for x in (gradient, given)
        )
    return aten.native_batch_norm_backward(gradient, given, *rest)


def _norm(op: Any, *args: Any, **kwargs: Any) -> Any:
    """On a CPU, the statistics are in float32 if the parameters are."""
    result, *statistics = op(*args, **kwargs)
    types = [each.dtype for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    return result, *(
        each.float() if result.is_cpu and torch.float32 in types else each for each in statistics
    )


_NORMS = (aten.native_layer_norm.default, aten.native_batch_norm.default, aten.native_group_norm.default)
_KERNELS = {op: functools.partial(_norm, op) for op in _NORMS} | {
    aten._grouped_mm.default: _grouped_mm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
}


def fake_kernel(op: Any) -> Any:
    return _KERNELS.get(op, op)
