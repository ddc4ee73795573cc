"""The wait for a first compiled step, beside torch.compile's own, with empty caches and with full ones.

    scripts/bench/run first_step [MODEL ...]

Each wait is in a new process, from the finished model to the end of the backward pass.
The budget is a quarter.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

import graphopt.torch
from contenders import MODELS, PEERS, new_job

WAYS = ("torch.compile", "both", "fit")


def wait(name: str, way: str) -> float:
    torch.set_num_threads(1)
    job, start = new_job(name), time.perf_counter()
    if way == "fit":
        graphopt.torch.fit(job.model, "25%", compile=True, quiet=True)
    PEERS.get(way, PEERS["eager"])(job)().backward()
    return time.perf_counter() - start


def waits(name: str, way: str) -> str:
    """Inductor keeps its precompiled headers in the temporary folder."""
    caches = ("TORCHINDUCTOR_CACHE_DIR", "GRAPHOPT_CACHE", "TMPDIR")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes,
        mock.patch.dict(os.environ, dict.fromkeys(caches, folder)),
    ):
        return " | ".join(f"{processes.submit(wait, name, way).result():.1f}" for _ in range(2))


if __name__ == "__main__":
    if strays := set(sys.argv[1:]) - set(MODELS):
        sys.exit(f"no such model: {', '.join(sorted(strays))}; there are {', '.join(MODELS)}")
    print(
        "| Model | `torch.compile` | Warm | With checkpointing | Warm | `fit` | Warm |\n" + "|---" * 7 + "|"
    )
    for model in sys.argv[1:] or MODELS:
        print(f"| {model} | {' | '.join(waits(model, way) for way in WAYS)} |", flush=True)
