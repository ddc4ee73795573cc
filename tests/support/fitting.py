"""Models and checks for the tests of `graphopt.torch.fit`, whose judge is eager mode."""

import copy

import torch
import transformers as hf
from torch import nn

import graphopt.torch


def fit(model, budget="60%", **options):
    return graphopt.torch.fit(model, budget, quiet=True, **options)


def block(width=32):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Net(nn.Module):
    """Residual blocks, with `between(self, h)` after each. It returns its loss."""

    def __init__(self, between=lambda net, h: h, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.between = between

    def forward(self, x):
        for each in self.blocks:
            x = self.between(self, x + each(x))
        return x.square().mean()


def rows(count=1024, seed=0):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))


def llama(words=256, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=words, **sizes | settings))


def tokens(batch=4, length=128, seed=0):
    ids = torch.randint(256, (batch, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def backward(model, step):
    model(rows(seed=step)).backward()


def train(model, run, steps):
    """All that the steps return and leave, and where they leave the generator."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(1)
    seen = []
    for step in range(steps):
        optimizer.zero_grad()
        seen.append(run(model, step))
        seen.append([None if each.grad is None else each.grad.clone() for each in model.parameters()])
        assert all(type(each) is torch.Tensor for each in seen[-1] if each is not None)
        optimizer.step()
    return seen, {name: each.detach() for name, each in model.state_dict().items()}, torch.rand(4)


def assert_as_eager(model, run=backward, budget="60%", steps=3, exact=True):
    """With `exact`, to the bit. Returns the report."""
    expected = train(copy.deepcopy(model), run, steps)
    found = train(fit(model, budget, exact=exact), run, steps)
    torch.testing.assert_close(found, expected, **({"rtol": 0, "atol": 0} if exact else {}))
    return graphopt.torch.report(model)
