"""Lowers a plan to Python code that runs region by region, so that the caller can have control in between."""

import operator
import traceback
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from graphopt.torch._compat.tensors import generate_code
from graphopt.torch._ir.arguments import Context
from graphopt.torch._ir.writer import Json
from graphopt.torch._run.reader import ProgramReader, origin_of

YIELD = "graphopt.yield"  # returns its first `count` operands to the caller; the others only stay allocated
BARRIER, ALLOCATE, RELEASE = "graphopt.barrier", "graphopt.allocate", "graphopt.release"  # these never run
_MOST_OPS = 32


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


def _operands(op: Json) -> list[str]:
    operands = op.get("in", [])
    return [name for name in (operands[: op["attrs"]["count"]] if op["op"] == YIELD else operands) if name]


def _split(ops: list[Json]) -> Iterator[list[Json]]:
    part: list[Json] = []
    for op in ops:
        part.append(op)
        if op["op"] == YIELD or len(part) == _MOST_OPS:
            yield part
            part = []


def lower(ops: list[Json], inputs: Container[str], context: Context) -> list[Region]:
    """The last op that runs must be a yield."""
    ops = [op for op in ops if op["op"] not in (BARRIER, ALLOCATE, RELEASE)]
    parts = list(_split(ops))
    last_use = {name: number for number, part in enumerate(parts) for op in part for name in _operands(op)}
    reader = ProgramReader(fx.Graph(), {}, context)
    reader.analyze_aliases(ops)
    return [
        _lower_region(reader, part, inputs, lambda name, now=now: last_use.get(name, 0) > now)  # type: ignore[misc]
        for now, part in enumerate(parts)
    ]


def _lower_region(
    reader: ProgramReader, ops: list[Json], inputs: Container[str], is_used_later: Callable[[str], bool]
) -> Region:
    graph = reader.graph = fx.Graph()
    values = graph.placeholder("values")
    nodes = reader.nodes = _Loads(values, lambda name: is_used_later(name) and name not in inputs)
    ops_by_node, yields = [Json()], ops[-1]["op"] == YIELD
    for op in ops[: len(ops) - yields]:
        reader.add_ops([op])
        for name in filter(is_used_later, (result["name"] for result in op.get("out", []))):
            graph.call_function(operator.setitem, (values, name, nodes[name]))
        ops_by_node += [op] * (len(graph.nodes) - len(ops_by_node))
    graph.output([nodes[name] for name in _operands(ops[-1])] if yields else [])
    function, lines = generate_code(graph)
    return Region(
        function,
        [name for name in nodes.loaded if name in inputs],
        [origin_of(result) for op in ops for result in op.get("out", [])],
        yields,
        {line: ops_by_node[node] for line, node in lines.items() if 0 < node < len(ops_by_node)},
    )
