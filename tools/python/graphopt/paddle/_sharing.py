"""Shares a layer's budget among the calls that await a backward pass.

No call knows how many will follow, so each gets all that the earlier ones can give up. Those drop what they
have saved, and run their forward programs again when their backward pass comes.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from paddle import Tensor

from graphopt._core.budgets import Budget, size_text
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError
from graphopt.paddle._planning import Choice, Planner
from graphopt.paddle._run import backward_passes
from graphopt.paddle._run.memory import allocated_memory, bytes_of, free_memory
from graphopt.paddle._run.pairs import Invocation


@dataclass
class _Call:
    text: str
    choice: Choice
    gradient_bytes: int  # of its parameters
    is_whole_model: bool


class SharedBudget:
    # Of any fitted layer since the last backward pass: whose it was, and what was allocated after it.
    _last_call: ClassVar[tuple["weakref.ref[SharedBudget]", int] | None] = None

    def __init__(self, budget: Budget, planner: Planner) -> None:
        self._budget, self._planner = budget, planner
        self._pending: weakref.WeakKeyDictionary[Invocation, _Call] = weakref.WeakKeyDictionary()
        self._largest = 0  # of the steps so far, with no plan
        self._gradient_bytes = 0  # that one call's backward pass leaves to another's
        self._copied_bytes = 0  # of the arguments that the step's calls write in place
        self.limit = 0  # of the present step; 0 asks for the lowest peak
        backward_passes.listeners.add(self)

    def run(
        self, text: str, tensors: Mapping[str, Tensor], copied_bytes: int, is_whole_model: bool
    ) -> tuple[Choice, list[Tensor]]:
        """Runs the forward pass of a trace, and returns its outputs."""
        gradient_bytes = bytes_of(
            each for each in tensors.values() if each.is_leaf and not each.stop_gradient
        )
        earlier = [call.gradient_bytes for call in self._pending.values()]
        self._gradient_bytes = max(gradient_bytes, *earlier) if earlier else 0
        self._copied_bytes = copied_bytes + self._copied_bytes * bool(earlier)
        choice = self._planner.choose(text, tensors, self._limit_for)
        call = _Call(text, choice, gradient_bytes, is_whole_model)
        if self.limit:
            self._replan_earlier(choice)
            self._make_room(choice.peak)
        invocation = Invocation(choice.plan.pair, {**tensors, **choice.tensors})
        invocation.before_backward = self._before_backward
        outputs = invocation.start()
        self._pending[invocation] = call
        SharedBudget._last_call = weakref.ref(self), allocated_memory()
        return choice, outputs

    def _reserved(self) -> int:
        """What the pending calls cannot give up: their results, and their losses."""
        return (
            self._gradient_bytes
            + self._copied_bytes
            + sum(each.output_bytes + call.choice.sized.room_for_loss for each, call in self._pending.items())
        )

    def _limit_for(self, eager_peak: int) -> int:
        largest = eager_peak + sum(call.choice.sized.eager_peak for call in self._pending.values())
        self._largest = max(self._largest, largest)
        held = sum(each.saved_bytes + each.output_bytes for each in self._pending)
        self.limit = self._budget.in_bytes(self._largest, lambda: free_memory() + held)
        return max(0, self.limit - self._reserved())

    def _replan_earlier(self, latest: Choice) -> None:
        """Their plans did not leave room for the latest call's gradients and results."""
        results = latest.sized.room_for_loss * 3 // 2
        for invocation, call in list(self._pending.items()):
            limit = self.limit - self._reserved() + call.choice.sized.room_for_loss - results
            if call.choice.peak > limit:
                call.choice = self._planner.choose(call.text, invocation.tensors, lambda _: limit)  # noqa: B023
                invocation.switch_to(call.choice.plan.pair, call.choice.tensors)

    def _make_room(self, size: int) -> None:
        """The earliest calls give way first, as their backward passes come last."""
        excess = size + self._reserved() + sum(each.saved_bytes for each in self._pending) - self.limit
        for invocation in list(self._pending):
            if excess > 0:
                excess -= invocation.saved_bytes
                invocation.drop_saved()

    def _before_backward(self, invocation: Invocation) -> None:
        call = self._pending.pop(invocation)
        if self.limit:
            self._make_room(call.choice.peak + invocation.output_bytes)

    def backward_starts(self) -> None:
        """Counts what a loss outside the layer has taken. Paddle runs its ops at once, so no earlier."""
        if SharedBudget._last_call is None or SharedBudget._last_call[0]() is not self:
            return
        taken, SharedBudget._last_call = allocated_memory() - SharedBudget._last_call[1], None
        rooms = [call.choice.sized.room_for_loss for call in self._pending.values() if call.is_whole_model]
        if self._budget.bytes is None or not rooms or taken <= sum(rooms):
            return
        if taken > self.limit:
            raise GraphoptError(
                f"what has run since the fitted layer holds {size_text(taken)}, and the budget is "
                f"{size_text(self.limit)}; compute the loss inside the layer, where it is planned",
                BUDGET_NOT_MET,
            )
        self._make_room(3 * taken)  # with a gradient of each tensor, and of what is made from it
