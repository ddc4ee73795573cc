"""Lets Dynamo trace through LayerDrop when its rate is 0, as it is by default.

BART, Whisper, OPT and others skip a layer `if torch.rand([]) < layerdrop`. Dynamo gives up at this branch on
a tensor, although it is never taken.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class FoldLayerDrop(TorchFunctionMode):
    """Folds `torch.rand([]) < 0` to False. The number is still drawn, so the generator advances."""

    def __init__(self) -> None:
        super().__init__()
        self.draw: torch.Tensor | None = None  # the result of the call just before, if that was a draw

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        draw, self.draw = self.draw, None
        if draw is not None and function in _LESS_THAN:
            left, right = args
            if left is draw and isinstance(right, int | float) and right <= 0:
                return False
        result = function(*args, **(kwargs or {}))
        if function is torch.rand and result.dim() == 0:
            self.draw = result
        return result


_LESS_THAN = (torch.Tensor.lt, torch.Tensor.__lt__)
