"""A language model with a large vocabulary, tiled and really run on the CPU: predicted and measured peaks.

scripts/bench/run tiled_peaks torch|paddle
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

MIB = 2**20
PIPELINES = ("", "fit{budget=20% tile}")


def print_row(passes: str, report: dict[str, Any], measured: int, losses: list[float]) -> None:
    cells = [
        f"`{passes}`" if passes else "none",
        f"{report['after']['peak_bytes'] / MIB:.0f}",
        f"{measured / MIB:.0f}",
    ]
    print(f"| {' | '.join(cells)} | {losses[0]:.6f} to {losses[-1]:.6f} |", flush=True)


def in_torch() -> None:
    import torch

    import torch_models
    from torch_memory import measured_peak

    for passes in PIPELINES:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, make_batch = torch_models.llama(2, 128, 512, words=50_000, length=512, dropout=0.0)
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.5), make_batch()
        reports: list[dict[str, Any]] = []
        forward = torch.compile(
            model, backend="graphopt", options={"passes": passes, "report": reports.append}
        )
        losses: list[float] = []

        def step(forward: Any = forward, batch: Any = batch, losses: list[float] = losses) -> None:
            loss = forward(**batch)
            loss.backward()
            losses.append(loss.item())

        for _ in range(5):
            optimizer.zero_grad()
            peak = measured_peak(step)
            optimizer.step()
        print_row(passes, reports[0], peak, losses)


def in_paddle() -> None:
    import paddle

    import graphopt.paddle
    import paddle_models
    from paddle_memory import working_peaks

    model = paddle_models.build(lambda: paddle_models.transformer(4, 512, 128, 2, words=50_000))
    with tempfile.TemporaryDirectory() as folder:
        prefix, rewritten = Path(folder, "model"), Path(folder, "rewritten.json")
        original, batch = model.save(prefix), model.batch(0)
        for passes in PIPELINES:
            report = graphopt.rewrite(original, rewritten, passes)
            trainer = graphopt.paddle.load(rewritten, prefix)
            paddle.seed(1)
            losses = [float(trainer.step(batch)["loss"]) for _ in range(5)]
            print_row(passes, report, sorted(working_peaks(trainer, batch))[1], losses)


if __name__ == "__main__":
    if sys.argv[1:] not in (["torch"], ["paddle"]):
        sys.exit(__doc__)
    print("| Passes | Predicted MiB | Measured MiB | Loss over five steps |\n|---|---|---|---|")
    (in_torch if sys.argv[1] == "torch" else in_paddle)()
