"""Seeded random models with writes, aliases, randomness and autocast, held to eager mode by both routes.

GRAPHOPT_FIRST_SEED and GRAPHOPT_MODELS choose which are tried.
"""

import contextlib
import copy
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import graphopt
import graphopt.torch

WIDTH = 8
FIRST = int(os.environ.get("GRAPHOPT_FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("GRAPHOPT_MODELS", 4)))
PIPELINES = [
    "recompute",
    "auto-recompute{max_overhead=500%}",
    "auto-recompute{policy=fusion aggressive}",
    "offload{min_size=1}",
    "recompute,offload{min_size=1 prefetch=3},cse,dce",
]
SEARCHES = ["fit{budget=min}", "offload{min_size=1},fit{host_memory=1g}"]  # which take seconds


# Each statement takes the model, a layer and two earlier values, and gives a new value. A statement that
# writes gets a tensor that autograd has not saved, as eager mode requires.
def project(model, layer, a, b):
    return layer(a).tanh()


def mix(model, layer, a, b):
    return (a * b.sin() + a).cos()


def write_through_a_view(model, layer, a, b):
    fresh = a + 1
    fresh[..., ::2] += b[..., 1::2]
    fresh.transpose(0, 1)[0].mul_(0.5)
    return fresh.relu_()


def read_before_and_after_a_write(model, layer, a, b):
    fresh = a - b
    alias = fresh.view(-1)
    before = (2 * fresh).sin()
    alias.add_(1)
    return before * fresh.sin()


def drop(model, layer, a, b):
    return F.dropout(a.contiguous(), 0.3).sin()


def add_noise(model, layer, a, b):
    return (a + torch.randn(WIDTH) * torch.rand(b.shape)).tanh()


def in_half_precision(model, layer, a, b):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(F.gelu(layer(a + b))).float()


def count(model, layer, a, b):
    result = (a * (model.count * 0.5).sin()).cos()
    model.count.add_(1)
    return result


def rebind(model, layer, a, b):
    result = (a * model.mean).sin()
    model.mean = 0.5 * model.mean + b.detach().float().mean((0, 1))
    return result


def normalize_channels(model, layer, a, b):
    """Its fake result has other strides than its real one."""
    return layer(model.norm(a.transpose(1, 2)).transpose(1, 2))


def checkpointed(model, layer, a, b):
    return checkpoint(lambda a, b: F.dropout(layer(a).sin().contiguous(), 0.2) * b, a, b, use_reentrant=False)


def stop_gradient(model, layer, a, b):
    return a.clone() * b.detach().cos()


def restride(model, layer, a, b):
    return a.transpose(0, 1).sin().transpose(0, 1) + b[:1].expand_as(a)


STATEMENTS = [
    project,
    project,
    mix,
    write_through_a_view,
    read_before_and_after_a_write,
    drop,
    add_noise,
    in_half_precision,
    count,
    rebind,
    normalize_channels,
    checkpointed,
    stop_gradient,
    restride,
]


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("count", torch.ones(WIDTH))
        self.register_buffer("mean", torch.ones(WIDTH))
        self.input_write = choose.choice(["none", "residual", "slice", "without gradient"])
        self.statements = [
            (choose.choice(STATEMENTS), choose.randrange(1, 4), choose.randrange(position + 1))
            for position in range(choose.randint(5, 9))
        ]
        self.returned = choose.randrange(len(self.statements))
        self.batch_requires_grad = choose.random() < 0.5
        self.has_hooks = choose.random() < 0.5

    def forward(self, x):
        branch = self.layers[0]((2 * x).tanh())
        if self.input_write == "residual":
            x += branch
        elif self.input_write == "slice":
            x[:, 1:] += branch[:, :-1]
        elif self.input_write == "without gradient":
            x.detach().mul_(0.5)
        values = [(x + branch).sin()]
        for statement, layer, other in self.statements:
            values.append(statement(self, self.layers[layer], values[-1], values[other]))
        extra = values[self.returned] + 1
        return (values[-1] * (2 * extra).sin()).square().mean(), extra


def by_autograd(forward):
    """The caller overwrites the batch and a result before the backward pass. Eager mode has saved neither."""

    def step(model, x):
        hooks = torch.autograd.graph.save_on_cpu if model.has_hooks else contextlib.nullcontext
        with hooks():  # which hide PyTorch's own check for overwritten tensors
            loss, extra = forward(x)
        written = x.detach().clone()
        x.detach().fill_(7)
        extra.detach().fill_(9)
        loss.backward()
        return loss, written

    return step


def train(original, make_step):
    model = copy.deepcopy(original)
    step = make_step(model)
    torch.manual_seed(1)
    found = {}
    for number in range(2):
        leaf = torch.randn(6, 32, WIDTH, requires_grad=model.batch_requires_grad)
        loss, written = step(model, leaf.clone())
        results = {
            "loss": loss,
            "batch": written,
            "batch.grad": leaf.grad,
            "generator": torch.get_rng_state(),
        }
        results |= {f"{name}.grad": p.grad for name, p in model.named_parameters()} | model.state_dict()
        found |= {(number, name): each.detach().clone() for name, each in results.items() if each is not None}
    return found


def assert_as_eager(got, want, model):
    """Gradients may be summed in another order, and a cast to bf16 magnifies that to its own precision."""
    assert got.keys() == want.keys()
    share = 2**-8 if any(statement is in_half_precision for statement, _, _ in model.statements) else 2e-5
    largest = max(tensor.norm() for (_, name), tensor in want.items() if name.endswith(".grad"))
    for key, tensor in want.items():
        assert (got[key].double() - tensor).norm() <= share * (tensor.double().norm() + largest / 100), key
    assert torch.equal(got[1, "generator"], want[1, "generator"])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_backend_agrees_with_eager_mode(seed):
    model = Generated(seed)
    want = train(model, by_autograd)
    for passes in (PIPELINES[1], SEARCHES[seed % 2] if seed % 3 == 0 else PIPELINES[seed % len(PIPELINES)]):
        torch.compiler.reset()
        settings = {"backend": "graphopt", "options": {"passes": passes}, "fullgraph": True}
        got = train(model, lambda twin, settings=settings: by_autograd(torch.compile(twin, **settings)))
        assert_as_eager(got, want, model)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_pipeline_on_a_file_agrees_with_eager_mode(seed, tmp_path):
    model = Generated(seed)
    example = torch.randn(6, 32, WIDTH, requires_grad=model.batch_requires_grad)
    graphopt.torch.export(tmp_path / "step.json", model, (example,))

    def loaded(twin):
        step = graphopt.torch.load(tmp_path / "out.json", twin)
        return lambda _, x: (step(x), x)

    graphopt.rewrite(tmp_path / "step.json", tmp_path / "out.json", "")
    plain = train(model, loaded)
    assert_as_eager(plain, train(model, by_autograd), model)
    changed = 0
    for passes in [*PIPELINES, SEARCHES[seed % 2]]:
        report = graphopt.rewrite(tmp_path / "step.json", tmp_path / "out.json", passes)
        changed += any(entry["changed"] for entry in report["passes"])
        got = train(model, loaded)
        assert [key for key in plain if not torch.equal(got[key], plain[key])] == [], passes
    assert changed >= 4
