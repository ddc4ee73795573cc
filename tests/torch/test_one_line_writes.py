"""Whatever a script writes between a fitted model's two passes, it gets eager mode's results."""

import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import graphopt
from fitting import Net, assert_as_eager, backward, block, fit, rows
from torch_memory import measured_peak


class Centred(nn.Module):
    """It reads each of its tensors in a way that autograd saves nothing for."""

    def __init__(self):
        super().__init__()
        self.net = Net()
        self.teacher = nn.Linear(32, 32).requires_grad_(False)
        self.shift = nn.Parameter(torch.zeros(32))
        self.register_buffer("centre", torch.zeros(32))
        self.register_buffer("average", torch.zeros(32))

    def forward(self, x):
        h = x + self.teacher(x) - self.centre + self.shift
        self.average.lerp_(h.detach().mean(0), 0.5)
        return self.net(h - self.average)


def with_grad_off(tensor):
    with torch.no_grad():
        tensor.add_(0.5)


WRITES = {
    "counted": with_grad_off,
    "data": lambda tensor: tensor.data.add_(0.5),
    "assigned": lambda tensor: setattr(tensor, "data", tensor.data + 0.5),
    "numpy": lambda tensor: tensor.detach().numpy().__iadd__(0.5),
    "view": lambda tensor: tensor.data.view(-1)[3:9].fill_(2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["teacher.weight", "shift", "centre", "average"])
def test_a_tensor_of_the_model_is_written_between_calls(name, write):
    def run(model, step):
        tensor = model.state_dict(keep_vars=True)[name]
        first = model(rows(seed=step))
        WRITES[write](tensor)
        second = model(rows(seed=step))
        seen = second.item()
        WRITES[write](tensor)
        (first + second).backward()
        return first.detach(), seen

    assert_as_eager(Centred(), run, "80%", steps=2)


def test_what_the_model_read_is_updated_from_its_results():
    def run(model, step):
        loss = model(rows(seed=step))
        with torch.no_grad():
            model.centre.mul_(0.9).add_(loss, alpha=0.1)
            model.centre.mul_(0.5)
            model.teacher.bias.data.lerp_(model.centre * loss, 0.5)
        (loss - model.centre.sum()).square().backward()

    assert_as_eager(Centred(), run, "80%")


BUFFERS = {
    "tensor": lambda count: torch.empty(count, 32),
    "array": lambda count: torch.from_numpy(np.empty((count, 32), np.float32)),
    "shared": lambda count: torch.empty(count, 32).share_memory_(),
    "slice": lambda count: torch.empty(4 * count, 32)[count : 2 * count],
    "slice of a data set": lambda count: torch.empty(2**22, 32)[:count],
}


@pytest.mark.parametrize("count", [1024, 9000])
@pytest.mark.parametrize("kind", BUFFERS)
def test_one_buffer_is_refilled_for_each_call(kind, count):
    def run(model, step):
        batch, target, loss = BUFFERS[kind](count), torch.empty(()), 0
        array = batch.numpy() if kind == "array" else batch.data
        for part in range(2):
            array[:] = rows(count, step + part).numpy() if kind == "array" else rows(count, step + part)
            target.data.fill_(part)
            loss = loss + (model(batch) - target).square()
        array[:] = 0
        loss.backward()

    assert_as_eager(nn.Sequential(nn.Tanh(), Net()), run, "80%", steps=2)


def test_a_batch_can_grow_after_its_step():
    batch = torch.empty(0)

    def run(model, step):
        model(batch.resize_(1024 * (step + 1), 32).copy_(rows(1024 * (step + 1)))).backward()
        batch.resize_(0).untyped_storage().resize_(0)

    assert_as_eager(Net(), run)


def test_an_array_is_refilled_within_a_call():
    array = np.empty(32, np.float32)

    def between(net, h):
        array[:] = torch.rand(1).item()
        return h + torch.from_numpy(array)

    assert_as_eager(Net(between))


def test_a_numpy_view_stays_a_view():
    model = fit(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 512)), "100%")
    x = rows()
    views = [tensor.detach().numpy() for tensor in (x, *model.parameters())]
    output = model(x)
    output.square().mean().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    x.zero_()
    del output
    for view, tensor in zip(views, (x, *model.parameters()), strict=True):
        assert view.ctypes.data == tensor.data_ptr()


def test_adapters_are_merged_before_a_result_is_read():
    from peft import LoraConfig, get_peft_model

    def run(model, step):
        output = model(rows(seed=step))
        output.square().mean().backward()
        model.merge_adapter()
        seen = output.detach() + 0
        model.unmerge_adapter()
        return seen

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256))
    model = get_peft_model(layers, LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
    assert_as_eager(model, run, "100%")


@pytest.mark.parametrize("update", ["optimizer", "state"])
def test_a_call_with_no_backward_pass_outlives_an_update(update):
    def run(model, step):
        state = copy.deepcopy(model.state_dict())
        model(rows(seed=step)).backward()
        kept = [model(rows(seed=part)).detach() for part in range(2)]
        if update == "optimizer":
            torch.optim.SGD(model.parameters(), 0.1).step()
        else:
            model.load_state_dict({name: each * 0.9 for name, each in state.items()})
        model(rows(seed=step)).backward()
        return torch.tensor(kept)

    assert_as_eager(Net(), run)


def test_such_a_call_costs_the_update_no_copy_of_the_parameters():
    model = fit(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), "100MiB")
    x = torch.randn(8, 512)
    model(x).sum().backward()
    metric = model(torch.cat([x, x])).mean()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert measured_peak(optimizer.step) < model[0].weight.nbytes
    assert metric.isfinite()


