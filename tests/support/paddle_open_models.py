"""Paddle models of different kinds, saved with an open batch and length."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn
from paddle.nn import functional as fn
from paddle.static import InputSpec

import graphopt.paddle
from paddle_zoo import UNet


class Around(nn.Layer):
    def __init__(self, function: Callable[..., Tensor], *layers: nn.Layer) -> None:
        super().__init__()
        self.function, self.parts = function, nn.LayerList(layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def by_bmm(x: Tensor, *projections: nn.Layer) -> Tensor:
    rows, length = paddle.shape(x)[0], paddle.shape(x)[1]
    for project in projections:
        heads = (
            project(x).reshape([rows, length, 2, 48]).transpose([0, 2, 1, 3]).reshape([rows * 2, length, 48])
        )
        q, k, v = heads.split(3, -1)
        mixed = paddle.bmm(fn.softmax(paddle.bmm(q, k.transpose([0, 2, 1]))), v)
        x = x + mixed.reshape([rows, 2, length, 16]).transpose([0, 2, 1, 3]).flatten(2)
    return x


def by_einsum(x: Tensor, *projections: nn.Layer) -> Tensor:
    for project in projections:
        q, k, v = project(x).reshape([0, 0, 2, 48]).split(3, -1)
        weights = fn.softmax(paddle.einsum("bihd,bjhd->bhij", q, k))
        x = x + paddle.einsum("bhij,bjhd->bihd", weights, v).flatten(2)
    return x


def causal(x: Tensor, places: nn.Layer, *layers: nn.Layer) -> Tensor:
    length = paddle.shape(x)[1]
    x, mask = x + places(paddle.arange(length)), paddle.triu(paddle.full([length, length], -1e4), 1)
    for layer in layers:
        x = layer(x, mask)
    return x[:, :-1]


def by_experts(x: Tensor, *experts: nn.Layer) -> Tensor:
    """Every row passes the mask, as the bound assumes."""
    rows = x.reshape([-1, 32])
    return sum(expert(rows[rows[:, 0] > -1e3]).tanh().sum(0) for expert in experts)


def looped(x: Tensor, cell: nn.Layer) -> Tensor:
    def turn(i: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return i + 1, paddle.tanh(cell(h))

    start = [paddle.zeros([], "int64"), cell(x)]
    return paddle.static.nn.while_loop(lambda i, _: i < paddle.shape(x)[1] // 16, turn, start)[1]


def branched(x: Tensor, wide: nn.Layer, narrow: nn.Layer) -> Tensor:
    return paddle.static.nn.cond(x.abs().sum() > 0, lambda: narrow(wide(x).tanh().square()), lambda: x * 2)


def upscaler() -> nn.Layer:
    stages = (nn.Sequential(nn.Conv2D(3, 12, 3, padding=1), nn.PixelShuffle(2), nn.Silu()) for _ in range(2))
    return nn.Sequential(*stages)


def pyramid(x: Tensor, *convolutions: nn.Layer) -> Tensor:
    levels = (each(fn.avg_pool2d(x, 2**i)).tanh() for i, each in enumerate(convolutions))
    return paddle.concat([fn.interpolate(each, paddle.shape(x)[2:], mode="bilinear") for each in levels], 1)


def speech() -> nn.Layer:
    convolutions = (
        nn.Conv1D(32, 64, 5, 2, data_format="NLC"),
        nn.GELU(),
        nn.Conv1D(64, 64, 3, 2, data_format="NLC"),
    )
    return Around(lambda x, front, gru: gru(front(x))[0], nn.Sequential(*convolutions), nn.GRU(64, 64, 2))


@dataclass
class OpenModel:
    make: Callable[[], nn.Layer]
    shape: tuple[int, ...]

    def is_open(self, axis: int) -> bool:
        return axis != (1 if len(self.shape) == 4 else 2)

    def save(self, prefix: Path) -> Path:
        paddle.seed(0)
        layer = self.make()
        spec = InputSpec([None if self.is_open(i) else size for i, size in enumerate(self.shape)], name="x")
        optimizer = paddle.optimizer.Momentum(1e-3, parameters=layer.parameters())
        return graphopt.paddle.save(prefix, layer, lambda y: y.square().mean(), optimizer, [spec])

    def dims(self) -> dict[str, int]:
        return {f"x.{axis}": size for axis, size in enumerate(self.shape) if self.is_open(axis)}

    def batch(self) -> NDArray[np.float32]:
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)


def projections() -> list[nn.Layer]:
    return [nn.Linear(32, 96) for _ in range(3)]


def encoders() -> list[nn.Layer]:
    return [nn.TransformerEncoderLayer(32, 2, 64) for _ in range(2)]


TEXT, IMAGES = (8, 128, 32), (4, 3, 64, 48)
OPEN_MODELS = {
    "attention by bmm": OpenModel(lambda: Around(by_bmm, *projections()), TEXT),
    "attention by einsum": OpenModel(lambda: Around(by_einsum, *projections()), TEXT),
    "causal transformer": OpenModel(lambda: Around(causal, nn.Embedding(512, 32), *encoders()), TEXT),
    "experts by mask": OpenModel(lambda: Around(by_experts, *(nn.Linear(32, 256) for _ in range(3))), TEXT),
    "loop": OpenModel(lambda: Around(looped, nn.Linear(32, 32)), (32, 128, 32)),
    "branch": OpenModel(lambda: Around(branched, nn.Linear(32, 256), nn.Linear(256, 32)), TEXT),
    "speech": OpenModel(speech, (16, 256, 32)),
    "super-resolution": OpenModel(upscaler, IMAGES),
    "feature pyramid": OpenModel(lambda: Around(pyramid, *(nn.Conv2D(3, 8, 3) for _ in range(3))), IMAGES),
    "U-Net": OpenModel(lambda: UNet([8, 16, 32]), IMAGES),
    "MobileNetV3": OpenModel(
        lambda: paddle.vision.models.mobilenet_v3_small(scale=0.5, num_classes=4), (8, 3, 96, 64)
    ),
}
