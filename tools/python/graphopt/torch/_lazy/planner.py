"""Keeps a model's patterns and their plans, and asks the executable for a plan when none will do."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError, Report
from graphopt.torch._compat.dispatch import active_fake_mode
from graphopt.torch._lazy.patterns import Bindings, Pattern
from graphopt.torch._lazy.programs import Program
from graphopt.torch._lazy.tape import Tape
from graphopt.torch._run.fusion import Fuser
from graphopt.torch._run.headroom import Headroom
from graphopt.torch._run.products import fuse_products
from graphopt.torch._run.regions import Lowering, Part

_MOST_PATTERNS = 256
_MOST_PLANS = 16  # for one pattern
_TOO_SMALL = 0.55  # a batch with this share of the load that a plan was made for is worth a plan of its own


def _cpu_rates() -> tuple[str, ...]:
    """Beside memory traffic, arithmetic costs a CPU far more than the GPU that the executable assumes."""
    threads = torch.get_num_threads()
    return (
        f"--flops={6e10 * threads:g}",
        f"--memory-bandwidth={2e10 * threads**0.5:g}",
        "--launch-seconds=5e-6",
    )


@dataclass(frozen=True)
class Limit:
    """What a plan may allocate: one size for all devices together, or the free memory of each."""

    sizes: tuple[int, ...]
    is_free_memory: bool = False
    spare: int = 0  # of that size, to be left unused if a plan can
    may_exceed: bool = False  # if no plan is within it, the one with the lowest peak will do

    def less(self, size: int) -> "Limit":
        """What a device has free already takes account of all that exists."""
        return self if self.is_free_memory else replace(self, sizes=(self.sizes[0] - size,))

    def options(self) -> str:
        sizes = [str(max(size, 1)) for size in self.sizes]
        goal = f"free_memory={','.join(sizes)}" if self.is_free_memory else f"budget={sizes[0]}"
        preferred = f" prefer={self.sizes[0] - self.spare}" if 0 < self.spare < self.sizes[0] else ""
        return f"{goal}{preferred} margins" + " or_lowest" * self.may_exceed


Limits = Callable[[Sequence[torch.device]], Limit]  # for a program on these devices


@dataclass(eq=False)
class Plan:
    program: Program
    ops: list[dict[str, Any]]
    report: Report = field(default_factory=dict)  # the executable's; empty for ops that run as recorded
    text: str = ""  # what the executable was given, with the next two
    passes: str = ""
    flags: Sequence[str] = ()
    bindings: Bindings = field(default_factory=dict)
    # When it was made: the recorded ops' peak over the limit, and what it left of each of the limit's sizes.
    load: float = 0
    left: Sequence[int] = ()
    outputs: Sequence[str] = ()
    compiles: bool = False

    @functools.cached_property
    def regions(self) -> list[Part]:
        writer = self.program.writer
        ops = fuse_products(self.ops, self.outputs) if self.compiles else self.ops
        lowering = Lowering(ops, self.program.inputs, writer.context)
        if not self.compiles:
            return list(lowering.regions(0, len(lowering.ops)))
        headroom = Headroom(ops, self.outputs, lowering.owner)
        return list(Fuser(lowering, headroom, writer.inputs, self.bindings).parts())

    def peak(self, bindings: Bindings, device: str = "total", stage: str = "after") -> int:
        if device == "total" and bindings == self.bindings:  # the formulas are a little too high for tiles
            return int(self.report[stage]["peak_bytes"])
        sums = self.report[stage]["peak_formulas"].get(device, ())
        peaks = (sum(size * math.prod(map(bindings.get, names)) for size, names in terms) for terms in sums)  # type: ignore[arg-type]
        return math.ceil(max(peaks, default=0))

    def left_of(self, limit: Limit, bindings: Bindings) -> list[int]:
        devices = map(str, range(len(limit.sizes))) if limit.is_free_memory else ["total"]
        return [size - self.peak(bindings, device) for size, device in zip(limit.sizes, devices, strict=True)]

    def load_of(self, limit: Limit, bindings: Bindings) -> float:
        return self.peak(bindings, stage="before") / max(sum(limit.sizes) - limit.spare, 1)

    def fits(self, limit: Limit, bindings: Bindings) -> bool:
        """Whether it leaves as much unused as the executable was asked to, or was able to."""
        if min(self.left) < 0 and limit.may_exceed:  # it has the lowest peak
            return self.load_of(limit, bindings) < self.load / _TOO_SMALL
        counts = self.counts()
        return all(
            now
            >= max(
                0, min(then, counts.get(f"allowance_bytes_{gpu}", counts["allowance_bytes"]) + limit.spare)
            )
            for gpu, (now, then) in enumerate(zip(self.left_of(limit, bindings), self.left, strict=True))
        )

    def suits(self, limit: Limit, bindings: Bindings) -> bool:
        load = self.load_of(limit, bindings)
        is_needed = load >= min(self.load, max(_TOO_SMALL * self.load, 0.9))
        return (is_needed or self.verdict() == "unchanged") and self.fits(limit, bindings)

    def seconds(self, stage: str = "after") -> float:
        return float(self.report[stage]["seconds"])

    def plain_seconds(self) -> float:
        """Of its ops as they were recorded, if nothing had to be streamed."""
        return float(
            self.report["passes"][-1]["figures"].get("seconds_without_streaming", self.seconds("before"))
        )

    def counts(self) -> dict[str, int]:
        return dict(self.report["passes"][-1]["counts"]) if self.report else {}

    def proof(self) -> Report:
        return self.report["passes"][-1].get("proof") or {}

    def verdict(self) -> str:
        return str(self.proof().get("verdict", "unchanged"))


@dataclass
class _Plans:
    program: Program
    made: list[Plan] = field(default_factory=list)
    refusals: dict[tuple[str, ...], GraphoptError] = field(default_factory=dict)  # by what was asked

    @functools.cached_property
    def as_recorded(self) -> Plan:
        return Plan(self.program, self.program.writer.ops)


class Planner:
    """`options` are for the pass `fit`, beside the budget, and `flags` are for the executable."""

    def __init__(self, options: str, flags: Sequence[str] = (), is_quiet: bool = False) -> None:
        self._options, self._flags, self._is_quiet = options, flags, is_quiet
        self._patterns: dict[Any, Pattern] = {}  # the most recently used comes last
        self._plans: dict[tuple[Pattern, torch.device], _Plans] = {}
        self._steps: list[Pattern] = []  # those of whole steps, likewise
        self._streak: tuple[Pattern | None, int] = (None, 0)  # the last step's, and how often in a row
        self._successors: dict[tuple[Pattern | None, int], Pattern] = {}
        self.plans_made, self.may_round = 0, "tile" in options.split()
        self.compiles = self.asks_for_residency = False
        self.on_plan: Callable[[str, str, Report], None] = lambda *_: None  # gets both programs

    def start_compiling(self) -> None:
        if not self.may_round:
            raise GraphoptError(
                "fused kernels round differently, so exact=True cannot be compiled; leave one of them out"
            )
        if not self.compiles:
            self.compiles, self._plans = True, {}

    def may_offload(self) -> bool:
        return "host_memory=" in self._options

    def allow_offloading(self, host_bytes: int) -> None:
        self._options += f" host_memory={host_bytes}"

    def learn(self, tape: Tape, *, is_fixed: bool = False) -> tuple[Pattern, Bindings]:
        """With `is_fixed` the pattern is for this tape's lengths alone."""
        key, bindings = (*tape.keys, *(call.numbers for call in tape.calls if is_fixed)), Bindings()
        pattern = self._patterns.pop(key, None) or Pattern(tape)
        if not pattern.follows(tape, 0, bindings):
            pattern.add_sample(tape)
            bindings = pattern.example
            self._forget_plans(pattern)
        self._patterns[key] = pattern
        if len(self._patterns) > _MOST_PATTERNS:
            self._forget_plans(self._patterns.pop(next(iter(self._patterns))))
        pattern.latest = bindings
        return pattern, bindings

    def _forget_plans(self, pattern: Pattern) -> None:
        self._plans = {key: plans for key, plans in self._plans.items() if key[0] is not pattern}

    def note_step(self, pattern: Pattern) -> None:
        """Steps that start alike may end differently, as when only every fourth exchanges its gradients."""
        self._steps = [*(other for other in self._steps[-7:] if other is not pattern), pattern]
        self._successors = {key: other for key, other in self._successors.items() if key[0] in self._steps}
        self._successors[self._streak] = pattern
        self._streak = (pattern, min(self._streak[1] + 1, 1024) if self._streak[0] is pattern else 1)

    def predict(self, tape: Tape) -> tuple[Pattern, Bindings] | None:
        """An earlier step that started as this one has."""
        for pattern in dict.fromkeys([self._successors.get(self._streak), *reversed(self._steps)]):
            bindings: Bindings = {}
            if pattern is not None and pattern.follows(tape, 0, bindings):
                return pattern, bindings
        return None

    def plans_of(self, pattern: Pattern, device: torch.device) -> _Plans:
        if (pattern, device) not in self._plans:
            self._plans[pattern, device] = _Plans(Program(pattern, device, is_fused=self.compiles))
        return self._plans[pattern, device]

    def known_plan(
        self, pattern: Pattern, bindings: Bindings, limits: Limits, device: torch.device
    ) -> Plan | None:
        plans = self._plans.get((pattern, device))
        if plans is None:
            return None
        limit = limits(plans.program.writer.context.devices.accelerators())
        suitable = (
            plan for plan in plans.made if len(plan.left) == len(limit.sizes) and plan.suits(limit, bindings)
        )
        return min(suitable, key=lambda plan: plan.seconds() / (plan.seconds("before") or 1), default=None)

    def plan(self, pattern: Pattern, bindings: Bindings, limits: Limits, device: torch.device) -> Plan:
        if (plan := self.known_plan(pattern, bindings, limits, device)) is not None:
            return plan
        plans = self.plans_of(pattern, device)
        program = plans.program
        limit = limits(program.writer.context.devices.accelerators())
        is_outgrown = bool(plans.made) and not any(plan.fits(limit, bindings) for plan in plans.made)
        wishes = " outgrown" * is_outgrown + " residency" * self.asks_for_residency
        passes = f"simplify,fit{{{limit.options()}{wishes} {self._options}}}"
        flags = [*self.flags_for(program, bindings, device), "--peak-formulas"]
        if (refusal := plans.refusals.get((passes, *flags))) is not None:
            raise GraphoptError(str(refusal), refusal.status, refusal.details)
        text, waiting = program.text(), f"planning a step of {len(program.writer.ops):,} ops"
        self.plans_made += 1
        try:
            rewritten, report = rewrite_cached(text, passes, flags, None if self._is_quiet else waiting)
        except GraphoptError as error:
            if error.status == BUDGET_NOT_MET:
                plans.refusals[(passes, *flags)] = GraphoptError(str(error), error.status, error.details)
            raise
        self.on_plan(text, rewritten, report)
        document = json.loads(rewritten)
        plan = Plan(program, document["ops"], report, text, passes, flags, dict(bindings))
        plan.outputs = document["outputs"]
        plan.compiles = self.compiles and active_fake_mode() is None
        plan.load, plan.left = plan.load_of(limit, bindings), plan.left_of(limit, bindings)
        plans.made = [*plans.made[1 - _MOST_PLANS :], plan]
        return plan

    def flags_for(self, program: Program, bindings: Bindings, device: torch.device) -> list[str]:
        rates = _cpu_rates() if device.type == "cpu" and active_fake_mode() is None else ()
        return [
            *(self._flags or rates),
            *(f"--dim={name}={bindings[name]}" for name in program.writer.spell.sizes),
        ]
