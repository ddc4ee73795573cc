"""The models and the other names that a script's lines use."""

import collections
import copy
import random
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional as F

from training_scripts.outcomes import Copy

WIDTH = 16
Seen = dict[str, list[Any]]


class Failure(Exception):
    """A script's own."""


@dataclass
class Record:
    value: Any
    note: str = "note"


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Residual(nn.Layer):
    def __init__(self, *middle: nn.Layer) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.middle = nn.Sequential(*middle, nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.middle(self.up(x)))


class Apply(nn.Layer):
    def __init__(self, function: Callable[..., Tensor], *layers: nn.Layer) -> None:
        super().__init__()
        self.function, self.parts = function, nn.LayerList(layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


class Habit(Residual):
    """`function(self, a, h)` gets the block's input and its hidden values, and returns new ones."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function, self.calls, self.state = function, 0, None
        self.history: list[Tensor] = []
        self.generator = np.random.default_rng(0)
        self.register_buffer("shift", paddle.full([4 * WIDTH], 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.middle(self.function(self, x, self.up(x))))


class Net(nn.Layer):
    def __init__(self, blocks: list[nn.Layer]) -> None:
        super().__init__()
        self.blocks, self.head, self.depth = nn.LayerList(blocks), nn.Linear(WIDTH, 4), None

    def forward(self, x: Tensor, before: Any = None, after: Any = None) -> Any:
        x = before(x) if before else x
        for block in list(self.blocks)[: self.depth]:
            x = block(x)
        return after(self.head(x), x) if after else self.head(x)


def batch(rows: int, seed: int) -> Tensor:
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal((rows, WIDTH), "float32"))


def trained(model: nn.Layer) -> list[Tensor]:
    return [each for each in model.parameters() if not each.stop_gradient]


def grad(tensor: Tensor) -> Any:
    return None if tensor.grad is None else np.array(tensor.grad.numpy())


def fail(*_: object) -> None:
    raise Failure


def copied(value: Any) -> Any:
    if type(value) in (list, tuple, collections.deque):
        return [copied(each) for each in value]
    if isinstance(value, dict):
        return copied(list(value.items()))
    if isinstance(value, Tensor):
        return Copy(f"{value.dtype} {value.stop_gradient}", np.array(value.numpy()))
    return value


def names(seen: list[Seen], fit: Callable[[nn.Layer], nn.Layer]) -> dict[str, Any]:
    """What a script sees goes into the last of `seen`."""

    def see(label: str, value: Any) -> None:
        seen[-1].setdefault(label, []).append(copied(value))

    def see_state(model: nn.Layer) -> None:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor is not None and tensor._is_initialized():
                see(name, tensor)
        for name, parameter in model.named_parameters():
            see(f"{name}.grad", grad(parameter))
        see("the next draws", [paddle.rand([2]), random.random(), np.random.rand()])

    own = (Apply, Failure, Habit, Net, Record, Residual, Slotted, batch, fail, grad, see, see_state, trained)
    modules = {"collections": collections, "copy": copy, "np": np, "paddle": paddle, "random": random}
    state = {
        "kept": [],
        "table": {},
        "recent": collections.deque(maxlen=2),
        "box": Slotted(None),
        "config": types.ModuleType("config"),
        "SCALE": 1.0,
        "bank": paddle.zeros([4 * WIDTH]),
        "outside": paddle.full([4 * WIDTH], 0.5),
    }
    vars(state["config"]).update(weight=1.0)
    return (
        {each.__name__: each for each in own}
        | modules
        | state
        | {"nn": nn, "F": F, "WIDTH": WIDTH, "fit": fit}
    )
