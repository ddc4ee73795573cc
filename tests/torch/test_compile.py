"""`fit(model, compile=True)` and `torch.compile`: fused kernels, eager mode's results, and the budget."""

import copy
import dataclasses
import gc
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphopt
from graphopt.torch import fit, report
from graphopt.torch._compat import inductor
from graphopt.torch._lazy import traces
from graphopt.torch._run import kernels
from torch_memory import measured_peak


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(64, 16, bias=False)

    def forward(self, x):
        h = self.up(x)
        return self.down((h.sin() * h).tanh()) + x


def blocks(count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(count)))


def gradients(model, loss):
    model.zero_grad()
    (value := loss(model)).backward()
    return [value.detach(), *(each.grad for each in model.parameters())]


def assert_as_eager(fitted, plain, loss):
    for found, expected in zip(gradients(fitted, loss), gradients(plain, loss), strict=True):
        assert found is expected is None or (found - expected).norm() <= 1e-5 * expected.norm()


def fused_ops(model):
    return sum(int(note.split()[2].replace(",", "")) for note in report(model).notes if "Inductor" in note)


X = torch.randn(1024, 16, generator=torch.Generator().manual_seed(0))


def total(model):
    return model(X).sum()


@pytest.fixture
def compilations(monkeypatch):
    """The graphs that are compiled from now on. A failure of Inductor's is an error."""
    found, own = [], inductor.Traced.compile
    monkeypatch.setattr(inductor.Traced, "compile", lambda self: found.append(self) or own(self))
    monkeypatch.setattr(kernels, "_kernels", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", graphopt.GraphoptWarning)
        yield found


def test_like_layers_compile_once_and_the_budget_holds(compilations):
    plain = blocks(12)
    budget = measured_peak(lambda: gradients(plain, total)) // 3
    model = fit(blocks(12), budget, compile=True, effort=0.1)
    assert_as_eager(model, plain, total)
    assert measured_peak(lambda: gradients(model, total)) <= budget
    assert fused_ops(model) >= 12 * 8 and 0 < len(compilations) < 12
    assert report(model).verdict == "rounding" and "outside the proof" in " ".join(report(model).assumes)


def test_lengths_may_vary(compilations):
    plain, model = blocks(2), fit(blocks(2), "1GiB", compile=True)
    for step, rows in enumerate((512, 600, 700, 333, 1024, 1)):
        before = len(compilations)
        assert_as_eager(model, plain, lambda net, rows=rows: net(X[:rows]).sum())
        assert (len(compilations) > before) == (step < 2) or rows == 1


def around(model):
    return torch.compile(model)


def around_a_function(model):
    compiled = torch.compile(lambda x: model(x))
    return nn.Sequential(Calling(compiled, model))


class Calling(nn.Module):
    def __init__(self, function, model):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, x):
        return self.function(x)


def in_place(model):
    model.compile()
    return model


def each_block(model):
    for position, block in enumerate(model):
        model[position] = torch.compile(block)
    return model


def each_forward(model):
    for block in model:
        block.forward = torch.compile(block.forward)
    return model


@pytest.mark.parametrize("is_fitted_first", [True, False])
@pytest.mark.parametrize("way", [around, around_a_function, in_place, each_block, each_forward])
def test_each_way_of_writing_torch_compile_fuses_the_plan(way, is_fitted_first):
    torch.compiler.reset()
    model = way(fit(blocks(2), "1GiB")) if is_fitted_first else fit(way(blocks(2)), "1GiB")
    assert_as_eager(model, blocks(2), total)
    assert fused_ops(model) > 0


def test_another_backend_is_not_a_request_for_inductor():
    model = fit(blocks(2), "1GiB")
    gradients(torch.compile(model, backend="eager"), total)
    assert (fused_ops(model), report(model).verdict) == (0, "unchanged")


