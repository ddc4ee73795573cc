"""What a program's file says of the layer and the optimizer that were saved.

It lies under a top-level key, which Paddle ignores and passes keep.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor

from graphopt._core.executable import GraphoptError

_KEY = "graphopt"


def add_metadata(path: Path, layer: paddle.nn.Layer, **more: Any) -> None:
    names = {key: tensor.name for key, tensor in _by_structured_name(layer).items()}
    content = {_KEY: {"structured_names": names, **more}}
    added = json.dumps(content, separators=(",", ":"), sort_keys=True, ensure_ascii=False)[1:-1]
    # Among the sorted keys, as Paddle and the executable write them.
    path.write_bytes(path.read_bytes().replace(b',"program":', f',{added},"program":'.encode(), 1))


def read_metadata(content: bytes) -> dict[str, Any]:
    """Empty for a file that Paddle or an earlier release saved."""
    return dict(json.loads(content).get(_KEY, {})) if f'"{_KEY}"'.encode() in content else {}


def _by_structured_name(layer: paddle.nn.Layer) -> dict[str, Tensor]:
    """As `state_dict` gives them, but with the buffers that are not persistable."""
    inner = layer._layers if isinstance(layer, paddle.DataParallel) else layer
    return dict(inner.to_static_state_dict(use_hook=False))


def match_structured_names(
    layer: paddle.nn.Layer, saved: Mapping[str, str], wanted: Collection[str]
) -> list[tuple[str, Tensor]]:
    """Each `wanted` name in the program that the saved layer had, with this layer's tensor for it."""
    tensors = _by_structured_name(layer)
    parameters = {id(tensor) for tensor in layer.parameters()}
    if missing := [key for key, name in saved.items() if name in wanted and key not in tensors]:
        raise GraphoptError(f"the saved layer had {missing[0]!r}, and this one has not")
    if added := [key for key, tensor in tensors.items() if id(tensor) in parameters and key not in saved]:
        raise GraphoptError(f"this layer has {added[0]!r}, and the saved one had not")
    keys = [key for key, name in saved.items() if name in wanted]
    first_keys: dict[int, str] = {}
    for key in keys:
        if saved[first := first_keys.setdefault(id(tensors[key]), key)] != saved[key]:
            raise GraphoptError(f"{first!r} and {key!r} are one tensor, but were two in the saved layer")
    return [(saved[key], tensors[key]) for key in first_keys.values()]


def by_automatic_name(layer: paddle.nn.Layer) -> dict[str, Tensor]:
    """`paddle.jit.load` renames an export's tensors, so those are found by their names in the file."""
    in_files = {
        id(getattr(part, attribute)): name
        for part in layer.sublayers(include_self=True)
        for name, attribute in getattr(part, "_persistable_var_name_dict", {}).items()
    }
    tensors = (*layer.parameters(), *layer.buffers())
    return {in_files.get(id(tensor), tensor.name): tensor for tensor in tensors}
