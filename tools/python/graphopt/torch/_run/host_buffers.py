"""Buffers of exactly the size asked for, in pinned host memory or in files.

PyTorch's pinned allocator rounds each buffer up to a power of two, and takes fresh ones whenever the host is
ahead of the GPU, so it can hold several times what `host_memory` allows.
"""

import abc
import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from graphopt._core.budgets import size_text
from graphopt._core.executable import GraphoptError

_PORTABLE = 1  # cudaHostAllocPortable
_process = ctypes.CDLL(None, use_errno=True)  # PyTorch has loaded CUDA's runtime with its symbols visible
_process.mmap.restype = ctypes.c_void_p
_pools = WeakIdKeyDictionary()  # by storage


class Pool(abc.ABC):
    """A best-fit pool. A freed buffer can be reused at once, as copies of one address run in order."""

    def __init__(self) -> None:
        self._free: list[tuple[int, int]] = []  # sizes and addresses
        self.taken_bytes = 0
        self.sizes: dict[int, int] = {}  # of all its buffers, by address
        self.resident: dict[int, Tensor] = {}  # copies on the device, which are newer than their buffers
        self._process_id = os.getpid()

    def require_own_process(self) -> None:
        """A forked process shares the files with its parent, and cannot use pinned memory."""
        if self._process_id != os.getpid():
            raise GraphoptError(
                "a forked process, such as a DataLoader's worker, cannot use its parent's streamed tensors. "
                "Use the model in the process that called fit, or save it and load it in the child"
            )

    def take(self, size: int) -> Tensor:
        """A uint8 tensor of this size. Its buffer returns to the pool when the last view of it is freed."""
        self.require_own_process()
        buffer = min((each for each in self._free if each[0] >= size), default=None)
        if buffer is None:
            self.release(size)  # or growing batches would pile unused buffers up
            buffer = (size, self._allocate(size))
            self.sizes[buffer[1]] = size
        else:
            self._free.remove(buffer)
        lease = (ctypes.c_char * size).from_address(buffer[1])
        self.taken_bytes += buffer[0]
        weakref.finalize(lease, self._take_back, buffer).atexit = False
        tensor = torch.frombuffer(lease, dtype=torch.uint8)
        _pools[tensor.untyped_storage()] = self
        return tensor

    def whole_buffer(self, address: int) -> Tensor:
        """Whether or not it is taken."""
        tensor = torch.frombuffer(
            (ctypes.c_char * self.sizes[address]).from_address(address), dtype=torch.uint8
        )
        _pools[tensor.untyped_storage()] = self
        return tensor

    def _take_back(self, buffer: tuple[int, int]) -> None:
        self.taken_bytes -= buffer[0]
        self._free.append(buffer)

    def release(self, wanted: float) -> None:
        """Frees unused buffers of about `wanted` bytes in all."""
        while wanted > 0 and self._free:
            size, address = buffer = max(self._free)
            self._free.remove(buffer)
            self._deallocate(size, address)
            del self.sizes[address]
            self.resident.pop(address, None)
            wanted -= size

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.release(float("inf"))

    @abc.abstractmethod
    def _allocate(self, size: int) -> int: ...
    @abc.abstractmethod
    def _deallocate(self, size: int, address: int) -> None: ...


class PinnedPool(Pool):
    def __init__(self, gpu: torch.device) -> None:
        super().__init__()
        self._gpu = gpu

    def _allocate(self, size: int) -> int:
        address = ctypes.c_void_p()
        with torch.cuda.device(self._gpu):
            status = _process.cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE)
        if status != 0 or address.value is None:
            _process.cudaGetLastError()  # or the next kernel would report it
            raise GraphoptError(f"the host cannot pin {size} more bytes (CUDA error {status}); offload less")
        return address.value

    def _deallocate(self, size: int, address: int) -> None:
        torch.cuda.synchronize(self._gpu)
        torch.cuda.check_error(_process.cudaFreeHost(ctypes.c_void_p(address)))


class DiskPool(Pool):
    """Each buffer maps a file that has no name, so no other process opens it, and it ends with this one."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def _allocate(self, size: int) -> int:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        try:
            with tempfile.TemporaryFile(dir=self.folder) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # a write to a mapping cannot report a full disk
                length, start = ctypes.c_size_t(size), ctypes.c_int64(0)
                address = _process.mmap(None, length, access, mmap.MAP_SHARED, file.fileno(), start)
                if address == ctypes.c_void_p(-1).value:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        except OSError as error:
            raise GraphoptError(
                f"disk: {self.folder} cannot take {size_text(size)} more ({error.strerror}), beside "
                f"{size_text(self.taken_bytes)}; make room there, or give another folder"
            ) from None
        return int(address)

    def _deallocate(self, size: int, address: int) -> None:
        _process.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))


def pool_of(tensor: Tensor) -> Pool | None:
    pool: Pool | None = _pools.get(tensor.untyped_storage())
    if pool is not None:
        pool.require_own_process()
    return pool


def drop_pages(tensor: Tensor) -> None:
    """Takes a buffer's pages out of this process's memory if they are in a file."""
    if type(_pools.get(storage := tensor.untyped_storage())) is DiskPool:
        _process.madvise(
            ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED
        )
