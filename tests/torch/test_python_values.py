"""A trace reads Python objects too: a loaded step follows the tensors in them, and watches the rest."""

import copy
import functools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphopt.torch
from graphopt import GraphoptError, GraphoptWarning

X = torch.linspace(-2, 2, 32).view(4, 8).sin()
WEIGHTS = torch.ones(8)


class Net(nn.Module):
    gain = 1.0

    def __init__(self, finish=lambda _, hidden: hidden, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.finish = nn.Linear(8, 8), finish
        vars(self).update(attributes)

    def forward(self, x, mask=None):
        hidden = self.finish(self, self.linear(x)) * self.gain
        return (hidden if mask is None else hidden * mask).square().mean()


class Masking:
    def __init__(self):
        self.mask, self.scale = torch.ones(8), 1.0

    def __call__(self, _, __, result):
        return result * self.mask * self.scale


def hooked():
    model = Net(hook=Masking())
    model.linear.register_forward_hook(model.hook)
    return model


def scaling(scale):
    return lambda _, hidden: hidden * scale


@dataclass
class Batch:
    x: torch.Tensor
    scale: float = 1.0


@pytest.fixture
def loaded(tmp_path):
    def load(model, *args, **settings):
        graphopt.torch.export(tmp_path / "step.json", model, args, **settings)
        return graphopt.torch.load(tmp_path / "step.json", model, settings.get("optimizer"))

    return load


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (Batch, lambda model, batch: model(batch.x)),
        (lambda x: transformers.BatchEncoding({"x": x}), lambda model, batch: model(**batch)),
        (lambda x: [SimpleNamespace(views=[x])], lambda model, batch: model(batch[0].views[0])),
        (torch.Tensor.numpy, lambda model, batch: model(torch.from_numpy(batch))),
    ],
)
def test_a_batch_in_an_object_is_read_at_each_step(loaded, wrap, loss):
    model = Net()
    step = loaded(model, wrap(X), loss=loss)
    assert torch.equal(step(wrap(X.cos())), model(X.cos()))


def test_the_other_contents_of_an_object_are_watched(loaded):
    step = loaded(Net(), Batch(X), loss=lambda model, batch: model(batch.x) * batch.scale)
    with pytest.raises(GraphoptError, match=r"arg0\.scale was 1\.0 .* but is 2\.0"):
        step(Batch(X, 2.0))
    step = loaded(Net(), transformers.BatchEncoding({"x": X}), loss=lambda model, batch: model(**batch))
    with pytest.raises(GraphoptError, match="mask"):
        step(transformers.BatchEncoding({"x": X, "mask": X}))


def test_a_tensor_argument_that_export_did_not_see_is_refused(loaded):
    with pytest.raises(GraphoptError, match="'mask' was not given to export"):
        loaded(Net(), X)(X, mask=X)
    with pytest.raises(GraphoptError, match=r"'arg0\.1' was not given to export"):
        loaded(Net(), [X], loss=lambda model, parts: model(sum(parts)))([X, X])


FOLLOWED = {
    "global": (
        lambda: Net(lambda _, hidden: hidden * WEIGHTS),
        lambda _, patch: patch.setitem(globals(), "WEIGHTS", X[0]),
    ),
    "array": (
        lambda: Net(lambda net, hidden: hidden * torch.from_numpy(net.mask), mask=np.ones(8, "float32")),
        lambda model, _: setattr(model, "mask", X[0].numpy()),
    ),
    "hook": (hooked, lambda model, _: model.hook.mask[:4].zero_()),
    "closure": (
        lambda: Net(scaling(torch.ones(8))),
        lambda model, _: setattr(model, "finish", scaling(X[0])),
    ),
}


@pytest.mark.parametrize("place", FOLLOWED)
def test_a_tensor_is_followed_wherever_it_lies(loaded, place, monkeypatch):
    make, change = FOLLOWED[place]
    model = make()
    step = loaded(model, X)
    before = step(X)
    change(model, monkeypatch)
    assert step(X) == model(X) != before


WATCHED = {
    "model.gain was 1.0": (Net, lambda _, patch: patch.setattr(Net, "gain", 2.0)),
    "model.linear.hooks.0.scale was 1.0": (hooked, lambda model, _: setattr(model.hook, "scale", 2.0)),
    "cell_contents was 2.0": (
        lambda: Net(scaling(2.0)),
        lambda model, _: setattr(model, "finish", scaling(3.0)),
    ),
    "model.finish was the lambda in": (Net, lambda model, _: setattr(model, "finish", scaling(3.0))),
    r"model.table.\(0, 1\) was 1.0": (
        lambda: Net(lambda net, hidden: hidden * net.table[0, 1], table={(0, 1): 1.0}),
        lambda model, _: model.table.update({(0, 1): 2.0}),
    ),
    "model.a and model.b were one tensor": (
        lambda: Net(lambda net, hidden: hidden * net.a + net.b, a=X, b=X),
        lambda model, _: setattr(model, "b", X.cos()),
    ),
}


