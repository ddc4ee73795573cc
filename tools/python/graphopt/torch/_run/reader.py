"""Builds FX nodes from graphopt JSON. No string from the file is ever evaluated as code."""

import operator
import re
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.shapes import example_of
from graphopt.torch._compat.tensors import (
    OpOverload,
    fake_mode_of,
    is_fake,
    run_and_save_rng_state,
    run_with_rng_state,
)
from graphopt.torch._ir import names as op_names
from graphopt.torch._ir.arguments import Context, decode, decode_call, signature_of
from graphopt.torch._ir.writer import Json, ProgramWriter
from graphopt.torch._run import offload  # noqa: F401 (the import registers the operators)
from graphopt.torch._run.layouts import find_owners, find_stride_readers, in_dim_order, view_to_reshape
from graphopt.torch._run.rng import draw, replaying

aten = torch.ops.aten
_OUT_OF_PLACE = {aten.add_.Tensor: aten.add.Tensor, aten.addmm.out: aten.addmm.default}
# The one number that these return holds on to the memory of all its terms.
_KEEP_THEIR_TERMS = (
    aten.mse_loss.default,
    aten.smooth_l1_loss.default,
    aten.soft_margin_loss.default,
    aten.binary_cross_entropy.default,
)


class ProgramReader:
    """Appends ops to `graph`. `nodes` starts with the inputs, and comes to hold every value.

    A graph for Inductor may hold only PyTorch's own ops. Inductor handles layouts and devices itself.
    """

    def __init__(
        self,
        graph: fx.Graph,
        nodes: dict[str, fx.Node],
        context: Context,
        traced: ProgramWriter | None = None,
        for_inductor: bool = False,
    ) -> None:
        self.graph, self.nodes, self.context = graph, nodes, context
        self._origins, self._for_inductor = traced.origins if traced else {}, for_inductor
        self._traced = (
            None
            if traced is None
            else {result["name"]: (op["op"], result["type"]) for op in traced.ops for result in op["out"]}
        )
        self._states: list[str] = []  # names for the state that the next random op is to save
        self._owners: dict[str, str] = {}
        self._must_be_as_traced: set[str] = set()

    def analyze_aliases(self, ops: list[Json]) -> None:
        """Finds views, and values that need their traced layout. Call it on all ops before `add_ops`."""
        self._owners = find_owners(ops)
        self._must_be_as_traced = set() if self._for_inductor else find_stride_readers(ops, self._owners)

    def owner(self, name: str) -> str:
        """The value whose storage this one shares."""
        return self._owners.get(name, name)

    def needs_traced_layout(self, op: Json) -> bool:
        return any(result["name"] in self._must_be_as_traced for result in op.get("out", []))

    def add_ops(self, ops: list[Json], first: int = 0) -> None:
        for position, op in enumerate(ops, first):
            try:
                if op["op"] == op_names.SAVE_GENERATOR:
                    self._states.append(op["out"][0]["name"])
                else:
                    self._add_op(op)
            except GraphoptError as error:
                raise GraphoptError(f"op {position} ({op['op']}): {error}") from error
            except (LookupError, TypeError, ValueError, RuntimeError, StopIteration) as error:
                raise GraphoptError(
                    f"op {position} ({op['op']}): the op's operands or attributes are malformed: {error!r}"
                ) from error

    def _add_op(self, op: Json) -> None:
        operands = [name and self.nodes[name] for name in op.get("in", [])]
        facts = op.get("facts", {})
        state = operands.pop(facts["generator"]) if "generator" in facts else None
        target, args, kwargs = self._call_of(op, operands)
        results = op.get("out", [])
        whole, first = self._origin(results[0]) if results else (None, None)
        origin = first if op["op"].startswith("graphopt.") else whole  # a copy is of one result
        is_new = self._is_new(op)
        if is_new and self._for_inductor:  # it takes no writes, and chooses layouts itself
            target = _OUT_OF_PLACE.get(target) or view_to_reshape(target)
            kwargs.pop("out", None)
        if state is not None:
            if self._for_inductor:
                call = self.graph.call_function(run_with_rng_state, (state, target, *args), kwargs)
            else:
                call = self.graph.call_function(replaying(target), (state, *args), kwargs)
        elif self._states and facts.get("random"):
            call = self._call_saving_generator(target, args, kwargs, origin)
        else:
            name = re.sub(r"\W", "_", results[0]["name"], flags=re.ASCII) if results else None
            function = target if self._for_inductor else view_to_reshape(target)
            call = self.graph.call_function(function, args, kwargs, name=name)
        self._copy_meta(call, origin)
        if is_new:
            call.meta.pop("tensor_meta", None)
            call.meta["val"] = example_of(call, may_guard=self._for_inductor)
        for slot, result in enumerate(results):
            node = call
            for index in result.get("at", [slot] if _returns_many(target) else []):
                node = self._pick(node, operator.index(index))
            own_origin = node if is_new else self._origin(result)[1]
            if node is not call and not is_new:
                self._copy_meta(node, own_origin)
            if target in _KEEP_THEIR_TERMS and result["type"].endswith("[]") and not self._for_inductor:
                node = self._copy_meta(self.graph.call_function(aten.clone.default, (node,)), own_origin)
            if result["name"] in self._must_be_as_traced:
                order = list(map(operator.index, facts["dim_orders"][slot])) if "dim_orders" in facts else []
                node = self._copy_meta(self.graph.call_function(in_dim_order, (node, order)), own_origin)
            self.nodes[result["name"]] = node

    def _is_new(self, op: Json) -> bool:
        """Whether a traced graph has no example of the op's results, as for a tile or a sum of tiles."""
        if self._traced is None or op["op"].startswith(op_names.PYTHON):
            return False
        for result in op.get("out", []):
            name, spelt = self._traced.get(origin_of(result), (None, None))
            if spelt != result["type"] or (name != op["op"] and not op["op"].startswith("graphopt.")):
                return True
        return False

    def _call_of(
        self, op: Json, operands: list[fx.Node | None]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        attributes = op.get("attrs", {})
        rest = iter(operands)
        if op["op"].startswith(op_names.PYTHON) and self.context.objects:
            node = decode(attributes["call"], rest, self.context)()
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(rest))
            return (
                (replace(node.target, reused=op["reused"]) if "reused" in op else node.target),
                args,
                kwargs,
            )
        if op["op"].startswith(op_names.WRAPPED) and self.context.objects:
            wrapper = decode((attributes := dict(attributes)).pop("wrapper"), rest, self.context)
            return wrapper, *decode_call(wrapper.op, operands, attributes, self.context)
        target = op_names.resolve(op["op"])
        if not isinstance(target, OpOverload):
            return target, tuple(decode(attributes["args"], rest, self.context)), {}
        if signature_of(target).needs_device:
            attributes = {
                "device": {"device": self.context.devices.name_of_placement(op["out"][0])}
            } | attributes
        return target, *decode_call(target, operands, attributes, self.context)

    def _call_saving_generator(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], origin: fx.Node | None
    ) -> fx.Node:
        wrapper = run_and_save_rng_state if self._for_inductor else draw
        both = self.graph.call_function(wrapper, (target, *args), kwargs)
        if origin is not None:
            value = origin.meta["val"]
            fake_mode = fake_mode_of(value)
            with fake_mode:
                inputs = fx.map_arg((args, kwargs), lambda node: node.meta["val"])
                state = wrapper(target, *inputs[0], **inputs[1])[0]
            both.meta["val"] = (
                state if is_fake(state) else fake_mode.from_tensor(state, static_shapes=True),
                value,
            )
        self.nodes.update(dict.fromkeys(self._states, self._pick(both, 0)))
        self._states = []
        return self._pick(both, 1)

    def _pick(self, node: fx.Node, index: int) -> fx.Node:
        item = self.graph.call_function(operator.getitem, (node, index))
        if node.meta.get("val") is not None:
            item.meta["val"] = node.meta["val"][index]
        return item

    def _origin(self, result: Json) -> tuple[fx.Node | None, fx.Node | None]:
        """The traced call and result that a value comes from."""
        return self._origins.get(origin_of(result), (None, None))

    @staticmethod
    def _copy_meta(node: fx.Node, origin: fx.Node | None) -> fx.Node:
        if origin is not None:
            node.meta = origin.meta.copy()
            node.meta.pop("recompute", None)
        return node


def origin_of(result: Json) -> str:
    """The value that a pass made this one from, or else its own name."""
    return str(result.get("origin", result["name"]))


def _returns_many(target: Any) -> bool:
    return isinstance(target, OpOverload) and signature_of(target).returns_many
