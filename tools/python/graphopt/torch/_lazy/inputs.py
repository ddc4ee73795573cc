"""The real tensors that recorded ops read. Each must stay as it was when those ops were recorded."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.dispatch import (
    detach_with_version,
    has_own_memory,
    plain_dispatch,
    without_write_hooks,
)
from graphopt.torch._compat.tensors import base_of, real_tensors, storage_id, version_of
from graphopt.torch._lazy import barrier
from graphopt.torch._lazy.barrier import Access
from graphopt.torch._lazy.calls import copy_with_strides, meta_of
from graphopt.torch._run.host_buffers import pool_of
from graphopt.torch._run.offload import finish_copies


class Unavailable(GraphoptError):
    """An input no longer has the data that it had when an op on it was recorded."""


class Reader(Protocol):
    """The step that reads an input."""

    def count_copy(self, copy: Tensor) -> None: ...
    def before_reshard(self) -> None: ...


class Input:
    """It shares the caller's memory until the write barrier announces a change, and then takes a copy."""

    __slots__ = (
        "__weakref__",
        "_base",
        "_data",
        "_is_sharded",
        "_stream",
        "_version",
        "is_copy",
        "reader",
        "scope",
    )

    def __init__(self, tensor: Tensor, reader: Callable[[], Reader | None], scope: str) -> None:
        self._data, self.reader, self.scope = detach_with_version(tensor), reader, scope
        # A version shows the writes of other threads, which the barrier does not see.
        self._version: int | None = version_of(tensor)
        self._base = weakref.ref(base_of(tensor))
        self._stream: Any = None
        self.is_copy = self._is_sharded = False
        if not has_own_memory(tensor):  # it is fake
            return
        barrier.watch(tensor, self)
        if tensor.is_cuda:
            self._stream = torch.cuda.current_stream(tensor.device)
            tensor.record_stream(self._stream)  # the caller does not know how late it is read
        elif may_change_unseen(tensor):
            self._copy()

    def before(self, access: Access, tensor: Tensor | None) -> None:
        if access is Access.RESHARD:
            if (reader := self.reader()) is not None:
                reader.before_reshard()
            self._is_sharded, self._version = True, None
        elif self._is_sharded or self._has_changed():
            return
        elif access is not Access.WRITE or tensor is None or _overlap(tensor, self._data):
            self._copy()
        else:
            self._version = None  # views share one version

    def _copy(self) -> None:
        barrier.unwatch(storage_id(self._data), id(self))
        data, stream = self._data, self._stream
        finish_copies(data)
        with real_tensors(), plain_dispatch(), without_write_hooks(), torch.cuda.stream(stream):
            is_scattered = meta_of(data).nbytes > 2 * data.nbytes
            self._data = data.clone() if is_scattered else copy_with_strides(data)
        if stream is not None and stream != (writers := torch.cuda.current_stream(data.device)):
            writers.wait_stream(stream)
        self._version, self.is_copy = None, True
        if (reader := self.reader()) is not None:
            reader.count_copy(self._data)

    def _has_changed(self) -> bool:
        if self._version is None or version_of(self._data) == self._version:
            return False
        base = self._base()  # after an assignment to its `data`, its version is of other memory
        return base is None or storage_id(base) == storage_id(self._data)

    def is_left_by(self, tensor: Tensor) -> bool:
        """Whether the tensor that it was made for has been given other memory, as by assigning `data`."""
        return not self.is_copy and storage_id(self._data) != storage_id(tensor)

    def stands_for(self, tensor: Tensor) -> bool:
        """Whether it has the present contents of a tensor with the same place in memory as its own."""
        if not self.is_copy:
            return not self._has_changed()
        return may_change_unseen(tensor) and have_same_bits(self._data, tensor)

    def data(self) -> Tensor:
        data = self._data
        if self._has_changed():
            problem = "was changed in place by another thread; change it after the backward pass"
        elif self._is_sharded and data.untyped_storage().nbytes() == 0:
            problem = (
                "was freed by FSDP; read large results before the backward pass, and give the root "
                "reshard_after_forward=False"
            )
        else:
            return data
        raise Unavailable(f"a {list(data.shape)} tensor that {self.scope or 'the model'} reads {problem}")


def have_same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    bits = (
        each.detach().as_strided((*each.shape, 1), (*each.stride(), 1)).view(torch.uint8) for each in (a, b)
    )
    return bool(torch.equal(*bits))


def _overlap(a: Tensor, b: Tensor) -> bool:
    """An empty tensor is resized by the op that writes it."""
    first, second = (int(each.storage_offset() * each.itemsize) for each in (a, b))
    return not a.numel() or (first < second + meta_of(b).nbytes and second < first + meta_of(a).nbytes)


_is_from_checkpoint = WeakIdKeyDictionary()  # by storage


def may_change_unseen(tensor: Tensor) -> bool:
    """Whether NumPy or another process has its memory. A weight that is mapped from a checkpoint is safe."""
    storage = tensor.untyped_storage()
    if storage.resizable() or tensor.device.type != "cpu" or pool_of(tensor):
        return False
    if isinstance(base_of(tensor), nn.Parameter) and storage not in _is_from_checkpoint:
        _is_from_checkpoint[storage] = _is_in_private_mapping_of_file(storage.data_ptr())
    return not _is_from_checkpoint.get(storage)


def _is_in_private_mapping_of_file(address: int) -> bool:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return inode != "0" and permissions.endswith("p")
    return False
