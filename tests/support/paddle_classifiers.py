"""Training steps of the classifiers in paddle.vision.models."""

from pathlib import Path

import paddle
from paddle.static import InputSpec
from paddle.vision import models

import graphopt.paddle

NAMES = ["LeNet", *(name for name in models.__all__ if name.islower())]

# The smallest images that some families take.
_IMAGES = {"LeNet": (1, 28), "alexnet": (3, 224), "googlenet": (3, 224), "inception_v3": (3, 75)}


def save_step(name: str, prefix: Path) -> Path:
    """With Momentum, and clipping by the global norm."""
    channels, size = _IMAGES.get(name, (3, 32))
    layer = getattr(models, name)(num_classes=10)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.Momentum(0.01, parameters=layer.parameters(), grad_clip=clip)

    def loss(heads: paddle.Tensor | list[paddle.Tensor], y: paddle.Tensor) -> paddle.Tensor:
        heads = heads if isinstance(heads, list | tuple) else [heads]
        return paddle.add_n([paddle.nn.functional.cross_entropy(head, y) for head in heads])

    images, labels = InputSpec([4, channels, size, size], name="x"), InputSpec([4], "int64", "y")
    return graphopt.paddle.save(prefix, layer, loss, optimizer, [images], [labels])
