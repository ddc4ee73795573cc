"""Saves and replays a random op's draws, from the generator of the device that it runs on.

PyTorch's own wrappers use the current card's generator, whichever card the tensors are on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._private import is_fake, run_and_save_rng_state, run_with_rng_state, tree_leaves


def draw(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The generator's state before the op, and the op's result."""
    generator = _card_generator(args, kwargs)
    if generator is None:
        return run_and_save_rng_state(op, *args, **kwargs)
    return generator.get_state(), op(*args, **kwargs)


def redraw(state: Tensor, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The op's result from a saved state. The generator is left as it was."""
    generator = _card_generator(args, kwargs)
    if generator is None:
        return run_with_rng_state(state, op, *args, **kwargs)
    present = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(present)


def _card_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    """None unless the op runs on a real GPU."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    devices = [kwargs["device"]] if kwargs.get("device") else [tensor.device for tensor in tensors]
    card = next((device for device in devices if device.type == "cuda"), None)
    if card is None or not torch.cuda.is_available() or any(map(is_fake, tensors)):
        return None
    torch.cuda.init()
    return torch.cuda.default_generators[card.index]
