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
MASK = LABELS % 4 > 0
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
    "masked": lambda z: F.cross_entropy(z[MASK], LABELS[MASK]),
    "shifted, capped and masked": lambda z: F.cross_entropy(
        (30 * (z[:, :-1] / 30).tanh())[MASK[:, 1:]], LABELS[:, 1:][MASK[:, 1:]]
    ),
    "positions, some twice": lambda z: z[:, LABELS[0] % LENGTH].logsumexp(-1).mean(),
    "a loop over rows": lambda z: torch.stack([row.logsumexp(-1) for row in z[:, 1:]]).square().mean(),
    "one with labels": lambda z: torch.stack(
        [row.log_softmax(1).gather(1, labels[:, None]) for row, labels in zip(z, LABELS, strict=True)]
    ).mean(),
    "a loop over chunks": lambda z: (
        torch.cat([(part.softmax(1) * WEIGHTS).sum(1) for part in z[:, 1:].flatten(0, 1).split(100)])
        .square()
        .mean()
    ),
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


LOOK_ALIKES = {
    "softmax over a chunk's rows": lambda z: torch.cat(
        [part.softmax(0) for part in z.flatten(0, 1).split(64)]
    ),
    "softmax over a row's first axis": lambda z: torch.stack([row.softmax(0) for row in z]),
    "rows in another order": lambda z: torch.stack([row.exp() for row in z.unbind()[::-1]]),
    "some of the rows": lambda z: torch.stack([row.exp() for row in z.unbind()[1:]]),
    "one row twice": lambda z: torch.stack([z[i].exp() for i in (0, 0, 2, 3)]),
    "a factor for each row": lambda z: torch.stack([row * (1 + i) for i, row in enumerate(z)]),
    "a vector for each row": lambda z: torch.stack([row * SOFT[i, 0] for i, row in enumerate(z)]),
    "one matrix for all chunks": lambda z: torch.cat(
        [part * SOFT[0] for part in z.flatten(0, 1).split(LENGTH)]
    ),
    "a chunk's own mean": lambda z: torch.cat([part - part.mean() for part in z.split(1)]),
    "a square tensor's columns": lambda z: torch.stack(
        [column.exp() for column in z.view(4, 4, -1).unbind(1)]
    ),
    "rows that are mixed first": lambda z: z.softmax(1)[MASK],
    "a slice of the classes": lambda z: z[..., 5:][MASK],
    "rows of a transpose": lambda z: z.transpose(0, 1)[MASK.T],
    "rows from the end, with a step": lambda z: z[:, 1::2][-1 - LABELS[0] % ROWS, LABELS[1] % 64],
    "a factor for each position": lambda z: (z * X[..., :1])[MASK],
    "no rows": lambda z: torch.cat([z[LABELS < 0], z[0]]),
    "rows beside the whole": lambda z: z[MASK] + z.mean(),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_looks_like_a_choice_of_rows_or_a_loop_over_them_is_right(name):
    def loss(z):
        result = LOOK_ALIKES[name](z)
        return (result * torch.arange(result.numel()).view(result.shape).sin()).square().sum()

    torch.manual_seed(0)
    plain = nn.Linear(8, WORDS)
    for found, expected in zip(step(fit(copy.deepcopy(plain), "1GiB"), loss), step(plain, loss), strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


def test_a_head_that_is_a_plain_matrix_is_masked_too():
    class Head(nn.Linear):
        def forward(self, x):
            return x.tanh() @ self.weight

    plain, loss = Head(WORDS, 8, bias=False), LOSSES["masked"]
    model = fit(copy.deepcopy(plain), measured_peak(lambda: step(plain, loss)) // 5, effort=0.1)
    torch.testing.assert_close(step(model, loss), step(plain, loss))


def test_a_nan_in_a_row_that_is_not_chosen_reaches_the_heads_gradient():
    x, plain = X.clone(), nn.Linear(8, WORDS)
    x[(*(~MASK).nonzero()[0], 3)] = torch.nan
    model = fit(copy.deepcopy(plain), "50%", effort=0.05, quiet=True)
    for each in (plain, model):
        LOSSES["masked"](each(x)).backward()
    assert plain.weight.grad.isnan().any()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad, equal_nan=True)


def test_rows_in_another_order_are_not_taken_for_a_range():
    plain, rows = nn.Linear(8, WORDS), torch.arange(ROWS * LENGTH).flip(0)
    loss = lambda z: (z.flatten(0, 1)[rows, LABELS.flatten()] * X[..., 0].flatten()).sum()  # noqa: E731
    for found, expected in zip(step(fit(copy.deepcopy(plain), "1GiB"), loss), step(plain, loss), strict=True):
        assert torch.equal(found, expected)
