"""A fitted model computes what it computes in eager mode, whatever its Python does."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import graphopt
import graphopt.torch
from fitting import Net, assert_as_eager, backward, block, fit, llama, rows, tokens
from graphopt.torch._lazy import recorder
from graphopt.torch._run import regions


def writes_views(net, h):
    h = h.clone()
    first, flat = h[:, :8], h.view(-1)
    h[:, 4:12] *= 2
    h.t()[3].zero_()
    flat.add_(1)
    h[5] = h[6] * 3
    return h + first.sum(1, keepdim=True) / 100


def writes_out(net, h):
    with torch.no_grad():
        buffer, grown = torch.empty(len(h), 64), torch.empty(0)
        torch.sin(h, out=buffer[:, :32])
        torch.cos(h, out=grown)
        values, positions = torch.empty(len(h)), torch.empty(len(h), dtype=torch.long)
        torch.max(h, 1, out=(values, positions))
        torch._foreach_mul_([grown, values], 0.5)
    return h * buffer[:, :32] + grown + (values + positions / 32)[:, None]


def reuses_a_buffer(net, h):
    buffer, total = torch.zeros(len(h), 40), 0
    for width in (32, 32, 16, 32):
        tile = buffer[:, :width]
        torch.mm(h.detach(), net.blocks[0][0].weight.detach()[:width].t(), out=tile)
        before = buffer[:, 8:].sum(1, keepdim=True)
        tile.mul_(0.5).t()[2].zero_()
        total = total + tile.sin().sum(1, keepdim=True) + before
    return h + total / 100 + buffer[:, 4:36]


def lists_numbers(net, h):
    numbers = (
        torch.tensor([h.detach().mean(), h.detach().std()]),
        torch.tensor([h[0].argmax(), h[1].argmax()]),
    )
    return h * numbers[0][1].reciprocal() + numbers[1].sum() / 100 + torch.tensor([h[0, 0] > 0])


def reshapes_in_place(net, h):
    h = (h * 1).unsqueeze_(0).transpose_(1, 2).squeeze_(0).t_()
    return h + h.detach().clone().resize_(32)


def routes(net, h):
    """A mixture of experts, as people write it by hand."""
    chosen, mixed = h[:, :3].argmax(1), torch.zeros_like(h)
    for expert in range(3):
        (positions,) = torch.where(chosen == expert)
        mixed.index_add_(0, positions, net.blocks[expert](h[positions]))
    return mixed


def masks(net, h):
    h = h.clone()
    h[h[:, 0] > 1] = 0
    return h + h[h[:, 1] > 0].mean(0)


def reseeds(net, h):
    h = F.dropout(h, 0.2)
    with torch.random.fork_rng():
        torch.manual_seed(5)
        h = h + torch.randn_like(h) / 10
    return h * torch.multinomial(torch.ones(4), 1).item() / 4 + torch.rand(32, generator=torch.Generator())


def constrains(net, h):
    weight = net.blocks[1][0].weight
    weight.data = torch.renorm(weight.data, 2, 0, 0.5)
    return h


class Doubled(torch.autograd.Function):
    """Works on raw memory, as a Triton kernel or a C extension does."""

    @staticmethod
    def forward(ctx, h):
        result = torch.empty_like(h)
        np.multiply(h.detach().numpy(), 2, out=result.numpy())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@torch.library.custom_op("graphopt_tests::jittered", mutates_args=())
def jittered(h: torch.Tensor) -> torch.Tensor:
    return h + torch.rand_like(h) / 10


jittered.register_fake(torch.empty_like)
jittered.register_autograd(lambda ctx, gradient: gradient)

BETWEEN = {
    "plain": lambda net, h: h,
    "dropout": lambda net, h: F.dropout(h, 0.25),
    "in place": lambda net, h: F.dropout(F.relu(h * 2, inplace=True) + 1, 0.1, inplace=True).mul_(0.5),
    "item": lambda net, h: h / h.abs().max().item(),
    "branch": lambda net, h: h.sin() if h.mean() > 0 else h.cos(),
    "layer drop": lambda net, h: h if torch.rand([]) < 0.5 else h.tanh(),
    "list": lambda net, h: h * (1 + sum(h[0, :2].tolist()) / 10) + len(f"{h[0, 0]:.2f}{h[0]!r}") * 0,
    "checkpoint": lambda net, h: checkpoint(lambda h: F.dropout(net.blocks[0](h)), h, use_reentrant=False),
    "reentrant": lambda net, h: checkpoint(lambda h: F.dropout(net.blocks[0](h)), h, use_reentrant=True),
    "complex": lambda net, h: (
        torch.view_as_real(torch.fft.fft(h).conj() * torch.fft.fft(h.sin())).sum(2) / 99
    ),
    "raw memory": lambda net, h: Doubled.apply(h).sin(),
    "custom op": lambda net, h: jittered(h).sin(),
    "gradient inside": lambda net, h: h + torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
    "hook": lambda net, h: (h.register_hook(lambda gradient: gradient / gradient.norm().item()), h)[1],
    "strides": lambda net, h: (
        (h.t().contiguous().as_strided((len(h), 32), (1, 2)) + h.unfold(1, 1, 1)[..., 0]) / 2
    ),
    **{
        each.__name__: each
        for each in (
            writes_views,
            writes_out,
            reuses_a_buffer,
            lists_numbers,
            reshapes_in_place,
            routes,
            masks,
            reseeds,
            constrains,
        )
    },
}


@pytest.fixture(params=["at sync points", "ahead"])
def pace(request, monkeypatch):
    """On a card, a plan runs while its step is still being recorded."""
    if request.param == "ahead":
        monkeypatch.setattr(recorder, "RUNS_AHEAD_ON", ("cpu",))
        monkeypatch.setattr(recorder, "_VALUES_AHEAD", 4)
        monkeypatch.setattr(regions, "_MOST_OPS", 3)


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.usefixtures("pace")
def test_every_bit_is_kept(name):
    report = assert_as_eager(
        Net(BETWEEN[name]), budget="85%" if name in ("checkpoint", "reentrant") else "70%"
    )
    assert report.peak_after <= report.budget < report.peak_before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_gradient_scaler(dtype):
    def run(model, step):
        with torch.autocast("cpu", dtype):
            loss = model(rows(256, step))
        torch.amp.GradScaler("cpu", 2.0**step).scale(loss).backward()
        return loss.detach()

    assert_as_eager(Net(), run)


@pytest.mark.usefixtures("pace")
def test_layers_with_state():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.norm, self.lstm = nn.BatchNorm1d(32), nn.LSTM(32, 32)
            self.gru = nn.GRU(32, 32)
            self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
            self.table, self.net = nn.Embedding(10, 32, sparse=True), Net()
            self.register_buffer("average", torch.zeros(32))
            self.register_buffer("latest", torch.zeros(32))

        def forward(self, x):
            h = self.spectral(self.norm(self.spectral(self.norm(x)))) - self.average
            self.average.lerp_(h.detach().mean(0), 0.5)
            self.latest = h.detach()[0] + self.latest
            return self.net(
                h
                + self.average
                + self.table(torch.arange(len(x)) % 10)
                + self.gru(self.lstm(h[:3])[0])[0].sum(0)
            )

    def run(model, step):
        loss = model(rows(seed=step))
        statistics = model.norm.running_mean.clone()
        loss.backward()
        return statistics

    assert_as_eager(Stateful(), run, "80%")


def logs_first(model, step):
    loss = model(rows(seed=step))
    seen = loss.item()
    loss.backward()
    return seen


def calls_twice(model, step):
    (model(rows(seed=step)) - model(rows(512, step)) / 2).backward()


def goes_back_twice(model, step):
    first, second = model(rows(seed=step)), model(rows(512, step))
    first.backward(retain_graph=True)
    second.backward()
    (first * 2).backward()


def accumulates(model, step):
    for part in range(3):
        (model(rows(seed=step + part)) / (part + 1)).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def penalizes_gradients(model, step):
    x = rows(seed=step).requires_grad_()
    (gradient,) = torch.autograd.grad(model(x), x, create_graph=True)
    gradient.square().sum().backward()
    return x.grad


def asks_for_gradients(model, step):
    return torch.autograd.grad(model(rows(seed=step)), list(model.parameters()))


def abandons_calls(model, step):
    kept = model(rows(seed=9))
    model(rows(seed=8))
    backward(model, step)
    return kept.detach()


def freezes(model, step):
    model.requires_grad_().blocks[step].requires_grad_(False)
    backward(model, step)


def starts_from_a_real_tensor(model, step):
    class Real(torch.autograd.Function):
        forward = staticmethod(lambda ctx, loss: torch.tensor(loss.item()))
        backward = staticmethod(lambda ctx, gradient: gradient)

    for _ in range(2):
        (Real.apply(model(rows(seed=step))) * 2).backward()


def has_hooks(model, step):
    seen = []
    weight, bias = model.blocks[2][0].parameters()
    hooks = [
        weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3)),
        bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.norm().item())),
        model.blocks[1].register_forward_hook(lambda module, args, result: seen.append(result.detach())),
        model.blocks[1].register_full_backward_hook(lambda module, ins, outs: seen.append(ins[0])),
    ]
    accumulates(model, step)
    for hook in hooks:
        hook.remove()
    return [each if isinstance(each, float) else each + 0 for each in seen]


def updates_in_backward(model, step):
    optimizers = {each: torch.optim.Adam([each]) for each in model.blocks[2:].parameters()}
    hooks = [
        each.register_post_accumulate_grad_hook(lambda each: optimizers[each].step()) for each in optimizers
    ]
    backward(model, step)
    for hook in hooks:
        hook.remove()


LOOPS = [
    logs_first,
    calls_twice,
    goes_back_twice,
    accumulates,
    penalizes_gradients,
    asks_for_gradients,
    abandons_calls,
    freezes,
    starts_from_a_real_tensor,
    has_hooks,
    updates_in_backward,
]


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
@pytest.mark.usefixtures("pace")
def test_loops_as_people_write_them(loop):
    assert_as_eager(Net(BETWEEN["dropout"], depth=5), loop, "80%")


@pytest.mark.usefixtures("pace")
def test_a_step_that_ends_otherwise_than_the_last_is_still_right():
    def run(model, step):
        loss = model(rows(seed=step))
        loss.item()
        (loss.sqrt() if step == 3 else loss).backward()

    assert_as_eager(Net(), run, steps=5)


@pytest.mark.parametrize("update", ["optimizer", "data"])
@pytest.mark.usefixtures("pace")
def test_results_that_are_read_after_the_update_are_those_of_their_step(update):
    def run(model, step):
        output = model(**tokens(seed=step))
        output.loss.backward()
        torch.optim.SGD(
            model.parameters(), 1.0
        ).step() if update == "optimizer" else model.lm_head.weight.data.mul_(2)
        return output.logits.float().detach(), output.past_key_values.layers[1].keys + 0

    assert_as_eager(llama(), run, steps=2)


def test_the_model_is_the_same_object_and_saves_as_before():
    model = Net()
    names = list(model.state_dict())
    assert fit(model) is model
    assert (type(model), list(model.state_dict())) == (Net, names)
    with torch.no_grad():
        assert type(model(rows())) is torch.Tensor
    assert type(copy.deepcopy(model)(rows())) is torch.Tensor
    file = io.BytesIO()
    torch.save(fit(block()), file)
    assert b"graphopt" not in file.getvalue()

    loss = model(rows())
    loss.backward()
    torch.save({"loss": loss}, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["loss"] == loss


@pytest.mark.usefixtures("pace")
def test_the_models_own_errors_are_raised_where_they_happen():
    model = fit(Net())
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        model(torch.randn(8, 31))
    assert_as_eager(model)


@pytest.mark.parametrize("budget", [0, -5, 0.5, True, "lots", "20 GiB}", "0%", "x%", "", [1]])
def test_a_budget_that_is_no_size_is_refused_at_once(budget):
    with pytest.raises(graphopt.GraphoptError, match="budget: "):
        fit(Net(), budget)


def test_budgets_as_people_type_them():
    for budget in (2**21, 2.0**21, "2MiB", " 2 MiB ", "2097152", np.int64(2**21)):
        model = fit(Net(), budget)
        backward(model, 0)
        assert graphopt.torch.report(model).budget == 2**21


def test_it_says_once_what_it_did_and_the_report_has_the_rest(capfd, tmp_path):
    model = graphopt.torch.fit(llama(4096), "20%")
    with pytest.raises(graphopt.GraphoptError, match="not been through a backward pass"):
        graphopt.torch.report(model)
    for _ in range(2):
        model.zero_grad()
        model(**tokens()).loss.backward()
    report = graphopt.torch.report(model)
    assert [line for line in capfd.readouterr().err.splitlines() if "peak" in line] == [
        f"graphopt: {report.line()}"
    ]
    assert (report.verdict, report.plans_made) == ("rounding", 1)
    assert "lm_head" in str(report)
    report.write_html(tmp_path / "page.html")
    assert "lm_head" in (tmp_path / "page.html").read_text()
    with pytest.raises(graphopt.GraphoptError, match="has not been called"):
        graphopt.torch.report(copy.deepcopy(model))
