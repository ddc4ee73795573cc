"""`load_split`: the programs that `split` wrote, on the tensors of the layer that was exported."""

from collections.abc import Collection, Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle.utils import flatten

from graphopt._core.executable import GraphoptError, StrPath
from graphopt.paddle._files.metadata import by_automatic_name, match_structured_names
from graphopt.paddle._run.outline import outline_of, outline_of_what_is_read
from graphopt.paddle._run.pairs import Invocation, Pair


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
        self._pair = Pair(path)
        resident = self._pair.names("parameters") + self._pair.names("state")
        tensors = {**(others or {}), **_tensors_by_name(layer, self._pair.metadata, resident)}
        if missing := [name for name in resident if name not in tensors]:
            raise GraphoptError(
                f"{path}: the layer has no tensor named {missing[0]!r} ({len(missing)} missing in all)"
            )
        self._resident = {name: tensors[name] for name in resident}
        self.input_names = self._pair.names("inputs")
        self._layer, self._outline = layer, outline_of_what_is_read(layer)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Returns the outputs in order."""
        names, leaves = self.input_names, flatten(list(args))
        given = dict(zip(names, leaves, strict=False)) | kwargs
        if len(leaves) + len(kwargs) != len(names) or given.keys() != set(names):
            raise GraphoptError(
                f"the program takes {names}, but has {len(leaves)} tensors and {sorted(kwargs)}"
            )
        for entry in self._pair.manifest["inputs"]:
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
        for name in self._pair.forward.stops_gradients.intersection(given) - self._pair.differentiated:
            if self._pair.backward and paddle.is_grad_enabled() and not given[name].stop_gradient:
                raise GraphoptError(
                    f"{name!r} needs a gradient, but was exported with stop_gradient; detach it"
                )

    def run(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        """Runs the pair on tensors by name, without checking them or the layer."""
        return Invocation(self._pair, {**self._resident, **given}).start()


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
