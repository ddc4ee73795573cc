"""Lowers a plan to Python code that runs region by region, so that the caller can have control in between."""

import math
import operator
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import fx

from graphopt.torch._compat.bindings import FUNCTIONS
from graphopt.torch._compat.tensors import generate_code
from graphopt.torch._ir.arguments import Context
from graphopt.torch._ir.writer import Json
from graphopt.torch._run.offload import TRANSFERS
from graphopt.torch._run.reader import ProgramReader, origin_of

YIELD = "graphopt.yield"  # returns its first `count` operands to the caller; the others only stay allocated
BARRIER, ALLOCATE, RELEASE = "graphopt.barrier", "graphopt.allocate", "graphopt.release"  # these never run
BINDINGS = "the lengths"  # among the values: the name and the size of each dynamic dimension
_MOST_OPS = 32


class Part(Protocol):
    """Some ops of a plan, in a row."""

    @property
    def inputs(self) -> list[str]: ...
    @property
    def origins(self) -> list[str]: ...
    @property
    def yields(self) -> bool: ...
    def __call__(self, values: dict[str, Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Region:
    function: Callable[..., list[Any]]
    inputs: list[str]  # of the program
    origins: list[str]  # of the values that it computes
    yields: bool
    ops_by_line: dict[int, Json]

    def __call__(self, values: dict[str, Any]) -> list[Any]:
        """`values` has the inputs and what earlier regions have left, and gets what this region leaves."""
        try:
            return self.function(None, values)
        except Exception as error:
            for frame, line in traceback.walk_tb(error.__traceback__):
                if frame.f_code is self.function.__code__ and line in self.ops_by_line and error.args:
                    error.args = (
                        f"{error.args[0]} ({_whereabouts(self.ops_by_line[line])})",
                        *error.args[1:],
                    )
            raise


def _whereabouts(op: Json) -> str:
    layer = f" in the layer {op['scope']}" if op.get("scope") else ""
    line = f", called at {op['source']}" if op.get("source") else ""
    return f"{op['op']} of the {op.get('phase', 'forward')} pass{layer}{line}"


class _Loads(dict[str, fx.Node]):
    """A region's nodes by name. A value from outside the region is loaded at its first use."""

    def __init__(self, values: fx.Node, stays: Callable[[str], bool]) -> None:
        self._values, self._stays = values, stays
        self.loaded: list[str] = []

    def __missing__(self, name: str) -> fx.Node:
        self.loaded.append(name)
        self[name] = self._values.graph.call_method(
            "get" if self._stays(name) else "pop", (self._values, name)
        )
        return self[name]


def operands_of(op: Json) -> list[str]:
    operands = op.get("in", [])
    return [name for name in (operands[: op["attrs"]["count"]] if op["op"] == YIELD else operands) if name]


def results_of(op: Json) -> list[str]:
    return [result["name"] for result in op.get("out", [])]


class Lowering:
    """Of one plan. The last op that runs must be a yield."""

    def __init__(self, ops: list[Json], inputs: Collection[str], context: Context) -> None:
        self.ops = [op for op in ops if op["op"] not in (BARRIER, ALLOCATE, RELEASE)]
        self.inputs, self.context = inputs, context
        self._last_uses = {name: position for position, op in enumerate(self.ops) for name in operands_of(op)}
        self._reader = ProgramReader(fx.Graph(), {}, context)
        self._reader.analyze_aliases(self.ops)
        self.owner, self.needs_traced_layout = self._reader.owner, self._reader.needs_traced_layout
        if any("reuses" in op.get("facts", ()) for op in self.ops):
            self._mark_reused_operands()

    def _mark_reused_operands(self) -> None:
        """An op may overwrite a storage of the plan's own that dies there, and that the caller never gets."""
        ends = dict.fromkeys(self.inputs, math.inf)
        for position, op in enumerate(self.ops):
            for name in map(self.owner, filter(None, op.get("in", []))):
                ends[name] = max(ends.get(name, 0), math.inf if op["op"] == YIELD else position)
        for position, op in enumerate(self.ops):
            if reuses := op.get("facts", {}).get("reuses"):
                owners = [name and self.owner(name) for name in op["in"]]
                written = [owners[each["operand"]] for each in reuses]
                dying = {
                    name: at  # one that is given twice is copied once
                    for at, name in enumerate(written)
                    if ends[name] == position and owners.count(name) == written.count(name)
                }
                self.ops[position] = op | {"reused": tuple(dying.values())}

    def is_used_from(self, name: str, position: int) -> bool:
        return self._last_uses.get(name, -1) >= position

    def stays(self, name: str, position: int) -> bool:
        """Whether it is among the values there. Each region is given its own inputs of the program."""
        return self.is_used_from(name, position) and name not in self.inputs

    @staticmethod
    def origins_of(ops: list[Json]) -> list[str]:
        return [origin_of(result) for op in ops for result in op.get("out", [])]

    def regions(self, start: int, end: int) -> Iterator[Part]:
        for position in range(start, end):
            if self.ops[position]["op"] == YIELD or position + 1 in (start + _MOST_OPS, end):
                yield self.region(self.ops[start : position + 1], partial(self.stays, position=position + 1))
                start = position + 1

    def region(self, ops: list[Json], stays: Callable[[str], bool]) -> Region:
        reader = self._reader
        graph = reader.graph = fx.Graph()
        values = graph.placeholder("values")
        nodes = reader.nodes = _Loads(values, stays)
        ops_by_node, yields = [Json()], ops[-1]["op"] == YIELD
        for op in ops[: len(ops) - yields]:
            reader.add_ops([op])
            for name in filter(stays, results_of(op)):
                graph.call_function(operator.setitem, (values, name, nodes[name]))
            ops_by_node += [op] * (len(graph.nodes) - len(ops_by_node))
        graph.output([nodes[name] for name in operands_of(ops[-1])] if yields else [])
        for node in graph.nodes:
            node.target = FUNCTIONS.get(node.target) or TRANSFERS.get(node.target, node.target)
        function, lines = generate_code(graph)
        return Region(
            function,
            [name for name in nodes.loaded if name in self.inputs],
            self.origins_of(ops),
            yields,
            {line: ops_by_node[node] for line, node in lines.items() if 0 < node < len(ops_by_node)},
        )
