"""Lets a random op run later, and more than once, with the numbers that it would have drawn at its call.

Recording saves the generator's state, and moves the generator on as the op would have.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._deferred.calls import Call, Meta, Template, on_zeros


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    module.init()
    return module.default_generators[device.index]


def device_of(call: Call) -> torch.device:
    return next((meta.device for meta in call.results if type(meta) is Meta), torch.device("cpu"))


def draws_numbers(call: Call) -> bool:
    """Finds out by running the op on zeros."""
    assert call.template is not None
    generator = generator_of(device_of(call))
    state = generator.get_state()
    try:
        on_zeros(call.template, call.operands)
        return not torch.equal(state, generator.get_state())
    finally:
        generator.set_state(state)


def skip_over(call: Call) -> None:
    """A card's generator is a counter. The CPU's can only be moved by drawing."""
    assert call.template is not None
    if (device := device_of(call)).type == "cuda":
        generator = generator_of(device)
        generator.set_offset(generator.get_offset() + _count(call))
    else:
        on_zeros(call.template, call.operands)


@functools.lru_cache(maxsize=2**12)
def _count(call: Call) -> int:
    assert call.template is not None
    generator = generator_of(device_of(call))
    offset = generator.get_offset()
    on_zeros(call.template, call.operands)
    count = int(generator.get_offset() - offset)
    generator.set_offset(offset)
    return count


def redraw(template: Template, device: torch.device, operands: Sequence[Any]) -> Any:
    """The last operand is the saved state. It is empty among fake tensors, which draw nothing."""
    state: Tensor = operands[-1]
    if state.numel() == 0:
        return template(operands)
    generator = generator_of(device)
    present = generator.get_state()
    generator.set_state(state)
    try:
        return template(operands)
    finally:
        generator.set_state(present)
