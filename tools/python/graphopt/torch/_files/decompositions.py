"""PyTorch's own decompositions of the calls that the bundled runtime has no kernels for.

They go into a file beside the step, whose ops stay as they are. Only `graphopt run` reads them.
"""

import json
from typing import Any

import torch
from torch import fx

from graphopt._core.executable import runnable_ops
from graphopt.torch._compat.tensors import OpOverload, decompose, static_layout, tree_leaves
from graphopt.torch._ir.arguments import decode_call
from graphopt.torch._ir.types import is_dense
from graphopt.torch._ir.writer import Json, ProgramWriter


def _runs(name: str) -> bool:
    return name.removesuffix(".default") in runnable_ops()


def decompositions_for(writer: ProgramWriter) -> list[Json]:
    """One for each distinct call that needs one and has one."""
    types = {value["name"]: value["type"] for value in writer.inputs}
    found: dict[str, Json] = {}
    for op in writer.ops:
        results = op.get("out", [])
        types |= {value["name"]: value["type"] for value in results}
        facts = op["facts"]
        if _runs(op["op"]) or not results or not facts.get("pure") or "views" in facts or "writes" in facts:
            continue
        call = {
            "op": op["op"],
            "attrs": op.get("attrs", {}),
            "in": [types.get(name, "none") for name in op["in"]],
        }
        if (key := json.dumps(call)) not in found:
            found[key] = call | {"into": _decompose(writer, op)}
    return [entry for entry in found.values() if entry["into"]]


def _decompose(step: ProgramWriter, op: Json) -> Json | None:
    target = step.origins[op["out"][0]["name"]][0].target
    examples = {name: node.meta.get("val") for node, name in step.names.items() if name in op["in"]}
    operands = [examples[name] for name in op["in"] if name]
    if not isinstance(target, OpOverload) or not all(
        is_dense(each) and static_layout(each) for each in operands
    ):
        return None

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        rest = iter(tensors)
        given: list[Any] = [name and next(rest) for name in op["in"]]
        args, kwargs = decode_call(target, given, op.get("attrs", {}), step.context)
        return [leaf for leaf in tree_leaves(target(*args, **kwargs)) if leaf is not None]

    try:
        graph = decompose(call, operands, lambda other: _runs(str(other)))
    except Exception:  # such as a decomposition that reads the data; the runtime then names the op
        return None
    return _write(graph, step, op)


def _write(graph: fx.Graph, step: ProgramWriter, op: Json) -> Json | None:
    if graph.find_nodes(op="get_attr"):
        return None
    writer = ProgramWriter(step.context.devices, for_file=True)
    for node in graph.find_nodes(op="placeholder"):
        writer.add_input(writer.value(node.name, node.meta["val"], node), "data")
    writer.add_calls([node for node in graph.nodes if node.op == "call_function"], "forward")
    results = graph.output_node().args[0]
    wanted = [value["type"] for value in op["out"] if value["type"] != "none"]
    if [writer.spell(node.meta["val"]) for node in results] != wanted or not all(
        _runs(each["op"]) for each in writer.ops
    ):
        return None
    body: Json = json.loads(writer.text([writer.names[node] for node in results]))
    return body
