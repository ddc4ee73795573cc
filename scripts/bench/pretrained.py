"""Fine-tune a pretrained language model with Trainer: eager, with its own checkpointing, and after
`fit(model)`.

    scripts/bench/run pretrained [MODEL] [--steps N]

It runs on the CPU, for real, and trains on this project's manual. MODEL is a folder, or a name on the Hugging
Face Hub. The budget is a quarter of eager's measured peak. The status is 1 if the peak is higher, the losses
are not eager's, or the saved checkpoint needs graphopt.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import graphopt.torch
from torch_memory import measured_peak

ROWS, LENGTH = 2, 768
LOAD = """
import sys, torch, transformers
sys.modules["graphopt"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(sum(parameter.double().sum().item() for parameter in model.parameters()))
"""


class MeasuredTrainer(hf.Trainer):
    """Measures each forward and backward pass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.peaks: list[int] = []
        self.seconds: list[float] = []

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step, losses, start = super().training_step, [], time.perf_counter()
        self.peaks.append(measured_peak(lambda: losses.append(step(*args, **kwargs))))
        self.seconds.append(time.perf_counter() - start)
        return losses[0]


def train(
    name: str, steps: int, prepare: Callable[[Any], object], folder: str
) -> tuple[MeasuredTrainer, list[float]]:
    text = "".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md")))
    ids = hf.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = torch.tensor(ids[: steps * ROWS * LENGTH]).view(-1, LENGTH)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prepare(model)
    settings = {
        "per_device_train_batch_size": ROWS,
        "max_steps": steps,
        "learning_rate": 1e-4,
        "logging_steps": 1,
    }
    settings |= {"use_cpu": True, "disable_tqdm": True}
    job = MeasuredTrainer(
        model,
        hf.TrainingArguments(folder, report_to="none", save_strategy="no", **settings),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    job.remove_callback(hf.PrinterCallback)
    job.train()
    return job, [entry["loss"] for entry in job.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    chosen = parser.parse_args()
    budget, eager_seconds, eager_losses = 0, 0.0, list[float]()
    ways: dict[str, Callable[[Any], object]] = {
        "eager": lambda model: None,
        "`gradient_checkpointing_enable()`": lambda model: model.gradient_checkpointing_enable(),
        "`fit(model, budget)`": lambda model: graphopt.torch.fit(model, budget),
    }
    print("| Run | Peak, MiB | Step | Added | First step | Losses |\n" + "|---" * 6 + "|")
    for way, prepare in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            job, losses = train(chosen.model, chosen.steps, prepare, folder)
            peak, seconds = max(job.peaks), statistics.median(job.seconds[1:])
            if way == "eager":
                budget, eager_seconds, eager_losses = peak // 4, seconds, losses
            print(
                f"| {way} | {peak / 2**20:,.0f} | {seconds:.1f} s | {seconds / eager_seconds - 1:.0%} | "
                f"{job.seconds[0]:.1f} s | {losses[0]:.5f} to {losses[-1]:.5f} |",
                flush=True,
            )
            if way.startswith("`fit"):
                job.save_model(folder)
                loaded = subprocess.run(
                    [sys.executable, "-c", LOAD, folder], check=True, capture_output=True, text=True
                )
                is_saved = float(loaded.stdout) == sum(
                    each.double().sum().item() for each in job.model.parameters()
                )
    error = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, eager_losses, strict=True))
    print(
        f"\nThe losses differ from eager's by at most {error:.0e}. The checkpoint loads without graphopt: "
        f"{is_saved}."
    )
    sys.exit(int(peak > budget or error > 1e-4 or not is_saved))


if __name__ == "__main__":
    main()
