"""The cost that `fit` adds on Moccasin's six graphs, beside the published results of three solvers.

    scripts/bench/run beside_solvers FOLDER

FOLDER holds the graphs, under any names: the folder `data` of github.com/haoming-codes/moccasin, at commit
ff7ad8b. They are under the GPL, and so are not in this repository. Peak and cost are worked out here from the
file that graphopt writes; nothing that it reports is used. The status is 1 if a case is over its budget, or
costs more than the best published result and that result's rounding.
"""

import csv
import hashlib
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import graphopt

HERE = Path(__file__).parent
SOLVERS = ("checkmate", "moccasin", "fastsa")
ROUNDING = 0.05  # the papers give added cost to a tenth of a percent

# Each graph's SHA-256, and the peak of its given order, from which the papers' budgets follow.
GRAPHS = {
    "random layered 1": ("9d8c75c4962d0bc45bf4fd73a51a8e66cbb975904bba0c133ea1bfca2032419e", 46_319),
    "random layered 2": ("b048fb63c4857481fa53b31775507d21dceb5e203da3a63f95691eb9343d227d", 146_840),
    "random layered 3": ("6a437a2c7eef7ad7d13f2dad9cae0ae8823c15454d900ec06292f22809ba4138", 284_439),
    "random layered 4": ("adb564e95412b872dfb97db78618d364c7f8207664ff74d603f0d52b78fac582", 608_619),
    "FCN8": ("9bbdd4c8615068f80ceae170ba89bc1541de9fca3a583ca47f5e29d483c00435", 13_484_795_520),
    "ResNet-50": ("ad49efb20824a07ece0b11ba9a5449ba06e63ef352f0914decbe5471dbab1b57", 38_059_356_160),
}

Program = dict[str, Any]


def convert(graph: dict[str, Any]) -> Program:
    """From NetworkX's node-link JSON to graphopt JSON. The ops all differ, and take a second in all."""
    is_layered = "order" in graph["graph"]
    key, size, cost, tail, head = (
        ("name", "out_cost", "duration", "0", "1")
        if is_layered
        else ("id", "cost_ram", "cost_cpu", "source", "target")
    )
    nodes = {node[key]: node for node in graph["nodes"]}
    order = graph["graph"]["order"] if is_layered else sorted(nodes)
    position = {node: i for i, node in enumerate(order)}
    operands: list[set[int]] = [set() for _ in order]
    for link in graph["links"]:
        operands[position[link[head]]].add(position[link[tail]])
    read = set().union(*operands)
    total = sum(node[cost] for node in nodes.values())

    def op(name: str, reads: set[int], size: int, seconds: float) -> dict[str, Any]:
        return {
            "op": f"bench.{name}",
            "in": [f"n{i}" for i in sorted(reads)],
            "out": [{"name": name, "type": f"u8[{size}]"}],
            "facts": {"pure": True, "seconds": seconds},
        }

    ops, outputs = [], []
    for i, node in enumerate(order):
        ops.append(op(f"n{i}", operands[i], int(nodes[node][size]), nodes[node][cost] / total))
        if i not in read:  # the papers free a sink at once, so the program returns an empty token for it
            ops.append(op(f"done{i}", {i}, 0, 0.0))
            outputs.append(f"done{i}")
    return {"format": "graphopt", "version": 1, "inputs": [], "ops": ops, "outputs": outputs}


def peak_and_added_cost(original: Program, planned: Program) -> tuple[int, float]:
    """In bytes and percent. Raises ValueError unless `planned` computes what `original` does."""
    originals = {op["op"]: op for op in original["ops"]}
    copy_of: dict[str, str] = {}
    last_use: dict[str, int] = {}
    for step, op in enumerate(planned["ops"]):
        source, result, operands = originals.get(op["op"]), op["out"][0]["name"], op.get("in", [])
        if source is None or result in copy_of or [copy_of.get(name) for name in operands] != source["in"]:
            raise ValueError(f"op {step} ({op['op']}) is no op of the original")
        copy_of[result] = source["out"][0]["name"]
        last_use.update(dict.fromkeys([result, *operands], step))
    if [copy_of.get(name) for name in planned["outputs"]] != original["outputs"]:
        raise ValueError("the outputs differ")

    freed = [0] * len(planned["ops"])
    live, peak, seconds = 0, 0, 0.0
    for step, op in enumerate(planned["ops"]):
        source = originals[op["op"]]
        size = int(source["out"][0]["type"].removeprefix("u8[").removesuffix("]"))
        freed[last_use[op["out"][0]["name"]]] += size
        peak = max(peak, live + size)
        live += size - freed[step]
        seconds += source["facts"]["seconds"]
    return peak, 100 * (seconds - 1)


def fit(program: Program, budget: int) -> tuple[Program, float]:
    """The planned program, and the seconds that graphopt's whole process took."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.json")
        path.write_text(json.dumps(program))
        start = time.perf_counter()
        graphopt.rewrite(path, path, f"fit{{budget={budget}}}")
        seconds = time.perf_counter() - start
        return json.loads(path.read_text()), seconds


def main(folder: Path) -> int:
    files = {hashlib.sha256(path.read_bytes()).hexdigest(): path for path in folder.glob("*.json")}
    if missing := [name for name, (digest, _) in GRAPHS.items() if digest not in files]:
        sys.exit(f"{folder} lacks these graphs: {', '.join(missing)}")
    lines = (HERE / "solver_results.csv").read_text().splitlines()
    cases = list(csv.DictReader(line for line in lines if not line.startswith("#")))

    print("| Graph | Nodes | 90% | 80% | 70% |\n" + "|---" * 5 + "|")
    margins, slowest = [], 0.0
    for name, (digest, given_peak) in GRAPHS.items():
        graph = json.loads(files[digest].read_text())
        program = convert(graph)
        if peak_and_added_cost(program, program)[0] != given_peak:
            sys.exit(f"{name}: the converted graph does not have the published peak")
        cells = dict.fromkeys((90, 80, 70), "")
        for case in (case for case in cases if case["graph"] == name):
            percent = int(case["budget"])
            budget = math.ceil(given_peak * percent / 100)
            planned, seconds = fit(program, budget)
            peak, added = peak_and_added_cost(program, planned)
            if peak > budget:
                sys.exit(f"{name} at {percent}%: the peak is {peak}, over the budget of {budget}")
            best = min((case[solver] for solver in SOLVERS if case[solver]), key=float)
            cells[percent] = f"{abs(added):.2f} / {best}"
            margins.append(round(added - float(best), 6))
            slowest = max(slowest, seconds)
        print(f"| {name} | {len(graph['nodes']):,} | {' | '.join(cells.values())} |", flush=True)

    at_most, within = sum(m <= 0 for m in margins), sum(0 < m <= ROUNDING for m in margins)
    worse = len(margins) - at_most - within
    print(f"\nOf {len(margins)} cases, {at_most} cost no more than the best published figure,")
    print(f"{within} are above it but round to it, and {worse} are worse. The slowest took {slowest:.1f} s.")
    return int(worse > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
