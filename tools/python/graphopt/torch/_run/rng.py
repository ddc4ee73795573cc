"""Saves and replays a random op's draws, from the generator of the device that the op runs on.

PyTorch's own wrappers use the current GPU's generator, whichever GPU the tensors are on.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._compat.dispatch import active_fake_mode
from graphopt.torch._compat.tensors import is_fake, run_and_save_rng_state
from graphopt.torch._ir.devices import HOST, with_index
from graphopt.torch._ir.effects import tensors_in


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    module.init()
    return module.default_generators[with_index(device).index]


@contextmanager
def in_states(states: Mapping[torch.Generator, Tensor]) -> Iterator[None]:
    """Afterwards the generators are as they were."""
    present = {generator: generator.get_state() for generator in states}
    try:
        for generator, state in states.items():
            generator.set_state(state)
        yield
    finally:
        for generator, state in present.items():
            generator.set_state(state)


def draw(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The generator's state before the op, and the op's result."""
    generator = _generator_for(args, kwargs)
    if generator is None:
        return run_and_save_rng_state(op, *args, **kwargs)
    return generator.get_state(), op(*args, **kwargs)


@functools.cache
def replaying(op: Callable[..., Any]) -> Callable[..., Any]:
    """The op, with a saved state of its generator as a first argument."""

    def replay(state: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        generator = None if is_fake(state) else _generator_for(args, kwargs)
        with in_states({generator: state} if generator else {}):
            return op(*args, **kwargs)

    return replay


def _generator_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    """None among fake tensors, which draw nothing."""
    tensors = tensors_in([args, list(kwargs.values())])
    if active_fake_mode() is not None or any(map(is_fake, tensors)):
        return None
    devices = [kwargs["device"]] if kwargs.get("device") else [tensor.device for tensor in tensors]
    return generator_of(next((device for device in devices if device != HOST), HOST))
