"""Keeps a fitted layer's steps and their plans, and asks the executable for a plan when none will do."""

import functools
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from graphopt._core.budgets import Budget, size_text
from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError, Report, listing, rewrite_text
from graphopt.paddle._patterns import Binding, Pattern, split_numbers
from graphopt.paddle._recent import Recent
from graphopt.paddle._run.pairs import Pair, split_pair
from graphopt.paddle._run.training import TrainingProgram

_MOST_PLANS = 8  # of one step
_PLAIN_MARGIN = 2  # nearer to its limit than this, the executable decides what a step leaves for scratch


def _dim_flags(dims: Mapping[str, int]) -> list[str]:
    return [f"--dim={name}={size}" for name, size in dims.items()]


def _frees_late() -> bool:
    """On a GPU, Paddle's executor frees a tensor before it starts the next op."""
    return bool(paddle.get_device() == "cpu")


@dataclass(eq=False)
class Plan:
    planned: str
    report: Report | None = None  # none for the step as it was traced
    text: str = ""  # what the executable was given, with the next two
    passes: str = ""
    flags: Sequence[str] = ()
    room: int = 0  # the budget that it was made for
    stats: dict[tuple[int, ...], Report] = field(default_factory=dict)  # by the sizes of the dimensions

    @functools.cached_property
    def pair(self) -> Pair:
        return split_pair(self.planned, "split")[0]

    def added_time(self) -> float:
        return (
            self.report["passes"][0]["seconds"] / self.report["before"]["seconds"] - 1 if self.report else 0.0
        )

    def allowance(self) -> int:
        """What it needs of the free memory beside its peak. That varies a little from step to step."""
        return self.report["passes"][0]["counts"]["allowance_bytes"] * 3 // 4 if self.report else 0


class Step:
    """The forward and backward pass of one program."""

    def __init__(self, text: str, flags: Sequence[str], dims: Mapping[str, int]) -> None:
        self._rates = [flag for flag in flags if not flag.startswith(("--report", "--explain", "--max-"))]
        self.text = rewrite_text(text, "backward{train=false}", [*self._rates, *_dim_flags(dims)])[0]
        self.flags, self.unplanned = list(flags), Plan(self.text)
        self.plans: list[Plan] = []
        self._seeds: list[Report] | None = None
        self.profiles: tempfile.TemporaryDirectory[str] | None = None
        self.refused: list[tuple[Mapping[str, int], int]] = []  # sizes and limits

    def stats(self, plan: Plan, dims: Mapping[str, int]) -> Report:
        return dict(rewrite_text(plan.planned, "", [*self._rates, *_dim_flags(dims)])[1]["after"])

    def seeds(self, dims: Mapping[str, int]) -> list[Report]:
        """The inputs that are the results' gradients."""
        if self._seeds is None or any("bound_type" in each for each in self._seeds):
            self._seeds = [each for each in listing(self.text, dims)["inputs"] if each["kind"] == "gradient"]
        return self._seeds


class SizedStep:
    """A step with its dimensions bound. Its peaks include room for the caller's loss."""

    def __init__(self, step: Step, dims: Mapping[str, int]) -> None:
        self.step, self.dims, self.sizes = step, dims, tuple(dims.values())
        # A loss makes the gradient of each result, and usually one more such tensor, as a softmax is.
        self.room_for_loss = 2 * sum(seed["bytes"] for seed in step.seeds(dims))
        self.is_bounded = not self.stats_of(step.unplanned)["unbounded_ops"]
        self.eager_peak = self.peak_of(step.unplanned)

    def stats_of(self, plan: Plan) -> Report:
        if self.sizes not in plan.stats:
            plan.stats[self.sizes] = self.step.stats(plan, self.dims)
        return plan.stats[self.sizes]

    def peak_of(self, plan: Plan, key: str = "peak_bytes") -> int:
        return int(self.stats_of(plan)[key]) + self.room_for_loss


@dataclass(frozen=True)
class Choice:
    """A plan for one call, and the inputs that it takes beside the trace's."""

    sized: SizedStep
    plan: Plan
    tensors: Mapping[str, Tensor]

    @property
    def peak(self) -> int:
        return self.sized.peak_of(self.plan)


