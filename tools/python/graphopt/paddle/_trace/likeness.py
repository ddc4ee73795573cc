"""Makes a traced value answer a layer's Python as a tensor does, so that it takes eager mode's branches.

Paddle's own code has branches for traced values, and goes on seeing them as they are.
"""

import gc
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle import Tensor
from paddle.pir import Value

from graphopt.paddle._modes import replaced_all
from graphopt.paddle._trace.inputs import Inputs
from graphopt.paddle._trace.reads import Reads


def _is_asked_by_the_layer() -> bool:
    return not sys._getframe(2).f_globals.get("__name__", "").startswith(("paddle.", "graphopt."))


def _for_the_layer(own: Callable[[Value], Any], eager: Callable[[Value], Any]) -> property:
    def get(value: Value) -> Any:
        return eager(value) if _is_asked_by_the_layer() else own(value)

    return property(get)


@contextmanager
def values_like_tensors(inputs: Inputs, reads: Reads) -> Iterator[None]:
    traced_shape, traced_size, traced_flag = Value.shape, Value.size, Value.stop_gradient

    def shape(value: Value) -> list[int]:
        """One that depends on data takes a read."""
        known: list[int] = traced_shape.fget(value)
        return list(reads.data_of(value).shape) if -1 in known else known

    def kind(value: Value) -> type:
        tensor = inputs.tensor_of(value)
        return Tensor if tensor is None else type(tensor)

    def set_flag(value: Value, stops: bool) -> None:
        traced_flag.fset(value, stops)
        if _is_asked_by_the_layer() and (tensor := inputs.tensor_of(value)) is not None:
            tensor.stop_gradient = stops

    def attribute(value: Value, name: str) -> Any:
        """One that the script has given to its tensor."""
        own = getattr(inputs.tensor_of(value), "__dict__", {})
        return own[name] if name in own else object.__getattribute__(value, name)

    members = {
        "stop_gradient": property(traced_flag.fget, set_flag),
        "shape": _for_the_layer(traced_shape.fget, shape).setter(traced_shape.fset),
        "size": _for_the_layer(traced_size.fget, lambda value: math.prod(shape(value))),
        "__len__": lambda value: shape(value)[0],
        "__iter__": lambda value: (value[row] for row in range(shape(value)[0])),
        "__getattr__": attribute,
    }
    with _class_property(_for_the_layer(type, kind)), replaced_all(Value, members):
        yield


@contextmanager
def _class_property(answer: property) -> Iterator[None]:
    """`isinstance` asks for `__class__`, which `setattr` on a class takes for that class's own class."""
    (members,) = gc.get_referents(vars(Value))
    members["__class__"] = answer
    Value.__doc__ = Value.__doc__  # any assignment makes Python forget the lookups that it has cached
    try:
        yield
    finally:
        del members["__class__"]
        Value.__doc__ = Value.__doc__
