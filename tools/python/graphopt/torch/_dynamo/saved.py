"""Keeps the parameters that a compiled graph saves as they were, since it recomputes from them."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.dynamo import is_static_input
from graphopt.torch._compat.tensors import is_plain, storage_id
from graphopt.torch._lazy import barrier
from graphopt.torch._lazy.inputs import Input

_unpack = operator.methodcaller("__call__")


class Guarded:
    """Calls a compiled graph, and puts the parameters that it has saved behind the write barrier."""

    def __init__(self, compiled: Callable[..., Any], gm: fx.GraphModule) -> None:
        barrier.install()
        self._compiled = compiled
        self._are_static = list(map(is_static_input, gm.graph.find_nodes(op="placeholder")))
        self.saved: weakref.WeakSet[Any] = weakref.WeakSet()  # empty unless a call awaits its backward pass

    def __call__(self, *args: Any) -> Any:
        static = set(map(_storage_of, itertools.compress(args, self._are_static))) - {None}
        first_node, outer = autograd.latest_sequence_number(), autograd.saved_tensor_hooks()

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if _storage_of(tensor) in static:
                unpack = functools.partial(Input(tensor, lambda: None, "").data)
            else:
                unpack = functools.partial(outer[1], outer[0](tensor))
            self.saved.add(unpack)
            return unpack

        # Hooks around the call turn off autograd's check of the other tensors, as the caller's own do.
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack) if outer else nullcontext():
            results = self._compiled(*args)
        for _, slot in () if outer else autograd.saved_since(first_node, results):
            if _storage_of(slot.data) in static:
                slot.register_hooks(pack, _unpack)
        return results


def _storage_of(tensor: Tensor | None) -> int | None:
    has_one = tensor is not None and is_plain(tensor) and not dispatch.is_wrapper_class(type(tensor))
    return storage_id(tensor) if has_one else None
