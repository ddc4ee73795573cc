"""A small language model that is streamed from a disk, and its training loop."""

import torch
from torch import nn
from torch.nn import functional as F

from graphopt.torch import fit
from graphopt.torch._lazy.streamed import StreamedTensor

WIDTH, WORDS = 256, 300
MEMORY = 4 * 2**20  # of which the weights, gradients and Adam's state would take about four times


class Language(nn.Module):
    def __init__(self, depth=12):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))
            for _ in range(depth)
        )
        self.head.weight = self.embedding.weight

    def forward(self, words):
        x = self.embedding(words)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.head(x) / WIDTH, words.roll(1))


def words(seed, count=64):
    return torch.randint(WORDS, (count,), generator=torch.Generator().manual_seed(seed))


def streamed_model(folder, model=None, **options):
    options = {"device_memory": MEMORY, "exact": True, "effort": 0.02, "quiet": True} | options
    model = fit(model or Language(), disk=folder, **options)
    assert type(model.blocks[0][1].weight) is StreamedTensor
    return model


def train(model, optimizer, steps=range(3), batches=1, clips=False):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        for batch in range(batches):
            (loss := model(words(step + 10 * batch))).backward()
            losses.append(loss.item())
        if clips:
            losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def assert_same(model, plain):
    for (name, own), other in zip(model.state_dict().items(), plain.state_dict().values(), strict=True):
        assert torch.equal(own, other), name
