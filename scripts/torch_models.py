"""Models from transformers with random weights, tiny for tests and at full size for benchmarks."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

Batch = dict[str, Tensor]
Recipe = tuple[nn.Module, Callable[[], Batch]]


class Loss(nn.Module):
    """Returns the loss alone, so that the logits can be freed."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, **batch: Tensor) -> Any:
        return self.net(**batch).loss


def _language(net: Any, rows: int, length: int) -> Recipe:
    def batch() -> Batch:
        tokens = torch.randint(net.config.vocab_size, (2, rows, length))
        return {"input_ids": tokens[0].clone(), "labels": tokens[1].clone()}

    return Loss(net).train(), batch


def gpt2(rows: int = 4, length: int = 64, layers: int = 3) -> Recipe:
    config = hf.GPT2Config(n_layer=layers, n_embd=32, n_head=4, vocab_size=128, n_positions=length, bos_token_id=0, eos_token_id=0, use_cache=False)
    net = hf.GPT2LMHeadModel(config)
    net.loss_type = "ForCausalLM"  # left unset, it logs a warning, which cannot be traced
    return _language(net, rows, length)


def bert() -> Recipe:
    config = hf.BertConfig(num_hidden_layers=2, hidden_size=32, num_attention_heads=4, intermediate_size=64, vocab_size=128, max_position_embeddings=64, use_cache=False)
    return _language(hf.BertForMaskedLM(config), 4, 64)


def llama(layers: int = 2, width: int = 32, hidden: int = 96, heads: int = 4, words: int = 128, rows: int = 4, length: int = 64, dropout: float = 0.1) -> Recipe:
    config = hf.LlamaConfig(num_hidden_layers=layers, hidden_size=width, intermediate_size=hidden, num_attention_heads=heads, vocab_size=words, attention_dropout=dropout, use_cache=False)
    return _language(hf.LlamaForCausalLM(config), rows, length)


def llama_80() -> Recipe:
    """The shape of Llama-65B: for fake tensors only."""
    return llama(80, 8192, 22016, 64, 32000, 8, 4096, 0.0)


def resnet() -> Recipe:
    config = hf.ResNetConfig(depths=[2, 2], hidden_sizes=[32, 64], embedding_size=16, num_labels=10)
    net = hf.ResNetForImageClassification(config)
    return Loss(net).train(), lambda: {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(10, (8,))}


TINY: dict[str, Callable[[], Recipe]] = {"gpt2": gpt2, "bert": bert, "resnet": resnet, "llama": llama}
