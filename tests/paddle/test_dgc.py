"""Stock Paddle runs the compressed program; NumPy follows the paper's recurrence beside it."""

from fractions import Fraction

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
from pir import Pir
from stock_paddle import assert_same_bits, train

SHAPE = (40, 50)
RATE, MOMENTUM, DECAY, CLIP = 0.1, 0.9, 0.05, 30.0
BEGIN, RAMP, SPARSITIES = 4, 9, ["0.75", "0.9375", "0.99"]
RAMPED = f"min_elements=1 rampup_begin_step={BEGIN} rampup_step={RAMP} sparsity={','.join(SPARSITIES)}"


class Weights(nn.Layer):
    """The gradient of its loss is whatever it is fed."""

    def __init__(self, shape=SHAPE, dtype="float32", regularizer=None):
        super().__init__()
        self.w = self.create_parameter(shape, paddle.ParamAttr(regularizer=regularizer), dtype)

    def forward(self, g):
        return (self.w * g).sum()


def compress(tmp_path, layer, optimizer, options):
    spec = InputSpec(layer.w.shape, layer.w.dtype, "g")
    path = graphopt.paddle.save(tmp_path / "model", layer, lambda loss: loss, optimizer, [spec])
    assert graphopt.rewrite(path, tmp_path / "out.json", f"dgc{{{options}}}")["passes"][0]["changed"]
    return graphopt.paddle.load(tmp_path / "out.json", tmp_path / "model")


def gradients(steps):
    random = np.random.default_rng(5)
    # The norms fall on both sides of CLIP.
    return [
        random.standard_normal(SHAPE, dtype=np.float32) * np.float32(0.4 + step % 3 / 4)
        for step in range(steps)
    ]


