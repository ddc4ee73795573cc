"""Losses over a large vocabulary that a tiling can get wrong. Each function gives a model and a batch."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WORDS, WIDTH, ROWS, LENGTH = 4096, 16, 4, 128
IGNORED = -100

Case = tuple[nn.Module, tuple[Tensor, ...]]
HEADS: dict[str, Callable[[], Case]] = {}


def head(function: Callable[[], Case]) -> Callable[[], Case]:
    HEADS[function.__name__] = function
    return function


class Model(nn.Module):
    """`loss(model, hidden, *rest)` gives the loss, or a tuple that starts with it."""

    def __init__(self, loss: Callable[..., Any], words: int = WORDS, bias: bool = False) -> None:
        super().__init__()
        self.loss = loss
        self.embedding = nn.Embedding(words, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, words, bias=bias)
        nn.init.normal_(self.head.weight)  # a uniform softmax would hide mistakes

    def forward(self, tokens: Tensor, *rest: Tensor) -> Any:
        return self.loss(self, self.body(self.embedding(tokens)), *rest)


def text(rows: int = ROWS, length: int = LENGTH, words: int = WORDS) -> tuple[Tensor, Tensor]:
    """Tokens and labels. Each row ignores a prompt of another length, so no two tiles count alike."""
    tokens, labels = torch.randint(words, (2, rows, length))
    prompts = torch.arange(1, rows + 1)[:, None] * length // (rows + 2)
    return tokens.clone(), labels.masked_fill(torch.arange(length) < prompts, IGNORED)


def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def plain(model: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(model.head(hidden), labels)


@head
def tiles_without_labels() -> Case:
    tokens, labels = text()
    labels[: ROWS // 2] = labels[:, : LENGTH // 2] = IGNORED
    return Model(plain), (tokens, labels)


@head
def no_label_at_all() -> Case:
    """The loss is NaN, and the gradients are zero."""
    tokens, labels = text()
    return Model(plain), (tokens, torch.full_like(labels, IGNORED))


@head
def smoothed_and_weighted() -> Case:
    model = Model(
        lambda m, h, labels: cross_entropy(m.head(h), labels, weight=m.weights, label_smoothing=0.1)
    )
    model.register_buffer("weights", 3 * torch.rand(WORDS))
    return model, text()


@head
def capped_with_z_loss() -> Case:
    def loss(model: Any, hidden: Tensor, labels: Tensor) -> Tensor:
        logits, counts = 3 * torch.tanh(model.head(hidden) / 3), labels != IGNORED
        return (
            cross_entropy(logits, labels)
            + 0.01 * (logits.logsumexp(-1).square() * counts).sum() / counts.sum()
        )

    return Model(loss, bias=True), text()


@head
def tied() -> Case:
    model = Model(plain)
    model.head.weight = model.embedding.weight
    return model, text()


@head
def frozen() -> Case:
    model = Model(plain)
    model.head.requires_grad_(False)
    return model, text()


@head
def shifted_with_prime_sizes() -> Case:
    return Model(lambda m, h, labels: cross_entropy(m.head(h)[:, :-1], labels[:, 1:]), 4099), text(
        3, 167, 4099
    )


@head
def summed() -> Case:
    return Model(lambda m, h, labels: cross_entropy(m.head(h), labels, reduction="sum")), text()


@head
def token_weights() -> Case:
    model = Model(lambda m, h, labels, w: (cross_entropy(m.head(h), labels, reduction="none") * w).mean())
    return model, (*text(), torch.randn(ROWS * LENGTH))


@head
def gradient_depends_on_the_loss() -> Case:
    return Model(lambda m, h, labels: 1024 * plain(m, h, labels).log1p() + h.square().mean()), text()


@head
def preference_pairs() -> Case:
    """Not a sum over tokens: rows are compared in pairs."""

    def likelihood(logits: Tensor, labels: Tensor) -> Tensor:
        picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return (picked * (labels != IGNORED)).sum(-1)

    def loss(model: Any, hidden: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            reference = likelihood(model.reference(hidden), labels)
        chosen, rejected = (likelihood(model.head(hidden), labels) - reference).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    model = Model(loss)
    model.reference = copy.deepcopy(model.head).requires_grad_(False)
    model.reference.weight.add_(0.3 * torch.randn(WORDS, WIDTH))
    return model, text()


@head
def distillation() -> Case:
    def loss(model: Any, hidden: Tensor, teacher: Tensor) -> Tensor:
        student, target = (
            x.log_softmax(-1).flatten(0, 1) for x in (model.head(hidden), model.teacher(teacher))
        )
        return F.kl_div(student, target, reduction="batchmean", log_target=True)

    model = Model(loss)
    model.teacher = nn.Linear(2 * WIDTH, WORDS).requires_grad_(False)
    return model, (text()[0], 4 * torch.randn(ROWS, LENGTH, 2 * WIDTH))
