"""Tiled programs, trained by stock Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import graphopt.paddle
import paddle_models
from paddle_memory import lowest_peak, working_peaks
from stock_paddle import train


@pytest.mark.idle_cores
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


class Language(nn.Layer):
    """Its heads are made by a reshape to computed sizes, as in most models with open dimensions."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(4000, 16), nn.Embedding(64, 16), nn.Linear(16, 4000)
        self.block = nn.TransformerEncoderLayer(16, 2, 64, dropout=0)

    def forward(self, x):
        logits = self.head(self.block(self.words(x) + self.places(paddle.arange(paddle.shape(x)[1]))))
        return logits.reshape([-1, paddle.shape(logits)[2]])


def save_open(prefix, layer, loss, x, y):
    optimizer = paddle.optimizer.SGD(0.5, parameters=layer.parameters())
    return graphopt.paddle.save(prefix, layer, loss, optimizer, [x], [y])


@pytest.mark.idle_cores
@pytest.mark.parametrize("shape", [[None, None], [8, None], [None, 32]])
def test_a_model_with_open_dimensions_is_tiled_for_any_batch(tool, shape):
    prefix, tiled = tool.folder / "model", tool.folder / "out.json"
    specs = (InputSpec(list(shape), "int64", name) for name in "xy")
    original = save_open(prefix, Language(), lambda z, y: nn.functional.cross_entropy(z, y.flatten()), *specs)
    sizes = ["batch=8"] * (not shape[0]) + ["x.1=32", "y.1=32"] * (not shape[1])
    dims = f"--dim={','.join(sizes)}"
    tool("--passes=fit{budget=25% effort=0.1}", original, tiled, dims, status=3)
    report = tool.json("--passes=fit{budget=25% tile effort=0.1}", original, tiled, dims)
    assert report["passes"][0]["proof"]["verdict"] == "rounding"
    assert "which B checks" in tool("verify", original, tiled, "--rounding-may-differ").stdout
    tool("verify", original, tiled, "--rounding-may-differ", "--run", "--device=cpu", dims)

    def batch(rows, length):
        x = np.random.default_rng(rows).integers(4000, size=[shape[0] or rows, shape[1] or length])
        return {"x": x, "y": np.roll(x, 1)}

    batches = [batch(8, 32), batch(3, 61), batch(1, 1), batch(11, 2)]
    expected, found = (train(path, prefix, batches) for path in (original, tiled))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-5, err_msg=name)
    trainer, enough = graphopt.paddle.load(tiled, prefix), report["before"]["peak_bytes"] / 3
    assert lowest_peak(lambda: trainer.step(batches[0]), enough) <= enough


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("value", ["cross_entropy_with_softmax", "softmax", "relu"])
def test_a_region_of_a_model_with_open_dimensions_is_proved_and_right(tool, value, axis):
    prefix, tiled = tool.folder / "model", tool.folder / "out.json"
    specs = (InputSpec([None, None], "int64", name) for name in "xy")
    original = save_open(prefix, Language(), lambda z, y: nn.functional.cross_entropy(z, y.flatten()), *specs)
    axis *= value != "cross_entropy_with_softmax"
    passes = f"tile{{values=op:{value} axis={axis} count=3}},recompute"
    tool.rewrite(passes, original, tiled, "--dim=batch=8,x.1=32,y.1=32")
    tool("verify", original, tiled, "--rounding-may-differ")
    batches = [dict.fromkeys("xy", np.arange(a * b).reshape(a, b)) for a, b in ((5, 7), (1, 2))]
    expected, found = (train(path, prefix, batches) for path in (original, tiled))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-5, err_msg=name)


def test_tiles_refuse_a_batch_that_would_broadcast(tool):
    prefix, tiled = tool.folder / "model", tool.folder / "out.json"
    specs = InputSpec([None, 8], name="x"), InputSpec([None, 256], name="y")
    original = save_open(prefix, nn.Linear(8, 256), lambda z, y: (z - y).tanh().square().sum(), *specs)
    tool.rewrite("tile{values=op:tanh axis=0 count=2}", original, tiled, "--dim=batch=64")
    trainer = graphopt.paddle.load(tiled, prefix)
    trainer.step(x=np.ones([2, 8]), y=np.ones([2, 256]))
    with pytest.raises(ValueError, match="dimension"):
        trainer.step(x=np.ones([2, 8]), y=np.ones([1, 256]))
    assert tool.json("stats", tiled, "--dim=x.0=2,y.0=1")["unbounded_ops"]
    # Sizes that differ when the plan is made are not taken to be equal.
    tool.rewrite("fit{budget=min tile effort=0.02}", original, tiled, "--dim=x.0=64,y.0=1")
    expected, found = (
        train(path, prefix, [{"x": np.ones([4, 8]), "y": np.ones([1, 256])}]) for path in (original, tiled)
    )
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-6)
