"""The record of a step: its ops in order, on values that never change.

A value refers to the values that it is computed from, and the tape only to their numbers. So whatever no
live tensor depends on is freed at once.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from graphopt.torch._compat.settings import Settings
from graphopt.torch._compat.tensors import OpOverload
from graphopt.torch._lazy.calls import Call, Meta, Role, fill, keeping_settings, tensor_call
from graphopt.torch._lazy.inputs import Input

_serials = itertools.count()


class Location(NamedTuple):
    scope: str = ""  # the module's path
    source: str = ""  # the line that called the op
    is_backward: bool = False
    is_gradient: bool = False  # of the backward pass, and not a checkpoint's recomputation
    is_eager: bool = False  # of a module that is recomputed whole, whose later ops run at once


@dataclass(eq=False, slots=True)
class Node:
    call: Call
    operands: Sequence["Value"]
    first: int  # the number of its first result
    location: Location

    def function(self) -> Any:
        """Its ATen op, if that is pure and runs as it is."""
        function = self.call.template.function if self.call.template and self.call.role is Role.OP else None
        return function if isinstance(function, OpOverload) and function.namespace == "aten" else None

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        assert self.call.template is not None
        return fill(self.call.template.args, self.operands), fill(self.call.template.kwargs, self.operands)


class Value:
    """It has its data, or a node that can compute that, or both."""

    __slots__ = (
        "__weakref__",
        "base",
        "data",
        "is_parameter_free",
        "is_read",
        "meta",
        "node",
        "number",
        "role",
        "tape",
    )

    def __init__(self, meta: Any, tape: int, number: int, is_parameter_free: bool) -> None:
        self.meta = meta  # a `Meta`, unless it is no tensor
        self.tape, self.number = tape, number  # that tape's serial number, and its own there
        self.is_parameter_free = is_parameter_free  # as a mask is
        self.node: Node | None = None
        self.base: Value | None = None  # of a view: the value whose storage it shares
        self.data: Tensor | Input | None = None
        self.role = Role.OP  # or its kind of input
        self.is_read = False  # something may yet be computed from its storage

    def owner(self) -> "Value":
        return self.base or self

    def is_gradient(self) -> bool:
        return self.node is not None and self.node.location.is_gradient


class Tape:
    def __init__(self, settings: Settings) -> None:
        self.serial, self.settings = next(_serials), settings  # under which its plans run
        self.calls: list[Call] = []
        self.keys: list[tuple[int, ...]] = []  # by call: its key, and its operands' numbers
        self.locations: list[Location] = []
        self.inputs: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()  # by number
        self.value_count = 0

    def append(self, call: Call, operands: Iterable[int], location: Location) -> int:
        """Returns the number of its first result."""
        self.calls.append(call)
        self.keys.append((call.key, *operands))
        self.locations.append(location)
        self.value_count += len(call.results)
        return self.value_count - len(call.results)

    def truncate(self, length: int) -> None:
        """Only calls with no results may be taken back."""
        del self.calls[length:], self.keys[length:], self.locations[length:]

    def add(self, call: Call, operands: Sequence[Value], location: Location) -> list[Value]:
        """It runs for every op of every step, so it calls next to nothing."""
        if call.settings is not None and call.settings != self.settings:
            call = keeping_settings(call)
        number, key, is_parameter_free, computes = self.value_count, [call.key], True, None in call.views
        for operand in operands:
            key.append(operand.number)
            is_parameter_free = is_parameter_free and operand.is_parameter_free
            if computes:
                (operand.base or operand).is_read = True
        self.calls.append(call)
        self.keys.append(tuple(key))
        self.locations.append(location)
        node, results = Node(call, operands, number, location), []
        for slot, viewed in enumerate(call.views):
            value = Value(call.results[slot], self.serial, number + slot, is_parameter_free)
            value.node = node
            if viewed is not None:
                value.base = operands[viewed].base or operands[viewed]
            results.append(value)
        self.value_count = number + len(results)
        return results

    def add_input(
        self, meta: Meta, role: Role, data: Tensor | Input | None, is_parameter_free: bool
    ) -> Value:
        number = self.append(tensor_call(role, meta), (), Location())
        value = self.inputs[number] = Value(meta, self.serial, number, is_parameter_free)
        value.data, value.role, value.is_read = data, role, True
        return value

    def adopt(self, roots: Sequence[Value]) -> list[Value]:
        """Appends what it takes to compute values of another tape. What has its data becomes an input."""
        copies: dict[Node, list[Value]] = {}
        inputs: dict[Value, Value] = {}

        def own(other: Value) -> Value:
            if other.data is None and other.node is not None:
                return copies[other.node][other.number - other.node.first]
            if other not in inputs:
                inputs[other] = self.add_input(
                    other.meta, _as_input(other.role), other.data, other.is_parameter_free
                )
            return inputs[other]

        for node in ancestors(roots):
            copies[node] = self.add(node.call, list(map(own, node.operands)), node.location)
        return list(map(own, roots))


def ancestors(roots: Iterable[Value], *, without_cache: bool = False) -> list[Node]:
    """The nodes that must run to give these values, in order. A cached value has both data and a node."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if (without_cache or value.data is None) and value.node is not None and value.node not in found:
            found.add(value.node)
            waiting += value.node.operands
    return sorted(found, key=lambda node: node.first)


def sources(roots: Sequence[Value], *, without_cache: bool = False) -> list[Value]:
    """The values with data from which these would be computed."""
    operands = (
        operand for node in ancestors(roots, without_cache=without_cache) for operand in node.operands
    )
    return [value for value in dict.fromkeys([*roots, *operands]) if value.data is not None]


def _as_input(role: Role) -> Role:
    return Role.DATA if role is Role.DATA else Role.PARAMETER
