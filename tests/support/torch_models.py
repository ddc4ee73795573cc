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
    config = hf.GPT2Config(
        n_layer=layers,
        n_embd=32,
        n_head=4,
        vocab_size=128,
        n_positions=length,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    net = hf.GPT2LMHeadModel(config)
    net.loss_type = "ForCausalLM"  # left unset, it logs a warning, which cannot be traced
    return _language(net, rows, length)


def bert() -> Recipe:
    config = hf.BertConfig(
        num_hidden_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        intermediate_size=64,
        vocab_size=128,
        max_position_embeddings=64,
        use_cache=False,
    )
    return _language(hf.BertForMaskedLM(config), 4, 64)


def llama(
    layers: int = 2,
    width: int = 32,
    hidden: int = 96,
    heads: int = 4,
    words: int = 128,
    rows: int = 4,
    length: int = 64,
    dropout: float = 0.1,
) -> Recipe:
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        vocab_size=words,
        attention_dropout=dropout,
        use_cache=False,
    )
    return _language(hf.LlamaForCausalLM(config), rows, length)


def llama_80() -> Recipe:
    """The shape of Llama-65B: for fake tensors only."""
    return llama(80, 8192, 22016, 64, 32000, 8, 4096, 0.0)


def resnet() -> Recipe:
    config = hf.ResNetConfig(depths=[2, 2], hidden_sizes=[32, 64], embedding_size=16, num_labels=10)
    net = hf.ResNetForImageClassification(config)
    return Loss(net).train(), lambda: {
        "pixel_values": torch.randn(8, 3, 64, 64),
        "labels": torch.randint(10, (8,)),
    }


TINY: dict[str, Callable[[], Recipe]] = {"gpt2": gpt2, "bert": bert, "resnet": resnet, "llama": llama}


def t5(layers: int = 2, width: int = 32, rows: int = 4, length: int = 32) -> Recipe:
    """An encoder-decoder."""
    config = hf.T5Config(
        num_layers=layers,
        d_model=width,
        d_ff=4 * width,
        d_kv=width // 8,
        vocab_size=4 * width,
        use_cache=False,
        decoder_start_token_id=0,
    )
    net = hf.T5ForConditionalGeneration(config)
    _, batch = _language(net, rows, length)

    def with_decoder_input() -> Batch:
        return batch() | {"decoder_input_ids": batch()["labels"]}

    return Loss(net).train(), with_decoder_input


def _convolution(inputs: int, outputs: int, kernel: int = 3) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding="same"), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class _UNet(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.stem = _convolution(3, width)
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), _convolution(w, 2 * w), _convolution(2 * w, 2 * w))
            for w in widths[:-1]
        )
        self.up = nn.ModuleList(
            nn.Sequential(_convolution(3 * w, w), _convolution(w, w)) for w in reversed(widths[:-1])
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for block in self.down:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x.square().mean()


def unet(depth: int = 2, width: int = 4, rows: int = 2, side: int = 32) -> Recipe:
    """Long skips."""
    return _UNet(depth, width), lambda: {"x": torch.randn(rows, 3, side, side)}


class _DenseNet(nn.Module):
    def __init__(self, layers: int, growth: int) -> None:
        super().__init__()
        widths = range(3, 3 + layers * growth, growth)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(w),
                nn.ReLU(),
                _convolution(w, 4 * growth, 1),
                nn.Conv2d(4 * growth, growth, 3, padding=1),
            )
            for w in widths
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1).square().mean()


def densenet(layers: int = 6, growth: int = 4, rows: int = 2, side: int = 16) -> Recipe:
    """Every layer reads all before it."""
    return _DenseNet(layers, growth), lambda: {"x": torch.randn(rows, 3, side, side)}


class _Recurrence(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cells = nn.ModuleList(nn.Linear(2 * width, 4 * width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        states = [(torch.zeros_like(x[0]), torch.zeros_like(x[0])) for _ in self.cells]
        loss = x.new_zeros(())
        for h in x:
            for i, cell in enumerate(self.cells):
                let_in, keep, let_out, news = cell(torch.cat([h, states[i][0]], 1)).chunk(4, 1)
                memory = keep.sigmoid() * states[i][1] + let_in.sigmoid() * news.tanh()
                h = let_out.sigmoid() * memory.tanh()
                states[i] = (h, memory)
            loss = loss + h.square().mean()
        return loss


def lstm(steps: int = 8, width: int = 8, rows: int = 128) -> Recipe:
    """Two layers, unrolled in time."""
    return _Recurrence(width), lambda: {"x": torch.randn(steps, rows, width)}


OTHER_SHAPES: dict[str, Callable[..., Recipe]] = {"t5": t5, "unet": unet, "densenet": densenet, "lstm": lstm}
