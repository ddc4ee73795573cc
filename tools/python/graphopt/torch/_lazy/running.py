"""Runs a plan on the inputs of one tape, which may still be growing."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from graphopt._core.executable import GraphoptError
from graphopt.torch._lazy import draws
from graphopt.torch._lazy.inputs import Input, Unavailable
from graphopt.torch._lazy.patterns import Bindings
from graphopt.torch._lazy.planner import Plan
from graphopt.torch._lazy.tape import Tape
from graphopt.torch._run.regions import BINDINGS, Part

Allocating = Callable[[], AbstractContextManager[None]]  # under which a plan's regions run


class Run:
    def __init__(
        self, plan: Plan, tape: Tape, bindings: Bindings, allocating: Allocating = nullcontext
    ) -> None:
        self.plan, self.bindings, self._tape = plan, bindings, tape
        self._next = 0  # the first region that is not queued
        self._queue: deque[tuple[Part, dict[str, Any]]] = deque()  # each with its inputs
        self._values: dict[str, Any] = {}
        self._bound = -1  # how many lengths those have
        self._allocating = allocating

    def queue(self, yields: int) -> None:
        """Takes hold of the inputs up to so many yields. Raises `Unavailable` before anything has run."""
        while yields > 0:
            region = self.plan.regions[self._next]
            self._queue.append((region, {name: self._input(name) for name in region.inputs}))
            self._next, yields = self._next + 1, yields - region.yields

    def to_yield(self) -> list[Tensor]:
        while not self._queue[0][0].yields:
            self._run(*self._queue.popleft())
        return self._run(*self._queue.popleft())

    def ahead(self) -> None:
        """Runs the regions whose ops have all been recorded."""
        numbers, count = self.plan.program.numbers, self._tape.value_count
        is_recorded: Callable[[str], bool] = lambda name: numbers.get(name, -1) < count  # noqa: E731
        while not (region := self.plan.regions[self._next]).yields:
            is_bound = all(name in numbers or name in self.bindings for name in region.inputs)
            if not is_bound or not all(map(is_recorded, (*region.inputs, *region.origins))):
                return
            if not self.plan.program.stored.isdisjoint(region.inputs):  # the step may yet leave the plan
                return
            self._next += 1
            self._run(region, {name: self._input(name) for name in region.inputs})

    def _input(self, name: str) -> Any:
        if name not in self.plan.program.numbers:
            if name not in self.bindings:
                raise Unavailable(f"the plan needs the length {name} before the step has used it")
            number = self.bindings[name]
            if isinstance(number, str):
                return float.fromhex(number)
            return torch.empty(number, device="meta") if name.startswith("n") else number
        value = self._tape.inputs.get(self.plan.program.numbers[name])
        if value is None or value.data is None:
            raise Unavailable("a result was lost to the error that interrupted its step")
        if isinstance(value.data, Input):
            value.data.data()
        return value.data

    def _run(self, region: Part, inputs: dict[str, Any]) -> list[Tensor]:
        values, custom = self._values, self.plan.program.custom_calls
        for name, each in inputs.items():
            values[name] = each.data() if type(each) is Input else each
        if self._bound != len(self.bindings):  # they only grow
            self._bound, values[BINDINGS] = (
                len(self.bindings),
                tuple((self.plan.bindings | self.bindings).items()),
            )
        states = draws.generator_states(custom) if custom else {}
        with self._allocating():
            results = region(values)
        if custom and draws.have_drawn(custom, states):
            names = sorted({str(call.template.op) for call in custom if call.template})
            raise GraphoptError(
                f"{' or '.join(names)} drew random numbers, which it had not done at its first call; give it "
                "the tag torch.Tag.nondeterministic_seeded, or run the step again"
            )
        return results
