"""Predicted beside measured peaks in stock Paddle, for programs with dynamic dimensions.

    scripts/bench/run open_peaks [EXPORT.json ...]

Without arguments it measures the project's own models. An inference export is given made-up weights and a
training step; its open dimensions are bound to 2 for the batch, and otherwise to 160.
"""

import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

import graphopt
import graphopt.paddle
from graphopt._core.executable import Report
from graphopt.paddle._files.programs import parse_program
from paddle_memory import MIB, working_peaks
from paddle_open_models import OPEN_MODELS


def print_row(
    name: str, stats: Report, trainer: graphopt.paddle.TrainingProgram, batch: Mapping[str, ArrayLike]
) -> None:
    peaks = working_peaks(trainer, batch, 9)
    cells = (
        f"{stats[key] / MIB:.2f} | {measured / MIB:.2f} ({stats[key] / measured:.2f})"
        for key, measured in (("peak_bytes", min(peaks)), ("late_peak_bytes", statistics.median(peaks)))
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def measure_export(path: Path, folder: Path) -> None:
    random = np.random.default_rng(0)
    state: dict[str, ArrayLike] = {}
    batch: dict[str, ArrayLike] = {}
    dims: dict[str, int] = {}
    program = parse_program(path.read_bytes())
    for op in program.global_block().ops:
        if op.name() in ("builtin.parameter", "pd_op.data"):
            value = op.result(0)
            shape = [size if size >= 0 else 160 if axis else 2 for axis, size in enumerate(value.shape)]
            dims |= {f"{value.name}.{axis}": shape[axis] for axis, size in enumerate(value.shape) if size < 0}
            numbers = random.uniform(0, 0.1, shape) if "FLOAT" in value.dtype.name else np.ones(shape)
            (batch if op.name() == "pd_op.data" else state)[value.name] = numbers
    step = folder / "step.json"
    passes = "loss{kind=mse},backward{train undetach},optimizer" if state else ""
    report = graphopt.rewrite(path, step, passes, dims=dims)["after"]
    if state:
        outputs = graphopt.paddle.TrainingProgram(path, state).step(batch)
        batch["label"] = next(iter(outputs.values()))
    print_row(path.stem, report, graphopt.paddle.TrainingProgram(step, state), batch)


def main(exports: list[Path]) -> None:
    print("| Model | Predicted MiB | Lowest of nine steps | With late frees | Median |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for path in exports:
            measure_export(path, Path(folder))
        for name, model in {} if exports else OPEN_MODELS.items():
            path = model.save(Path(folder, "model"))
            trainer = graphopt.paddle.load(path, Path(folder, "model"))
            print_row(name, graphopt.stats(path, dims=model.dims()), trainer, {"x": model.batch()})


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
