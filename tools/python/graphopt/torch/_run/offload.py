"""The ops that offload: copies between a GPU and the host, on streams beside the kernels.

The program's own `wait` ops order the streams. So the allocator may reuse a block as soon as it is
freed, however far the host runs ahead. With `record_stream` it would have to wait for the GPU.
"""

import functools
import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from graphopt.torch._compat.autograd import saved_tensor_hooks
from graphopt.torch._compat.dispatch import unseen
from graphopt.torch._compat.tensors import is_fake
from graphopt.torch._ir.operators import operator
from graphopt.torch._run.host_buffers import PinnedPool, Pool, drop_pages, pool_of

_waits = WeakIdKeyDictionary()  # for each storage on a GPU that is being copied: a function that waits
_homes = WeakIdKeyDictionary()  # for an offloaded storage: the device that it came from

_last_copies: dict[int, torch.cuda.Event] = {}  # by the address of a buffer on the host


class _Link:
    """A stream for each direction. Copies from and to one buffer on the host keep their order."""

    def __init__(self, gpu: torch.device) -> None:
        self._to_host, self._to_device = torch.cuda.Stream(gpu), torch.cuda.Stream(gpu)
        self.pool = PinnedPool(gpu)

    def copy(self, target: Tensor, source: Tensor, overlap: bool) -> None:
        on_gpu, on_host, stream = (
            (source, target, self._to_host) if source.is_cuda else (target, source, self._to_device)
        )
        kernels, address = torch.cuda.current_stream(on_gpu.device), on_host.untyped_storage().data_ptr()
        stream.wait_stream(kernels)
        if address in _last_copies:
            stream.wait_event(_last_copies[address])
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        end = _last_copies[address] = stream.record_event()
        # As a finalizer, it also waits if an exception frees the storage before the program's wait.
        finish = weakref.finalize(on_gpu.untyped_storage(), kernels.wait_event, end)
        finish.atexit = False
        _waits[on_gpu.untyped_storage()] = finish
        if not overlap:
            wait(on_gpu)


_link = functools.cache(_Link)


def finish_copies(on_host: Tensor) -> None:
    """Call it before the host reads or writes a buffer."""
    address = on_host.untyped_storage().data_ptr()
    if (pool := pool_of(on_host)) is not None and address in pool.resident:
        evict(pool, address)
    if (end := _last_copies.pop(address, None)) is not None:
        end.synchronize()


def make_resident(pool: Pool, address: int, device: torch.device) -> None:
    """From now on, `fetch` and `store` use a copy of the buffer on the device."""
    with unseen():
        pool.resident[address] = _fetch_from_host(pool.whole_buffer(address), device, overlap=False)


def evict(pool: Pool, address: int) -> None:
    pool.require_own_process()
    with unseen():
        _transfer(buffer := pool.whole_buffer(address), pool.resident[address], overlap=False)
    drop_pages(buffer)
    del pool.resident[address]


def _whole_storage(tensor: Tensor) -> Tensor:
    """Copies move whole storages, because later views depend on strides and offsets."""
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def _laid_out_like(storage: Tensor, tensor: Tensor) -> Tensor:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@operator("(Tensor tensor) -> Tensor")
def copy(tensor: Tensor) -> Tensor:
    return _laid_out_like(_whole_storage(tensor).clone(), tensor)


@operator("(Tensor tensor, *, bool overlap=False) -> Tensor")
def to_host(tensor: Tensor, *, overlap: bool = False) -> Tensor:
    source = _whole_storage(tensor)
    if tensor.is_cuda and source.numel() > 0 and not is_fake(tensor):
        link = _link(tensor.device)
        target = link.pool.take(source.nbytes).view(source.dtype)
        link.copy(target, source, overlap)
        if saved_tensor_hooks():  # which may read the buffer on the host
            finish_copies(target)
    else:
        target = source.to("cpu", copy=True)
    _homes[target.untyped_storage()] = tensor.device
    return _laid_out_like(target, tensor)


@operator("(Tensor tensor, *, Device device, bool overlap=False) -> Tensor")
def to_device(tensor: Tensor, *, device: torch.device, overlap: bool = False) -> Tensor:
    """Copies back to the original device, or to `device` if a saved-tensor hook has replaced the tensor."""
    source, device = _whole_storage(tensor), _homes.get(tensor.untyped_storage(), device)
    if device.type != "cuda" or is_fake(tensor):
        return _laid_out_like(source.to(device, copy=True), tensor)
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    _link(target.device).copy(target, source, overlap)
    return _laid_out_like(target, tensor)


@operator("(Tensor backing, *, Device device, bool overlap=False) -> Tensor")
def fetch(backing: Tensor, *, device: torch.device, overlap: bool = False) -> Tensor:
    """A copy of a streamed tensor's backing memory."""
    if (resident := _resident_copy(backing)) is None:
        return _fetch_from_host(backing, device, overlap)
    _copy_in_turn(tensor := torch.empty_like(resident), resident, backing)
    return tensor


@operator("(Tensor tensor, Tensor(a!) backing, *, bool overlap=False) -> ()")
def store(tensor: Tensor, backing: Tensor, *, overlap: bool = False) -> None:
    if (resident := _resident_copy(backing)) is not None:
        return _copy_in_turn(resident, tensor, backing)
    _transfer(backing, tensor, overlap)
    return drop_pages(backing)


def _fetch_from_host(backing: Tensor, device: torch.device, overlap: bool) -> Tensor:
    tensor = torch.empty_like(backing, device=device)
    _transfer(tensor, backing, overlap)
    drop_pages(backing)
    return tensor


def _resident_copy(backing: Tensor) -> Tensor | None:
    pool = pool_of(backing)
    if pool is None or (whole := pool.resident.get(backing.untyped_storage().data_ptr())) is None:
        return None
    return _laid_out_like(whole[: backing.untyped_storage().nbytes()].view(backing.dtype), backing)


def _copy_in_turn(target: Tensor, source: Tensor, backing: Tensor) -> None:
    """From or to a resident copy, after any other stream's copy of the same buffer."""
    address = backing.untyped_storage().data_ptr()
    if target.is_cuda and address in _last_copies:
        torch.cuda.current_stream(target.device).wait_event(_last_copies[address])
    target.copy_(source)
    if target.is_cuda:
        _last_copies[address] = torch.cuda.current_stream(target.device).record_event()


def _transfer(target: Tensor, source: Tensor, overlap: bool) -> None:
    if target.device == source.device or is_fake(source):
        target.copy_(source)
    else:
        _link((source if source.is_cuda else target).device).copy(target, source, overlap)


@operator("(Tensor tensor) -> ()")
def wait(tensor: Tensor) -> None:
    if (finish := _waits.pop(tensor.untyped_storage(), None)) is not None:
        finish()


torch.fx.node.has_side_effect(torch.ops.graphopt.wait.default)
# A plan calls these past the dispatcher, so that PyTorch's stream sanitizer sees the copies inside them.
TRANSFERS = {
    getattr(torch.ops.graphopt, each.__name__).default: each
    for each in (to_host, to_device, fetch, store, wait)
}
