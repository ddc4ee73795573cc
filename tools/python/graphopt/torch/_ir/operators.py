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
