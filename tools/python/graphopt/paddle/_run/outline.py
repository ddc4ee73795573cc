"""A layer's attributes as comparable strings, by which a loaded pair says what has changed since."""

import enum
import functools
import inspect
import types
import zlib
from typing import Any

import numpy as np
import paddle

Outline = dict[str, str]
_PLAIN = (bool, int, float, str, bytes, type(None), enum.Enum, np.generic)
_STRUCTURE = {"_parameters", "_buffers", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks"}
_BOOKKEEPING = ("_op_recorder", "_helper", "_built", "_data_format")  # a batch norm rewrites the last
_DEPTH = 3  # enough for a dict in a configuration object


def outline_of(layer: paddle.nn.Layer) -> Outline:
    """Each attribute by its path: modes, settings, hooks, sublayers, and which tensors are trained."""
    return {
        f"{path}.{name}": _describe(value, _DEPTH)
        for path, part in layer.named_sublayers(prefix="layer", include_self=True)
        for name, value in vars(part).items()
        if name not in _BOOKKEEPING
    }


def outline_of_what_is_read(layer: paddle.nn.Layer) -> Outline:
    """Only the attributes that their layer's methods name. So a `Linear` may change its unused mode."""
    read = {
        f"{path}.{name}"
        for path, part in layer.named_sublayers(prefix="layer", include_self=True)
        for name in _names_mentioned(type(part)) | _STRUCTURE
    }
    return {path: text for path, text in outline_of(layer).items() if path in read}


def _names_mentioned(kind: type) -> set[str]:
    return {name for method in _methods(kind) for name in method.__code__.co_names}


def _methods(kind: type) -> list[types.FunctionType]:
    classes = [each for each in kind.__mro__ if each not in paddle.nn.Layer.__mro__]
    methods = [
        inspect.unwrap(member)
        for each in classes
        for name, member in vars(each).items()
        if name != "__init__"
    ]
    return list(filter(inspect.isfunction, methods))


def _describe(value: Any, depth: int) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, paddle.Tensor):
        return f"{'frozen' if value.stop_gradient else 'trained'} {value.name} {value.dtype} {value.shape}"
    if isinstance(value, np.ndarray):
        return f"an array {value.shape} with the checksum {zlib.crc32(value.tobytes())}"
    if isinstance(value, paddle.nn.Layer):
        return str(value.full_name())
    if isinstance(value, types.FunctionType | types.MethodType | types.ModuleType | type):
        return str(value.__name__)
    if depth == 0:
        return type(value).__name__
    if isinstance(value, functools.partial):
        return f"partial{_describe([value.func, value.args, value.keywords], depth)}"
    if isinstance(value, set | frozenset):
        return str(sorted(_describe(item, depth - 1) for item in value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(_describe(item, depth - 1) for item in value)}]"
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    inside = ", ".join(f"{key}: {_describe(item, depth - 1)}" for key, item in members.items())
    return f"{type(value).__name__}({inside})"
