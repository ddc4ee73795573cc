"""One call of a layer, with nested arguments and results, as a traced program."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.pir import Value
from paddle.static import InputSpec

from graphopt._core.executable import GraphoptError
from graphopt.paddle._files.programs import program_bytes
from graphopt.paddle._run.pairs import SplitPair
from graphopt.paddle._trace.attributes import Attribute, assignments_taken_back
from graphopt.paddle._trace.nests import leaves_of, map_leaves
from graphopt.paddle._trace.outline import (
    auto_cast_state,
    describe_argument,
    generator_states,
    globals_read,
    outline_of,
)
from graphopt.paddle._trace.reads import Reads
from graphopt.paddle._trace.tracing import trace_forward


class _Slot:
    """A placeholder for a tensor in the layer's nested results."""


@dataclass(frozen=True)
class Trace:
    text: str  # the forward program, which fetches the tensors of `results` and then those of `kept`
    results: Any  # with a slot for each tensor
    kept: Mapping[Attribute, Any]  # the same, for what the call leaves in the layer's attributes
    tensors: Mapping[str, Tensor]  # the eager ones that it read, beside its arguments
    follows_data: bool  # its Python read a tensor
    can_be_reused: bool  # it did not, and had no side effects such as counting calls or drawing numbers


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

    def trace(self, forward: Callable[..., Any]) -> Trace:
        returned = []
        kept: dict[Attribute, Any] = {}

        def call(*values: Value) -> list[Value]:
            arguments = _refill(self._arguments, Tensor, values)
            count = len(leaves_of(arguments))
            with assignments_taken_back(self._layer, kept):
                returned.append(forward(*arguments[0], **arguments[1]))
            if len(leaves_of(arguments)) != count:
                raise GraphoptError(
                    "the layer adds to or takes from a list or dict that it is given; return that instead"
                )
            if not _leaves(returned, Value):
                raise GraphoptError(
                    f"the layer returns a {type(returned[0]).__name__}, "
                    "and no tensor in a list, tuple, dict or dataclass"
                )
            return _leaves([returned, kept], Value)

        specs = [InputSpec(t.shape, t.dtype, name, t.stop_gradient) for name, t in self.inputs.items()]
        before, reads = (self.key(), generator_states()), Reads(self.inputs)
        program, traced = trace_forward(self._layer, call, specs, reads=reads)
        tensors = {}
        for name, (tensor, value) in traced.items():
            if value.use_empty():  # what the last call kept, of whatever size, must not make another program
                program.global_block().remove_op(value.get_defining_op())
            else:
                tensors[name] = tensor
        results, kept = map_leaves(
            [returned[0], kept], lambda leaf: _Slot() if isinstance(leaf, Value) else leaf
        )
        is_same = (self.key(), generator_states()) == before and not _leaves(kept, Tensor)
        text = program_bytes(program).decode()
        return Trace(text, results, kept, tensors, reads.count > 0, is_same and reads.count == 0)

    def run(self, pair: SplitPair, trace: Trace) -> Any:
        last_kept = {tensor.name: tensor for attribute in trace.kept for tensor in attribute.tensors()}
        tensors = {name: last_kept.get(name, tensor) for name, tensor in trace.tensors.items()}
        outputs = iter(pair.run(tensors | {name: self.inputs[name] for name in pair.input_names}))
        results = _refill(trace.results, _Slot, outputs)
        for attribute, nest in trace.kept.items():
            computed = [next(outputs) for _ in _leaves(nest, _Slot)]
            attribute.assign(_refill(nest, _Slot, computed), computed)
        return results


def _leaves(nest: Any, kind: type) -> list[Any]:
    return [leaf for leaf in leaves_of(nest) if isinstance(leaf, kind)]


def _refill(nest: Any, kind: type, values: Iterable[Any]) -> Any:
    """`nest` with the next of `values` for each leaf of this kind."""
    rest = iter(values)
    return map_leaves(nest, lambda leaf: next(rest) if isinstance(leaf, kind) else leaf)