def test_exact_cannot_be_compiled():
    with pytest.raises(graphopt.GraphoptError, match="exact=True cannot be compiled"):
        fit(blocks(), exact=True, compile=True)
    with pytest.raises(graphopt.GraphoptError, match="exact=True cannot be compiled"):
        torch.compile(fit(blocks(), exact=True))(X)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, torch.linspace(1, 2, 5, dtype=torch.float64)])
@pytest.mark.parametrize("labels", [[1, 3, 4, 0], [3, 3, 3, 3], 2, 3])
def test_the_decompositions_of_nll_loss_are_pytorchs_ops(reduction, weight, labels):
    labels, code = torch.tensor(labels), ["none", "mean", "sum"].index(reduction)
    x = torch.randn(*labels.shape, 5, dtype=torch.float64)
    forward, backward = torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss_backward.default
    loss, count = forward(x, labels, weight, code, 3)
    arguments = torch.rand_like(loss), x, labels, weight, code, 3, count
    found = kernels.DECOMPOSITIONS[forward](x, labels, weight, code, 3)
    torch.testing.assert_close(found, (loss, count), equal_nan=True)
    torch.testing.assert_close(kernels.DECOMPOSITIONS[backward](*arguments), backward(*arguments))


def test_a_label_out_of_range_is_an_error(compilations):
    plain = nn.Linear(16, 256)
    model, labels = fit(copy.deepcopy(plain), "1GiB", compile=True), torch.randint(256, (1024,))
    assert_as_eager(model, plain, lambda net: F.cross_entropy(net(X), labels))
    assert compilations
    labels[7] = 256
    with pytest.raises(RuntimeError, match="out of bounds"):
        F.cross_entropy(model(X), labels).backward()


def test_a_kernel_that_would_take_more_memory_than_the_plan_has_does_not_run(monkeypatch):
    own = kernels.Kernel.__call__
    monkeypatch.setattr(kernels.Kernel, "__call__", lambda self, arguments, _: own(self, arguments, 0))
    model = fit(blocks(1), "1GiB", compile=True)
    assert_as_eager(model, blocks(1), total)
    assert fused_ops(model) == 0


def test_if_inductor_fails_the_ops_run_as_they_are(monkeypatch):
    def fail(_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(inductor.Traced, "compile", fail)
    monkeypatch.setattr(kernels, "_kernels", {})
    with pytest.warns(graphopt.GraphoptWarning, match="run unfused, as Inductor failed: no C"):
        assert_as_eager(fit(blocks(1), "1GiB", compile=True), blocks(1), total)


def test_sums_and_scalings_are_fused_into_products():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole, self.down, self.up = (
                nn.Linear(*sizes, bias=False) for sizes in ((16, 16), (16, 2), (2, 16))
            )

        def forward(self, x):
            return self.whole(x) + self.up(self.down(x)) * 0.3

    torch.manual_seed(0)
    plain = nn.Sequential(Adapted(), Adapted(), Adapted())
    model, loss = (
        fit(copy.deepcopy(plain), "1GiB", compile=True),
        lambda net: net(X[:8].view(2, 4, 16)).sin().sum(),
    )
    assert_as_eager(model, plain, loss)
    with torch.profiler.profile() as profile:
        gradients(model, loss)
    counts = {each.key: each.count for each in profile.key_averages()}
    assert counts["aten::addmm_"] >= 5 and counts["aten::addmm"] == 6


# Traced blocks

SETTINGS = {"scale": 1.0}


class Changing(nn.Module):
    def __init__(self, function=lambda self, h: h):
        super().__init__()
        self.linear, self.function, self.power, self.seen = nn.Linear(16, 16), function, 1, []

    def forward(self, x):
        return self.function(self, self.linear(x).tanh() ** self.power * SETTINGS["scale"])


def twins(function=lambda self, h: h):
    torch.manual_seed(0)
    plain = nn.Sequential(Changing(function), Changing(function))
    return fit(copy.deepcopy(plain), "1GiB", compile=True), plain


def small(model):
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    return model(X[:96]).square().sum() + torch.rand(())


def test_a_traced_block_follows_what_its_python_reads(monkeypatch):
    model, plain = twins()
    changes = (
        lambda net: None,
        lambda net: monkeypatch.setitem(SETTINGS, "scale", 0.5),
        lambda net: setattr(net[1], "power", 2),
        lambda net: net[1].linear.weight.data.mul_(2),
        lambda net: net[0].linear.register_forward_hook(lambda _, __, y: y + 1),
    )
    for change in changes:
        for net in (model, plain):
            change(net)
        assert_as_eager(model, plain, small)
    assert any("Changing is traced by Dynamo" in note for note in report(model).notes)


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda self, h: F.dropout(h), "is traced"),
        (lambda self, h: h * torch.tensor([2.0]), "is traced"),
        (lambda self, h: h * torch.rand(()), "is "),
        (lambda self, h: h * random.uniform(1, 2), "op by op"),
        (lambda self, h: h * np.random.rand(), "op by op"),
        (lambda self, h: self.seen.append(h.sum()) or h, "it changes"),
        (lambda self, h: h * 2 if h.sum() > 0 else h, "op by op"),
        (lambda self, h: h * self.linear.bias.data.mul_(0.9), "op by op"),
    ],
)
def test_a_block_is_traced_only_if_that_changes_nothing(function, note):
    model, plain = twins(function)
    for _ in range(3):
        assert_as_eager(model, plain, small)
    assert len(model[0].seen) == len(plain[0].seen)
    assert any(note in each and "Changing" in each for each in report(model).notes)


