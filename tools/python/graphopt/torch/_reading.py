"""From graphopt JSON to FX nodes. No text of the program becomes code."""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

from graphopt._program import GraphoptError
from graphopt.torch import _names, _operators  # noqa: F401 (the import registers the operators)
from graphopt.torch._arguments import decode, decode_call
from graphopt.torch._writing import Json

_own = torch.ops.graphopt


@dataclass
class ProgramReader:
    """Appends ops to `graph`. `nodes` starts with the inputs, and comes to hold every value."""

    graph: fx.Graph
    nodes: dict[str, fx.Node]
    device: torch.device  # for added ops that have no operand to tell them
    objects: list[Any] = field(default_factory=list)
    origins: dict[str, tuple[fx.Node, fx.Node | None]] = field(default_factory=dict)
    _generator: str | None = None  # the state that the next random op is to save

    def add_ops(self, ops: list[Json], first: int = 0) -> None:
        for position, op in enumerate(ops, first):
            with _explained(f"op {position} ({op['op']})"):
                if op["op"] == _names.SAVE_GENERATOR:
                    self._generator = op["out"][0]["name"]
                else:
                    self._add_op(op)

    def use(self, name: str) -> fx.Node:
        """The first reader of a fetched tensor waits for it."""
        node = self.nodes[name]
        if node.target is _own.to_device.default:
            self.nodes[name] = self._like(self.graph.call_function(_own.wait.default, (node,)), node)
        return self.nodes[name]

    def _add_op(self, op: Json) -> None:
        operands = [name and self.use(name) for name in op.get("in", [])]
        facts = op.get("facts", {})
        state = operands.pop(facts["generator"]) if "generator" in facts else None
        target, args, kwargs = self._call_of(op, operands)
        results = op.get("out", [])
        whole, first = self._origin(results[0]["name"]) if results else (None, None)
        origin = first if op["op"].startswith("graphopt.") else whole  # a copy is of one result
        if state is not None:
            call = self.graph.call_function(run_with_rng_state, (state, target, *args), kwargs)
        elif self._generator is not None and facts.get("random"):
            call = self._call_saving_generator(target, args, kwargs, origin)
        else:
            name = re.sub(r"\W", "_", results[0]["name"], flags=re.ASCII) if results else None
            call = self.graph.call_function(target, args, kwargs, name=name)
        self._like(call, origin)
        for slot, result in enumerate(results):
            node = call
            for index in result.get("at", [slot] if _returns_many(target) else []):
                node = self._pick(node, operator.index(index))
            self.nodes[result["name"]] = (
                node if node is call else self._like(node, self._origin(result["name"])[1])
            )

    def _call_of(
        self, op: Json, operands: list[fx.Node | None]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        attributes = op.get("attrs", {})
        rest = iter(operands)
        if op["op"].startswith(_names.PYTHON) and self.objects:
            node = decode(attributes["call"], rest, self.objects)()
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(rest))
            return node.target, args, kwargs
        target = _names.resolve(op["op"])
        if not isinstance(target, OpOverload):
            return target, tuple(decode(attributes["args"], rest, self.objects)), {}
        takes_device = any(argument.name == "device" for argument in target._schema.arguments)
        if target is _own.to_device.default or (takes_device and not operands):
            origin = self._origin(op["out"][0]["name"])[1]
            device = origin.meta["val"].device if origin else self.device
            attributes = {"device": {"device": str(device)}} | attributes
        return target, *decode_call(target, operands, attributes, self.objects)

    def _call_saving_generator(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], origin: fx.Node | None
    ) -> fx.Node:
        both = self.graph.call_function(run_and_save_rng_state, (target, *args), kwargs)
        if origin is not None:
            value = origin.meta["val"]
            fake_mode = torch._guards.detect_fake_mode(value)
            with fake_mode:
                inputs = fx.map_arg((args, kwargs), lambda node: node.meta["val"])
                state = run_and_save_rng_state(target, *inputs[0], **inputs[1])[0]
            both.meta["val"] = (
                state
                if torch._subclasses.fake_tensor.is_fake(state)
                else fake_mode.from_tensor(state, static_shapes=True),
                value,
            )
        self.nodes[str(self._generator)] = self._pick(both, 0)
        self._generator = None
        return self._pick(both, 1)

    def _pick(self, node: fx.Node, index: int) -> fx.Node:
        item = self.graph.call_function(operator.getitem, (node, index))
        if node.meta.get("val") is not None:
            item.meta["val"] = node.meta["val"][index]
        return item

    def _origin(self, name: str) -> tuple[fx.Node | None, fx.Node | None]:
        """A clone or a copy is named after its original, with a dot and a suffix."""
        return self.origins.get(name.partition(".")[0], (None, None))

    @staticmethod
    def _like(node: fx.Node, origin: fx.Node | None) -> fx.Node:
        if origin is not None:
            node.meta = {key: value for key, value in origin.meta.items() if key != "recompute"}
        return node


def _returns_many(target: Any) -> bool:
    returns = target._schema.returns if isinstance(target, OpOverload) else []
    return len(returns) > 1 or any(isinstance(result.type, torch.ListType) for result in returns)


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except GraphoptError as error:
        raise GraphoptError(f"{place}: {error}") from error
    except (LookupError, TypeError, ValueError, RuntimeError, StopIteration) as error:
        raise GraphoptError(f"{place}: its operands or attributes are malformed: {error!r}") from error
