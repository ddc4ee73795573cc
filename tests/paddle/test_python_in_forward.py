"""Layers whose Python reads tensors or keeps them, under `fit` and `split`. Eager mode is the judge."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn.functional import dropout

from graphopt.paddle import fit, report, split
from paddle_memory import lowest_peak, peak_of


class Net(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1D(4)
        self.register_buffer("count", paddle.zeros([1]))
        self.function, self.kept, self.history = function, None, []

    def forward(self, x):
        return self.function(self, x, self.a(x))


def branches_on_its_input(net, x, h):
    return net.b(h) if x.sum() > 0 else h.tanh()


def branches_after_a_norm_and_dropout(net, x, h):
    dropout(x)
    h = dropout(net.norm(h))
    return dropout(net.b(h)) if (h > 0).sum() % 2 == 0 else h


def drops_layers(net, _, h):
    for _ in range(3):
        h = dropout(net.b(h)) if paddle.rand([1]) < 0.5 else h
    return h


def loops_and_slices(net, x, h):
    for _ in range((x > 0).sum() % 3):
        h = net.b(h)
    return h[: int(x[0].argmax()) + 1] * (x > 0).astype("int64").tolist()[0][0] + float(x.numpy().max())


def scales_by_a_number(_, __, h):
    return h / h.abs().max().item()  # through which no gradient passes


def reads_what_it_has_written(net, x, h):
    net.count += 1
    h[0] = 5.0
    h.scale_(2.0)
    return h * (h[0, 0].item() + int(net.count[0]))


def keeps_a_loss(net, _, h):
    net.kept = h.square().mean()
    return net.b(h)


def keeps_its_result(net, _, h):
    net.kept = h
    return h


def carries_a_state(net, _, h):
    h = h if net.kept is None else h + net.b(net.kept.mean(0))
    net.kept = h.detach()
    return h


def keeps_a_history(net, _, h):
    net.history = [*net.history[-1:], h.detach().mean()]
    return h * net.history[0]


def train(function, wrap):
    paddle.seed(0)
    net = Net(function)
    wrapped, optimizer, losses = wrap(net), paddle.optimizer.SGD(0.05, net.parameters()), []
    for step, rows in enumerate([5, 5, 5, 5, 6, 5, 5]):
        x = paddle.to_tensor(np.random.default_rng(step).standard_normal((rows, 4), "float32"))
        if step == 5:
            with paddle.no_grad():
                net(x)
        loss = wrapped(x).square().mean()
        loss += 0 if net.kept is None else net.kept.mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    state = {name: each.numpy() for name, each in net.state_dict().items()}
    return net, state | {"losses": losses, "next draw": paddle.rand([1]).numpy()}


@pytest.mark.parametrize(
    ("function", "most_plans"),
    [
        (branches_on_its_input, 4),
        (branches_after_a_norm_and_dropout, 4),
        (drops_layers, 5),
        (loops_and_slices, 7),
        (scales_by_a_number, 7),
        (reads_what_it_has_written, 7),
        (keeps_a_loss, 2),
        (keeps_its_result, 2),
        (carries_a_state, 4),
        (keeps_a_history, 4),
    ],
)
def test_training_follows_eager_mode(function, most_plans):
    _, wanted = train(function, lambda net: net)
    net, found = train(function, lambda net: fit(net, "min", effort=0.02, quiet=True))
    assert report(net).plans_made <= most_plans
    for each in (found, train(function, lambda net: split(net, ""))[1]):
        assert each.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_allclose(each[name], wanted[name], rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.idle_cores
def test_the_budget_holds_when_the_data_takes_the_longer_way():
    class Deep(nn.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = nn.LayerList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(32))

        def forward(self, x, depth):
            for block in self.blocks[: int(depth)]:
                x = block(x)
            return x.mean() if x.isfinite().all() else x.sum()

    x, budget = paddle.randn([4096, 64]), 20 * 2**20
    plain, net = Deep(), fit(Deep(), budget, quiet=True)
    net(x, paddle.to_tensor(1)).backward()
    deepest = paddle.to_tensor(32)
    assert lowest_peak(lambda: net(x, deepest).backward(), budget) <= budget
    assert peak_of(lambda: plain(x, deepest).backward()) > budget
