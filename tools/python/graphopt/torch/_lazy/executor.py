"""Finds the plan that computes what a sync point needs, within the step's budget.

Most steps have one sync point, at their end, and are planned whole. At an earlier one the rest is not known
yet. If the step has started like an earlier step, it follows the plan for that. Otherwise it runs piecewise:
it computes what is asked for, caches a little else, and computes the rest again when that is needed.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError
from graphopt.torch._compat.allocator import is_native, reserving_at_most
from graphopt.torch._compat.dispatch import active_fake_mode
from graphopt.torch._lazy.calls import Meta, Role, event_call
from graphopt.torch._lazy.inputs import Unavailable
from graphopt.torch._lazy.limits import StepBudget
from graphopt.torch._lazy.memory import SMALL_BYTES, HeldMemory
from graphopt.torch._lazy.patterns import Bindings, Pattern
from graphopt.torch._lazy.planner import Limit, Plan
from graphopt.torch._lazy.running import Run
from graphopt.torch._lazy.tape import Location, Node, Tape, Value, ancestors, sources

_SHARE_FOR_CONTEXT = 64  # one part in so many of a GPU is left for what is allocated past PyTorch
_LARGE_BLOCKS = 256  # a block is large if fewer than so many fill a GPU


@dataclass
class Request:
    """The values that a sync point needs. The gradients come one by one, and then all the others."""

    gradients: list[list[Value]] = field(default_factory=list)  # each with the inputs that its hooks write
    stays: list[bool] = field(default_factory=list)  # by gradient: whether it stays allocated
    given: list[Value] = field(default_factory=list)  # to the caller, who may write them
    pinned: list[Value] = field(default_factory=list)  # which will never be computed again
    read: list[Value] = field(default_factory=list)
    is_last: bool = False
    extras: list[Value] = field(default_factory=list)  # which the executor adds, to cache them
    stores: list[tuple[Value, Value]] = field(default_factory=list)  # each with the input that takes it

    def values(self) -> list[Value]:
        return [
            *(value for pair in self.stores for value in pair),
            *(value for each in self.gradients for value in each),
            *self.given,
            *self.pinned,
            *self.read,
            *self.extras,
        ]

    def record(self, tape: Tape, values: Sequence[Value], location: Location) -> None:
        """`values` are that tape's for its own."""
        numbers = iter([value.number for value in values])
        for pair in self.stores:
            tape.append(event_call(Role.STORE), [next(numbers) for _ in pair], location)
        for operands, stays in zip(self.gradients, self.stays, strict=True):
            call = event_call(Role.GRADIENT, len(operands), stays)
            tape.append(call, [next(numbers) for _ in operands], location)
        tape.append(
            event_call(Role.SYNC, len(self.given), len(self.given) + len(self.pinned)), numbers, location
        )


@dataclass
class _Following:
    pattern: Pattern
    run: Run
    limit: Limit
    checked: int  # calls of the tape

    def bindings(self) -> Bindings:
        return self.pattern.latest | self.run.bindings


