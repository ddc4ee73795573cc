"""What the Paddle bridge and `split` stored at the release 2b245fd."""

import numpy as np
import paddle
import pytest
from paddle import nn

import graphopt.paddle

X = np.sin(np.arange(256 * 16, dtype="float32")).reshape(256, 16)


def test_training_with_dgc_resumes_as_it_did_then(testdata):
    folder = testdata / "released" / "2b245fd"
    trainer = graphopt.paddle.load(folder / "paddle-small.json", state=folder / "checkpoint")
    assert [float(trainer.step(x=X)["loss"]) for _ in range(3)] == pytest.approx(
        [0.03752408, 0.0353545, 0.0325672], rel=1e-4
    )


def test_a_split_manifest_gives_eager_modes_gradients(testdata):
    with paddle.utils.unique_name.guard():
        layer = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(4)))
    pair = graphopt.paddle.load_split(testdata / "released" / "2b245fd" / "pair.manifest.json", layer)
    gradients = []
    for forward in (lambda x: pair(x)[0], layer):
        layer.clear_gradients()
        forward(paddle.to_tensor(X)).sum().backward()
        gradients.append(layer[0][0].weight.grad.numpy())
    np.testing.assert_allclose(*gradients, rtol=1e-5, atol=1e-5)