@pytest.mark.parametrize("exact", [False, True])
def test_blocks_are_traced_once_recording_has_cost_more(monkeypatch, exact):
    monkeypatch.setattr(traces, "_SECONDS_TO_TRACE", 0.01)
    plain, model, routes = blocks(), fit(blocks(), "1GiB", exact=exact), []
    for _ in range(6):
        assert_as_eager(model, plain, small)
        routes.append("Block is traced" in report(model).notes[-1])
    assert (routes[0], routes[-1], fused_ops(model)) == (False, not exact, 0)
    assert report(model).verdict == ("unchanged" if exact else "rounding")


def test_a_traced_block_has_two_backward_passes_only_if_its_graph_is_retained():
    def twice(net):
        (loss := small(net)).backward(retain_graph=True)
        return 2 * loss

    model, plain = twins()
    assert_as_eager(model, plain, twice)
    (loss := small(model)).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("function", [lambda self, h: h, lambda self, h: F.dropout(h)])
def test_a_traced_block_has_gradients_of_gradients(function):
    def penalty(net):
        (slope,) = torch.autograd.grad(loss := small(net), net[0].linear.weight, create_graph=True)
        return loss + slope.square().sum()

    model, plain = twins(function)
    assert_as_eager(model, plain, penalty)
    assert any("Changing is traced" in note for note in report(model).notes)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


class Stack(nn.ModuleList):
    """`block(linear, x)` is a block's forward, and `go_on(x, result)` gives the next one's argument."""

    class Block(nn.Linear):
        def forward(self, x):
            return self.function(lambda h: F.linear(h, self.weight, self.bias), x)

    def __init__(self, block, go_on):
        super().__init__(self.Block(16, 16) for _ in range(3))
        self.go_on = go_on
        for each in self:
            each.function = block

    def forward(self, x):
        x = x + self[0].bias
        for each in self:
            x = self.go_on(x, each(x))
        return x


def reversing(linear, x):
    x.register_hook(torch.neg)
    return linear(x)


def hooking(_, results):
    results[1].register_hook(torch.neg)
    return results[0]


def marking(_, y):
    y.scale = 3.0
    return y


def result(_, y):
    return y


