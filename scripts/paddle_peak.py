"""Measure what one training step allocates in stock Paddle, by Paddle's own allocator statistics.

    .venv/bin/python scripts/paddle_peak.py MODEL [PIPELINE ...]

prints predicted and measured peaks, with and without file order, for a model of paddle_models.py.
"""

import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike
from paddle.base import core

import graphopt
import graphopt.paddle
import paddle_models

MIB = 2**20


def working_peaks(
    trainer: graphopt.paddle.TrainingProgram, batch: Mapping[str, ArrayLike], steps: int = 3
) -> list[int]:
    """For each step after a first, the most bytes allocated above what was resident when it began."""
    trainer.step(batch)
    peaks = []
    for _ in range(steps):
        time.sleep(0.05)  # Paddle frees on another thread; let it finish with the last step
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        resident = core.host_memory_stat_current_value("Allocated", 0)
        trainer.step(batch)
        peaks.append(core.host_memory_stat_peak_value("Allocated", 0) - resident)
    return peaks


def main(name: str, pipelines: list[str]) -> None:
    model = paddle_models.build(paddle_models.MODELS[name])
    print(
        "| Passes | Modelled time | Predicted MiB | Measured MiB | Without the flag |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        prefix, rewritten = Path(folder, name), Path(folder, "rewritten.json")
        original = model.save(prefix)
        for passes in ["", *pipelines]:
            report = graphopt.rewrite(original, rewritten, passes)
            added = report["after"]["seconds"] / report["before"]["seconds"] - 1
            cells = [
                f"`{passes}`" if passes else "none",
                f"{added:+.1%}",
                f"{report['after']['peak_bytes'] / MIB:.1f}",
            ]
            for in_order in (True, False):
                trainer = graphopt.paddle.load(rewritten, prefix)
                trainer.keeps_file_order = in_order
                peaks = sorted(working_peaks(trainer, model.batch(0), 5))
                cells.append(f"{peaks[2] / MIB:.1f} ({peaks[0] / MIB:.1f} to {peaks[-1] / MIB:.1f})")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
