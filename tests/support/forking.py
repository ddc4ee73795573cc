"""Does work in forked children, so that a crash or a hang costs one item and PyTorch is imported once."""

import contextlib
import gc
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Crash:
    """In place of the result of an item that its child did not survive."""

    text: str


class _Child:
    def __init__(
        self, work: Callable[[Any], Any], items: Sequence[Any], taints: Callable[[Any], bool]
    ) -> None:
        self.items, self.since = deque(items), time.monotonic()
        self.pipe, sending = Pipe(duplex=False)
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            self._serve(work, taints, sending)
        sending.close()

    def _serve(self, work: Callable[[Any], Any], taints: Callable[[Any], bool], pipe: Connection) -> None:
        status = 1
        try:
            os.setpgid(0, 0)  # so that the processes which it starts can be ended with it
            gc.freeze()
            for item in self.items:
                pipe.send(result := work(item))
                if taints(result):
                    break
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def end(self) -> int:
        self.pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def in_children(
    work: Callable[[Item], Result],
    groups: Iterable[Sequence[Item]],
    jobs: int = 1,
    seconds: float = 120,
    taints: Callable[[Result], bool] = lambda result: False,
) -> Iterator[tuple[Item, Result | Crash]]:
    """Each item with its result. A group has one child, or a new one after a result that `taints` it."""
    waiting = deque(group for group in groups if group)
    children: list[_Child] = []
    try:
        while waiting or children:
            while waiting and len(children) < jobs:
                children.append(_Child(work, waiting.popleft(), taints))
            wait([child.pipe for child in children], timeout=1)
            for child in list(children):
                is_ready = child.pipe.poll()
                if not is_ready and time.monotonic() < child.since + seconds:
                    continue
                item, child.since = child.items.popleft(), time.monotonic()
                try:
                    result = child.pipe.recv() if is_ready else Crash(f"no answer in {seconds:g} s")
                except EOFError:
                    result = Crash("")
                if isinstance(result, Crash) or taints(result) or not child.items:
                    children.remove(child)
                    status = child.end()
                    if child.items:
                        waiting.appendleft(list(child.items))
                    if isinstance(result, Crash) and is_ready:
                        cause = signal.Signals(-status).name if status < 0 else f"status {status}"
                        result = Crash(f"the process ended with {cause}")
                yield item, result
    finally:
        for child in children:
            child.end()
