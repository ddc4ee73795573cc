"""Weights, gradients and optimizer state that are streamed from a disk. Eager mode is the judge."""

import copy
import errno
import io
import os
import re

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import graphopt
from graphopt.torch import fit, report
from graphopt.torch._lazy.streamed import StreamedTensor
from graphopt.torch._run import offload
from torch_memory import measured_peak

WIDTH, WORDS = 256, 300
MEMORY = 4 * 2**20  # of which the weights, gradients and Adam's state would take about four times


class Language(nn.Module):
    def __init__(self, depth=12):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))
            for _ in range(depth)
        )
        self.head.weight = self.embedding.weight

    def forward(self, words):
        x = self.embedding(words)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.head(x) / WIDTH, words.roll(1))


def words(seed, count=64):
    return torch.randint(WORDS, (count,), generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def streamed(tmp_path):
    def make(model=None, **options):
        options = {"device_memory": MEMORY, "exact": True, "effort": 0.02, "quiet": True} | options
        model = fit(model or Language(), disk=tmp_path, **options)
        assert type(model.blocks[0][1].weight) is StreamedTensor
        return model

    return make


def train(model, optimizer, steps=range(3), batches=1, clips=False):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        for batch in range(batches):
            (loss := model(words(step + 10 * batch))).backward()
            losses.append(loss.item())
        if clips:
            losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def assert_same(model, plain):
    for (name, own), other in zip(model.state_dict().items(), plain.state_dict().values(), strict=True):
        assert torch.equal(own, other), name


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True, "amsgrad": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.Adafactor, {}),
    ],
    ids=str,
)
def test_training_keeps_every_bit(streamed, kind, options):
    plain, model = Language(), Language()
    optimizers = [kind(each.parameters(), 0.01, **options) for each in (plain, model)]
    streamed(model)
    expected, found = (
        train(*pair, batches=2, clips=True) for pair in zip((plain, model), optimizers, strict=True)
    )
    assert found == expected
    assert_same(model, plain)
    assert report(model).verdict == "proved"


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_whole_steps_keep_to_device_memory(streamed, options):
    model = streamed()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    resident = sum(each.nbytes for each in model.parameters() if type(each) is not StreamedTensor)
    assert resident + measured_peak(lambda: train(model, optimizer, batches=2, clips=True)) <= MEMORY
    assert 4 * sum(each.nbytes for each in model.parameters()) > 3 * MEMORY


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True, "betas": (0.0, 0.5)}], ids=str)
def test_an_update_works_in_place_on_what_it_has_fetched(tmp_path, options):
    def steps(model):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for seed in range(2):
            model(words(seed)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

    plain, size = nn.Embedding(4096, WIDTH), 4096 * WIDTH * 4
    room = int((4.5 if "fused" in options else 5.3) * size)
    model = fit(copy.deepcopy(plain), device_memory=room, disk=tmp_path, exact=True, effort=0.02)
    assert measured_peak(lambda: steps(model)) <= room
    steps(plain)
    assert type(model.weight) is StreamedTensor and torch.equal(model.weight, plain.weight)


def test_a_weight_that_has_a_view_stays(tmp_path):
    model = Language()
    row = model.head.weight[0]
    fit(model, device_memory=MEMORY, disk=tmp_path).head.weight.data.zero_()
    assert not row.any()


def test_a_model_that_fits_is_not_streamed(tmp_path):
    model = fit(Language(), device_memory="1GiB", disk=tmp_path)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


def test_frozen_weights_are_streamed_before_trained_ones(streamed):
    plain = Language(24)
    for name, each in plain.named_parameters():
        each.requires_grad_(name.endswith("bias"))
    model = streamed(copy.deepcopy(plain))
    assert {type(each) for each in model.parameters() if each.requires_grad} == {nn.Parameter}
    assert len({tuple(train(each, torch.optim.Adam(each.parameters()))) for each in (model, plain)}) == 1


def test_a_checkpoint_is_plain_and_training_resumes_from_it(streamed):
    plain, model = Language(), streamed()
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (plain, model)]
    train(plain, optimizers[0], range(2)), train(model, optimizers[1], range(2))
    torch.save((model.state_dict(), optimizers[1].state_dict()), file := io.BytesIO())
    assert b"graphopt" not in file.getvalue()
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    resumed = streamed()
    resumed.load_state_dict(weights)
    (optimizer := torch.optim.AdamW(resumed.parameters())).load_state_dict(state)
    assert type(optimizer.state[resumed.head.weight]["exp_avg"]) is StreamedTensor
    assert train(resumed, optimizer, [2]) == train(plain, optimizers[0], [2])
    assert_same(resumed, plain)


