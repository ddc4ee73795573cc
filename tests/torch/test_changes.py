"""What changes around a step, in the model, the optimizer or the caller: it is obeyed, or refused by name."""

import contextlib
import copy
import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fitting
import graphopt
import graphopt.torch
from graphopt import GraphoptError, GraphoptWarning
from stock_torch import assert_same_bits, batches_of, compiled, momentum, train, without_gradients

TEMPERATURE = 2.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.25))
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.adapters = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("first", "second")})
        self.active, self.config = ["first"], SimpleNamespace(scale=2.0, unread=0)
        self.mask = torch.ones(8)

    def forward(self, x):
        hidden = self.frozen(self.body(x))
        for name in self.active:
            hidden = hidden + self.adapters[name](hidden)
        return (hidden * self.mask * self.config.scale / TEMPERATURE).square().mean()


X = torch.linspace(-2, 2, 128).view(16, 8).sin()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("changes"), Net()
    graphopt.torch.export(folder / "whole.json", model, (X,), optimizer=momentum(model))
    graphopt.torch.export(folder / "gradients.json", model, (X,))
    return folder


def loaded(folder, passes, model, example, optimizer=None):
    graphopt.torch.export(folder / "in.json", model, example, optimizer=optimizer)
    report = graphopt.rewrite(folder / "in.json", folder / "out.json", passes)
    assert all(entry["changed"] for entry in report["passes"])
    return graphopt.torch.load(folder / "out.json", model, optimizer)


REFUSED = {
    "'body.0.weight' is frozen": lambda model, _: model.body[0].weight.requires_grad_(False),
    "model.frozen.bias was the frozen tensor": lambda model, _: model.frozen.requires_grad_(),
    "model.body.1.training was True": lambda model, _: model.body[1].eval(),
    "model.body.3.p was 0.25": lambda model, _: setattr(model.body[3], "p", 0.5),
    "model.active.0 was 'first'": lambda model, _: setattr(model, "active", ["second"]),
    r"model.active was \['first'\]": lambda model, _: model.active.append("second"),
    "model.config.scale was 2.0": lambda model, _: setattr(model.config, "scale", 3.0),
    "model.body.2 was Tanh .* but is GELU": lambda model, _: model.body.__setitem__(2, nn.GELU()),
    r"model.body was \['0', '1', '2', '3'\]": lambda model, _: model.body.append(nn.GELU()),
    "model.body.0 .* with the hooks print": lambda model, _: model.body[0].register_forward_hook(print),
    "model.body.2 .* with the hooks print": lambda model, _: model.body[2].register_full_backward_hook(print),
    "model.frozen .* with the hooks tanh": lambda model, _: setattr(model.frozen, "forward", torch.tanh),
    "'body.0.bias' has a gradient hook": lambda model, _: model.body[0].bias.register_hook(print),
    "'body.1.bias' has a gradient hook": lambda model, _: model.body[
        1
    ].bias.register_post_accumulate_grad_hook(print),
    "the optimizer has a step hook": lambda _, optimizer: optimizer.register_step_pre_hook(print),
    "'body.0.weight' was exported in group 0 .* no group": lambda _, optimizer: optimizer.param_groups[0][
        "params"
    ].pop(0),
    "needs other state": lambda _, optimizer: optimizer.param_groups[0].update(momentum=0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_change_after_export_is_refused_by_name_before_anything_moves(message, files):
    model = Net()
    optimizer = momentum(model)
    step = graphopt.torch.load(files / "whole.json", model, optimizer)
    step(X)
    REFUSED[message](model, optimizer)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(GraphoptError, match=message):
        step(X)
    assert_same_bits(model.state_dict(), before)


def test_a_changed_global_autocast_or_a_batch_that_needs_a_gradient_is_refused(files, monkeypatch):
    step = graphopt.torch.load(files / "gradients.json", Net())
    with pytest.raises(GraphoptError, match="outside autocast, but is called inside"), torch.autocast("cpu"):
        step(X)
    with pytest.raises(GraphoptError, match="'arg0' requires a gradient"):
        step(X.clone().requires_grad_())
    monkeypatch.setattr(sys.modules[__name__], "TEMPERATURE", 1.0)
    with pytest.raises(GraphoptError, match=r"TEMPERATURE was 2\.0"):
        step(X)


def test_a_file_without_assumptions_watches_modes_from_load_on(testdata):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 8))
    step = graphopt.torch.load(testdata / "graphopt" / "v1-torch.json", model, momentum(model))
    step(torch.randn(20, 8))
    model[1].eval()
    with pytest.raises(GraphoptError, match=r"model\.1\.training was True"):
        step(torch.randn(20, 8))


