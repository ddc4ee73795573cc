"""The memory in which a model's streamed tensors rest: pinned host memory, and then the disk.

What the GPU has left beside a step holds resident copies of some of them.
"""

import enum
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphopt._core.budgets import size_text
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError
from graphopt.torch._lazy.calls import Meta
from graphopt.torch._lazy.limits import ModelState, free_memory
from graphopt.torch._run import offload
from graphopt.torch._run.host_buffers import DiskPool, PinnedPool, Pool

_TENSORS_IN_UPDATE = 7  # the least with which its transfers still overlap


class Kind(enum.IntEnum):
    """The first gain most by being resident. A clipped update waits for gradients twice."""

    GRADIENT = 0
    WEIGHT = 1
    STATE = 2
    FROZEN_WEIGHT = 3


class Tiers:
    def __init__(self, state: ModelState, device: torch.device, host_bytes: int, disk: Path | None) -> None:
        self.state, self.device, self.host_bytes = state, device, host_bytes
        self.storages = weakref.WeakSet[Any]()
        self.resident_limit: int | None = None  # unknown until a step has been planned
        self.streams_gradients = True
        self.norm_call: Any = None  # that the script last made on a gradient
        self._pinned, self._disk = PinnedPool(device), DiskPool(disk) if disk else None
        self._pools: list[Pool] = [self._pinned, *filter(None, [self._disk])]
        self._kinds: dict[int, Kind] = {}  # by a buffer's address
        self._settled: Any = None

    def allocate(self, meta: Meta, kind: Kind) -> Tensor:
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
            buffer = pool.take(meta.nbytes)
            self._kinds[buffer.data_ptr()] = kind
            return buffer.view(meta.dtype).as_strided(meta.shape, meta.stride).detach()

    def _buffers(self) -> list[tuple[Kind, int, Pool, int]]:
        """Each with its size and address, in the order in which they become resident."""
        found = [
            (self._kinds[address], size, pool, address)
            for pool in self._pools
            for address, size in pool.sizes.items()
        ]
        return sorted(found, key=lambda each: (each[0], each[2] is self._pinned, -each[1]))

    def bytes_by_place(self) -> dict[str, Counter[Kind]]:
        """A buffer with a resident copy counts as on the device too."""
        places = {place: Counter[Kind]() for place in ("device", "host", "disk")}
        for kind, size, pool, address in self._buffers():
            places["host" if pool is self._pinned else "disk"][kind] += size
            places["device"][kind] += size * (address in pool.resident)
        return places

    def resident_bytes(self) -> int:
        return sum(copy.nbytes for pool in self._pools for copy in pool.resident.values())

    def resident_share(self) -> float:
        """Of the tensors that an update reads."""
        buffers = [each for each in self._buffers() if each[0] is not Kind.FROZEN_WEIGHT]
        resident = sum(size for _, size, pool, address in buffers if address in pool.resident)
        return resident / max(1, sum(size for _, size, _, _ in buffers))

    def make_resident(self) -> None:
        """Call it between steps, when the copies can get segments of their own."""
        if not self.resident_limit or self._settled == self._census():
            return
        buffers = self._buffers()
        largest = max((size for kind, size, _, _ in buffers if kind is Kind.WEIGHT), default=0)
        room = min(
            self.resident_limit - self.resident_bytes(),
            (self.state.room or free_memory)(self.device) - _TENSORS_IN_UPDATE * largest,
        )
        shared = {
            each.backing.data_ptr()
            for each in self.storages
            if each.backing is not None and each.must_stay_current()
        }
        torch.cuda.empty_cache()
        for _, size, pool, address in buffers:
            if size <= room and address not in pool.resident and address not in shared:
                offload.make_resident(pool, address, self.device)
                room -= size
        self._settled = self._census()

    def _census(self) -> list[tuple[int, int]]:
        return [(len(pool.sizes), len(pool.resident)) for pool in self._pools]

    def evict(self) -> bool:
        """Frees the resident copies, and takes half as much next time. False if there is none."""
        if not (size := self.resident_bytes()):
            return False
        for pool in self._pools:
            for address in list(pool.resident):
                offload.evict(pool, address)
        torch.cuda.empty_cache()
        self.resident_limit = size // 2
        return True
