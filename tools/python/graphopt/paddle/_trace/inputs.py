"""The eager tensors that a trace reads. Each becomes an input of the program, wherever it comes from."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
from paddle.pir import Value
from paddle.pir.core import static_op_arg_cast_guard
from paddle.static import Program

from graphopt._core.executable import GraphoptError
from graphopt.paddle._modes import replaced, replaced_all
from graphopt.paddle._run.barrier import stamp
from graphopt.paddle._trace.escapes import PrivateValue

_OF_THE_OBJECT = {"__init__", "__new__", "__hash__", "__repr__", "__str__", "__deepcopy__"}
_OPERAND = PrivateValue()
_OPERANDS: list[Any] = []


@dataclass(frozen=True)
class Input:
    name: str
    tensor: Tensor
    value: Value
    stamp: tuple[int, int]  # when it was first read


class Inputs:
    """Only parameters keep their names, so that a program does not depend on which tensors it is given."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._values: dict[int, Value] = {}  # by the tensor's id, while the trace lasts
        self._by_value: dict[int, Input] = {}
        self._declare_parameter = _global_parameter_recorder.get
        self.by_name: dict[str, Input] = {}

    def tensor_of(self, value: Value) -> Tensor | None:
        found = self._by_value.get(value.hash())
        return found.tensor if found else None

    def value_of(self, tensor: Any) -> Any:
        if not issubclass(type(tensor), Tensor):
            return tensor
        if id(tensor) not in self._values:
            self._declare(tensor)
        return self._values[id(tensor)]

    def _operand(self, given: Any) -> Any:
        """Paddle reads the answer at once, and never releases it. So the answer is always the same object."""
        if type(given) in (list, tuple):
            _OPERANDS[:] = given
            return _OPERANDS
        if not issubclass(type(value := self.value_of(given)), Value):
            return given
        _OPERAND.value_assign(value)
        return _OPERAND

    def _declare(self, tensor: Tensor) -> None:
        here = paddle.pir.get_current_insertion_point()
        is_parameter = isinstance(tensor, EagerParamBase) and tensor.name not in self.by_name
        if is_parameter or not (tensor._is_initialized() or 0 in tensor.shape):  # as an RNN's dropout state
            name, value = tensor.name, self._declare_parameter(self._program, tensor)
        else:
            name = f"input_{len(self.by_name)}"
            paddle.pir.reset_insertion_point_to_start()
            value = paddle._pir_ops.data(name, tensor.shape, tensor.dtype, paddle.base.core.Place())
            value.stop_gradient = tensor.stop_gradient
        paddle.pir.set_insertion_point(here)
        self._values[id(tensor)] = value
        self.by_name[name] = self._by_value[value.hash()] = Input(
            name, tensor, PrivateValue(value), stamp(tensor)
        )

    @contextmanager
    def collected(self) -> Iterator[None]:
        """Every op on an eager tensor is traced meanwhile, so that all reads and writes keep their order."""
        try:
            with (
                replaced(_global_parameter_recorder, "get", lambda _, tensor: self.value_of(tensor)),
                static_op_arg_cast_guard(self._operand),
                replaced_all(Tensor, _traced_methods()),
                replaced_all(Value, _converting_operators()),
            ):
                yield
        finally:
            self._values.clear()
            _OPERANDS.clear()
            _global_parameter_recorder.pop(self._program)


def _converted(operands: tuple[Any, ...]) -> list[Any]:
    return [paddle.pir.core._convert_into_value(each) for each in operands]


def _shared_methods() -> list[str]:
    return [
        name
        for name in vars(Tensor)
        if name not in _OF_THE_OBJECT
        and (name.endswith("__") or not name.startswith("_"))
        and callable(getattr(Tensor, name))
        and (name in vars(Value) or name in ("__index__", "__array__"))
    ]


@functools.cache
def _converting_operators() -> dict[str, Any]:
    """A value's operators take an eager tensor for a number, or refuse it."""

    def converting(own: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: own(*_converted(operands))

    names = [name for name in _shared_methods() if name.endswith("__") and name in vars(Value)]
    names = [name for name in names if not name.endswith(("item__", "bool__", "int__", "float__"))]
    return {name: converting(getattr(Value, name)) for name in names}


@functools.cache
def _traced_methods() -> dict[str, Any]:
    """Other threads, such as a loader's, are still in eager mode."""

    def traced(name: str) -> Callable[..., Any]:
        own = getattr(Tensor, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            if paddle.in_dynamic_mode():
                return own(*args, **kwargs)
            if not hasattr(Value, name):
                raise GraphoptError(
                    f"{name}() cannot be traced; call fit on the sublayers that do not use it"
                )
            return getattr(Value, name)(*_converted(args[:1]), *args[1:], **kwargs)

        return method

    writers = [name for name in vars(Tensor) if name.endswith("_") and not name.startswith("_")]
    writers = [name for name in writers if callable(getattr(Tensor, name))]
    return {name: traced(name) for name in (*_shared_methods(), *writers, "set_value", "backward")}
