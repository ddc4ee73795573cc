"""The PyTorch bridge on a real device: bits, peaks, times and overlap. `scripts/gpu-check` runs it.

    python tests/support/gpu_check_bridge.py cuda|cpu

On a CPU it checks only bits. On the stand-in it judges neither bits nor times. It needs nothing but PyTorch.
"""

import copy
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphopt
import graphopt.torch

MIB = 2**20
VOCABULARY = 1024
IS_STANDIN = "GRAPHOPT_STANDIN" in os.environ
Step = Callable[[Tensor], Any]


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)
        return x + F.dropout(self.down(F.gelu(self.up(self.before_mlp(x)))), self.dropout)


class Decoder(nn.Module):
    """A small GPT that returns its loss."""

    def __init__(self, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(VOCABULARY, width) / width**0.5)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)))

    def forward(self, x: Tensor) -> Tensor:
        targets = (x[..., None] == torch.arange(VOCABULARY, device=x.device)).to(self.tokens.dtype)
        logits = self.blocks(targets @ self.tokens) @ self.tokens.T
        return -(logits.log_softmax(-1) * targets).mean()


class Checks:
    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder = torch.device(device), folder
        self.passed = self.failed = 0

    def judge(self, name: str, is_right: bool, needs_numbers: bool = False) -> None:
        if needs_numbers and IS_STANDIN:
            print(f"not judged: {name}")
        elif is_right:
            self.passed += 1
        else:
            self.failed += 1
            print(f"FAILED {name}")

    def attempt(self, check: Callable[[], None]) -> None:
        try:
            check()
        except Exception:
            self.failed += 1
            print(f"FAILED {check.__name__}\n{traceback.format_exc()}")
        gc.collect()

    def export(self, model: nn.Module, x: Tensor, optimizer: Any = None) -> None:
        graphopt.torch.export(self.folder / "step.json", model, (x,), optimizer=optimizer)

    def load(self, model: nn.Module, passes: str, optimizer: Any = None) -> tuple[Step, dict[str, Any]]:
        report = graphopt.rewrite(self.folder / "step.json", self.folder / "small.json", passes)
        return graphopt.torch.load(self.folder / "small.json", model, optimizer), report

    def small(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        return Decoder(2, 64, 0.1).to(device), torch.randint(VOCABULARY, (4, 128)).to(device)

    def same_bits(self, name: str, got: list[Tensor], want: list[Tensor]) -> None:
        self.judge(name, all(map(torch.equal, got, want)), needs_numbers=True)

    def bits_with_dropout(self) -> None:
        """On the last card, which is not the current one if there are several."""
        is_card = self.device.type == "cuda"
        model, x = self.small(torch.device("cuda", torch.cuda.device_count() - 1) if is_card else self.device)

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
        self.export(model, x)
        # The backend has a name only where the package is installed, and here it is merely unpacked.
        for passes in ("recompute{every=1}", "fit{budget=70%}", "recompute{every=1},offload{min_size=1}"):
            self.same_bits(
                f"bits of the backend after {passes}",
                results(compiled(graphopt.torch.backend, options={"passes": passes})),
                want,
            )
            self.same_bits(f"bits of a file after {passes}", results(self.load(model, passes)[0]), want)

    def bits_of_updates(self) -> None:
        original, x = self.small(self.device)
        self.export(original, x)
        (self.folder / "step.json").rename(self.folder / "gradients.json")
        optimizers: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
            "AdamW": torch.optim.AdamW,
            "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
            "Nesterov": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
        }
        for name, make in optimizers.items():
            ours, theirs = copy.deepcopy(original), copy.deepcopy(original)
            our_optimizer, their_optimizer = make(ours.parameters()), make(theirs.parameters())
            self.export(ours, x, our_optimizer)
            whole = self.load(ours, "recompute{every=1}", our_optimizer)[0]
            gradients = graphopt.torch.load(self.folder / "gradients.json", theirs)
            for seed in range(3):
                torch.manual_seed(seed)
                whole(x)
                torch.manual_seed(seed)
                gradients(x)
                their_optimizer.step()
                their_optimizer.zero_grad()
            self.same_bits(f"bits of {name}", list(ours.parameters()), list(theirs.parameters()))

    def micro_batches_through_attention(self) -> None:
        """Each of CUDA's attention kernels, on 5 examples and on 3 uneven parts of them."""
        kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
        has_all = torch.cuda.get_device_capability() >= (8, 0)
        torch.manual_seed(0)
        with self.device:
            model, x = Decoder(2, 128, 0.0).half(), torch.randint(VOCABULARY, (5, 100))
        for kernel in kernels[: 3 - IS_STANDIN] if has_all else kernels[1:2]:
            with sdpa_kernel(kernel):
                graphopt.torch.export(
                    self.folder / "step.json", model, (x,), loss=lambda model, x: 1e3 * model(x)
                )
            gradients = []
            for passes in ("", "tile{values=arg0 axis=0 count=3}"):
                model.zero_grad()
                self.load(model, passes)[0](x)
                gradients.append(
                    torch.cat([parameter.grad.flatten().float() for parameter in model.parameters()])
                )
            ops = json.loads((self.folder / "small.json").read_text())["ops"]
            self.judge(f"{kernel.name} is tiled", sum("_attention" in op["op"] for op in ops) == 2 * 2 * 3)
            error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
            self.judge(
                f"tiles of {kernel.name}", bool(error < 4 * torch.finfo(torch.half).eps), needs_numbers=True
            )

    def dgc_without_waiting(self) -> None:
        model, x = self.small(self.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        self.export(model, x, optimizer)
        step = self.load(model, "dgc{min_elements=1000 rampup_step=2 sparsity=0.5,0.99}", optimizer)[0]
        step(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = [step(x) for _ in range(3)][-1]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        self.judge("a finite loss after dgc", bool(loss.isfinite()), needs_numbers=True)

    def peaks_and_times(self) -> None:
        """The step takes about 9 GiB, so it suits any card from a T4 up."""
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        with self.device:
            model, x = Decoder(8, 2048, 0.1).to(dtype), torch.randint(VOCABULARY, (6, 2048))
        self.export(model, x)
        seconds = {}
        for passes in (
            "",
            "fit{budget=50%}",
            "fit{budget=30%}",
            "recompute{every=1}",
            "recompute{every=1},offload",
        ):
            step, report = self.load(model, passes)
            plan = report["after"]
            seconds[passes], peak = _measure(step, model, x)
            print(
                f"{passes or 'no passes'}: peak {peak // MIB} MiB, planned {plan['peak_bytes'] // MIB}; "
                f"step {1e3 * seconds[passes]:.1f} ms, "
                f"modelled {1e3 * plan['seconds']:.1f} for {plan['hardware']}"
            )
            # Attention's backward pass has the largest scratch: a float32 copy of the queries, or a few.
            limit = plan["peak_bytes"] + 3 * 4 * x.numel() * 2048
            self.judge(f"peak after {passes}", peak <= limit)

        copying = _seconds_to_copy(int(plan["traffic_bytes"]["link"]) // 2, self.device)
        added = seconds["recompute{every=1},offload"] - seconds["recompute{every=1}"]
        print(f"offload: copies take {1e3 * copying:.1f} ms alone, and add {1e3 * added:.1f} ms to the step")
        self.judge("offload's copies overlap kernels", added < 0.75 * copying, needs_numbers=True)
        self._fit_a_smaller_card(model, x, 6 << 30)

    def one_line(self) -> None:
        """A step of about 9 GiB, with all but 5 GiB of the card taken by something else."""
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        with self.device:
            model, x = Decoder(8, 2048, 0.1).to(dtype), torch.randint(VOCABULARY, (6, 2048))
        optimizer = torch.optim.AdamW(model.parameters())
        torch.cuda.empty_cache()
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - (5 << 30), dtype=torch.uint8, device=self.device)

        def step() -> Tensor:
            optimizer.zero_grad()
            (loss := model(x)).backward()
            optimizer.step()
            return loss.detach()

        try:
            step()
            self.judge("the step runs out of memory in eager mode", False)
        except torch.OutOfMemoryError:
            self.passed += 1
        graphopt.torch.fit(model)
        losses = [step() for _ in range(3)]
        print(f"fit(model): {graphopt.torch.report(model).line()}; step {1e3 * _seconds(step):.1f} ms")
        self.judge("the loss falls after fit(model)", bool(losses[-1] < losses[0]), needs_numbers=True)
        del ballast

    def bits_of_one_line(self) -> None:
        model, x = self.small(self.device)
        results = []
        for each in (model, graphopt.torch.fit(copy.deepcopy(model), "70%", exact=True, quiet=True)):
            torch.manual_seed(1)
            for _ in range(2):
                each(x).backward()
            results.append(
                [torch.rand(4, device=self.device), *(parameter.grad for parameter in each.parameters())]
            )
        self.same_bits("bits of fit(model)", *results)

    def _fit_a_smaller_card(self, model: nn.Module, x: Tensor, size: int) -> None:
        step, report = self.load(model, f"fit{{device_memory={size}}}")
        counts = report["passes"][0]["counts"]
        torch.cuda.empty_cache()
        _measure(step, model, x)
        reserved = torch.cuda.max_memory_reserved()
        free, total = torch.cuda.mem_get_info()
        context = total - free - torch.cuda.memory_reserved()
        print(
            f"a card of {size // MIB} MiB: {reserved // MIB} MiB reserved, and {context // MIB} MiB "
            f"outside the allocator, where {counts['context_bytes'] // MIB} are allowed"
        )
        self.judge("device_memory fits the card", reserved + context <= size)


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _measure(step: Step, model: nn.Module, x: Tensor) -> tuple[float, int]:
    """A step's time and peak."""
    step(x)
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    return _seconds(lambda: (step(x), model.zero_grad())), torch.cuda.max_memory_allocated() - resident


def _seconds_to_copy(size: int, device: torch.device) -> float:
    """To the host and back."""
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    card = torch.empty(size, dtype=torch.uint8, device=device)
    return _seconds(lambda: (host.copy_(card, non_blocking=True), card.copy_(host, non_blocking=True)))


def main(device: str) -> int:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic algorithms require
    warnings.simplefilter("ignore")
    torch.backends.cuda.enable_cudnn_sdp(not IS_STANDIN)  # which has no cuDNN
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"the bridge, with torch {torch.__version__} on {name}")
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(device, Path(folder))
        torch.use_deterministic_algorithms(True)
        checks.attempt(checks.bits_with_dropout)
        checks.attempt(checks.bits_of_updates)
        checks.attempt(checks.bits_of_one_line)
        torch.use_deterministic_algorithms(False)
        if device == "cuda":
            checks.attempt(checks.micro_batches_through_attention)
            checks.attempt(checks.dgc_without_waiting)
            checks.attempt(checks.peaks_and_times)
            checks.attempt(checks.one_line)
    print(f"the bridge: {checks.passed} passed, {checks.failed} failed")
    return int(checks.failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
