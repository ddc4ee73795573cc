"""Tensors that a layer computes and keeps in its attributes, such as an auxiliary loss or an RNN's state.

A trace returns them as further results, and each call assigns those to the attributes.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddle.pir import Value

from graphopt.paddle._modes import replaced
from graphopt.paddle._trace.nests import leaves_of


@dataclass(frozen=True)
class Attribute:
    owner: Layer
    name: str

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves_of(getattr(self.owner, self.name, None)) if isinstance(leaf, Tensor)]

    def assign(self, nest: Any, computed: list[Tensor]) -> None:
        # With the same names after every call, a trace that reads these tensors holds for the next call too.
        for position, tensor in enumerate(computed):
            tensor.name = f"{self.owner.full_name()}.{self.name}.{position}"
        setattr(self.owner, self.name, nest)


@contextmanager
def assignments_taken_back(layer: Layer, kept: dict[Attribute, Any]) -> Iterator[None]:
    """Moves each attribute that is given traced values into `kept`, and restores what it had before."""
    before = {part: _attributes_of(part) for part in layer.sublayers(include_self=True)}
    assign = Layer.__setattr__

    def rebind(part: Layer, name: str, value: Any) -> None:
        if part in before and name in part._buffers and not _is_update(part, name, value):
            vars(part)[name] = value  # hides the buffer, which Paddle would write to in place
        else:
            assign(part, name, value)

    try:
        with replaced(Layer, "__setattr__", rebind):
            yield
    finally:
        for part, attributes in before.items():
            for name, value in list(vars(part).items()):
                if not name.startswith(("_parameters", "_buffers")) and _has_values(value):
                    kept[Attribute(part, name)] = vars(part).pop(name)
                    vars(part).update({name: attributes[name]} if name in attributes else {})


def _is_update(part: Layer, name: str, value: Any) -> bool:
    """Whether writing to the buffer is as good as rebinding it."""
    if not isinstance(value, Value):
        vars(part).pop(name, None)
        return True
    if any(getattr(hook, "name", None) == name for hook in part._forward_pre_hooks.values()):
        return True  # the weight that `weight_norm` or `spectral_norm` makes anew for each call
    old = part._buffers[name]
    is_alike = isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype)
    return is_alike and value.stop_gradient and name not in part._non_persistable_buffer_names_set


def _attributes_of(part: Layer) -> dict[str, Any]:
    return {
        name: copy.copy(value) if type(value) in (list, dict) else value for name, value in vars(part).items()
    }


def _has_values(nest: Any) -> bool:
    return any(isinstance(leaf, Value) for leaf in leaves_of(nest))
