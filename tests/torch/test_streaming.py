"""Weights, gradients and optimizer state that are streamed from a disk. Eager mode is the judge."""

import copy
import ctypes
import functools
import io
import os
import pickle
import re
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from gloo_ranks import process_group, run_two_ranks
from graphopt.torch import fit, report
from graphopt.torch._lazy.streamed import StreamedTensor
from graphopt.torch._run import offload
from streamed_models import MEMORY, WIDTH, WORDS, Language, assert_same, streamed_model, train, words
from torch_memory import measured_peak


@pytest.fixture
def streamed(tmp_path):
    return functools.partial(streamed_model, tmp_path)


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


def test_spare_memory_holds_resident_copies_until_a_larger_batch_needs_it(streamed):
    plain, model, resident = Language(), streamed(), []
    for each in (plain, model):
        optimizer = torch.optim.AdamW(each.parameters(), 0.01)
        for step, count in enumerate((8, 8, 8, 256, 8)):
            torch.manual_seed(step)
            each(words(step, count)).backward()
            optimizer.step()
            optimizer.zero_grad()
            resident += [each.head.weight.streamed_storage.tiers.resident_bytes()] if each is model else []
    assert resident[0] == resident[3] == 0 < resident[4] < resident[2] < MEMORY
    assert_same(model, plain)


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_fetches_no_gradient_for_its_norm_unless_that_has_changed(streamed, monkeypatch, foreach):
    plain, model, own, fetched = Language(), streamed(), offload.fetch, []
    monkeypatch.setattr(offload, "fetch", lambda *args, **kwargs: fetched.append(0) or own(*args, **kwargs))
    for step in range(3):
        norms = []
        for each in (plain, model):
            torch.manual_seed(step)
            each.zero_grad()
            each(words(step)).backward()
            if step == 2:
                each.head.weight.grad[0].mul_(100)
            fetched.clear()
            gradients = [parameter.grad for parameter in each.parameters()]
            norms.append(nn.utils.get_total_norm(gradients, foreach=foreach).item())
        assert norms[0] == norms[1] and (len(fetched) > 10 if step == 0 else len(fetched) == step - 1)


def test_a_storage_or_an_address_that_the_script_holds_stays_current(streamed):
    def script(model):
        optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), [b[1].weight for b in model.blocks]
        storages = [each.untyped_storage() for each in weights[:6]]
        arrays = [(ctypes.c_float * WIDTH).from_address(each.data_ptr()) for each in weights[6:]]
        train(model, optimizer)
        torch._foreach_mul_([each.data for each in weights], 2)
        return [torch.empty(0).set_(each).tolist() for each in storages], list(map(list, arrays))

    model, plain = streamed(device_memory=6 * MEMORY), Language()
    assert script(model) == script(plain)
    assert model.head.weight.streamed_storage.tiers.resident_bytes() > 0


