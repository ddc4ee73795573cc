"""What lasts from step to step of a fitted model: its budget, its plans, and which calls fit as is."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from graphopt._core.budgets import Budget
from graphopt._core.cache import say
from graphopt._core.reports import FitReport
from graphopt.torch._deferred import _private
from graphopt.torch._deferred.budgets import budget_bytes
from graphopt.torch._deferred.planner import Planner
from graphopt.torch._deferred.reports import summarize
from graphopt.torch._deferred.step import Step

# On a CPU, arithmetic is far dearer beside memory traffic than on the card that the program assumes.
_CPU_RATES = ("--flops=2e11", "--memory-bandwidth=2e10", "--launch-seconds=1e-5")
_thread = threading.local()  # `step`: a weak reference to the open one, which any fitted model's call joins


def _step_of_thread() -> Step | None:
    step: Step | None = _thread.step() if hasattr(_thread, "step") else None
    return step if step and step.is_open else None


@functools.cache
def _watch_optimizers() -> None:
    """A call that gets no backward pass leaves its step open.

    An update would then copy all that it has read.
    """

    def finish_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and (step := _step_of_thread()) and step.is_idle():
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            if any(type(each) is nn.Parameter and step.inputs.has(each) for each in parameters):
                step.finish()

    register_optimizer_step_pre_hook(finish_step)


@dataclass(frozen=True)
class Signature:
    """Of a call: all that decides its memory, as far as can be told without making it."""

    settings: tuple[Any, ...]
    sizes: tuple[int, ...]

    def is_within(self, other: "Signature") -> bool:
        is_alike = self.settings == other.settings and len(self.sizes) == len(other.sizes)
        return is_alike and all(own <= theirs for own, theirs in zip(self.sizes, other.sizes, strict=True))


_ANY_CALL = Signature((), ())


@dataclass(frozen=True)
class _EasyStep:
    """A step that fitted in eager mode."""

    calls: list[Signature]
    held: list[int]  # bytes, after each call
    need: int  # its peak, with any allowance


class Awaiting:
    """A call that was not deferred, and whose backward pass has not come.

    It lives in that call's autograd graph.
    """

    def __init__(self, results: Iterable[Any], signature: Signature = _ANY_CALL, held: int = 0) -> None:
        self.signature, self.held, self.is_done = signature, held, False
        for result in results:
            if isinstance(result, Tensor) and result.grad_fn is not None:
                result.grad_fn.register_prehook(self)

    def __call__(self, _: Any) -> None:
        self.is_done = True


class Trainee:
    def __init__(self, budget: Budget, planner: Planner, is_quiet: bool = False) -> None:
        self.budget, self.planner, self._is_quiet = budget, planner, is_quiet
        self.largest_peak = 0  # in eager mode
        self.unplanned_bytes = 0  # of the last step, which the next one must expect
        self.report: FitReport | None = None  # of the step with that peak
        self.gradient_bytes: Callable[[], int] = int
        self._step: Step | None = None
        self._calls: list[tuple[Signature, int]] = []  # of that step, with the bytes held after each
        self._easy: list[_EasyStep] = []
        self._awaiting: list[weakref.ref[Awaiting]] = []

    def rates(self, device: torch.device) -> Sequence[str]:
        return _CPU_RATES if device.type == "cpu" and _private.active_fake_mode() is None else ()

    def open_step(self) -> Step | None:
        """Autograd runs a card's backward pass on a thread of its own, which knows only this model's step."""
        return self._step if self._step and self._step.is_open else _step_of_thread()

    def step_on(self, device: torch.device) -> Step:
        step = self.open_step()
        if step is not None and step.is_abandoned():
            step.finish()
        if step is None or not step.is_open:
            step = Step(self, device)
            _thread.step = weakref.ref(step)
            _watch_optimizers()
        if step is not self._step:
            self._step, self._calls = step, []
            step.members += [self] if self is not step.trainee else []
            step.count_gradients()
            step.unplanned_bytes += max((call.held for call in self._still_awaiting()), default=0)
            self._calls = [(call.signature, call.held) for call in self._still_awaiting()]
        return step

    def note_call(self, step: Step, signature: Signature) -> None:
        self._calls.append((signature, step.eager_bytes))
        step.end_call()

    def note_finished(self, step: Step) -> None:
        progress = step.stops.progress
        limit = step.limit(is_last=True)
        limit = progress.limit or limit if limit.is_free_memory else limit
        peak = step.eager_peak + step.unplanned_bytes
        need = peak + (progress.plan.allowance(limit, peak) if progress.plan else limit.rough_allowance(peak))
        if self._calls:
            first = self._calls[0][0]
            if (
                need <= limit.preferred
                and len(step.members) == 1
                and not step.follows_data
                and not self._still_awaiting(with_done=True)
            ):
                calls, held = zip(*self._calls, strict=True)
                self._easy = [
                    *self._easy[-63:],
                    _EasyStep(list(calls), list(held), need + step.earlier_gradients),
                ]
            elif self._awaiting:  # its first calls were taken for those of an easy step
                self._easy = [easy for easy in self._easy if not first.is_within(easy.calls[0])]
        self._awaiting, self.unplanned_bytes = [], step.unplanned_bytes
        report = summarize(step, limit, self.planner.plans_made)
        if self.report is None and not self._is_quiet:
            say(report.line())
        # A frugal step gives way to one of about its size that was planned whole.
        share = 0.9 if self.report is not None and self.report.is_frugal and not report.is_frugal else 1
        if self.report is None or step.eager_peak >= share * self.largest_peak:
            self.report = report
        for member in step.members:
            member.report, member.largest_peak = self.report, max(self.largest_peak, step.eager_peak)

    # Calls that fit as they are

    def _still_awaiting(self, with_done: bool = False) -> list[Awaiting]:
        calls = (ref() for ref in self._awaiting)
        return [call for call in calls if call is not None and (with_done or not call.is_done)]

    def held_if_eager(self, signature: Signature, device: torch.device) -> int | None:
        """What the step would hold after this call, if one with calls no smaller has fitted eagerly."""
        if not self._easy or self.open_step() is not None:
            return None
        earlier = self._still_awaiting()
        self._awaiting = list(map(weakref.ref, earlier))
        calls = [*(call.signature for call in earlier), signature]
        room = budget_bytes(self.budget, self.largest_peak, device) + (
            earlier[-1].held if earlier and self.budget.is_free_memory() else 0
        )
        for easy in self._easy:
            if (
                easy.need <= room
                and len(calls) <= len(easy.calls)
                and all(map(Signature.is_within, calls, easy.calls))
            ):
                return easy.held[len(calls) - 1]
        return None

    def await_backward(self, signature: Signature, held: int, results: Iterable[Any]) -> None:
        self._awaiting.append(weakref.ref(Awaiting(results, signature, held)))
