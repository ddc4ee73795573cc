"""Shared by the tests in which Paddle is the judge."""

import numpy as np
import paddle

import graphopt.paddle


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
