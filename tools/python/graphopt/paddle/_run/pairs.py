"""A split program as a function that takes part in Paddle's eager autograd."""

import functools
import itertools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.base import framework
from paddle.utils import flatten

from graphopt._core.executable import GraphoptError, StrPath
from graphopt.paddle._files.metadata import by_automatic_name, match_structured_names, read_metadata
from graphopt.paddle._files.programs import read_bytes
from graphopt.paddle._run.halves import Half
from graphopt.paddle._trace.outline import outline_of, outline_of_what_is_read


class SplitPair:
    """Call it with the inputs in order, nested in any way, or by name. Make one with `load_split`.

    `others` are tensors that the programs read and the layer does not list.
    """

    def __init__(
        self,
        path: StrPath,
        layer: paddle.nn.Layer,
        others: Mapping[str, Tensor] | None = None,
    ) -> None:
        try:
            self._manifest = json.loads(Path(path).read_bytes())
            is_manifest = self._manifest["format"] == "graphopt-split" and self._manifest["version"] == 1
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise GraphoptError(f"{path}: it is not a manifest that `split` wrote: {error!r}") from error
        if not is_manifest or self._manifest["updates"]:
            raise GraphoptError(f"{path}: it must be the manifest of a program without an optimizer")
        forward = read_bytes(Path(path).parent / self._manifest["forward"])
        self._forward = Half(forward)
        backward = self._manifest["backward"]
        content = backward and read_bytes(Path(path).parent / backward)
        self._backward_without = functools.cache(functools.partial(Half, content, self._names("saved")))
        self._backward = backward and self._backward_without(())
        resident = self._names("parameters") + self._names("state")
        tensors = {**(others or {}), **_tensors_by_name(layer, read_metadata(forward), resident)}
        if missing := [name for name in resident if name not in tensors]:
            raise GraphoptError(
                f"{path}: the layer has no tensor named {missing[0]!r} ({len(missing)} missing in all)"
            )
        self._resident = {name: tensors[name] for name in resident}
        self.input_names = self._names("inputs")
        self._differentiated = {entry["of"] for entry in self._manifest["gradients"]}
        self._layer, self._outline = layer, outline_of_what_is_read(layer)

    def _names(self, key: str) -> list[str]:
        return [entry["name"] for entry in self._manifest[key]]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Returns the outputs in order."""
        names, leaves = self.input_names, flatten(list(args))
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
        """Runs the pair on tensors by name, without checking them or the layer."""
        tensors = {**self._resident, **given}
        if not self._backward:
            results = self._forward(tensors)
            return [_eager(results[name]) for name in self._names("outputs")]
        # PyLayer wants a gradient for every tensor argument, so the others are passed in a closure.
        trained = {name: tensor for name, tensor in tensors.items() if name in self._differentiated}
        outputs = list(_Step.apply(self, lambda: tensors, list(trained), *trained.values()))
        for output in outputs:
            if not output.stop_gradient:
                output.register_hook(_only_once())
        return outputs

    def go_forward(self, context: Any, tensors: dict[str, Tensor]) -> list[Tensor]:
        known = tensors | self._forward(tensors)
        context.saved = {name: value for name, value in known.items() if name in self._backward.reads}
        # Save copies of written buffers. A second call may overwrite them without bumping their version.
        rewritten = self._forward.may_write.intersection(context.saved)
        context.saved |= {
            name: tensors[name].clone() for name in rewritten if tensors[name]._is_initialized()
        }
        context.versions = {
            name: context.saved[name].inplace_version for name in context.saved if name in tensors
        }
        outputs = {name: _eager(known[name]) for name in self._names("outputs")}
        # Copy any output that aliases a saved tensor, since the caller may change it in place.
        # Without its place, Tensor() would bring an offloaded value back to the GPU.
        saved = [
            value if isinstance(value, Tensor) else Tensor(value, value._place())
            for value in context.saved.values()
        ]
        for name, tensor in outputs.items():
            outputs[name] = tensor.clone() if any(map(tensor._is_shared_buffer_with, saved)) else tensor
        context.types = {name: (tensor.shape, tensor.dtype) for name, tensor in outputs.items()}
        context.set_materialize_grads(False)
        if seeded := {entry["of"] for entry in self._manifest["output_gradients"]}:
            context.mark_non_differentiable(*(outputs[name] for name in outputs.keys() - seeded))
        return list(outputs.values())

    def go_back(self, context: Any, gradients: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
        for name, version in context.versions.items():
            if context.saved[name].inplace_version != version:
                raise GraphoptError(
                    f"{name!r} was changed in place between the forward and the backward pass"
                )
        of_output = dict(zip(self._names("outputs"), gradients, strict=True))
        seeds, unseeded = {}, []
        for entry in self._manifest["output_gradients"]:
            given = of_output[entry["of"]]
            seeds[entry["name"]] = (
                paddle.zeros(*context.types[entry["of"]]) if given is None else given.contiguous()
            )
            unseeded += [entry["name"]] * (given is None)
        if not seeds and len(gradients) > 1:
            raise GraphoptError("a program that starts from its own loss must have no other output")
        context.saved |= seeds
        backward = self._backward_without(tuple(unseeded))
        results = backward(context.saved)
        found: dict[str, Tensor | None] = {}
        for entry in self._manifest["gradients"]:
            name, gradient = entry["of"], _eager(results[entry["name"]])
            if not seeds:
                gradient = gradient * gradients[0]
            elif entry["name"] in backward.unreached:  # Paddle takes None only for a leaf
                gradient = None if name in context.leaves else paddle.zeros_like(gradient)
            found[name] = gradient
        return found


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
        context.leaves = {name for name, tensor in zip(names, trained, strict=True) if tensor.is_leaf}
        context.wanted = [
            None if tensor.stop_gradient else name for name, tensor in zip(names, trained, strict=True)
        ]
        return tuple(
            pair.go_forward(context, {name: _contiguous(tensor) for name, tensor in all_tensors().items()})
        )

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = context.pair.go_back(context, gradients)
        return tuple(name and found[name] for name in context.wanted)


def _only_once() -> Callable[[Tensor], None]:
    """Paddle would crash on a second pass through a PyLayer, whatever `retain_graph` says."""
    passes = itertools.count()

    def hook(_gradient: Tensor) -> None:
        if next(passes) > 0:
            raise GraphoptError(
                "the backward pass of a rewritten call cannot run twice; "
                "add the losses up, and call backward() once"
            )

    return hook


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor._is_initialized() else tensor


def _tensors_by_name(
    layer: paddle.nn.Layer, metadata: Mapping[str, Any], wanted: Collection[str]
) -> dict[str, Tensor]:
    """By their names in the program."""
    if "structured_names" not in metadata:
        own = {tensor.name: tensor for tensor in (*layer.parameters(), *layer.buffers())}
        return by_automatic_name(layer) | own
    tensors: dict[str, Tensor] = {}
    for name, tensor in match_structured_names(layer, metadata["structured_names"], wanted):
        if tensors.setdefault(name, tensor) is not tensor:
            raise GraphoptError(f"{name!r} was tied in the saved layer, and is not in this one")
    return tensors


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
