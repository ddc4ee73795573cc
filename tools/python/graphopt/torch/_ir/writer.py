"""Writes FX nodes as graphopt JSON, whether Dynamo traced them or they stand for the ops on a tape."""

import functools
import json
import operator
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.tensors import OpOverload, static_layout, storage_id
from graphopt.torch._ir import names as op_names
from graphopt.torch._ir.arguments import Context, encode, encode_call, signature_of
from graphopt.torch._ir.devices import Devices
from graphopt.torch._ir.facts import describe, host_results
from graphopt.torch._ir.types import TypeSpeller, is_dense
from graphopt.torch._ir.zeros import adds_nothing

Json = dict[str, Any]
Path = tuple[int, ...]
Origins = dict[str, tuple[fx.Node, fx.Node | None]]  # by value: its op, and its own node
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Example(NamedTuple):
    """What has been read off a fake value, which is slow to do."""

    value: Any  # so that its id is not reused
    layout: int | None  # equal for values that differ only in their storage; None if its sizes are dynamic
    storage: int | None
    keys: Json  # its type and its place, as a program gives them


class Spelling(NamedTuple):
    """A call as a program gives it, apart from the names of its values."""

    name: str
    operands: list[fx.Node | None]
    attributes: Json
    facts: Json


class ProgramWriter:
    """Gathers a program. A value is named after its node, and `getitem` nodes become an op's results."""

    def __init__(self, devices: Devices, *, for_file: bool) -> None:
        self._for_file = for_file
        self.spell = TypeSpeller()
        self.inputs: list[Json] = []
        self.ops: list[Json] = []
        self.names: dict[fx.Node, str] = {}
        self.origins: Origins = {}
        self.context = Context(devices)
        self._taken: set[str] = set()
        self._segments: dict[Any, int] = {}
        self._segment_by_sequence_number: dict[int, int | None] = {}
        self._written: set[fx.Node] = set()
        self._examples: dict[int, _Example] = {}  # by the id of a fake value
        self._layouts: dict[Any, tuple[int, Json]] = {}
        self._known_facts: dict[Any, Json] = {}

    def value(self, hint: str, example: Any, node: fx.Node | None = None) -> Json:
        name = hint
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        if node is not None:
            self.names[node] = name
        return {"name": name, **self._example(example).keys}

    def add_input(self, value: Json, kind: str, **keys: Any) -> str:
        self.inputs.append(value | {"kind": kind} | keys)
        return str(value["name"])

    def add_calls(self, nodes: list[fx.Node], phase: str) -> None:
        for node in nodes:
            self._add_with_sizes(node, phase)

    def add_sizes_of_inputs(self, inputs: list[fx.Node]) -> None:
        for node in inputs:
            self._add_sizes(node, "forward")

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._segments)

    def text(self, outputs: list[str], **header: Any) -> str:
        sizes = {"dims": self.spell.sizes} if self.spell.sizes else {}
        header |= {"card": gpu} if (gpu := self.context.devices.gpu_model()) else {}
        body = {"inputs": self.inputs, "ops": self.ops, "outputs": outputs}
        return json.dumps({"format": "graphopt", "version": 1} | header | sizes | body, separators=(",", ":"))

    def _add_with_sizes(self, node: fx.Node, phase: str) -> None:
        if node in self.names or node in self._written:
            return
        self._written.add(node)
        self._add_call(node, phase)
        for _, _, results in _results_of(node.meta.get("val"), [node], ()) if self.spell.sizes else ():
            for result in results:
                self._add_sizes(result, phase)

    def _add_sizes(self, node: fx.Node, phase: str) -> None:
        """A tensor is asked for its size as soon as it exists, so that nothing keeps it for that alone."""
        for user in node.users:
            if (
                isinstance(user.target, OpOverload)
                and user.target.__name__.startswith("sym_")
                and isinstance(user.meta.get("val"), _SCALARS)
            ):
                self._add_with_sizes(user, phase)

    def spell_call(self, node: fx.Node, results: list[Any]) -> Spelling:
        """`results` are the fake values of the leaves of its result."""
        operands: list[fx.Node | None] = []
        name = op_names.name_of(node.target)
        if isinstance(node.target, OpOverload):
            operands, attributes = encode_call(node, self.context)
            facts = self._facts(node, operands, attributes, results)
        elif name is not None:
            attributes, facts = {"args": encode(node.args, operands, self.context)}, {"pure": True}
        else:
            fx.map_arg((node.args, node.kwargs), operands.append)
            attributes, facts = {"call": encode(lambda: node, [], self.context)}, {"pure": False}
        if self._for_file and self.context.objects:
            raise GraphoptError(f'{_place(node)} cannot be written to a file; backend="graphopt" can run it')
        name = name or op_names.PYTHON + getattr(node.target, "__name__", "call")
        return Spelling(name, operands, attributes, facts)

    def add_op(self, call: Spelling, operands: list[str | None], results: list[Json], marks: Json) -> None:
        attributes = {"attrs": call.attributes} if call.attributes else {}
        self.ops.append(
            {"op": call.name, "in": operands, "out": results, **attributes, **marks, "facts": call.facts}
        )

    def _add_call(self, node: fx.Node, phase: str) -> None:
        results = list(_results_of(node.meta.get("val"), [node], ()))
        call = self.spell_call(node, [value for _, value, _ in results])
        if any(operand is not None and operand not in self.names for operand in call.operands):
            raise GraphoptError(f"{_place(node)}: an operand is a tuple, or is not yet defined")
        operands, entries = [operand and self.names[operand] for operand in call.operands], []
        is_flat = isinstance(node.target, OpOverload) and all(len(path) <= 1 for path, _, _ in results)
        for path, value, nodes in results if _has_results(node) else []:
            entry = self.value("_".join([node.name, *map(str, path)]), value)
            self.names |= dict.fromkeys(nodes, entry["name"])
            self.origins[entry["name"]] = (node, nodes[0] if nodes else None)
            entries.append(entry if is_flat or not path else entry | {"at": list(path)})
        for slot in host_results(node.target) if isinstance(node.target, OpOverload) else []:
            entries[slot]["on_host"] = True
        self._written.update(_getitems(node))
        self.add_op(call, operands, entries, self._marks(node, phase))

    def _facts(
        self, node: fx.Node, operands: list[fx.Node | None], attributes: Json, results: list[Any]
    ) -> Json:
        """Repeated layers make the same calls, which are described once."""
        examples = [self._example(operand and operand.meta.get("val")) for operand in operands]
        examples += map(self._example, results)
        storages = [example.storage for example in examples]
        layouts = [example.layout for example in examples]
        if None in layouts or adds_nothing(node):
            return describe(node, operands, results)
        key = (
            node.target,
            repr(attributes),
            *layouts,
            *map(storages.index, storages),
            *map(operands.index, operands),
        )
        if key not in self._known_facts:
            self._known_facts[key] = describe(node, operands, results)
        return self._known_facts[key]

    def _example(self, value: Any) -> _Example:
        if (known := self._examples.get(id(value))) is None:
            layout: Any = "none" if value is None else None
            storage = None
            if is_dense(value) and (layout := static_layout(value)) is not None:
                storage = storage_id(value)
            if layout is None or layout not in self._layouts:
                place = self.context.devices.placement(value.device) if is_dense(value) else {}
                self._layouts[layout] = (len(self._layouts), {"type": self.spell(value)} | place)
            number, keys = self._layouts[layout]
            known = self._examples[id(value)] = _Example(
                value, None if layout is None else number, storage, keys
            )
        return known

    def _marks(self, node: fx.Node, phase: str) -> Json:
        marks: Json = {"scope": scope_of(node), "source": line_of(node)}
        marks = {key: text for key, text in marks.items() if text}
        # Autograd numbers each forward op that it records, and a gradient op has that op's number.
        number = node.meta.get("seq_nr", -1)
        if phase != "forward":
            segment = self._segment_by_sequence_number.get(number)
            return marks | {"phase": phase} | ({} if segment is None else {"segment": segment})
        policies = [part.meta.get("recompute") for part in (node, *_getitems(node))]
        if any(policy is not None and policy not in _RECOMPUTE for policy in policies):
            marks["keep"] = True
        if is_checkpointed(node):
            marks["segment"] = self._segments.setdefault(node.meta["ac_graph_id"], len(self._segments))
        self._segment_by_sequence_number.setdefault(number, marks.get("segment"))
        return marks


