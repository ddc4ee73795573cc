"""The time that `fit` adds at each budget, beside the best correct setting of PyTorch's own.

    scripts/bench/run beside_pytorch [--models gpt2 ...] [--tile] [--measure-pytorch]

Full sizes are metered on fake tensors, and each model's tiny twin checks the gradients for real. PyTorch's
figures come from pytorch_settings.csv, which --measure-pytorch writes anew. The status is 1 if a plan of
graphopt's is wrong, over its budget, or slower than PyTorch's best.
"""

import argparse
import csv
import gc
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import astuple, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._functorch import config as aot_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import graphopt.torch
from step_meter import EXPENSIVE_OPS
from workloads import WORKLOADS, MeteredStep, Workload

SHARES = (0.75, 0.50, 0.35, 0.25, 0.15)  # of eager's peak
STORED = Path(__file__).with_name("pytorch_settings.csv")

Setting = Callable[[Workload], MeteredStep]


@dataclass(frozen=True)
class Point:
    model: str
    setting: str
    peak: int
    seconds: float
    fault: str  # why it is not a correct step, if it is not


def checkpointed(
    work: Workload, share: float, is_selective: bool = False, backend: Any = None
) -> MeteredStep:
    """Checkpoints the leading share of the blocks. If selective, it keeps the expensive ops' results."""
    policy = (
        {"context_fn": partial(create_selective_checkpoint_contexts, EXPENSIVE_OPS)} if is_selective else {}
    )
    with ExitStack() as stack:
        for block in work.blocks[: math.ceil(share * len(work.blocks) - 1e-9)]:
            forward = partial(checkpoint, block.forward, use_reentrant=False, **policy)
            stack.enter_context(patch.object(block, "forward", forward))
        return work.step(backend)


def partitioned(work: Workload, budget: float = 1.0, solver: str = "dp") -> MeteredStep:
    with aot_config.patch(activation_memory_budget=budget, activation_memory_budget_solver=solver):
        return work.step("aot_eager")


def pytorch_settings(blocks: int) -> Iterator[tuple[str, Setting]]:
    for k in range(1, blocks + 1):
        yield f"checkpoint k={k}", partial(checkpointed, share=k / blocks)
        yield f"selective k={k}", partial(checkpointed, share=k / blocks, is_selective=True)
    yield "min-cut", partitioned
    yield "min-cut+checkpoint", partial(checkpointed, share=1, backend="aot_eager")
    for solver, budgets in (("dp", (0.05, *(n / 10 for n in range(10)))), ("ilp", (0.1, 0.3))):
        for budget in budgets:
            yield f"budget {solver}={budget}", partial(partitioned, budget=budget, solver=solver)


def fitted(work: Workload, budget: int, tiles: bool) -> MeteredStep | None:
    """None if `fit` finds no plan."""
    try:
        return work.step(
            graphopt.torch.backend, {"passes": f"fit{{budget={budget} tile={str(tiles).lower()}}}"}
        )
    except torch._dynamo.exc.BackendCompilerFailed as failure:
        if getattr(failure.inner_exception, "status", None) != 3:
            raise
        return None


def are_close(got: list[Tensor], want: list[Tensor], tolerance: float) -> bool:
    """By each tensor's relative L2 error. One that is nearly zero is judged on the scale of the largest."""
    pairs = [(a.double(), b.double()) for a, b in zip(got, want, strict=True)]
    floor = 1e-4 * max((b.norm() for _, b in pairs), default=0)
    return all((a - b).norm() <= tolerance * (b.norm() + floor) for a, b in pairs)


