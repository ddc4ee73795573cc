"""How time and memory grow with the number of ops, and a round trip beside Python's json module.

    scripts/bench/run scaling [--sizes 10000,100000,1000000] [--shapes chain,...] [--jobs 'stats ...']

A figure is for the whole process, and is the worst of the shapes. Times are CPU time, as the least of three
runs if they are under 2 s. Jobs are separated by spaces, as a job may be a pipeline.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

from graphopt._core.executable import find_program
from large_programs import write_export, write_step

SHAPES = ("chain", "diamonds", "wide")
PASSES = "recompute auto-recompute offload fit dgc split cse dce remove-asserts simplify seed-dropout"
PADDLE_PASSES = ("backward", "backward,optimizer")
JOBS = ("none", "stats", "verify", "diff", *PASSES.split(), *PADDLE_PASSES)
JSON_ROUND_TRIP = (
    "import json, sys; open(sys.argv[2], 'w').write(json.dumps(json.loads(open(sys.argv[1]).read())))"
)


def seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Usage(NamedTuple):
    seconds: float
    peak: int  # resident bytes


def measure(words: list[Any]) -> Usage:
    """The peak comes from GNU time."""
    best = Usage(float("inf"), 0)
    for _ in range(3):
        start = seconds_of_children()
        done = subprocess.run(["/usr/bin/time", "-f", "%M", *map(str, words)], capture_output=True, text=True)
        best = min(best, Usage(seconds_of_children() - start, 1024 * int(done.stderr.split()[-1])))
        if done.returncode not in (0, 1) or (done.returncode == 1 and words[1] != "diff"):
            raise RuntimeError(f"{words}: {done.stderr}")
        if best.seconds > 2:
            break
    return best


def command_for(job: str, folder: Path) -> list[Any]:
    step, planned, out = folder / "step.json", folder / "planned.json", folder / "out.json"
    if job in ("verify", "diff") and not planned.exists():
        subprocess.run(
            [find_program(), "--passes=recompute{every=8}", step, planned], capture_output=True, check=True
        )
    words: dict[str, list[Any]] = {
        "none": [step, out],
        "stats": [job, step],
        "verify": [job, step, planned],
        "diff": [job, step, planned],
    }
    source = folder / "export.json" if job in PADDLE_PASSES else step
    return [find_program(), *words.get(job, [f"--passes={job}", source, out])]


def round_trip(path: Path) -> tuple[float, float]:
    """Its time as a share of Python's, and its peak over the file's size."""
    ours = measure([find_program(), path, path.with_name("out.json")])
    theirs = measure([sys.executable, "-c", JSON_ROUND_TRIP, path, path.with_name("out.json")])
    return ours.seconds / theirs.seconds, ours.peak / path.stat().st_size


def print_jobs(sizes: list[int], usages: dict[str, dict[str, list[Usage]]]) -> None:
    """`usages` is by job, then by shape, then in the order of `sizes`."""
    print(f"| Job | {' | '.join(f'{size:,} ops' for size in sizes)} | GiB at {sizes[-1]:,} | Growth |")
    print("|---" * (len(sizes) + 3) + "|")
    for job, shapes in usages.items():
        by_size = list(zip(*shapes.values(), strict=True))
        seconds = [f"{max(usage.seconds for usage in column):.2f}" for column in by_size]
        peak = max(usage.peak for usage in by_size[-1]) / 2**30
        growth = ", ".join(
            f"{max(b.seconds / a.seconds for a, b in zip(smaller, larger, strict=True)):.1f}"
            for smaller, larger in pairwise(by_size)
        )
        name = "no passes" if job == "none" else f"`{job}`"
        print(f"| {name} | {' | '.join(seconds)} | {peak:.1f} | {growth} |")
    rows = [row for shapes in usages.values() for row in shapes.values()]
    if factors := [b.peak / a.peak for row in rows for a, b in pairwise(row)]:
        print(f"\nFrom one size to the next, memory grows at most {max(factors):.1f} times.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", default="10000,100000,1000000")
    parser.add_argument("--shapes", default=",".join(SHAPES))
    parser.add_argument("--jobs", default=" ".join(JOBS))
    chosen = parser.parse_args()
    sizes, jobs = [int(size) for size in chosen.sizes.split(",")], chosen.jobs.split()

    usages: dict[str, dict[str, list[Usage]]] = {job: defaultdict(list) for job in jobs}
    round_trips: dict[int, list[tuple[float, ...]]] = defaultdict(list)
    for shape, size in product(chosen.shapes.split(","), sizes):
        print(f"measuring {shape}, {size:,} ops", file=sys.stderr)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_step(folder / "step.json", shape, size)
            if set(jobs) & {"none", *PADDLE_PASSES}:
                write_export(folder / "export.json", shape, size)
            for job in jobs:
                usages[job][shape].append(measure(command_for(job, folder)))
            if "none" in jobs:
                round_trips[size].append(
                    round_trip(folder / "step.json") + round_trip(folder / "export.json")
                )

    print_jobs(sizes, usages)
    if round_trips:
        columns = "share of Python's time | peak over file size"
        print(f"\n| Ops | graphopt JSON: {columns} | PIR JSON: {columns} |\n" + "|---" * 5 + "|")
    for size, rows in round_trips.items():
        print("| {:,} | {:.2f} | {:.1f} | {:.2f} | {:.1f} |".format(size, *map(max, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
