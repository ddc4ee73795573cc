"""Converts an op's arguments between FX and graphopt JSON. docs/formats.md gives the encoding."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.tensors import schema
from graphopt.torch._ir.devices import Devices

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


class Argument(NamedTuple):
    name: str
    is_tensor: bool
    has_default: bool
    is_keyword_only: bool


class Signature(NamedTuple):
    """What is needed of a schema, whose every attribute is slow to read."""

    arguments: dict[str, Argument]
    returns: int
    returns_many: bool
    needs_device: bool  # it has no tensor to take its result's from, and the ops that passes add name none


@functools.cache
def signature_of(op: Any) -> Signature:
    arguments = {
        each.name: Argument(
            each.name,
            str(each.type) in ("Tensor", "Optional[Tensor]"),
            each.has_default_value(),
            each.kwarg_only,
        )
        for each in schema(op).arguments
    }
    returns = schema(op).returns
    returns_many = len(returns) > 1 or any(isinstance(result.type, torch.ListType) for result in returns)
    is_factory = (
        not any(each.is_tensor for each in arguments.values()) or str(op) == "graphopt.to_device.default"
    )
    return Signature(arguments, len(returns), returns_many, is_factory and "device" in arguments)


def by_name(node: fx.Node) -> dict[str, Any]:
    """The arguments that a call of an operator gives, in the order of its schema."""
    names = signature_of(node.target).arguments
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return {name: given[name] for name in names if name in given} if node.kwargs else given


def encode_call(node: fx.Node, context: Context) -> tuple[list[fx.Node | None], dict[str, Any]]:
    """The operands and the attributes of a call of an operator."""
    given = by_name(node)
    operands: list[fx.Node | None] = []
    attributes = {}
    for argument in signature_of(node.target).arguments.values():
        value = given.get(argument.name)
        if argument.is_tensor and (value is None or isinstance(value, fx.Node)):
            operands.append(value)
        elif argument.name in given:
            attributes[argument.name] = encode(value, operands, context)
    return operands, attributes


def decode_call(
    target: Any, operands: list[fx.Node | None], attributes: dict[str, Any], context: Context
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments. Keywords come from the schema, as FX writes them into source code."""
    arguments = signature_of(target).arguments
    if strays := attributes.keys() - arguments.keys():
        raise GraphoptError(f"the op takes no argument '{min(strays)}'")
    rest = iter(operands)
    positional: list[Any] = []
    keywords = {}
    for position, argument in enumerate(arguments.values()):
        if argument.name in attributes:
            value = decode(attributes[argument.name], rest, context)
        elif argument.is_tensor:
            value = next(rest, None)
        elif argument.has_default:
            continue
        else:
            raise GraphoptError(f"its argument '{argument.name}' is missing")
        if argument.is_keyword_only or position != len(positional):
            keywords[argument.name] = value
        else:
            positional.append(value)
    if list(rest):
        raise GraphoptError("it has too many operands")
    return tuple(positional), keywords
