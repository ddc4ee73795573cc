"""How near `fit` comes to its lower bound on other shapes of model, with whole steps on fake tensors.

    scripts/bench/run fit_shapes [FOLDER]

The exported steps stay in FOLDER, if one is given.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import graphopt
import graphopt.torch
from torch_models import OTHER_SHAPES

SIZES = {
    "t5": (12, 768, 16, 512),
    "unet": (4, 64, 16, 256),
    "densenet": (32, 32, 64, 56),
    "lstm": (64, 512, 4096),
}
BUDGETS = ("75%", "50%", "35%", "25%", "15%")


def cell(path: Path, budget: str) -> tuple[str, float]:
    start = time.perf_counter()
    try:
        report = graphopt.rewrite(path, path.with_name("out.json"), f"fit{{budget={budget}}}")
    except graphopt.GraphoptError as error:
        if error.status != 3:
            raise
        return "none", 0
    figures, seconds = report["passes"][0]["figures"], report["before"]["seconds"]
    text = " / ".join(
        f"{100 * figures[key] / seconds:.1f}" for key in ("added_seconds", "least_added_seconds")
    )
    return (
        text,
        time.perf_counter() - start,
    )


def main(folder: Path) -> None:
    print(f"| Model | Ops | {' | '.join(BUDGETS)} | Slowest |\n" + "|---" * (len(BUDGETS) + 3) + "|")
    for name, sizes in SIZES.items():
        path = folder / f"{name}.json"
        if not path.exists():
            with FakeTensorMode(allow_non_fake_inputs=True):
                model, make_batch = OTHER_SHAPES[name](*sizes)
                graphopt.torch.export(
                    path, model, kwargs=make_batch(), optimizer=torch.optim.AdamW(model.parameters())
                )
        texts, seconds = zip(*(cell(path, budget) for budget in BUDGETS), strict=True)
        ops = graphopt.stats(path)["ops"]["total"]
        print(f"| {name} | {ops} | {' | '.join(texts)} | {max(seconds):.1f} s |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
