"""The best that a user can do by hand for a language model of transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

_CHUNKS = 8


def compiled_chunked_loss(model: Any) -> Callable[[Tensor], Tensor]:
    """From tokens to the loss, with the body compiled, and one chunk of the logits at a time."""

    def chunk_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    body, of_chunk = torch.compile(model.model, dynamic=False), torch.compile(chunk_loss, dynamic=False)

    def loss(tokens: Tensor) -> Tensor:
        hidden = body(input_ids=tokens).last_hidden_state.flatten(0, 1)
        labels = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
        chunks = zip(hidden.chunk(_CHUNKS), labels.chunk(_CHUNKS), strict=True)
        losses = [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(losses).sum() / tokens[:, 1:].numel()

    return loss
