"""One call of a layer, with nested arguments and results, as a traced program."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.pir import Value
from paddle.static import InputSpec

from graphopt._program import GraphoptError
from graphopt.paddle._nests import leaves_of, map_leaves
from graphopt.paddle._outline import (
    auto_cast_state,
    describe_argument,
    generator_states,
    globals_read,
    outline_of,
)
from graphopt.paddle._pairs import SplitPair
from graphopt.paddle._tracing import trace_forward


class _Slot:
    """A placeholder for a tensor in the layer's nested results."""


@dataclass(frozen=True)
class Trace:
    results: Any  # with a slot for each tensor
    tensors: Mapping[str, Tensor]  # the eager ones that it read, beside its arguments
    can_be_reused: bool  # it had no Python side effects, such as counting calls or drawing numbers
    unset: list[str]  # the attributes that it would have kept computed tensors in


class Call:
    def __init__(self, layer: paddle.nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._layer, self._arguments = layer, [list(args), kwargs]
        tensors = [leaf for leaf in leaves_of(self._arguments) if isinstance(leaf, Tensor)]
        self.inputs = {f"input_{i}": tensor for i, tensor in enumerate(tensors)}
        frozen = [tensor.stop_gradient for tensor in (*tensors, *layer.parameters())]
        self.differentiates = paddle.is_grad_enabled() and not all(frozen)
        shapes = map_leaves(
            self._arguments,
            lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else describe_argument(leaf),
        )
        self.signature = repr((shapes, frozen, self.differentiates, layer.training, auto_cast_state()))

    def key(self) -> str:
        """Calls with one key have one trace."""
        return self.signature + repr(outline_of(self._layer) | globals_read(self._layer))

    def trace(self, path: Path, forward: Callable[..., Any]) -> Trace:
        returned = []

        def call(*values: Value) -> list[Value]:
            rest = iter(values)
            arguments = _refill(self._arguments, Tensor, lambda: next(rest))
            count = len(leaves_of(arguments))
            returned.append(forward(*arguments[0], **arguments[1]))
            if len(leaves_of(arguments)) != count:
                raise GraphoptError(
                    "the layer adds to or takes from a list or dict that it is given; return that instead"
                )
            results = [leaf for leaf in leaves_of(returned) if isinstance(leaf, Value)]
            if not results:
                raise GraphoptError(
                    f"the layer returns a {type(returned[0]).__name__}, "
                    "and no tensor in a list, tuple, dict or dataclass"
                )
            return results

        specs = [InputSpec(t.shape, t.dtype, name, t.stop_gradient) for name, t in self.inputs.items()]
        before = self.key(), generator_states()
        parts = [
            (name, part, _attributes_of(part)) for name, part in self._layer.named_sublayers("layer", True)
        ]
        try:
            tensors = trace_forward(path, self._layer, call, specs)
        finally:
            strays = [stray for each in parts for stray in _take_values_back(*each)]
        return Trace(
            _refill(returned[0], Value, _Slot), tensors, (self.key(), generator_states()) == before, strays
        )

    def run(self, pair: SplitPair, trace: Trace) -> Any:
        outputs = iter(pair.run({name: self.inputs[name] for name in pair.input_names}))
        return _refill(trace.results, _Slot, lambda: next(outputs))


def _attributes_of(part: paddle.nn.Layer) -> dict[str, Any]:
    return {
        name: copy.copy(value) if type(value) in (list, dict) else value for name, value in vars(part).items()
    }


def _take_values_back(path: str, part: paddle.nn.Layer, before: dict[str, Any]) -> list[str]:
    """Undoes the assignment of traced values to attributes, and names them. They would have no data."""
    own = {
        name: value for name, value in vars(part).items() if not name.startswith(("_parameters", "_buffers"))
    }
    names = [name for name, value in own.items() if any(isinstance(leaf, Value) for leaf in leaves_of(value))]
    for name in names:
        del vars(part)[name]
    vars(part).update({name: before[name] for name in names if name in before})
    return [f"{path}.{name}" for name in names]


def _refill(nest: Any, kind: type, make: Callable[[], Any]) -> Any:
    """`nest` with a new value for each leaf of this kind."""
    return map_leaves(nest, lambda leaf: make() if isinstance(leaf, kind) else leaf)
