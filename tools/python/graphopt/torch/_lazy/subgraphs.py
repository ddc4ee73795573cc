"""Groups recorded ops into subgraphs, so that a few calls put all of them on another tape.

A random op stays a call of its own, as it takes its generator's state. A subgraph gives no views: whoever
reads one takes it again from the storage's value.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphopt.torch._ir.effects import is_built_in
from graphopt.torch._lazy.calls import Call, Role, Subgraph, subgraph_call
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.inputs import Input
from graphopt.torch._lazy.patterns import join_scopes
from graphopt.torch._lazy.tape import Location, Value


class CannotRepeat(Exception):
    """A module's call has to be recorded op by op. The message says why."""


@dataclass(frozen=True, eq=False)
class _Op:
    """Values go by their numbers on the tape that it was recorded on."""

    call: Call
    operands: tuple[int, ...]
    results: tuple[int, ...]
    location: Location

    def is_view(self) -> bool:
        return None not in self.call.views


class Recording:
    """All ops of a tape. A view that only leads back to an earlier value, as `t(t(x))` does, is left out."""

    def __init__(self, graph: Graph) -> None:
        tape, self._settings = graph.tape, graph.tape.settings
        self.constants: dict[int, Tensor] = {}
        self._ops: list[_Op | None] = []  # by call
        self._producers: dict[int, _Op] = {}
        self._metas = [meta for call in tape.calls for meta in call.results]
        self._same: list[int] = []  # by value: the first that has its elements
        owners: list[int] = []
        firsts: dict[tuple[int, Any], int] = {}  # by storage and type
        for call, (_, *numbers), location in zip(tape.calls, tape.keys, tape.locations, strict=True):
            if call.device().type != "cpu" and call.device() != graph.budget.device:
                raise CannotRepeat("it is not on the model's first GPU")
            results = tuple(range(len(owners), len(owners) + len(call.results)))
            for number, meta, viewed in zip(results, call.results, call.views, strict=True):
                owners.append(number if viewed is None else owners[numbers[viewed]])
                self._same.append(firsts.setdefault((owners[-1], meta), number))
            op = None
            if call.template is not None and is_built_in(call.template.op):
                own = numbers[:-1] if call.role is Role.DRAW else numbers  # the last is its generator's state
                op = _Op(call, tuple(self._same[number] for number in own), results, location)
                self._producers |= dict.fromkeys(results, op)
            elif call.role is not Role.PARAMETER:
                raise CannotRepeat("it has a custom op, or an op that cannot be deferred")
            elif (value := tape.inputs.get(results[0])) and isinstance(value.data, Input):
                self.constants[results[0]] = value.data.data().clone()
            self._ops.append(op)

    def same(self, number: int) -> int:
        return self._same[number]

    def part(self, start: int, end: int, results: Iterable[int]) -> "Part":
        """Of the calls from `start` up to `end`, those that these values need, and all random ones."""
        needed, ops = set(results), []
        last = self._views_for(needed)
        needed = self._reads(last, needed)
        run: list[_Op] = []  # the latest first
        inner = set(needed)

        def end_run() -> None:
            if run:
                ops.append(self._subgraph(run[::-1], needed))
                needed.update(ops[-1].operands)
                run.clear()

        ops += last[::-1]
        for op in filter(None, reversed(self._ops[start:end])):
            if op.call.role is Role.DRAW:
                end_run()
                views = self._views_for(op.operands)
                ops += [op, *views[::-1]]
                needed |= self._reads(views, op.operands)
                inner |= needed
            elif not op.is_view() and not inner.isdisjoint(op.results):
                run.append(op)
                inner |= self._reads(self._views_for(op.operands), op.operands)
        end_run()
        made = {number for op in ops for number in op.results}
        reads = sorted(needed - made)
        constants = {number: self.constants[number] for number in reads if number in self.constants}
        return Part(ops[::-1], [number for number in reads if number not in constants], constants)

    def _views_for(self, numbers: Iterable[int]) -> list[_Op]:
        """The ops that lead from storages' values to these, in order."""
        found: set[_Op] = set()
        for number in numbers:
            while (op := self._producers.get(number)) is not None and op.is_view():
                found.add(op)
                number = op.operands[0]
        return sorted(found, key=lambda op: op.results[0])

    @staticmethod
    def _reads(views: list[_Op], numbers: Iterable[int]) -> set[int]:
        """The storages' values under these values, which the views lead to."""
        return {*numbers, *(op.operands[0] for op in views)} - {each for op in views for each in op.results}

    def _subgraph(self, run: list[_Op], needed: set[int]) -> _Op:
        order: dict[_Op, None] = {}
        for op in run:
            order |= dict.fromkeys([*self._views_for(op.operands), op])
        made = [number for op in order for number in op.results]
        operands = tuple(sorted({number for op in order for number in op.operands} - set(made)))
        results = tuple(number for number in made if number in needed)
        own = {number: position for position, number in enumerate((*operands, *made))}
        subgraph = Subgraph(
            tuple(op.call for op in order),
            tuple(tuple(own[number] for number in op.operands) for op in order),
            tuple((op.location.scope, op.location.source) for op in order),
            tuple(own[number] for number in results),
        )
        call = subgraph_call(subgraph, [self._metas[number] for number in results], self._settings)
        return _Op(call, operands, results, Location())


@dataclass(frozen=True)
class Part:
    ops: list[_Op]
    reads: list[int]  # the values from outside it, but for the constants
    constants: dict[int, Tensor]

    def draws(self) -> bool:
        return any(op.call.role is Role.DRAW for op in self.ops)

    def append(self, graph: Graph, values: dict[int, Value], location: Location) -> None:
        """`values` has what it reads, and gets its results."""
        for number, tensor in self.constants.items():
            values[number] = graph.value_of(tensor)
        for op in self.ops:
            scope, source = op.location[:2]
            graph.location = (
                location
                if op.call.subgraph
                else location._replace(scope=join_scopes(location.scope, scope), source=source)
            )
            results = graph.add(op.call, [values[number] for number in op.operands])
            values.update(zip(op.results, results, strict=True))
