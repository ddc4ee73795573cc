"""Lets a random op run later, and more than once, with the numbers that it would have drawn at its call.

Recording saves the generator's state, and moves the generator on as the op would have. That is done only
for ops whose count of draws does not depend on their data. Any other random op runs at once.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._lazy.calls import Call
from graphopt.torch._run.rng import generator_of

States = dict[torch.Generator, Tensor]
_custom_draws: dict[Any, bool] = {}  # a custom op may draw without saying so


def skip_over(call: Call) -> None:
    """A GPU's generator is a counter. The CPU's can only be moved by drawing."""
    if call.device().type == "cuda":
        generator = generator_of(call.device())
        generator.set_offset(generator.get_offset() + _count(call))
    else:
        _draw(call)


def _draw(call: Call) -> None:
    assert call.template is not None
    in_place = replace(call.template, function=call.template.op)  # the zeros need no copies
    in_place([meta.on(meta.device, torch.zeros) for meta in call.operands])


@functools.lru_cache(maxsize=2**12)
def _count(call: Call) -> int:
    generator = generator_of(call.device())
    offset = generator.get_offset()
    _draw(call)
    count = int(generator.get_offset() - offset)
    generator.set_offset(offset)
    return count


def _kind(call: Call) -> Any:
    return call.key, *(number for number in call.scalars() if isinstance(number, str))


def is_known_not_to_draw(call: Call) -> bool:
    """Of a custom op, once such a call has run."""
    return _custom_draws.get(_kind(call)) is False


def generator_states(calls: Iterable[Call]) -> States:
    generators = {generator_of(call.device()) for call in calls}
    return {generator: generator.get_state() for generator in generators}


def have_drawn(calls: Iterable[Call], states: States) -> bool:
    """Notes for later calls whether the generators have moved while these custom ops ran."""
    has_moved = any(not torch.equal(state, generator.get_state()) for generator, state in states.items())
    for kind in map(_kind, calls):
        _custom_draws[kind] = _custom_draws.get(kind, False) or has_moved
    return has_moved
