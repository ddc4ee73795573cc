"""What a step of a fitted model costs the host: a Llama so narrow that its kernels take next to no time.

scripts/bench/run recording
"""

import statistics
import time
from typing import Any

import torch

import graphopt.torch
from torch_models import llama


def seconds(model: Any, batch: Any) -> float:
    model.zero_grad()
    start = time.perf_counter()
    model(**batch).backward()
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    (eager, make_batch), (fitted, _) = (llama(32, 8, 16, 2, 16, 2, 32, 0.0) for _ in range(2))
    graphopt.torch.fit(fitted, "60%", quiet=True)
    batch = make_batch()
    rounds = [(seconds(eager, batch), seconds(fitted, batch)) for _ in range(11)]
    theirs, ours = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
    details = graphopt.torch.report(fitted).details or {}
    print(
        f"{details['before']['ops']['total']:,} ops: eager {theirs:.3f} s, fitted {ours:.3f} s, or "
        f"{ours / theirs:.1f} times"
    )


if __name__ == "__main__":
    main()
