"""Writes what a bridge has measured of each op as a profile, for `--profile`."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt._core.executable import Report, StrPath

MEASURED_STEPS = 2  # after one that warms the kernels up


@dataclass(frozen=True)
class Sample:
    seconds: float
    scratch_bytes: int


def scratch_of(changes: Iterable[int]) -> int:
    """From the sizes that a kernel allocated and, if negative, freed: how far it went above what it left."""
    held = list(itertools.accumulate(changes, initial=0))
    return max(held) - max(held[-1], 0)


def write_profile(path: StrPath, listing: Report, samples: Mapping[int, Sequence[Sample]]) -> None:
    """`samples` are by the index of the op. Ops of one name and the same types make one entry."""
    values = [*listing["inputs"], *(result for op in listing["ops"] for result in op["out"])]
    types = {value["name"]: value.get("bound_type", value["type"]) for value in values}
    by_kind: dict[str, list[Sample]] = defaultdict(list)
    for op in listing["ops"]:
        operands = [types[name] for name in op["in"] if name is not None]
        kind = {"op": op["op"], "in": operands, "out": [types[result["name"]] for result in op["out"]]}
        by_kind[json.dumps(kind)] += samples.get(op["index"], [])
    entries = [
        json.loads(kind)
        | {
            "seconds": statistics.median(sample.seconds for sample in found),
            "scratch_bytes": max(sample.scratch_bytes for sample in found),
        }
        for kind, found in by_kind.items()
        if found
    ]
    lines = ",\n  ".join(map(json.dumps, entries))
    header = '"format": "graphopt-profile", "version": 1, "extrapolate": true'
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f'{{{header},\n "ops": [\n  {lines}\n ]}}\n', encoding="utf-8")
