"""Tiled steps in PyTorch. Against float64, their error may be twice that of the untiled step."""

import copy

import pytest
import torch
from torch import nn

import graphopt
import graphopt.torch
import heads
import torch_models
from torch_memory import measured_peak

FLOOR = 2 * torch.finfo(torch.float32).eps  # of a tensor's norm, for where eager mode is exact by luck


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def tiled(passes, reports, **settings):
    return lambda model: torch.compile(
        model, backend="graphopt", options={"passes": passes, "report": reports.append}, **settings
    )


def results(model, batches, dtype=torch.float32, wrap=lambda model: model, autocast=None):
    """The losses and gradients of a copy. The gradient that comes in is not 1, as under accumulation."""
    model = copy.deepcopy(model).to(dtype)
    forward, found = wrap(model), {}
    for number, batch in enumerate(batches):
        torch.manual_seed(1)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            if isinstance(batch, dict):
                loss = forward(**batch)
            else:
                loss = forward(*(x.to(dtype) if x.is_floating_point() else x for x in batch))
        (loss / 3).backward()
        found[number, "loss"] = loss.detach().double()
        found |= {
            (number, name): p.grad.double() for name, p in model.named_parameters() if p.grad is not None
        }
        model.zero_grad()
    return found


def assert_within_rounding(found, untiled, exact):
    assert found.keys() == untiled.keys()
    for key, tensor in found.items():
        assert torch.equal(tensor.isnan(), untiled[key].isnan()), key
        numbers = ~tensor.isnan()
        error, own = ((x - exact[key])[numbers].norm() for x in (tensor, untiled[key]))
        assert error <= 2 * own + FLOOR * exact[key][numbers].norm(), key


def check(model, batches, wrap, **settings):
    exact = results(model, batches, torch.float64)
    assert_within_rounding(
        results(model, batches, wrap=wrap, **settings), results(model, batches, **settings), exact
    )


def decisions(reports):
    assert reports[-1]["passes"][-1]["proof"]["verdict"] == "rounding"
    return " ".join(f"{d['subject']} {d['detail']}" for d in reports[-1]["passes"][-1]["decisions"])


@pytest.mark.parametrize("name", heads.HEADS)
def test_a_head_is_tiled_whatever_its_loss(name):
    model, batch = heads.HEADS[name]()
    reports = []
    check(model, [batch], tiled("fit{budget=12% tile}", reports))
    assert ("taken at once" in decisions(reports)) == (name != "preference_pairs")


@pytest.mark.filterwarnings("ignore:the plan is for the sizes")
def test_dynamic_lengths_need_no_new_plan_even_if_tiles_are_empty():
    model, batches, reports = heads.Model(heads.plain), [heads.text(3, length) for length in (96, 131, 5)], []
    found = results(model, batches, torch.float64, tiled("fit{budget=12% tile}", reports, dynamic=True))
    torch.testing.assert_close(found, results(model, batches, torch.float64), rtol=1e-12, atol=1e-15)
    assert len(reports) == 1
    assert "head in" in decisions(reports)


def test_autocast_sums_in_float32():
    model, batch = heads.tied()
    reports = []
    check(model, [batch], tiled("tile{count=64}", reports), autocast=torch.bfloat16)
    assert "taken at once" in decisions(reports)


def test_float16_gradients_wait_for_their_scale():
    model, batch = heads.tied()
    reports = []
    check(model, [batch], tiled("fit{budget=20% tile}", reports), autocast=torch.float16)
    assert "taken at once" not in decisions(reports)


def test_the_backward_pass_can_run_twice():
    model, batch = heads.tied()
    loss = tiled("fit{budget=12% tile}", [])(model)(*batch)
    with torch._functorch.config.patch(donated_buffer=False):
        first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        second = torch.autograd.grad(loss, list(model.parameters()))
    assert all(map(torch.equal, first, second))


def test_inductor_compiles_tiles():
    model, batch = heads.shifted_with_prime_sizes()
    reports = []
    options = {"custom_partitioner_fn": graphopt.torch.Partitioner("tile{count=3}", report=reports.append)}
    found = results(model, [batch], wrap=lambda model: torch.compile(model, options=options))
    assert_within_rounding(
        found, results(model, [batch], wrap=torch.compile), results(model, [batch], torch.float64)
    )
    assert "head in 3 tiles" in decisions(reports)


def test_a_blocks_token_wise_ops_are_tiled_when_they_set_the_peak():
    model, make_batch = torch_models.llama(2, 32, 2048, rows=1, length=1024, dropout=0.0)
    reports = []
    check(model, [make_batch()], tiled("fit{budget=15% tile}", reports))
    assert "layers.*.mlp" in decisions(reports)


def test_micro_batches_keep_dropouts_masks():
    model, make_batch = torch_models.gpt2(layers=2)
    batches, reports = [make_batch()], []

    def untiled(model):
        return torch.compile(model, backend="aot_eager")

    found = results(model, batches, wrap=tiled("tile{batch count=3}", reports))
    assert_within_rounding(
        found, results(model, batches, wrap=untiled), results(model, batches, torch.float64, untiled)
    )
    assert "3 micro-batches" in decisions(reports)


def test_a_mean_over_a_tile_of_one_row_is_proved():
    def loss(x):
        h = layer(x)
        return (h * h.square().mean(-1, keepdim=True).rsqrt()).sin().sum()

    layer, x, reports = nn.Linear(8, 4096), torch.randn(8, 8), []
    torch.testing.assert_close(tiled("tile{batch count=8}", reports)(loss)(x), loss(x))
    assert "8 micro-batches" in decisions(reports)


def test_a_batch_norm_rules_out_micro_batches():
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh())
    reports = []
    tiled("tile{batch}", reports)(lambda x: model(x).sum())(torch.randn(32, 8)).backward()
    assert not reports[0]["passes"][-1]["changed"]


def test_a_whole_step_trains_and_runs_in_the_predicted_memory(tool):
    model, make_batch = torch_models.llama(words=8192, rows=2, length=250, dropout=0.0)
    batch, steps = make_batch(), {}
    for name, passes in (("whole", ""), ("tiled", "fit{budget=15% tile}")):
        twin = copy.deepcopy(model)
        optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
        graphopt.torch.export(tool.folder / "step.json", twin, kwargs=batch, optimizer=optimizer)
        report = graphopt.rewrite(tool.folder / "step.json", tool.folder / f"{name}.json", passes)
        step = graphopt.torch.load(tool.folder / f"{name}.json", twin, optimizer)
        steps[name] = torch.stack([step(**batch) for _ in range(4)])
    torch.testing.assert_close(steps["tiled"], steps["whole"], rtol=1e-6, atol=0)
    predicted = report["after"]["peak_bytes"]
    assert measured_peak(lambda: step(**batch)) == pytest.approx(predicted, rel=0.1)
    runs = tool.json("verify", "whole.json", "tiled.json", "--run", "--device=cpu", "--rounding-may-differ")
    assert runs["b"]["arena_bytes"] == pytest.approx(predicted, rel=0.1)
