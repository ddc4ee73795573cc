"""Context managers that set one of Paddle's global switches and restore it afterwards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle
from paddle.pir import Value
from paddle.pir.core import static_op_arg_cast_guard

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "lt",
    "le",
    "gt",
    "ge",
    "and",
    "or",
)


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


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    return replaced_all(owner, {name: value})


@contextmanager
def replaced_all(owner: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Sets attributes of one of Paddle's classes or modules, which it need not have."""
    before = dict(vars(owner))
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


@contextmanager
def eager_operands(convert: Callable[[Any], Any]) -> Iterator[None]:
    """Lets traced ops take eager tensors, through `convert`. Paddle does that only for functions."""

    def converting(name: str, own: Any) -> Callable[[Any, Any], Any]:
        def operator(a: Any, b: Any) -> Any:
            kinds = [isinstance(each, kind) for kind in (Value, paddle.Tensor) for each in (a, b)]
            is_mixed = any(kinds[:2]) and any(kinds[2:])
            return getattr(convert(a), name)(convert(b)) if is_mixed else own(a, b)

        return operator

    with ExitStack() as stack, static_op_arg_cast_guard(convert):
        for kind in (Value, paddle.Tensor):
            for name in (f"__{operator}__" for operator in _OPERATORS):
                stack.enter_context(replaced(kind, name, converting(name, getattr(kind, name))))
        yield
