"""Builds the forward and the backward graph from a plan's ops, by cutting at the boundary op."""

from torch import fx

from graphopt.torch._compat import aot
from graphopt.torch._dynamo.joint import Joint
from graphopt.torch._ir import names as op_names
from graphopt.torch._ir.writer import Json, ProgramWriter
from graphopt.torch._run.reader import ProgramReader

Halves = tuple[fx.GraphModule, fx.GraphModule]


def build_halves(
    gm: fx.GraphModule, joint: Joint, writer: ProgramWriter, ops: list[Json], count: int, for_inductor: bool
) -> Halves:
    """`count` is the number of the forward pass's results."""
    graph = fx.Graph()
    sources = (node for node in gm.graph.nodes if node.op in ("placeholder", "get_attr"))
    inputs = {writer.names[node]: graph.node_copy(node) for node in sources}
    reader = ProgramReader(graph, inputs, writer.context, writer, for_inductor)
    reader.analyze_aliases(ops)
    boundary = next(position for position, op in enumerate(ops) if op["op"] == op_names.BOUNDARY)
    reader.add_ops(ops[:boundary])
    forward = dict.fromkeys(graph.nodes)
    reader.add_ops(ops[boundary + 1 :], boundary + 1)
    outputs = fx.map_arg([*joint.results, *joint.gradients], lambda node: reader.nodes[writer.names[node]])
    needed = set(outputs[count:])
    for node in graph.nodes:
        if node.op == "call_function":
            node.meta["partitioner_tag"] = "must_be_in_forward" if node in forward else "must_be_in_backward"
            needed.update(() if node in forward else node.all_input_nodes)
    saved = [
        node for node in forward if node in needed and node.op != "get_attr" and not aot.is_tangent(node)
    ]
    graph.output(list(outputs)).meta.update(gm.graph.output_node().meta)
    return aot.extract_halves(gm, graph, saved, count)
