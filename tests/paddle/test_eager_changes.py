"""What eager code changes around a split pair: it is obeyed, or refused by name."""

import copy
import functools
import random

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
from graphopt import GraphoptError

TEMPERATURE = 1.0


class Settings:
    scale = 1.0


class Adapted(nn.Layer):
    def __init__(self):
        super().__init__()
        self.base, self.norm = nn.Linear(8, 8), nn.BatchNorm1D(8)
        self.adapters = nn.LayerDict({name: nn.Linear(8, 8) for name in ("first", "second")})
        self.active, self.settings, self.activation = "first", Settings(), nn.Tanh()

    def forward(self, x):
        return self.activation(self.norm(self.base(x)) + self.adapters[self.active](x)) * self.settings.scale


class Counting(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.calls = nn.Linear(8, 8), nn.Linear(8, 8), 0

    def forward(self, x):
        self.calls += 1
        return self.second(paddle.sin(self.first(x) * self.calls))


class Averaging(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("mean", paddle.ones([8]))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.mean(0)
        return paddle.sin(self.linear(x) + self.mean) ** 2


class Viewed(nn.Layer):
    """Recomputing the sine reads the tensor that the result is a view of."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x)
        return hidden.reshape([-1]), self.second(paddle.sin(2 * hidden))


class Overwriting(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        x[:, :4] = 0.0
        return self.linear(paddle.sin(x))


def twins(make, passes="recompute"):
    paddle.seed(0)
    ours = make()
    return graphopt.paddle.split(ours, passes), ours, copy.deepcopy(ours)


def assert_same_gradients(ours, theirs):
    for (name, got), want in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            np.testing.assert_allclose(
                got.grad.numpy(), want.grad.numpy(), rtol=1e-4, atol=1e-5, err_msg=name
            )


CHANGES = {
    "adapter": lambda layer: setattr(layer, "active", "second"),
    "setting": lambda layer: setattr(layer.settings, "scale", 3.0),
    "sublayer": lambda layer: setattr(layer, "activation", nn.Sigmoid()),
    "hook": lambda layer: layer.base.register_forward_post_hook(lambda _, __, result: paddle.sin(result)),
    "gradient hook": lambda layer: layer.base.weight.register_hook(lambda gradient: 2 * gradient),
    "mode": lambda layer: layer.norm.eval(),
    "frozen": lambda layer: setattr(layer.base.weight, "stop_gradient", True),
    "parameter": lambda layer: setattr(layer.base, "bias", layer.create_parameter([8], is_bias=True)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_split_layer_obeys_a_change(change):
    split, ours, theirs = twins(Adapted)
    x = paddle.randn([16, 8])
    for forward, layer in ((split, ours), (theirs, theirs)):
        forward(x)
        CHANGES[change](layer)
        forward(x).square().sum().backward()
    assert_same_gradients(ours, theirs)


def test_a_layer_is_rewritten_once_while_nothing_changes():
    split, _, _ = twins(Adapted)
    for _ in range(3):
        split(paddle.randn([16, 8])).sum().backward()
    assert len(split.reports) == 1


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (Counting, "auto-recompute{max_overhead=900%}"),
        (Averaging, "recompute{segments=Averaging}"),
        (Averaging, ""),
    ],
)
def test_two_calls_before_one_backward_pass_of_a_layer_that_changes_itself(make, passes):
    split, ours, theirs = twins(make, passes)
    x = paddle.randn([2, 256, 8])
    for forward in (split, theirs):
        (forward(x[0]) * forward(x[1])).sum().backward()
    assert all(entry["changed"] for report in split.reports for entry in report["passes"])
    assert_same_gradients(ours, theirs)


def test_a_result_may_be_overwritten_although_the_plan_saves_its_storage():
    split, ours, theirs = twins(Viewed, "auto-recompute{max_overhead=900%}")
    x = paddle.randn([256, 8])
    for forward in (split, theirs):
        flat, result = forward(x)
        with paddle.no_grad():
            flat.zero_()
        result.square().sum().backward()
    assert split.reports[0]["passes"][1]["changed"]
    assert_same_gradients(ours, theirs)


def test_a_write_to_an_argument_reaches_the_caller():
    split, _, theirs = twins(Overwriting)
    batches = [paddle.ones([16, 8]) for _ in range(2)]
    results = [forward(x) for forward, x in zip((split, theirs), batches, strict=True)]
    np.testing.assert_allclose(results[0].numpy(), results[1].numpy(), rtol=1e-6)
    np.testing.assert_array_equal(batches[0].numpy(), batches[1].numpy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("adapter", "layer.active was 'first' when the pair was loaded, but is 'second'"),
        ("mode", "layer.norm.training was True"),
        ("hook", "layer.base._forward_post_hooks was"),
        ("parameter", "layer.base._parameters was"),
    ],
)
def test_a_loaded_pair_refuses_a_change_by_name(change, message, tmp_path):
    layer, x = Adapted(), paddle.randn([16, 8])
    path = graphopt.paddle.save_forward(
        tmp_path / "forward", layer, [InputSpec([16, 8], name="x", stop_gradient=True)]
    )
    graphopt.rewrite(path, tmp_path / "pair.json", "backward,split")
    pair = graphopt.paddle.load_split(tmp_path / "pair.manifest.json", layer)
    layer.base.eval()  # which it does not read
    pair(x)[0].sum().backward()
    assert layer.adapters["second"].weight.grad is None
    with pytest.raises(GraphoptError, match="'x' needs a gradient"):
        pair(layer.base(x))
    CHANGES[change](layer)
    with pytest.raises(GraphoptError, match=message):
        pair(x)


def test_a_feed_is_not_truncated_to_integers(tmp_path):
    layer = nn.Embedding(10, 4)
    optimizer = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
    path = graphopt.paddle.save(
        tmp_path / "step", layer, paddle.mean, optimizer, [InputSpec([2], "int64", "x")]
    )
    trainer = graphopt.paddle.load(path, tmp_path / "step")
    trainer.step(x=[1.0, 2.0])
    with pytest.raises(GraphoptError, match="'x' has values that int64 cannot hold"):
        trainer.step(x=[1.5, 2.0])


class Tempered(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(8, 8), functools.partial(nn.functional.elu, alpha=1.0)
        self.scale, self.mask, self.modes = np.float32(1), np.ones(8, "float32"), set()

    def forward(self, x):
        scale = float(self.scale) / TEMPERATURE
        scale *= random.uniform(1, 2) if "python" in self.modes else 1
        scale *= np.random.uniform(1, 2) if "numpy" in self.modes else 1
        return self.activation(self.linear(x)) * paddle.to_tensor(self.mask) * scale


PYTHON_CHANGES = {
    "global": lambda _, patch: patch.setitem(globals(), "TEMPERATURE", 2.0),
    "scalar": lambda layer, _: setattr(layer, "scale", np.float32(2)),
    "array": lambda layer, _: layer.mask[:4].fill(0),
    "partial": lambda layer, _: layer.activation.keywords.update(alpha=3.0),
    "draw": lambda layer, _: layer.modes.add("python"),
    "draw of NumPy's": lambda layer, _: layer.modes.add("numpy"),
}


@pytest.mark.parametrize("change", PYTHON_CHANGES)
def test_a_split_layer_follows_python_values(change, monkeypatch):
    split, ours, _ = twins(Tempered)
    x = paddle.randn([16, 8])
    split(x)
    PYTHON_CHANGES[change](ours, monkeypatch)
    for seed in range(2):
        results = []
        for forward in (split, ours):
            random.seed(seed)
            np.random.seed(seed)
            results.append(forward(x).numpy())
        np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)