def test_gradient_hooks_tensor_attributes_and_unread_settings_are_obeyed(files):
    def run(make_step):
        model, calls = Net(), []
        step = make_step(model)
        model.body[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model.body[0].bias.register_post_accumulate_grad_hook(lambda bias: calls.append(bias.grad.clone()))
        model.mask, model.config.unread, model.note = torch.arange(8.0), 1, "new"
        model.adapters["second"].eval()
        step(X)
        step(X)
        return dict(enumerate(calls)) | {
            name: p.grad for name, p in model.named_parameters() if p.grad is not None
        }

    got = run(lambda model: graphopt.torch.load(files / "gradients.json", model))
    assert_same_bits(got, run(lambda model: compiled(None)(model, None)))


class Chain(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def mlp(wrap=lambda layer: layer):
    torch.manual_seed(0)
    return Chain(wrap(nn.Linear(8, 8)), nn.Tanh(), wrap(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 8))


@pytest.mark.parametrize(
    "make",
    [
        momentum,
        lambda model: torch.optim.AdamW(model.parameters()),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True),
        lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True),
    ],
)
def test_a_scheduler_may_move_momentum_and_decay(make, tmp_path):
    def run(uses_file):
        model = mlp()
        optimizer = make(model)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        step = loaded(tmp_path, "recompute", model, (X,), optimizer) if uses_file else None
        for number in range(6):
            optimizer.param_groups[0]["weight_decay"] = number / 10
            if step:
                step(X)
            else:
                model(X).backward()
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
        return model.state_dict()

    assert_same_bits(run(True), run(False))


def test_dgc_refuses_a_momentum_that_it_has_built_in(tmp_path):
    model = mlp()
    optimizer = momentum(model)
    step = loaded(tmp_path, "dgc{min_elements=1}", model, (X,), optimizer)
    optimizer.param_groups[0]["momentum"] = 0.5
    with pytest.raises(GraphoptError, match="after dgc only the learning rate may change"):
        step(X)


def test_parameters_that_share_a_gradient_are_updated_together(tmp_path):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.ones(16, 8)), nn.Parameter(torch.zeros(16, 8))

        def forward(self, x):
            return ((self.a + self.b) * x).sin().sum()

    def nesterov(model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True)

    got = train(
        Sum(), [(X,)] * 3, lambda model, optimizer: loaded(tmp_path, "", model, (X,), optimizer), nesterov
    )
    assert_same_bits(got, without_gradients(train(Sum(), [(X,)] * 3, compiled(None), nesterov)))


