"""Keeps the parameters that a compiled graph saves as they were, since it recomputes from them."""

import functools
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


class _Saved:
    def __init__(self, unpack: Callable[[], Tensor]) -> None:
        self.unpack = unpack


class Guarded:
    """Calls a compiled graph, and puts the parameters that it has saved behind the write barrier."""

    def __init__(self, compiled: Callable[..., Any], gm: fx.GraphModule) -> None:
        barrier.install()
        self._compiled = compiled
        self._is_static = list(map(is_static_input, gm.graph.find_nodes(op="placeholder")))
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def awaits_backward(self) -> bool:
        return bool(self._saved)

    def __call__(self, *args: Any) -> Any:
        pairs = zip(args, self._is_static, strict=False)
        static = {
            storage_id(arg) for arg, is_static in pairs if is_static and is_plain(arg) and not _wraps(arg)
        }
        first_node, outer = autograd.latest_sequence_number(), autograd.saved_tensor_hooks()

        def is_static(tensor: Tensor | None) -> bool:
            return (
                tensor is not None
                and is_plain(tensor)
                and not _wraps(tensor)
                and storage_id(tensor) in static
            )

        def pack(tensor: Tensor) -> _Saved:
            if is_static(tensor):
                saved = _Saved(Input(tensor, lambda: None, "").data)
            else:
                saved = _Saved(functools.partial(outer[1], outer[0](tensor)))
            self._saved.add(saved)
            return saved

        # Hooks around the call turn off autograd's check of the other tensors, as the caller's own do.
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack) if outer else nullcontext():
            results = self._compiled(*args)
        for _, slot in () if outer else autograd.saved_since(first_node, results):
            slot.register_hooks(pack, _unpack) if is_static(slot.data) else None
        return results


def _unpack(saved: _Saved) -> Tensor:
    return saved.unpack()


def _wraps(tensor: Tensor) -> bool:
    return dispatch.is_wrapper_class(type(tensor))
