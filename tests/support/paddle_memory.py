"""Measures memory by Paddle's own allocator statistics."""

import gc
import time
from collections.abc import Callable, Mapping

from numpy.typing import ArrayLike
from paddle.base import core

import graphopt.paddle

MIB = 2**20


def peak_of(work: Callable[[], object]) -> int:
    """The most bytes allocated above what was resident when `work` began."""
    gc.collect()
    time.sleep(0.05)  # Paddle frees on another thread; let it finish with the last step
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    resident: int = core.host_memory_stat_current_value("Allocated", 0)
    work()
    return int(core.host_memory_stat_peak_value("Allocated", 0)) - resident


def lowest_peak(
    work: Callable[[], object], enough: float, before: Callable[[], object] = lambda: None
) -> int:
    """The lag of that thread only adds, so on a busy machine this tries again until a peak is `enough`."""
    peaks: list[int] = []
    while len(peaks) < 60 and (not peaks or min(peaks) > enough):
        before()
        peaks.append(peak_of(work))
    return min(peaks)


def working_peaks(
    trainer: graphopt.paddle.TrainingProgram, batch: Mapping[str, ArrayLike], steps: int = 3
) -> list[int]:
    """For each step after a first."""
    trainer.step(batch)
    return [peak_of(lambda: trainer.step(batch)) for _ in range(steps)]
