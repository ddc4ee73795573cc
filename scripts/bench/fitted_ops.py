"""Every OpInfo and ModuleInfo sample, recomputed inside a fitted model and held to eager mode's bits.

It prints each sample that is wrong or refused and then the counts, and exits with 1 if any is wrong,
or if an op's samples cannot be made.
With --device=cuda, under tests/standin/run, it checks only that a sample runs wherever eager mode does.
"""

import argparse
import os
import random
import sys
import time
import warnings
from collections import Counter, defaultdict
from fnmatch import fnmatchcase

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints two lines at each use
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch

from fitted_samples.survey import Survey, Tally


def print_counts(tallies: dict[str, Tally], seconds: float) -> None:
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for name, tally in tallies.items():
        for reason, count in tally.reasons.items():
            reasons[reason][name] = count
    for reason, names in sorted(reasons.items()):
        print(f"{names.total():6} {reason} ({' '.join(names)})")

    computing = {name: tally for name, tally in tallies.items() if tally.kernels}
    if once := [name for name, tally in computing.items() if not tally.repeated]:
        print(f"never run twice: {' '.join(once)}")
    repeated, kernels = sum(x.repeated for x in tallies.values()), sum(x.kernels for x in tallies.values())
    print(
        f"{len(computing) - len(once)} of {len(computing)} ops and modules that call a kernel ran twice; "
        f"so did {repeated} of their {kernels} kernel calls"
    )
    counts = sum((tally.verdicts for tally in tallies.values()), Counter[str]())
    verdicts = {each: counts[each] for each in ("right", "refused", "wrong", "skipped")}
    print(
        f"{sum(verdicts.values())} samples of {len(tallies)} ops and modules in {seconds:.0f} s: "
        + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as add, 'linalg.*', '*:in_place' or nn.LSTM:train")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--ops", type=int, help="only so many ops and modules, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="for --ops")
    parser.add_argument("--samples", type=int, help="at most so many of each op, evenly spread")
    arguments = parser.parse_args()
    survey = Survey(arguments.device, arguments.jobs, arguments.samples, lambda line: print(line, flush=True))
    patterns = arguments.patterns or ["*"]
    names = [
        name
        for name in survey.names()
        if any(fnmatchcase(name, each) or fnmatchcase(name, f"{each}:*") for each in patterns)
    ]
    if not names:
        parser.error(f"no op or module is called {' or '.join(patterns)}")
    if arguments.ops:
        names = random.Random(arguments.seed).sample(names, min(arguments.ops, len(names)))

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    start = time.monotonic()
    survey.run(names)
    print_counts(survey.tallies, time.monotonic() - start)
    sys.exit(any(tally.verdicts["wrong"] or tally.verdicts["unsampled"] for tally in survey.tallies.values()))


if __name__ == "__main__":
    main()
