"""Copies that keep a real tensor's data for the ops on a tape, whatever the caller does to the tensor.

PyTorch counts a tensor's writes, but not those through `data` or NumPy. Most snapshots share the tensor's
memory until it is written, so they cost nothing, and show every write.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.torch._deferred._private import FakeTensor, address_of, copy_on_write

SMALL_BYTES = 2**20
_SMALL_WEIGHT_BYTES = 2**16  # less, since a model has many
_LARGE_BYTES = 2**28


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One with no copy can only tell that the data is lost."""

    copy: Tensor | None
    is_shared: bool = False
    checksum: int = 0

    def is_of(self, tensor: Tensor) -> bool:
        """Whether the tensor is still as it was."""
        if is_freed(tensor):
            return False
        if self.copy is None:
            return _checksum_of(tensor) == self.checksum
        return (
            address_of(self.copy) == address_of(tensor)
            if self.is_shared
            else have_same_data(self.copy, tensor)
        )


def _checksum_of(tensor: Tensor) -> int:
    bits = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = bits.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[bits.itemsize])
    return int(bits.sum(dtype=bits.dtype))


def is_freed(tensor: Tensor) -> bool:
    """As FSDP leaves a parameter."""
    return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


def have_same_data(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def take_snapshot(tensor: Tensor, *, is_weight: bool) -> Snapshot | None:
    if isinstance(tensor, FakeTensor) or is_freed(tensor):
        return None
    size, whole = tensor.nbytes, tensor.untyped_storage().nbytes()
    # Kernels for quantized weights take an address, which counts as a write.
    if is_weight and size > SMALL_BYTES and (not tensor.is_floating_point() or tensor.itemsize == 1):
        return None
    # A write would copy all of the storage, which may be a data set.
    if (is_weight or whole <= max(2 * size, _LARGE_BYTES)) and (copy := copy_on_write(tensor)) is not None:
        return Snapshot(copy, is_shared=True)
    if size <= (_SMALL_WEIGHT_BYTES if is_weight else _LARGE_BYTES):
        return Snapshot(tensor.clone())
    return Snapshot(None, checksum=_checksum_of(tensor))