class Executor:
    def __init__(self, tape: Tape, budget: StepBudget, memory: HeldMemory) -> None:
        self._tape, self._budget, self._memory = tape, budget, memory
        self._planner, self._device = budget.members[0].planner, budget.device
        self._following: _Following | None = None
        self._has_run = False
        self._cache: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()  # with their bytes
        self.may_run_ahead = True
        self.peak = 0
        self.plans: list[Plan] = []  # that have run
        self.is_piecewise = self.has_finished = False

    def close(self) -> None:
        self._following, self.plans = None, []
        self._cache_only(set())

    def aside(self, values: list[Value], *, is_forced: bool = False) -> list[Tensor] | None:
        """Computes what is too small to need a plan, with no sync point. None for anything larger."""
        calls = (call for node in ancestors(values) for call in node.call.parts())
        metas = (meta for call in calls if None in call.views for meta in call.results)
        size = sum(self._memory.size_of(meta) for meta in metas if type(meta) is Meta)
        if size > SMALL_BYTES and not is_forced and size > self._budget.negligible_size():
            return None
        piece, _inputs = self._piece(Request(read=values), Location())
        pattern, bindings = self._planner.learn(piece)
        run = Run(self._planner.plans_of(pattern, self._device).as_recorded, piece, bindings)
        run.queue(1)
        return run.to_yield()

    def run_ahead(self) -> None:
        """Keeps a GPU busy while the rest is being recorded, if a plan for an earlier step will do."""
        if self.may_run_ahead and not self._has_run:
            self.may_run_ahead = False
            if (found := self._planner.predict(self._tape)) is not None:
                self._follow(*found, is_last=False, may_plan=False)
        if self._check_following() and self._following is not None:
            try:
                self._following.run.ahead()
            except Unavailable:
                self._following = None

    def start(self, request: Request, location: Location, wanted_later: Callable[[], list[Value]]) -> Run:
        """The run's next yields are what was requested. `wanted_later` gives what is worth caching."""
        self._memory.record_releases()
        if request.is_last and self._has_run:
            limit = self._budget.limit([self._device], is_last=True)
            self.require_room(self.peak, limit, "before the share was known in bytes")
        length, was_piecewise = len(self._tape.calls), self.is_piecewise
        request.record(self._tape, request.values(), location)
        try:
            run = self._whole(request) or self._piecewise(request, location, wanted_later)
        except BaseException as error:
            self._tape.truncate(length)
            request.extras = []
            if not isinstance(error, GraphoptError) or error.status != BUDGET_NOT_MET:
                raise
            if self._budget.members[0].make_room(self._device):
                self.is_piecewise = was_piecewise
                return self.start(request, location, wanted_later)
            beside = self._memory.bytes * self.is_piecewise
            raise self._budget.refusal(
                error.details["lowest_peak_bytes"] + beside, error.details["cause"]
            ) from None
        self._has_run, self.has_finished = True, request.is_last
        return run

    def make_room(self, size: float) -> None:
        """Drops the cache if so many more bytes would not fit beside it."""
        if self._cache and self._memory.bytes + sum(self._cache.values()) + size > self._room().sizes[0]:
            self._cache_only(set())

    def count_allocation(self, passing: int = 0) -> None:
        """Memory has been allocated outside the plan, beside `passing` bytes that will soon be freed."""
        if not self._check_following() and self._memory.bytes > SMALL_BYTES:
            self.make_room(passing)
            self.require_room(
                self._memory.bytes + passing, self._room(), "held by ops that could not be deferred"
            )

    def _room(self) -> Limit:
        return self._budget.limit([self._device], is_last=False, held=self._memory.bytes)

    def require_room(self, peak: int, limit: Limit, cause: str) -> None:
        self.peak = max(self.peak, peak)
        if peak > sum(limit.sizes) and not limit.may_exceed and not limit.is_free_memory:
            raise self._budget.refusal(peak, cause)

    def _run(self, plan: Plan, tape: Tape, bindings: Bindings) -> Run:
        """Where the allocator's cache would outgrow the GPU, it has to give large blocks back in time."""
        if (
            not plan.counts().get("missing_allowance_bytes")
            or self._device.type != "cuda"
            or active_fake_mode()
            or not is_native()
        ):
            return Run(plan, tape, bindings)
        usable = self._budget.usable_bytes()
        most, large = usable - usable // _SHARE_FOR_CONTEXT, usable // _LARGE_BLOCKS
        return Run(plan, tape, bindings, partial(reserving_at_most, self._device, most, large))

    # One plan for the whole step

    def _whole(self, request: Request) -> Run | None:
        if not self._check_following() and not self._has_run:
            found = self._planner.learn(self._tape) if request.is_last else self._planner.predict(self._tape)
            try:
                if found:
                    self._follow(*found, is_last=request.is_last)
            except GraphoptError as error:
                # A step that is only expected may not come, and dynamic lengths leave fewer ways to tile.
                if error.status != BUDGET_NOT_MET or (request.is_last and found and not found[1]):
                    raise
        if (following := self._following) is None:
            return None
        if request.is_last:
            limit = self._budget.limit([self._device], is_last=True)
            is_over = following.run.plan.peak(following.bindings()) > limit.sizes[0]
            if is_over and not limit.may_exceed and not limit.is_free_memory:  # as a share has turned out
                self._following = None
                return None
        with contextlib.suppress(
            Unavailable
        ):  # as when FSDP has not gathered a parameter that the plan wants
            following.run.queue(len(request.gradients) + 1)
            if request.is_last:
                following.pattern.latest = following.bindings()
                self._note_step(following.pattern)
                self.plans, self.peak = [following.run.plan], following.run.plan.peak(following.bindings())
            return following.run
        self._following = None
        return None

    def _follow(self, pattern: Pattern, bindings: Bindings, *, is_last: bool, may_plan: bool = True) -> None:
        def limits(devices: Sequence[torch.device]) -> Limit:
            return self._budget.limit(devices, is_last=is_last, held=self._memory.bytes)

        find = self._planner.plan if may_plan else self._planner.known_plan
        if (plan := find(pattern, pattern.latest | bindings, limits, self._device)) is not None:
            limit = limits(plan.program.writer.context.devices.accelerators())
            self._following = _Following(
                pattern, self._run(plan, self._tape, dict(bindings)), limit, len(self._tape.calls)
            )

    def _check_following(self) -> bool:
        """Gives the plan up if the tape has left it, or has lengths for which it does not fit."""
        if (following := self._following) is not None:
            bindings, known = following.run.bindings, len(following.run.bindings)
            if following.pattern.follows(self._tape, following.checked, bindings) and (
                len(bindings) == known or following.run.plan.fits(following.limit, following.bindings())
            ):
                following.checked = len(self._tape.calls)
            else:
                self._following = None
        return self._following is not None

    def _note_step(self, pattern: Pattern) -> None:
        if self._budget.has_backward:
            self._planner.note_step(pattern)

    # Piece by piece

    def _piecewise(
        self, request: Request, location: Location, wanted_later: Callable[[], list[Value]]
    ) -> Run:
        self.is_piecewise = self.is_piecewise or self._has_run or not request.is_last
        extras = self._choose_cache(request, [] if request.is_last else wanted_later())
        try:
            run = self._plan_piece(request, extras, location)
        except GraphoptError as error:
            if error.status != BUDGET_NOT_MET or not (extras or self._cache):
                raise
            self._cache_only(set())
            run = self._plan_piece(request, [], location)
        if request.is_last:
            self._note_step(self._planner.learn(self._tape)[0])
        return run

    def _choose_cache(self, request: Request, wanted_later: list[Value]) -> list[Value]:
        """Of what is cached or computed anyway, the first that are wanted, up to a third of the room."""
        room = (self._budget.size() - self._memory.bytes) // 3
        roots, requested = request.values(), {each.owner() for each in replace(request, read=[]).values()}
        nodes, chosen = set(ancestors(roots)), []
        for wanted in wanted_later:
            owner = wanted.owner()
            is_computed = owner.data is None and owner.node in nodes
            for value in [owner] if is_computed or owner.data is not None else _nearest(owner, nodes):
                size = self._memory.size_of(value.meta)
                if (value in self._cache or value.data is None) and value not in chosen and size <= room:
                    chosen.append(value)
                    room -= size
            if room <= 0:
                break
        self._cache_only({*sources(roots), *chosen})
        return [value for value in chosen if value.data is None and value not in requested]

    def _cache_only(self, values: set[Value]) -> None:
        for value in [value for value in self._cache if value not in values]:
            del self._cache[value]
            value.data = value.data if value.node is None else None

    def cache(self, value: Value, data: Tensor) -> None:
        if value.data is None and value.node is not None:
            self._cache[value], value.data = self._memory.size_of(value.meta), data

    def uncache(self, value: Value) -> None:
        """Someone else now answers for the value's data."""
        self._cache.pop(value, None)

    def _piece(self, request: Request, location: Location) -> tuple[Tape, list[Value]]:
        """A tape of just what the request needs, and the values that keep its inputs alive."""
        piece = Tape(self._tape.settings)
        values = piece.adopt(request.values())
        request.record(piece, values, location)
        return piece, values

    def _plan_piece(self, request: Request, extras: list[Value], location: Location) -> Run:
        beside = self._memory.bytes + sum(self._cache.values())
        request.extras = extras
        piece, _inputs = self._piece(request, location)

        def limits(devices: Sequence[torch.device]) -> Limit:
            return self._budget.limit(devices, is_last=request.is_last).less(beside)

        pattern, bindings = self._planner.learn(piece)
        try:
            plan = self._planner.plan(pattern, bindings, limits, self._device)
        except GraphoptError as error:
            if error.status != BUDGET_NOT_MET or not bindings:
                raise
            plan, bindings = (
                self._planner.plan(self._planner.learn(piece, is_fixed=True)[0], {}, limits, self._device),
                {},
            )
        run = self._run(plan, piece, bindings)
        run.queue(len(request.gradients) + 1)
        self.plans.append(plan)
        self.peak = max(self.peak, beside + plan.peak(bindings))
        return run


def _nearest(value: Value, computed: set[Node]) -> list[Value]:
    """The cached or computed values from which this one is a few ops away."""
    found, waiting = [], [value]
    for each in waiting:
        if each.data is not None or each.node in computed:
            found.append(each.owner())
        elif each.node is not None and len(waiting) < 32:
            waiting += [operand for operand in each.node.operands if operand not in waiting]
    return found