def test_such_a_call_does_not_keep_its_model():
    model = fit(Net())
    model(rows())
    weight = weakref.ref(model.blocks[0][0].weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("write", ["counted", "data", "numpy"])
def test_a_large_weight_that_numpy_shares_is_written_between_the_passes(write):
    def run(model, step):
        model[0].weight.numpy()
        loss = model(rows(seed=step))
        WRITES[write](model[0].weight)
        loss.backward()

    layers = nn.Linear(32, 1024).requires_grad_(False), nn.Linear(1024, 32), Net()
    assert_as_eager(nn.Sequential(*layers), run, "90%")


def test_other_code_between_the_passes_is_not_disturbed():
    def work():
        x, half = torch.arange(4), torch.ones(3, dtype=torch.half)
        return (
            10.0**x,
            2 ** x.float(),
            torch.xlogy(2, x),
            x.clone().remainder_(3),
            half.mul_(1e5 / 3).div_(1e4),
            1 - x,
            torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.float(),)),
        )

    expected, loss = work(), fit(Net())(rows())
    torch.testing.assert_close(work(), expected, rtol=0, atol=0)
    loss.backward()
    gc.collect()  # earlier tests may have left steps open
    assert "numpy" not in vars(torch.Tensor) and "grad" not in vars(torch.Tensor)


class Image(torch.Tensor):
    pass


USES = {
    "quantile": lambda y: y.quantile(0.3),
    "subclass": lambda y: y * rows().as_subclass(Image),
    "split": lambda y: y.tensor_split((y[0, :2] > 0).cumsum(0))[-1],
    "apply_": lambda y: y[0] * y[0].detach().clone().apply_(abs),
    "smoothed": lambda y: nn.functional.cross_entropy(
        y, torch.arange(1024) % 32, torch.linspace(1, 2, 32), ignore_index=1, label_smoothing=0.1
    ),
}


@pytest.mark.parametrize("name", USES)
def test_methods_that_reach_past_the_dispatcher(name):
    def run(model, step):
        model.between = lambda _, h: h + USES[name](h).mean().as_subclass(torch.Tensor)
        model(rows(seed=step)).backward()

    assert_as_eager(Net(depth=2), run, "1GiB", steps=1)


LOSSES = {
    "plain": lambda y: nn.functional.cross_entropy(y, torch.arange(1024) % 32),
    "smoothed": USES["smoothed"],
    "ctc": lambda y: nn.functional.ctc_loss(
        y.view(256, 4, 32), torch.arange(1, 21).view(4, 5), torch.full((4,), 256), torch.full((4,), 5)
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_autocast_casts_the_operands_of_a_composite_loss(name):
    def run(model, step):
        with torch.autocast("cpu"):
            loss = LOSSES[name](model(rows(seed=step)))
        loss.backward()
        with torch.inference_mode(), torch.autocast("cpu"):
            return loss, LOSSES[name](model(rows(seed=step))).item()

    assert_as_eager(block(), run, "1GiB", steps=1)


def test_a_fitted_model_does_not_change_what_is_traced_later():
    backward(fit(Net()), 0)
    scores = rows().bfloat16()
    with torch.autocast("cpu"):
        assert torch.equal(make_fx(LOSSES["plain"])(scores)(scores), LOSSES["plain"](scores))


def test_a_parameter_that_is_made_from_a_result_can_be_converted():
    model = fit(Net(), "1GiB")
    hidden = model.blocks[0](rows())
    model.code = nn.Parameter(hidden.detach() * 2)
    hidden.sum().backward()
    assert torch.equal(model.double().code, 2 * hidden.double())


def test_data_is_assigned_in_inference_mode():
    def between(_, h):
        h.data = 2 * h.data
        return h

    def run(model, step):
        backward(model, step)
        with torch.inference_mode():
            return model(rows(seed=step)).item()

    assert_as_eager(Net(between), run, "1GiB", steps=1)


def test_asking_for_a_meta_tensor_computes_nothing():
    """Forward-mode differentiation asks at every sum with a zero tangent."""
    model = fit(block(), "1GiB")
    y = model(rows())
    assert measured_peak(lambda: y.to("meta")) == 0 and y.to("meta", torch.half).shape == y.shape


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(256, 128), nn.Linear(256, 2048)

    def forward(self, x):
        return self.narrow(x), self.wide(x)


def test_a_kept_result_does_not_hold_the_sources_of_one_that_is_dropped():
    torch.manual_seed(0)
    model, x, kept = fit(TwoHeads(), "min", effort=0.05), torch.randn(8192, 256), []
    for _ in range(3):
        narrow, wide = model(x)
        (narrow.sin().sum() + wide.sin().sum()).backward()
        kept.append(narrow.detach())
    assert type(kept[-1]) is not torch.Tensor and type(kept[0]) is torch.Tensor
    torch.testing.assert_close(kept[0], nn.functional.linear(x, model.narrow.weight, model.narrow.bias))


def test_evaluation_beside_a_graph_that_is_kept_does_not_hold_its_batches():
    model = fit(Net(), "1GiB")
    kept, batches = [model(rows())], []
    with torch.no_grad():
        for seed in range(20):
            x = rows(seed=seed)
            batches.append(weakref.ref(x.untyped_storage()))
            kept.append(model(x))
    assert [each() for each in batches[:-1]] == [None] * 19


def test_a_fitted_model_can_be_scripted_but_not_checkpointed_selectively():
    model = fit(nn.Sequential(nn.Linear(32, 32), nn.Tanh()))
    assert torch.equal(torch.jit.script(model)(rows()), model(rows()))
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    with pytest.raises(graphopt.GraphoptError, match="selective checkpointing"):
        checkpoint(model, rows(), use_reentrant=False, context_fn=contexts)
