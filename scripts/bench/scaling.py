"""How time and memory grow with the number of ops, and a round trip beside Python's json module.

    scripts/bench/run scaling [--sizes 10000,100000,1000000] [--shapes chain,...] [--jobs stats,...]

A figure is for the whole process. Times are CPU time, as the least of three runs if they are under 2 s.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from graphopt._program import find_program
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


def measure(words: list[Any]) -> tuple[float, int]:
    """Seconds, and the peak of resident bytes. That comes from GNU time, in the package `time`."""
    best = float("inf"), 0
    for _ in range(3):
        start = seconds_of_children()
        done = subprocess.run(["/usr/bin/time", "-f", "%M", *map(str, words)], capture_output=True, text=True)
        best = min(best, (seconds_of_children() - start, 1024 * int(done.stderr.split()[-1])))
        if done.returncode not in (0, 1) or (done.returncode == 1 and words[1] != "diff"):
            raise RuntimeError(f"{words}: {done.stderr}")
        if best[0] > 2:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (
        ("sizes", "10000,100000,1000000"),
        ("shapes", ",".join(SHAPES)),
        ("jobs", " ".join(JOBS)),
    ):
        parser.add_argument(f"--{name}", default=default)
    chosen = parser.parse_args()
    jobs = chosen.jobs.split()
    for shape in chosen.shapes.split(","):
        figures: dict[str, list[tuple[float, int]]] = {job: [] for job in jobs}
        for size in map(int, chosen.sizes.split(",")):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                write_step(folder / "step.json", shape, size)
                if set(jobs) & {"none", *PADDLE_PASSES}:
                    write_export(folder / "export.json", shape, size)
                for job in jobs:
                    figures[job].append(measure(command_for(job, folder)))
                for path in [folder / "step.json", folder / "export.json"] if "none" in jobs else []:
                    seconds, peak = measure([find_program(), path, folder / "out.json"])
                    theirs = measure([sys.executable, "-c", JSON_ROUND_TRIP, path, folder / "out.json"])[0]
                    share = peak / os.path.getsize(path)
                    print(
                        f"{shape}, {size} ops, {path.stem}: {seconds / theirs:.2f} of Python's time, "
                        f"{share:.1f} times the file",
                        flush=True,
                    )
        for job, row in figures.items():
            cells = [f"{seconds:.2f} s, {peak / 2**20:.0f} MiB" for seconds, peak in row]
            growth = [f"{b[0] / a[0]:.1f}, {b[1] / a[1]:.1f}" for a, b in pairwise(row)]
            print("|", " | ".join([shape, job, *cells, *growth]), "|", flush=True)


if __name__ == "__main__":
    main()
