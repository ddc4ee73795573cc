"""Keeps causal attention causal in a trace.

In eager mode transformers sees that a mask would only be causal, and passes `is_causal` in its place. While
it is traced it cannot look, and builds a mask of length by length. Here the mask's vectors of positions are
computed, which is cheap, and the comparisons between them are recognised without being carried out.
"""

import enum
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from graphopt.torch._compat.tensors import real_tensors, version_of
from graphopt.torch._ir.types import example, example_shape

# With these, what holds for the positions of one length holds for those of any.
_ON_POSITIONS = {
    "arange",
    "add",
    "sub",
    "getitem",
    "unsqueeze",
    "expand",
    "diff",
    "ne",
    "cumsum",
    "new_ones",
    "to",
}


class _Mask(enum.Enum):
    ALL = enum.auto()
    CAUSAL = enum.auto()


def restore_causal_attention(gm: fx.GraphModule) -> None:
    known: dict[fx.Node, Any] = {}
    for node in gm.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        mask, dropout = node.kwargs.get("attn_mask"), node.kwargs.get("dropout_p", 0)
        if len(node.args) != 3 or not isinstance(mask, fx.Node) or node.kwargs.get("is_causal"):
            continue
        queries, keys = (operand.meta["example_value"] for operand in node.args[:2])
        builds_scores = queries.device.type == "cpu" and dropout != 0  # which are larger than any mask
        if (
            not builds_scores
            and str(queries.shape[-2]) == str(keys.shape[-2])
            and _meaning(mask, known) is _Mask.CAUSAL
        ):
            node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": True}
            gm.recompile()


def _meaning(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """A `_Mask`, a tensor of positions or an integer. None if the node is something else."""
    if node not in known:
        with real_tensors():
            known[node] = _find_meaning(node, known)
    return known[node]


def _find_meaning(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    value, name = node.meta.get("example_value"), getattr(node.target, "__name__", node.target)
    if isinstance(value, int | torch.SymInt):
        return example(value) if node.op == "placeholder" else None
    if (
        not isinstance(value, Tensor)
        or value.is_floating_point()
        or version_of(value) > 0
        or node.op == "placeholder"
    ):
        return None
    if name not in {*_ON_POSITIONS, "le", "gt", "eq", "and_"} or any(
        _meaning(each, known) is None for each in node.all_input_nodes
    ):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
    if value.dim() == 4 and min(example_shape(value)[2:]) > 1:
        is_static = all(isinstance(size, int) for size in value.shape)
        return _mask_of(name, args, is_static) if value.dtype == torch.bool else None
    is_of_steps = name == "ne" and node.args[0].target is torch.diff
    if (
        name not in _ON_POSITIONS
        or (name == "ne" and not is_of_steps)
        or any(isinstance(known[each], _Mask) for each in node.all_input_nodes)
    ):
        return None
    if name == "to":
        return args[0].to(value.dtype)
    kwargs = {key: item for key, item in kwargs.items() if key != "device"}
    return (
        getattr(args[0], name)(*args[1:], **kwargs)
        if node.op == "call_method"
        else node.target(*args, **kwargs)
    )


def _mask_of(name: str, args: Any, is_static: bool) -> _Mask | None:
    if name in ("to", "expand"):
        return args[0] if isinstance(args[0], _Mask) else None
    if name == "and_":
        sides = [
            _Mask.ALL if isinstance(side, Tensor) and side.dim() == 0 and side else side for side in args
        ]
        is_known = all(isinstance(side, _Mask) for side in sides)
        return (_Mask.CAUSAL if _Mask.CAUSAL in sides else _Mask.ALL) if is_known else None
    if len(args) != 2 or not all(isinstance(side, Tensor) for side in args):
        return None
    left, right = args
    if name == "eq" and left.min() == left.max() == right.min() == right.max():  # no packed sequences
        return _Mask.ALL
    if name == "gt" and is_static and left.min() > right.max():  # a window wider than the sequence
        return _Mask.ALL
    positions = torch.arange(left.shape[-1])
    is_causal = torch.equal(left, positions.view(1, 1, 1, -1)) and torch.equal(
        right, positions.view(1, 1, -1, 1)
    )
    return _Mask.CAUSAL if name == "le" and is_causal else None
