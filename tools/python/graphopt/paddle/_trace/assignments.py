"""Makes `layer.name = value` mean in a trace what it means in eager mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddle.nn import Layer
from paddle.pir import Value

from graphopt.paddle._modes import replaced

_ABSENT = object()


class Assignments:
    """Eager mode makes a tensor a buffer. Paddle's trace would write it into the old buffer in place."""

    def __init__(self) -> None:
        self._before: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}  # by the table and the name

    @contextmanager
    def as_in_eager_mode(self) -> Iterator[None]:
        assign = Layer.__setattr__

        def rebind(layer: Layer, name: str, value: Any) -> None:
            is_result = type(value) is Value and value.get_defining_op().name() != "builtin.parameter"
            if not is_result or isinstance(getattr(type(layer), name, None), property):
                assign(layer, name, value)
            elif name in layer._parameters or name in layer._sub_layers:
                raise TypeError(f"a tensor is assigned to {name!r}, which is a parameter or a sublayer")
            else:
                for table in (vars(layer), layer._buffers):
                    self._before.setdefault((id(table), name), (table, table.get(name, _ABSENT)))
                if name not in layer._buffers:
                    layer._non_persistable_buffer_names_set.add(name)
                vars(layer).pop(name, None)
                layer._buffers[name] = value

        with replaced(Layer, "__setattr__", rebind):
            yield

    def undo(self) -> None:
        for (_, name), (table, value) in self._before.items():
            if value is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = value
