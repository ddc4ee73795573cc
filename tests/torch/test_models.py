"""Models from transformers, trained by both routes and held to PyTorch's own compiled step."""

import copy
from types import SimpleNamespace

import pytest
import torch

import graphopt
import graphopt.torch
from stock_torch import assert_same_bits, batches_of, compiled, train, without_gradients
from torch_memory import measured_peak
from torch_models import TINY


@pytest.fixture(scope="module", params=TINY)
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    model, make_batch = TINY[request.param]()
    batches = batches_of(make_batch)
    path = tmp_path_factory.mktemp(request.param) / "step.json"
    graphopt.torch.export(path, model, kwargs=batches[0])
    want = train(model, batches, compiled("aot_eager", fullgraph=True))
    return SimpleNamespace(name=request.param, model=model, batches=batches, path=path, want=want)


@pytest.mark.parametrize("passes", ["recompute", "auto-recompute"])
def test_the_backend_trains_to_the_same_bits(case, passes):
    reports = []
    options = {"passes": passes, "report": reports.append}
    got = train(case.model, case.batches, compiled("graphopt", fullgraph=True, options=options))
    assert_same_bits(got, case.want)
    assert reports[-1]["after"]["peak_bytes"] < 0.9 * reports[-1]["before"]["peak_bytes"]


@pytest.mark.parametrize(
    "passes",
    [
        "",
        "recompute",
        "recompute{every=1}",
        "auto-recompute",
        "offload{min_size=1KiB}",
        "recompute,offload{min_size=1KiB}",
    ],
)
def test_a_file_trains_to_the_same_bits(case, passes, tmp_path):
    report = graphopt.rewrite(case.path, tmp_path / "out.json", passes)
    assert all(entry["changed"] and entry["proof"]["verdict"] == "proved" for entry in report["passes"])
    got = train(case.model, case.batches, lambda model, _: graphopt.torch.load(tmp_path / "out.json", model))
    assert_same_bits(got, case.want)


def test_dropout_is_recomputed_from_its_generator_state(case, tool):
    tool.rewrite("recompute{every=1}", case.path)
    assert any("dropout" in op["op"] for op in tool.clones()) == (case.name != "resnet")


@pytest.mark.parametrize("passes", ["", "recompute"])
def test_the_allocator_agrees_with_the_predicted_peak(case, passes, tmp_path):
    predicted = graphopt.rewrite(case.path, tmp_path / "out.json", passes)["after"]["peak_bytes"]
    step = graphopt.torch.load(tmp_path / "out.json", copy.deepcopy(case.model))
    # The allocator also sees the scratch memory of kernels, which is large beside models this small.
    assert 0.98 * predicted <= measured_peak(lambda: step(**case.batches[0])) <= 1.25 * predicted


def test_a_whole_step_follows_the_optimizer(case, tmp_path):
    def whole_step(model, optimizer):
        graphopt.torch.export(tmp_path / "in.json", model, kwargs=case.batches[0], optimizer=optimizer)
        report = graphopt.rewrite(tmp_path / "in.json", tmp_path / "out.json", "auto-recompute")
        assert report["passes"][0]["changed"]
        return graphopt.torch.load(tmp_path / "out.json", model, optimizer)

    assert_same_bits(train(case.model, case.batches, whole_step), without_gradients(case.want))


def test_ops_carry_module_paths_and_source_lines(case, tool):
    scopes = {op["scope"] for op in tool.ops(case.path)} - {""}
    assert len(scopes) > 10
    assert scopes <= {name for name, _ in case.model.named_modules()}
    assert f'"source": "modeling_{case.name}.py:' in case.path.read_text()