class Planner:
    """`options` are for the pass `fit`, beside the budget, and `flags` are for the executable."""

    def __init__(
        self, budget: Budget, options: str, profiles: bool, flags: Sequence[str], quiet: bool
    ) -> None:
        self._budget, self._options, self._profiles = budget, options, profiles
        self._flags, self._waiting = flags, None if quiet else "planning"
        self._patterns = Recent[str, Pattern]()
        self._steps = Recent[str, Step]()
        self._sized = Recent[tuple[Step, tuple[int, ...]], SizedStep](1024)
        self.plans_made = 0

    def choose(self, text: str, tensors: Mapping[str, Tensor], limit_for: Callable[[int], int]) -> Choice:
        """For a trace. `limit_for` takes the step's peak with no plan.

        A program with dynamic dimensions has fewer tiles and may have no bound, so the trace itself is the
        second try. It is the only one for a profile, which holds for one shape, and for the lowest peak.
        """
        if text not in self._steps:
            key, numbers = split_numbers(text)
            pattern = self._patterns.get(key, lambda: Pattern(text, numbers))
            binding = pattern.bind(numbers)
            wants_tiles = self._budget.share == 0 and "tile" in self._options.split()
            if pattern.text != text and not (binding.dims and (self._profiles or wants_tiles)):
                try:
                    return self._choose(pattern.text, binding, tensors, limit_for)
                except GraphoptError as error:
                    if error.status is None:
                        raise
        return self._choose(text, Binding(), tensors, limit_for)

    def _choose(
        self, text: str, binding: Binding, tensors: Mapping[str, Tensor], limit_for: Callable[[int], int]
    ) -> Choice:
        step = self._steps.get(text, lambda: Step(text, self._flags, binding.dims))
        sized = self._sized.get((step, tuple(binding.dims.values())), lambda: SizedStep(step, binding.dims))
        limit = limit_for(sized.eager_peak)
        plan = next(
            (plan for plan in [step.unplanned, *step.plans] if self._serves(sized, plan, limit)), None
        )
        if plan is None:
            if self._profiles and step.profiles is None:
                self._measure(sized, {**tensors, **binding.tensors}, limit)
            plan = self._plan(sized, limit)
            step.plans = sorted([*step.plans[1 - _MOST_PLANS :], plan], key=Plan.added_time)
            self.plans_made += 1
        return Choice(sized, plan, binding.tensors)

    def _serves(self, sized: SizedStep, plan: Plan, limit: int) -> bool:
        if not sized.is_bounded:
            return self._budget.share == 0 and plan.report is not None
        if plan.report is None:
            return _PLAIN_MARGIN * sized.eager_peak <= limit
        if sized.stats_of(plan)["unbounded_ops"]:  # its tiles need lengths to be equal that are not
            return False
        allowance = plan.allowance() if self._budget.is_free_memory() else 0
        # Where the plan itself had no room for late frees, a new one would have none either.
        is_tight = plan.report["after"]["late_peak_bytes"] > plan.room
        key = "late_peak_bytes" if _frees_late() and not is_tight else "peak_bytes"
        return self._budget.share == 0 or sized.peak_of(plan, key) + allowance <= limit

    def _measure(self, sized: SizedStep, tensors: Mapping[str, Tensor], limit: int) -> None:
        """Profiles a first plan, on copies of the tensors. Later plans go by that."""
        folder = tempfile.TemporaryDirectory(prefix="graphopt")
        path, profile = Path(folder.name, "first.json"), Path(folder.name, "profile.json")
        path.write_text(self._plan(sized, limit).planned, encoding="utf-8")
        arrays = {name: tensor.numpy() for name, tensor in tensors.items() if tensor._is_initialized()}
        trainer = TrainingProgram(path, arrays)
        for seed in sized.step.seeds(sized.dims):
            sizes = str(seed.get("bound_type", seed["type"])).partition("[")[2][:-1].split(",")
            arrays[seed["name"]] = np.ones([int(size) for size in sizes if size], "float32")
        trainer.write_profile(profile, {name: arrays[name] for name in trainer.fed})
        sized.step.flags.append(f"--profile={profile}")
        sized.step.profiles = folder

    def _plan(self, sized: SizedStep, limit: int) -> Plan:
        step, budget, dims = sized.step, self._budget, sized.dims
        room = max(1, limit - sized.room_for_loss)
        goal = "budget=min" if budget.share == 0 else f"budget={room}"
        options = [self._options] + ["outgrown"] * bool(dims and step.plans)
        options += ["late_frees"] * (_frees_late() and not budget.is_free_memory())
        passes = (
            f"fit{{{f'free_memory={room}' if budget.is_free_memory() else goal} margins {' '.join(options)}}}"
        )
        flags = [*step.flags, *_dim_flags(dims)]
        if any(room <= most and all(dims[k] >= n for k, n in sizes.items()) for sizes, most in step.refused):
            raise GraphoptError("a smaller batch had no plan", BUDGET_NOT_MET)
        try:
            planned, report = rewrite_cached(step.text, passes, flags, self._waiting)
        except GraphoptError as error:
            if dims:
                step.refused.append((dims, room))
            if error.status != BUDGET_NOT_MET or budget.is_free_memory():
                raise
            raise _refusal(sized, limit, error.details) from None
        return Plan(planned, report, step.text, passes, flags, room, {sized.sizes: report["after"]})


def _refusal(sized: SizedStep, limit: int, details: Report) -> GraphoptError:
    lowest, cause = details["lowest_peak_bytes"] + sized.room_for_loss, details["cause"]
    share = f"{math.ceil(100 * lowest / sized.eager_peak)}%"
    text = (
        f"no plan was found within {size_text(limit)}. "
        f"The step takes {size_text(sized.eager_peak)} as it is, "
        f'and budget="min" or "{share}" would do. The lowest peak found is {size_text(lowest)}, {cause}'
    )
    if sized.room_for_loss > lowest / 10:
        text += (
            f". Of that peak {size_text(sized.room_for_loss)} is room for a loss on the layer's results, "
            "which a layer that returns its loss does not need"
        )
    return GraphoptError(text, BUDGET_NOT_MET, details)
