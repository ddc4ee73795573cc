"""PyTorch's composite ops that reach memory without an op, or treat a subclass of Tensor in another way."""

import functools
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._compat import dispatch
from graphopt.torch._compat.tensors import tree_map_only
from graphopt.torch._ir.effects import arguments_by_name, tensors_in
from graphopt.torch._lazy.tensor import LazyTensor

aten = torch.ops.aten
# These read sizes or positions through the address of an operand, or of a tensor that they have just made.
_TAKE_ADDRESSES = (aten.sparse_coo_tensor.indices, aten.sparse_coo_tensor.indices_size)


def install(mode: type) -> None:
    """`mode` is the class of the dispatch mode that records."""
    dispatch.before_composite(aten.ctc_loss.Tensor, functools.partial(_ctc_loss, mode))
    dispatch.before_composite(aten.cross_entropy_loss.default, functools.partial(_cross_entropy, mode))
    dispatch.before_composite(aten.tensor_split.tensor_indices_or_sections, _tensor_split)
    for op in _TAKE_ADDRESSES:
        dispatch.before_composite(op, functools.partial(_run_eagerly, mode, op))


def has_another_formula_for_subclasses(node: Any) -> bool:
    """Whether a node of the backward pass would round in another way on lazy tensors."""
    name = node.name()
    return name.startswith("ProdBackward") or (
        name == "MaskedFillBackward1" and node.next_functions[1][0] is not None
    )


def _run_eagerly(mode: type, op: Any, *args: Any, **kwargs: Any) -> Any:
    if not dispatch.is_active(mode) and LazyTensor not in map(type, tensors_in(args)):
        return None
    args = tree_map_only(LazyTensor, LazyTensor.materialized, args)
    with dispatch.without_mode(mode):
        return op(*args, **kwargs)


def _ctc_loss(mode: type, scores: Tensor, targets: Tensor, *rest: Any) -> Any:
    """For a subclass PyTorch takes another route than in eager mode, which refuses lengths on the host."""
    is_recorded = type(scores) is LazyTensor or dispatch.is_active(mode)
    if not is_recorded or any(each.is_floating_point() for each in rest[:2]):
        return None
    return aten.ctc_loss.IntList(scores, targets, *(each.flatten().tolist() for each in rest[:2]), *rest[2:])


def _cross_entropy(mode: type, *args: Any, **kwargs: Any) -> Any:
    """With weights and label smoothing, PyTorch sums the weights in another order for any subclass."""
    given = arguments_by_name(aten.cross_entropy_loss.default, args, kwargs)
    if given.get("weight") is None or not given.get("label_smoothing"):
        return None
    given["weight"] = tree_map_only(LazyTensor, LazyTensor.materialized, given["weight"])
    with dispatch.without_mode(mode):
        return aten.cross_entropy_loss.default(*given.values())


def _tensor_split(tensor: Tensor, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
    return (
        torch.tensor_split(tensor, positions.tolist(), *args, **kwargs)
        if type(positions) is LazyTensor
        else None
    )
