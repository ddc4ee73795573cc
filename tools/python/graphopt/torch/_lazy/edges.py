"""Keeps a result's place in autograd's graph when it becomes an ordinary tensor.

It then has a node of its own, after the one that made it. What was computed from it earlier goes straight to
the older node, so a later backward pass must look for its gradient there, and run its hooks there.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.weak import WeakIdKeyDictionary

from graphopt.torch._compat import autograd

_ordinary = WeakIdKeyDictionary()


class Materialized(torch.autograd.Function):
    """Puts a real tensor at a lazy tensor's place in the graph."""

    @staticmethod
    def forward(real: list[Tensor], _: Tensor) -> Tensor:
        return real.pop()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def note_ordinary(tensor: Tensor) -> None:
    if tensor.requires_grad:
        _ordinary[tensor] = None


def first_edge(tensor: Any) -> Any:
    """For a tensor that was lazy, the edge that it had then. Anything else is returned as it is."""
    is_ours = isinstance(tensor, Tensor) and tensor in _ordinary and tensor.grad_fn is not None
    if is_ours and tensor.grad_fn.name() == "MaterializedBackward":
        return GradientEdge(*tensor.grad_fn.next_functions[0])
    return tensor


@contextmanager
def hooks_on_first_edges() -> Iterator[None]:
    with ExitStack() as stack:
        for tensor in list(_ordinary):
            hooks = autograd.tensor_hooks(tensor)
            if (hooks or tensor.retains_grad) and (edge := first_edge(tensor)) is not tensor:
                earlier = tensor.grad.clone() if tensor.retains_grad and tensor.grad is not None else 0
                hook = functools.partial(_run_hooks, tensor, list(hooks.values()), earlier, edge.output_nr)
                stack.enter_context(edge.node.register_prehook(hook))
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def _run_hooks(tensor: Tensor, hooks: list[Any], earlier: Any, slot: int, gradients: Any) -> Any:
    if (gradient := gradients[slot]) is None:
        return None
    for hook in hooks:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    if tensor.retains_grad:
        tensor.grad = gradient + earlier
    return *gradients[:slot], gradient, *gradients[slot + 1 :]
