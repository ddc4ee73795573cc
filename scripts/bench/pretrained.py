"""Fine-tune a pretrained language model with Trainer: eager, with its own checkpointing, and after
`fit(model)`.

    scripts/bench/run pretrained [MODEL] [--compile] [--steps N] [--runs N]

It runs on the CPU, for real, and trains on this project's manual. MODEL is a folder, or a name on the Hugging
Face Hub. The budget is a quarter of eager's measured peak. The three ways take turns in each run, and the
table has the medians of the runs. With --compile the last two have Trainer's `torch_compile=True`. The status
is 1 if the peak is higher, the losses are not eager's, or the saved checkpoint needs graphopt.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Run:
    peak: int
    seconds: float  # the median of the steps after the first
    first_seconds: float
    losses: list[float]


def assert_loads_without_graphopt(job: MeasuredTrainer, folder: str) -> None:
    job.save_model(folder)
    loaded = subprocess.run([sys.executable, "-c", LOAD, folder], check=True, capture_output=True, text=True)
    if float(loaded.stdout) != sum(each.double().sum().item() for each in job.model.parameters()):
        sys.exit("the saved checkpoint has other weights")


def train(name: str, steps: int, prepare: Callable[[Any], object], compiles: bool, folder: str) -> Run:
    torch.compiler.reset()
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
    settings |= {"use_cpu": True, "disable_tqdm": True, "torch_compile": compiles}
    job = MeasuredTrainer(
        model,
        hf.TrainingArguments(folder, report_to="none", save_strategy="no", **settings),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    job.remove_callback(hf.PrinterCallback)
    job.train()
    assert_loads_without_graphopt(job, folder)
    losses = [entry["loss"] for entry in job.state.log_history if "loss" in entry]
    return Run(max(job.peaks), statistics.median(job.seconds[1:]), job.seconds[0], losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    chosen = parser.parse_args()
    eager, checkpointed, fitted = list[Run](), list[Run](), list[Run]()
    ways: list[tuple[str, list[Run], Callable[[Any], object]]] = [
        ("eager", eager, lambda model: None),
        (
            "`gradient_checkpointing_enable()`",
            checkpointed,
            lambda model: model.gradient_checkpointing_enable(),
        ),
        ("`fit(model, budget)`", fitted, lambda model: graphopt.torch.fit(model, eager[0].peak // 4)),
    ]
    for _, runs, prepare in ways * chosen.runs:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(
                train(chosen.model, chosen.steps, prepare, chosen.compile and runs is not eager, folder)
            )

    print("| Run | Peak, MiB | Step | Added | By run | First step |\n" + "|---" * 6 + "|")
    for way, runs, _ in ways:
        added = [run.seconds / peer.seconds - 1 for run, peer in zip(runs, eager, strict=True)]
        print(
            f"| {way} | {max(run.peak for run in runs) / 2**20:,.0f} | "
            f"{statistics.median(run.seconds for run in runs):.1f} s | {statistics.median(added):.0%} | "
            f"{', '.join(f'{each:.0%}' for each in added)} | "
            f"{statistics.median(run.first_seconds for run in runs):.1f} s |"
        )
    pairs = (pair for run in fitted for pair in zip(run.losses, eager[0].losses, strict=True))
    error = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    print(f"\nThe losses differ from eager's by at most {error:.0e}. The checkpoint loads without graphopt.")
    sys.exit(int(any(run.peak > eager[0].peak // 4 for run in fitted) or error > 1e-4))


if __name__ == "__main__":
    main()
