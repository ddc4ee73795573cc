"""Context managers that set one of Paddle's global switches and restore it afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle


@contextmanager
def static_mode() -> Iterator[None]:
    was_dynamic = paddle.in_dynamic_mode()
    paddle.enable_static()
    try:
        yield
    finally:
        if was_dynamic:
            paddle.disable_static()


@contextmanager
def flag(name: str, value: bool) -> Iterator[None]:
    before = paddle.get_flags(name)
    paddle.set_flags({name: value})
    try:
        yield
    finally:
        paddle.set_flags(before)
