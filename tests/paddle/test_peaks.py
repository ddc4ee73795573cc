"""Kernels' scratch, estimated and profiled. Paddle's allocator and profiler are the judges."""

import functools
import json

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
from paddle_memory import lowest_peak
from paddle_open_models import OPEN_MODELS
from paddle_zoo import make_job
from stock_paddle import assert_same_bits, train


def save(prefix, layer, shape):
    def loss(y):
        return (y[0] if isinstance(y, tuple) else y).square().mean()

    optimizer = paddle.optimizer.Momentum(0.1, parameters=layer.parameters())
    return graphopt.paddle.save(prefix, layer, loss, optimizer, [InputSpec(shape, name="x")])


@pytest.mark.idle_cores
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(16, 32, num_layers=3, direction="bidirect"), [16, 48, 16]),
        (lambda: nn.GRU(16, 32, num_layers=2, dropout=0.1), [16, 48, 16]),
        (lambda: nn.SimpleRNN(16, 32, time_major=True), [48, 64, 16]),
        (lambda: nn.Conv2D(6, 4, 7, stride=2, groups=2), [1, 6, 96, 80]),
        (lambda: nn.Sequential(nn.Upsample(scale_factor=4), nn.Conv2D(16, 2, 1, stride=2)), [1, 16, 24, 20]),
        (lambda: nn.Conv2D(8, 4, 3, data_format="NHWC"), [2, 64, 48, 8]),
        (lambda: nn.Conv2DTranspose(4, 6, 5, stride=2), [1, 4, 48, 40]),
        (lambda: nn.Conv3D(3, 4, 3), [1, 3, 20, 24, 28]),
    ],
)
def test_the_known_large_cases_are_modelled_and_warned_of(tmp_path, make, shape):
    report = graphopt.rewrite(
        save(tmp_path / "model", make(), shape), tmp_path / "a.json", "fit{budget=100%}"
    )
    trainer = graphopt.paddle.load(tmp_path / "a.json", tmp_path / "model")
    predicted, step = report["after"]["peak_bytes"], lambda: trainer.step(x=np.ones(shape))
    assert lowest_peak(step, 1.1 * predicted, step) == pytest.approx(predicted, rel=0.1)
    assert "scratch is estimated" in report["passes"][0]["warnings"][0]


@pytest.mark.idle_cores
@pytest.mark.parametrize("name", OPEN_MODELS)
def test_a_peak_is_predicted_with_an_open_batch_and_length(tmp_path, name):
    model = OPEN_MODELS[name]
    path, x = model.save(tmp_path / "model"), model.batch()
    report, trainer = graphopt.stats(path, dims=model.dims()), graphopt.paddle.load(path, tmp_path / "model")
    predicted, step = report["peak_bytes"], lambda: trainer.step(x=x)
    assert report["unbounded_ops"] == []
    late = report["late_peak_bytes"]
    assert predicted <= late <= 1.5 * predicted
    assert predicted / 2 <= lowest_peak(step, late / 0.9, step) <= late / 0.9


@pytest.mark.idle_cores
def test_a_profile_changes_nothing_and_makes_a_budget_hold(tool):
    """The gradient of a layer norm takes twice its operand, which only a profile knows."""
    layer = nn.Sequential(
        *(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Dropout()) for _ in range(4))
    )
    path, batch = save(tool.folder / "model", layer, [None, 64]), {"x": np.ones((4096, 64), "float32")}
    trainer = graphopt.paddle.load(path, tool.folder / "model")
    before = trainer.state()
    paddle.seed(3)
    trainer.write_profile(tool.folder / "profile.json", batch)
    drawn = paddle.rand([4]).numpy()
    paddle.seed(3)
    np.testing.assert_array_equal(drawn, paddle.rand([4]).numpy())
    assert [name for name, now in trainer.state().items() if not np.array_equal(now, before[name])] == []
    entries = json.loads((tool.folder / "profile.json").read_text())["ops"]
    (norm,) = [entry for entry in entries if entry["op"] == "pd_op.layer_norm_grad"]
    assert norm["seconds"] > 0 and norm["scratch_bytes"] >= 2 * 2**20

    measured = []
    for flags, enough in (([], 2**30), (["--profile=profile.json"], 8.1 * 2**20)):
        tool("--passes=fit{budget=8MiB}", "--dim=batch=4096", *flags, path, "small.json")
        step = functools.partial(
            graphopt.paddle.load(tool.folder / "small.json", tool.folder / "model").step, batch
        )
        measured.append(lowest_peak(step, enough, step) / 2**20)
    assert measured[0] > 8.8 and 7.2 <= measured[1] <= 8.1


def test_recurrent_layers_are_recomputed_with_the_same_bits(tool):
    job = make_job("LSTM", is_small=True)
    path, batches = job.save(tool.folder / "model"), [{"x": job.x.numpy(), "y": job.y.numpy()}] * 2
    tool.rewrite("fit{budget=50%}", path)
    assert "pd_op.rnn" in [op["op"] for op in tool.clones()]
    assert_same_bits(
        *(train(each, tool.folder / "model", batches) for each in (tool.folder / "out.json", path))
    )
    tool("verify", path, "out.json", "--run", "--device=cpu")


@pytest.mark.parametrize("passes", ["recompute", "auto-recompute", "offload", "fit"])
def test_with_no_options_a_pass_lowers_the_peak_or_says_why_not(tool, passes):
    def stage(inputs, outputs):
        return (
            nn.Conv2D(inputs, outputs, 3, padding=1),
            nn.ReLU(),
            nn.Conv2D(outputs, outputs, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2D(2),
        )

    for i, shape in enumerate(([64, 3, 64, 64], [1, 3, 8, 8])):
        path = save(tool.folder / f"vgg{i}", nn.Sequential(*stage(3, 16), *stage(16, 32)), shape)
        report = tool.json(f"--passes={passes}", path, "out.json")
        (entry,) = report["passes"]
        assert report["after"]["peak_bytes"] < report["before"]["peak_bytes"] or not entry["changed"]
        assert entry["notes"]


def test_every_divides_an_encoder_and_a_decoder(tool):
    class Both(nn.Transformer):
        def forward(self, x):
            return super().forward(x, x)

    path = save(tool.folder / "model", Both(32, 4, 3, 5, 64), [4, 32, 32])
    assert tool.rewrite("recompute{every=1}", path)["counts"]["segments"] == 8
    scopes = " ".join(op["scope"] for op in tool.clones())
    assert "TransformerEncoderLayer" in scopes and "TransformerDecoderLayer" in scopes
