"""The forward and backward pass of testdata's transformer, in Paddle's primitive ops."""

from dataclasses import dataclass
from pathlib import Path

import paddle
from paddle.autograd.ir_backward import grad
from paddle.base import core
from paddle.decomposition import decompose
from paddle.pir import Value

import graphopt.paddle
import paddle_models

PIPELINES = [
    "auto-recompute{policy=fusion}",
    "auto-recompute{policy=fusion aggressive}",
    "auto-recompute{max_overhead=10%}",
    "auto-recompute",
]


@dataclass
class Joint:
    program: paddle.static.Program
    scope: paddle.static.Scope
    inputs: list[Value]
    loss: Value
    gradients: list[Value]
    forward_ops: int

    def save(self, prefix: Path) -> Path:
        fetch = {"loss": self.loss} | {f"gradient_{i}": gradient for i, gradient in enumerate(self.gradients)}
        return graphopt.paddle.save_program(prefix, self.program, fetch, self.scope)


def decomposed(depth: int = 12, batch: int = 8, length: int = 128) -> Joint:
    """Call it in static mode."""
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    paddle.seed(0)
    core._set_prim_all_enabled(True)
    try:
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            layer = paddle_models.Transformer(512, length, 128, depth)
            x, y = (paddle.static.data(name, [batch, length], "int64") for name in "xy")
            (loss,) = decompose(main, [paddle.nn.functional.cross_entropy(layer(x), y)])
            forward_ops = len(main.global_block().ops)
            gradients = grad(loss, layer.parameters())
    finally:
        core._set_prim_all_enabled(False)
    paddle.static.Executor().run(startup, scope=scope)
    return Joint(main, scope, [x, y, *layer.parameters()], loss, gradients, forward_ops)
