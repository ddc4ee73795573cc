"""However a loss over large logits is written, it fits in a fifth of eager mode's peak."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from graphopt.torch import fit
from torch_memory import measured_peak

ROWS, LENGTH, WORDS = 4, 128, 2048
GENERATOR = torch.Generator().manual_seed(0)
X, LABELS = (
    torch.randn(ROWS, LENGTH, 8, generator=GENERATOR),
    torch.randint(WORDS, (ROWS, LENGTH), generator=GENERATOR),
)
SOFT, WEIGHTS = torch.rand(ROWS, LENGTH, WORDS, generator=GENERATOR), torch.rand(WORDS, generator=GENERATOR)
LOSSES = {
    "rows and labels": lambda z: (
        -z.flatten(0, 1).log_softmax(1)[torch.arange(ROWS * LENGTH), LABELS.flatten()].mean()
    ),
    "two ranges, and labels from the end": lambda z: z.log_softmax(2)[
        torch.arange(ROWS)[:, None], torch.arange(LENGTH), LABELS - WORDS
    ].mean(),
    "classes on the second axis": lambda z: F.cross_entropy(z.transpose(1, 2), LABELS),
    "those with weights": lambda z: F.cross_entropy(z.transpose(1, 2), LABELS, WEIGHTS, ignore_index=5),
    "binary with logits": lambda z: F.binary_cross_entropy_with_logits(z, SOFT, pos_weight=WEIGHTS),
    "binary": lambda z: F.binary_cross_entropy(z.sigmoid(), SOFT),
    "squared": lambda z: F.mse_loss(z, SOFT),
    "huber": lambda z: F.huber_loss(z, SOFT, reduction="sum"),
    "the best as a metric": lambda z: (
        (z.detach().topk(5).indices == LABELS[..., None]).float().mean()
        + F.cross_entropy(z.flatten(0, 1), LABELS.flatten())
    ),
    "the best in the loss": lambda z: z.log_softmax(-1).topk(3).values.mean(),
    "entropy beside it": lambda z: (
        F.cross_entropy(z.flatten(0, 1), LABELS.flatten())
        + (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()
    ),
}


def step(model, loss):
    model.zero_grad()
    (value := loss(model(X))).backward()
    return [value.detach(), *(each.grad for each in model.parameters())]


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_tiled(name):
    torch.manual_seed(0)
    plain, loss = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, WORDS)), LOSSES[name]
    budget = measured_peak(lambda: step(plain, loss)) // 5
    model = fit(copy.deepcopy(plain), budget, effort=0.1)
    for found, expected in zip(step(model, loss), step(plain, loss), strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()
    assert measured_peak(lambda: step(model, loss)) <= budget


def test_rows_in_another_order_are_not_taken_for_a_range():
    plain, rows = nn.Linear(8, WORDS), torch.arange(ROWS * LENGTH).flip(0)
    loss = lambda z: (z.flatten(0, 1)[rows, LABELS.flatten()] * X[..., 0].flatten()).sum()  # noqa: E731
    for found, expected in zip(step(fit(copy.deepcopy(plain), "1GiB"), loss), step(plain, loss), strict=True):
        assert torch.equal(found, expected)
