"""A module with ops that cannot be deferred meets the budgets that gradient checkpointing does."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphopt.torch
from fitting import assert_as_eager, fit, rows
from torch_memory import measured_peak
from training_scripts.layers import ByAddress, neighbours


class Summed(torch.autograd.Function):
    """Ends a row-parallel layer, in place as Megatron does."""

    @staticmethod
    def forward(ctx, h):
        dist.all_reduce(h)
        ctx.mark_dirty(h)
        return h

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.mix, self.down, self.middle = (
            nn.Linear(32, 128),
            nn.Linear(128, 128),
            nn.Linear(128, 32),
            middle,
        )

    def forward(self, x):
        return x + self.down(self.middle(self.mix(self.middle(self.up(x)).tanh())).tanh())


class Stack(nn.ModuleList):
    checkpoints = False

    def __init__(self, middle, depth=8):
        torch.manual_seed(0)
        super().__init__(Block(middle() if isinstance(middle, type) else middle) for _ in range(depth))

    def forward(self, x):
        for each in self:
            x = checkpoint(each, x, use_reentrant=False) if self.checkpoints else each(x)
        return x.square().mean()


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


MIDDLES = {"addresses": ByAddress.apply, "sparse": neighbours, "collective": Summed.apply, "rrelu": nn.RReLU}


@pytest.mark.parametrize("name", MIDDLES)
@pytest.mark.usefixtures("group")
def test_it_needs_no_more_memory_than_checkpointing(name):
    def peak(model):
        model.zero_grad()
        return measured_peak(lambda: model(x).backward())

    model, x = Stack(MIDDLES[name]), rows()
    twin = copy.deepcopy(model)
    twin.checkpoints = True
    budget = int(1.1 * peak(twin))  # a plan leaves 8% for scratch
    assert budget < peak(model) / 2
    report = assert_as_eager(model, budget=budget, steps=2)
    assert "recomputed whole" in str(report) and report.verdict == "proved"
    assert peak(fit(model, budget, exact=True)) <= budget


def test_with_room_to_spare_nothing_is_called_twice():
    assert "recomputed whole" not in str(assert_as_eager(Stack(ByAddress.apply, 2), budget="1GiB", steps=1))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.log = nn.BatchNorm1d(128), 0, []
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, h):
        self.calls += 1
        self.log.append(self.calls)
        noise = torch.rand(h.shape, generator=self.generator) + np.random.rand()
        return ByAddress.apply(nn.functional.dropout(self.norm(h), 0.1) * self.calls + noise)


def test_a_second_call_changes_nothing_and_sees_nothing_of_later_changes():
    def run(model, step):
        np.random.seed(step)
        looks = []
        handle = model[0].up.register_forward_hook(lambda *_: looks.append(1))
        loss = model(rows(seed=step))
        model.eval()
        model[0].up.bias.data.add_(1)
        loss.backward()
        handle.remove()
        return looks, model.train()[0].middle.log.copy(), model[0].middle.generator.get_state()

    assert "recomputed whole" in str(assert_as_eager(Stack(Stateful, 4), run, "50%", steps=2))


@pytest.mark.parametrize("scale", [float, torch.tensor])
def test_a_module_that_does_something_else_the_second_time_is_refused(scale):
    settings = {"scale": 1.0}
    model = fit(Stack(lambda h: ByAddress.apply(h * scale(settings["scale"]))), "50%")
    loss = model(rows())
    settings["scale"] = 2.0
    with pytest.raises(graphopt.GraphoptError, match="the layer 7 was recomputed whole"):
        loss.backward()
