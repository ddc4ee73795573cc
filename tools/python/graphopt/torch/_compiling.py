"""The torch.compile backend, and the partitioner for Inductor."""

import hashlib
import json
import logging
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import partitioners
from torch._inductor.custom_graph_pass import CustomPartitionerFn

from graphopt._program import GraphoptError, GraphoptWarning, Report, StrPath, find_program, rewrite_text
from graphopt.torch import _names
from graphopt.torch._joint import Joint, split_joint
from graphopt.torch._pieces import Piece, find_piece
from graphopt.torch._reading import ProgramReader
from graphopt.torch._types import is_dense
from graphopt.torch._writing import Json, ProgramWriter

_log = logging.getLogger("graphopt")


@dataclass(frozen=True)
class Partitioner(CustomPartitionerFn):
    """Divides a joint graph as graphopt plans it. For Inductor, pass it as `custom_partitioner_fn`."""

    passes: str = "auto-recompute"
    flags: Sequence[str] = ()  # for the graphopt program, such as `--flops=1e14`
    share: float | None = None  # of a budget in bytes, for each graph of a step that has several
    save: StrPath | None = None  # a folder for each graph's program, before and after
    report: Callable[[Report], object] | None = None  # is given each graph's report
    piece: Piece | None = None

    def __call__(
        self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        count = kwargs["num_fwd_outputs"]
        joint = split_joint(gm, count)
        writer, text = _write(joint, kwargs.get("static_lifetime_input_indices") or [])
        ops = self._plan(text, writer)
        if kwargs.get("compiler") == "inductor" and any(op["op"] == "graphopt.to_host" for op in ops):
            raise GraphoptError('Inductor cannot compile offloading; use backend="graphopt" for it')
        return _divide(gm, joint, writer, ops, count)

    def uuid(self) -> str:
        """Inductor's cache key. A cached graph is not planned again, so it would not be reported or saved."""
        if self.save or self.report:
            return secrets.token_hex()  # with None, every such partitioner would share one entry
        digest = hashlib.sha256(repr(self).encode())
        for path in [Path(find_program()), *sorted(Path(__file__).parent.glob("*.py"))]:
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def _plan(self, text: str, writer: ProgramWriter) -> list[Json]:
        piece = self.piece or find_piece()
        share = self.share or (piece.share if piece else 1.0)
        rewritten, report = rewrite_text(
            text, f"simplify,{self.passes}".rstrip(","), [*self.flags, f"--budget-share={share}"]
        )
        before, after = report["before"], report["after"]
        _log.info(
            "peak %d -> %d bytes, modelled time %.4g -> %.4g s",
            before["peak_bytes"],
            after["peak_bytes"],
            before["seconds"],
            after["seconds"],
        )
        messages = [
            f"{entry['name']}: {warning}" for entry in report["passes"][1:] for warning in entry["warnings"]
        ]
        if writer.spell.sizes:
            messages.append(f"the plan is for the sizes {_describe_sizes(writer)}; it is correct at any")
        if piece is not None:
            messages.append(piece.explain(report, self.share))
        for message in messages:
            warnings.warn(message, GraphoptWarning, stacklevel=2)
        if self.save is not None:
            folder = Path(self.save)
            folder.mkdir(parents=True, exist_ok=True)
            number = len(list(folder.glob("graph*.in.json")))
            (folder / f"graph{number}.in.json").write_text(rewrite_text(text, "")[0], encoding="utf-8")
            (folder / f"graph{number}.out.json").write_text(rewritten, encoding="utf-8")
        if self.report is not None:
            self.report(report)
        ops: list[Json] = json.loads(rewritten)["ops"]
        return ops


def backend(gm: fx.GraphModule, example_inputs: list[Any], options: Mapping[str, Any] | None = None) -> Any:
    """What `torch.compile(model, backend="graphopt", options=...)` calls. The options are `Partitioner`'s."""
    known = ("passes", "flags", "share", "save", "report")
    if strays := set(options or {}).difference(known):
        raise GraphoptError(f"there is no option '{min(strays)}'; the options are {', '.join(known)}")
    partitioner = replace(Partitioner(**(options or {})), piece=find_piece(gm))
    compiler = aot_autograd(
        fw_compiler=boxed_nop,
        bw_compiler=boxed_nop,
        partition_fn=partitioner,
        keep_inference_input_mutations=True,
    )
    return compiler(gm, example_inputs)


def _describe_sizes(writer: ProgramWriter) -> str:
    shapes = torch._guards.TracingContext.get().fake_mode.shape_env
    parts = []
    for expression, name in writer.spell.names.items():
        if expression.is_Symbol:
            sources = shapes.var_to_sources.get(expression)
            source = sources[0].name if sources else "a guess, as it depends on the data"
            parts.append(f"{name}={writer.spell.sizes[name]} ({source})")
    return ", ".join(parts)


def _write(joint: Joint, static_inputs: Sequence[int]) -> tuple[ProgramWriter, str]:
    """The return to the caller is an op too: it takes the forward pass's results and gives their gradients.

    Any schedule that graphopt may choose can therefore be cut there.
    """
    writer = ProgramWriter(for_file=False)
    for position, node in enumerate(joint.inputs):
        value = writer.value(node.name, node.meta.get("val"), node)
        writer.add_input(value, "parameter" if position in static_inputs else "data")
    writer.add_sizes_of_inputs(joint.inputs)
    writer.add_calls(joint.forward, "forward")
    written = [op["out"][0]["name"] for op in writer.ops if "writes" in op["facts"] and op["out"]]
    results = [writer.names[node] for node in joint.results if node in writer.names]
    tangents = [writer.value(node.name, node.meta.get("val"), node) for node in joint.tangents]
    writer.ops.append(
        {
            "op": _names.BOUNDARY,
            "in": results + written,
            "out": tangents,
            "phase": "backward",
            "facts": {"pure": False, "bytes": 0},
        }
    )
    writer.add_calls(joint.backward, "backward")
    outputs = [*joint.results, *joint.tangents, *joint.gradients]
    return writer, writer.text([writer.names[node] for node in outputs if isinstance(node, fx.Node)])


def _divide(
    gm: fx.GraphModule, joint: Joint, writer: ProgramWriter, ops: list[Json], count: int
) -> tuple[fx.GraphModule, fx.GraphModule]:
    graph = fx.Graph()
    sources = {
        writer.names[node]: graph.node_copy(node)
        for node in gm.graph.nodes
        if node.op in ("placeholder", "get_attr")
    }
    reader = ProgramReader(graph, dict(sources), torch.device("cpu"), writer.objects, writer.origins)
    boundary = next(position for position, op in enumerate(ops) if op["op"] == _names.BOUNDARY)
    reader.add_ops(ops[:boundary])
    early = [node for node in graph.nodes if node.op != "get_attr" and not partitioners._is_tangent(node)]
    reader.add_ops(ops[boundary + 1 :], boundary + 1)
    outputs = fx.map_arg([*joint.results, *joint.gradients], lambda node: reader.use(writer.names[node]))

    forward = set(early)
    late = [node for node in graph.nodes if node.op == "call_function" and node not in forward]
    for nodes, tag in ((early, "must_be_in_forward"), (late, "must_be_in_backward")):
        for node in nodes:
            if node.op == "call_function":
                node.meta["partitioner_tag"] = tag
    needed = {operand for node in late for operand in node.all_input_nodes}.union(outputs[count:])
    saved = [node for node in early if node in needed]
    graph.output(outputs).meta.update(gm.graph.output_node().meta)

    sizes = list(filter(partitioners.is_sym_node, saved))
    opaque = list(filter(partitioners.is_opaque_node, saved))
    tensors = [node for node in saved if is_dense(node.meta.get("val")) or node not in sizes + opaque]
    module = fx._lazy_graph_module._make_graph_module(gm, graph)
    halves: tuple[fx.GraphModule, fx.GraphModule] = partitioners._extract_fwd_bwd_modules(
        module, tensors, sizes, opaque, num_fwd_outputs=count
    )
    return halves
