"""The budget of `graphopt.paddle.fit` holds at every step, and a plan serves more than one shape."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

import graphopt
from graphopt.paddle import fit, report
from paddle_llama import Llama
from paddle_memory import MIB, lowest_peak, peak_of

QUICK = {"effort": 0.05, "quiet": True}


class Stack(nn.Layer):
    def __init__(self, depth=12):
        paddle.seed(0)
        super().__init__()
        parts = lambda: (nn.Linear(64, 64), nn.BatchNorm1D(64), nn.GELU(), nn.Dropout(0.1))  # noqa: E731
        self.blocks, self.depth = nn.LayerList(nn.Sequential(*parts()) for _ in range(depth)), depth
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        for block in self.blocks[: self.depth]:
            x = x + block(x)
        return self.head(x)


def assert_same_step(layer, plain, loss):
    found = []
    for net in (layer, plain):
        paddle.seed(1)
        net.clear_gradients(set_to_zero=False)
        (value := loss(net)).backward()
        gradients = [each.grad.flatten() for each in net.parameters() if each.grad is not None]
        state = [each.flatten() for each in net.state_dict().values()]
        found.append([value, paddle.concat(gradients), paddle.concat(state), paddle.rand([2])])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5 * theirs.abs().max().item())


@pytest.mark.idle_cores
def test_calls_that_await_one_backward_pass_keep_to_the_budget_from_the_first_step():
    budget, batches = 56 * MIB, paddle.randn([3, 4096, 64]).unbind()  # one call fits, and two do not
    plain, layer = Stack(), fit(Stack(), budget, **QUICK)
    loss = lambda net: sum(map(net, batches)).square().mean()  # noqa: E731
    assert_same_step(layer, plain, loss)

    def start_afresh():
        fit(layer, budget, **QUICK).clear_gradients(set_to_zero=False)

    assert lowest_peak(lambda: loss(layer).backward(), budget, start_afresh) <= budget
    assert peak_of(lambda: loss(plain).backward()) > 2 * budget


def test_an_earlier_call_is_planned_anew_to_leave_room_for_a_later_ones_gradients():
    def wide():
        paddle.seed(0)
        return nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(256, 256), nn.GELU())))

    plain, layer, x = wide(), fit(wide(), 20 * MIB, **QUICK), paddle.randn([1024, 256])
    assert_same_step(layer, plain, lambda net: net(x).square().mean())
    alone = report(layer).peak_after
    assert_same_step(layer, plain, lambda net: (net(x) - net(-x)).square().mean())
    assert report(layer).peak_after + 3 * MIB <= 20 * MIB < alone + 3 * MIB  # which the gradients take


@pytest.mark.idle_cores
def test_a_step_that_grows_on_the_same_batch_is_planned():
    budget, x = 24 * MIB, paddle.randn([4096, 64])
    layer = fit(Stack(), budget, **QUICK)
    layer.depth = 1
    layer(x).mean().backward()
    assert report(layer).verdict == "unchanged"
    layer.depth = 12
    assert lowest_peak(lambda: layer(x).mean().backward(), budget) <= budget < report(layer).peak_before


def test_a_loss_beyond_the_budget_is_refused_unless_it_is_another_layers():
    layer, x, wide = fit(Stack(2), 4 * MIB, **QUICK), paddle.randn([512, 64]), nn.Linear(4, 4096)
    loss = wide(layer(x)).square().mean()
    with pytest.raises(graphopt.GraphoptError, match="compute the loss inside the layer"):
        loss.backward()
    assert wide.weight.grad is None
    del loss
    nn.Sequential(layer, wide)(x).square().mean().backward()


@pytest.mark.idle_cores
def test_one_plan_serves_other_lengths_within_the_budget():
    def llama():
        paddle.seed(0)
        return Llama(words=64, width=64, depth=4)

    budget = 24 * MIB
    plain, layer = llama(), fit(llama(), budget, **QUICK)
    for rows, length in [(8, 192), (8, 184), (8, 176), (8, 161), (8, 9), (8, 2), (1, 33), (3, 17)]:
        tokens = paddle.randint(64, shape=[rows, length])
        assert_same_step(layer, plain, lambda net, tokens=tokens: net(tokens))
    assert report(layer).plans_made == 2  # for the first length, and for any
    tokens = paddle.randint(64, shape=[8, 216])
    assert lowest_peak(lambda: layer(tokens).backward(), budget) <= budget
    assert peak_of(lambda: plain(tokens).backward()) > 2 * budget


def test_a_number_that_changes_at_every_step_takes_one_more_plan():
    class Annealed(Stack):
        def forward(self, x, weight):
            return super().forward(x * weight)

    plain, layer, x = Annealed(4), fit(Annealed(4), "70%", **QUICK), paddle.randn([256, 64])
    for weight in (0.1, 0.2, -0.3, 0.0, 7.0):
        assert_same_step(layer, plain, lambda net, weight=weight: net(x, weight).square().mean())
    assert report(layer).plans_made == 2


def test_a_plan_with_tiles_serves_other_lengths():
    paddle.seed(0)
    plain = Llama(8000, 16, 1)
    layer = fit(copy.deepcopy(plain), 6 * MIB, **QUICK)
    for length in (60, 72, 66, 57, 69, 3):
        tokens = paddle.randint(8000, shape=[4, length])
        assert_same_step(layer, plain, lambda net, tokens=tokens: net(tokens))
    assert (report(layer).verdict, report(layer).plans_made) == ("rounding", 2)
    assert report(layer).peak_after <= 6 * MIB < report(layer).peak_before / 2
