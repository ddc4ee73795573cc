"""How much of a planned peak survives Inductor, by the CPU allocator's own record of one step."""

from typing import Any

import torch

import graphopt.torch
from torch_memory import measured_peak
from torch_models import Recipe, gpt2, llama, resnet

PIPELINES = ("auto-recompute", "fit{budget=50%}")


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
    print(
        f"| Model | Inductor alone |{''.join(f' `{passes}`: planned | measured |' for passes in PIPELINES)}"
    )
    print("|---" * (2 + 2 * len(PIPELINES)) + "|")
    for name, recipe in [
        ("gpt2", gpt2(8, 256, 4)),
        ("llama", llama(4, 64, 192, 4, 256, 8, 256, 0.0)),
        ("resnet", resnet()),
    ]:
        cells = [name, peak_of_step(recipe)]
        for passes in PIPELINES:
            reports: list[dict[str, Any]] = []
            partitioner = graphopt.torch.Partitioner(passes, report=reports.append)
            measured = peak_of_step(recipe, options={"custom_partitioner_fn": partitioner})
            planned = reports[-1]["after"]["peak_bytes"] / 2**20
            cells += [f"{planned:.1f}", measured]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
