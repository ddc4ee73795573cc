"""Exported steps and the `torch.compile` backend: bits, peaks, times and overlap."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graphopt
import graphopt.torch
from gpu_check.decoder import VOCABULARY, Decoder, large_step, small_step
from gpu_check.devices import (
    GIB,
    MIB,
    attention_kernel,
    expect_close,
    expect_same_bits,
    flat_gradients,
    half_precision,
    need_gpu,
    peak_of,
    seconds_of,
)
from gpu_check.findings import expect, expect_of_numbers, figure

Step = Callable[[Tensor], Any]


def _export(model: nn.Module, x: Tensor, **options: Any) -> None:
    graphopt.torch.export("step.json", model, (x,), **options)


def _load(model: nn.Module, passes: str, optimizer: Any = None) -> tuple[Step, dict[str, Any]]:
    report = graphopt.rewrite("step.json", "small.json", passes)
    return graphopt.torch.load("small.json", model, optimizer), report


def bits_with_dropout(device: str) -> None:
    """On the last GPU, which is not the current one if there are several."""
    torch.use_deterministic_algorithms(True)
    model, x = small_step(f"cuda:{torch.cuda.device_count() - 1}" if device == "cuda" else device)

    def results(step: Step) -> list[Tensor]:
        torch.manual_seed(1)
        model.zero_grad()
        return [*(step(x) for _ in range(2)), *(parameter.grad for parameter in model.parameters())]

    def compiled(backend: Any, **settings: Any) -> Step:
        torch.compiler.reset()
        forward = torch.compile(model, backend=backend, **settings)

        def step(x: Tensor) -> Tensor:
            (loss := forward(x)).backward()
            return loss.detach()

        return step

    want = results(compiled("aot_eager"))
    _export(model, x)
    for passes in ("recompute{every=1}", "fit{budget=70%}", "recompute{every=1},offload{min_size=1}"):
        # The backend has a name only where the package is installed, and here it is merely unpacked.
        by_backend = compiled(graphopt.torch.backend, options={"passes": passes})
        expect_same_bits(f"from the backend after {passes}", results(by_backend), want)
        expect_same_bits(f"from a file after {passes}", results(_load(model, passes)[0]), want)


def bits_of_updates(device: str) -> None:
    torch.use_deterministic_algorithms(True)
    original, x = small_step(device)
    graphopt.torch.export("gradients.json", original, (x,))
    optimizers: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
        "AdamW": torch.optim.AdamW,
        "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
        "Nesterov": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
    }
    for name, make in optimizers.items():
        ours, theirs = copy.deepcopy(original), copy.deepcopy(original)
        our_optimizer, their_optimizer = make(ours.parameters()), make(theirs.parameters())
        _export(ours, x, optimizer=our_optimizer)
        whole = _load(ours, "recompute{every=1}", our_optimizer)[0]
        gradients = graphopt.torch.load("gradients.json", theirs)
        for seed in range(3):
            torch.manual_seed(seed)
            whole(x)
            torch.manual_seed(seed)
            gradients(x)
            their_optimizer.step()
            their_optimizer.zero_grad()
        expect_same_bits(f"as from {name}", ours.parameters(), theirs.parameters())


def micro_batches(device: str, kernel: str) -> None:
    """An attention kernel on 5 examples, and on 3 uneven parts of them."""
    with attention_kernel(device, kernel):
        torch.manual_seed(0)
        with torch.device(device):
            model, x = Decoder(2, 128, 0.0).half(), torch.randint(VOCABULARY, (5, 100))
        _export(model, x, loss=lambda model, x: 1e3 * model(x))
    gradients = []
    for passes in ("", "tile{values=arg0 axis=0 count=3}"):
        model.zero_grad()
        _load(model, passes)[0](x)
        gradients.append(flat_gradients(model))
    ops = json.loads(Path("small.json").read_text())["ops"]
    expect("attention to be tiled", sum(f"{kernel}_attention" in op["op"] for op in ops) == 2 * 2 * 3)
    expect_close("the untiled gradients", gradients[1], gradients[0], 4 * torch.finfo(torch.half).eps)


def attention_by_heads(device: str) -> None:
    """Flash attention's backward pass on 8 heads that share 4 of keys, and on 2 parts of them."""

    class Attention(nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            heads = super().forward(x).unflatten(2, (16, 64)).transpose(1, 2).split([8, 4, 4], 1)
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
            return mixed.float().square().sum()

    with attention_kernel(device, "flash"):
        torch.manual_seed(0)
        with torch.device(device):
            model, x = Attention(64, 1024).half(), torch.randn(1, 100, 64).half()
        _export(model, x)
    ops = json.loads(Path("step.json").read_text())["ops"]
    keys = next(op["out"][1]["name"] for op in ops if "attention_backward" in op["op"])
    gradients = []
    for passes in ("", f"tile{{values={keys} axis=1 count=2}}"):
        model.zero_grad()
        _load(model, passes)[0](x)
        gradients.append(flat_gradients(model))
    ops = json.loads(Path("small.json").read_text())["ops"]
    expect("attention to be tiled", sum("attention_backward" in op["op"] for op in ops) == 2)
    expect_close("the untiled gradients", gradients[1], gradients[0], 4 * torch.finfo(torch.half).eps)


def dgc_without_waiting(device: str) -> None:
    need_gpu(device)
    model, x = small_step(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    _export(model, x, optimizer=optimizer)
    step = _load(model, "dgc{min_elements=1000 rampup_step=2 sparsity=0.5,0.99}", optimizer)[0]
    step(x)
    torch.cuda.set_sync_debug_mode("error")
    loss = [step(x) for _ in range(3)][-1]
    torch.cuda.set_sync_debug_mode("default")
    expect_of_numbers("a finite loss", loss.isfinite())


def _measure(step: Step, model: nn.Module, x: Tensor) -> tuple[float, int]:
    """A step's time and peak."""

    def work() -> None:
        step(x)
        model.zero_grad()

    work()
    return seconds_of(work), peak_of(work)


def _seconds_to_copy(size: int) -> float:
    """To the host and back."""
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    gpu = torch.empty(size, dtype=torch.uint8, device="cuda")
    return seconds_of(lambda: (host.copy_(gpu, non_blocking=True), gpu.copy_(host, non_blocking=True)))


def peaks_and_times(device: str) -> None:
    need_gpu(device)
    model, x = large_step(half_precision(device))
    _export(model, x)
    seconds, offloading = {}, "offload{values=op:native_layer_norm}"  # few enough copies for kernels to hide
    for passes in ("", "fit{budget=50%}", "fit{budget=30%}", "recompute{every=1}", offloading):
        step, report = _load(model, passes)
        plan, name = report["after"], passes or "no passes"
        seconds[passes], peak = _measure(step, model, x)
        figure(
            f"{name}: peak {peak // MIB} MiB, planned {plan['peak_bytes'] // MIB}; "
            f"step {1e3 * seconds[passes]:.1f} ms, "
            f"modelled {1e3 * plan['seconds']:.1f} for {plan['hardware']}"
        )
        # Attention's backward pass has the largest scratch: a float32 copy of the queries, or a few.
        expect(f"the planned peak after {name}", peak <= plan["peak_bytes"] + 3 * 4 * x.numel() * 2048)

    expect("something to be offloaded", plan["host_peak_bytes"] > 0)
    copying = _seconds_to_copy(int(plan["traffic_bytes"]["link"]) // 2)
    added = seconds[offloading] - seconds[""]
    figure(f"offload's copies take {1e3 * copying:.1f} ms alone, and add {1e3 * added:.1f} ms to the step")
    expect_of_numbers("offload's copies to overlap kernels", added < 0.75 * copying)


def smaller_gpu(device: str) -> None:
    """A plan for `device_memory` keeps within it, with the context and what the allocator strands."""
    need_gpu(device)
    size = 6 * GIB
    model, x = large_step(half_precision(device))
    _export(model, x)
    step, report = _load(model, f"fit{{device_memory={size}}}")
    torch.cuda.empty_cache()
    _measure(step, model, x)
    reserved = torch.cuda.max_memory_reserved()
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    figure(
        f"planned for {size // MIB} MiB: {reserved // MIB} MiB reserved, and {context // MIB} MiB outside "
        f"the allocator, where {report['passes'][0]['counts']['context_bytes'] // MIB} are allowed"
    )
    expect("the step to fit", reserved + context <= size)
