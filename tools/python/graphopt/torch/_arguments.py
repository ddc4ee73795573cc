"""The arguments of an op, between FX and graphopt JSON. docs/torch.md gives the spelling."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from graphopt._program import GraphoptError

_ENUMS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_MEMBERS = {
    (kind, str(member).removeprefix("torch.")): member
    for kind, enum in _ENUMS.items()
    for member in vars(torch).values()
    if type(member) is enum
}


def encode(value: Any, operands: list[fx.Node | None], objects: list[Any]) -> Any:
    """JSON for `value`. Its nodes go to `operands`, and what JSON cannot hold to `objects`."""
    if isinstance(value, fx.Node):
        operands.append(value)
        return {}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return [encode(item, operands, objects) for item in value]
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag], operands, objects)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    for kind, enum in _ENUMS.items():
        if isinstance(value, enum):
            return {kind: str(value).removeprefix("torch.")}
    objects.append(value)
    return {"object": len(objects) - 1}


def decode(value: Any, operands: Iterator[fx.Node | None], objects: list[Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, operands, objects) for item in value]
    if not isinstance(value, dict):
        return value
    if not value:
        return next(operands)
    ((kind, content),) = value.items()
    if kind == "float":
        return float(content)
    if kind == "complex":
        return complex(*decode(content, operands, objects))
    if kind == "device":
        return torch.device(content)
    return objects[content] if kind == "object" else _MEMBERS[kind, content]


def by_name(node: fx.Node) -> dict[str, Any]:
    """The arguments that a call of an operator gives, in the order of its schema."""
    names = [argument.name for argument in node.target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return {name: given[name] for name in names if name in given}


def is_tensor_argument(argument: Any) -> bool:
    return str(argument.type) in ("Tensor", "Optional[Tensor]")


def encode_call(node: fx.Node, objects: list[Any]) -> tuple[list[fx.Node | None], dict[str, Any]]:
    """The operands and the attributes of a call of an operator."""
    given = by_name(node)
    operands: list[fx.Node | None] = []
    attributes = {}
    for argument in node.target._schema.arguments:
        value = given.get(argument.name)
        if is_tensor_argument(argument) and (value is None or isinstance(value, fx.Node)):
            operands.append(value)
        elif argument.name in given:
            attributes[argument.name] = encode(value, operands, objects)
    return operands, attributes


def decode_call(
    target: Any, operands: list[fx.Node | None], attributes: dict[str, Any], objects: list[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments. Keywords come from the schema, as FX writes them into source code."""
    arguments = target._schema.arguments
    if strays := attributes.keys() - {argument.name for argument in arguments}:
        raise GraphoptError(f"it takes no argument '{min(strays)}'")
    rest = iter(operands)
    positional: list[Any] = []
    keywords = {}
    for position, argument in enumerate(arguments):
        if argument.name in attributes:
            value = decode(attributes[argument.name], rest, objects)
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
