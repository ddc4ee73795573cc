"""AOTAutograd."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch._aot_autograd.runtime_wrappers import _AnalyzeCustomOpInputOutputMode
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.fx.experimental.proxy_tensor import is_sym_node

from graphopt.torch._compat.dispatch import without_mode
from graphopt.torch._compat.tensors import no_autocast, tree_leaves

__all__ = ["CustomPartitionerFn"]

is_tangent: Callable[[fx.Node], bool] = partitioners._is_tangent
must_be_in_backward: Callable[[fx.Node], bool] = partitioners._must_be_in_backward


def is_tagged_forward(node: fx.Node) -> bool:
    return bool(partitioners._has_tag_is_forward(node) or partitioners._must_be_in_forward(node))


def compile_joint(
    gm: fx.GraphModule, examples: list[Any], partition: Callable[..., Any], compile_half: Callable[..., Any]
) -> Any:
    """Traces the backward pass, has `partition` divide the joint graph, and compiles the halves."""
    compiler = aot_autograd(
        fw_compiler=compile_half,
        bw_compiler=compile_half,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    # By default it is traced under the caller's autocast, which in eager mode has ended by then.
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        return compiler(gm, examples)


def run_as_traced(gm: fx.GraphModule, examples: list[Any]) -> Callable[[list[Any]], Any]:
    """A compiler that changes nothing. The casts are in the graph already, so autocast must add none."""
    forward = boxed_nop(gm, examples)
    values = tree_leaves([node.meta.get("val") for node in gm.graph.nodes])
    is_complex = any(isinstance(each, Tensor) and each.is_complex() for each in values)

    def run(args: list[Any]) -> Any:
        # PyTorch checks the first call under a dispatch mode, in which kernels ignore conjugate bits.
        with no_autocast(), without_mode(_AnalyzeCustomOpInputOutputMode) if is_complex else nullcontext():
            return forward(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def writes_after_graph(graph: fx.Graph) -> list[tuple[fx.Node, int, fx.Node | None]]:
    """Inputs that AOTAutograd overwrites once the forward graph has returned.

    With each come the position of the output that it is given, and that output's tangent if it has one.
    """
    placeholders = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    tangents = {
        getattr(meaning, "output", None): node for meaning, node in placeholders.items() if is_tangent(node)
    }
    return [
        (placeholders[meaning.mutated_input], position, tangents.get(meaning))
        for position, meaning in enumerate(graph.output_node().meta["desc"])
        if isinstance(meaning, InputMutationAOTOutput)
    ]


def extract_halves(
    root: fx.GraphModule, graph: fx.Graph, saved: Sequence[fx.Node], result_count: int
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and backward graphs, between which `saved` is handed over."""
    sizes = list(filter(is_sym_node, saved))
    rest = [node for node in saved if not is_sym_node(node)]
    groups = [rest, sizes]
    if "saved_opaque_nodes" in inspect.signature(partitioners._extract_fwd_bwd_modules).parameters:  # 2.12
        opaque = [node for node in rest if not isinstance(node.meta.get("val"), Tensor)]
        opaque = list(filter(partitioners.is_opaque_node, opaque))
        groups = [[node for node in rest if node not in opaque], sizes, opaque]
    module = fx._lazy_graph_module._make_graph_module(root, graph)
    halves: tuple[fx.GraphModule, fx.GraphModule] = partitioners._extract_fwd_bwd_modules(
        module, *groups, num_fwd_outputs=result_count
    )
    return halves
