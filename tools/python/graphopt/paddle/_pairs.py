"""A split program as a function that takes part in Paddle's eager autograd."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.base import framework
from paddle.static import InputSpec
from paddle.utils import flatten, map_structure, pack_sequence_as

from graphopt._program import GraphoptError, StrPath, rewrite
from graphopt.paddle._modes import flag
from graphopt.paddle._outline import (
    auto_cast_state,
    generator_states,
    globals_read,
    outline_of,
    outline_of_what_is_read,
)
from graphopt.paddle._saving import trace_forward
from graphopt.paddle._training import FILE_ORDER_FLAG, read_program


class _Half:
    """The forward or the backward program. It runs on eager tensors without copying them."""

    def __init__(self, path: Path) -> None:
        self._program = read_program(path)
        self._scope, self._executor = paddle.static.Scope(), paddle.static.Executor()
        ops = self._program.global_block().ops
        self._inputs = [op.result(0) for op in ops if op.name() in ("builtin.parameter", "pd_op.data")]
        self.reads = {value.name for value in self._inputs}
        self.stops_gradients = {value.name for value in self._inputs if value.stop_gradient}
        written = [operand for op in ops if op.name().endswith("_") for operand in op.operands_source()]
        self.may_write = {value.name for value in self._inputs if any(map(value.is_same, written))}
        # Replace fetches by scope variables: the executor would reuse a fetch's buffer in the next run.
        self._results = []
        with framework._dygraph_guard(None), paddle.static.program_guard(self._program):
            for op in [op for op in ops if op.name() == "pd_op.fetch"]:
                value = op.operand_source(0)
                self._results.append(op.attrs()["name"])
                self._program.global_block().remove_op(op)
                # Paddle cannot rename an input, or a constant from `to_tensor`.
                if value.persistable or value.get_defining_op().name() in (
                    "pd_op.data",
                    "pd_op.assign_value_",
                ):
                    value = paddle.assign(value)
                paddle._pir_ops.set_persistable_value(value, f"{self._results[-1]}@result")
                value.persistable = True

    def __call__(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        feed = {}
        for value in self._inputs:
            given = tensors[value.name]
            dense = given.value().get_tensor() if isinstance(given, Tensor) else given
            if value.persistable:
                self._tensor(value.name)._share_data_with(dense)
            else:
                feed[value.name] = dense
        with framework._dygraph_guard(None), flag(FILE_ORDER_FLAG, True):
            self._executor.run(self._program, feed, [], scope=self._scope)
        results = {name: paddle.base.core.DenseTensor() for name in self._results}
        for name, result in results.items():
            if self._tensor(f"{name}@result")._is_initialized():
                result._share_data_with(self._tensor(f"{name}@result"))
            else:
                result.set(np.zeros(0, "uint8"), self._executor.place)
        for name in (*feed, *(f"{name}@result" for name in results)):
            self._tensor(name)._clear()
        return results

    def _tensor(self, name: str) -> Any:
        return self._scope.var(name).get_tensor()


class SplitPair:
    """Call it with the inputs in order, nested in any way, or by name. Make one with `load_split`."""

    def __init__(self, path: StrPath, layer: paddle.nn.Layer) -> None:
        try:
            self._manifest = json.loads(Path(path).read_bytes())
            is_manifest = self._manifest["format"] == "graphopt-split" and self._manifest["version"] == 1
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise GraphoptError(f"{path}: it is not a manifest that `split` wrote: {error!r}") from error
        if not is_manifest or self._manifest["updates"]:
            raise GraphoptError(f"{path}: it must be the manifest of a program without an optimizer")
        self._forward = _Half(Path(path).parent / self._manifest["forward"])
        self._backward = self._manifest["backward"] and _Half(Path(path).parent / self._manifest["backward"])
        tensors = {tensor.name: tensor for tensor in (*layer.parameters(), *layer.buffers())}
        resident = self._names("parameters") + self._names("state")
        if missing := [name for name in resident if name not in tensors]:
            raise GraphoptError(
                f"{path}: the layer has no tensor named {missing[0]!r} ({len(missing)} missing in all)"
            )
        self._resident = {name: tensors[name] for name in resident}
        self._differentiated = {entry["of"] for entry in self._manifest["gradients"]}
        self._layer, self._outline = layer, outline_of_what_is_read(layer)

    def _names(self, key: str) -> list[str]:
        return [entry["name"] for entry in self._manifest[key]]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Returns the outputs in order."""
        names, leaves = self._names("inputs"), flatten(list(args))
        given = dict(zip(names, leaves, strict=False)) | kwargs
        if len(leaves) + len(kwargs) != len(names) or given.keys() != set(names):
            raise GraphoptError(
                f"the program takes {names}, but has {len(leaves)} tensors and {sorted(kwargs)}"
            )
        for entry in self._manifest["inputs"]:
            _require_shape(given[entry["name"]], entry)
        self._require_as_loaded(given)
        return self.run(given)

    def _require_as_loaded(self, given: Mapping[str, Tensor]) -> None:
        """Refuses any change to the layer but freezing, after which autograd just drops that gradient."""
        now = outline_of(self._layer)
        for name, was in self._outline.items():
            if now.get(name) != was and not _has_only_frozen(was, now.get(name, "")):
                raise GraphoptError(
                    f"{name} was {was} when the pair was loaded, but is {now.get(name, 'gone')}; "
                    "export and load it again"
                )
        for name in self._forward.stops_gradients.intersection(given) - self._differentiated:
            if self._backward and paddle.is_grad_enabled() and not given[name].stop_gradient:
                raise GraphoptError(
                    f"{name!r} needs a gradient, but was exported with stop_gradient; detach it"
                )

    def run(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        """Runs the pair on inputs by name, without checking them or the layer."""
        tensors = {**given, **self._resident}
        if not self._backward:
            results = self._forward(tensors)
            return [_eager(results[name]) for name in self._names("outputs")]
        # PyLayer wants a gradient for every tensor argument, so the others are passed in a closure.
        trained = {name: tensor for name, tensor in tensors.items() if name in self._differentiated}
        return list(_Step.apply(self, lambda: tensors, list(trained), *trained.values()))

    def go_forward(self, context: Any, tensors: dict[str, Tensor]) -> list[Tensor]:
        known = tensors | self._forward(tensors)
        context.saved = {name: value for name, value in known.items() if name in self._backward.reads}
        # Save copies of written buffers. A second call may overwrite them without bumping their version.
        rewritten = self._forward.may_write.intersection(context.saved)
        context.saved |= {name: tensors[name].clone() for name in rewritten}
        context.versions = {
            name: context.saved[name].inplace_version for name in context.saved if name in tensors
        }
        outputs = {name: _eager(known[name]) for name in self._names("outputs")}
        # Copy any output that aliases a saved tensor, since the caller may change it in place.
        saved = [value if isinstance(value, Tensor) else Tensor(value) for value in context.saved.values()]
        return [
            tensor.clone() if any(map(tensor._is_shared_buffer_with, saved)) else tensor
            for tensor in outputs.values()
        ]

    def go_back(self, context: Any, gradients: Sequence[Tensor]) -> dict[str, Tensor]:
        for name, version in context.versions.items():
            if context.saved[name].inplace_version != version:
                raise GraphoptError(
                    f"{name!r} was changed in place between the forward and the backward pass"
                )
        of_output = dict(zip(self._names("outputs"), gradients, strict=True))
        seeds = {
            entry["name"]: of_output[entry["of"]].contiguous() for entry in self._manifest["output_gradients"]
        }
        if not seeds and len(gradients) > 1:
            raise GraphoptError("a program that starts from its own loss must have no other output")
        results = self._backward(context.saved | seeds)
        found = {entry["of"]: _eager(results[entry["name"]]) for entry in self._manifest["gradients"]}
        return found if seeds else {name: gradient * gradients[0] for name, gradient in found.items()}


class _Step(PyLayer):
    @staticmethod
    def forward(
        context: Any,
        pair: SplitPair,
        all_tensors: Callable[[], dict[str, Tensor]],
        names: list[str],
        *trained: Tensor,
    ) -> tuple[Tensor, ...]:
        context.pair = pair
        context.wanted = [
            None if tensor.stop_gradient else name for name, tensor in zip(names, trained, strict=True)
        ]
        return tuple(
            pair.go_forward(context, {name: tensor.contiguous() for name, tensor in all_tensors().items()})
        )

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = context.pair.go_back(context, gradients)
        return tuple(name and found[name] for name in context.wanted)


def _has_only_frozen(before: str, after: str) -> bool:
    old, new = before.split(), after.split()
    return len(old) == len(new) and all(
        a == b or (a, b) == ("trained", "frozen") for a, b in zip(old, new, strict=True)
    )


def _eager(dense: Any) -> Tensor:
    tensor = Tensor(dense)
    tensor.stop_gradient = True
    return (
        tensor
        if tensor.place._equals(framework._current_expected_place_())
        else paddle.to_tensor(tensor, place=paddle.get_device())
    )


def _require_shape(tensor: Any, entry: Mapping[str, str]) -> None:
    dims = [dim for dim in entry["type"].partition("[")[2].rstrip("]").split(",") if dim]
    fits = isinstance(tensor, Tensor) and len(dims) == tensor.ndim
    if not fits or any(dim not in ("?", str(size)) for dim, size in zip(dims, tensor.shape, strict=True)):
        raise GraphoptError(
            f"{entry['name']!r} must be a tensor of type {entry['type']}, "
            f"not {getattr(tensor, 'shape', tensor)}"
        )


def load_split(manifest: StrPath, layer: paddle.nn.Layer) -> SplitPair:
    """The programs that `split` wrote, working on the tensors of the layer that was exported."""
    return SplitPair(manifest, layer)


class _Slot:
    """A placeholder for a tensor in the layer's nested results."""


class SplitLayer(paddle.nn.Layer):
    """Runs `layer` as a split pair, with its nested arguments and results. Make one with `split`."""

    def __init__(self, layer: paddle.nn.Layer, passes: str) -> None:
        super().__init__()
        self.layer, self._passes = layer, passes
        self.reports: list[dict[str, Any]] = []
        """One for each time that the layer was traced."""
        self._variants: dict[str, tuple[SplitPair, Any]] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = [list(args), kwargs]
        tensors = [leaf for leaf in flatten(arguments) if isinstance(leaf, Tensor)]
        frozen = [tensor.stop_gradient for tensor in (*tensors, *self.layer.parameters())]
        differentiates = paddle.is_grad_enabled() and not all(frozen)
        outline = map_structure(
            lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf, arguments
        )
        before, generators = self._outline(), generator_states()
        key = repr((outline, frozen, differentiates, before, auto_cast_state()))
        pair, structure = self._variants.get(key) or self._trace(arguments, tensors, differentiates)
        # Cache a trace only if it had no Python side effects, such as counting calls or drawing numbers.
        if key not in self._variants and self._outline() == before and generator_states() == generators:
            self._variants[key] = pair, structure
        given = {f"input_{i}": tensor for i, tensor in enumerate(tensors)}
        outputs = iter(pair.run({name: given[name] for name in pair._names("inputs")}))
        return _refill(structure, _Slot, lambda: next(outputs))

    def _outline(self) -> dict[str, str]:
        return outline_of(self.layer) | globals_read(self.layer)

    def _trace(
        self, arguments: list[Any], tensors: list[Tensor], differentiates: bool
    ) -> tuple[SplitPair, Any]:
        specs = [InputSpec(t.shape, t.dtype, f"input_{i}", t.stop_gradient) for i, t in enumerate(tensors)]

        def call(*values: Any) -> Any:
            rest = iter(values)
            args, kwargs = _refill(arguments, Tensor, lambda: next(rest))
            return self.layer(*args, **kwargs)

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "step.json")
            results = trace_forward(path, self.layer, call, specs)
            middle = f"{self._passes}," if self._passes else ""
            pipeline = f"backward{{train=false}},{middle}split" if differentiates else "split"
            self.reports.append(rewrite(path, path, pipeline))
            pair = SplitPair(path.with_suffix(".manifest.json"), self.layer)
        return pair, _refill(results, paddle.pir.Value, _Slot)


def _refill(structure: Any, kind: type, make: Any) -> Any:
    """`structure` with a new value for each leaf of this kind, in the order of `flatten`."""
    return pack_sequence_as(
        [structure], [make() if isinstance(leaf, kind) else leaf for leaf in flatten([structure])]
    )[0]


def split(layer: paddle.nn.Layer, passes: str = "auto-recompute") -> SplitLayer:
    """A layer that runs `layer` through `backward`, then `passes`, then `split`.

    It is traced at the first call, and again whenever shapes, plain arguments or the layer itself change.
    """
    return SplitLayer(layer, passes)
