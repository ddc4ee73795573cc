"""Updates of streamed weights. An update either ends, or leaves its weights marked as half updated.

PyTorch has hooks for the start and the end of `optimizer.step()`, but none for an exception. So an update has
failed if the frame of its call has left the stack before the second hook.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from graphopt.torch._compat.tensors import version_of

_under_way: list["Update"] = []


class Update:
    def __init__(self, optimizer: object, parameters: list[Tensor], frame: FrameType) -> None:
        self.optimizer, self.thread, self._frame = optimizer, threading.get_ident(), frame
        self._parameters, self._writes = parameters, list(map(_count_of_writes, parameters))

    def is_running(self) -> bool:
        is_own = self.thread == threading.get_ident()
        frame = sys._getframe() if is_own else sys._current_frames().get(self.thread)
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        return frame is not None

    def give_up(self) -> None:
        if self._writes == list(map(_count_of_writes, self._parameters)):
            return
        storages = list(filter(None, map(_storage_of, self._parameters)))
        for storage in storages:
            storage.is_half_updated = True
        for step in {storage.step for storage in storages} - {None}:
            step.discard()


def _storage_of(parameter: Tensor) -> Any:
    return vars(parameter).get("streamed_storage")


def _count_of_writes(parameter: Tensor) -> int:
    storage = _storage_of(parameter)
    return int(storage.writes) if storage else version_of(parameter)


def begin(optimizer: object, parameters: list[Tensor], frame: FrameType) -> None:
    """`frame` is that of the call which runs the optimizer's hooks."""
    note_failures()
    if any(map(_storage_of, parameters)):
        _under_way.append(Update(optimizer, [each for each in parameters if each.requires_grad], frame))


def end(optimizer: object) -> bool:
    """Returns whether the optimizer has streamed weights."""
    own = [each for each in _under_way if each.optimizer is optimizer]
    if own:
        _under_way.remove(own[-1])
    return bool(own)


def note_failures() -> None:
    for update in [each for each in _under_way if not each.is_running()]:
        _under_way.remove(update)
        update.give_up()


def is_updating() -> bool:
    return any(each.thread == threading.get_ident() for each in _under_way)


@contextlib.contextmanager
def postponing_ctrl_c() -> Iterator[None]:
    """A script that saves a checkpoint on Ctrl-C then finds whole weights."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    pressed = threading.Event()
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed.is_set():
            signal.raise_signal(signal.SIGINT)
