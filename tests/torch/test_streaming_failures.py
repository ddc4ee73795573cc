"""Streaming after a full disk, an interrupt or a refusal: nothing is lost or changed in silence."""

import copy
import errno
import functools
import io
import os
import signal

import pytest
import torch
from torch import nn

import graphopt
from graphopt.torch import fit
from graphopt.torch._run import offload
from streamed_models import WIDTH, Language, assert_same, streamed_model, train, words


@pytest.fixture
def streamed(tmp_path):
    return functools.partial(streamed_model, tmp_path)


def test_a_full_disk_is_an_error_before_any_streamed_weight_changes(streamed, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    plain, model = Language(), streamed()
    for each in (plain, model):
        torch.manual_seed(0)
        each(words(0)).backward()
    torch.optim.Adam(plain.parameters()).step()
    with (
        monkeypatch.context() as patch,
        pytest.raises(graphopt.GraphoptError, match=r"No space left.*not repeat"),
    ):
        patch.setattr(os, "posix_fallocate", fail)
        torch.optim.Adam(model.parameters()).step()
    assert_same(model, plain)  # with room again, the update ends when a weight is read


def test_an_ordinary_tensor_cannot_take_memory_whose_address_the_script_holds(streamed):
    weight = streamed().head.weight
    address = weight.data_ptr()
    with pytest.raises(graphopt.GraphoptError, match="its address has been taken"):
        torch.empty(0).data = weight.data
    assert weight.data_ptr() == address


def test_export_is_refused_by_name(streamed, tmp_path):
    with pytest.raises(graphopt.GraphoptError, match="streamed weights cannot be exported"):
        graphopt.torch.export(tmp_path / "step.json", streamed(), (words(0),))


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


@pytest.mark.parametrize("updated", [0, 1, 5])
def test_an_optimizer_that_raises_midway_leaves_an_error(streamed, updated):
    class Failing(torch.optim.Optimizer):
        def step(self):
            for each in self.param_groups[0]["params"][:updated]:
                each.data.sub_(each.grad * each.norm().item())
            raise KeyboardInterrupt

    (model := streamed())(words(0)).backward()
    with pytest.raises(KeyboardInterrupt):
        Failing(model.parameters(), {}).step()
    if updated:
        with pytest.raises(graphopt.GraphoptError, match="may be half updated"):
            model.blocks[-1][1].weight.sum().item()
        model.load_state_dict(Language().state_dict())
    model.zero_grad()
    assert len({tuple(train(each, torch.optim.Adam(each.parameters()))) for each in (model, Language())}) == 1


def test_ctrl_c_waits_for_the_weights_to_be_stored(streamed, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    plain, model, own = Language(), streamed(), offload._transfer
    for each in (plain, model):
        torch.manual_seed(0)
        each(words(0)).backward()
    torch.optim.Adam(plain.parameters()).step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(offload, "_transfer", lambda *args: signal.raise_signal(signal.SIGINT) or own(*args))
        torch.optim.Adam(model.parameters()).step()
    assert_same(model, plain)


@pytest.mark.parametrize("remedy", ["more memory", "a checkpoint"])
def test_an_update_that_does_not_fit_loses_nothing(tmp_path, remedy):
    plain, size = nn.Embedding(4096, WIDTH), 4096 * WIDTH * 4
    options = {"disk": tmp_path, "exact": True, "effort": 0.02}
    model = fit(copy.deepcopy(plain), device_memory=3 * size, **options)
    model(words(0)).sum().backward()
    with pytest.raises(torch.OutOfMemoryError, match="a larger device_memory"):
        torch.optim.Adam(model.parameters()).step()
    if remedy == "a checkpoint":
        model.load_state_dict(plain.state_dict())
    else:
        fit(model, device_memory=7 * size, **options)
        plain(words(0)).sum().backward()
        torch.optim.Adam(plain.parameters()).step()
    assert_same(model, plain)


def test_a_forked_process_is_refused_and_changes_nothing(streamed):
    model = streamed()

    class Reads(torch.utils.data.Dataset):
        def __getitem__(self, _):
            return model.head.weight.detach().zero_().sum()

    with pytest.raises(RuntimeError, match="a forked process"):
        next(iter(torch.utils.data.DataLoader(Reads(), sampler=[0], num_workers=1)))
    assert_same(model, Language())


def test_cpp_code_that_reads_a_streamed_tensor_is_refused(streamed):
    with pytest.raises(RuntimeError, match="graphopt streams this tensor"):
        torch.jit.save(torch.jit.script(copy.deepcopy(streamed().blocks[0])), io.BytesIO())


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
        ({"device_memory": "1MiB"}, "alone take .* Try disk="),
        ({"device_memory": "much"}, "device_memory: "),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(graphopt.GraphoptError, match=message):
        fit(Language(1), **options)
