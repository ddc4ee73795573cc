"""Runs update ops by PyTorch's functional optimizers, batching adjacent ones into foreach calls."""

import itertools
import json
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.optim.adam import adam as functional_adam
from torch.optim.sgd import sgd as functional_sgd

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.tensors import clone_all
from graphopt.torch._ir.arguments import Context
from graphopt.torch._ir.types import parse_type
from graphopt.torch._ir.writer import Json
from graphopt.torch._run.reader import ProgramReader

Row = list[Any]  # an update's operands without the rate: the parameter, its gradient and its state

# PyTorch's kernels take about 20 million elements a launch, so larger batches would save few launches. Their
# temporaries, which are not planned, are as large as the batch.
_MOST_ELEMENTS = 2**25
POSITION = "graphopt_position"  # in a node's meta: that of its op in the program


def _columns(rows: list[Row], settings: Json) -> list[list[Any]]:
    """Transposes rows into lists. Gradients get their parameters' layout, or foreach takes a slow path."""
    parameters, gradients, *state = map(list, zip(*rows, strict=True))
    if parameters[0].is_cuda or settings.get("fused"):
        gradients = [
            gradient if gradient.stride() == like.stride() else torch.empty_like(like).copy_(gradient)
            for like, gradient in zip(parameters, gradients, strict=True)
        ]
    return [parameters, gradients, *state]


def _run_sgd(rows: list[Row], rate: Tensor, settings: Json) -> None:
    parameters, gradients, velocities = _columns(rows, settings)
    defaults = {"momentum": 0, "nesterov": False, "weight_decay": 0}
    if settings.get("nesterov") and (parameters[0].is_cuda or settings.get("foreach")):
        gradients = clone_all(gradients)  # it would overwrite them, and two parameters may share one
    functional_sgd(
        parameters, gradients, velocities, lr=rate.item(), dampening=0, maximize=False, **defaults | settings
    )


def _run_adam(rows: list[Row], rate: Tensor, settings: Json) -> None:
    *tensors, steps = _columns(rows, settings)
    beta1, beta2 = settings["betas"]
    others = {name: value for name, value in settings.items() if name != "betas"}
    functional_adam(
        *tensors, [], steps, amsgrad=False, beta1=beta1, beta2=beta2, lr=rate.item(), maximize=False, **others
    )


_RUNNERS = {"graphopt.sgd.default": _run_sgd, "graphopt.adam.default": _run_adam}


def _run_batch(op: str, rows: list[Row], rate: Tensor, group: Json, built_in: str | None) -> None:
    """Uses the parameter group's present settings, unless a pass has fixed others in `built_in`."""
    kernels = {key: group[key] for key in ("foreach", "fused")}
    _RUNNERS[op](rows, rate, group if built_in is None else json.loads(built_in) | kernels)


def is_update(node: fx.Node) -> bool:
    return node.target is _run_batch


def is_view(op: Json) -> bool:
    facts = op.get("facts", {})
    only_views = len(facts.get("views", [])) >= len(op.get("out", [None]))
    return bool(facts.get("pure")) and "writes" not in facts and only_views


class StepReader(ProgramReader):
    """Reads a whole step. The graph's last input is the list of each parameter group's present settings.

    A batch of updates is flushed before any op but a view. Delaying it past an allocation would keep its
    gradients alive longer than planned, and raise the peak.
    """

    def __init__(self, graph: fx.Graph, inputs: list[Json], context: Context) -> None:
        nodes = {entry["name"]: graph.placeholder(f"input{i}") for i, entry in enumerate(inputs)}
        super().__init__(graph, nodes, context)
        self._inputs = {entry["name"]: entry for entry in inputs}
        self._groups = fx.Proxy(graph.placeholder("groups"), fx.proxy.GraphAppendingTracer(graph))
        self._batches: dict[tuple[str, str, str], tuple[Json, list[Row]]] = {}  # by op, rate and attributes
        self._elements = 0
        self._read: set[str] = set()  # the owners of the storages that the waiting updates use
        self._written: set[str] = set()

    def add_ops(self, ops: list[Json], first: int = 0) -> None:
        for position, op in enumerate(ops, first):
            known = len(self.graph.nodes)
            super().add_ops([op], position)
            for node in itertools.islice(reversed(self.graph.nodes), len(self.graph.nodes) - known):
                node.meta[POSITION] = position
        self._flush()

    def _add_op(self, op: Json) -> None:
        if op["op"] in _RUNNERS:
            return self._add_update(op)
        if not is_view(op):
            self._flush()
        return super()._add_op(op)

    def _add_update(self, op: Json) -> None:
        parameter, gradient, rate, *state = op["in"]
        elements = math.prod(size or 1 for size in parse_type(self._inputs[parameter]["type"])[1])
        read = {self.owner(gradient)}
        written = {self.owner(name) for name in (parameter, *state) if name}
        is_independent = written.isdisjoint(self._read | self._written) and read.isdisjoint(self._written)
        if not is_independent or self._elements + elements > _MOST_ELEMENTS:
            self._flush()
        attributes = op.get("attrs", {})
        if strays := attributes.keys() - self._inputs[rate]["settings"].keys():
            raise GraphoptError(f"the op takes no argument '{min(strays)}'")
        batch = self._batches.setdefault((op["op"], rate, repr(attributes)), (attributes, []))
        batch[1].append([name and self.nodes[name] for name in (parameter, gradient, *state)])
        self._elements += elements
        self._read |= read
        self._written |= written

    def _flush(self) -> None:
        for (op, rate, _), (attributes, rows) in self._batches.items():
            entry = self._inputs[rate]
            built_in = None if attributes == entry["settings"] else json.dumps(attributes)
            group = self._groups[operator.index(entry["rate"])].node
            self.graph.call_function(_run_batch, (op, rows, self.nodes[rate], group, built_in))
        self._batches, self._elements, self._read, self._written = {}, 0, set(), set()