@pytest.mark.parametrize("message", WATCHED)
def test_a_setting_is_watched_wherever_it_lies(loaded, message, monkeypatch):
    make, change = WATCHED[message]
    model = make()
    step = loaded(model, X)
    step(X)
    change(model, monkeypatch)
    with pytest.raises(GraphoptError, match=message):
        step(X)


def test_a_loss_may_reach_the_model_by_its_closure(loaded):
    model = Net()
    step = loaded(model, X, loss=lambda _, x: model(x))
    model.gain = 2.0
    with pytest.raises(GraphoptError, match=r"model\.gain was 1\.0"):
        step(X)


def masked(model, x, mask):
    return model(x, mask)


class MaskedLoss(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, model, x):
        return model(x, self.mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: lambda model, x: model(x, mask),
        lambda mask: lambda model, x, mask=mask: model(x, mask),
        lambda mask: functools.partial(masked, mask=mask),
        MaskedLoss,
        lambda mask: MaskedLoss(mask).forward,
    ],
    ids=["closure", "default", "partial", "module", "method"],
)
def test_a_step_follows_the_tensors_of_its_own_loss(loaded, make):
    model, masks = Net(), [X.cos(), X.cos()]
    steps = [loaded(model, X, loss=make(mask)) for mask in masks]
    masks[0].mul_(3)
    for step, mask in zip(steps, masks, strict=True):
        torch.testing.assert_close(step(X), model(X, mask))


def test_a_tensor_of_the_loss_may_be_replaced_and_is_in_the_file_for_other_processes(loaded, tmp_path):
    model, mask = Net(), X.cos()
    step = loaded(model, X, loss=lambda model, x: model(x, mask))
    mask = X.exp()
    torch.testing.assert_close(step(X), model(X, mask))
    torch.testing.assert_close(graphopt.torch.load(tmp_path / "step.json", Net())(X), model(X, X.cos()))


def carries(net, hidden):
    net.state = (hidden if net.state is None else hidden + net.state).detach()
    return hidden + net.state


def draws_once(net, hidden):
    if not hasattr(net, "noise"):
        net.noise = torch.rand(8)
    return hidden * net.noise


def caches(net, hidden):
    if net.state is None:
        net.state = torch.ones(hidden.shape).tril()
    return hidden * net.state


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (carries, "reads model.state and changes it"),
        (draws_once, "reads model.noise and changes it"),
        (lambda _, hidden: hidden * random.uniform(1, 2), "draws from Python's `random`"),
    ],
)
def test_what_would_differ_at_the_second_step_is_refused(loaded, finish, message):
    with pytest.raises(GraphoptError, match=message):
        loaded(Net(finish, state=None), X)


def test_a_cache_may_be_filled_by_an_eager_call(loaded):
    model = Net(caches, state=None)
    step = loaded(model, X)
    assert step(X) == model(X) == step(X)


def test_a_stock_classifier_is_evaluated_and_measured_between_steps(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=32, **sizes)).eval()
    fresh = copy.deepcopy(model)
    batch = {"input_ids": torch.arange(16).view(2, 8), "labels": torch.tensor([0, 1])}
    graphopt.torch.export(tmp_path / "before.json", model, (), batch)
    want = model(**batch, output_hidden_states=True).loss
    graphopt.torch.export(tmp_path / "after.json", model, (), batch)
    for name, target in [("before", model), ("after", fresh)]:
        with FlopCounterMode(display=False):
            torch.testing.assert_close(graphopt.torch.load(tmp_path / f"{name}.json", target)(**batch), want)
    model.config.problem_type = "regression"
    with pytest.raises(GraphoptError, match="problem_type was None"):
        graphopt.torch.load(tmp_path / "before.json", model)(**batch)


def test_an_update_that_would_surprise_is_named(loaded):
    encoder, model = nn.Linear(8, 8), Net()
    with pytest.raises(GraphoptError, match="parameters outside the step"):
        loaded(model, encoder(X), optimizer=torch.optim.SGD([*encoder.parameters(), *model.parameters()]))
    step = loaded(model, X, optimizer=torch.optim.SGD(model.parameters()))
    with torch.no_grad(), pytest.warns(GraphoptWarning, match="updates the parameters under no_grad"):
        step(X)


def test_an_axis_that_is_not_there_is_named(loaded):
    with pytest.raises(GraphoptError, match="'arg0' has no axis 2"):
        loaded(Net(), X, dynamic={"arg0": {2: "batch"}})
