"""Tells whether a module's second call has done what its first did.

It compares what the ops take from outside the call. A kernel that takes addresses shows nothing of its
arguments, so sums over the results are compared too.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graphopt.torch._compat import dispatch
from graphopt.torch._compat.tensors import base_of, dense_parts, is_plain, storage_id, tree_leaves
from graphopt.torch._ir import effects
from graphopt.torch._lazy.inputs import have_same_bits
from graphopt.torch._lazy.memory import HeldMemory
from graphopt.torch._lazy.recorder import Recorder
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tensor import LazyTensor, serials

_SUMS = 251  # a prime, so that a sum follows neither a row nor a column


class Observer:
    def __init__(self, memory: HeldMemory, before_write: Callable[[Any], None]) -> None:
        self._memory, self._before_write, self._thread = memory, before_write, threading.get_ident()
        self.first_storage = next(serials)  # of those that the call makes
        self.numbers: set[Any] = set()  # each op with its scalar arguments, and the earlier storages it reads
        self.reads: list[Tensor] = []
        self.data: dict[Tensor, Tensor] = {}  # what each tensor's `data` was, as that may be assigned
        self.effects = 0  # random draws, and writes to the step's own tensors
        self.sums: list[Tensor] = []

    def __call__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if threading.get_ident() != self._thread:
            return
        numbers = []
        for item in effects.leaves([args, list(kwargs.values())]):
            if type(item) in (int, float):
                numbers.append(repr(item))
            elif type(item) is LazyTensor:
                self.numbers.update(
                    [item.lazy_storage.serial] * (item.lazy_storage.serial < self.first_storage)
                )
            elif isinstance(item, torch.Generator):
                self._before_write(item)
            elif type(item) in (Tensor, nn.Parameter) and not self._memory.holds(item):
                self.reads += filter(is_plain, dense_parts(item))
                self.note_data(base_of(item))
        self.numbers.update([(op, *numbers)] * bool(numbers))
        self.effects += torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        for tensor in effects.written_tensors(op, args, kwargs):
            self.effects += type(tensor) is LazyTensor or self._memory.holds(tensor)
            self._before_write(tensor)

    def note_data(self, tensor: Tensor) -> None:
        if tensor not in self.data and dispatch.has_own_memory(tensor) and is_plain(tensor):
            with dispatch.without_modes():
                self.data[tensor] = tensor.data

    def note_results(self, returned: Any, syncs: SyncPoints) -> None:
        with syncs.suspended():
            for each in tree_leaves(returned):
                has_data = type(each) is LazyTensor or (
                    isinstance(each, Tensor) and dispatch.has_own_memory(each)
                )
                if has_data and each.is_floating_point() and is_plain(each):
                    flat = (syncs.real_tensors([each])[0] if type(each) is LazyTensor else each).flatten()
                    self.sums.append(flat[len(flat) % _SUMS :].view(-1, _SUMS).sum(0))
                    self.sums[-1][: len(flat) % _SUMS] += flat[: len(flat) % _SUMS]

    def agrees_with(self, first: "Observer", rounding: float) -> bool:
        """`rounding` is that of the least precise type in the call. Kernels need not be deterministic."""
        known = set(map(storage_id, (*first.reads, *first.data.values())))
        new = (each for each in self.reads if storage_id(each) not in known)
        return (
            self.numbers <= first.numbers
            and all(
                isinstance(base_of(each), nn.Parameter)  # as FSDP gathers one anew
                or any(have_same_bits(each, other) for other in first.reads)
                for each in new
            )
            and len(self.sums) == len(first.sums)
            and not any(
                (a.float() - b).norm() > max(4 * rounding, 1e-4) * b.float().norm()
                for a, b in zip(self.sums, first.sums, strict=True)
            )
        )

    @contextmanager
    def watching(self, recorder: Recorder) -> Iterator[None]:
        recorder.observers.append(self)
        try:
            yield
        finally:
            recorder.observers.remove(self)
            del self._before_write
