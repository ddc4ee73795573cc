"""What a step of a fitted model costs the host: a Llama so narrow that its kernels take next to no time.

    scripts/bench/run recording

It has 32 layers, and its batches change their length. The budget is half. Times are over eager mode's.
"""

import statistics
import time

import torch

import graphopt.torch
from contenders import Job, language_model

STEPS = 100
SIZE = {"num_hidden_layers": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def seconds(job: Job, tokens: torch.Tensor) -> float:
    start = time.perf_counter()
    job.model(input_ids=tokens, labels=tokens).loss.backward()
    job.model.zero_grad()
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ways = (
        "eager",
        "gradient checkpointing",
        "`fit`, which traces the blocks",
        "`fit` with `exact`, op by op",
    )
    jobs = [language_model("llama", (1, 1), vocab_size=64, **SIZE) for _ in ways]
    jobs[1].checkpoint_blocks()
    graphopt.torch.fit(jobs[2].model, "50%", quiet=True)
    graphopt.torch.fit(jobs[3].model, "50%", exact=True, quiet=True)
    batches = [torch.randint(64, (2, length)) for length in torch.randint(24, 48, (STEPS,)).tolist()]
    times = list(zip(*([seconds(job, tokens) for job in jobs] for tokens in batches), strict=True))
    late = [statistics.median(each[STEPS // 2 :]) for each in times]
    print(
        f"| Way | Median of the last {STEPS // 2} steps | Over eager's | All {STEPS} steps |\n"
        + "|---" * 4
        + "|"
    )
    for way, step, each in zip(ways, late, times, strict=True):
        print(f"| {way} | {1e3 * step:.0f} ms | {step / late[0]:.1f} | {sum(each) / sum(times[0]):.1f} |")


if __name__ == "__main__":
    main()
