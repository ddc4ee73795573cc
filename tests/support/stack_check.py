"""Runs each job of stacks.py in eager mode and in a quarter of its peak, and compares the two.

scripts/bench/run stacks [NAME ...]
torchrun --master-addr=127.0.0.1 --nproc-per-node=2 tests/support/stack_check.py ddp fsdp2
"""

import argparse
import contextlib
import gc
import os
import time

import torch

from gloo_ranks import process_group
from stacks import STACKS
from torch_memory import measured_peak

BUDGET = 0.25  # of eager's measured peak, given in bytes
SCRATCH = 0.08  # of that peak too: the meter also counts batches and kernels' scratch
RESIDENT_COPIES = 4  # of the weights: themselves, AdamW's two, and DDP's buckets or a reference model
TOLERANCE, BF16_TOLERANCE, IN_BF16 = 1e-4, 5e-3, {"trainer", "trainer_resumed"}


def measure(function, prepare):
    """Returns the losses, the peak in bytes and the seconds of one run, with nothing compiled beforehand."""
    torch.compiler.reset()
    gc.collect()  # What an earlier run left would otherwise be freed on this one's account.
    losses = []
    start = time.perf_counter()
    peak = measured_peak(lambda: losses.extend(function(prepare)))
    return losses, peak, time.perf_counter() - start


def fitted(model, budget, passes, compile):
    if passes:
        model.compile(backend="graphopt", options={"passes": passes.replace("<bytes>", str(budget))})
        return model
    import graphopt.torch

    return graphopt.torch.fit(model, budget=budget, compile=compile)


def judge(name, function, passes, compile=False):
    """Prints one line, and returns whether the stack passes."""
    weights = []

    def weigh(model):
        weights.append(sum(p.numel() * p.element_size() for p in model.parameters()))
        return model

    expected, reference, seconds = measure(function, weigh)
    allowed = BUDGET + SCRATCH + RESIDENT_COPIES * max(weights) / reference
    line, faults = f"{name:22} eager {reference / 2**20:6.1f} MiB {seconds:5.1f} s", []
    try:
        losses, peak, seconds = measure(
            function, lambda model: fitted(model, int(BUDGET * reference), passes, compile)
        )
        difference = max(abs(a - b) / abs(a) for a, b in zip(expected, losses, strict=True))
        line += f"   graphopt {peak / reference:.2f} of it ({allowed:.2f} allowed) {seconds:5.1f} s"
        if peak > allowed * reference:
            faults.append("the peak is too high")
        if not difference <= (BF16_TOLERANCE if name in IN_BF16 else TOLERANCE):
            faults.append(f"the losses are off by {difference:.0e}")
    except Exception as error:
        faults.append(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    print(line + (f"   WRONG: {'; '.join(faults)}" if faults else ""), flush=True)
    return not faults


def main(stacks=STACKS):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="stack", help=", ".join(stacks))
    parser.add_argument(
        "--passes", help="use torch.compile's backend with this pipeline; <bytes> is the budget"
    )
    parser.add_argument("--compile", action="store_true", help="give fit compile=True")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(stacks):
        parser.error(f"no such stack: {', '.join(sorted(unknown))}")
    with process_group() if "RANK" in os.environ else contextlib.nullcontext():  # ranks join only once
        passed = [
            judge(name, stacks[name], arguments.passes, arguments.compile)
            for name in arguments.names or stacks
        ]
    print(f"{sum(passed)} of {len(passed)} stacks pass")
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
