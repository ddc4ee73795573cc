"""Notices writes to the tensors that a backward program will read.

Recomputation reads tensors that eager mode is done with, such as a bias. An op that writes one counts in its
version, and a tensor that is given other memory has another address. Paddle's remaining ways to write count
nowhere, so they are wrapped, from the first call that awaits a backward pass.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.core import DenseTensor

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def _address(tensor: Any) -> int:
    """Of the storage, which views share."""
    if not tensor._is_initialized():
        return 0
    return int(tensor._ptr() if isinstance(tensor, DenseTensor) else tensor.data_ptr() - tensor.offset)


def stamp(tensor: Tensor) -> tuple[int, int]:
    return (address, tensor.inplace_version) if (address := _address(tensor)) else (0, 0)


class Watch:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        install()
        self._stamps = {name: (each, stamp(each)) for name, each in tensors.items() if each._is_initialized()}
        self._watched = {address for _, (address, _) in self._stamps.values()}
        self._written: set[int] = set()
        _watches.add(self)

    def note(self, addresses: set[int]) -> None:
        self._written |= addresses & self._watched

    def changed(self) -> set[str]:
        return {
            name
            for name, (tensor, old) in self._stamps.items()
            if stamp(tensor) != old or old[0] in self._written
        }

    def end(self) -> None:
        self._stamps.clear()
        _watches.discard(self)


def note_writes(tensors: Iterable[Any]) -> None:
    if _watches:
        addresses = {_address(each) for each in tensors if isinstance(each, Tensor | DenseTensor)}
        for watch in list(_watches):
            watch.note(addresses)


def _wrap(owner: type, name: str, written: Callable[..., Iterable[Any]]) -> None:
    own = getattr(owner, name)

    @functools.wraps(own)
    def method(*args: Any, **kwargs: Any) -> Any:
        if _watches:
            note_writes(written(*args, *kwargs.values()))
        return own(*args, **kwargs)

    setattr(owner, name, method)


def _updated(_optimizer: Any, pairs: Any, *_: Any) -> list[Tensor]:
    return [pair[0] for pair in (pairs["params"] if isinstance(pairs, dict) else pairs)]


@functools.cache
def install() -> None:
    for name in ("set_value", "set_tensor", "copy_"):
        _wrap(Tensor, name, lambda tensor, *_: [tensor])
    for name in ("set", "_copy_from"):
        _wrap(DenseTensor, name, lambda tensor, *_: [tensor])
    _wrap(paddle.base.framework.EagerParamBase, "copy_", lambda tensor, *_: [tensor])
    _wrap(paddle.nn.initializer.Initializer, "__call__", lambda _, tensor, *__: [tensor])
    _wrap(paddle.optimizer.Optimizer, "_create_optimization_pass", _updated)
