"""Hands each run of a plan's ops that Inductor can fuse to one compiled kernel.

Products, attention, random ops and writes stay with ATen, in the plan's order. A kernel may allocate only
what keeps the plan's peak. If it would take more, each half of those ops gets a kernel, down to ops that run
as they are.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import fx

from graphopt.torch._ir import names
from graphopt.torch._ir.arguments import Context
from graphopt.torch._ir.types import bytes_of, dynamic_axes
from graphopt.torch._ir.writer import Json
from graphopt.torch._run.headroom import Headroom, place_of
from graphopt.torch._run.kernels import can_fuse, kernel_for
from graphopt.torch._run.reader import ProgramReader
from graphopt.torch._run.regions import BINDINGS, Lowering, Part, operands_of, results_of

LEAST_BYTES = 2**16  # ops that pass on less are not worth the seconds that compiling takes
_MOST_OPS = 64
_FLOATS = ("f16", "bf16", "f32", "f64")


def is_fusible(op: Json) -> bool:
    facts, kinds = op.get("facts", {}), [each["type"].partition("[")[0] for each in op.get("out", [])]
    if not facts.get("pure") or facts.keys() & {"writes", "views", "flops", "random"} or "opaque" in kinds:
        return False
    if not op["op"].startswith(("aten.", "prims.")) or any(kind.startswith(("c", "f8")) for kind in kinds):
        return False
    return can_fuse(names.resolve(op["op"]), any(kind in _FLOATS for kind in kinds))


def _is_view(op: Json) -> bool:
    facts = op.get("facts", {})
    return bool(
        op["op"].startswith("aten.")
        and "writes" not in facts
        and len(facts.get("views", ())) == len(op["out"]) > 0
    )


def _is_length(op: Json) -> bool:
    return str(op["op"]).startswith("sym.")


class Fuser:
    """`bindings` are those that the plan was made for."""

    def __init__(
        self, lowering: Lowering, headroom: Headroom, inputs: list[Json], bindings: Mapping[str, Any]
    ) -> None:
        self.lowering, self.headroom, self._bindings = lowering, headroom, bindings
        values = [*inputs, *(result for op in lowering.ops for result in op.get("out", []))]
        self.types = {value["name"]: value["type"] for value in values}
        self._places = {value["name"]: place_of(value) for value in values}
        self._scalars = {value["name"] for value in inputs if value["type"] == "opaque"}

    def _may_join(self, op: Json) -> bool:
        """A scalar that varies would take a kernel for each of its values."""
        tensors = [name for name in (*operands_of(op), *results_of(op)) if "[" in self.types[name]]
        return (
            self._scalars.isdisjoint(operands_of(op))
            and not self.lowering.needs_traced_layout(op)
            and not any(self.types[name].startswith(("c", "f8")) for name in tensors)
            and len({self._places[name] for name in tensors}) <= 1
        )

    def parts(self) -> Iterator[Part]:
        ops, plain, start = self.lowering.ops, 0, 0
        while start < len(ops):
            end, count = start, 0
            while end < len(ops) and count < _MOST_OPS:
                computes = is_fusible(op := ops[end])
                if not ((computes or (count and (_is_view(op) or _is_length(op)))) and self._may_join(op)):
                    break
                end, count = end + 1, count + computes
            if self.is_worth_fusing(start, end):
                yield from self.lowering.regions(plain, start)
                yield FusedRegion(self, start, end)
                plain = end
            start = max(end, start + 1)
        yield from self.lowering.regions(plain, len(ops))

    def is_worth_fusing(self, start: int, end: int) -> bool:
        """Fusion saves the traffic of what one op passes to another."""
        ops = [op for op in self.lowering.ops[start:end] if is_fusible(op)]
        read = {self.lowering.owner(name) for op in ops for name in operands_of(op)}
        passed = read.intersection(name for op in ops for name in results_of(op))
        return sum(bytes_of(self.types[name], self._bindings) for name in passed) >= LEAST_BYTES


class FusedRegion:
    """The ops of a plan from `start` up to `end`. Views of what is outside its kernel are taken outside."""

    yields = False

    def __init__(self, fuser: Fuser, start: int, end: int) -> None:
        self._fuser, self._start, self._end = fuser, start, end
        lowering = fuser.lowering
        ops = lowering.ops[start:end]
        self._first = next(filter(is_fusible, ops))
        inner = {name for op in ops if is_fusible(op) for name in results_of(op)}
        is_inner: Callable[[Json], bool] = lambda op: lowering.owner(results_of(op)[0]) in inner  # noqa: E731
        before, fused = [op for op in ops if not is_inner(op)], list(filter(is_inner, ops))
        needed = {name for op in fused for name in results_of(op) if lowering.is_used_from(name, end)}
        after: list[Json] = []
        for op in reversed(fused):
            if _is_view(op) and needed.intersection(results_of(op)):
                after.insert(0, op)
                needed.update(operands_of(op))
        self._results = [name for op in fused for name in results_of(op) if name in needed and name in inner]
        made = {name for op in fused for name in results_of(op)}
        self._operands = list(
            dict.fromkeys(name for op in fused for name in operands_of(op) if name not in made)
        )
        self._kernel = kernel_for(
            _graph_of(fused, self._operands, self._results, lowering.context),
            [dynamic_axes(fuser.types[name]) for name in self._operands],
        )
        read = list(dict.fromkeys(name for op in ops for name in operands_of(op)))
        own = [name for op in before for name in results_of(op)]
        self._dying = [name for name in (*read, *own, *self._results) if not lowering.stays(name, end)]
        self._before = lowering.region(before, lambda _: True) if before else None
        self._after = lowering.region(after, lambda _: True) if after else None
        self._dying += [name for op in after for name in results_of(op) if not lowering.stays(name, end)]
        self.inputs = [name for name in read if name in lowering.inputs]
        self.origins = lowering.origins_of(ops)
        self._count, self._fused_ops = sum(map(is_fusible, ops)), -1  # the latter at its last run

    def __call__(self, values: dict[str, Any]) -> list[Any]:
        if self._before:
            self._before(values)
        allowance = self._fuser.headroom.before(self._first, values[BINDINGS])
        results = self._kernel([values[name] for name in self._operands], allowance)
        self._fused_ops = 0 if results is None else self._count
        if results is None:
            inputs = {name: values[name] for name in self.inputs}
            self._drop_views(values)
            for part in self._halves:
                values |= {name: inputs[name] for name in part.inputs}
                part(values)
            return []
        values.update(zip(self._results, results, strict=True))
        if self._after:
            self._after(values)
        for name in self._dying:
            values.pop(name, None)
        return []

    def fused_ops(self) -> list[int]:
        """How many ops each kernel stood for at the last run."""
        return fused_ops(self._halves) if self._fused_ops == 0 else [self._fused_ops] * (self._fused_ops > 0)

    def _drop_views(self, values: dict[str, Any]) -> None:
        for op in self._fuser.lowering.ops[self._start : self._end]:
            for name in results_of(op):
                values.pop(name, None)

    @functools.cached_property
    def _halves(self) -> list[Part]:
        fuser, ops = self._fuser, self._fuser.lowering.ops
        positions = [position for position in range(self._start, self._end) if is_fusible(ops[position])]
        middle = positions[len(positions) // 2]
        parts: list[Part] = []
        for start, end in ((self._start, middle), (middle, self._end)):
            is_fused = fuser.is_worth_fusing(start, end) and not self._kernel.has_failed
            parts += [FusedRegion(fuser, start, end)] if is_fused else fuser.lowering.regions(start, end)
        return parts


def fused_ops(parts: list[Part]) -> list[int]:
    return [count for part in parts if isinstance(part, FusedRegion) for count in part.fused_ops()]


def _graph_of(ops: list[Json], operands: list[str], results: list[str], context: Context) -> fx.Graph:
    graph = fx.Graph()
    reader = ProgramReader(
        graph, {name: graph.placeholder(f"x{i}") for i, name in enumerate(operands)}, context
    )
    reader.add_ops(ops)
    graph.output([reader.nodes[name] for name in results])
    return graph
