"""AOTAutograd's joint graph, taken apart into its forward and its backward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners

from graphopt.torch._types import is_dense


@dataclass
class Joint:
    inputs: list[fx.Node]  # with the constants
    forward: list[fx.Node]
    results: list[Any]
    tangents: list[fx.Node]
    backward: list[fx.Node]
    gradients: list[Any]


def split_joint(module: fx.GraphModule, result_count: int) -> Joint:
    """Changes `module` where the backward pass would find an input overwritten."""
    joint = _split(module.graph, result_count)
    if _protect_overwritten_inputs(joint):
        return _split(module.graph, result_count)
    return joint


def _split(graph: fx.Graph, result_count: int) -> Joint:
    graph.eliminate_dead_code()
    outputs = list(graph.output_node().args[0])
    sources = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    tangents = list(filter(partitioners._is_tangent, sources))
    calls = [node for node in graph.nodes if node.op == "call_function"]

    late = set(tangents)
    for node in calls:
        if partitioners._must_be_in_backward(node) or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    early = {output for output in outputs[:result_count] if isinstance(output, fx.Node)}
    for node in reversed(calls):
        if node in late:
            continue
        if node in early or partitioners._has_tag_is_forward(node) or partitioners._must_be_in_forward(node):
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


def _protect_overwritten_inputs(joint: Joint) -> bool:
    """The joint graph writes inputs at its very end, but a forward pass writes them before the backward one.

    So a backward op that reads such an input, or a view of it, is given a copy of the old contents.
    """

    def storage(node: fx.Node) -> int | None:
        value = node.meta.get("val")
        return value.untyped_storage()._cdata if is_dense(value) else None

    copy_ = torch.ops.aten.copy_.default
    read_late = {
        storage(operand)
        for node in joint.backward
        for operand in node.all_input_nodes[node.target is copy_ :]
    }
    overwritten = [
        node.args[0] for node in joint.forward if node.target is copy_ and storage(node.args[0]) in read_late
    ]
    for buffer in overwritten:
        with buffer.graph.inserting_before(joint.forward[0]):
            old = buffer.graph.call_function(torch.ops.aten.clone.default, (buffer,))
        with buffer.meta["val"].fake_mode:
            old.meta = {"val": buffer.meta["val"].clone(), "partitioner_tag": "is_forward"}
        for reader in list(buffer.users):
            if (
                reader is not old
                and reader.op != "output"
                and (reader.target is not copy_ or reader.args[0] is not buffer)
            ):
                reader.replace_input_with(buffer, old)
    return bool(overwritten)
