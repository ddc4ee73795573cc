"""Real time and measured peak of `graphopt.paddle.fit` beside Paddle's own `recompute`, in eager mode.

    scripts/bench/run beside_paddle [MODEL ...]

Paddle's `recompute` wraps every block, or the first half of them. graphopt's budget is a little under the
peak that this reached. The status is 1 unless graphopt is lower in both time and peak in every row.
"""

import functools
import sys
import time

from paddle import nn
from paddle.distributed.fleet.utils import recompute

import graphopt.paddle
from paddle_memory import MIB, peak_of
from paddle_zoo import JOBS, Job, make_job

ROUNDS = 5
BATCHES = {"VGG-16": 4, "LSTM": 8, "transformer": 2}  # smaller than usual, as each step is taken 30 times


def new_job(name: str) -> Job:
    job = make_job(name)
    if name in BATCHES:
        job.x, job.y = job.x[: BATCHES[name]].clone(), job.y[: BATCHES[name]].clone()
    return job


def with_recompute(name: str, share: float) -> Job:
    job = new_job(name)
    block: nn.Layer
    for block in job.blocks[: round(share * len(job.blocks) + 0.1)]:
        block.forward = functools.partial(recompute, block.forward)
    job.x.stop_gradient = job.x.is_integer()  # `recompute` gives no gradients unless an input has one
    return job


def step(job: Job) -> tuple[int, float]:
    """The peak and the seconds of a forward and backward pass."""
    seconds = 0.0

    def work() -> None:
        nonlocal seconds
        start = time.perf_counter()
        job.loss().backward()
        seconds = time.perf_counter() - start

    job.layer.clear_gradients(set_to_zero=False)
    job.x.clear_gradient(set_to_zero=False)
    return peak_of(work), seconds


def compare(name: str) -> bool:
    jobs = [new_job(name)]
    for share in (1.0, 0.5):
        manual, fitted = with_recompute(name, share), new_job(name)
        step(manual)
        graphopt.paddle.fit(fitted.layer, int(0.97 * step(manual)[0]), exact=True, profile=True, quiet=True)
        jobs += [manual, fitted]
    for job in jobs:
        job.x.stop_gradient = jobs[1].x.stop_gradient  # so that all do the same work
    for job in jobs[::2]:
        step(job)
    rounds = [[step(job) for job in jobs] for _ in range(ROUNDS)]
    # Other work on the machine only adds: to times, and to the lag of the thread on which Paddle frees.
    peaks = [min(each[i][0] for each in rounds) / MIB for i in range(len(jobs))]
    seconds = [min(each[i][1] for each in rounds) for i in range(len(jobs))]
    added = [each / seconds[0] - 1 for each in seconds]
    eager = f"{peaks[0]:.0f} | {seconds[0]:.2f} s"
    for blocks, i in (("all", 1), ("half", 3)):
        cells = " | ".join(f"{peaks[j]:.1f} | {added[j]:+.0%}" for j in (i, i + 1))
        print(f"| {name} | {eager} | {blocks} | {cells} |", flush=True)
    return all(peaks[i + 1] < peaks[i] and added[i + 1] < added[i] for i in (1, 3))


if __name__ == "__main__":
    if strays := set(sys.argv[1:]) - JOBS.keys():
        sys.exit(f"there is no model {min(strays)}; there are {', '.join(JOBS)}")
    print(
        "| Model | Eager MiB | Step | Blocks | `recompute` MiB | Time | `fit` MiB | Time |\n"
        + "|---" * 8
        + "|"
    )
    are_ahead = [compare(name) for name in sys.argv[1:] or JOBS]
    sys.exit(int(not all(are_ahead)))
