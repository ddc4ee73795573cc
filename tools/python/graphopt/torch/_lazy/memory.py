"""The memory that a step holds outside its plan, and what eager mode would hold."""

import weakref
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._compat.tensors import dense_parts, storage_id
from graphopt.torch._lazy.calls import Meta, Role, event_call, make_meta, meta_of, tensor_call
from graphopt.torch._lazy.tape import Location, Tape

SMALL_BYTES = 4096  # an allocation this small is not planned for, and such a result is never left lazy


class EagerMemory:
    """Follows the lifetimes of the caller's tensors, which only Python knows. A share is of its peak."""

    def __init__(self) -> None:
        self.bytes = self.peak = 0

    def add(self, size: int) -> None:
        self.bytes += size
        if self.bytes > self.peak:
            self.peak = self.bytes

    def pass_through(self, size: int) -> None:
        """So many more bytes have been held for a moment."""
        self.peak = max(self.peak, self.bytes + size)


class HeldMemory:
    """Storages that a sync point has handed over, or that an op has allocated at once, until they are freed.

    The tape gets a call for each allocation and release, so that a plan of the whole step counts them.
    """

    def __init__(self, tape: Tape, device: torch.device, eager: EagerMemory) -> None:
        self._tape, self._device, self._eager = tape, device, eager
        self.bytes = 0
        self.storages: dict[int, tuple[Any, list[int]]] = {}  # by id: a weak reference, and values' numbers
        self._freed: list[int] = []
        self._eager_bytes: dict[int, int] = {}  # by id, for as long as eager mode would hold the storage

    def size_of(self, meta: Meta) -> int:
        return meta.nbytes if meta.device.type == self._device.type else 0

    def holds(self, tensor: Tensor) -> bool:
        return any(storage_id(part) in self.storages for part in dense_parts(tensor))

    def hold(self, tensor: Tensor, number: int | None, eager_bytes: int = 0) -> None:
        """`number` is the value that the tape has for it, if the tape takes it to stay allocated."""
        storage, key, this = tensor.untyped_storage(), storage_id(tensor), weakref.ref(self)
        size = storage.nbytes() if tensor.device.type == self._device.type else 0

        def free(_: Any) -> None:
            if (memory := this()) is not None:
                memory.note_freed(key, size)

        if key not in self.storages:
            self.storages[key] = (weakref.ref(storage, free), [])
            self.bytes += size
            self._eager_bytes[key] = eager_bytes
            self._eager.add(eager_bytes)
        self.storages[key][1].extend([] if number is None else [number])

    def note_freed(self, key: int, size: int) -> None:
        self._freed += self.storages.pop(key)[1]
        self.bytes -= size
        self.note_unused(key)

    def note_unused(self, key: int) -> None:
        """Eager mode would have freed the storage by now."""
        self._eager.add(-self._eager_bytes.pop(key, 0))

    def allocate(self, tensor: Tensor, eager_bytes: int | None = None) -> None:
        """By default, eager mode would have allocated it too."""
        for part in dense_parts(tensor):
            meta = meta_of(part)
            if storage_id(part) not in self.storages:
                size, number = self.size_of(meta), None
                if size > SMALL_BYTES:
                    self.record_releases()
                    number = self._tape.append(tensor_call(Role.ALLOCATION, meta), (), Location())
                self.hold(part, number, size if eager_bytes is None else eager_bytes)

    def size_beside(self, tensors: list[Tensor]) -> int:
        """Of their storages that it does not hold."""
        own = (each for each in tensors if each.device.type == self._device.type and not self.holds(each))
        return sum({storage_id(each): each.untyped_storage().nbytes() for each in own}.values())

    def _record(self, size: int) -> list[int]:
        call = tensor_call(Role.ALLOCATION, make_meta((size,), (1,), 0, torch.uint8, self._device))
        return [self._tape.append(call, (), Location())] if size > SMALL_BYTES else []

    def record_scratch(self, size: int) -> None:
        self._freed += self._record(size)

    def take_over(self, earlier: "HeldMemory") -> None:
        """Counts what an earlier backward pass through the same calls has left allocated."""
        storages = list(filter(None, [ref() for ref, _ in earlier.storages.values()]))
        for storage in storages:
            self.allocate(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        self._record(sum(each.nbytes() for each in storages if each.nbytes() <= SMALL_BYTES))

    def record_releases(self) -> None:
        if self._freed:
            freed, self._freed = self._freed, []
            self._tape.append(event_call(Role.RELEASE), sorted(freed), Location())
