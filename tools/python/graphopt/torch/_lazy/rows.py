"""Records `logits[mask]` as a product of the chosen rows alone, and its gradient likewise.

A choice of rows cannot be cut into tiles, as their lengths would depend on data. Moved ahead of the product,
it is of the product's narrow operand. A row is a vector along the last axis, and rows are numbered in order.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.tape import Value

aten = torch.ops.aten
LEAST_BYTES = 2**20  # a smaller tensor is not worth tiling
_WIDER = 4  # times its operand, that a product must be
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten._to_copy.default)
# In their first operand, so a row of zeros stays one.
_LINEAR = (
    *_COPIES,
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.div.Tensor,
    aten.div.Scalar,
    aten.tanh_backward.default,
)


class _Stuck(Exception):
    """The choice of rows cannot pass an op."""


def is_elementwise(op: Any) -> bool:
    return op in _COPIES or torch.Tag.pointwise in op.tags


class RowChoices:
    """Of one step. Each method gives None unless it has recorded an equivalent of the op."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._has_chosen = graph, False

    def choose(self, x: Tensor, indices: list[Tensor | None]) -> Value | None:
        """`x[indices]`, with no mask among them."""
        graph = self._graph
        if x.nbytes < LEAST_BYTES or len(indices) >= x.dim():
            return None
        numbers = graph.record(aten.index.Tensor, self._numbered(x.shape, x.device), indices)
        try:
            rows = self._rows(graph.value_of(x), self._flat(numbers))
        except _Stuck:
            return None
        self._has_chosen = True
        shape = (*numbers.meta.shape[:-1], x.shape[-1])
        return rows if rows.meta.shape == shape else graph.record(aten.view.default, rows, shape)

    def may_have_gradient(self, x: Tensor) -> bool:
        return self._has_chosen and x.nbytes >= LEAST_BYTES

    def read_gradient(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Value | None:
        """A product or a sum of a matrix that is zero but for the chosen rows."""
        graph = self._graph
        if op is aten.sum.dim_IntList and args[1] == [0] and (found := self._sparse(args[0])):
            return graph.record(op, found[1], *args[1:], **kwargs)
        if op is not aten.mm.default or not self._has_chosen:
            return None
        left, right = map(graph.value_of, args)
        if found := self._sparse(right):
            return graph.record(op, self._met_by(found[0], left, 1), found[1])
        if (
            left.node
            and left.node.function() is aten.t.default
            and (found := self._sparse(left.node.operands[0]))
        ):
            return graph.record(op, graph.record(aten.t.default, found[1]), self._met_by(found[0], right, 0))
        if found := self._sparse(left):
            shape, like = [left.meta.shape[0], right.meta.shape[1]], right.meta
            zeros = graph.record(aten.zeros.default, shape, dtype=like.dtype, device=like.device)
            return graph.record(
                aten.index_put.default, zeros, [found[0]], graph.record(op, found[1], right), True
            )
        return None

    def _met_by(self, numbers: Value, operand: Value, axis: int) -> Value:
        """The part of a product's operand that the chosen rows meet. Zero times a NaN or an infinity in
        the rest is NaN, so that part gets a NaN in the same place."""
        graph = self._graph
        zero_or_nan = graph.record(aten.sub.Tensor, operand, operand)
        total = graph.record(aten.sum.dim_IntList, zero_or_nan, [axis], True)
        chosen = graph.record(aten.index_select.default, operand, axis, numbers)
        return graph.record(aten.add.Tensor, chosen, total)

    def _sparse(self, matrix: Tensor | Value) -> tuple[Value, Value] | None:
        if not self._has_chosen or not self._graph.location.is_gradient:
            return None
        value = matrix if isinstance(matrix, Value) else self._graph.value_of(matrix)
        if len(value.meta.shape) == 2 and value.meta.nbytes >= LEAST_BYTES:
            with contextlib.suppress(_Stuck):
                found = self._nonzero_rows(value)
                return found if found[0].meta.elements() else None
        return None

    def _numbered(self, shape: Any, device: torch.device) -> Value:
        """Each row's number, in place of the row."""
        numbers = self._graph.record(aten.arange.default, math.prod(shape[:-1]), device=device)
        return self._graph.record(aten.view.default, numbers, [*shape[:-1], 1])

    def _flat(self, numbers: Value) -> Value:
        dense = self._graph.record(aten.clone.default, numbers, memory_format=torch.contiguous_format)
        return self._graph.record(aten.view.default, dense, [-1])

    def _in_whole(self, whole: Value, numbers: Value, *bounds: Any) -> Value:
        """The numbers that these rows of a slice have in the whole."""
        shape = whole.meta.shape
        if bounds[0] % len(shape) == len(shape) - 1:
            raise _Stuck
        part = self._graph.record(aten.slice.Tensor, self._numbered(shape, whole.meta.device), *bounds)
        return self._graph.record(aten.index_select.default, self._flat(part), 0, numbers)

    def _rows(self, value: Value, numbers: Value) -> Value:
        """Those rows, as a matrix."""
        if (node := value.node) is None or (op := node.function()) is None:
            raise _Stuck
        graph, (args, kwargs), shape = self._graph, node.arguments(), value.meta.shape
        if op in _RESHAPES and args[0].meta.shape[-1:] == shape[-1:]:
            return self._rows(args[0], numbers)
        if op is aten.slice.Tensor and len(args) > 1:
            return self._rows(args[0], self._in_whole(args[0], numbers, *args[1:]))
        if op in (aten.mm.default, aten.addmm.default):
            *bias, left, right = args
            if shape[-1] >= _WIDER * left.meta.shape[-1] and all(len(each.meta.shape) < 2 for each in bias):
                chosen = graph.record(aten.index_select.default, left, 0, numbers)
                return graph.record(op, *bias, chosen, right, **kwargs)
        is_softmax = op in (aten._softmax.default, aten._log_softmax.default) and args[1] in (
            -1,
            len(shape) - 1,
        )
        if is_softmax:
            return graph.record(op, self._rows(args[0], numbers), -1, args[2])
        if is_elementwise(op):
            return self._on_rows(value, [self._operand(each, shape, numbers) for each in args])
        raise _Stuck

    def _operand(self, item: Any, shape: Any, numbers: Value) -> Any:
        """Of an elementwise op."""
        if type(item) is not Value or len(item.meta.shape) < 2:
            return item
        if item.meta.shape != shape:
            raise _Stuck
        return self._rows(item, numbers)

    def _on_rows(self, value: Value, args: list[Any]) -> Value:
        assert value.node is not None
        kwargs = {name: item for name, item in value.node.arguments()[1].items() if name != "memory_format"}
        if value.meta.device != value.node.operands[0].meta.device or Value in map(type, kwargs.values()):
            raise _Stuck
        return self._graph.record(value.node.function(), *args, **kwargs)

    def _nonzero_rows(self, value: Value) -> tuple[Value, Value]:
        """Their numbers, and those rows as a matrix. Rows with the same number add up."""
        if (node := value.node) is None or (op := node.function()) is None or not node.operands:
            raise _Stuck
        graph, args, shape = self._graph, node.arguments()[0], value.meta.shape
        if op is aten.index_put.default and args[3:] == [True] and len(args[1]) < len(shape):
            is_on_zeros = args[0].node is not None and args[0].node.function() is aten.new_zeros.default
            numbers = graph.record(aten.index.Tensor, self._numbered(shape, value.meta.device), args[1])
            if is_on_zeros and args[2].meta.shape == (*numbers.meta.shape[:-1], shape[-1]):
                dense = graph.record(aten.clone.default, args[2], memory_format=torch.contiguous_format)
                return self._flat(numbers), graph.record(aten.view.default, dense, [-1, shape[-1]])
        if op in _RESHAPES and args[0].meta.shape[-1:] == shape[-1:]:
            return self._nonzero_rows(args[0])
        if op is aten.slice_backward.default:
            numbers, rows = self._nonzero_rows(args[0])
            return self._in_whole(value, numbers, *args[2:]), rows
        is_linear = op in _LINEAR and value.meta.dtype.is_floating_point
        if is_linear and type(args[0]) is Value and args[0].meta.shape == shape:
            numbers, rows = self._nonzero_rows(args[0])
            return numbers, self._on_rows(
                value, [rows, *(self._operand(each, shape, numbers) for each in args[1:])]
            )
        raise _Stuck
