"""Five kinds of Paddle model, each with the blocks that people would wrap in Paddle's own `recompute`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import paddle
from paddle import Tensor, nn
from paddle.static import InputSpec

import graphopt.paddle
from paddle_models import Transformer


@dataclass
class Job:
    layer: nn.Layer
    blocks: list[nn.Layer]
    x: Tensor
    y: Tensor

    def loss(self) -> Tensor:
        return nn.functional.cross_entropy(self.layer(self.x), self.y)

    def save(self, prefix: Path) -> Path:
        optimizer = paddle.optimizer.Momentum(1e-3, parameters=self.layer.parameters())
        x, y = InputSpec.from_tensor(self.x, "x"), InputSpec.from_tensor(self.y, "y")
        return graphopt.paddle.save(prefix, self.layer, nn.functional.cross_entropy, optimizer, [x], [y])


def images(batch: int, size: int) -> tuple[Tensor, Tensor]:
    return paddle.randn([batch, 3, size, size]), paddle.randint(10, shape=[batch])


def vgg(is_small: bool) -> Job:
    """VGG-16's features with batch norm, as stages that each end with a pooling, under a light head."""
    layers = list(paddle.vision.models.vgg16(batch_norm=True, num_classes=0).features)
    ends = [i + 1 for i, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2D)][
        : 2 if is_small else 5
    ]
    stages = [nn.Sequential(*layers[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    head = nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(128 if is_small else 512, 10)
    return Job(nn.Sequential(*stages, *head), stages, *(images(16, 24) if is_small else images(8, 96)))


def mobilenet(is_small: bool) -> Job:
    layer = paddle.vision.models.mobilenet_v2(scale=0.35 if is_small else 1.0, num_classes=10)
    return Job(layer, list(layer.features), *(images(4, 64) if is_small else images(8, 160)))


class UNet(nn.Layer):
    def __init__(self, widths: list[int]) -> None:
        def block(inputs: int, outputs: int) -> nn.Layer:
            first, second = (
                nn.Conv2D(inputs, outputs, 3, padding=1),
                nn.Conv2D(outputs, outputs, 3, padding=1),
            )
            return nn.Sequential(
                first, nn.BatchNorm2D(outputs), nn.ReLU(), second, nn.BatchNorm2D(outputs), nn.ReLU()
            )

        super().__init__()
        self.down = nn.LayerList(map(block, [3, *widths], widths))
        self.widen = nn.LayerList(nn.Conv2DTranspose(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.LayerList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2D(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        skips.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(paddle.concat([skips.pop(), widen(x)], 1))
        return self.head(x).transpose([0, 2, 3, 1])


def unet(is_small: bool) -> Job:
    layer, size = UNet([8, 16, 32] if is_small else [16, 32, 64, 128]), 64 if is_small else 128
    x, y = paddle.randn([4, 3, size, size]), paddle.randint(2, shape=[4, size, size])
    return Job(layer, [*layer.down, *layer.up], x, y)


class Recurrent(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.lstm(x)[0]


def lstm(is_small: bool) -> Job:
    width, shape = (64, [16, 64]) if is_small else (256, [32, 128])
    blocks = [Recurrent(width) for _ in range(6)]
    layer = nn.Sequential(nn.Embedding(64, width), *blocks, nn.Linear(width, 64))
    return Job(layer, blocks, paddle.randint(64, shape=shape), paddle.randint(64, shape=shape))


def transformer(is_small: bool) -> Job:
    width, depth, shape = (64, 4, [8, 64]) if is_small else (256, 8, [8, 256])
    layer = Transformer(256, shape[1], width, depth)
    return Job(layer, list(layer.encoder.layers), *(paddle.randint(256, shape=shape) for _ in "xy"))


JOBS: dict[str, Callable[[bool], Job]] = {
    "VGG-16": vgg,
    "MobileNetV2": mobilenet,
    "U-Net": unet,
    "LSTM": lstm,
    "transformer": transformer,
}


def make_job(name: str, is_small: bool = False) -> Job:
    """With the same weights and batch every time."""
    paddle.seed(0)
    return JOBS[name](is_small)
