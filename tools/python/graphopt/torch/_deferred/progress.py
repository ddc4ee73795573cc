"""Computes what a step needs at each of its stops, within its budget.

Most steps have one stop, at their end, and are planned whole. At an earlier stop the rest is not known yet. If the step
has started like an earlier one, it follows the plan for that. Otherwise it is frugal: it computes what is asked for,
keeps little else, and computes the rest again when that is needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphopt._program import GraphoptError
from graphopt.torch._deferred.budgets import Limit
from graphopt.torch._deferred.calls import Meta, stop_call
from graphopt.torch._deferred.patterns import Bindings, Pattern
from graphopt.torch._deferred.planner import BUDGET_NOT_MET, Plan, Planner
from graphopt.torch._deferred.schedules import Schedule, schedule_tape
from graphopt.torch._deferred.tape import Tape, Value, ancestors, sources


@dataclass
class Stop:
    """The last node of the tape is a stop, and this is what it takes to get there."""

    wanted: list[Value]
    writes: list[Value]
    limit: Limit
    lent_bytes: int  # what earlier stops have delivered, and is still held
    held: Callable[[], list[Value]]  # by the caller's variables
    saved: Callable[[], list[Value]]  # by autograd, and soon to be used
    is_last: bool


@dataclass
class _Following:
    pattern: Pattern
    plan: Plan
    bindings: Bindings
    limit: Limit
    checked: int = 0  # nodes of the tape
    segment: int = 0
    registers: dict[Any, Any] = field(default_factory=dict)


def piece_of(wanted: Sequence[Value], writes: Sequence[Value] = ()) -> Tape:
    """A tape of just what these values need."""
    piece = Tape()
    values = piece.adopt([*wanted, *writes])
    piece.add(stop_call("end", 0, len(wanted)), values[: len(wanted)])
    return piece


def run_whole(schedule: Schedule, tape: Tape, bindings: Bindings) -> list[Tensor]:
    registers: dict[Any, Any] = {}
    schedule.load(0, tape, bindings, registers)
    return schedule.run(0, registers)


def compute_aside(values: Sequence[Value]) -> list[Tensor]:
    """With no plan, for what is small or is no part of a step."""
    piece = piece_of(values)
    return run_whole(schedule_tape(piece, torch.device("cpu")), piece, {})


class Progress:
    def __init__(self, tape: Tape, planner: Planner, device: torch.device, flags: Sequence[str]) -> None:
        self._tape, self._planner, self._device, self._flags = tape, planner, device, flags
        self._following: _Following | None = None
        self._has_stopped = False
        self._kept: dict[Value, int] = {}  # what a frugal step has data for, unasked, with the bytes of each
        self.peak = 0
        self.plan: Plan | None = None  # the one that matters most
        self.is_frugal = False

    def advance(self, stop: Stop) -> list[Tensor]:
        """Returns the data of `stop.wanted`."""
        if not self._has_stopped:
            self._following = self._start(stop)
        self._has_stopped = True
        if self._following is not None and self._goes_on(self._following, stop):
            following = self._following
            data = following.plan.schedule.run(following.segment, following.registers)
            following.segment += 1
            if stop.is_last:
                following.pattern.latest = following.bindings
                self._planner.note_step(following.pattern)
            return data[: len(stop.wanted)]
        self._following, self.is_frugal = None, True
        if stop.is_last:
            self._planner.note_step(self._planner.learn(self._tape)[0])
        return self._frugally(stop)

    def _start(self, stop: Stop) -> _Following | None:
        found = self._planner.learn(self._tape) if stop.is_last else self._planner.predict(self._tape)
        if found is None:
            return None
        pattern, bindings = found
        try:
            self.plan = self._planner.plan(pattern, pattern.latest | bindings, stop.limit, self._device, self._flags)
        except GraphoptError as error:
            if stop.is_last or error.status != BUDGET_NOT_MET:  # a step that is only expected may not come
                raise
            return None
        return _Following(pattern, self.plan, dict(bindings), stop.limit, len(self._tape.nodes))

    def _goes_on(self, following: _Following, stop: Stop) -> bool:
        pattern, plan, bindings = following.pattern, following.plan, following.bindings
        if not pattern.follows(self._tape, following.checked, bindings):
            return False
        following.checked, sizes = len(self._tape.nodes), pattern.latest | bindings
        if following.segment > 0 and plan.need(sizes, following.limit) > max(following.limit.most, self.peak):
            return False
        try:
            plan.schedule.load(following.segment, self._tape, bindings, following.registers)
        except GraphoptError:
            if following.segment == 0 and stop.is_last:
                raise
            return False  # the plan wants a parameter at a time when FSDP has not gathered it
        self.peak = max(self.peak, plan.schedule.peak(sizes))
        return True

    def _frugally(self, stop: Stop) -> list[Tensor]:
        held, saved = (stop.held(), stop.saved()) if not stop.is_last else ([], [])
        roots = [*stop.wanted, *stop.writes]
        self._keep_only({*sources([*roots, *held]), *saved})
        extras = self._worth_keeping([*held, *saved], stop, roots)
        try:
            data = self._run_piece([*stop.wanted, *extras], stop)
        except GraphoptError as error:
            if error.status != BUDGET_NOT_MET or not (extras or self._kept):
                raise
            self._keep_only(set())
            return self._run_piece(stop.wanted, stop)
        for value, tensor in zip(extras, data[len(stop.wanted) :], strict=True):
            self._kept[value], value.data = value.meta.nbytes, tensor
        return data[: len(stop.wanted)]

    def _keep_only(self, values: set[Value]) -> None:
        for value in [value for value in self._kept if value not in values]:
            value.data = None
            del self._kept[value]

    def disown(self, value: Value) -> None:
        """The step has delivered this value, and now answers for its data."""
        self._kept.pop(value, None)

    def gives_up(self, value: Value) -> bool:
        """Lets go of the value's data, if it has that only for the sake of time."""
        if self._kept.pop(value, None) is None:
            return False
        value.data = None
        return True

    def _worth_keeping(self, candidates: list[Value], stop: Stop, roots: list[Value]) -> list[Value]:
        """The first of those that are computed anyway, up to a third of what is left of the budget."""
        room = (stop.limit.less(stop.lent_bytes).preferred) // 3 - sum(self._kept.values())
        nodes, wanted, extras = set(ancestors(roots)), {value.owner() for value in stop.wanted}, []
        for value in dict.fromkeys(candidate.owner() for candidate in candidates):
            is_new = value.node in nodes and value.data is None and value not in wanted and type(value.meta) is Meta
            if is_new and value.meta.nbytes <= room:
                extras.append(value)
                room -= value.meta.nbytes
        return extras

    def _run_piece(self, wanted: list[Value], stop: Stop) -> list[Tensor]:
        piece, beside = piece_of(wanted, stop.writes), stop.lent_bytes + sum(self._kept.values())
        limit, bindings = stop.limit.less(beside), dict[str, Any]()
        plan = Plan(schedule_tape(piece, self._device))
        if plan.need(bindings, limit) > max(limit.preferred, 0):
            pattern, bindings = self._planner.learn(piece)
            plan = self._planner.plan(pattern, bindings, limit, self._device, self._flags)
            if self.plan is None or plan.load >= self.plan.load:
                self.plan = plan
        self.peak = max(self.peak, beside + plan.schedule.peak(bindings))
        return run_whole(plan.schedule, piece, bindings)