class Remembering(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        for name in ("average", "last", "steps"):
            self.register_buffer(name, torch.ones(8))

    def forward(self, x):
        result = self.layer(x) * self.average
        self.average = 0.9 * self.average + x.detach().mean(0)
        self.last = x.detach()[0]
        self.steps += 1
        return result


@pytest.mark.filterwarnings("ignore::graphopt.GraphoptWarning")
@pytest.mark.parametrize(
    "wrap", [Remembering, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_rebound_buffers_and_spectral_norm_train_as_in_eager_mode(wrap, tmp_path):
    batches = batches_of(lambda: (torch.randn(16, 8),), 3)
    passes = "recompute{checkpoints=op:pow}"  # one segment of all the layers
    got = train(mlp(wrap), batches, lambda model, _: loaded(tmp_path, passes, model, batches[0]))
    torch.testing.assert_close(got, train(mlp(wrap), batches, compiled(None)))


def test_export_names_a_python_change_that_a_file_cannot_make(tmp_path):
    def counts(model, x):
        model.steps += 1
        return model(x) * model.steps

    def logs(model, x):
        model.log.append(x)
        return model(x)

    def grows(model, x):
        model.seen = torch.cat([model.seen, x[0]])
        return model(x)

    def stashes(model, x):
        model.last_loss = model(x)
        return model.last_loss

    model = mlp()
    model.steps, model.log = 0, []
    model.register_buffer("seen", torch.zeros(8))
    for loss, message in [
        (counts, "reads model.steps and changes it"),
        (logs, "changes the Python object model.log"),
        (grows, r"replaces the buffer model.seen, torch.float32 of shape \[8\] on cpu, by .* \[16\]"),
    ]:
        with pytest.raises(GraphoptError, match=message):
            graphopt.torch.export(tmp_path / "step.json", model, (X,), loss=loss)
    with pytest.warns(GraphoptWarning, match=r"sets model\.last_loss; a loaded step does not"):
        graphopt.torch.export(tmp_path / "step.json", model, (X,), loss=stashes)
    assert (model.steps, model.log, hasattr(model, "last_loss")) == (0, [], False)
    seen = []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    with pytest.raises(GraphoptError, match="a hook changes the Python object"):
        graphopt.torch.export(tmp_path / "step.json", model, (X,))


@pytest.mark.parametrize("is_of_model", [True, False])
def test_an_attribute_that_a_step_does_not_set_cannot_be_read_stale(is_of_model, tmp_path):
    class Log:
        pass

    def stashes(model, x):
        (model if is_of_model else log).last = loss = model(x)
        return loss

    model, log = mlp(), Log()
    holder = model if is_of_model else log
    holder.last = torch.zeros(())
    for _ in range(2):  # the second export meets what the first step has left
        with pytest.warns(GraphoptWarning, match="a loaded step does not"):
            graphopt.torch.export(tmp_path / "step.json", model, (X,), loss=stashes)
        graphopt.torch.load(tmp_path / "step.json", model)(X)
        for use in (float, bool, lambda value: value == 0, lambda value: value.item()):
            with pytest.raises((GraphoptError, AttributeError), match="last has no value"):
                use(copy.deepcopy(holder).last)
    assert stashes(model, X) is holder.last


def test_a_written_argument_is_written_in_any_layout_and_may_not_be_given_twice(tmp_path):
    def loss(model, x, y):
        x.mul_(2)
        return model(x + y)

    model = mlp()
    graphopt.torch.export(tmp_path / "step.json", model, (X, X), loss=loss)
    step, x = graphopt.torch.load(tmp_path / "step.json", model), X.T.contiguous().T
    step(x, X)
    assert torch.equal(x, 2 * X)
    with pytest.raises(GraphoptError, match="writes 'arg0', which shares memory"):
        step(x, x)


@pytest.mark.parametrize("hooks", [torch.autograd.graph.save_on_cpu, contextlib.nullcontext])
def test_a_cloned_buffer_may_change_in_a_later_graph(hooks):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp()[0]
            self.register_buffer("queue", torch.eye(8))

        def forward(self, x):
            loss = (self.encoder(x) @ self.queue.clone()).sin().cos().sum()
            torch._dynamo.graph_break()
            with torch.no_grad():
                self.queue.copy_(x[:8])
            return loss

    def gradient(forward, model):
        with hooks():
            loss = forward(X)
        loss.backward()
        return model.encoder.weight.grad

    ours, theirs = Queue(), Queue()
    torch.compiler.reset()
    got = gradient(torch.compile(ours, backend="graphopt", options={"passes": "fit{budget=min}"}), ours)
    assert torch.equal(got, gradient(theirs, theirs))


def test_the_backward_pass_is_outside_the_callers_autocast(tmp_path):
    class Precise(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    def gradients(make_step):
        torch.manual_seed(0)
        model = Chain(nn.Linear(8, 8), Precise(8, 8), nn.Tanh(), Precise(8, 8))
        with torch.autocast("cpu"):
            loss = make_step(model)(X)
        if loss.requires_grad:
            loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    want = gradients(lambda model: model)
    assert_same_bits(gradients(lambda model: torch.compile(model, backend="graphopt")), want)
    assert_same_bits(gradients(lambda model: loaded(tmp_path, "recompute", model, (X,))), want)


def test_export_keeps_neither_the_model_nor_the_batch_alive(tmp_path):
    model = mlp()
    weight = weakref.ref(model[0].weight)
    graphopt.torch.export(tmp_path / "step.json", model, (X,))
    del model
    gc.collect()
    assert weight() is None


def test_a_changed_number_in_the_closure_of_the_loss_is_refused(tmp_path):
    model, settings = mlp(), {"weight": 1.0}
    graphopt.torch.export(
        tmp_path / "step.json", model, (X,), loss=lambda model, x: settings["weight"] * model(x).sum()
    )
    step = graphopt.torch.load(tmp_path / "step.json", model)
    step(X)
    settings["weight"] = 3.0
    with pytest.raises(GraphoptError, match=r"weight was 1\.0 when the step was traced, but is 3\.0"):
        step(X)


def test_an_update_does_not_leave_out_a_gradient_from_elsewhere(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    graphopt.torch.export(
        tmp_path / "step.json", model, (X,), loss=lambda model, x: model(x).sum(), optimizer=optimizer
    )
    step = graphopt.torch.load(tmp_path / "step.json", model, optimizer)
    model(X).sum().backward()
    with pytest.raises(GraphoptError, match="has a gradient from outside the step"):
        step(X)
    optimizer.zero_grad(set_to_none=False)
    assert step(X).isfinite()


@pytest.mark.parametrize("hooks", [torch.autograd.graph.save_on_cpu, contextlib.nullcontext])
def test_the_backend_recomputes_from_a_bias_as_it_was(hooks):
    def gradients(prepare):
        model = fitting.Net()
        with hooks():
            loss = prepare(model)(fitting.rows())
        model.blocks[0][0].bias.data.add_(1)
        loss.backward()
        return [each.grad for each in model.parameters()]

    torch.compiler.reset()
    found = gradients(
        lambda model: torch.compile(model, backend="graphopt", options={"passes": "fit{budget=min}"})
    )
    torch.testing.assert_close(found, gradients(lambda model: model))
