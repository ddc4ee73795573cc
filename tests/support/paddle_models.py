"""The models in testdata, whose training programs scripts/generate/paddle_programs.py writes.

Only the programs are kept. Tests make the same models again for their weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn
from paddle.static import InputSpec

import graphopt.paddle


@dataclass
class Model:
    layer: nn.Layer
    optimizer: paddle.optimizer.Optimizer
    x: InputSpec
    y: InputSpec
    classes: int

    def save(self, prefix: Path, **options: Any) -> Path:
        loss = nn.functional.cross_entropy
        return graphopt.paddle.save(prefix, self.layer, loss, self.optimizer, [self.x], [self.y], **options)

    def batch(self, step: int) -> dict[str, NDArray[Any]]:
        random = np.random.default_rng(step)
        labels = random.integers(self.classes, size=self.y.shape)
        if self.x.dtype == paddle.int64:
            return {"x": random.integers(self.classes, size=self.x.shape), "y": labels}
        return {"x": random.standard_normal(self.x.shape, dtype=np.float32), "y": labels}


def momentum(layer: nn.Layer) -> paddle.optimizer.Optimizer:
    return paddle.optimizer.Momentum(0.02, 0.9, parameters=layer.parameters(), weight_decay=1e-4)


class Dense(nn.Layer):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.gelu(self.linear(x))


def mlp() -> Model:
    layer = nn.Sequential(Dense(784, 256), *(Dense(256, 256) for _ in range(7)), nn.Linear(256, 10))
    return Model(
        layer, momentum(layer), InputSpec([2048, 784], name="x"), InputSpec([2048], "int64", "y"), 10
    )


def resnet() -> Model:
    layer = paddle.vision.models.resnet18(num_classes=10)
    return Model(
        layer, momentum(layer), InputSpec([16, 3, 128, 128], name="x"), InputSpec([16], "int64", "y"), 10
    )


class Transformer(nn.Layer):
    def __init__(self, tokens: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.position = self.create_parameter([length, width])
        block = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", normalize_before=True)
        self.encoder = nn.TransformerEncoder(block, depth, nn.LayerNorm(width))
        self.head = nn.Linear(width, tokens)

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.encoder(self.embedding(tokens) + self.position))


def transformer(
    batch: int = 8, length: int = 128, width: int = 128, depth: int = 12, words: int = 512
) -> Model:
    layer = Transformer(words, length, width, depth)
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=layer.parameters(), weight_decay=0.01)
    return Model(
        layer,
        optimizer,
        InputSpec([batch, length], "int64", "x"),
        InputSpec([batch, length], "int64", "y"),
        words,
    )


MODELS: dict[str, Callable[[], Model]] = {"mlp": mlp, "resnet": resnet, "transformer": transformer}


def build(make: Callable[[], Model]) -> Model:
    """With the same names and weights in any process."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        return make()
