"""The memory in which a model's streamed tensors rest: pinned host memory, and then the disk."""

from pathlib import Path

import torch
from torch import Tensor

from graphopt._core.budgets import size_text
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError
from graphopt.torch._lazy.calls import Meta
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._run.host_buffers import DiskPool, PinnedPool, Pool


class Tiers:
    def __init__(self, state: ModelState, device: torch.device, host_bytes: int, disk: Path | None) -> None:
        self.state, self.host_bytes = state, host_bytes
        self._pinned, self._disk = PinnedPool(device), DiskPool(disk) if disk else None

    def taken_bytes(self) -> tuple[int, int]:
        """On the host, and on the disk."""
        return self._pinned.taken_bytes, self._disk.taken_bytes if self._disk else 0

    def allocate(self, meta: Meta) -> Tensor:
        """A tensor on the CPU, with that type and layout."""
        pool: Pool | None = (
            self._pinned if self._pinned.taken_bytes + meta.nbytes <= self.host_bytes else self._disk
        )
        if pool is None:
            raise GraphoptError(
                f"the host is out of memory: streamed weights, gradients and optimizer state take "
                f"{size_text(self._pinned.taken_bytes)} of its {size_text(self.host_bytes)}, and need "
                f"{size_text(meta.nbytes)} more. Give a larger host_memory=, or disk=",
                BUDGET_NOT_MET,
            )
        with torch.inference_mode(False):
            return pool.take(meta.nbytes).view(meta.dtype).as_strided(meta.shape, meta.stride).detach()
