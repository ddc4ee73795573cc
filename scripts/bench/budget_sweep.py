"""How often, and by how much, a looser budget gives `fit` a slower plan.

scripts/bench/run budget_sweep [FILE ...]
"""

import sys
import tempfile
from pathlib import Path

import graphopt

TESTDATA = Path(__file__).parents[2] / "testdata" / "paddle"
BUDGETS = 16


def row(source: Path, target: Path) -> str:
    def fit(budget: object) -> tuple[int, float]:
        report = graphopt.rewrite(source, target, f"fit{{budget={budget}}}")
        return report["after"]["peak_bytes"], report["after"]["seconds"]

    peak = graphopt.stats(source)["peak_bytes"]
    lowest, _ = fit("min")
    budgets = [round(lowest * (peak / lowest) ** (i / BUDGETS)) for i in range(BUDGETS)]
    seconds = [fit(budget)[1] for budget in budgets]
    excesses = [seconds[i] / min(seconds[:i]) - 1 for i in range(1, BUDGETS)]
    slower = [excess for excess in excesses if excess > 1e-9]
    worst = max(slower, default=0)
    return f"| {source.stem} | {lowest / peak:.1%} | {len(slower)} of {len(excesses)} | {worst:.2%} |"


if __name__ == "__main__":
    print("| Program | Lowest peak | Slower than a tighter budget | By at most |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for path in [Path(name) for name in sys.argv[1:]] or sorted(TESTDATA.glob("*.json")):
            print(row(path, Path(folder) / "out.json"), flush=True)
