"""Fused kernels. One is compiled for each distinct graph of ops, so like layers and tiles share theirs."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graphopt._core.executable import GraphoptWarning
from graphopt.torch._compat import inductor
from graphopt.torch._compat.tensors import OpOverload, generate_code

aten = torch.ops.aten
_MOST_VARIANTS = 8  # of one graph, for other lengths or strides
_MOST_SIGNATURES = 1024
_NONE, _MEAN = 0, 1  # a loss's reduction

# ATen reports a bad index or divisor as an error, where compiled code may end the process.
_CHECK_OPERANDS = (
    "index",
    "gather",
    "scatter",
    "embedding",
    "take",
    "unpool",
    "grid_sampler",
    "multi_margin",
)
_DIVIDE_INTEGERS = ("div", "floor_divide", "remainder", "fmod", "pow")
# Inductor's loops for these are slower than ATen's kernels, or it has their indices in another form.
_BETTER_UNFUSED = ("pool", "upsample", "sort", "topk", "cum", "empty", "col2im", "im2col", "nll_loss2d")


@functools.cache
def can_fuse(op: Any, gives_floats: bool) -> bool:
    """Of an op that is pure and does no matrix product."""
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    name = op.overloadpacket.__name__
    if any(word in name for word in (*_CHECK_OPERANDS, *_BETTER_UNFUSED)) or name.startswith("as_strided"):
        return False
    if name in _DIVIDE_INTEGERS and not gives_floats:
        return False
    return inductor.is_lowered(op) or inductor.is_decomposed(op)


def _counted(target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Which labels count, and the labels with a class in place of the others."""
    is_counted = target != ignore_index
    is_class = (target >= 0) & (target < classes)
    aten._assert_async.msg((is_class | ~is_counted).all(), "Target is out of bounds")
    return is_counted, torch.where(is_class, target, 0).long()


def _nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    is_counted, label = _counted(target, x.shape[-1], ignore_index)
    weights = torch.where(is_counted, x.new_ones(()) if weight is None else weight[label], 0)
    losses = torch.where(is_counted, -x.gather(-1, label.unsqueeze(-1)).squeeze(-1) * weights, 0)
    if reduction == _NONE and x.dim() > 1:
        return losses, x.new_zeros(())
    return losses.sum() / weights.sum() if reduction == _MEAN else losses.sum(), weights.sum()


def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Tensor:
    """PyTorch's own decomposition scatters into zeros of the logits' size, which no kernel can fuse with."""
    is_counted, label = _counted(target, x.shape[-1], ignore_index)
    scale = -(gradient / total if reduction == _MEAN else gradient) * (1 if weight is None else weight[label])
    is_label = torch.arange(x.shape[-1], device=x.device) == label.unsqueeze(-1)
    return torch.where(is_label, torch.where(is_counted, scale, 0).reshape(label.shape).unsqueeze(-1), 0)


DECOMPOSITIONS: inductor.Decompositions = {
    aten.nll_loss_forward.default: _nll_loss_forward,
    aten.nll_loss_backward.default: _nll_loss_backward,
}


class Kernel:
    """Returns None where it has no code for its arguments."""

    def __init__(self, graph: fx.Graph, dynamic: Sequence[Sequence[int]]) -> None:
        self._function: Callable[..., list[Tensor]] = functools.partial(generate_code(graph)[0], None)
        self._dynamic, self.has_failed = dynamic, False
        self._variants: dict[Any, list[inductor.Compiled]] = {}  # by the arguments' types and devices
        self._by_signature: dict[Any, inductor.Compiled | None] = {}

    def __call__(self, arguments: list[Any], allowance: float) -> Sequence[Tensor] | None:
        signature = tuple(
            each if type(each) is int else (each.shape, each.stride(), each.dtype, each.device, each.is_neg())
            for each in arguments
        )
        if signature not in self._by_signature:
            if len(self._by_signature) == _MOST_SIGNATURES:
                self._by_signature.clear()
            self._by_signature[signature] = self._find(arguments)
        compiled = self._by_signature[signature]
        try:
            return compiled(arguments, allowance) if compiled else None
        except inductor.TooMuchMemory:
            return None

    def _find(self, arguments: list[Any]) -> inductor.Compiled | None:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if self.has_failed or any(each.is_neg() or each.numel() == 0 for each in tensors):
            return None
        variants = self._variants.setdefault(tuple((each.dtype, each.device) for each in tensors), [])
        found = next((each for each in variants if each.serves(arguments)), None)
        if found is None and len(variants) < _MOST_VARIANTS and (found := self._compile(arguments)):
            variants.append(found)
        return found

    def _compile(self, arguments: list[Any]) -> inductor.Compiled | None:
        try:
            traced = inductor.Traced(
                lambda *each: self._function(*each), arguments, self._dynamic, DECOMPOSITIONS
            )
            if all(map(_allocates_in_sight, traced.module.graph.nodes)):
                return traced.compile()
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            warnings.warn(
                f"some ops run unfused, as Inductor failed: {reason}", GraphoptWarning, stacklevel=1
            )
        self.has_failed = True
        return None


def _allocates_in_sight(node: fx.Node) -> bool:
    """What a call to ATen allocates would not be counted."""
    if not isinstance(node.target, OpOverload) or node.target is aten._assert_async.msg:
        return bool(node.op != "get_attr")
    return (
        inductor.is_lowered(node.target)
        or node.target.is_view
        or not isinstance(node.meta.get("val"), Tensor | tuple | list)
    )


_kernels: dict[Any, Kernel] = {}


def kernel_for(graph: fx.Graph, dynamic: Sequence[Sequence[int]]) -> Kernel:
    """`dynamic` has the axes of each input whose lengths vary."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    calls = [
        (
            node.op == "placeholder" or node.target,
            fx.map_arg((node.args, node.kwargs), lambda each: {numbers[each]}),
        )
        for node in graph.nodes
    ]
    key = repr((calls, dynamic))
    if key not in _kernels:
        _kernels[key] = Kernel(graph, dynamic)
    return _kernels[key]
