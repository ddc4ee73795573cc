"""Tensors that have a type and a place in autograd's graph, but no data yet."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphopt.torch._deferred import _private
from graphopt.torch._deferred.calls import Call, leaves
from graphopt.torch._deferred.tape import Value
from graphopt.torch._private import tree_leaves

if TYPE_CHECKING:
    from graphopt.torch._deferred.step import Step

Views = tuple[
    tuple[Call, int], ...
]  # the calls that lead from a storage to a view, each with a result's slot


class Storage:
    """Stands for memory that eager mode would have allocated, and lives exactly as long."""

    __slots__ = ("nbytes", "real", "step", "value", "version")

    def __init__(self, step: "Step", value: Value, nbytes: int) -> None:
        self.step, self.nbytes = step, nbytes
        self.value, self.version = value, 0  # its contents, and how often they have been replaced
        self.real: Tensor | None = None  # once it has been given to the caller, who may do anything to it
        step.eager_bytes += nbytes
        if step.eager_bytes > step.eager_peak:
            step.eager_peak = step.eager_bytes

    def __del__(self) -> None:
        self.step.eager_bytes -= self.nbytes


def _on_data(name: str, may_write: bool) -> Callable[..., Any]:
    """A method of `Tensor` that reads memory without going through the dispatcher."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        if name in ("tolist", "numpy", "__array__"):
            self.storage_.step.note_read([self])
        data = self.real_tensor() if may_write else self.storage_.step.stops.read_all([self])[0]
        with self.storage_.step.suspended():
            return getattr(data.detach().requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


def _as_number(name: str) -> Callable[..., Any]:
    """`torch.tensor([a, b])` calls these."""

    def method(self: "Deferred") -> Any:
        with _private.with_subclasses():
            return getattr(Tensor, name)(self)

    return method


class Deferred(Tensor):
    """Ops on it are recorded. It is computed when its data is read, or when the backward pass ends."""

    __torch_function__ = _private.NO_TORCH_FUNCTION

    storage_: Storage
    views_: Views
    value_: Value  # which is out of date unless `version_` is its storage's
    version_: int
    saved_: "Saved"  # of one that autograd has unpacked

    @staticmethod
    def make(storage: Storage, views: Views, value: Value) -> "Deferred":
        meta = value.meta
        self: Deferred = _private.make_wrapper(
            Deferred, meta.shape, meta.stride, meta.offset, meta.dtype, meta.device
        )
        self.storage_, self.views_, self.value_, self.version_ = storage, views, value, storage.version
        storage.step.fresh.append(weakref.ref(self))
        return self

    def view_of(self, base: Tensor) -> Tensor:
        """This view of real memory."""
        for call, slot in self.views_:
            assert call.template is not None
            base = list(leaves(call.template([base])))[slot]
        return base

    def real_tensor(self) -> Tensor:
        """From now on this tensor and its aliases are names for real memory."""
        step = self.storage_.step
        if self.storage_.real is None:
            step.stops.hand_over([self.storage_])
        with step.suspended():
            return self.view_of(self.storage_.real)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only outside the recorder, as from an autograd function that the caller applies."""
        steps = [leaf.storage_.step for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Deferred)]
        return next((step for step in steps if step.is_open), steps[0]).dispatch(
            op, types, args, kwargs or {}
        )

    def take_place_of(self, other: "Deferred") -> None:
        self.storage_, self.views_ = other.storage_, other.views_
        self.value_, self.version_ = other.value_, other.version_

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        with torch.no_grad():
            self.set_(tensor)

    def __hash__(self) -> int:
        return id(self)

    __bool__ = _as_number("__bool__")
    __complex__ = _as_number("__complex__")
    __float__ = _as_number("__float__")
    __index__ = _as_number("__index__")
    tolist = _on_data("tolist", False)
    __repr__ = _on_data("__repr__", False)
    __format__ = _on_data("__format__", False)
    __reduce_ex__ = _on_data("__reduce_ex__", False)
    __deepcopy__ = _on_data("__deepcopy__", False)
    __array__ = _on_data("__array__", True)
    __dlpack__ = _on_data("__dlpack__", True)
    numpy = _on_data("numpy", True)
    data_ptr = _on_data("data_ptr", True)
    untyped_storage = _on_data("untyped_storage", True)
    storage = _on_data("storage", True)
    share_memory_ = _on_data("share_memory_", True)


_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Result(Deferred):
    """A deferred tensor in the caller's hands. Whatever the caller does with it joins the step."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        results = [leaf for leaf in leaves([args, list(kwargs.values())]) if type(leaf) is Result]
        steps = [result.storage_.step for result in results]
        step = next((step for step in steps if step.is_open), None)
        if function in _BACKWARD and results:
            # Turning subclasses' functions off, as below, would reach into hooks and checkpoints.
            for result in results:
                result.__class__ = Deferred
            try:
                goes_on = function is torch.autograd.grad and kwargs.get("create_graph", False)
                return (step or steps[0].successor()).backward(
                    lambda: function(*args, **kwargs), ends=not goes_on
                )
            finally:
                for result in results:
                    result.__class__ = Result
        with _private.without_subclass_functions():
            if step is None or getattr(function, "__name__", None) == "__get__":
                return function(*args, **kwargs)
            with step.recording():
                return function(*args, **kwargs)


class Saved:
    """What autograd holds in place of a deferred tensor that it saves for the backward pass."""

    __slots__ = ("__weakref__", "storage", "value")

    def __init__(self, storage: Storage, value: Value) -> None:
        self.storage, self.value = storage, value
