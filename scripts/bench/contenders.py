"""Three narrow models, and the ways in which PyTorch's users make them fit or run faster.

A CPU does far fewer FLOPs for each byte that it moves than a GPU. So only a narrow model spends as much of
its time outside matrix products as a real one does on a GPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gpu_check.by_hand import compiled_chunked_loss

Loss = Callable[[], Tensor]
_NARROW = {
    "num_hidden_layers": 6,
    "hidden_size": 96,
    "intermediate_size": 320,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


@dataclass(frozen=True)
class Job:
    model: Any
    inputs: Tensor
    labels: Tensor | None = None  # a language model's are its tokens

    def loss(self, model: Any = None) -> Tensor:
        model = self.model if model is None else model
        if self.labels is None:
            return model(input_ids=self.inputs, labels=self.inputs).loss
        return F.cross_entropy(model(self.inputs), self.labels)

    def checkpoint_blocks(self) -> None:
        for block in self.model.model.layers if self.labels is None else self.model.blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def language_model(kind: str, batch: tuple[int, int], **size: Any) -> Job:
    import transformers as hf

    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = hf.AutoConfig.for_model(kind, use_cache=False, **tokens, **size)
    return Job(hf.AutoModelForCausalLM.from_config(config).train(), torch.randint(config.vocab_size, batch))


def _llama_with_lora() -> Job:
    import peft

    job = language_model("llama", (32, 128), vocab_size=1024, **_NARROW)
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    peft.inject_adapter_in_model(adapters, job.model)
    return job


def _vit() -> Job:
    import timm

    size: dict[str, Any] = {"img_size": 64, "patch_size": 8, "embed_dim": 96, "depth": 6, "num_classes": 100}
    return Job(
        timm.create_model("vit_tiny_patch16_224", **size),
        torch.randn(64, 3, 64, 64),
        torch.randint(100, (64,)),
    )


MODELS: dict[str, Callable[[], Job]] = {
    "qwen3": lambda: language_model("qwen3", (32, 128), vocab_size=8192, tie_word_embeddings=True, **_NARROW),
    "llama-lora": _llama_with_lora,
    "vit": _vit,
}


def new_job(name: str) -> Job:
    """With the same weights and batch each time."""
    torch.manual_seed(0)
    return MODELS[name]()


def _checkpointed(job: Job) -> Loss:
    job.checkpoint_blocks()
    return job.loss


def _compiled(job: Job) -> Loss:
    return functools.partial(job.loss, torch.compile(job.model, dynamic=False))


def _both(job: Job) -> Loss:
    job.checkpoint_blocks()
    return _compiled(job)


def _chunked(job: Job) -> Loss:
    job.checkpoint_blocks()
    return functools.partial(compiled_chunked_loss(job.model), job.inputs)


PEERS: dict[str, Callable[[Job], Loss]] = {
    "eager": lambda job: job.loss,
    "checkpointing": _checkpointed,
    "torch.compile": _compiled,
    "both": _both,
    "both, and a chunked loss": _chunked,
}
