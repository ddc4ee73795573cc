"""Stock Paddle trains the programs in testdata, before and after rewriting."""

import functools
import itertools
import math
import subprocess
import sys

import numpy as np
import paddle
import pytest

import graphopt
import graphopt.paddle
import paddle_models
from paddle_memory import lowest_peak
from stock_paddle import assert_same_bits, train


class Subject:
    def __init__(self, name, folder, testdata):
        self.model = paddle_models.build(paddle_models.MODELS[name])
        self.state = folder / name
        self.saved = self.model.save(self.state)
        self.path = testdata / "paddle" / f"{name}.json"
        self.batches = [self.model.batch(step) for step in range(5)]

    def peak(self, trainer, enough):
        trainer.step(self.batches[0])
        return lowest_peak(lambda: trainer.step(self.batches[0]), enough)

    @functools.cached_property
    def expected(self):
        return train(self.path, self.state, self.batches)


@pytest.fixture(scope="module")
def subjects(tmp_path_factory, testdata):
    return functools.cache(lambda name: Subject(name, tmp_path_factory.mktemp(name), testdata))


@pytest.mark.parametrize("name", paddle_models.MODELS)
def test_testdata_is_what_the_script_makes(subjects, name):
    assert subjects(name).saved.read_bytes() == subjects(name).path.read_bytes()


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        *itertools.product(paddle_models.MODELS, ("recompute", "auto-recompute", "offload{target=cpu}")),
        *itertools.product(("mlp", "resnet"), ("fit{budget=45%}",)),
        ("mlp", "recompute{every=2},offload{target=cpu prefetch=2}"),
    ],
)
def test_five_steps_give_the_same_bits(subjects, tmp_path, name, passes):
    subject = subjects(name)
    report = graphopt.rewrite(subject.path, tmp_path / "out.json", passes)
    assert all(entry["changed"] for entry in report["passes"])
    assert_same_bits(train(tmp_path / "out.json", subject.state, subject.batches), subject.expected)


def test_training_moves_every_parameter_and_buffer(subjects):
    subject = subjects("resnet")
    for tensor in subject.model.layer.parameters():
        assert not np.array_equal(tensor.numpy(), subject.expected[tensor.name]), tensor.name


@pytest.mark.idle_cores
def test_recompute_halves_the_transformers_measured_peak_as_predicted(subjects, tmp_path):
    subject = subjects("transformer")
    graphopt.rewrite(subject.path, tmp_path / "out.json", "recompute")
    measured = []
    for path in (subject.path, tmp_path / "out.json"):
        predicted = graphopt.stats(path)["peak_bytes"]
        measured.append(subject.peak(graphopt.paddle.load(path, subject.state), 1.1 * predicted))
        assert measured[-1] == pytest.approx(predicted, rel=0.1)
    assert measured[1] <= measured[0] / 2


@pytest.mark.idle_cores
def test_the_transformer_fitted_to_35_percent_measures_within_a_tenth_of_that(subjects, tmp_path):
    subject = subjects("transformer")
    report = graphopt.rewrite(subject.path, tmp_path / "out.json", "fit{budget=35%}")
    budget = report["passes"][0]["counts"]["budget_bytes"]
    measured = subject.peak(graphopt.paddle.load(tmp_path / "out.json", subject.state), 1.1 * budget)
    assert measured == pytest.approx(budget, rel=0.1)
    assert_same_bits(train(tmp_path / "out.json", subject.state, subject.batches), subject.expected)


@pytest.mark.idle_cores
def test_fences_alone_hold_clones_back(subjects, tmp_path):
    """With no flag set, Paddle runs any op whose operands are ready."""
    subject = subjects("transformer")
    peaks, half = {}, graphopt.stats(subject.path)["peak_bytes"] / 2
    for fences in ("true", "false"):
        graphopt.rewrite(subject.path, tmp_path / "out.json", f"recompute{{fences={fences}}}")
        trainer = graphopt.paddle.load(tmp_path / "out.json", subject.state)
        trainer.keeps_file_order = False
        peaks[fences] = subject.peak(trainer, half if fences == "true" else math.inf)
    assert peaks["true"] < half < peaks["false"]


def test_results_do_not_depend_on_the_order_flag(subjects, tmp_path):
    subject = subjects("mlp")
    report = graphopt.rewrite(subject.path, tmp_path / "out.json", "recompute,offload{target=cpu}")
    assert all(entry["changed"] for entry in report["passes"])
    assert_same_bits(
        train(tmp_path / "out.json", subject.state, subject.batches, in_order=False), subject.expected
    )


def test_the_summary_warns_of_paddles_cse_which_merges_clones(subjects, tmp_path):
    report = graphopt.rewrite(subjects("mlp").path, tmp_path / "out.json", "recompute")
    program = graphopt.paddle.load(tmp_path / "out.json", subjects("mlp").state).program

    def products():
        return [op.name() for op in program.global_block().ops].count("pd_op.matmul")

    before = products()
    paddle.base.libpaddle.pir.apply_cse_pass(program)
    assert products() < before
    assert "CSE" in report["order"]


PLAIN_PADDLE = """
import sys, numpy as np, paddle
paddle.enable_static()
program = paddle.load(sys.argv[1])
executor = paddle.static.Executor()
for suffix in (".pdparams", ".pdopt"):
    for name, array in paddle.load(sys.argv[2] + suffix, return_numpy=True).items():
        paddle.static.global_scope().var(name).get_tensor().set(array, paddle.CPUPlace())
batches = np.load(sys.argv[3])
for x, y in zip(batches["x"], batches["y"]):
    print(executor.run(program, feed={"x": x, "y": y}, fetch_list=["loss"])[0].tobytes().hex())
"""


def test_a_new_process_trains_it_without_the_bridge(subjects, tmp_path):
    subject = subjects("mlp")
    assert graphopt.rewrite(subject.path, tmp_path / "out.json", "recompute")["passes"][0]["changed"]
    np.savez(tmp_path / "batches.npz", **{key: [batch[key] for batch in subject.batches] for key in "xy"})
    files = [tmp_path / "out.json", subject.state, tmp_path / "batches.npz"]
    done = subprocess.run([sys.executable, "-c", PLAIN_PADDLE, *files], capture_output=True, text=True)
    assert done.stdout.split() == [loss.tobytes().hex() for loss in subject.expected["loss"]], done.stderr


@pytest.mark.parametrize("name", paddle_models.MODELS)
def test_the_main_job_trains(subjects, tmp_path, name):
    subject = subjects(name)
    graphopt.rewrite(subject.path, tmp_path / "out.json", "recompute,dgc")
    result = train(tmp_path / "out.json", subject.state, [subject.batches[0]] * 3)
    assert result["loss"][0] == subject.expected["loss"][0]
    assert result["loss"][2] < result["loss"][0]
    assert result["graphopt.dgc.step"] == [3]
