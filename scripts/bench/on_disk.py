"""Fine-tune a pretrained language model in full with Trainer, with its weights, gradients and state on disk.

    scripts/bench/run on_disk [MODEL] [--folder FOLDER]

It runs on the CPU, for real, with AdamW, clipping and accumulation. Each way has a process of its own. The
status is 1 if `fit` holds more than a quarter of what the weights, gradients and state take, if the losses
are not eager's, also after resuming, or if the checkpoint needs graphopt.
"""

import argparse
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import graphopt.torch
from torch_memory import measured_peak

LENGTH, BATCHES, STEPS = 256, 2, 5
LOAD = """
import sys, torch, transformers
sys.modules["graphopt"] = None
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.load(sys.argv[1] + "/optimizer.pt")
"""


@dataclass
class Run:
    total: int = 0  # bytes of weights, gradients and state
    allocator_peak: int = 0
    process_peak: int = 0
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


class Meter(hf.TrainerCallback):
    """Of the steps before the checkpoint, as saving maps the files' pages into the process."""

    def __init__(self, run: Run) -> None:
        self._run, self._start = run, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._start = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step < STEPS:
            self._run.seconds.append(time.perf_counter() - self._start)
            peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
            self._run.process_peak = max(self._run.process_peak, 1024 * int(peak))


def train(name: str, folder: str, way: str) -> Run:
    text = "".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md")))
    ids = hf.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = torch.tensor(ids[: STEPS * BATCHES * LENGTH]).view(-1, LENGTH)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    run = Run(total=4 * sum(each.nbytes for each in model.parameters()))
    if way != "eager":
        graphopt.torch.fit(model, device_memory=run.total // 4, disk=folder)
    settings = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=BATCHES,
        max_steps=STEPS,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="steps" if way == "streamed" else "no",
        save_steps=STEPS - 1,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    job = hf.Trainer(model, settings, train_dataset=data, callbacks=[Meter(run)])
    job.remove_callback(hf.PrinterCallback)
    resident = sum(each.nbytes for each in model.parameters() if type(each) is torch.nn.Parameter)
    checkpoint = f"{folder}/checkpoint-{STEPS - 1}" if way == "resumed" else None
    run.allocator_peak = resident + measured_peak(lambda: job.train(checkpoint))
    run.losses = [entry["loss"] for entry in job.state.log_history if "loss" in entry]
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", help="on the disk to use")
    chosen, runs = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(dir=chosen.folder) as folder:
        for way in ("eager", "streamed", "resumed"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs[way] = pool.submit(train, chosen.model, folder, way).result()
        subprocess.run([sys.executable, "-c", LOAD, f"{folder}/checkpoint-{STEPS - 1}"], check=True)
    eager, streamed, resumed = runs.values()
    print(f"Weights, gradients and state take {eager.total / 2**20:,.0f} MiB.\n")
    print(
        "| Run | Allocator's peak, MiB | Process's peak, MiB | Median step | First step |\n"
        + "|---" * 5
        + "|"
    )
    for way, run in (("eager", eager), ("`fit(model, device_memory=, disk=)`", streamed)):
        print(
            f"| {way} | {run.allocator_peak / 2**20:,.0f} | {run.process_peak / 2**20:,.0f} | "
            f"{statistics.median(run.seconds[1:]):.1f} s | {run.seconds[0]:.1f} s |"
        )
    pairs = (pair for run in (streamed, resumed) for pair in zip(run.losses, eager.losses, strict=True))
    error = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    print(f"\nThe losses differ from eager's by at most {error:.0e}, also after resuming.")
    sys.exit(int(streamed.allocator_peak > eager.total // 4 or error > 1e-4))


if __name__ == "__main__":
    main()
