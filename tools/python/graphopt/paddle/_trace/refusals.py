"""What a program has no op for. It would happen during the trace, ahead of the ops before it, or never."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.autograd import PyLayer
from paddle.base.core import Generator
from paddle.pir import Value

from graphopt._core.executable import GraphoptError
from graphopt.paddle._modes import replaced

_REFUSED = (
    (PyLayer, "apply", "a PyLayer"),
    (Value, "register_hook", "a hook on a tensor"),
    (Generator, "manual_seed", "a new seed"),
    (Generator, "set_state", "a change to a generator"),
    (Generator, "set_state_index", "a change to a generator"),
)


def _refusing(owner: type, name: str, what: str) -> Callable[..., Any]:
    own = getattr(owner, name, None)

    def method(*args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode() and owner is Generator and own:  # as another thread is
            return own(*args, **kwargs)
        raise GraphoptError(f"{what} cannot be traced; call fit on the sublayers that have none")

    return method


@contextmanager
def untraceable_refused() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, what in _REFUSED:
            stack.enter_context(replaced(owner, name, _refusing(owner, name, what)))
        yield
