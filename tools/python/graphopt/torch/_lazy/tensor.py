"""Lazy tensors: they have a type and a place in autograd's graph, but no data yet."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from graphopt.torch._compat import dispatch
from graphopt.torch._ir.effects import leaves, tensors_in
from graphopt.torch._lazy.calls import Call, Meta
from graphopt.torch._lazy.edges import Materialized, note_ordinary
from graphopt.torch._lazy.memory import EagerMemory
from graphopt.torch._lazy.tape import Value

Views = tuple[tuple[Call, int], ...]  # the calls from a storage to a view, each with a result's slot
serials = itertools.count()
before_hooks: list[Callable[[], None]] = []  # called before each hook on a lazy tensor


class Owner(Protocol):
    """The step that a storage belongs to."""

    is_open: bool

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def real_tensor(self, tensor: "LazyTensor", *, may_write: bool) -> Tensor: ...
    def suspended(self) -> contextlib.AbstractContextManager[None]: ...


class Storage:
    """Stands for memory that eager mode would have allocated, and lives exactly as long."""

    __slots__ = ("__weakref__", "_eager", "_tensors", "nbytes", "owner", "real", "serial", "value", "views")

    def __init__(self, owner: Owner, value: Value | None, eager: EagerMemory, nbytes: int) -> None:
        self.owner, self._eager, self.nbytes, self.serial = owner, eager, nbytes, next(serials)
        self.value = value  # its contents
        self.views: dict[Views, Value] = {}  # of those contents
        self.real: Tensor | None = None  # once it is materialized; the caller may then do anything to it
        self._tensors: list[weakref.ref[LazyTensor]] = []
        eager.add(nbytes)

    def __del__(self) -> None:
        self._eager.add(-self.nbytes)

    def assign(self, value: Value | None) -> None:
        self.value = value
        self.views.clear()

    def take_eager_bytes(self) -> int:
        """Whoever takes them says when eager mode would free them."""
        nbytes, self.nbytes = self.nbytes, 0
        self._eager.add(-nbytes)
        return nbytes

    def tensor(self, meta: Meta, views: Views = ()) -> "LazyTensor":
        tensor: LazyTensor = dispatch.make_wrapper(
            LazyTensor, meta.shape, meta.stride, meta.offset, meta.dtype, meta.device
        )
        self.attach(tensor, views)
        return tensor

    def attach(self, tensor: "LazyTensor", views: Views) -> None:
        tensor.lazy_storage, tensor.lazy_views = self, views
        self._tensors.append(weakref.ref(tensor))

    def tensors(self) -> list["LazyTensor"]:
        found = {id(each): each for each in (ref() for ref in self._tensors)}
        return [each for each in found.values() if type(each) is LazyTensor and each.lazy_storage is self]

    def is_held_by_caller(self) -> bool:
        """False if only autograd holds it. That decides when it is computed, and never what it is."""
        own = 3  # the list, the variable and the argument
        return any(sys.getrefcount(each) - dispatch.is_held_by_cpp(each) > own for each in self.tensors())

    def make_ordinary(self) -> None:
        """Turns the caller's objects for a materialized storage into plain tensors."""
        for tensor in self.tensors() if self.real is not None else ():
            # PyTorch refuses for a tensor that retains its gradient, which stays a name for its data.
            with contextlib.suppress(RuntimeError):
                tensor.become_ordinary()


