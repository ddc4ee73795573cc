"""Loss scaling, alone and under DGC. A step that overflows must be as if it had not been taken."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
from stock_paddle import launch_ranks

DGC = "min_elements=100 sparsity=0.9"
RUNS = list(itertools.product(("AdamW", "Momentum"), ("plain", "scaled")))


def model():
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


def save(prefix, kind, is_scaled):
    layer = model()
    scaler = paddle.amp.GradScaler(init_loss_scaling=1024, decr_every_n_nan_or_inf=1)
    scaler._enable, scaler._use_dynamic_loss_scaling = True, True  # it switches itself off on a CPU
    state = {
        "scale": np.array([1024.0]),
        "incr_ratio": 2.0,
        "decr_ratio": 0.5,
        "incr_every_n_steps": 1000,
        "decr_every_n_nan_or_inf": 1,
        "incr_count": 0,
        "decr_count": 0,
        "use_dynamic_loss_scaling": True,
    }
    scaler.load_state_dict(state)
    decay = {"weight_decay": 0.1} if kind is paddle.optimizer.SGD else {}  # or zeros would move nothing
    optimizer, spec = kind(0.01, parameters=layer.parameters(), **decay), [InputSpec([8, 16], name="x")]
    loss = lambda y, weight: (y.square() * weight).mean()  # noqa: E731
    weight = [InputSpec([1], name="weight")]
    return graphopt.paddle.save(
        prefix, layer, loss, optimizer, spec, weight, scaler=scaler if is_scaled else None
    )


def train(name, rank, overflows_on=None):
    """Before the third batch comes one more, whose scaled gradients overflow on one rank."""
    trainer = graphopt.paddle.load(f"{name}.out.json", name)
    for step, x in enumerate(np.random.default_rng(rank).standard_normal((5, 8, 16))):
        if step == 2 and overflows_on is not None:
            trainer.step(x=-x, weight=[3e38 if rank == overflows_on else 1])
        trainer.step(x=x, weight=[1])
    return trainer.state()


def assert_same_training(scaled, plain):
    """Scaling by a power of two rounds nothing."""
    for name in plain.keys() - {"graphopt.dgc.step"}:
        np.testing.assert_array_equal(scaled[name], plain[name], name)


@pytest.mark.parametrize(
    ("kind", "passes"),
    [
        *itertools.product(("Adam", "Momentum"), ("", "fit", f"dgc{{nranks=1 {DGC}}},fit")),
        *((kind, "") for kind in ("SGD", "RMSProp", "Adagrad", "Adadelta", "Adamax", "Lamb")),
    ],
)
def test_a_step_that_overflows_is_skipped(tmp_path, kind, passes):
    for name in ("plain", "scaled"):
        path = save(tmp_path / name, getattr(paddle.optimizer, kind), name == "scaled")
        graphopt.rewrite(path, tmp_path / f"{name}.out.json", passes)
    scaled = train(tmp_path / "scaled", 0, overflows_on=0)
    assert_same_training(scaled, train(tmp_path / "plain", 0))
    assert scaled["loss_scaling"] == 512


def test_all_ranks_skip_when_one_overflows(tmp_path):
    for kind, form in RUNS:
        name = f"{kind}_{form}"
        path = save(tmp_path / name, getattr(paddle.optimizer, kind), form == "scaled")
        report = graphopt.rewrite(path, tmp_path / f"{name}.out.json", f"dgc{{nranks=2 {DGC}}}")
        assert report["passes"][0]["counts"]["compressed_parameters"] == 2
    launch_ranks(tmp_path, 2, __file__)
    states = {path.stem: dict(np.load(path)) for path in tmp_path.glob("*.npz")}
    for (kind, form), rank in itertools.product(RUNS, range(2)):
        assert_same_training(states[f"{kind}_{form}{rank}"], states[f"{kind}_plain{rank}"])
    for parameter in model().parameters():
        np.testing.assert_array_equal(
            *(states[f"Momentum_scaled{rank}"][parameter.name] for rank in range(2))
        )


if __name__ == "__main__":
    dist.init_parallel_env()
    for each in map("_".join, RUNS):
        np.savez(f"{each}{dist.get_rank()}", **train(each, dist.get_rank(), None if "plain" in each else 1))
