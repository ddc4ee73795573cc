"""QLoRA with bitsandbytes."""

import copy
import pickle

import bitsandbytes
import pytest
import torch
from torch import nn

import graphopt.torch


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = bitsandbytes.nn.Linear4bit(inputs, outputs, bias=False, quant_type="nf4")
        self.adapter = nn.Sequential(nn.Linear(inputs, 4), nn.Linear(4, outputs))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def mlps(count, width):
    return nn.Sequential(
        *(
            nn.Sequential(Adapted(width, 16 * width), nn.GELU(), Adapted(16 * width, width))
            for _ in range(count)
        )
    )


def test_a_4_bit_mlp_is_tiled_and_keeps_eager_modes_gradients():
    torch.manual_seed(0)
    plain, x = mlps(1, 64).to("cpu"), torch.randn(2, 512, 64)
    model = graphopt.torch.fit(copy.deepcopy(plain), "25%", effort=0.05, quiet=True)
    for each in (plain, model):
        each(x).square().mean().backward()
    assert any(note.startswith("tiled") and "base" in note for note in graphopt.torch.report(model).notes)
    for own, other in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_largest_counts_a_weight_as_4_bits_before_it_is_quantized_too(device):
    with torch.device(device):
        model = mlps(1, 256).to(device)
    found = graphopt.torch.largest(model, lambda n: torch.empty(n, 256, device="meta"), "64MiB", limit=8)
    assert found == 8 and "on the GPU: 1.15 MiB of weights" in found.explain()  # 8 MiB in float32
    assert type(pickle.loads(pickle.dumps(found))) is int