class Model:
    """One workload at both sizes, with its eager steps as the reference."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        self.name, self.twin = name, WORKLOADS[name](True)
        self.eager_twin = self.twin.step()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        with self.fake_mode:
            self.full = WORKLOADS[name](False)
            self.eager = self.full.step()
        gc.freeze()  # or each of torch.compile's collections would walk the models

    def point(self, setting: str, full: MeteredStep, twin: MeteredStep) -> Point:
        fault = ""
        if full.meter.unmetered:
            fault = "runs ops that the meter cannot see"
        elif len(full.meter.draws) != len(self.eager.meter.draws):
            fault = "recomputes with other random numbers"
        elif not are_close(twin.gradients, self.eager_twin.gradients, 1e-3):
            fault = "gives other gradients"
        return Point(self.name, setting, full.meter.peak, full.meter.seconds, fault)

    def pytorch_points(self) -> Iterator[Point]:
        yield self.point("eager", self.eager, self.eager_twin)
        for name, setting in pytorch_settings(len(self.full.blocks)):
            with self.fake_mode:
                full = setting(self.full)
            yield self.point(name, full, setting(self.twin))

    def graphopt_point(self, share: float, tiles: bool) -> Point | None:
        budget = int(share * self.eager.meter.peak)
        with self.fake_mode:
            full = fitted(self.full, budget, tiles)
        if full is None:
            return None
        # The twin has fewer layers and may not fit as tightly, so it takes the nearest share that it meets.
        shares = sorted(other for other in (*SHARES, 1) if other >= share)
        attempts = (fitted(self.twin, int(other * self.eager_twin.meter.peak), tiles) for other in shares)
        twin = next(filter(None, attempts))
        point = self.point(f"fit at {share:.0%}", full, twin)
        # Checkpointing updates batch norm's statistics twice. PyTorch is let off for that; graphopt is not.
        keeps_buffers = are_close(twin.buffers, self.eager_twin.buffers, 1e-6)
        if point.fault or point.peak > budget or not keeps_buffers:
            sys.exit(f"a plan is wrong, or over its {budget} bytes: {point}")
        return point

    def least_added_time(self, points: list[Point], share: float) -> float | None:
        fitting = (p for p in points if not p.fault and p.peak <= share * self.eager.meter.peak)
        return min((point.seconds / self.eager.meter.seconds - 1 for point in fitting), default=None)


def stored_points() -> list[Point]:
    _, *rows = csv.reader(STORED.read_text().splitlines())
    return [
        Point(model, name, int(peak), float(seconds), fault) for model, name, peak, seconds, fault in rows
    ]


def store_points(model: Model) -> None:
    points = [point for point in stored_points() if point.model != model.name] + list(model.pytorch_points())
    with STORED.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(field.name for field in fields(Point))
        writer.writerows(map(astuple, sorted(points, key=lambda point: point.model)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tile", action="store_true", help="give fit its option tile")
    parser.add_argument("--measure-pytorch", action="store_true", help=f"write {STORED.name} anew first")
    chosen = parser.parse_args()

    print(f"| Model | Eager GiB | {' | '.join(f'{share:.0%}' for share in SHARES)} |")
    print("|---" * (len(SHARES) + 2) + "|")
    cells = []
    for model in map(Model, chosen.models):
        if chosen.measure_pytorch:
            store_points(model)
        theirs = [point for point in stored_points() if point.model == model.name]
        eager = model.eager.meter
        if not theirs or theirs[0].peak != eager.peak or not math.isclose(theirs[0].seconds, eager.seconds):
            sys.exit(f"{STORED.name} has another eager step for {model.name}; give --measure-pytorch")
        ours = list(filter(None, (model.graphopt_point(share, chosen.tile) for share in SHARES)))
        row = [(model.least_added_time(ours, s), model.least_added_time(theirs, s)) for s in SHARES]
        texts = [" / ".join("none" if t is None else f"{100 * t:.1f}" for t in cell) for cell in row]
        print(f"| {model.name} | {eager.peak / 2**30:.1f} | {' | '.join(texts)} |", flush=True)
        cells += row

    # A plan that adds no time counts as adding 0.1%, or it would make the mean zero.
    ratios = [max(our, 1e-3) / their for our, their in cells if our is not None and their is not None]
    only_ours = sum(our is not None and their is None for our, their in cells)
    lost = sum(their is not None and (our is None or our > their + 1e-4) for our, their in cells)
    print(f"\nThe geometric mean of the {len(ratios)} ratios is {statistics.geometric_mean(ratios):.3f}.")
    print(f"Budgets that only graphopt meets: {only_ours}. Cells where PyTorch is ahead: {lost}.")
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
