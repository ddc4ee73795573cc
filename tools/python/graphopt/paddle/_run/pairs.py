"""A split program as a function that takes part in Paddle's eager autograd."""

import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.base import framework

from graphopt._core.executable import GraphoptError, Report, StrPath, rewrite_text
from graphopt.paddle._files.metadata import read_metadata
from graphopt.paddle._files.programs import read_bytes
from graphopt.paddle._run import backward_passes, barrier
from graphopt.paddle._run.halves import Half, contiguous
from graphopt.paddle._run.memory import bytes_of


class Pair:
    """The forward program, and the backward one if there is any. `path` is their manifest."""

    def __init__(self, path: StrPath) -> None:
        try:
            self.manifest = json.loads(Path(path).read_bytes())
            is_manifest = self.manifest["format"] == "graphopt-split" and self.manifest["version"] == 1
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise GraphoptError(f"{path}: it is not a manifest that `split` wrote: {error!r}") from error
        if not is_manifest or self.manifest["updates"]:
            raise GraphoptError(f"{path}: it must be the manifest of a program without an optimizer")
        forward = read_bytes(Path(path).parent / self.manifest["forward"])
        self.forward, self.metadata = Half(forward), read_metadata(forward)
        backward = self.manifest["backward"]
        content = backward and read_bytes(Path(path).parent / backward)
        self.backward_without = functools.cache(functools.partial(Half, content, self.names("saved")))
        self.backward = backward and self.backward_without(())
        self.differentiated = {entry["of"] for entry in self.manifest["gradients"]}

    def names(self, key: str) -> list[str]:
        return [entry["name"] for entry in self.manifest[key]]


def split_pair(text: str, passes: str) -> tuple[Pair, Report]:
    """`passes` end with `split`."""
    with tempfile.TemporaryDirectory(prefix="graphopt") as folder:
        path = Path(folder, "step.json")
        report = rewrite_text(text, passes, target=path)[1]
        return Pair(path.with_suffix(".manifest.json")), report


