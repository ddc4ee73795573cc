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
    sources = [node for node in gm.graph.nodes if node.op in ("placeholder", "get_attr")]
    # PyTorch's own way to cut a joint graph copies it three times. It is needed only for what is not a plain
    # tensor.
    is_plain = not writer.spell.sizes and all(map(aot.is_plain_source, sources))
    is_plain = is_plain and all(
        result["type"] != "opaque"
        for op in ops
        for result in op.get("out", [])
        if not op["op"].startswith(("aten.", op_names.SAVE_GENERATOR))
    )
    is_plain = is_plain and not any(aot.skips_version_check(node) for node in joint.forward)
    graph = fx.Graph()
    early = [node for node in sources if not is_plain or not aot.is_tangent(node)]
    reader = ProgramReader(
        graph,
        {writer.names[node]: graph.node_copy(node) for node in early},
        writer.context,
        writer,
        for_inductor,
    )
    reader.analyze_aliases(ops)
    boundary = next(position for position, op in enumerate(ops) if op["op"] == op_names.BOUNDARY)
    reader.add_ops(ops[:boundary])
    forward = list(graph.nodes)

    def nodes_of(traced: list[fx.Node | None]) -> list[fx.Node | None]:
        return list(fx.map_arg(traced, lambda node: reader.nodes[writer.names[node]]))

    results, saved = nodes_of(joint.results), []
    if is_plain:
        reader.graph = fx.Graph()
        read_late = {name for op in ops[boundary + 1 :] for name in op.get("in", [])}
        read_late.update(writer.names[node] for node in joint.gradients if isinstance(node, fx.Node))
        saved = _hand_over(reader, read_late, joint.tangents, writer)
    reader.add_ops(ops[boundary + 1 :], boundary + 1)
    gradients, is_early = nodes_of(joint.gradients), set(forward)
    late = [node for node in reader.graph.nodes if node.op == "call_function" and node not in is_early]
    for nodes, tag in ((forward, "must_be_in_forward"), (late, "must_be_in_backward")):
        for node in nodes:
            if node.op == "call_function":
                node.meta["partitioner_tag"] = tag
    if is_plain:
        return aot.finish_halves(gm, (graph, results, saved), (reader.graph, gradients))

    needed = {operand for node in late for operand in node.all_input_nodes}.union(gradients)
    saved = [
        node for node in forward if node in needed and node.op != "get_attr" and not aot.is_tangent(node)
    ]
    graph.output([*results, *gradients]).meta.update(gm.graph.output_node().meta)
    return aot.extract_halves(gm, graph, saved, count)


def _hand_over(
    reader: ProgramReader, names: set[str], tangents: list[fx.Node], writer: ProgramWriter
) -> list[fx.Node]:
    """Gives the backward graph its inputs. Returns the nodes of the forward graph that it takes."""
    read = {name: node for name, node in reader.nodes.items() if name in names}
    saved = [node for node in dict.fromkeys(read.values()) if node.op != "get_attr"]
    inputs = {node: reader.graph.placeholder(node.name) for node in saved}
    for node, placeholder in inputs.items():
        placeholder.meta = node.meta
    reader.nodes |= {writer.names[node]: reader.graph.node_copy(node) for node in tangents}
    for name, node in read.items():
        reader.nodes[name] = inputs[node] if node in inputs else reader.graph.node_copy(node)
    return saved
