"""Measures memory by Paddle's own allocator statistics."""

import time
from collections.abc import Mapping

from numpy.typing import ArrayLike
from paddle.base import core

import graphopt.paddle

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
