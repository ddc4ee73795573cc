"""Records a loop over the rows or chunks of a large tensor as ops on the whole, which the planner tiles.

That is `stack([f(row) for row in x])` and `cat([f(chunk) for chunk in x.split(n)])`, and their gradients,
where each op of `f` leaves the first axis alone. Tiles could not pass the loop's own cuts.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from graphopt.torch._ir.effects import arguments_by_name
from graphopt.torch._lazy.calls import Meta
from graphopt.torch._lazy.graph import CannotDefer, Graph
from graphopt.torch._lazy.rows import LEAST_BYTES, is_elementwise
from graphopt.torch._lazy.tape import Value

aten = torch.ops.aten
_ALONG_AXES = (
    aten._softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
    aten.logsumexp.default,
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.amax.default,
    aten.argmax.default,
    aten.gather.default,
    aten.scatter_add.default,
    aten.squeeze.dim,
    aten.unsqueeze.default,
)
_MOST_DEPTH = 24
Pieces = tuple[Value, ...]


class _Unlike(Exception):
    """The pieces are not those of one op's result."""


class Rerolling:
    """Of one step."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # By the joining op and the pieces' numbers, for those that come from a large tensor.
        self._wholes: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()
        self._large = 0  # how often one has been reached

    def join(self, op: Any, args: Any) -> Value | None:
        """None unless it has recorded an equivalent of the op."""
        if op not in (aten.cat.default, aten.stack.default) or any(args[1:]) or len(args[0]) < 2:
            return None
        pieces, before = tuple(map(self._graph.value_of, args[0])), self._large
        if not all(each.meta.is_row_major() for each in pieces):
            return None
        try:
            whole = self._rolled(op, pieces, _MOST_DEPTH)
        except (_Unlike, CannotDefer):
            return None
        if self._large == before:
            return None
        return self._graph.record(aten.clone.default, whole, memory_format=torch.contiguous_format)

    def _whole(self, join: Any, pieces: Pieces, depth: int) -> Value:
        """Pieces that are small may simply be joined."""
        try:
            return self._rolled(join, pieces, depth)
        except _Unlike:
            if sum(each.meta.nbytes for each in pieces) >= LEAST_BYTES:
                raise
        return self._graph.record(join, list(pieces))

    def _rolled(self, join: Any, pieces: Pieces, depth: int) -> Value:
        key, before = (join, *(each.number for each in pieces)), self._large
        if (whole := self._wholes.get(key)) is not None:
            self._large += 1
            return whole
        shape = _joined_shape(join, [each.meta for each in pieces])
        if (whole := _cut_from(pieces, shape)) is not None:
            self._large += whole.meta.nbytes >= LEAST_BYTES and whole.owner().node is not None
        else:
            whole = self._on_wholes(join, pieces, shape, depth)
        if self._large > before:
            self._wholes[key] = whole
        return whole

    def _on_wholes(self, join: Any, pieces: Pieces, shape: tuple[int, ...], depth: int) -> Value:
        nodes = [each.node for each in pieces if each.node is not None and len(each.node.call.results) == 1]
        op = nodes[0].function() if len(nodes) == len(pieces) and depth else None
        if op is None or any(node.function() is not op for node in nodes):
            raise _Unlike
        if op is aten.new_zeros.default:
            return self._graph.record(
                aten.zeros.default, shape, dtype=pieces[0].meta.dtype, device=pieces[0].meta.device
            )
        if not (op in _ALONG_AXES or op is aten.expand.default or is_elementwise(op)):
            raise _Unlike
        calls = [arguments_by_name(op, *node.arguments()) for node in nodes]
        given: dict[str, Any] = {}
        for name, first in calls[0].items():
            items: tuple[Any, ...] = tuple(call.get(name) for call in calls)
            if type(first) is Value and not (is_elementwise(op) and _is_broadcast(join, items, pieces[0])):
                _require_same_rows(join, op, items, pieces)
                given[name] = self._whole(join, items, depth - 1)
            elif name == "size":
                given[name] = list(shape)
            elif repr(items) != repr((first,) * len(items)) or any(
                len(call) != len(calls[0]) for call in calls
            ):
                raise _Unlike
            elif name == "dim":
                rank = max(len(each.meta.shape) for each in (pieces[0], *nodes[0].operands))
                given[name] = _from_end(join, first, rank)
            else:
                given[name] = first
        if op in _ALONG_AXES and "dim" not in given:
            raise _Unlike
        args = [given.pop(name) for name in list(given)[: len(nodes[0].arguments()[0])]]
        whole = self._graph.record(op, *args, **given)
        if (whole.meta.shape, whole.meta.dtype) != (shape, pieces[0].meta.dtype):
            raise _Unlike
        return whole


def _joined_shape(join: Any, metas: Sequence[Meta]) -> tuple[int, ...]:
    is_stack, first = join is aten.stack.default, metas[0]
    kinds = {(meta.shape[not is_stack :], len(meta.shape), meta.dtype, meta.device) for meta in metas}
    if len(kinds) > 1 or not first.shape or not all(meta.nbytes for meta in metas):
        raise _Unlike
    return (
        (len(metas), *first.shape) if is_stack else (sum(meta.shape[0] for meta in metas), *first.shape[1:])
    )


def _cut_from(pieces: Pieces, shape: tuple[int, ...]) -> Value | None:
    """The tensor of that shape which they are the slices of, in order."""
    wholes = {each.node.operands[0] if each.node and each.base else None for each in pieces}
    if len(wholes) > 1 or (whole := wholes.pop()) is None:
        return None
    meta, rank = whole.meta, len(pieces[0].meta.shape)
    if (meta.shape, meta.dtype) != (shape, pieces[0].meta.dtype):
        return None
    lengths = [each.meta.shape[0] if rank == len(shape) else 1 for each in pieces]
    places = [
        (meta.offset + start * meta.stride[0], meta.stride[-rank:])
        for start in itertools.accumulate([0, *lengths[:-1]])
    ]
    return whole if places == [(each.meta.offset, each.meta.stride) for each in pieces] else None


def _is_broadcast(join: Any, operands: tuple[Any, ...], result: Value) -> bool:
    """Whether all turns have one operand, which broadcasts over the whole as it does over each piece."""
    is_shared = all(each is operands[0] for each in operands)
    return is_shared and (join is aten.stack.default or len(operands[0].meta.shape) < len(result.meta.shape))


def _require_same_rows(join: Any, op: Any, operands: tuple[Any, ...], results: Pieces) -> None:
    for operand, result in zip(operands, results, strict=True):
        if type(operand) is not Value:
            raise _Unlike
        own, wanted = operand.meta.shape, result.meta.shape
        if (op not in _ALONG_AXES and len(own) != len(wanted)) or (
            join is aten.cat.default and own[:1] != wanted[:1]
        ):
            raise _Unlike


def _from_end(join: Any, axes: Any, rank: int) -> Any:
    """Counted so, a piece's axes are those of the whole."""
    if isinstance(axes, list) and axes:
        return [_from_end(join, axis, rank) for axis in axes]
    if type(axes) is not int or (join is aten.cat.default and axes % rank == 0):
        raise _Unlike
    return axes % rank - rank
