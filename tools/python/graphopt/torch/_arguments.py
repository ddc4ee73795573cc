"""Converts an op's arguments between FX and graphopt JSON. docs/torch.md gives the encoding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from graphopt._program import GraphoptError
from graphopt.torch._devices import Devices
from graphopt.torch._private import schema

_ENUMS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_MEMBERS = {
    (kind, str(member).removeprefix("torch.")): member
    for kind, enum in _ENUMS.items()
    for member in vars(torch).values()
    if type(member) is enum
}


@dataclass
class Context:
    """Side tables for arguments that JSON can only refer to: devices, and arbitrary Python objects."""

    devices: Devices
    objects: list[Any] = field(default_factory=list)  # what JSON cannot hold


def encode(value: Any, operands: list[fx.Node | None], context: Context) -> Any:
    """JSON for `value`. Its nodes go to `operands`, and what JSON cannot hold to `context`."""
    if isinstance(value, fx.Node):
        operands.append(value)
        return {}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return [encode(item, operands, context) for item in value]
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag], operands, context)}
    if isinstance(value, torch.device):
        return {"device": context.devices.name(value)}
    for kind, enum in _ENUMS.items():
        if isinstance(value, enum):
            return {kind: str(value).removeprefix("torch.")}
    context.objects.append(value)
    return {"object": len(context.objects) - 1}


def decode(value: Any, operands: Iterator[fx.Node | None], context: Context) -> Any:
    if isinstance(value, list):
        return [decode(item, operands, context) for item in value]
    if not isinstance(value, dict):
        return value
    if not value:
        return next(operands)
    ((kind, content),) = value.items()
    if kind == "float":
        return float(content)
    if kind == "complex":
        return complex(*decode(content, operands, context))
    if kind == "device":
        return context.devices.find(content)
    return context.objects[content] if kind == "object" else _MEMBERS[kind, content]


def by_name(node: fx.Node) -> dict[str, Any]:
    """The arguments that a call of an operator gives, in the order of its schema."""
    names = [argument.name for argument in schema(node.target).arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return {name: given[name] for name in names if name in given}


def is_tensor_argument(argument: Any) -> bool:
    return str(argument.type) in ("Tensor", "Optional[Tensor]")


def needs_device(target: Any) -> bool:
    """Whether an op has no tensor from which to take its result's device. The ops that passes add name none."""
    arguments = schema(target).arguments
    is_factory = not any(map(is_tensor_argument, arguments)) or str(target) == "graphopt.to_device.default"
    return is_factory and any(argument.name == "device" for argument in arguments)


def encode_call(node: fx.Node, context: Context) -> tuple[list[fx.Node | None], dict[str, Any]]:
    """The operands and the attributes of a call of an operator."""
    given = by_name(node)
    operands: list[fx.Node | None] = []
    attributes = {}
    for argument in schema(node.target).arguments:
        value = given.get(argument.name)
        if is_tensor_argument(argument) and (value is None or isinstance(value, fx.Node)):
            operands.append(value)
        elif argument.name in given:
            attributes[argument.name] = encode(value, operands, context)
    return operands, attributes


def decode_call(
    target: Any, operands: list[fx.Node | None], attributes: dict[str, Any], context: Context
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments. Keywords come from the schema, as FX writes them into source code."""
    arguments = schema(target).arguments
    if strays := attributes.keys() - {argument.name for argument in arguments}:
        raise GraphoptError(f"it takes no argument '{min(strays)}'")
    rest = iter(operands)
    positional: list[Any] = []
    keywords = {}
    for position, argument in enumerate(arguments):
        if argument.name in attributes:
            value = decode(attributes[argument.name], rest, context)
        elif is_tensor_argument(argument):
            value = next(rest, None)
        elif argument.has_default_value():
            continue
        else:
            raise GraphoptError(f"its argument '{argument.name}' is missing")
        if argument.kwarg_only or position != len(positional):
            keywords[argument.name] = value
        else:
            positional.append(value)
    if list(rest):
        raise GraphoptError("it has too many operands")
    return tuple(positional), keywords
