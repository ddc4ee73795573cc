"""Maps op names to callables. Only `torch.ops` and a fixed list resolve, so a file cannot run other code."""

import functools
import math
import operator
from typing import Any

import torch

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.tensors import OpNamespace, OpOverload, OpOverloadPacket

BOUNDARY = "graphopt.boundary"
SAVE_GENERATOR = "graphopt.save_generator"
PYTHON = "python."  # a higher-order op or other callable, which lives in this process only
WRAPPED = "wrapped."  # before the name of an operator that runs under settings of its own

_OPERATORS = "abs add and_ eq floordiv ge gt le lt mod mul ne neg not_ or_ pos pow sub truediv"
_OF_TORCH = "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum _sym_sqrt"
_SCALAR = {
    f"sym.{name}": getattr(module, name)
    for module, names in ((operator, _OPERATORS), (math, "ceil floor trunc sqrt"), (torch, _OF_TORCH))
    for name in names.split()
} | {"sym.round": round, "sym.math_pow": math.pow}
_SCALAR_NAMES = {function: name for name, function in _SCALAR.items()}


_op_name = functools.cache(str)


def name_of(target: Any) -> str | None:
    """None for a callable that no file can name."""
    return _op_name(target) if isinstance(target, OpOverload) else _SCALAR_NAMES.get(target)


@functools.cache
def resolve(name: str) -> Any:
    if name in _SCALAR:
        return _SCALAR[name]
    parts = name.split(".")
    found: Any = torch.ops if len(parts) in (2, 3) else None
    for part, kind in zip([*parts, "default"], (OpNamespace, OpOverloadPacket, OpOverload), strict=False):
        found = getattr(found, part, None) if part.isidentifier() else None
        if not isinstance(found, kind):
            raise GraphoptError("torch.ops has no such operator; import the module that defines it first")
    return found
