"""Real time of `fit(model, compile=True)` beside torch.compile, checkpointing and a chunked loss.

    scripts/bench/run real_time [MODEL ...] [--uncompiled] [--rounds N]

Forward and backward passes really run, on one thread of the CPU. graphopt gets each peer's measured peak as
its budget, and a quarter of eager's. The status is 1 if its gradients are not eager's, or its peak is over a
budget.
"""

import argparse
import statistics
import sys
import time

import torch

import graphopt.torch
from contenders import MODELS, PEERS, Job, Loss, new_job
from torch_memory import measured_peak

WARM_UP, TOLERANCE = 3, 1e-4


class Contender:
    def __init__(self, job: Job, loss: Loss) -> None:
        self._model, self._loss = job.model, loss
        for _ in range(WARM_UP):
            self.step()
        self._model.zero_grad()
        self.peak = measured_peak(self.step)
        trained = (each for each in self._model.parameters() if each.requires_grad)
        self.gradients = torch.cat([each.grad.flatten() for each in trained])
        self.times: list[float] = []

    def step(self) -> float:
        start = time.process_time()
        self._model.zero_grad()
        self._loss().backward()
        return time.process_time() - start

    def time_over(self, other: "Contender") -> float:
        return statistics.median(own / theirs for own, theirs in zip(self.times, other.times, strict=True))

    def figures(self, eager: "Contender") -> str:
        return f"{self.peak / eager.peak:.2f} | {self.time_over(eager):.2f}"


def fitted(name: str, budget: int, compiles: bool) -> Contender:
    job = new_job(name)
    graphopt.torch.fit(job.model, budget, compile=compiles, quiet=True)
    return Contender(job, job.loss)


def race(name: str, compiles: bool, rounds: int) -> list[float]:
    """For each peer's peak, graphopt's time over that of the fastest peer within that peak."""
    torch.compiler.reset()
    jobs = {peer: new_job(name) for peer in PEERS}
    peers = {
        peer: Contender(job, PEERS[peer](job))
        for peer, job in jobs.items()
        if job.labels is None or "loss" not in peer
    }
    eager, ratios = peers["eager"], []
    budgets = {peer: each.peak for peer, each in peers.items() if each is not eager} | {"": eager.peak // 4}
    ours = {peer: fitted(name, budget, compiles) for peer, budget in budgets.items()}
    for _ in range(rounds):
        for each in (*peers.values(), *ours.values()):
            each.times.append(each.step())
    for peer, own in ours.items():
        if (
            own.peak > budgets[peer]
            or (own.gradients - eager.gradients).norm() > TOLERANCE * eager.gradients.norm()
        ):
            sys.exit(f"{name} is wrong, or over its budget of {budgets[peer]} bytes")
        if peer:
            ratios.append(max(own.time_over(each) for each in peers.values() if each.peak <= budgets[peer]))
            figures = f"{peers[peer].figures(eager)} | {own.figures(eager)}"
            print(f"| {name} | {peer} | {figures} | {ratios[-1]:.2f} |")
        else:
            print(f"| {name} | a quarter of eager's | 0.25 | | {own.figures(eager)} | |", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--uncompiled", action="store_true", help="leave out fit's compile=True")
    parser.add_argument("--rounds", type=int, default=9)
    chosen = parser.parse_args()
    if strays := set(chosen.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(strays))}")
    torch.set_num_threads(1)
    print("| Model | Peer | Peak | Time | `fit`: peak | Time | Over the fastest peer |\n" + "|---" * 7 + "|")
    ratios = [
        each for name in chosen.models or MODELS for each in race(name, not chosen.uncompiled, chosen.rounds)
    ]
    print(
        f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}, and the worst {max(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
