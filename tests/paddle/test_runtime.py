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


def errors_on(tool, device, testdata, name, make_bias):
    """After one step, when Momentum's velocity and AdamW's first moment are the gradient."""
    model = paddle_models.build(paddle_models.MODELS[name])
    for parameter in model.layer.parameters():
        if ".b_" in parameter.name:
            parameter.set_value(make_bias(parameter.shape[0]).astype(np.float32))
    if name == "resnet":  # Paddle's CPU softmax cuts scores off at 64 below the largest
        model.layer.fc.weight.set_value(model.layer.fc.weight * 0.1)
    # If the biases drown the tokens, the gradients of queries and keys are differences of nearly equal
    # numbers, and Paddle's own are 9e-5 from what float64 gives.
    if name == "transformer":
        table = model.layer.embedding.weight
        table.set_value(np.random.default_rng(0).normal(0, 2, table.shape).astype(np.float32))
    model.save(tool.folder / "model")
    path = without_dropout(testdata / "paddle" / f"{name}.json", tool.folder / "in.json")
    expected, results = run_both(tool, device, model, path, 1)
    # Softmax ignores what is added to a whole row, so a key's bias has a gradient of rounding alone.
    for moment in [key for key in expected if "moment1" in key and np.linalg.norm(expected[key]) < 1e-9]:
        assert np.linalg.norm(results[moment]) < 1e-9
        del expected[moment], expected[moment.replace("moment1", "moment2")]
    assert len(expected) > 30
    return errors_of(expected, results)


def random_bias(size):
    return np.random.default_rng(size).normal(0, 0.2, size)


@pytest.mark.parametrize("name", ["mlp", "transformer"])
def test_a_model_agrees_with_paddle(tool, device, testdata, name):
    errors = errors_on(tool, device, testdata, name, random_bias)
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


# Among millions of activations a few are within rounding of 0. One that falls on the other side of its ReLU
# changes every earlier gradient by about 1e-3, in Paddle as anywhere. Large biases keep them all clear of 0.
def test_a_resnet_agrees_with_paddle(tool, device, testdata):
    errors = errors_on(tool, device, testdata, "resnet", lambda size: np.resize([7, -7], size))
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
    errors = errors_on(tool, device, testdata, "resnet", random_bias)
    assert errors["output:loss"] < 1e-5
    assert max(errors.values()) < 3e-2  # how many fall depends on the processor


def test_dgc_gives_what_it_gives_in_paddle(tool, device):
    model = paddle_models.build(paddle_models.mlp)
    passes = "dgc{rampup_begin_step=1 rampup_step=2 sparsity=0.99,0.9999 clip_norm=0.01}"
    tool.rewrite(passes, model.save(tool.folder / "model"))
    errors = errors_of(*run_both(tool, device, model, tool.folder / "out.json", 4))
    assert sum("dgc.residual" in name for name in errors) == 8
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
