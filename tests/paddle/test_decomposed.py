"""Gradients that Paddle has decomposed into ordinary ops, with no mark to say where they begin."""

import numpy as np
import paddle
import pytest

import graphopt
import graphopt.paddle
from graphopt.paddle._modes import static_mode
from paddle_decomposed import PIPELINES, decomposed


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with static_mode():
        joint = decomposed(depth=3, batch=8, length=64)
        return joint, joint.save(tmp_path_factory.mktemp("decomposed") / "model")


def results(path, state):
    trainer = graphopt.paddle.load(path, state)
    paddle.seed(1)
    fetched = trainer.step({name: np.random.default_rng(0).integers(512, size=(8, 64)) for name in "xy"})
    return {name: array.tobytes() for name, array in fetched.items()}


def test_the_backward_pass_is_found(saved, tool):
    joint, path = saved
    first = next(op["index"] for op in tool.ops(path) if op["phase"] == "backward")
    assert first == joint.forward_ops + 1  # after the constant that the seed is filled with


def test_the_runtime_has_paddles_primitives(saved, tool):
    _, path = saved
    tool.rewrite("auto-recompute", path)
    assert tool.json("verify", path, "out.json", "--run", "--device=cpu", "--poison")["verdict"] == "equal"


@pytest.mark.parametrize("passes", [*PIPELINES, "recompute"])
def test_gradients_keep_their_bits_in_less_memory(saved, tmp_path, passes):
    _, path = saved
    report = graphopt.rewrite(path, tmp_path / "out.json", passes)
    assert report["after"]["peak_bytes"] < report["before"]["peak_bytes"]
    assert results(tmp_path / "out.json", path.with_suffix("")) == results(path, path.with_suffix(""))
