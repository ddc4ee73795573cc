"""A module with ops that cannot be deferred meets the budgets that gradient checkpointing does."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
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
def group():
    """Gloo's own thread may be the last to hold a tensor, and the profiler would miss the release."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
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


def test_a_share_leaves_out_the_results_that_eager_mode_frees():
    model, x = Stack(lambda h: ByAddress.apply(h) + 1), rows()
    peak = measured_peak(lambda: copy.deepcopy(model)(x).backward())
    fit(model, "50%", exact=True)(x).backward()
    assert graphopt.torch.report(model).budget == pytest.approx(peak / 2, rel=0.1)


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


class Scaled(ByAddress):
    """No op sees its number."""

    @staticmethod
    def forward(ctx, h, scale):
        result = torch.empty_like(h)
        np.multiply(h.detach().numpy(), scale, out=result.numpy())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


SHARED_STATE = {
    "integer": (lambda number: number, lambda h, state: ByAddress.apply(h.roll(state, 0))),
    "number for a kernel": (float, Scaled.apply),
    "trained tensor": (
        lambda number: number * torch.ones(128, requires_grad=True),
        lambda h, state: ByAddress.apply(h + state),
    ),
    "sparse matrix": (
        lambda number: torch.eye(1024).roll(number, 0).to_sparse(),
        lambda h, state: torch.sparse.mm(state, h),
    ),
}


@pytest.mark.parametrize("name", SHARED_STATE)
def test_shared_state_that_changes_between_two_calls_is_refused(name):
    (make, use), shared = SHARED_STATE[name], {}
    model, loss = fit(Stack(lambda h: use(h, shared["state"])), 8 * 2**20), 0
    for number in (1, 2):
        shared["state"] = make(number)
        loss = loss + model(rows())
    with pytest.raises(graphopt.GraphoptError, match="did something else the second time"):
        loss.backward()


def under_autocast(model, step):
    with torch.autocast("cpu"):
        loss = model(rows(seed=step))
    loss.backward()


def with_assigned_weight(model, step):
    loss = model(rows(seed=step))
    model[0].up.weight.data = 2 * model[0].up.weight.data
    loss.backward()


def with_statistics_hook(model, step):
    total, calls = torch.zeros(()), []
    with model[0].up.register_forward_hook(lambda *x: calls.append(total.add_(x[2].detach().mean()).item())):
        model(rows(seed=step)).backward()
    return total, calls


def going_back_twice(model, step):
    loss = model(rows(seed=step))
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize(
    "run", [under_autocast, with_assigned_weight, with_statistics_hook, going_back_twice]
)
def test_a_second_call_is_as_the_first(run):
    model = Stack(lambda h: ByAddress.apply(h.float()))
    assert "recomputed whole" in str(assert_as_eager(model, run, 7 * 2**20, steps=2))


@torch.library.custom_op("tests::gram", mutates_args=())
def gram(h: torch.Tensor) -> torch.Tensor:
    return (h @ torch.ones(128, 128) / 128).float()


@torch.library.custom_op("tests::by_columns", mutates_args=())
def by_columns(h: torch.Tensor) -> torch.Tensor:
    return h.T.contiguous().T.float()


for each in (gram, by_columns):
    each.register_fake(lambda h: h.new_empty(h.shape, dtype=torch.float32))
    each.register_autograd(lambda _, gradient: gradient)


@pytest.mark.parametrize("op", [gram, by_columns])
def test_a_custom_op_has_its_callers_autocast_and_its_own_strides(op):
    assert_as_eager(Stack(lambda h: nn.functional.dropout(op(h.float()), 0.1), 3), under_autocast, "1GiB", 2)