def test_an_update_keeps_its_order_with_writes_through_a_held_address(streamed):
    class Native(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            row = (ctypes.c_float * WIDTH).from_address(weight.data_ptr())
            weight.mul_(0.5)
            self.before = weight.clone()
            row[0] += 1

    def script(model):
        (optimizer := Native([model.head.weight], {})).step()
        return model.head.weight[0].tolist(), optimizer.before[0].tolist()

    assert script(streamed()) == script(Language())


def test_saving_does_not_take_a_weights_place_on_the_device(streamed, tmp_path):
    def resident_bytes(saves):
        model = streamed(device_memory=6 * MEMORY)
        if saves:
            safetensors.torch.save_model(model, tmp_path / "model.safetensors")
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        return report(model).placement["device"]["weights"]

    assert resident_bytes(True) == resident_bytes(False) > 4 * WIDTH * WORDS


@pytest.mark.parametrize("is_set_before_fit", [True, False])
def test_gradients_have_their_parameters_grad_dtype(streamed, is_set_before_fit):
    def script(prepare):
        model = Language().bfloat16()
        model = model if is_set_before_fit else prepare(model)
        for each in model.parameters():
            each.grad_dtype = torch.float32
        for batch in range(3):
            model = prepare(model) if batch == 1 and is_set_before_fit else model
            torch.manual_seed(batch)
            model(words(batch)).backward()
        return [each.grad.tolist() for each in model.parameters()]

    assert script(streamed) == script(lambda model: model)


def test_a_weight_that_an_earlier_state_dict_shares_stays(tmp_path):
    state = (model := Language()).state_dict()
    fit(model, device_memory=MEMORY, disk=tmp_path).head.weight.data.zero_()
    assert not state["head.weight"].any()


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


def test_a_saved_parameter_keeps_its_attributes(streamed):
    (weight := streamed().head.weight).group = "no decay"
    loaded = pickle.loads(pickle.dumps(weight))
    assert (type(loaded), vars(loaded)) == (nn.Parameter, {"group": "no decay"})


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


def quantized_state(model):
    class Quantizing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            self.state[weight]["last"] = torch.quantize_per_tensor(weight.grad, 1e-5, 0, torch.qint8)
            weight.sub_(self.state[weight]["last"].dequantize())

    train(model, Quantizing([model.head.weight], {}), [0])
    return model.head.weight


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


def momentum_teacher(model):
    teacher = Language()
    for own, other in zip(teacher.parameters(), model.parameters(), strict=True):
        own.data = own.data * 0.9 + other.data * 0.2
    return teacher.eval()(words(0))


def data_shared_with_an_ordinary_tensor(model):
    (row := torch.zeros(1)).data = model.head.weight.data[3]
    train(model, torch.optim.SGD(model.parameters(), 0.1), [0])
    row += 1
    torch.empty(0).set_(model.blocks[0][1].weight.detach())[0] = 0
    return torch.cat([row, model.head.weight[3], model.blocks[0][1].weight[0]])


def removed_parametrization(model):
    layer = model.blocks[0][1]
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    train(model, torch.optim.SGD(model.parameters(), 0.1), [0])
    return layer.weight


def copies(model):
    shallow, deep = copy.copy(model.head.weight), copy.deepcopy(model.state_dict())
    train(model, torch.optim.SGD(model.parameters(), 0.1), [0])
    deep["head.weight"][0] = 0
    return shallow + deep["embedding.weight"]


def tensor_of_elements(model):
    weight = model.head.weight.detach()
    return torch.tensor([weight[0, 0], weight[1, 1]])


def compiled_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, optimizer)
    return model.head.weight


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
        quantized_state,
        closure,
        gradient_scaler,
        penalty_on_weights,
        momentum_teacher,
        data_shared_with_an_ordinary_tensor,
        removed_parametrization,
        copies,
        tensor_of_elements,
        compiled_optimizer,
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


@process_group()
def run_rank(folder):
    rank = torch.distributed.get_rank()
    results = []
    for is_streamed in (False, True):
        model = Language()
        model.head.weight.data.add_(rank)  # DDP gives every rank the weights of the first
        if is_streamed:
            fit(model, device_memory=2 * MEMORY, disk=folder, exact=True, effort=0.02, quiet=True)
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
        losses = train(
            model, torch.optim.AdamW(model.parameters(), 0.01), [rank, 2 + rank], batches=2, clips=True
        )
        results.append((model.module, losses))
    assert type(model.module.head.weight) is StreamedTensor and results[0][1] == results[1][1]
    assert_same(results[1][0], results[0][0])
    torch.distributed.broadcast(model.module.head.weight.detach().fill_(rank)[1:], 1)
    assert model.module.head.weight[:, 0].tolist() == [rank] + [1] * (WORDS - 1)


def test_two_ranks_under_ddp(tmp_path):
    run_two_ranks(tmp_path, __file__, tmp_path)


if __name__ == "__main__":
    run_rank(sys.argv[1])
