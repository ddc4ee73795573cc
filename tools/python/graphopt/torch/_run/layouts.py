"""Copes with kernels whose results have other strides than the fake tensors had while tracing.

Most ops take any strides. A view that the traced strides allowed may need a copy, as `reshape` does in eager
mode. The few ops that read strides or raw memory get the traced layout back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._ir.names import WRAPPED
from graphopt.torch._ir.types import dim_order, is_dense
from graphopt.torch._ir.writer import Json

aten = torch.ops.aten
_READ_STRIDES = ("aten.as_strided", "aten._reshape_alias", "aten.view.dtype", "aten.view_as_complex")
_KEEP_STRIDES = ("graphopt.copy", "graphopt.to_host", "graphopt.to_device")
_TAKE_ANY_STRIDES = ("aten.", "prims.", "sym.", "graphopt.", "python.", "_c10d_functional.")


def view_to_reshape(target: Any) -> Any:
    """`reshape` copies where the real strides rule out a view, and `view` would fail."""
    return aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target


def reads_strides(name: str) -> bool:
    name = name.removeprefix(WRAPPED)
    return name.startswith(_READ_STRIDES) or not name.startswith(_TAKE_ANY_STRIDES)


def find_owners(ops: list[Json]) -> dict[str, str]:
    """For each view, the value that its storage was allocated for."""
    owners: dict[str, str] = {}
    for op in ops:
        for view in op.get("facts", {}).get("views", []):
            base = op["in"][view["operand"]]
            owners[op["out"][view["result"]]["name"]] = owners.get(base, base)
    return owners


def find_stride_readers(ops: list[Json], owners: dict[str, str]) -> set[str]:
    """The values that need their traced layout: those whose strides or memory an op may read directly."""
    found: set[str] = set()
    for op in reversed(ops):
        name = op["op"]
        if name in _KEEP_STRIDES and op["out"][0]["name"] in found:
            found.remove(op["out"][0]["name"])
        elif not reads_strides(name):
            continue
        found.update(owners.get(operand, operand) for operand in op.get("in", []))
    return found


def in_dim_order(value: Any, order: Sequence[int]) -> Any:
    """`value`, or a copy of it with its axes in this order in memory. No order stands for row-major."""
    if not is_dense(value) or dim_order(value) == (order := list(order or range(value.dim()))):
        return value
    copy: Tensor = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
    return copy.copy_(value)
