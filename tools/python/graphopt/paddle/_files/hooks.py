"""Finds gradient hooks, which Paddle keeps in C++ and does not list."""

import inspect
import sys
from types import FrameType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor


class _Stop(Exception):
    """Ends the backward pass before it accumulates anything."""


def has_gradient_hook(parameter: Tensor) -> bool:
    """Adds a last hook, and starts a backward pass that ends as soon as it enters any hook in Python.

    So no such hook runs, and `.grad` stays as it is. One in C++ shows by the gradient that it passes on.
    """
    received: list[Tensor] = []

    def last(gradient: Tensor) -> None:
        received.append(gradient)
        raise _Stop

    def stop_at_other_hooks(frame: FrameType, *_: Any) -> None:
        if frame.f_code is not last.__code__ and frame.f_back is caller:
            raise _Stop

    run_backward = inspect.unwrap(paddle.base.core.eager.run_backward)  # which `fit` may have wrapped
    number, caller, tracer = parameter._register_grad_hook(last), sys._getframe(), sys.gettrace()
    try:
        if number == 0:  # hooks are numbered, so there has never been another
            return False
        seed = (
            paddle.linspace(-1e4, 1e4, int(parameter.size)).reshape(parameter.shape).astype(parameter.dtype)
        )
        try:
            sys.settrace(stop_at_other_hooks)
            run_backward([parameter], [seed], False, None)
        except (OSError, RuntimeError, _Stop):  # Paddle wraps what a hook raises
            pass
        finally:
            sys.settrace(tracer)
        return not received or not np.array_equal(received[0].numpy(), seed.numpy())
    finally:
        parameter._remove_grad_hook(number)