@pytest.mark.parametrize(
    ("block", "go_on"),
    [
        (lambda linear, x: Pair(F.dropout(linear(x)), x), lambda _, pair: pair.first + pair.second),
        (lambda linear, x: (linear(x), x, None), lambda _, results: results[0] * results[1]),
        (lambda linear, x: (linear(h := x.tanh()), h), hooking),
        (reversing, result),
        (lambda linear, x: linear(x) * getattr(x, "scale", 1.0), marking),
        (lambda linear, x: linear(x) * (1 if x.is_leaf else 2), result),
        (lambda linear, x: linear(x.tanh()), lambda x, y: x.add_(y)),
    ],
)
def test_tracing_is_not_seen_from_a_block_or_its_caller(block, go_on):
    plain = Stack(block, go_on)
    assert_as_eager(fit(copy.deepcopy(plain), "1GiB", compile=True), plain, small)


def test_a_call_with_no_backward_pass_is_freed_if_a_block_is_added_to_its_argument():
    model = fit(Stack(lambda linear, x: linear(x.tanh()), lambda x, y: x.add_(y)), "1GiB", compile=True)
    batch = weakref.ref((x := X[:96].clone()).untyped_storage())
    model(x)
    del x
    gc.collect()
    assert batch() is None


def test_the_hooks_of_a_traced_blocks_weights_run_in_eager_modes_order():
    def order(net):
        names = []
        for name, each in net.named_parameters():
            each.register_hook(lambda _, name=name: names.append(name))
        torch.autograd.grad(small(net), list(net.parameters()))
        return names

    plain = nn.Sequential(*(nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))) for _ in range(2)))
    assert order(fit(copy.deepcopy(plain), "1GiB", compile=True)) == order(plain)


@pytest.mark.parametrize("is_on_another_thread", [False, True])
def test_a_later_pass_into_traced_blocks_gives_ordinary_gradients(is_on_another_thread):
    plain = nn.Sequential(*Stack(lambda linear, x: linear(x.tanh()), result).children())
    model, kinds = fit(copy.deepcopy(plain), "1GiB", compile=True), set()
    for each in model.parameters():
        each.register_hook(lambda gradient: kinds.add(type(gradient)))
    for net in (model, plain):
        cut = (y := net(X[:96])).detach().requires_grad_()
        cut.square().mean().backward()
        with ThreadPoolExecutor() as pool:
            pool.submit(y.backward, cut.grad).result() if is_on_another_thread else y.backward(cut.grad)
    assert kinds == {torch.Tensor}
    torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (model, plain)))


def test_a_traced_block_has_no_edge_to_an_argument_that_it_detaches():
    def twice(net):
        (state := net(X[:96])).sum().backward()
        return net(state).square().sum()

    plain = nn.Sequential(*Stack(lambda linear, x: linear(x.detach()), result).children())
    assert_as_eager(model := fit(copy.deepcopy(plain), "1GiB", compile=True), plain, twice)
    assert "is traced" in report(model).notes[-1]


@pytest.mark.parametrize("name", ["1.0.weight", "1.1.weight"])
@pytest.mark.parametrize(
    "write", [lambda weight: weight.data.mul_(2), lambda weight: setattr(weight, "data", 2 * weight.data)]
)
def test_a_traced_block_sees_a_write_between_the_passes_as_eager_mode_does(name, write):
    def loss(net):
        result = net(X[:96])
        write(net.get_parameter(name))
        result.data.neg_()
        return result.square().sum()

    plain = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh()) for _ in range(2)))
    assert_as_eager(fit(copy.deepcopy(plain), "1GiB", compile=True), plain, loss)


def test_a_traced_block_notices_a_change_to_what_it_has_saved():
    loss = small(model := twins()[0])
    with torch.no_grad():
        model[1].linear.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("change", [lambda x, y: x.add_(y), lambda x, y: (x.data.mul_(2), y)[1]])
def test_gradients_of_gradients_are_refused_if_a_traced_blocks_argument_has_changed(change):
    model = fit(Stack(lambda linear, x: linear(x.tanh()), change), "1GiB", compile=True)
    with pytest.raises(graphopt.GraphoptError, match="has been changed in place"):
        torch.autograd.grad(small(model), model[0].weight, create_graph=True)
