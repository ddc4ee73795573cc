"""What DGC costs in accuracy and buys in bytes: a convolutional network on Fashion-MNIST, on two ranks.

    scripts/bench/run dgc_accuracy [METHOD ...]

The images are Zalando's (Xiao, Rasul and Vollgraf, 2017), from Debian's dataset-fashion-mnist. Each seed has
its own weights and batches, which all methods share.
"""

import gzip
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import graphopt
import graphopt.torch

FOLDER = Path("/usr/share/datasets/fashion-mnist")
RANKS, SEEDS, EPOCHS, BATCH, TRAINING = 2, 3, 6, 32, 60_000
STEPS = TRAINING // (RANKS * BATCH)  # of an epoch, which is also each method's warm-up
SPARSITY = 0.9985
RAMP = f"sparsity=0.75,0.9375,0.984375,0.996,{SPARSITY} rampup_step={STEPS}"

Step = Callable[[Tensor, Tensor], int]  # it returns the bytes that this rank sent
Method = Callable[[nn.Module, torch.optim.Optimizer], Step]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def read_images(part: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        content = bytearray(gzip.decompress((FOLDER / f"{part}-{kind}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header)

    return (read("images-idx3", 16).view(-1, 1, 28, 28) - 73.0) / 90, read("labels-idx1", 8).long()


def network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    blocks = block(1, 16, 2), block(16, 32, 2), block(32, 64, 2), block(64, 128, 2), block(128, 128, 1)
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 10))


def loss_of(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)


def eager(model: nn.Module, optimizer: torch.optim.Optimizer, count: Callable[[], int]) -> Step:
    def step(x: Tensor, y: Tensor) -> int:
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()
        return count()

    return step


def wrap(model: nn.Module) -> nn.Module:
    """With one bucket, or PowerSGD may deadlock under gloo. Like DGC, it leaves running statistics alone."""
    return nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False, bucket_cap_mb=25)


def dense(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    size = sum(weight.nbytes for weight in model.parameters())
    return eager(wrap(model), optimizer, lambda: size)


def power_sgd(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    wrapped = wrap(model)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=STEPS)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def count() -> int:
        elements, state.total_numel_after_compression = state.total_numel_after_compression, 0
        return int(4 * elements)

    return eager(wrapped, optimizer, count)


def dgc(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "step.json")
        example = torch.zeros(BATCH, 1, 28, 28), torch.zeros(BATCH, dtype=torch.int64)
        graphopt.torch.export(path, model, example, loss=loss_of, optimizer=optimizer)
        graphopt.rewrite(path, path, f"dgc{{nranks={RANKS} {RAMP} min_elements=1}}")
        loaded = graphopt.torch.load(path, model, optimizer)

    def step(x: Tensor, y: Tensor) -> int:
        loaded(x, y)
        return loaded.bytes_sent

    return step


def break_even() -> str:
    """The link speed below which the last stage pays, by graphopt's model of an A100 and by a profile."""
    model, example = network(), (torch.randn(BATCH, 1, 28, 28), torch.zeros(BATCH, dtype=torch.int64))
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-4)
    with tempfile.TemporaryDirectory() as folder:
        path, compressed, profile = (Path(folder, name) for name in ("step.json", "dgc.json", "profile.json"))
        graphopt.torch.export(path, model, example, loss=loss_of, optimizer=optimizer)
        graphopt.rewrite(path, compressed, f"dgc{{nranks={RANKS} sparsity={SPARSITY} min_elements=1}}")
        graphopt.torch.load(compressed, model, optimizer).write_profile(profile, *example)
        card, here = (
            graphopt.rewrite(compressed, compressed, "", flags=[flag])["after"]["exchange"][
                "break_even_bytes_per_second"
            ]
            for flag in ("--hardware=a100", f"--profile={profile}")
        )
    return f"It pays below {card * 8e-9:.2g} Gbit/s on a modelled A100, and {here * 8e-9:.2g} here."


def train(method: Method, seed: int) -> tuple[float, int]:
    """Test accuracy, and the bytes of the last step."""
    torch.manual_seed(seed)
    x, y = read_images("train")
    orders = [torch.randperm(TRAINING)[: STEPS * RANKS * BATCH] for _ in range(EPOCHS)]
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * STEPS)
    step = method(model, optimizer)
    for rows in torch.cat(orders).view(-1, RANKS, BATCH)[:, dist.get_rank()]:
        sent = step(x[rows], y[rows])
        schedule.step()
    x, y = read_images("t10k")
    with torch.no_grad():
        accuracy = (model.eval()(x).argmax(1) == y).float().mean().item()
    return accuracy, sent


METHODS = {"dense": dense, "dgc": dgc, "PowerSGD": power_sgd}


def run_rank(rank: int, store: str, names: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    whole = sum(weight.nbytes for weight in network().parameters())
    say(break_even())
    say("| Method | Accuracy, % | By seed | Bytes a step | Compression |\n" + "|---" * 5 + "|")
    for name in names:
        accuracies, sent = zip(*(train(METHODS[name], seed) for seed in range(SEEDS)), strict=True)
        each = ", ".join(f"{100 * accuracy:.2f}" for accuracy in accuracies)
        mean = 100 * statistics.mean(accuracies)
        say(f"| {name} | {mean:.2f} | {each} | {sent[0]:,} | {whole / sent[0]:.0f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    if strays := set(sys.argv[1:]) - METHODS.keys():
        sys.exit(f"there is no method {min(strays)}; there are {', '.join(METHODS)}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (f"{scratch}/store", sys.argv[1:] or list(METHODS)), RANKS)
