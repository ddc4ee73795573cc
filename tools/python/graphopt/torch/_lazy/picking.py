"""Records `x[arange(n), labels]` and its gradient as ops along the last axis, which can be cut into tiles."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.rows import LEAST_BYTES
from graphopt.torch._lazy.tape import Value

aten = torch.ops.aten


def record_pick(graph: Graph, op: Any, args: Any, read: Callable[[Tensor], list[int]]) -> Value | None:
    """None unless the op takes one element from each row, or adds to one.

    `read` gives an index's numbers, for which the host waits for a GPU.
    """
    if op not in (aten.index.Tensor, aten.index_put.default) or args[0].dim() < 2:
        return None
    x, (*rows, labels), *rest = args
    if rest and (rest[1:] != [True] or rest[0].shape != x.shape[:-1] or rest[0].device != x.device):
        return None
    if x.nbytes < LEAST_BYTES or len(rows) != x.dim() - 1 or labels is None or labels.shape != x.shape[:-1]:
        return None
    if labels.dtype != torch.int64 or labels.device != x.device or not _count_rows(graph, rows, labels, read):
        return None
    given = graph.value_of(labels)
    from_end = graph.record(aten.add.Tensor, given, x.shape[-1])
    label = graph.record(aten.where.self, graph.record(aten.lt.Scalar, given, 0), from_end, given)
    column = graph.record(aten.unsqueeze.default, label, -1)
    if rest:
        return graph.record(
            aten.scatter_add.default, x, -1, column, graph.record(aten.unsqueeze.default, rest[0], -1)
        )
    picked = graph.record(aten.squeeze.dim, graph.record(aten.gather.default, x, -1, column), -1)
    return graph.record(aten.clone.default, picked)


def _count_rows(
    graph: Graph, rows: Sequence[Tensor | None], labels: Tensor, read: Callable[[Tensor], list[int]]
) -> bool:
    """Whether each index counts along its own axis."""
    for axis, index in enumerate(rows):
        shape = [labels.shape[axis], *[1] * (labels.dim() - axis - 1)]
        if (
            index is None
            or index.dtype != torch.int64
            or list(index.shape) not in (shape, [*[1] * axis, *shape])
        ):
            return False
        value = graph.value_of(index)
        if value.node is not None and not value.is_parameter_free:
            return False
        if read(index) != list(range(shape[0])):
            return False
    return True
