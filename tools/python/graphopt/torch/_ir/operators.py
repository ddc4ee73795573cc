"""Registers graphopt's own operators, as `torch.ops.graphopt`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("graphopt", "DEF")


def operator(signature: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


@operator("(int[] values, *, Device? device=None) -> Tensor")
def integers(values: list[int], *, device: torch.device | None = None) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)


_PART = "Tensor part, SymInt[] base_stride, SymInt base_offset, SymInt[] size, SymInt[] stride, SymInt offset"


@operator(f"(Tensor base, {_PART}) -> Tensor")
def with_part(base: torch.Tensor, part: torch.Tensor, base_stride: list[int], *place: Any) -> torch.Tensor:
    """`base` with one view replaced. Unlike `as_strided_scatter`, it takes `base` in any layout."""
    copy = torch.empty_strided(base.shape, base_stride, dtype=base.dtype, device=base.device).copy_(base)
    return with_part_(copy, part, base_stride, *place)


@operator(f"(Tensor(a!) base, {_PART}) -> Tensor(a!)")
def with_part_(base: torch.Tensor, part: torch.Tensor, base_stride: list[int], *place: Any) -> torch.Tensor:
    if list(base.stride()) != list(base_stride):
        return base.copy_(with_part(base, part, base_stride, *place))
    base_offset, size, stride, offset = place
    base.as_strided(size, stride, base.storage_offset() + offset - base_offset).copy_(part)
    return base
