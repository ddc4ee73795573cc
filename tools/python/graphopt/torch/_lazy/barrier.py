"""A write barrier: it tells those who watch a real tensor's memory before anything changes that memory.

A write takes one of two routes. It is an op, whichever alias it is given, so each op that writes has a hook
in the dispatcher. Or it uses an address that PyTorch has handed out, so the methods that do that are wrapped
for as long as any memory is watched.
"""

import enum
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol
from unittest import mock

import torch
from torch import Tensor

from graphopt.torch._compat import dispatch
from graphopt.torch._compat.tensors import id_of_storage, storage_id
from graphopt.torch._ir.effects import may_write, written_tensors


class Access(enum.Enum):
    WRITE = enum.auto()
    ADDRESS = enum.auto()  # its holder may write at any time
    RESIZE = enum.auto()
    RESHARD = enum.auto()  # FSDP frees a parameter, and refills it with the same values when it is needed


class Watcher(Protocol):
    def before(self, access: Access, tensor: Tensor | None) -> None:
        """`tensor` is the part of the watched storage that is concerned, or None for all of it."""


_watchers: dict[int, dict[int, weakref.ref[Watcher]]] = {}  # by storage, and then by their own ids
_wrapped_methods = ExitStack()
_lock = threading.RLock()
_hooked_ops: set[Any] = set()


def install() -> None:
    """Hooks the ops that have been registered so far. Later ones write by these, or by an address."""
    for op in set(filter(may_write, dispatch.all_ops())) - _hooked_ops:
        if op.namespace != "graphopt" and op is not torch.ops.aten.detach_.default:
            dispatch.add_write_hook(op, _before_op)
            _hooked_ops.add(op)


def watch(tensor: Tensor, watcher: Watcher) -> None:
    """For as long as the watcher lives."""
    storage, key = storage_id(tensor), id(watcher)
    dispatch.enable_write_hooks(True)
    with _lock:
        if not _watchers:
            _wrap_methods()
        _watchers.setdefault(storage, {})[key] = weakref.ref(watcher, lambda _: unwatch(storage, key))


def unwatch(storage: int, watcher_id: int) -> None:
    with _lock:
        if _watchers.get(storage, {}).pop(watcher_id, None) and not _watchers[storage]:
            del _watchers[storage]
            if not _watchers:
                _wrapped_methods.close()


def is_watching() -> bool:
    return bool(_watchers)


def announce(access: Access, tensor: Tensor, spared: object = None) -> None:
    """Tells all watchers but the one that is `spared`."""
    if _watchers and dispatch.has_own_memory(tensor):
        _tell(storage_id(tensor), access, tensor, spared)


def _tell(storage: int, access: Access, tensor: Tensor | None, spared: object = None) -> None:
    for ref in list(_watchers.get(storage, {}).values()):
        if (watcher := ref()) is not None and watcher is not spared:
            watcher.before(access, tensor)


def _before_op(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not _watchers:
        return dispatch.enable_write_hooks(False)
    for tensor in written_tensors(op, args, kwargs):
        announce(Access.WRITE, tensor)
    return None


def _giving_address(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if dispatch.sees_writes():  # a kernel of a plan writes only what its schema says
            with dispatch.without_torch_functions():
                announce(Access.ADDRESS, tensor)
        return method(tensor, *args, **kwargs)

    return wrapper


_resize, _data = torch.UntypedStorage.resize_, Tensor.data


def _resize_storage(storage: torch.UntypedStorage, size: int) -> Any:
    is_fsdp = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.fsdp")
    if not is_fsdp or size == 0:
        _tell(id_of_storage(storage), Access.RESHARD if is_fsdp else Access.RESIZE, None)
    return _resize(storage, size)


def _get_data(tensor: Tensor) -> Tensor:
    """Another thread's writes show in a tensor's version, unless they go through `data`."""
    dispatch.enable_write_hooks(True)
    return _data.__get__(tensor)


def _wrap_methods() -> None:
    replacements = [
        *(
            (Tensor, name, _giving_address(getattr(Tensor, name)))
            for name in ("numpy", "data_ptr", "__dlpack__")
        ),
        (Tensor, "data", property(_get_data, _data.__set__)),
        (torch.UntypedStorage, "resize_", _resize_storage),
    ]
    for owner, name, replacement in replacements:
        _wrapped_methods.enter_context(mock.patch.object(owner, name, replacement))


class WriteFlag:
    """Notes whether any of some tensors has been written."""

    def __init__(self, *tensors: Tensor) -> None:
        self.is_set = False
        for tensor in tensors:
            watch(tensor, self)

    def before(self, access: Access, tensor: Tensor | None) -> None:
        self.is_set = self.is_set or access is not Access.RESHARD