def take_largest(v, step):
    """Which entries are sent at a step of the ramp."""
    sparsity = Fraction(SPARSITIES[min((step - BEGIN) * len(SPARSITIES) // RAMP, len(SPARSITIES) - 1)])
    return np.abs(v) >= np.sort(np.abs(v), axis=None)[-int(v.size * (1 - sparsity))]


def recurrence(w, gs, m=MOMENTUM, nesterov=False, decay=None, clip=False):
    w = w.astype(np.float64)
    u, v = np.zeros_like(w), np.zeros_like(w)
    for step, g in enumerate(gs):
        g = g.astype(np.float64)
        if clip:
            g *= min(1, CLIP / np.linalg.norm(g))
        g += {None: 0, "l1": DECAY * np.sign(w), "l2": DECAY * w}[decay]
        if step < BEGIN:
            u = m * u + g
            w = w - RATE * (g + m * u if nesterov else u)
        else:
            u = m * (u + g) if nesterov else m * u + g
            v = v + (u + g if nesterov else u)
            sent = take_largest(v, step)
            w = w - RATE * np.where(sent, v, 0)
            u, v = np.where(sent, 0, u), np.where(sent, 0, v)
        yield w, u, v


def regularizer(decay):
    return {None: None, "l1": paddle.regularizer.L1Decay(DECAY), "l2": paddle.regularizer.L2Decay(DECAY)}[
        decay
    ]


def assert_follows(trainer, layer, expected):
    name = layer.w.name
    for g, (w, u, v) in zip(gradients(20), expected, strict=True):
        trainer.step(g=g)
        state = trainer.state()
        np.testing.assert_allclose(state[name], w, atol=2e-5)
        np.testing.assert_allclose(state[f"graphopt.dgc.residual.{name}"], v.ravel(), atol=1e-4)
        if u is not None:
            np.testing.assert_allclose(state[f"{name}_velocity_0"], u, atol=2e-5)


@pytest.fixture(autouse=True)
def _same_weights():
    paddle.seed(3)


@pytest.mark.parametrize("clip", [None, "optimizer", "option"])
@pytest.mark.parametrize("decay", [None, "l1", "l2"])
@pytest.mark.parametrize("nesterov", [False, True])
def test_twenty_steps_across_the_ramp(tmp_path, nesterov, decay, clip):
    layer = Weights()
    clipping = nn.ClipGradByNorm(CLIP) if clip == "optimizer" else None
    optimizer = paddle.optimizer.Momentum(
        RATE, MOMENTUM, layer.parameters(), nesterov, regularizer(decay), clipping
    )
    trainer = compress(
        tmp_path, layer, optimizer, RAMPED + (f" clip_norm={CLIP}" if clip == "option" else "")
    )
    assert_follows(
        trainer, layer, recurrence(layer.w.numpy(), gradients(20), nesterov=nesterov, decay=decay, clip=clip)
    )


def test_a_parameters_own_decay_wins_in_float64(tmp_path):
    layer = Weights(dtype="float64", regularizer=regularizer("l1"))
    optimizer = paddle.optimizer.Momentum(RATE, MOMENTUM, layer.parameters(), weight_decay=0.5)
    assert_follows(
        compress(tmp_path, layer, optimizer, RAMPED),
        layer,
        recurrence(layer.w.numpy(), gradients(20), decay="l1"),
    )


def test_sgd_is_momentum_zero(tmp_path):
    layer = Weights()
    trainer = compress(
        tmp_path, layer, paddle.optimizer.SGD(RATE, layer.parameters(), regularizer("l2")), RAMPED
    )
    assert_follows(
        trainer,
        layer,
        [(w, None, v) for w, _, v in recurrence(layer.w.numpy(), gradients(20), 0, decay="l2")],
    )


def test_adamw_is_fed_the_largest_accumulated_entries(tmp_path):
    layer = Weights()
    optimizer = paddle.optimizer.AdamW(0.01, parameters=layer.parameters())
    trainer = compress(tmp_path, layer, optimizer, RAMPED)
    v = np.zeros(SHAPE, np.float32)
    for step, g in enumerate(gradients(20)):
        v += g
        sent = np.where(take_largest(v, step), v, 0) if step >= BEGIN else v.copy()
        v -= sent
        layer(paddle.to_tensor(sent)).backward()
        optimizer.step()
        optimizer.clear_grad()
        trainer.step(g=g)
    np.testing.assert_allclose(trainer.state()[layer.w.name], layer.w.numpy(), atol=1e-6)


def test_masking_stops_stale_momentum(tmp_path):
    layer = Weights([2])
    trainer = compress(
        tmp_path,
        layer,
        paddle.optimizer.Momentum(1.0, 0.9, layer.parameters()),
        "min_elements=1 sparsity=0.5",
    )
    for _ in range(2):
        trainer.step(g=[1, 0.1])
    np.testing.assert_allclose(layer.w.numpy() - trainer.state()[layer.w.name], [2, 0], atol=1e-6)  # not 2.9


def test_the_ramp_changes_at_steps_4_6_and_8(tmp_path):
    layer = Weights([1000])
    optimizer = paddle.optimizer.Momentum(1.0, 0.9, layer.parameters())
    trainer = compress(
        tmp_path, layer, optimizer, "min_elements=1 rampup_begin_step=4 rampup_step=6 sparsity=0.5,0.9,0.999"
    )
    moved = []
    for step in range(12):
        before = trainer.state()[layer.w.name]
        trainer.step(g=np.random.default_rng(step).uniform(1, 2, 1000))
        moved.append(np.count_nonzero(trainer.state()[layer.w.name] != before))
    assert moved == [1000] * 4 + [500] * 2 + [100] * 2 + [1] * 4


def test_three_steps_a_save_and_three_more_equal_six(tmp_path):
    layer = Weights()
    trainer = compress(
        tmp_path,
        layer,
        paddle.optimizer.Momentum(RATE, MOMENTUM, layer.parameters()),
        "min_elements=1 rampup_begin_step=1 rampup_step=4 sparsity=0.5,0.9",
    )
    batches = [{"g": g} for g in gradients(6)]
    for batch in batches[:3]:
        trainer.step(batch)
    trainer.save_state(tmp_path / "halfway")
    whole = train(tmp_path / "out.json", tmp_path / "model", batches)
    assert_same_bits(
        train(tmp_path / "out.json", tmp_path / "halfway", batches[3:]), whole | {"loss": whole["loss"][3:]}
    )


def test_each_skip_has_its_reason(tmp_path):
    layer = nn.Sequential(nn.Embedding(400, 128, sparse=True), nn.Linear(128, 256))
    optimizer = paddle.optimizer.Momentum(RATE, parameters=layer.parameters())
    path = graphopt.paddle.save(
        tmp_path / "model", layer, paddle.mean, optimizer, [InputSpec([8], "int64", "x")]
    )
    # This Paddle makes the embedding's gradient dense all the same, so give it the sparse type.
    program = Pir(path)
    program.find("embedding_grad")[0]["O"][0]["TT"]["#"] = "1.t_selected_rows"
    report = graphopt.rewrite(program.write(path), tmp_path / "out.json", "dgc{nranks=1}")["passes"][0]
    decisions = {entry["subject"]: (entry["action"], entry["detail"]) for entry in report["decisions"]}
    assert decisions == {
        layer[0].weight.name: ("skipped", "the parameter or its gradient is sparse"),
        layer[1].weight.name: ("compressed", "32 of 32768 entries a step"),
        layer[1].bias.name: ("skipped", "the parameter has fewer than min_elements=16384 elements"),
    }
    assert "one rank" in report["warnings"][0]
