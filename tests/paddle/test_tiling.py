"""Tiled programs, trained by stock Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn

import graphopt.paddle
import paddle_models
from paddle_memory import working_peaks
from stock_paddle import train


def test_a_language_model_trains_in_a_quarter_of_its_peak(tool):
    model = paddle_models.build(lambda: paddle_models.transformer(4, 128, 32, 2, words=16_000))
    prefix = tool.folder / "model"
    original, tiled = model.save(prefix), tool.folder / "out.json"
    assert "no plan was found" in tool("--passes=fit{budget=22%}", original, tiled, status=3).stderr
    report = tool.rewrite("fit{budget=22% tile}", original)
    assert report["proof"]["verdict"] == "rounding"
    batches = [model.batch(0)] * 4
    expected, found = (train(path, prefix, batches)["loss"] for path in (original, tiled))
    assert expected[-1] < expected[0]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    before, after = (
        min(working_peaks(graphopt.paddle.load(path, prefix), batches[0])) for path in (original, tiled)
    )
    assert after <= before / 4


@pytest.mark.parametrize("passes", ["tile{batch count=3}", "tile{values=op:gelu axis=1 count=5},recompute"])
def test_an_mlp_is_cut_along_either_axis(tool, passes):
    model = paddle_models.build(paddle_models.mlp)
    prefix = tool.folder / "model"
    original = model.save(prefix)
    tool.rewrite(passes, original)
    assert tool.json("verify", original, "out.json", status=1)["verdict"] == "rounding"
    expected, found = (train(path, prefix, [model.batch(0)]) for path in (original, tool.folder / "out.json"))
    for name, array in expected.items():
        assert np.linalg.norm(found[name] - array) <= 1e-5 * np.linalg.norm(array), name


def test_the_mask_of_a_dropout_in_test_mode_is_not_sliced(tool):
    """Paddle does not allocate it."""
    blocks = ((nn.Linear(16, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 16)) for _ in range(2))
    layer = nn.Sequential(*(each for block in blocks for each in block))
    layer.eval()
    x = paddle.randn([256, 16])
    spec = [paddle.static.InputSpec(x.shape, name="x")]
    path = graphopt.paddle.save_forward(tool.folder / "model", layer, spec, lambda y: y.square().mean())
    tool.rewrite("backward{loss=loss},fit{budget=min tile effort=0.1}", path)
    found = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model").step(x=x.numpy())
    layer(x).square().mean().backward()
    np.testing.assert_allclose(found[f"{layer[0].weight.name}@GRAD"], layer[0].weight.grad.numpy(), atol=1e-6)
