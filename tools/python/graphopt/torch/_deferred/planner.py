"""Keeps a model's patterns and their plans, and asks the program for a plan when none will do."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphopt._core.budgets import size_text
from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import GraphoptError, Report
from graphopt.torch._deferred.budgets import Limit
from graphopt.torch._deferred.patterns import Bindings, Pattern
from graphopt.torch._deferred.programs import Program, write_program
from graphopt.torch._deferred.schedules import Schedule, schedule_program
from graphopt.torch._deferred.tape import Tape

BUDGET_NOT_MET = 3  # the program's exit status
_MOST_PATTERNS = 64
_MOST_PLANS = 16  # for one pattern
# When lengths vary, a plan gets these shares of the budget's variable part, so that it serves longer batches
# too.
_FIRST_SHARE, _LATER_SHARE = 0.85, 0.65
_SCRATCH_SHARE = 0.08  # of a budget, for what kernels allocate inside themselves, which no plan sees
_HOPELESS = 0.95  # the search varies, but not so much that this share of its lowest peak is worth another try
WORTH_A_TRY = 0.85  # a lowest peak within this share of the free memory is run, whatever its allowance
_TOO_SMALL = 0.55  # a batch with this share of the load that a plan was made for is worth a plan of its own


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    report: Report | None = None  # the program's; None for the ops as they were recorded
    text: str = ""  # what the program was given, with the next two
    passes: str = ""
    flags: Sequence[str] = ()
    load: float = 0  # the peak of the recorded ops over the limit, when it was made

    def allowance(self, limit: Limit, peak: int) -> int:
        if self.report is None:
            return limit.rough_allowance(peak)
        return int(self.report["passes"][-1]["counts"].get("allowance_bytes", 0))

    def need(self, bindings: Bindings, limit: Limit) -> int:
        peak = self.schedule.peak(bindings)
        return peak + self.allowance(limit, peak)

    def suits(self, load: float) -> bool:
        return load >= _TOO_SMALL * self.load or self.added_time() < 0.02

    def added_time(self) -> float:
        before, after = (self.report[key]["seconds"] if self.report else 0.0 for key in ("before", "after"))
        return float(after / before - 1) if before > 0 else 0.0


@dataclass
class _Plans:
    program: Program
    as_recorded: Plan
    made: list[Plan] = field(default_factory=list)
    lowest: tuple[int, Plan] | None = None  # with the peak of the recorded ops at the time
    lowest_share: float = 1e-9  # of the recorded ops' peak, below which the program has found no plan
    refused_load: float = math.inf  # at which it last found none
    refusal: str = ""  # what it then said of the lowest peak and its cause

    def fastest_within(self, size: int, bindings: Bindings, limit: Limit) -> Plan | None:
        fitting = [plan for plan in (self.as_recorded, *self.made) if plan.need(bindings, limit) <= size]
        return min(fitting, key=Plan.added_time, default=None)

    def note_refusal(self, error: GraphoptError, recorded: int, budget: int) -> None:
        lowest = re.search(r"lowest peak found is [^(]*\((\d+) bytes", str(error))
        self.lowest_share = (int(lowest[1]) if lowest else budget + 1) / max(recorded, 1)
        self.refused_load = recorded / max(budget, 1)
        self.refusal = "".join(str(error).partition("The lowest peak")[1:])


def _targets(plans: _Plans, size: int, limit: Limit, *, is_outgrown: bool) -> list[int]:
    """The budgets to ask the program for, until it meets one. All but the last leave some of `size` spare."""
    fixed = min(size, plans.as_recorded.schedule.fixed_bytes)
    shares = [_LATER_SHARE] * is_outgrown + [_FIRST_SHARE] if plans.program.dims else []
    usable = size if limit.is_free_memory else size - int(size * _SCRATCH_SHARE)  # that has its own allowance
    return list(
        dict.fromkeys([*(min(usable, fixed + int(share * (size - fixed))) for share in shares), usable, size])
    )


class Planner:
    """`options` are for the pass `fit`, beside the budget, and `flags` are for the program."""

    def __init__(self, options: str, flags: Sequence[str] = (), is_quiet: bool = False) -> None:
        self._options, self._flags, self._is_quiet = options, flags, is_quiet
        self._patterns: dict[Any, Pattern] = {}  # the most recently used comes last
        self._steps: list[Pattern] = []  # those of whole steps with stops, likewise
        self._streak: tuple[Pattern | None, int] = (None, 0)  # the last step's, and how often in a row
        self._successors: dict[tuple[Pattern | None, int], Pattern] = {}
        self.plans_made = 0

    def learn(self, tape: Tape, *, is_fixed: bool = False) -> tuple[Pattern, Bindings]:
        """With `is_fixed` the pattern is for this tape's lengths alone."""
        key, bindings = (
            (*tape.forms, *(node.call.numbers for node in tape.nodes if is_fixed)),
            dict[str, Any](),
        )
        pattern = self._patterns.pop(key, None) or Pattern(tape)
        if not pattern.follows(tape, 0, bindings):
            pattern.add_witness(tape)
            bindings = pattern.example
        self._patterns[key] = pattern
        if len(self._patterns) > _MOST_PATTERNS:
            del self._patterns[next(iter(self._patterns))]
        pattern.latest = bindings
        return pattern, bindings

    def note_step(self, pattern: Pattern) -> None:
        """Steps that start alike may end differently, as when only every fourth exchanges its gradients."""
        self._steps = [*(other for other in self._steps[-7:] if other is not pattern), pattern]
        self._successors = {key: other for key, other in self._successors.items() if key[0] in self._steps}
        self._successors[self._streak] = pattern
        self._streak = (pattern, min(self._streak[1] + 1, 1024) if self._streak[0] is pattern else 1)

    def predict(self, tape: Tape) -> tuple[Pattern, Bindings] | None:
        """An earlier step that started as this one has."""
        expected = self._successors.get(self._streak)
        for pattern in dict.fromkeys([expected, *reversed(self._steps)]):
            bindings: Bindings = {}
            if pattern is not None and pattern.follows(tape, 0, bindings):
                return pattern, bindings
        return None

    def known_plan(self, pattern: Pattern, bindings: Bindings, limit: Limit) -> Plan | None:
        """What `plan` would give, if that takes no planning."""
        plans: _Plans | None = pattern.plans
        best = plans.fastest_within(limit.preferred, bindings, limit) if plans else None
        if plans is None or best is None:
            return None
        return (
            best if best.suits(plans.as_recorded.schedule.peak(bindings) / max(limit.preferred, 1)) else None
        )

    def plan(
        self, pattern: Pattern, bindings: Bindings, limit: Limit, device: torch.device, flags: Sequence[str]
    ) -> Plan:
        try:
            return self._plan(pattern, bindings, limit, device, flags)
        except GraphoptError as error:
            # The allowance is for an allocator that never gives memory back, as the real one does before it
            # fails.
            plans: _Plans = pattern.plans
            lowest = plans.lowest_share * plans.as_recorded.schedule.peak(bindings)
            if (
                error.status != BUDGET_NOT_MET
                or not limit.is_free_memory
                or lowest > WORTH_A_TRY * limit.most
            ):
                raise
        return self._lowest(plans, bindings, flags)

    def _lowest(self, plans: _Plans, bindings: Bindings, flags: Sequence[str]) -> Plan:
        recorded = plans.as_recorded.schedule.peak(bindings)
        if plans.lowest is None or not _TOO_SMALL < recorded / max(plans.lowest[0], 1) < 1 / _TOO_SMALL:
            plans.lowest = (recorded, self._make(plans, "budget=min", bindings, flags, 0))
        return plans.lowest[1]

    def _plan(
        self, pattern: Pattern, bindings: Bindings, limit: Limit, device: torch.device, flags: Sequence[str]
    ) -> Plan:
        if pattern.plans is None:
            program = write_program(pattern, device)
            pattern.plans = _Plans(program, Plan(schedule_program(program, program.ops, program.outputs)))
        plans: _Plans = pattern.plans
        recorded = plans.as_recorded.schedule.peak(bindings)
        for size in dict.fromkeys((limit.preferred, limit.most)):
            load = recorded / max(size, 1)
            best = plans.fastest_within(size, bindings, limit)
            if best is not None and best.suits(load):
                return best
            is_last_resort = size == limit.most and not limit.may_exceed and best is None
            for target in _targets(plans, size, limit, is_outgrown=best is None and bool(plans.made)):
                must_try = is_last_resort and target == size
                was_refused = load >= plans.refused_load or target < _HOPELESS * plans.lowest_share * recorded
                if must_try and plans.refusal and was_refused:
                    raise GraphoptError(
                        f"no plan was found within {size_text(size)} ({size} bytes). {plans.refusal}",
                        BUDGET_NOT_MET,
                    )
                if not must_try and (
                    target < plans.lowest_share * recorded or recorded >= plans.refused_load * target
                ):
                    continue
                try:
                    option = f"{'free_memory' if limit.is_free_memory else 'budget'}={max(target, 1)}"
                    plan = self._make(plans, option, bindings, flags, load)
                except GraphoptError as error:
                    if error.status == BUDGET_NOT_MET:
                        plans.note_refusal(error, recorded, target)
                    if error.status != BUDGET_NOT_MET or must_try:
                        raise
                else:
                    plans.made = [*plans.made[1 - _MOST_PLANS :], plan]
                    return plan
            if best is not None:
                return best
        return self._lowest(plans, bindings, flags)

    def _make(
        self, plans: _Plans, budget: str, bindings: Bindings, flags: Sequence[str], load: float
    ) -> Plan:
        program, passes = plans.program, f"simplify,fit{{{budget} {self._options}}}"
        text = program.text()
        flags = [*(self._flags or flags), *(f"--dim={name}={bindings[name]}" for name in program.dims)]
        waiting = None if self._is_quiet else f"planning a step of {len(program.ops):,} ops"
        self.plans_made += 1
        try:
            rewritten, report = rewrite_cached(text, passes, flags, waiting)
        except GraphoptError as error:
            raise GraphoptError(str(error).rpartition("standard input: fit: ")[2], error.status) from None
        document = json.loads(rewritten)
        return Plan(
            schedule_program(program, document["ops"], document["outputs"]), report, text, passes, flags, load
        )
