"""Writes a joint graph as one program, with a boundary op for the caller's code between the two passes.

The boundary takes the forward pass's results and gives their gradients, so any schedule can be cut there. It
declares writes to all that may be overwritten between the passes, so that no plan recomputes from those:

- inputs that the forward pass changes, where PyTorch applies the change after the graph has returned;
- inputs and results that eager mode would not save, since a caller is free to change those (`x += f(x)`).
"""

from collections.abc import Sequence

import torch
from torch import fx

from graphopt.torch._compat.aot import writes_after_graph
from graphopt.torch._dynamo.joint import Joint, read_from_copy, split_joint, storages_read_by
from graphopt.torch._ir import names as op_names
from graphopt.torch._ir.devices import Devices
from graphopt.torch._ir.types import is_dense, storage_of
from graphopt.torch._ir.writer import ProgramWriter, is_checkpointed


def write_joint(
    module: fx.GraphModule, result_count: int, static_inputs: Sequence[int]
) -> tuple[Joint, ProgramWriter, str]:
    """`static_inputs` are the positions of parameters and buffers."""
    written_after = [node for node, _, _ in writes_after_graph(module.graph)]
    joint = split_joint(module, result_count, written_after)
    static = [node for position, node in enumerate(joint.inputs) if position in static_inputs]
    exposed = list(dict.fromkeys([*written_after, *_caller_may_overwrite(joint, static)]))
    for node in filter(_is_upcast, exposed):
        read_from_copy(joint, node)

    values = (node.meta.get("val") for node in (*joint.inputs, *joint.forward))
    writer = ProgramWriter(Devices.among(value.device for value in values if is_dense(value)), for_file=False)
    for position, node in enumerate(joint.inputs):
        value = writer.value(node.name, node.meta.get("val"), node)
        writer.add_input(value, "parameter" if position in static_inputs else "data")
    writer.add_sizes_of_inputs(joint.inputs)
    writer.add_calls(joint.forward, "forward")
    _keep_snapshots(writer, static)
    _add_boundary(writer, joint, exposed)
    writer.add_calls(joint.backward, "backward")
    outputs = [*joint.results, *joint.tangents, *joint.gradients]
    return joint, writer, writer.text([writer.names[node] for node in outputs if isinstance(node, fx.Node)])


def _caller_may_overwrite(joint: Joint, static: list[fx.Node]) -> list[fx.Node]:
    """Inputs and results that eager mode would not save, and that the caller may therefore overwrite.

    Parameters and buffers are left out, or hardly anything could be recomputed.
    """
    saved = storages_read_by([*joint.backward, *filter(is_checkpointed, joint.forward)])
    spared = {None, *saved, *map(storage_of, static)}
    seen_outside = [node for node in joint.inputs if node.op == "placeholder"]
    seen_outside += [node for node in joint.results if isinstance(node, fx.Node)]
    return [node for node in seen_outside if storage_of(node) not in spared]


def _is_upcast(node: fx.Node) -> bool:
    """Whether an input is upcast, as in an RMS norm. Saving a copy then takes less than saving the cast."""
    casts = (user for user in node.users if user.target is torch.ops.aten._to_copy.default)
    return (
        node.op == "placeholder"
        and node.meta["val"].is_floating_point()
        and any(cast.meta["val"].element_size() > node.meta["val"].element_size() for cast in casts)
    )


def _keep_snapshots(writer: ProgramWriter, static: list[fx.Node]) -> None:
    """Marks clones of parameters and buffers `keep`: the original may change, perhaps in another graph."""
    storages = set(map(storage_of, static))
    for op in writer.ops:
        if op["op"] == "aten.clone.default" and op["facts"].get("copy"):
            node = writer.origins[op["out"][0]["name"]][0]
            op |= {"keep": True} if storage_of(node.args[0]) in storages else {}


def _add_boundary(writer: ProgramWriter, joint: Joint, exposed: list[fx.Node]) -> None:
    written = [op["out"][0]["name"] for op in writer.ops if "writes" in op["facts"] and op["out"]]
    results = [writer.names[node] for node in joint.results if node in writer.names]
    operands = list(dict.fromkeys([*(writer.names[node] for node in exposed), *results, *written]))
    facts = {"pure": False, "bytes": 0} | ({"writes": list(range(len(exposed)))} if exposed else {})
    tangents = [writer.value(node.name, node.meta.get("val"), node) for node in joint.tangents]
    writer.ops.append(
        {"op": op_names.BOUNDARY, "in": operands, "out": tangents, "phase": "backward", "facts": facts}
    )
