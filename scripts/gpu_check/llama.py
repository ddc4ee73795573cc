"""The headline: a stock Llama's forward and backward pass, by each way of saving memory.

Every check measures eager mode too, in its own process, and gives its figures as ratios to eager's.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import transformers as hf
from torch import Tensor

import graphopt.torch
from gpu_check.by_hand import compiled_chunked_loss
from gpu_check.devices import (
    GIB,
    MIB,
    fill_gpu,
    half_precision,
    need_gpu,
    peak_of,
    runs_out_of_memory,
    seconds_of,
)
from gpu_check.findings import IS_STANDIN, expect, expect_of_numbers, figure


@dataclass(frozen=True)
class Size:
    name: str
    layers: int
    width: int
    mlp: int
    heads: int
    key_heads: int
    vocabulary: int
    batch: tuple[int, int]


LARGE = Size("Llama 3.2 1B's shape", 16, 2048, 8192, 32, 8, 128256, (4, 4096))
SMALL = Size("SmolLM2-135M's shape", 30, 576, 1536, 9, 3, 49152, (3, 2048))
REHEARSAL = Size("a toy Llama", 4, 64, 256, 4, 2, 1024, (4, 128))


def _size_for(device: str) -> Size:
    if device == "cpu":
        return REHEARSAL
    return LARGE if torch.cuda.mem_get_info()[1] >= 75 * GIB else SMALL


def stock_llama(size: Size, device: str) -> tuple[Any, Tensor]:
    """With random weights, and a batch."""
    if IS_STANDIN:  # it cannot compute that the sequences are not packed, and would build a mask
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None).start()
    config = hf.LlamaConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=size.mlp,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_heads,
        vocab_size=size.vocabulary,
        max_position_embeddings=size.batch[1],
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=half_precision(device)).train()
        return model, torch.randint(size.vocabulary, size.batch)


class Job:
    """A model with random weights, a batch, and eager mode's figures and gradients."""

    def __init__(self, device: str) -> None:
        self.device, self.size = device, _size_for(device)
        self.model, self.tokens = stock_llama(self.size, device)
        self.loss: Callable[[Tensor], Any] = lambda tokens: self.model(input_ids=tokens, labels=tokens).loss
        self._in_float32 = self._gradients_in_float32()
        self.step()
        self.eager_seconds, self.eager_peak = seconds_of(self.step, device), self.peak()
        self._in_eager_mode = self._gradients(self.model)

    def step(self) -> None:
        self.model.zero_grad()
        self.loss(self.tokens).backward()

    def peak(self) -> int:
        """With the gradients."""
        self.model.zero_grad()
        return peak_of(self.step, self.device)

    def measure(self, budget: int | None = None) -> None:
        """Gives the figures of the model as it is now, and holds its gradients to eager's."""
        first = seconds_of(self.step, self.device, runs=1)
        self.step()
        seconds, peak = seconds_of(self.step, self.device), self.peak()
        figure(
            f"step {1e3 * seconds:.1f} ms ({seconds / self.eager_seconds:.2f} of eager's), "
            f"peak {peak // MIB} MiB ({peak / self.eager_peak:.2f}), first step {first:.1f} s"
        )
        if budget is not None:
            expect(f"a peak within {budget // MIB} MiB", peak <= budget)
        self._judge_gradients()

    @staticmethod
    def _gradients(model: Any) -> dict[str, Tensor]:
        """On the host, where they take nothing from the step."""
        return {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}

    def _gradients_in_float32(self) -> dict[str, Tensor]:
        twin = copy.deepcopy(self.model).float()
        twin.gradient_checkpointing_enable()
        for row in self.tokens.split(1):
            (twin(input_ids=row, labels=row).loss / len(self.tokens)).backward()
        return self._gradients(twin)

    def _judge_gradients(self) -> None:
        """Half precision rounds too much for a fixed tolerance. So each gradient may be twice as far from
        float32's as eager mode's is.
        """
        from_eager, from_float32 = {}, {}
        for name, parameter in self.model.named_parameters():
            got = parameter.grad.float()
            eager, exact = (each[name].to(self.device) for each in (self._in_eager_mode, self._in_float32))
            from_eager[name] = (got - eager).norm() / exact.norm()
            from_float32[name] = (got - exact).norm() / (eager - exact).norm()
        wrong = [name for name, ratio in from_float32.items() if not ratio <= 2]
        expect_of_numbers(f"eager mode's gradients, but {len(wrong)} differ: {', '.join(wrong)}", not wrong)
        difference, ratio = (torch.stack(list(each.values())).max() for each in (from_eager, from_float32))
        if not IS_STANDIN:
            figure(f"gradients within {difference:.1e} of eager's, with at most {ratio:.2f} times its error")


def llama_eager(device: str) -> None:
    job = Job(device)
    rows, length = job.size.batch
    figure(f"{job.size.name}, {rows} x {length} tokens, {job.model.dtype}, transformers {hf.__version__}")
    figure(f"step {1e3 * job.eager_seconds:.1f} ms, peak {job.eager_peak // MIB} MiB")


def llama_checkpointing(device: str) -> None:
    job = Job(device)
    job.model.gradient_checkpointing_enable()
    job.measure()


def llama_compiled_checkpointing(device: str) -> None:
    job = Job(device)
    job.model.gradient_checkpointing_enable()
    job.model.compile()
    job.measure()


def llama_compiled(device: str) -> None:
    job = Job(device)
    job.model.compile()
    job.measure()


def llama_compiled_chunked_loss(device: str) -> None:
    job = Job(device)
    job.model.gradient_checkpointing_enable()
    job.loss = compiled_chunked_loss(job.model)
    job.measure()


def _measure_fitted(job: Job, budget: int | None, *, compile: bool = False) -> None:
    graphopt.torch.fit(job.model, budget, compile=compile)
    job.measure(budget)
    figure(f"planned {graphopt.torch.report(job.model).line()}")
    if compile:
        figure(
            "; ".join(
                note
                for note in graphopt.torch.report(job.model).notes
                if re.search("Inductor|op by op", note)
            )
        )


def llama_fit_out_of_memory(device: str) -> None:
    """No budget is given, and the GPU has room for a third of eager's peak."""
    need_gpu(device)
    job = Job(device)
    job.model.zero_grad()
    _ballast = fill_gpu(leaving=job.eager_peak // 3)
    expect("eager mode to run out of memory", runs_out_of_memory(job.step))
    _measure_fitted(job, None)


def llama_fit_in_a_quarter(device: str) -> None:
    job = Job(device)
    _measure_fitted(job, job.eager_peak // 4)


def llama_fit_compiled(device: str, percent: str) -> None:
    job = Job(device)
    _measure_fitted(job, job.eager_peak * int(percent) // 100, compile=True)


def llama_fit_at_checkpointings_peak(device: str) -> None:
    job = Job(device)
    job.model.gradient_checkpointing_enable()
    budget = job.peak()
    job.model.gradient_checkpointing_disable()
    job.model.disable_input_require_grads()
    _measure_fitted(job, budget)
