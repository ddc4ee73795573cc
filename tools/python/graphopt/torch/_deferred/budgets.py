"""A budget on one of PyTorch's devices."""

from dataclasses import dataclass

import torch

from graphopt._core.budgets import Budget, free_host_memory


def budget_bytes(budget: Budget, eager_peak: int, device: torch.device) -> int:
    return budget.in_bytes(eager_peak, lambda: free_memory(device))


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return int(
            min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
        )
    return free_host_memory(device.type)


@dataclass(frozen=True)
class Limit:
    """A budget in bytes, at one moment of a step."""

    most: int
    preferred: int  # leaves room for the gradients of earlier batches, as the first batch had to
    is_free_memory: bool = False  # which kernels' scratch and the allocator need some of too
    may_exceed: bool = False  # if no plan is within it, the one with the lowest peak will do

    def less(self, size: int) -> "Limit":
        """What the device has free already takes account of all that exists."""
        size = 0 if self.is_free_memory else size
        return Limit(self.most - size, self.preferred - size, self.is_free_memory, self.may_exceed)

    def rough_allowance(self, peak: int) -> int:
        """Ample, so that a step which is well within the free memory need not be planned."""
        return peak // 2 + 2**28 if self.is_free_memory else 0
