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

from graphopt.torch._ir.effects import leaves
from graphopt.torch._lazy.calls import Call, Meta, meta_of
from graphopt.torch._run.rng import generator_of

States = dict[torch.Generator, Tensor]
# QLoRA's first step would not fit if these had to run whole at their first call.
_KNOWN_OPS = [
    f"bitsandbytes.{name}.default" for name in ("gemm_4bit", "dequantize_4bit", "dequantize_blockwise")
]
# By a custom op's kind of call. It may draw without saying so, or give other types than its fake kernel.
_must_run_now: dict[Any, bool] = {}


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
    return call.key, call.settings, *(number for number in call.scalars() if isinstance(number, str))


def may_be_deferred(call: Call) -> bool:
    """Of a custom op, once such a call has run."""
    is_known = call.template is not None and str(call.template.op) in _KNOWN_OPS
    return _must_run_now.get(_kind(call), not is_known) is False


def generator_states(calls: Iterable[Call]) -> States:
    generators = {generator_of(call.device()) for call in calls}
    return {generator: generator.get_state() for generator in generators}


def have_drawn(calls: Iterable[Call], states: States) -> bool:
    """Notes for later calls whether the generators have moved while these custom ops ran."""
    has_moved = any(not torch.equal(state, generator.get_state()) for generator, state in states.items())
    for kind in map(_kind, calls):
        _must_run_now[kind] = _must_run_now.get(kind, False) or has_moved
    return has_moved


def note_first_call(call: Call, states: States, returned: Any) -> None:
    have_drawn([call], states)
    pairs = zip(leaves(returned), call.results, strict=False)
    _must_run_now[_kind(call)] |= any(
        isinstance(real, Tensor) and not (type(fake) is Meta and fake.is_like(meta_of(real)))
        for real, fake in pairs
    )
