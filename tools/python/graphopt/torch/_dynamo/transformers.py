"""Two things that transformers does while it is traced, and that would keep a step from being exported."""

import sys

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import FunctionCtx


def install_output_hooks(model: nn.Module) -> None:
    """A model that collects its hidden states installs hooks at its first call, under a lock."""
    install = getattr(
        sys.modules.get("transformers.utils.output_capturing"), "maybe_install_capturing_hooks", None
    )
    for module in model.modules():
        if install and getattr(module, "_can_record_outputs", None):
            install(module)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return torch.nn.functional.grouped_mm(a, b, offs=offs).contiguous()


def _shape(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return a.new_empty([*(offs.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1]])


def _save(ctx: FunctionCtx, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, offs = ctx.saved_tensors
    gradient = gradient.contiguous()
    return grouped_mm(gradient, b.mT, offs), grouped_mm(gradient.mT, a, offs).mT, None


# The kernel of `aten._grouped_mm` takes float32, but tracing it insists on bfloat16.
grouped_mm = torch.library.custom_op("graphopt::grouped_mm", _grouped_mm, mutates_args=())
grouped_mm.register_fake(_shape)
grouped_mm.register_autograd(_gradients, setup_context=_save)


def restore_grouped_products(gm: fx.GraphModule) -> None:
    """Puts back the product of eager mode for the experts' loop, whose backward pass reads the data."""
    for node in gm.graph.nodes:
        if node.op == "call_function" and str(node.target).startswith("transformers.grouped_mm_fallback"):
            node.target = torch.ops.graphopt.grouped_mm.default
    gm.recompile()
