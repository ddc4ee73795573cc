"""Whole steps of models that are larger than their GPU, beside FSDP2's offloading. All times are simulated.

scripts/bench/run streaming [JOB ...]
"""

import argparse
import ctypes
import functools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from peft import LoraConfig, inject_adapter_in_model

import graphopt.torch
from gpu_check.streaming import trainer, under_fsdp2
from simulated_clock import Clock, host_seconds, standin
from workloads import as_on_real_data

GIB = 2**30
CONTEXT = GIB  # of the GPU, which the stand-in does not take itself
WARM_UP, TIMED = 2, 2
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)


@dataclass(frozen=True)
class Job:
    batch: tuple[int, int]
    gpu_gib: int
    kind: str = "llama"
    sizes: tuple[int, ...] = (32, 4096, 14336, 32, 8)
    vocabulary: int = 128256
    has_lora: bool = False
    is_mixed: bool = False  # float32 under autocast, with a tied head

    def build(self) -> Any:
        sizes = dict(zip(SIZES, self.sizes, strict=True))
        config = hf.AutoConfig.for_model(
            self.kind, vocab_size=self.vocabulary, tie_word_embeddings=self.is_mixed, use_cache=False, **sizes
        )
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32 if self.is_mixed else torch.bfloat16
            )
            if self.has_lora:
                inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), model)
        return model.train()


JOBS = {
    "llama-8b-lora": Job((1, 4096), 12, has_lora=True),
    "qwen-1.5b-full": Job((4, 4096), 16, "qwen2", (28, 1536, 8960, 12, 2), 151936, is_mixed=True),
    "llama-8b-full": Job((4, 4096), 24),
    "llama-8b-million": Job((1, 2**20), 80),
}


def measure(job: Job, way: str) -> tuple[float, float]:
    """A step's seconds, and the pinned GiB."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # an RTX 4090 takes flash attention
    capacity = 2**45 if way == "unlimited" else job.gpu_gib * GIB - CONTEXT
    ctypes.c_size_t.in_dll(standin, "standin_capacity").value = capacity
    with as_on_real_data(), Clock():
        model = job.build().to_empty(device="cuda" if way == "unlimited" else "cpu")
        model.tie_weights()
        tokens = torch.zeros(job.batch, dtype=torch.long, device="cuda")
        if way == "graphopt":
            graphopt.torch.fit(
                model, device="cuda", host_memory="512GiB", flags=["--hardware=rtx4090"], quiet=True
            )
        own = (
            under_fsdp2(model, tokens)
            if way == "fsdp2"
            else lambda: model(input_ids=tokens, labels=tokens).loss
        )
        step, ends = trainer(model, torch.autocast("cuda", torch.bfloat16, job.is_mixed)(own)), []
        for _ in range(WARM_UP + TIMED):
            step()
            torch.cuda.synchronize()
            ends.append(host_seconds.value)
    pinned = ctypes.c_size_t.in_dll(standin, "standin_pinned_bytes").value
    return (ends[-1] - ends[WARM_UP - 1]) / TIMED, pinned / GIB


def in_new_process(job: Job, way: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(functools.partial(measure, job, way)).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=list(JOBS)[:3], help=", ".join(JOBS))
    print("| Job | Tokens | GPU, GiB | No limit | FSDP2 | graphopt | Pinned, GiB |\n" + "|---" * 7 + "|")
    ratios = []
    for name in parser.parse_args().jobs:
        job = JOBS[name]
        unlimited, (ours, pinned) = in_new_process(job, "unlimited")[0], in_new_process(job, "graphopt")
        try:
            peer = f"{in_new_process(job, 'fsdp2')[0] / unlimited:.2f}"
        except torch.OutOfMemoryError:
            peer = "out of memory"
        ratios.append(ours / unlimited)
        cells = [name, f"{job.batch[0] * job.batch[1]:,}", job.gpu_gib, f"{unlimited:,.2f} s", peer]
        print("|", *(f"{cell} |" for cell in (*cells, f"{ratios[-1]:.2f}", f"{pinned:.0f}")), flush=True)
    print(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    main()
