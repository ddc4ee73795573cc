"""`fit` on PyTorch steps of several shapes."""

import copy
import re
import subprocess
import sys

import pytest
import torch
import transformers

import graphopt
import graphopt.torch
from stock_torch import assert_same_bits, batches_of, compiled, train, without_gradients
from torch_memory import measured_peak
from torch_models import OTHER_SHAPES, gpt2


@pytest.mark.parametrize("make", [gpt2, *OTHER_SHAPES.values()])
def test_both_routes_meet_a_budget_with_the_same_bits(make, tmp_path):
    torch.manual_seed(0)
    model, make_batch = make()
    batches = batches_of(make_batch, 3)
    want = train(model, batches, compiled("aot_eager", fullgraph=True))
    reports = []
    options = {"passes": "fit{budget=55%}", "report": reports.append}
    assert_same_bits(train(model, batches, compiled("graphopt", fullgraph=True, options=options)), want)
    assert reports[0]["after"]["peak_bytes"] <= 0.55 * reports[0]["before"]["peak_bytes"]

    def whole_step(model, optimizer):
        graphopt.torch.export(tmp_path / "in.json", model, kwargs=batches[0], optimizer=optimizer)
        report = graphopt.rewrite(
            tmp_path / "in.json", tmp_path / "out.json", "fit{budget=min host_memory=64KiB}"
        )
        assert report["after"]["peak_bytes"] < 0.5 * report["before"]["peak_bytes"]
        return graphopt.torch.load(tmp_path / "out.json", model, optimizer)

    assert_same_bits(train(model, batches, whole_step), without_gradients(want))


def test_the_allocator_stays_within_the_budget():
    model, make_batch = OTHER_SHAPES["lstm"](12, 32, 512)
    batch = make_batch()
    budget = measured_peak(lambda: copy.deepcopy(model)(**batch).backward()) // 4
    step = compiled("graphopt", options={"passes": f"fit{{budget={budget}}}"})(model, None)
    step(**batch)
    model.zero_grad()
    assert (
        0.9 * budget < measured_peak(lambda: step(**batch)) <= 1.001 * budget
    )  # scalars are wrapped in tensors


def test_offloading_with_overlap_runs_in_the_backend(tmp_path):
    model, make_batch = OTHER_SHAPES["lstm"]()
    batches = batches_of(make_batch, 2)
    options = {
        "passes": "fit{budget=50% host_memory=1g}",
        "flags": ["--link-bandwidth=5e11"],
        "save": tmp_path,
    }
    assert_same_bits(
        train(model, batches, compiled("graphopt", options=options)),
        train(model, batches, compiled("aot_eager")),
    )
    assert '"graphopt.wait"' in (tmp_path / "graph0.out.json").read_text()


def test_a_budget_not_met_is_an_exception():
    model, make_batch = OTHER_SHAPES["lstm"](2)
    with pytest.raises(
        Exception, match=r"GraphoptError: .*no plan was found within 1.00 KiB .*torch_models.py:\d+"
    ):
        compiled("graphopt", options={"passes": "fit{budget=1KiB}"})(model, None)(**make_batch())


@pytest.mark.parametrize("page", ["torch.md", "one-line.md"])
def test_the_manuals_examples_run_as_printed(testdata, tmp_path, page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (testdata.parent / "docs" / page).read_text(), re.S))
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "small.json").exists() if page == "torch.md" else "proved" in done.stdout


def bart(layerdrop):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64, "layerdrop": layerdrop}
    sizes = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=99, d_model=32, dropout=0.0, use_cache=False, **sizes)
    tokens = torch.randint(3, 99, (8, 64))
    return transformers.BartForConditionalGeneration(config).train(), {"input_ids": tokens, "labels": tokens}


def test_bart_trains_from_a_file_and_under_the_readmes_one_line(testdata, tmp_path, monkeypatch, tool):
    (one_line,) = re.findall(r"```python\n(.*?)```", (testdata.parent / "README.md").read_text(), re.S)
    model, batch = bart(layerdrop=0.0)
    want = model(**batch).loss
    optimizer = torch.optim.AdamW(model.parameters())
    monkeypatch.chdir(tmp_path)
    graphopt.torch.export("step.json", model, kwargs=batch, optimizer=optimizer)
    graphopt.rewrite("step.json", "small.json", "fit{budget=50%}")
    torch.testing.assert_close(graphopt.torch.load("small.json", model, optimizer)(**batch), want)
    assert model(**batch).loss < want
    tool("verify", "step.json", "small.json", "--run")
    exec(one_line, {"model": model})
    model(**batch).loss.backward()
    assert graphopt.torch.report(model).verdict == "unchanged"


def test_layers_dropped_at_random_cannot_be_exported(tmp_path):
    model, batch = bart(layerdrop=0.1)
    with pytest.raises(graphopt.GraphoptError, match="cannot be traced as one graph"):
        graphopt.torch.export(tmp_path / "step.json", model, kwargs=batch)
