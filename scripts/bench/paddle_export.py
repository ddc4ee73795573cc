"""Gives a Paddle inference export a backward pass, halves its peak, and compares gradients in stock Paddle.

    scripts/bench/run paddle_export FILE SHAPE

FILE is an `inference.json` with one input and one output, and SHAPE is that input's, such as 8,3,48,320.
Weights are random. The status is 1 unless `fit` leaves every gradient finite and with the same bits.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import graphopt
import graphopt.paddle
from graphopt.paddle._files.programs import read_program
from paddle_memory import MIB

Arrays = dict[str, NDArray[Any]]


def random_weights(program: paddle.static.Program) -> Arrays:
    """Scaled by fan-in, so that activations stay finite. Vectors are positive, as some are variances."""
    random = np.random.default_rng(0)
    values = [op.result(0) for op in program.global_block().ops if op.name() == "builtin.parameter"]
    return {
        value.name: random.normal(0, np.prod(value.shape[1:]) ** -0.5, value.shape)
        if len(value.shape) > 1
        else random.uniform(0.5, 1, value.shape)
        for value in values
    }


def run(path: Path, weights: Arrays, feed: Arrays) -> Arrays:
    step = graphopt.paddle.load(path, weights)
    paddle.seed(0)
    return step.step(feed)


def main(export: Path, shape: list[int]) -> int:
    program, random = read_program(export), np.random.default_rng(1)
    (given,) = [op.result(0) for op in program.global_block().ops if op.name() == "pd_op.data"]
    dims = {f"{given.name}.{axis}": size for axis, size in enumerate(shape) if given.shape[axis] == -1}
    weights, feed = random_weights(program), {given.name: random.standard_normal(shape)}
    (output,) = run(export, weights, feed).values()
    feed["grad_input_0"] = random.standard_normal(output.shape)

    with tempfile.TemporaryDirectory() as folder:
        plain, fitted = Path(folder, "plain.json"), Path(folder, "fitted.json")
        graphopt.rewrite(export, plain, "backward{train undetach}", dims=dims)
        report = graphopt.rewrite(plain, fitted, "fit{budget=50%}", dims=dims)
        want, got = run(plain, weights, feed), run(fitted, weights, feed)
    gradients = [name for name in want if name.endswith("@GRAD")]
    same = sum(np.isfinite(want[n]).all() and got[n].tobytes() == want[n].tobytes() for n in gradients)

    before, after = report["before"], report["after"]
    print("| Gradients | Bit-identical | Peak, MiB | After `fit` | Added time |\n" + "|---" * 5 + "|")
    print(
        f"| {len(gradients)} | {same} | {before['peak_bytes'] / MIB:.0f} | {after['peak_bytes'] / MIB:.0f} "
        f"| {after['seconds'] / before['seconds'] - 1:.1%} |"
    )
    return int(same < len(gradients))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), [int(size) for size in sys.argv[2].split(",")]))
