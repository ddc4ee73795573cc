"""How much of a planned peak survives Inductor, by the CPU allocator's own record of one step.

.venv/bin/python scripts/torch_inductor.py
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import graphopt.torch
from torch_models import Recipe, gpt2, llama, resnet


def measured_peak(work: Callable[[], object]) -> int:
    """The most that the CPU allocator holds beyond its start, by PyTorch's profiler."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def peak_of_step(recipe: Recipe, **settings: Any) -> str:
    model, make_batch = recipe
    batch = make_batch()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, **settings)
    for _ in range(2):
        compiled(**batch).backward()
        model.zero_grad()
    return f"{measured_peak(lambda: compiled(**batch).backward()) / 2**20:.1f}"


def main() -> None:
    print("| Model | Inductor alone | Passes | Planned | Measured |\n" + "|---" * 5 + "|")
    for name, recipe in [
        ("gpt2", gpt2(8, 256, 4)),
        ("llama", llama(4, 64, 192, 4, 256, 8, 256, 0.0)),
        ("resnet", resnet()),
    ]:
        alone = peak_of_step(recipe)
        for passes in ("auto-recompute", "fit{budget=50%}"):
            reports: list[dict[str, Any]] = []
            partitioner = graphopt.torch.Partitioner(passes, report=reports.append)
            measured = peak_of_step(recipe, options={"custom_partitioner_fn": partitioner})
            planned = reports[-1]["after"]["peak_bytes"] / 2**20
            print(f"| {name} | {alone} | `{passes}` | {planned:.1f} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
