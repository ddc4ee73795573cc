"""Computes what a step needs at each of its stops, within its budget.

Most steps have one stop, at their end, and are planned whole. At an earlier stop the rest is not known yet.
If the step has started like an earlier one, it follows the plan for that. Otherwise it is frugal: it computes
what is asked for, keeps little else, and computes the rest again when that is needed.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt._core.executable import GraphoptError
from graphopt.torch._deferred.budgets import Limit
from graphopt.torch._deferred.calls import Meta, stop_call
from graphopt.torch._deferred.patterns import Bindings, Pattern
from graphopt.torch._deferred.planner import BUDGET_NOT_MET, Plan, Planner
from graphopt.torch._deferred.schedules import Run, schedule_tape
from graphopt.torch._deferred.tape import Tape, Unavailable, Value, ancestors, sources


@dataclass
class Stop:
    """The last node of the tape is a stop, and this is what it takes to get there."""

    wanted: list[Value]
    writes: list[Value]
    limit: Callable[[], Limit]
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
    allowed: int  # what the plan may need, as more lengths become known
    checked: int  # nodes of the tape
    run: Run


def piece_of(wanted: Sequence[Value], writes: Sequence[Value] = ()) -> Tape:
    """A tape of just what these values need."""
    piece = Tape()
    values = piece.adopt([*wanted, *writes])
    piece.add(stop_call("end", 0, len(wanted)), values[: len(wanted)])
    return piece


def compute_aside(values: Sequence[Value]) -> list[Tensor]:
    """With no plan, for what is small or is no part of a step."""
    piece = piece_of(values)
    return Run(schedule_tape(piece, torch.device("cpu")), piece, {}).to_stop()


class Progress:
    def __init__(self, tape: Tape, planner: Planner, device: torch.device, flags: Sequence[str]) -> None:
        self._tape, self._planner, self._device, self._flags = tape, planner, device, flags
        self._following: _Following | None = None
        self._has_stopped = False
        self._kept: dict[Value, int] = {}  # what a frugal step has data for, unasked, with the bytes of each
        self.peak = 0
        self.plan: Plan | None = None  # the one that matters most
        self.limit: Limit | None = None  # that a whole step was planned for
        self.is_frugal = False
        self.may_run_ahead = True

    def run_ahead(self, limit: Callable[[], Limit]) -> None:
        """Keeps a card busy while the rest is being recorded, if a plan for an earlier step will do."""
        if self._following is None and self.may_run_ahead and not self._has_stopped:
            self.may_run_ahead = False
            if (found := self._planner.predict(self._tape)) is not None:
                pattern, bindings = found
                plan = self._planner.known_plan(pattern, pattern.latest | bindings, now := limit())
                self._following = self._follow(pattern, plan, bindings, now) if plan else None
        if self._following is not None and self._goes_on(self._following):
            with contextlib.suppress(Unavailable):
                return self._following.run.ahead()
        self._following = None
        return None

    def advance(self, stop: Stop) -> list[Tensor]:
        """Returns the data of `stop.wanted`."""
        if self._following is not None and not self._goes_on(self._following):
            self._following = None
        if self._following is None and not self._has_stopped:
            self._following = self._start(stop)
        self._has_stopped = True
        if self._following is not None:
            with contextlib.suppress(
                Unavailable
            ):  # as when the plan wants a parameter that FSDP has not gathered
                return self._follow_to(self._following, stop)
        self._following, self.is_frugal = None, True
        if stop.is_last:
            self._planner.note_step(self._planner.learn(self._tape)[0])
        return self._frugally(stop)

    def _start(self, stop: Stop) -> _Following | None:
        found = self._planner.learn(self._tape) if stop.is_last else self._planner.predict(self._tape)
        if found is None:
            return None
        (pattern, bindings), limit = found, stop.limit()
        try:
            plan = self._planner.plan(pattern, pattern.latest | bindings, limit, self._device, self._flags)
        except GraphoptError as error:
            # A step that is only expected may not come, and one with dynamic lengths has fewer ways to be
            # tiled.
            if error.status != BUDGET_NOT_MET or (stop.is_last and not bindings):
                raise
            return None
        return self._follow(pattern, plan, dict(bindings), limit)

    def _follow(self, pattern: Pattern, plan: Plan, bindings: Bindings, limit: Limit) -> _Following:
        allowed = max(limit.most, plan.need(pattern.latest | bindings, limit))
        return _Following(
            pattern,
            plan,
            bindings,
            limit,
            allowed,
            len(self._tape.nodes),
            Run(plan.schedule, self._tape, bindings),
        )

    def _goes_on(self, following: _Following) -> bool:
        pattern, bindings, known = following.pattern, following.bindings, len(following.bindings)
        if not pattern.follows(self._tape, following.checked, bindings):
            return False
        following.checked = len(self._tape.nodes)
        return (
            len(bindings) == known
            or following.plan.need(pattern.latest | bindings, following.limit) <= following.allowed
        )

    def _follow_to(self, following: _Following, stop: Stop) -> list[Tensor]:
        data = following.run.to_stop()
        if stop.is_last:
            following.pattern.latest = following.bindings
            self._planner.note_step(following.pattern)
            self.plan, self.peak, self.limit = (
                following.plan,
                following.plan.schedule.peak(following.bindings),
                following.limit,
            )
        return data[: len(stop.wanted)]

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
        room = (stop.limit().less(stop.lent_bytes).preferred) // 3 - sum(self._kept.values())
        nodes, wanted, extras = set(ancestors(roots)), {value.owner() for value in stop.wanted}, []
        for value in dict.fromkeys(candidate.owner() for candidate in candidates):
            is_new = (
                value.node in nodes
                and value.data is None
                and value not in wanted
                and type(value.meta) is Meta
            )
            if is_new and value.meta.nbytes <= room:
                extras.append(value)
                room -= value.meta.nbytes
        return extras

    def _run_piece(self, wanted: list[Value], stop: Stop) -> list[Tensor]:
        piece, beside = piece_of(wanted, stop.writes), stop.lent_bytes + sum(self._kept.values())
        limit, bindings = stop.limit().less(beside), dict[str, Any]()
        plan = Plan(schedule_tape(piece, self._device))
        if plan.need(bindings, limit) > max(limit.preferred, 0):
            plan, bindings = self._plan_piece(piece, limit)
            if self.plan is None or plan.load >= self.plan.load:
                self.plan = plan
        self.peak = max(self.peak, beside + plan.schedule.peak(bindings))
        return Run(plan.schedule, piece, bindings).to_stop()

    def _plan_piece(self, piece: Tape, limit: Limit) -> tuple[Plan, Bindings]:
        pattern, bindings = self._planner.learn(piece)
        try:
            return self._planner.plan(pattern, bindings, limit, self._device, self._flags), bindings
        except GraphoptError as error:
            if error.status != BUDGET_NOT_MET or not bindings:
                raise
        return self._planner.plan(
            self._planner.learn(piece, is_fixed=True)[0], {}, limit, self._device, self._flags
        ), {}
