"""The record of a step: its ops in order, on values that never change."""

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphopt._core.executable import GraphoptError
from graphopt.torch._deferred._private import base_of
from graphopt.torch._deferred.calls import Call, Meta, input_call
from graphopt.torch._deferred.snapshots import Snapshot, is_freed, take_snapshot
from graphopt.torch._private import version_of

_serials = itertools.count()
_LOST = -1  # a version that no tensor has


class Unavailable(GraphoptError):
    """An input no longer has the data that it had when an op on it was recorded."""


@dataclass(eq=False, slots=True)
class Node:
    call: Call
    operands: Sequence["Value"]
    first: int  # the number of its first result
    scope: str
    is_backward: bool


@dataclass(eq=False, slots=True)
class Value:
    """It has its data, or a node that can compute that, or both."""

    meta: Any  # a `Meta`, unless it is no tensor
    node: Node
    tape: int  # that tape's serial number
    number: int
    is_light: bool  # no parameter goes into it, as none does into a mask, so it can be computed on the side
    data: Tensor | None = None
    source: Tensor | None = None  # of an input: the caller's tensor, which must stay at `version`
    version: int = 0
    snapshot: Snapshot | None = None  # of `data`, while the caller may write it unseen

    def has_changed(self) -> bool:
        return self.source is not None and version_of(self.source) != self.version

    def take_snapshot(self, *, is_sharded: bool) -> None:
        """FSDP resizes the memory of weights, which a snapshot must therefore not share."""
        assert self.data is not None
        is_weight = not self.is_light and self.node.call.role != "data"
        if not self.has_changed() and not (is_weight and is_sharded):
            self.snapshot = take_snapshot(self.data, is_weight=is_weight)

    def settle(self) -> bool:
        """Ends the snapshot.

        False if the caller has written the data, whose place the snapshot then takes.
        """
        snapshot, self.snapshot = self.snapshot, None
        if snapshot is None:
            return True
        assert self.data is not None
        if snapshot.is_of(self.data):
            self.version = self.version if self.source is None else version_of(self.source)
            return True
        if snapshot.copy is None:
            self.source, self.version = self.data if self.source is None else self.source, _LOST
        else:
            self.data, self.source = snapshot.copy, None
        return False

    def checked_data(self) -> Tensor:
        if self.snapshot is not None:
            assert self.data is not None
            if self.snapshot.is_of(self.data):
                return self.data
            self.settle()
        data, source = self.data, self.source
        assert data is not None
        if source is None or not (self.has_changed() or is_freed(data)):
            return data
        what = f"a {list(base_of(source).shape)} tensor that {self.node.scope or 'the model'} reads"
        if self.has_changed():
            raise Unavailable(
                f"{what} was changed in place before graphopt had done with it; change it after the backward "
                "pass, and make calls that get none under torch.no_grad()"
            )
        raise Unavailable(
            f"{what} was freed before graphopt had done with it; under FSDP, read large results before "
            "the backward pass, and give the root reshard_after_forward=False"
        )

    def owner(self) -> "Value":
        """The value whose storage this one shares."""
        value = self
        while (
            value.data is None
            and (viewed := value.node.call.views[value.number - value.node.first]) is not None
        ):
            value = value.node.operands[viewed]
        return value


class Tape:
    def __init__(self) -> None:
        self.serial = next(_serials)
        self.nodes: list[Node] = []
        self.values: list[Value] = []
        self.forms: list[tuple[int, ...]] = []  # by node: its call's form, and its operands' numbers
        self._copies: dict[Node, list[Value]] = {}  # of other tapes' nodes, as the next is of their values
        self._inputs: dict[Value, Value] = {}

    def add(
        self, call: Call, operands: Sequence[Value], scope: str = "", is_backward: bool = False
    ) -> list[Value]:
        first = len(self.values)
        node = Node(call, operands, first, scope, is_backward)
        form, is_light = [call.form], call.role != "write"
        for operand in operands:
            form.append(operand.number)
            is_light = is_light and operand.is_light
        results = [
            Value(meta, node, self.serial, first + slot, is_light) for slot, meta in enumerate(call.results)
        ]
        self.nodes.append(node)
        self.forms.append(tuple(form))
        self.values += results
        return results

    def add_input(self, meta: Meta, role: str, data: Tensor | None, is_light: bool, scope: str = "") -> Value:
        (value,) = self.add(input_call(meta, role), (), scope)
        value.data, value.is_light = data, is_light
        return value

    def adopt(self, roots: Sequence[Value]) -> list[Value]:
        """Appends what it takes to compute values of another tape. What has its data becomes an input."""
        for node in ancestors(roots, self._copies):
            operands = list(map(self._own, node.operands))
            self._copies[node] = self.add(node.call, operands, node.scope, node.is_backward)
        return list(map(self._own, roots))

    def _own(self, other: Value) -> Value:
        if other.data is None:
            return self._copies[other.node][other.number - other.node.first]
        if other not in self._inputs:
            role = "data" if other.node.call.role == "data" else "parameter"
            value = self._inputs[other] = self.add_input(
                other.meta, role, other.data, other.is_light, other.node.scope
            )
            value.source, value.version, value.snapshot = other.source, other.version, other.snapshot
        return self._inputs[other]


def ancestors(roots: Iterable[Value], known: Container[Node] = ()) -> list[Node]:
    """The nodes that must run to give these values, in order."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if value.data is None and value.node not in found and value.node not in known:
            found.add(value.node)
            waiting += value.node.operands
    return sorted(found, key=lambda node: node.first)


def sources(roots: Sequence[Value]) -> list[Value]:
    """The values with data from which these would be computed."""
    operands = (operand for node in ancestors(roots) for operand in node.operands)
    return [value for value in dict.fromkeys([*roots, *operands]) if value.data is not None]
