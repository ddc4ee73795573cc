"""Seeded training scripts under `graphopt.torch.fit`, held to eager mode's results and to the budget.

It prints each wrong seed and then the counts, and exits with 1 if any is wrong.
"""

import argparse
import ast
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints two lines at each use
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch
import torch._dynamo  # optimizers import it, which would take each child seconds

from forking import Crash, in_children
from training_scripts.generator import FAMILY, generate
from training_scripts.judge import Outcome, judge
from training_scripts.script import Script
from training_scripts.shrinking import shrunk

GROUP = 4 * FAMILY  # scripts for one child


def blame(script: Script, crash: Crash) -> Outcome:
    [(_, eager)] = in_children(lambda each: judge(each, fit=lambda model, **_: model), [[script]])
    if isinstance(eager, Crash):
        return Outcome("invalid", "eager mode crashes", f"in eager mode too, {crash.text}")
    return Outcome("wrong", crash.text, crash.text)


def outcomes(
    groups: Iterable[Sequence[Script]], options: dict[str, Any], jobs: int = 1
) -> Iterator[tuple[Script, Outcome]]:
    cache = os.environ["GRAPHOPT_CACHE"]

    def work(script: Script) -> Outcome:
        # Only neighbours share plans, and storing one takes longer the more files its folder has.
        os.environ["GRAPHOPT_CACHE"] = os.path.join(cache, f"scripts{script.seed // GROUP}")
        return judge(script, options)

    results = in_children(work, groups, jobs, taints=lambda found: found.verdict == "wrong")
    for script, found in results:
        yield script, blame(script, found) if isinstance(found, Crash) else found


def show(script: Script, options: dict[str, Any], shrinks: bool) -> None:
    def outcome(script: Script) -> Outcome:
        return next(outcomes([[script]], options))[1]

    first = outcome(script)
    if shrinks and first.verdict != "right":
        script = shrunk(script, lambda shorter: outcome(shorter).kind == first.kind)
        first = outcome(script)
    print(f"{script}\n# {first.verdict} {first.text}\n", flush=True)


def run(seeds: range, options: dict[str, Any], jobs: int, lists_refusals: bool) -> bool:
    start = time.monotonic()
    scripts = [generate(seed, options.get("exact")) for seed in seeds]
    groups = [scripts[first : first + GROUP] for first in range(0, len(scripts), GROUP)]
    counts: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    for script, found in outcomes(groups, options, jobs):
        counts.update({found.verdict: 1, "forced": found.is_forced})
        if found.verdict != "right":
            kinds[f"{found.verdict}: {found.kind}"] += 1
        if found.warning:
            kinds[f"right, with a warning: {found.warning}"] += 1
        if found.verdict in ("wrong", "invalid", "refused" * lists_refusals):
            print(f"seed {script.seed}: {found.verdict}: {found.text}", flush=True)
    for kind, count in sorted(kinds.items()):
        print(f"{count:6} {kind}")
    wrong = counts["wrong"] + counts["invalid"]
    print(
        f"{len(seeds)} scripts in {time.monotonic() - start:.0f} s: {counts['right']} right "
        f"({counts['forced']} in less memory than eager mode), {counts['refused']} refused, {wrong} wrong"
    )
    return not wrong


def option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--refusals", action="store_true", help="print each refused seed too")
    parser.add_argument(
        "--show", type=int, nargs="+", metavar="SEED", help="print scripts, and their outcomes"
    )
    parser.add_argument("--shrink", action="store_true", help="with --show: only what the outcome needs")
    parser.add_argument(
        "--option", type=option, action="append", default=[], metavar="NAME=VALUE", help="an argument of fit"
    )
    arguments = parser.parse_args()
    options = dict(arguments.option)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRAPHOPT_CACHE"] = os.environ.get("GRAPHOPT_CACHE") or folder
        for seed in arguments.show or []:
            show(generate(seed, options.get("exact")), options, arguments.shrink)
        seeds = range(arguments.first, arguments.first + arguments.count)
        sys.exit(0 if arguments.show or run(seeds, options, arguments.jobs, arguments.refusals) else 1)


if __name__ == "__main__":
    main()
