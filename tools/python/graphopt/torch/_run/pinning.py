"""Pinned host memory of exactly the size asked for.

PyTorch's pinned allocator rounds each buffer up to a power of two, and takes fresh ones whenever the host is
ahead of the GPU, so it can hold several times what `host_memory` allows.
"""

import ctypes
import weakref

import torch
from torch import Tensor

from graphopt._core.executable import GraphoptError

_PORTABLE = 1  # cudaHostAllocPortable


class PinnedPool:
    """A best-fit pool for one stream. Its copies run in order, so a freed buffer can be reused at once."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._runtime = ctypes.CDLL(None)  # PyTorch has loaded CUDA's runtime with its symbols visible
        self._free: list[tuple[int, int]] = []  # sizes and addresses

    def take(self, size: int) -> Tensor:
        """A uint8 tensor of this size. Its buffer returns to the pool when the last view of it is freed."""
        buffer = min((each for each in self._free if each[0] >= size), default=None)
        if buffer is None:
            self._release(size)
            buffer = (size, self._allocate(size))
        else:
            self._free.remove(buffer)
        lease = (ctypes.c_char * size).from_address(buffer[1])
        weakref.finalize(lease, self._free.append, buffer)
        return torch.frombuffer(lease, dtype=torch.uint8)

    def _release(self, wanted: int) -> None:
        """Frees unused buffers of about `wanted` bytes in all, or growing batches would pile them up."""
        while wanted > 0 and self._free:
            size, address = buffer = max(self._free)
            self._free.remove(buffer)
            self._stream.synchronize()
            torch.cuda.check_error(self._runtime.cudaFreeHost(ctypes.c_void_p(address)))
            wanted -= size

    def _allocate(self, size: int) -> int:
        address = ctypes.c_void_p()
        with torch.cuda.device(self._stream.device):
            status = self._runtime.cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE)
        if status != 0 or address.value is None:
            self._runtime.cudaGetLastError()  # or the next kernel would report it
            raise GraphoptError(f"the host cannot pin {size} more bytes (CUDA error {status}); offload less")
        return address.value