def is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("ac_graph_id") is not None and node.meta.get("recompute") is not None


def _has_results(node: fx.Node) -> bool:
    return not isinstance(node.target, OpOverload) or bool(signature_of(node.target).returns)


def _getitems(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if user.target is operator.getitem:
            yield user
            yield from _getitems(user)


def _results_of(value: Any, nodes: list[fx.Node], path: Path) -> Iterator[tuple[Path, Any, list[fx.Node]]]:
    """Each leaf of an op's value, with its place there and the nodes that stand for it."""
    if isinstance(value, torch.Tensor):
        yield path, value, nodes
        return
    pickers = [user for node in nodes for user in node.users if user.target is operator.getitem]
    if value is None and pickers:  # a higher-order op may record its results only on their own nodes
        examples = {picker.args[1]: picker.meta.get("val") for picker in pickers}
        value = [examples.get(index) for index in range(max(examples) + 1)]
    if not isinstance(value, list | tuple):
        yield path, value, nodes
        return
    for index, item in enumerate(value):
        yield from _results_of(item, [p for p in pickers if p.args[1] % len(value) == index], (*path, index))


def _place(node: fx.Node) -> str:
    return f"{node.target} at {line_of(node)}" if line_of(node) else str(node.target)


def line_of(node: fx.Node) -> str:
    return _source(node.meta.get("stack_trace") or "")


def scope_of(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return _module_path(next(reversed(stack.values()))[0]) if stack else ""


@functools.lru_cache(maxsize=4096)
def _module_path(expression: str) -> str:
    """`h.0.mlp` from the expression by which Dynamo reached it, such as `L['self'].h._modules['0'].mlp`."""
    words = re.findall(r"\w[\w-]*", re.sub(r"\b[LG]\['\w+'\]|getattr\(|slice\([^)]*\)", "", expression))
    return ".".join(word for word in words if word not in ("_modules", "_orig_mod", "__dict__"))


@functools.lru_cache(maxsize=4096)
def _source(stack_trace: str) -> str:
    """The innermost line outside PyTorch itself."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', stack_trace)
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + os.sep)] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""
