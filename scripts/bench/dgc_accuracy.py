"""What DGC costs in accuracy and buys in bytes, on scikit-learn's digits with four ranks on loopback.

The digits are UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak. Each seed
has its own split, weights and batches, which all methods share.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import graphopt
import graphopt.torch

RANKS, SEEDS, EPOCHS, BATCH, TRAINING = 4, 3, 40, 16, 1280
STEPS = TRAINING // (RANKS * BATCH)  # of an epoch
RAMP = f"sparsity=0.75,0.9375,0.984375,0.996,0.999 rampup_step={5 * STEPS}"
LEAST = 16384

Step = Callable[[Tensor, Tensor], int]  # it returns the bytes that this rank sent
Method = Callable[[nn.Module, torch.optim.Optimizer], Step]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def loss_of(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)


def eager(model: nn.Module, optimizer: torch.optim.Optimizer, exchange: Callable[[], int]) -> Step:
    def step(x: Tensor, y: Tensor) -> int:
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        sent = exchange()
        optimizer.step()
        return sent

    return step


def dense(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    size = sum(weight.nbytes for weight in model.parameters())
    return eager(nn.parallel.DistributedDataParallel(model), optimizer, lambda: size)


def power_sgd(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=25)  # one bucket, or gloo may deadlock
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=STEPS)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def count() -> int:
        elements, state.total_numel_after_compression = state.total_numel_after_compression, 0
        return int(4 * elements)

    return eager(wrapped, optimizer, count)


def plain_top_k(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    """The largest thousandth of each gradient from the start. The rest is dropped."""

    def gather(own: Tensor) -> Tensor:
        rows = own.new_empty(RANKS, len(own))
        dist.all_gather(list(rows), own)
        return rows.view(-1)

    def exchange() -> int:
        sent = 0
        for gradient in (weight.grad.view(-1) for weight in model.parameters()):
            if len(gradient) < LEAST:
                dist.all_reduce(gradient.div_(RANKS))
                sent += gradient.nbytes
                continue
            own = gradient.abs().topk(len(gradient) // 1000).indices
            positions, entries = gather(own.int()), gather(gradient[own] / RANKS)
            gradient.zero_().index_add_(0, positions, entries)
            sent += 8 * len(own)
        return sent

    return eager(model, optimizer, exchange)


def dgc(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "step.json")
        example = torch.zeros(BATCH, 64), torch.zeros(BATCH, dtype=torch.int64)
        graphopt.torch.export(path, model, example, loss=loss_of, optimizer=optimizer)
        counts = graphopt.rewrite(path, path, f"dgc{{nranks={RANKS} {RAMP}}}")["passes"][0]["counts"]
        loaded = graphopt.torch.load(path, model, optimizer)
    say(f"{counts['compressed_elements'] / sum(map(Tensor.numel, model.parameters())):.1%} compressed")

    def step(x: Tensor, y: Tensor) -> int:
        loaded(x, y)
        return loaded.bytes_sent

    return step


def train(method: Method, seed: int, digits: Any) -> tuple[float, int, float]:
    """Test accuracy, and the bytes and median seconds of a step in the last epoch."""
    torch.manual_seed(seed)
    order = torch.randperm(len(digits.target))
    x, y = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    epochs = [torch.randperm(TRAINING).view(STEPS, RANKS, BATCH)[:, dist.get_rank()] for _ in range(EPOCHS)]
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    step = method(model, optimizer)
    seconds = []
    for epoch in epochs:
        for rows in epoch:
            start = time.perf_counter()
            sent = step(x[rows], y[rows])
            seconds.append(time.perf_counter() - start)
        schedule.step()
    accuracy = (model(x[TRAINING:]).argmax(1) == y[TRAINING:]).float().mean().item()
    return accuracy, sent, statistics.median(seconds[-STEPS:])


def run_rank(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    digits = load_digits()
    methods = {"dense DDP": dense, "dgc": dgc, "PowerSGD, rank 1": power_sgd, "plain top-k": plain_top_k}
    say("| Method | Accuracy, % | By seed | Bytes a step | Step |\n|---|---|---|---|---|")
    for name, method in methods.items():
        accuracies, sent, seconds = zip(*(train(method, seed, digits) for seed in range(SEEDS)), strict=True)
        each = ", ".join(f"{100 * accuracy:.1f}" for accuracy in accuracies)
        mean, step = 100 * statistics.mean(accuracies), 1e3 * statistics.median(seconds)
        say(f"| {name} | {mean:.1f} | {each} | {sent[0]:,} | {step:.0f} ms |")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (f"{scratch}/store",), RANKS)