def _on_data(name: str, may_write: bool) -> Callable[..., Any]:
    """A method of `Tensor` that reaches memory without going through the dispatcher."""

    def method(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        owner, requires_grad = self.lazy_storage.owner, self.requires_grad
        data = owner.real_tensor(self, may_write=may_write)
        with owner.suspended():
            data = data.detach().requires_grad_(requires_grad)
        with dispatch.without_modes():
            return getattr(data, name)(*args, **kwargs)

    return method


def as_number(name: str) -> Callable[..., Any]:
    """`torch.tensor([a, b])` calls these."""

    def method(self: Tensor) -> Any:
        with dispatch.with_subclasses():
            return getattr(Tensor, name)(self)

    return method


class LazyTensor(Tensor):
    """Ops on it are recorded. It is computed when its data is read, or when the backward pass ends."""

    __torch_function__ = dispatch.NO_TORCH_FUNCTION

    lazy_storage: Storage
    lazy_views: Views
    grad: Any

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only outside a model's call, as from the caller's loss."""
        if any(kind is not LazyTensor and dispatch.is_wrapper_class(kind) for kind in types):
            return NotImplemented  # that class comes back with ops on plain tensors
        dispatch.restore_math_bits()
        return _dispatch(op, args, kwargs or {})

    def view_of(self, base: Tensor) -> Tensor:
        """This view of real memory."""
        for call, slot in self.lazy_views:
            assert call.template is not None
            base = list(leaves(call.template([base])))[slot]
        return base

    def materialized(self) -> Any:
        """A plain tensor with the same memory, and the same place in autograd's graph."""
        owner = self.lazy_storage.owner
        real = owner.real_tensor(self, may_write=True)
        with owner.suspended():
            with torch.inference_mode(self.is_inference()):
                real = (
                    torch.empty(0, dtype=real.dtype, device=real.device).set_(real)
                    if self.is_inference()
                    else real.data
                )
            with torch.enable_grad():
                return Materialized.apply([real], self) if self.requires_grad else real

    def become_ordinary(self) -> None:
        gradient = self.grad if self.is_leaf or self.retains_grad else None
        if type(gradient) is LazyTensor and gradient.lazy_storage.real is not None:
            self.grad = gradient.materialized()
        if self.requires_grad and self.is_leaf:  # autograd would go on adding to the old tensor's gradient
            return
        self._become(self.materialized())
        note_ordinary(self)

    def _become(self, real: Tensor) -> None:
        storage, views = self.lazy_storage, self.lazy_views
        dispatch.swap_contents(self, real)
        del self.lazy_storage, self.lazy_views
        real.lazy_storage, real.lazy_views = storage, views

    @property
    def data(self) -> Any:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, tensor: Tensor) -> None:
        if self.is_leaf and (tensor.dtype, tensor.device) != (self.dtype, self.device):  # as `Module.to` does
            real = (tensor.materialized() if type(tensor) is LazyTensor else tensor).data
            self._become(real.requires_grad_(self.requires_grad))
        else:
            with torch.no_grad(), dispatch.keeping_version(self):
                self.set_(tensor)

    def as_subclass(self, kind: Any) -> Any:
        return self.materialized().as_subclass(kind)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        @functools.wraps(hook)
        def call(gradient: Tensor) -> Any:
            for listener in before_hooks:
                listener()
            return hook(gradient)

        return super().register_hook(call)

    def __hash__(self) -> int:
        return id(self)

    __bool__ = as_number("__bool__")
    __complex__ = as_number("__complex__")
    __float__ = as_number("__float__")
    __index__ = as_number("__index__")
    tolist = _on_data("tolist", False)
    __repr__ = _on_data("__repr__", False)
    __format__ = _on_data("__format__", False)
    __reduce_ex__ = _on_data("__reduce_ex__", True)
    __deepcopy__ = _on_data("__deepcopy__", True)
    __array__ = _on_data("__array__", True)
    __dlpack__ = _on_data("__dlpack__", True)
    numpy = _on_data("numpy", True)
    data_ptr = _on_data("data_ptr", True)
    untyped_storage = _on_data("untyped_storage", True)
    storage = _on_data("storage", True)
    apply_ = _on_data("apply_", True)
    share_memory_ = _on_data("share_memory_", True)


def is_lazy(tensor: Any) -> bool:
    """False for a `LazyTensor` that has been materialized."""
    return type(tensor) is LazyTensor and tensor.lazy_storage.real is None


@dispatch.without_dynamo
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [each for each in tensors_in([args, list(kwargs.values())]) if type(each) is LazyTensor]
    first = max(tensors, key=lambda each: (each.lazy_storage.owner.is_open, is_lazy(each)))
    return first.lazy_storage.owner.dispatch(op, args, kwargs)
