"""A fitted model's budget, and what that comes to in bytes at each moment of a step."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._core.budgets import Budget, free_host_memory, size_text
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError
from graphopt._core.reports import FitReport
from graphopt.torch._compat.allocator import split_segments
from graphopt.torch._compat.modules import parameters_of, parts_of
from graphopt.torch._compat.tensors import is_plain
from graphopt.torch._lazy.memory import EagerMemory
from graphopt.torch._lazy.planner import Limit, Plan, Planner

_TENSORS_IN_UPDATE = (
    10  # a weight, its gradient and Adam's two moments, their new values, and two on the link
)
_HOST_SHARE = 0.75  # of the host's free memory


class OutOfMemoryError(GraphoptError, torch.OutOfMemoryError):
    """A step cannot fit. Its message starts as PyTorch's own does, by which batch-size finders know it."""


class ModelState:
    """What lasts from step to step of a fitted model."""

    def __init__(self, budget: Budget, planner: Planner, model: nn.Module | None, is_quiet: bool) -> None:
        self.budget, self.planner, self.is_quiet = budget, planner, is_quiet
        self.model = (lambda: None) if model is None else weakref.ref(model)
        self.traces: Any = None  # of its blocks
        self.tiers: Any = None  # in which its streamed tensors rest, if it has any
        self.at_first_step: Callable[[nn.Module, ModelState], None] | None = None
        self.update_plans: list[Plan] = []  # of the last update on streamed tensors
        self.may_use_host = False  # if nothing else fits
        self.room: Callable[[torch.device], int] | None = None  # what `device_memory` leaves free now
        self.largest_peak = 0  # of its steps with a backward pass, in eager mode
        self.report: FitReport | None = None  # of the step with that peak
        self.hooks_free_gradients = False  # as an optimizer's do; steps have fitted only on that assumption

    def make_room(self, device: torch.device) -> bool:
        """After a refusal. Returns whether a plan may now be found."""
        if self.tiers is not None and self.tiers.evict():
            return True
        if not self.may_use_host or device.type != "cuda":
            return False
        self.may_use_host = False
        self.planner.allow_offloading(default_host_bytes())
        return True

    def gradient_bytes(self) -> int:
        model = self.model()
        gradients = () if model is None else (parameter.grad for parameter in parameters_of(parts_of(model)))
        return sum(each.nbytes for each in gradients if type(each) is Tensor and is_plain(each))


def default_host_bytes() -> int:
    return int(_HOST_SHARE * free_host_memory("cpu"))


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_memory(device.type)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return int(min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device))


def _fragmented_bytes(device: torch.device, size: int) -> int:
    """The free bytes, in segments that the allocator cannot give back, that hold no block of this size."""
    segments = split_segments() if device.type == "cuda" else ()
    return sum(
        block["size"] % size
        for segment in segments
        if segment["device"] == device.index
        for block in segment["blocks"]
        if block["state"] == "inactive"
    )


class StepBudget:
    def __init__(self, state: ModelState, device: torch.device) -> None:
        self.members = [state]  # the models that the step has calls of; the largest of their budgets holds
        self.device, self.eager = device, EagerMemory()
        self.has_calls = self.has_backward = False
        self.largest_store = 0  # bytes of the largest streamed tensor that it writes
        self.earlier_gradients = 0  # bytes of them, from batches that the step accumulates on

    def _budget(self) -> tuple[Budget, int]:
        """With its size in bytes, or 0 for the free memory."""
        peak = max(self.eager.peak, *(member.largest_peak for member in self.members))
        budgets = [member.budget for member in self.members]
        given = [(each, each.in_bytes(peak, int)) for each in budgets if not each.is_free_memory()]
        return max(given, key=lambda pair: pair[1], default=(budgets[0], 0))

    def limit(self, devices: Sequence[torch.device], *, is_last: bool, held: int = 0) -> Limit:
        """`held` is what the step has allocated already, on its own device."""
        budget, size = self._budget()
        is_a_read = not self.has_calls and not self.has_backward  # of an earlier step's result
        room = self.members[0].room
        if is_a_read and self.largest_store:
            return self._limit_of_update(devices)
        if budget.is_free_memory():
            if room and self.device.type == "cpu":
                return Limit((room(self.device),), may_exceed=is_a_read)
            sizes = tuple((room or free_memory)(each) + held * (each == self.device) for each in devices)
            return Limit(sizes, is_free_memory=True, may_exceed=is_a_read)
        if budget.share is None:
            return Limit((size,), spare=self.earlier_gradients * self.has_calls, may_exceed=is_a_read)
        # A share is not known in bytes until a step with a backward pass has been seen whole.
        is_known = budget.share > 0 and is_last and self.has_backward
        if is_last and not self.has_backward:
            reports = [member.report.peak_after for member in self.members if member.report]
            size = max(size, *reports) if reports else 2 * self.eager.peak
        return Limit((size,), spare=self.earlier_gradients, may_exceed=not is_known)

    def _limit_of_update(self, devices: Sequence[torch.device]) -> Limit:
        """An update waits for the link however much memory it has, and must not run out of it halfway."""
        room = self.members[0].room or free_memory
        sizes = tuple(room(each) - _fragmented_bytes(each, self.largest_store) for each in devices)
        spare = max(0, sizes[0] - _TENSORS_IN_UPDATE * self.largest_store)
        return Limit(sizes, is_free_memory=self.device.type == "cuda", spare=spare)

    def size(self, *, is_last: bool = False) -> int:
        return self.limit([self.device], is_last=is_last).sizes[0]

    def usable_bytes(self) -> int:
        """Of its GPU, with what is allocated already."""
        return int(
            (self.members[0].room or free_memory)(self.device) + torch.cuda.memory_allocated(self.device)
        )

    def negligible_size(self) -> int:
        """It fits in what a plan leaves for kernels' scratch. A share may not be known yet."""
        return max(self.size() // 16, 2**20 * (self._budget()[0].share is not None))

    def refusal(self, lowest: int, cause: str) -> OutOfMemoryError:
        is_update = self.largest_store > 0 and not self.has_calls
        budget = Budget.parse(None) if is_update else self._budget()[0]  # no budget holds for an update
        given = "the free memory" if budget.is_free_memory() else f"the budget of {budget.text}"
        given += "" if budget.text.endswith("B") else f" ({size_text(self.size())})"
        planner = self.members[0].planner
        lacks_disk = self.device.type == "cpu" and bool(self.members[0].room) and not self.members[0].tiers
        remedies = {
            f"a budget of {size_text(lowest * 1.1)}": not budget.is_free_memory(),
            "an optimizer with fused=True, or a larger device_memory": is_update,
            "disk=, which streaming on a CPU needs": lacks_disk,
            "a smaller batch with gradient accumulation": not is_update,
            "host_memory=": self.device.type == "cuda" and not planner.may_offload() and not is_update,
            "exact=False": not planner.may_round and not is_update,
        }
        return OutOfMemoryError(
            f"{self.device.type.upper()} out of memory. No plan was found within {given}. "
            f"The lowest peak found is {size_text(lowest)}, {cause}. "
            f"Try {', or '.join(remedy for remedy, applies in remedies.items() if applies)}",
            BUDGET_NOT_MET,
            {"status": BUDGET_NOT_MET, "lowest_peak_bytes": lowest, "cause": cause},
        )
