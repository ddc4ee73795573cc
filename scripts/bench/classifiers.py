"""Whether a step of each classifier in paddle.vision.models keeps its bits on the runtime after `fit`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import graphopt
from graphopt._core.executable import find_program
from paddle_classifiers import NAMES, save_step


def main(names: list[str]) -> int:
    print("| Model | Peak after `fit{budget=min}` | `verify --run` |\n|---|---|---|")
    verdicts = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            step, fitted = save_step(name, Path(folder, "model")), Path(folder, "fitted.json")
            report = graphopt.rewrite(step, fitted, "fit{budget=min}")
            words = ["verify", str(step), str(fitted), "--run", "--device=cpu", "--poison", "--json"]
            done = subprocess.run([find_program(), *words], stdout=subprocess.PIPE, check=False)
        verdicts.append(json.loads(done.stdout)["verdict"] if done.stdout else "refused")
        share = report["after"]["peak_bytes"] / report["before"]["peak_bytes"]
        print(f"| {name} | {share:.0%} | {verdicts[-1]} |", flush=True)
    print(f"\n{verdicts.count('equal')} of {len(verdicts)} are equal")
    return int(set(verdicts) != {"equal"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
