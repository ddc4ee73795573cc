"""From an ExportedProgram, which `torch.export.save` wrote, to graphopt JSON."""

import zipfile
from pathlib import Path

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from graphopt._core.executable import GraphoptError, rewrite_text
from graphopt.torch._files.decompositions import decompositions_for
from graphopt.torch._ir.devices import Devices
from graphopt.torch._ir.types import dim_order, is_dense
from graphopt.torch._ir.writer import ProgramWriter

_KINDS = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "state",
    InputKind.CONSTANT_TENSOR: "state",
    InputKind.USER_INPUT: "data",
}
_GRADIENTS = (OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)


def convert_exported_program(source: Path, target: Path) -> None:
    """The weights go into a safetensors file beside `target`, by the names of the program's inputs."""
    from safetensors.torch import save_file

    program = _decomposed(_load(source))
    values = (node.meta.get("val") for node in program.graph.nodes)
    writer = ProgramWriter(Devices.among(value.device for value in values if is_dense(value)), for_file=True)
    weights = _add_inputs(writer, program)
    outputs = _add_ops(writer, program)
    extras = {"decompositions": found} if (found := decompositions_for(writer)) else {}
    rewrite_text(writer.text([writer.names[node] for node in outputs], **extras), "", target=target)
    if weights:
        save_file(weights, target.with_suffix(".safetensors"))


def _load(source: Path) -> ExportedProgram:
    if not zipfile.is_zipfile(source):
        raise GraphoptError("it is not an archive from torch.export.save")
    try:
        return torch.export.load(source)
    except Exception as error:  # of many kinds, and unpickling can raise anything
        raise GraphoptError(f"PyTorch cannot load it: {error}") from error


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """Traces it again, down to the ops that eager mode runs. An archive does not say which values alias."""
    table = torch.export.default_decompositions()
    for op in list(table.keys()):
        if not op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            table.pop(op)
    try:
        return program.run_decompositions(table)
    except Exception as error:  # whatever an op's decomposition or fake kernel raises
        raise GraphoptError(f"PyTorch cannot trace it again: {error}") from error


def _add_inputs(writer: ProgramWriter, program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Returns the values of those that the archive holds."""
    stored, weights = {**program.state_dict, **program.constants}, {}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        example = node.meta.get("val")
        if not is_dense(example) or spec.kind not in _KINDS:
            if node.users:
                raise GraphoptError(f"the input '{node.name}' is no dense tensor, which a file cannot hold")
            continue  # a plain argument, whose value is in the ops
        for axis, size in enumerate(example.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:  # an archive keeps no Dim's name
                writer.spell.names.setdefault(size.node.expr, f"{node.name}_{axis}")
        is_contiguous = dim_order(example) == list(range(example.dim()))
        keys = {} if is_contiguous else {"dim_order": dim_order(example)}
        name = writer.add_input(
            writer.value(spec.target or node.name, example, node), _KINDS[spec.kind], **keys
        )
        if spec.target in stored and not stored[spec.target].is_meta:
            weights[name] = stored[spec.target].detach().cpu().contiguous().clone()
    writer.add_sizes_of_inputs([node for node in nodes if node in writer.names])
    return weights


def _add_ops(writer: ProgramWriter, program: ExportedProgram) -> list[fx.Node]:
    """Returns the outputs. New values of buffers and arguments, which it has among them, become writes."""
    graph, signature = program.graph, program.graph_signature
    inputs = {
        spec.target or node.name: node
        for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    }
    outputs, of_forward = [], []
    for result, spec in zip(graph.output_node().args[0], signature.output_specs, strict=True):
        if not isinstance(result, fx.Node):
            continue
        if spec.kind.name.endswith("_MUTATION"):
            with graph.inserting_before(graph.output_node()):
                write = graph.call_function(torch.ops.aten.copy_.default, (inputs[spec.target], result))
            write.meta["val"] = inputs[spec.target].meta["val"]
        else:
            outputs.append(result)
        of_forward += [] if spec.kind in _GRADIENTS else [result]
    if regions := graph.find_nodes(op="get_attr"):
        raise GraphoptError(
            f"it has the higher-order op {next(iter(regions[0].users)).target}, which a file cannot hold"
        )
    calls = [node for node in graph.nodes if node.op == "call_function"]
    end = len(calls)
    if any(spec.kind in _GRADIENTS for spec in signature.output_specs):
        end = 1 + max(calls.index(node) for node in of_forward if node in calls)
    writer.add_calls(calls[:end], "forward")
    writer.add_calls(calls[end:], "backward")
    return outputs
