"""OpInfo and ModuleInfo samples, recomputed inside a fitted model. `scripts/bench/run fitted_ops` has all.

GRAPHOPT_FIRST_SEED and GRAPHOPT_OPS choose which are tried.
"""

import os
import re

import pytest
import torch
from torch import nn

import graphopt
from bench_scripts import run_script
from fitted_samples.judge import NOT_DETERMINISTIC, judge, probe
from fitted_samples.samples import Sample


def assert_right_and_recomputed(*arguments):
    output = run_script("fitted_ops", *arguments)
    assert re.search(r"[1-9]\d* right, 0 refused, 0 wrong", output), output
    twice, ops = map(int, re.search(r"(\d+) of (\d+) ops and modules that call a kernel", output).groups())
    assert twice >= 0.75 * ops > 0, output


def test_ops_drawn_at_random():
    seed, count = os.environ.get("GRAPHOPT_FIRST_SEED", 0), os.environ.get("GRAPHOPT_OPS", 40)
    assert_right_and_recomputed(f"--seed={seed}", f"--ops={count}", "--samples=4")


def test_ops_that_draw_or_write():
    ops = ["nn.functional.rrelu", "nn.functional.dropout", "bernoulli", "native_batch_norm", "index_put"]
    assert_right_and_recomputed(*ops, "nn.BatchNorm1d", "nn.GRU:train", "--samples=4")


def sample_of(function):
    return Sample(function, (torch.linspace(-1, 1, 64).requires_grad_(),), {})


def test_the_judge_does_not_take_eager_mode_for_recomputation():
    outcome = judge([probe(sample_of(torch.erf), "cpu")], "cpu", lambda model, *_, **__: model)
    assert (outcome.verdict, outcome.kernels, outcome.repeated) == ("right", 1, 0)


def refuse(*_):
    raise graphopt.GraphoptError("no")


def nudge_gradient(call):
    call.operand0.register_hook(lambda gradient: gradient.nextafter(gradient + 1))


@pytest.mark.parametrize(
    ("spoil", "verdict", "text"),
    [
        (lambda call: call.register_forward_hook(lambda _, __, y: [y[0] + 1e-6]), "wrong", "result 1"),
        (nudge_gradient, "wrong", "operand0.grad"),
        (lambda call: call.register_forward_hook(lambda *_: [torch.rand(1), None][1]), "wrong", "generator"),
        (lambda call: call.function.num_batches_tracked.add_(1), "wrong", "num_batches_tracked"),
        (lambda call: call.register_forward_hook(refuse), "refused", "no"),
    ],
)
def test_the_judge_notices(spoil, verdict, text):
    def fit(model, *_, **__):
        spoil(model.calls[0])
        return model

    sample = Sample(nn.BatchNorm1d(4), (torch.linspace(-1, 1, 32).view(8, 4).requires_grad_(),), {})
    outcome = judge([probe(sample, "cpu")], "cpu", fit)
    assert outcome.verdict == verdict and text in outcome.text


def test_results_that_are_never_written_are_skipped():
    assert probe(sample_of(torch.empty_like), "cpu").why_skipped == NOT_DETERMINISTIC
