"""The usual manual recipes for fitting a language model's step, in plain PyTorch.

Micro-batches, checkpoints on the first k layers (whole or selective), the head and loss in chunks of tokens,
and each MLP in tiles. beside_recipes.py sweeps their combinations.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from step_meter import EXPENSIVE_OPS

IGNORED = -100


@dataclass(frozen=True)
class Recipe:
    micro: int = 1  # micro-batches, whose gradients accumulate
    layers: int = 0  # how many are checkpointed
    selective: bool = False  # ... keeping the results of matmuls and attention
    chunk: int = 0  # tokens in a chunk of the head and loss; 0 leaves the model's own code
    early: bool = False  # a chunk's gradients are taken in the forward pass, in place of recomputing it
    mlp: int = 1  # tiles of each checkpointed layer's MLP


class EarlyGradients(torch.autograd.Function):
    """Sums `loss(hidden, targets, weight)` over chunks, and keeps only its gradients."""

    @staticmethod
    def forward(
        ctx: Any, loss: Callable[..., Tensor], chunk: int, hidden: Tensor, targets: Tensor, weight: Tensor
    ) -> Tensor:
        total, by_hidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        leaf = weight.detach().requires_grad_(weight.requires_grad)
        for part, wanted, into in zip(
            hidden.split(chunk), targets.split(chunk), by_hidden.split(chunk), strict=True
        ):
            with torch.enable_grad():
                value = loss(part := part.detach().requires_grad_(), wanted, leaf)
                value.backward()
            total += value.detach()
            into.copy_(part.grad)
        ctx.gradients = [by_hidden, leaf.grad]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        by_hidden, by_weight = (g if g is None else g.mul_(scale) for g in ctx.__dict__.pop("gradients"))
        return None, None, by_hidden, None, by_weight


def _counted(labels: Tensor) -> Tensor:
    """What a micro-batch counts for in the mean."""
    return (labels[:, 1:] != IGNORED).sum()


def _token_losses(hidden: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="none")


def _loss_in_chunks(net: Any, recipe: Recipe, input_ids: Tensor, labels: Tensor) -> Any:
    hidden = net.model(input_ids=input_ids).last_hidden_state.flatten(0, 1)
    targets, weight = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten(), net.lm_head.weight
    if recipe.early:
        count = _counted(labels)
        return EarlyGradients.apply(
            lambda *chunk: _token_losses(*chunk).sum() / count, recipe.chunk, hidden, targets, weight
        )
    chunks = zip(hidden.split(recipe.chunk), targets.split(recipe.chunk), strict=True)
    losses = [checkpoint(_token_losses, *chunk, weight, use_reentrant=False) for chunk in chunks]
    return torch.cat(losses).sum() / _counted(labels)


def _in_tiles(forward: Callable[..., Tensor], tiles: int, x: Tensor) -> Tensor:
    return torch.cat([checkpoint(forward, part, use_reentrant=False) for part in x.chunk(tiles, 1)], 1)


@contextmanager
def _checkpointed(layers: list[Any], recipe: Recipe) -> Iterator[None]:
    policy = (
        {"context_fn": partial(create_selective_checkpoint_contexts, EXPENSIVE_OPS)}
        if recipe.selective
        else {}
    )
    with ExitStack() as stack:
        for layer in layers[: recipe.layers]:
            forward = partial(checkpoint, layer.forward, use_reentrant=False, **policy)
            stack.enter_context(patch.object(layer, "forward", forward))
            if recipe.mlp > 1:
                stack.enter_context(
                    patch.object(layer.mlp, "forward", partial(_in_tiles, layer.mlp.forward, recipe.mlp))
                )
        yield


def step(net: Any, recipe: Recipe, input_ids: Tensor, labels: Tensor) -> Tensor:
    """One forward and backward pass over the whole batch. Returns the loss."""
    total: Any = 0
    with _checkpointed(list(net.model.layers), recipe):
        for ids, wanted in zip(input_ids.chunk(recipe.micro), labels.chunk(recipe.micro), strict=True):
            loss = (
                _loss_in_chunks(net, recipe, ids, wanted)
                if recipe.chunk
                else net(input_ids=ids, labels=wanted).loss
            )
            if recipe.micro > 1:
                loss = loss * (_counted(wanted) / _counted(labels))
            loss.backward()
            total = total + loss.detach()
    return total
