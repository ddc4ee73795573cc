"""Shared by the tests in which Paddle is the judge."""

import sys
from pathlib import Path

import numpy as np
import paddle

import graphopt.paddle
from dgc_reference import free_port, launch


def train(path, state, batches, in_order=True):
    """The loss at each step, and the final state."""
    trainer = graphopt.paddle.load(path, state)
    trainer.keeps_file_order = in_order
    paddle.seed(1)
    losses = np.array([trainer.step(batch)["loss"] for batch in batches])
    return {"loss": losses} | trainer.state()


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert np.isfinite(expected["loss"]).all()
    assert [name for name in expected if actual[name].tobytes() != expected[name].tobytes()] == []


def launch_ranks(folder, ranks, *script):
    """Under Paddle's own launcher, on loopback."""
    words = [
        sys.executable,
        "-m",
        "paddle.distributed.launch",
        f"--nproc_per_node={ranks}",
        "--host=127.0.0.1",
    ]
    words += [f"--master=127.0.0.1:{free_port()}", *script]
    launch(words, folder, PYTHONPATH=str(Path(__file__).parent), PADDLE_DISTRI_BACKEND="gloo")
