"""AOTAutograd's joint graph, taken apart into its forward and its backward pass."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graphopt.torch._compat.aot import is_tagged_forward, is_tangent, must_be_in_backward
from graphopt.torch._ir.types import storage_of

aten = torch.ops.aten


@dataclass
class Joint:
    inputs: list[fx.Node]  # with the constants
    forward: list[fx.Node]
    results: list[Any]
    tangents: list[fx.Node]
    backward: list[fx.Node]
    gradients: list[Any]


def split_joint(module: fx.GraphModule, result_count: int, written_after: Collection[fx.Node] = ()) -> Joint:
    """Sorts the nodes into the two passes, and copies any input that is overwritten between them.

    The joint graph writes inputs at its very end, or leaves that to its caller (`written_after`), but either
    happens before the backward pass. So a backward op that reads such an input is given a copy of it.
    """
    joint = _split(module.graph, result_count)
    read_late = storages_read_by(joint.backward)
    written = [node.args[0] for node in joint.forward if node.target is aten.copy_.default]
    overwritten = [
        node for node in dict.fromkeys([*written, *written_after]) if storage_of(node) in read_late
    ]
    for node in overwritten:
        read_from_copy(joint, node)
    return _split(module.graph, result_count) if overwritten else joint


def storages_read_by(nodes: list[fx.Node]) -> set[int | None]:
    return {
        storage_of(operand)
        for node in nodes
        for operand in node.all_input_nodes[node.target is aten.copy_.default :]
    }


def read_from_copy(joint: Joint, source: fx.Node) -> None:
    """Makes every op that reads an input read a copy, which the forward pass makes first of all."""
    with source.graph.inserting_before(joint.forward[0]):
        copy = source.graph.call_function(aten.clone.default, (source,))
    with source.meta["val"].fake_mode:
        copy.meta = {"val": source.meta["val"].clone(), "partitioner_tag": "is_forward"}
    joint.forward.insert(0, copy)
    for reader in list(source.users):
        writes_it = reader.target is aten.copy_.default and reader.args[0] is source
        if reader is not copy and reader.op != "output" and not writes_it:
            reader.replace_input_with(source, copy)


def _split(graph: fx.Graph, result_count: int) -> Joint:
    graph.eliminate_dead_code()
    outputs = list(graph.output_node().args[0])
    sources = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    tangents = list(filter(is_tangent, sources))
    calls = [node for node in graph.nodes if node.op == "call_function"]

    late = set(tangents)
    for node in calls:
        if must_be_in_backward(node) or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    early = {output for output in outputs[:result_count] if isinstance(output, fx.Node)}
    for node in reversed(calls):
        if node in late:
            continue
        if node in early or is_tagged_forward(node):
            early.update([node, *node.all_input_nodes])
    early -= late
    return Joint(
        inputs=[node for node in sources if node not in late],
        forward=[node for node in calls if node in early],
        results=outputs[:result_count],
        tangents=tangents,
        backward=[node for node in calls if node not in early],
        gradients=outputs[result_count:],
    )
