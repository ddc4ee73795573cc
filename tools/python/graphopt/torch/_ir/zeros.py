"""Finds attention masks that mask nothing.

A model that skips such a mask when it runs eagerly has to build and add it when it is traced.
The answer here is only a proposal: the program removes the addition if its checker, by interval analysis,
also finds that the mask is zero.
"""

from typing import Any

import torch
from torch import Tag, fx

from graphopt.torch._compat.tensors import OpOverload, real_tensors, schema
from graphopt.torch._ir.types import is_dense

aten = torch.ops.aten
_SOFTMAX = (aten._softmax.default, aten._safe_softmax.default)
_MOST_ELEMENTS = 2**26
_MOST_OPS = 64


def adds_nothing(node: fx.Node) -> bool:
    """Adding zeros changes only the sign of a zero, which a softmax cannot tell."""
    if (
        node.target is not aten.add.Tensor
        or node.kwargs
        or not all(isinstance(arg, fx.Node) for arg in node.args)
    ):
        return False
    if not node.users or any(user.target not in _SOFTMAX for user in node.users):
        return False
    mask = node.args[1]  # which all layers share
    if "is_zero" not in mask.meta:
        mask.meta["is_zero"] = _is_zero(mask)
    return bool(mask.meta["is_zero"])


def _is_zero(mask: fx.Node) -> bool:
    sources = _sources_of_constant(mask)
    if not sources:
        return False
    values: dict[fx.Node, Any] = {}
    with real_tensors():
        for source in sources:
            args, kwargs = fx.map_arg((source.args, source.kwargs), values.get)
            values[source] = source.target(
                *args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})}
            )
        return not values[sources[-1]].any()


def _sources_of_constant(node: fx.Node) -> list[fx.Node]:
    """`node` and all that it is made from, in order, if that is little and fixed. Otherwise nothing."""
    found = [node]
    for source in found:
        value = source.meta.get("val")
        is_fixed = _is_repeatable(source.target) and is_dense(value) and isinstance(value.numel(), int)
        if not is_fixed or value.numel() > _MOST_ELEMENTS or len(found) > _MOST_OPS:
            return []
        found += [operand for operand in source.all_input_nodes if operand not in found]
    return sorted(found)


def _is_repeatable(target: Any) -> bool:
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    return not (
        schema(target).is_mutable or Tag.nondeterministic_seeded in target.tags or "empty" in target.__name__
    )
