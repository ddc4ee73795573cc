"""All that a module's call depends on, kept so that the call can be made again as it was."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graphopt.torch._compat import dispatch
from graphopt.torch._compat.modules import (
    FORWARD_HOOK_TABLES,
    MODULE_INTERNALS,
    MODULE_TABLES,
    swap_attributes,
)
from graphopt.torch._compat.settings import current_settings, under_settings
from graphopt.torch._ir.devices import HOST
from graphopt.torch._run.rng import generator_of, in_states

_DEPTH = 5  # enough for the tensors of a cache in the keyword arguments


def map_structure(item: Any, kind: type, change: Callable[[Any], Any], depth: int = _DEPTH) -> Any:
    """A copy of containers and plain objects, such as a cache that grows, with the leaves changed."""
    if isinstance(item, kind):
        return change(item)
    if depth == 0 or callable(item) or isinstance(item, Tensor):
        return item
    if type(item) in (list, tuple):
        return type(item)(map_structure(each, kind, change, depth - 1) for each in item)
    if type(item) is dict:
        return {key: map_structure(each, kind, change, depth - 1) for key, each in item.items()}
    if isinstance(item, dict | deque | set) and type(item).__module__ in ("collections", "builtins"):
        return copy.copy(item)
    if item.__new__ is not object.__new__ or not getattr(item, "__dict__", None):
        return item
    twin = object.__new__(type(item))
    vars(twin).update(map_structure(vars(item), kind, change, depth))
    return twin


def _copy_of(attributes: dict[str, Any]) -> dict[str, Any]:
    own = {
        name: copy.copy(each) if type(each) in (list, dict, set) else each
        for name, each in attributes.items()
        if name not in MODULE_INTERNALS
    }
    # FSDP puts its own parameters in place for each call.
    tables = {
        name: dict(attributes[name])
        for name in MODULE_TABLES
        if type(attributes.get(name)) is dict
        and not any(
            isinstance(each, Tensor) and dispatch.is_wrapper_class(type(each))
            for each in attributes[name].values()
        )
    }
    return attributes | own | tables


def _ignore(*_: Any) -> None:
    pass


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:
        table[key] = hook


class Surroundings:
    """The module's attributes, the random generators, autocast and the kernels' settings."""

    def __init__(self, module: nn.Module, devices: set[torch.device]) -> None:
        self._attributes = {each: _copy_of(vars(each)) for each in module.modules()}
        self.states = {generator: generator.get_state() for generator in map(generator_of, {HOST, *devices})}
        numpy = sys.modules.get("numpy")
        accessors = [
            (random.getstate, random.setstate),
            *([(numpy.random.get_state, numpy.random.set_state)] if numpy else []),
        ]
        self._python_states = [(get, put, get()) for get, put in accessors]
        self._settings = current_settings()
        kinds = {"cpu", *(device.type for device in devices)}
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds
        ]

    def note_generator(self, generator: torch.Generator) -> None:
        """Before each draw from one of the caller's own. The earliest state is put back last."""
        self.states = {generator: generator.get_state()} | self.states

    @contextmanager
    def noting_hooks(self, count_effects: Callable[[], int]) -> Iterator[None]:
        """A hook that only looks, as one that logs does, is left out of the second call."""

        def noting(table: dict[int, Any], key: int, hook: Callable[..., Any]) -> Callable[..., Any]:
            def call(module: nn.Module, *args: Any) -> Any:
                def traces() -> Any:
                    return count_effects(), list(map(id, vars(module).values()))

                before, result = traces(), hook(module, *args)
                if result is not None or traces() != before:
                    table[key] = hook
                return result

            return call

        with ExitStack() as stack:
            for attributes in self._attributes.values():
                for name in filter(attributes.get, FORWARD_HOOK_TABLES):
                    live, attributes[name] = attributes[name], dict.fromkeys(attributes[name], _ignore)
                    for key, hook in live.items():
                        live[key] = noting(attributes[name], key, hook)
                        stack.callback(_put_back, live, key, hook)
            yield

    @contextmanager
    def restored(self) -> Iterator[None]:
        with (
            ExitStack() as stack,
            in_states(self.states),
            under_settings(self._settings),
            torch.enable_grad(),
        ):
            for get, put, state in self._python_states:
                stack.callback(put, get())
                put(state)
            for module, attributes in self._attributes.items():
                stack.callback(swap_attributes, module, swap_attributes(module, _copy_of(attributes)))
            for autocast in self._autocasts:
                stack.enter_context(torch.autocast(*autocast, cache_enabled=False))
            yield
