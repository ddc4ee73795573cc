"""Wraps what `backward` and `grad` call, to check a pass first and to raise refusals as such."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import paddle
from paddle.base import core

from graphopt._core.executable import GraphoptError


class Listener(Protocol):
    def backward_starts(self) -> None: ...


listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()
_refusals: list[GraphoptError] = []


@contextmanager
def refusal_kept() -> Iterator[None]:
    """For Python that autograd calls. Paddle turns an exception from it into an OSError."""
    try:
        yield
    except GraphoptError as error:
        _refusals[:] = [GraphoptError(str(error), error.status, error.details)]
        raise


@contextmanager
def _refusals_raised() -> Iterator[None]:
    _refusals.clear()
    with paddle.set_grad_enabled(paddle.is_grad_enabled()):  # a PyLayer that raises leaves it off
        try:
            yield
        except Exception as error:
            if _refusals:
                raise _refusals.pop() from None
            if "GradNodePyLayer__Step's backward function should return None" in str(error):
                raise GraphoptError(
                    "paddle.grad needs all the parameters and inputs that a rewritten call trains; "
                    "ask for all of them, or call backward()"
                ) from None
            raise


def _wrapped(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def run(*args: Any) -> Any:
        for listener in list(listeners):
            listener.backward_starts()
        with _refusals_raised():
            return own(*args)

    return run


@functools.cache
def install() -> None:
    core.eager.run_backward = _wrapped(core.eager.run_backward)
    core.eager.run_partial_grad = _wrapped(core.eager.run_partial_grad)
