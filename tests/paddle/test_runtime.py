"""The bundled runtime, held to stock Paddle."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphopt.paddle
import paddle_models


def without_dropout(source, target):
    """Sets the constant that each dropout reads its rate from to zero."""
    document = json.loads(source.read_text())
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    rates = {op["I"][2]["%"] for op in ops if op["#"] == "1.dropout"}
    for op in ops:
        if op["#"] == "1.full" and op["O"][0]["%"] in rates:
            next(attribute for attribute in op["A"] if attribute["N"] == "value")["AT"]["D"] = 0.0
    target.write_text(json.dumps(document))
    return target


def run_both(tool, device, model, path, steps):
    """Paddle's results and the runtime's."""
    trainer = graphopt.paddle.load(path, tool.folder / "model")
    trainer.save_inputs(tool.folder / "inputs", model.batch(0))
    losses = [trainer.step(model.batch(0))["loss"] for _ in range(steps)]
    tool("run", path, device, "--inputs=inputs", f"--steps={steps}", "--save=results", "--poison")
    return trainer.state() | {"output:loss": losses[-1]}, load_file(tool.folder / "results")


def errors_of(expected, results):
    return {
        name: np.linalg.norm(results[name].astype(float) - want)
        / max(np.linalg.norm(want.astype(float)), 1e-30)
        for name, want in expected.items()
    }


# After one step, Momentum's velocity and AdamW's first moment are the gradient.
@pytest.mark.parametrize("name", paddle_models.MODELS)
def test_a_model_agrees_with_paddle(tool, device, testdata, name):
    model = paddle_models.build(paddle_models.MODELS[name])
    model.save(tool.folder / "model")
    path = without_dropout(testdata / "paddle" / f"{name}.json", tool.folder / "in.json")
    errors = errors_of(*run_both(tool, device, model, path, 1))
    print(sorted(errors.items(), key=lambda e: -e[1])[:70])
    assert len(errors) > 30
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def test_dgc_gives_what_it_gives_in_paddle(tool, device):
    model = paddle_models.build(paddle_models.mlp)
    passes = "dgc{rampup_begin_step=1 rampup_step=2 sparsity=0.99,0.9999 clip_norm=0.01}"
    tool.rewrite(passes, model.save(tool.folder / "model"))
    errors = errors_of(*run_both(tool, device, model, tool.folder / "out.json", 4))
    assert sum("dgc.residual" in name for name in errors) == 8
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