class Invocation:
    """One call of a pair, from its forward pass to its backward pass. Autograd's graph keeps it alive.

    It can drop what it has saved. The forward program then runs again, as it did the first time.
    """

    def __init__(self, pair: Pair, tensors: Mapping[str, Tensor]) -> None:
        self._pair, self.tensors = pair, dict(tensors)
        self._saved: dict[str, Any] | None = None
        self._generators = paddle.get_rng_state()
        self.saved_bytes = self.output_bytes = 0
        self.before_backward: Callable[[Invocation], None] = lambda _: None

    def start(self) -> list[Tensor]:
        """Runs the forward program, and returns its outputs in order."""
        pair = self._pair
        barrier.note_writes(self.tensors[name] for name in pair.forward.may_write)
        if not pair.backward:
            results = pair.forward({name: contiguous(each) for name, each in self.tensors.items()})
            return [_eager(results[name]) for name in pair.names("outputs")]
        backward_passes.install()
        trained = {name: tensor for name, tensor in self.tensors.items() if name in pair.differentiated}
        self._leaves = {name for name, tensor in trained.items() if tensor.is_leaf}
        self._wanted = [None if tensor.stop_gradient else name for name, tensor in trained.items()]
        outputs = list(_Step.apply(self, *trained.values()))
        for position, output in enumerate(outputs):
            if not output.stop_gradient:
                output.register_hook(_only_once())
                # A PyLayer ignores what hooks on its own results return, so the caller gets a view.
                outputs[position] = paddle._C_ops.reshape(output, output.shape)
        return outputs

    def drop_saved(self) -> None:
        self._saved, self.saved_bytes = None, 0

    def switch_to(self, pair: Pair, tensors: Mapping[str, Tensor]) -> None:
        """Goes on with another plan of the same step, which may take more inputs."""
        self.drop_saved()
        self._pair = pair
        self.tensors |= tensors

    def go_forward(self, context: Any) -> list[Tensor]:
        tensors = {name: contiguous(each) for name, each in self.tensors.items()}
        written = self._pair.forward.may_write
        self.tensors |= {name: _copy(tensors[name]) for name in written}
        self._watch = barrier.Watch(self.tensors)
        outputs = self._forward(tensors)
        self._types = {name: (tensor.shape, tensor.dtype) for name, tensor in outputs.items()}
        self.output_bytes = bytes_of(outputs.values())
        context.set_materialize_grads(False)
        if seeded := {entry["of"] for entry in self._pair.manifest["output_gradients"]}:
            context.mark_non_differentiable(*(outputs[name] for name in outputs.keys() - seeded))
        return list(outputs.values())

    def _forward(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        pair = self._pair
        known = tensors | pair.forward(tensors)
        self._saved = {name: value for name, value in known.items() if name in pair.backward.reads}
        # Save copies of written buffers, which a second call may overwrite.
        self._saved |= {name: _copy(tensors[name]) for name in pair.forward.may_write & self._saved.keys()}
        # Without its place, Tensor() would bring an offloaded value back to the GPU.
        computed = [
            Tensor(each, each._place()) for each in self._saved.values() if not isinstance(each, Tensor)
        ]
        self.saved_bytes = bytes_of(computed)
        # Copy any output that aliases a saved tensor or an input, since the caller may change it in place.
        others = [*computed, *tensors.values()]
        outputs = {name: _eager(known[name]) for name in pair.names("outputs")}
        return {
            name: tensor.clone() if any(map(tensor._is_shared_buffer_with, others)) else tensor
            for name, tensor in outputs.items()
        }

    def _saved_values(self) -> dict[str, Any]:
        read = self._pair.forward.reads if self._saved is None else self._pair.backward.reads
        for name in self._watch.changed() & read:
            raise GraphoptError(
                f"{name!r} was changed in place between the forward and the backward pass, which reads it; "
                "change it after backward()"
            )
        if self._saved is None:
            generators = paddle.get_rng_state()
            paddle.set_rng_state(self._generators)
            try:
                self._forward({name: contiguous(each) for name, each in self.tensors.items()})
            finally:
                paddle.set_rng_state(generators)
        saved = self._saved or {}
        self.drop_saved()
        self.tensors.clear()
        self._watch.end()
        return saved

    def go_back(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        if paddle.is_grad_enabled():
            raise GraphoptError("the gradients of a rewritten call have no gradients; leave create_graph out")
        self.before_backward(self)
        pair, saved = self._pair, self._saved_values()
        of_output = dict(zip(pair.names("outputs"), gradients, strict=True))
        seeds, unseeded = {}, []
        for entry in pair.manifest["output_gradients"]:
            given = of_output[entry["of"]]
            seeds[entry["name"]] = (
                paddle.zeros(*self._types[entry["of"]]) if given is None else given.contiguous()
            )
            unseeded += [entry["name"]] * (given is None)
        if not seeds and len(gradients) > 1:
            raise GraphoptError("a program that starts from its own loss must have no other output")
        saved |= seeds
        backward = pair.backward_without(tuple(unseeded))
        results = backward(saved)
        found: dict[str, Tensor | None] = {}
        for entry in pair.manifest["gradients"]:
            name, gradient = entry["of"], _eager(results[entry["name"]])
            if not seeds:
                gradient = gradient * gradients[0]
            elif entry["name"] in backward.unreached:  # Paddle takes None only for a leaf
                gradient = None if name in self._leaves else paddle.zeros_like(gradient)
            found[name] = gradient
        return tuple(found[name] if name else None for name in self._wanted)


class _Step(PyLayer):
    @staticmethod
    def forward(context: Any, invocation: Invocation, *_trained: Tensor) -> tuple[Tensor, ...]:
        context.invocation = invocation
        return tuple(invocation.go_forward(context))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with backward_passes.refusal_kept():
            return context.invocation.go_back(gradients)  # type: ignore[no-any-return]


def _only_once() -> Callable[[Tensor], None]:
    """Paddle would crash on a second pass through a PyLayer, whatever `retain_graph` says."""
    passes = itertools.count()

    def hook(_gradient: Tensor) -> None:
        with backward_passes.refusal_kept():
            if next(passes) > 0:
                raise GraphoptError(
                    "the backward pass of a rewritten call cannot run twice; "
                    "add the losses up, and call backward() once"
                )

    return hook


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor._is_initialized() else tensor


def _eager(dense: Any) -> Tensor:
    tensor = Tensor(dense)
    tensor.stop_gradient = True
    return (
        tensor
        if tensor.place._equals(framework._current_expected_place_())
        else paddle.to_tensor(tensor, place=paddle.get_device())
    )
