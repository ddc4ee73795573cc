"""The bundled runtime, held to stock Paddle."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphopt.paddle
import paddle_models
from paddle_classifiers import save_step
from paddle_float64 import distances_from_float64

EPSILON = np.finfo(np.float32).eps
FACTOR = 4  # two orders of summation, or two BLAS libraries, differ in their error by about 2


@pytest.mark.parametrize("name", paddle_models.MODELS)
def test_a_step_is_about_as_near_to_float64_as_paddles(tool, device, name):
    distances = distances_from_float64(name, tool.folder, device)
    assert len(distances) > 30
    # If Paddle were far from the reference too, anything would pass.
    assert all(d.paddle < 1e-3 * d.norm for d in distances.values() if not d.is_zero)

    def limit(key, d):
        if d.is_zero and "moment2" in key:  # the square of a rounding error
            return FACTOR**2 * d.paddle
        # AdamW's first step is g / (|g| + 1e-8), so the few entries of g near 1e-8 decide a weight's error,
        # by chance. The gradients themselves are judged in the moments.
        if f"{key}_moment1_0" in distances:
            return 1e-4 * d.norm
        return FACTOR * (d.paddle + EPSILON * d.norm)

    assert {key: d for key, d in distances.items() if not d.runtime <= limit(key, d)} == {}


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_25", "squeezenet1_1"])
def test_a_classifier_gives_the_same_bits_after_fit(tool, device, name):
    """`scripts/bench/run classifiers` tries them all."""
    path = save_step(name, tool.folder / "model")
    assert tool.rewrite("fit{budget=min}", path)["changed"]
    assert tool.json("verify", path, "out.json", "--run", device, "--poison")["verdict"] == "equal"


def test_dgc_gives_what_it_gives_in_paddle(tool, device):
    model = paddle_models.build(paddle_models.mlp)
    passes = "dgc{rampup_begin_step=1 rampup_step=2 sparsity=0.99,0.9999 clip_norm=0.01}"
    tool.rewrite(passes, model.save(tool.folder / "model"))
    trainer = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model")
    trainer.save_inputs(tool.folder / "inputs", model.batch(0))
    losses = [trainer.step(model.batch(0))["loss"] for _ in range(4)]
    tool("run", "out.json", device, "--inputs=inputs", "--steps=4", "--save=results", "--poison")
    results = load_file(tool.folder / "results")
    errors = {
        name: np.linalg.norm(results[name].astype(float) - want)
        / max(np.linalg.norm(want.astype(float)), 1e-30)
        for name, want in (trainer.state() | {"output:loss": losses[-1]}).items()
    }
    assert sum("dgc.residual" in name for name in errors) == 8
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