def test_safetensors_saves_tied_weights(streamed, tmp_path):
    safetensors.torch.save_model(streamed(), tmp_path / "model.safetensors")
    (loaded := Language()).apply(lambda each: getattr(each, "reset_parameters", int)())
    safetensors.torch.load_model(loaded, tmp_path / "model.safetensors")
    assert_same(loaded, Language())


def held_state_dict(model):
    state = model.state_dict()
    train(model, torch.optim.SGD(model.parameters(), 0.1), [0])
    return state["head.weight"]


def numpy_view(model):
    array = model.head.weight.detach().numpy()
    loss = model(words(0))
    array[0] = 0
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return torch.tensor(array)


def assigned_data(model):
    model.head.weight.data = data = torch.ones(WORDS, WIDTH) / 4
    train(model, torch.optim.SGD(model.parameters(), 0.1), [0])
    return data


def write_between_the_passes(model):
    loss = model(words(0))
    model.blocks[0][1].weight.data[:, :5].mul_(2)
    loss.backward()
    return model.embedding.weight.grad


def average_of_weights(model):
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn()
    )
    for step in range(2):
        train(model, torch.optim.SGD(model.parameters(), 0.1), [step])
        average.update_parameters(model)
    return average.eval()(words(0))


def update_in_the_backward_pass(model):
    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(update)
    for step in range(2):
        model(words(step)).backward()
    return model.blocks[0][1].weight


def closure(model):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        optimizer.step(lambda step=step: model(words(step)).backward())
    return model.head.weight


def gradient_scaler(model):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.AdamW(model.parameters(), fused=True)
    for factor in (1, float("inf"), 1):
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(factor * model(words(0))).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.head.weight * scaler.get_scale()


def penalty_on_weights(model):
    before = model.head.weight.square().sum()
    (before + model(words(0)) + model.blocks[0][1].weight.abs().sum()).backward()
    return model.blocks[0][1].weight.grad


def evaluation(model):
    with torch.inference_mode():
        return model.eval()(words(0)).clone()


@pytest.mark.parametrize(
    "script",
    [
        held_state_dict,
        numpy_view,
        assigned_data,
        write_between_the_passes,
        average_of_weights,
        update_in_the_backward_pass,
        closure,
        gradient_scaler,
        penalty_on_weights,
        evaluation,
    ],
)
def test_the_script_stays_the_users(streamed, script):
    assert torch.equal(script(streamed()), script(Language()))


def test_the_files_have_no_names(streamed, tmp_path):
    model = streamed()
    train(model, torch.optim.Adam(model.parameters()), [0])
    with open("/proc/self/maps") as maps:
        assert re.search(f"{re.escape(str(tmp_path))}/.* \\(deleted\\)", maps.read())
    assert os.listdir(tmp_path) == []


def test_a_full_disk_is_an_error_before_any_streamed_weight_changes(streamed, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    plain, model = Language(), streamed()
    for each in (plain, model):
        torch.manual_seed(0)
        each(words(0)).backward()
    torch.optim.Adam(plain.parameters()).step()
    with monkeypatch.context() as patch, pytest.raises(graphopt.GraphoptError, match="No space left"):
        patch.setattr(os, "posix_fallocate", fail)
        torch.optim.Adam(model.parameters()).step()
    assert_same(model, plain)  # with room again, the update ends when a weight is read


def test_an_interrupted_update_is_an_error_until_a_checkpoint_is_loaded(streamed, monkeypatch):
    own, calls = offload._transfer, iter(range(20))

    def interrupt(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        own(*args)

    (model := streamed())(words(0)).backward()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(offload, "_transfer", interrupt)
        torch.optim.Adam(model.parameters()).step()
    for use in (lambda: model(words(0)), lambda: torch.save(model.state_dict(), io.BytesIO())):
        with pytest.raises(graphopt.GraphoptError, match="may be half updated"):
            use()
    model.load_state_dict(Language().state_dict())
    assert_same(model, Language())


def test_a_refused_step_leaves_no_gradient(streamed):
    model = streamed()
    with pytest.raises(torch.OutOfMemoryError):
        model(words(0, 2**14)).backward()
    assert [each for each in model.parameters() if each.grad is not None] == []
    model(words(0)).backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk": "no/such/folder"}, "disk: 'no/such/folder' is not a folder"),
        ({"device": "gpu"}, "device: Expected one of"),
        ({"device": "cuda:99"}, "there is no GPU cuda:99"),
        ({"device_memory": "much"}, "device_memory: "),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(graphopt.GraphoptError, match=message):
        fit(Language(1), **options)
