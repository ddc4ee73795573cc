"""Streamed tensors: weights, gradients and optimizer state that are on their device only while they are used.

An op on one takes one of three routes. In a model's step it is recorded, on a lazy tensor that is fetched. In
an optimizer's update, where a gradient is accumulated, and in a foreach op, what it writes is recorded too,
and stored at the next sync point. Anywhere else it runs at once, on a fetched copy.
"""

import copy
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.tensors import is_plain, requiring_grad_like, with_math_bits
from graphopt.torch._ir import effects
from graphopt.torch._ir.effects import Effect, tensors_in
from graphopt.torch._lazy import barrier, updates
from graphopt.torch._lazy.backing import Kind, Tiers
from graphopt.torch._lazy.callers import may_keep_address
from graphopt.torch._lazy.calls import Meta, meta_of
from graphopt.torch._lazy.gradients import is_in_recorded_pass
from graphopt.torch._lazy.graph import laid_out
from graphopt.torch._lazy.step import RecordingMode, Step, open_step
from graphopt.torch._lazy.stores import StreamedStorage
from graphopt.torch._lazy.tensor import LazyTensor, as_number, is_lazy

aten = torch.ops.aten
Views = tuple[Callable[[Tensor], Tensor], ...]  # that lead from a storage to a tensor
_OVERWRITING = (aten.copy_.default, aten.zero_.default, aten.fill_.Scalar)
_NORMS = (aten._foreach_norm.Scalar, aten.linalg_vector_norm.default)
_HAS_NO_ADDRESS = (
    "graphopt streams this tensor, so C++ code cannot read its memory. Load the model's state_dict() into "
    "a new model, and use that one"
)


def _on_copy(name: str) -> Callable[..., Any]:
    def method(self: "StreamedTensor", *args: Any, **kwargs: Any) -> Any:
        with dispatch.without_modes():
            data = self.view_of(self.streamed_storage.fetch()).detach().requires_grad_(self.requires_grad)
            return getattr(data, name)(*args, **kwargs)

    return method


def _on_host(name: str) -> Callable[..., Any]:
    """Code that saves a checkpoint tells by these which tensors share memory."""

    def method(self: "StreamedTensor") -> Any:
        self.streamed_storage.is_exposed |= may_keep_address()
        return getattr(self.on_host(), name)()

    return method


class StreamedTensor(Tensor):
    __torch_function__ = dispatch.NO_TORCH_FUNCTION

    streamed_storage: StreamedStorage
    streamed_views: Views

    @staticmethod
    def of(storage: StreamedStorage, meta: Meta | None = None, views: Views = ()) -> "StreamedTensor":
        meta = meta or storage.meta
        tensor: StreamedTensor = dispatch.make_wrapper(
            StreamedTensor, meta.shape, meta.stride, meta.offset, meta.dtype, meta.device
        )
        dispatch.refuse_address(tensor, _HAS_NO_ADDRESS)
        tensor.streamed_storage, tensor.streamed_views = storage, views
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (cls, LazyTensor) and dispatch.is_wrapper_class(kind) for kind in types):
            return NotImplemented  # that class comes back with ops on plain tensors
        dispatch.restore_math_bits()
        return _dispatch(op, args, kwargs or {})

    def view_of(self, base: Tensor) -> Tensor:
        for view in self.streamed_views:
            base = view(base)
        return base

    def on_host(self) -> Tensor:
        backing = self.streamed_storage.on_host()
        with dispatch.without_modes():
            return self.view_of(backing.detach())

    def stop_streaming(self) -> Tensor:
        """Returns an ordinary tensor that shares this one's contents for good."""
        self.streamed_storage.stop_streaming()
        with dispatch.without_modes():
            return self.view_of(self.streamed_storage.fetch())

    def has_streamed_gradient(self) -> bool:
        storage = self.streamed_storage
        return storage.tiers.streams_gradients and storage.resident is None and meta_of(self).is_dense()

    def as_gradient(self, step: Step, gradient: Tensor) -> Tensor:
        """A streamed tensor in this one's layout, which autograd takes for its `grad` without a copy."""
        meta = meta_of(self).to(self.device, gradient.dtype)  # `grad_dtype` may differ
        storage = StreamedStorage(self.streamed_storage.tiers, meta, Kind.GRADIENT)
        with step.suspended():
            storage.assign(step.graph, laid_out(step.graph, step.graph.value_of(gradient), storage.meta))
            return StreamedTensor.of(storage)

    @property
    def data(self) -> Any:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, tensor: Any) -> None:
        if type(tensor) is not StreamedTensor:
            real = (tensor.materialized() if type(tensor) is LazyTensor else tensor).data
            tensor = _resident(self.streamed_storage.tiers, real)
        if tensor is not self:
            dispatch.assign_data(self, tensor)
            self.streamed_storage, self.streamed_views = tensor.streamed_storage, tensor.streamed_views

    def numpy(self, *, force: bool = False) -> Any:
        if not (self.is_cpu and is_plain(self)) or (self.requires_grad and not force):
            return _on_copy("numpy")(self, force=force)
        with dispatch.without_modes():
            array = self.on_host().numpy()
        self.streamed_storage.arrays.append(weakref.ref(array))
        return array

    def __dlpack__(self, **options: Any) -> Any:
        if not self.is_cpu:
            raise GraphoptError("a streamed tensor has no address on its GPU; export a copy of it")
        return self.numpy().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        data = self.on_host()
        data = nn.Parameter(data, self.requires_grad) if isinstance(self, nn.Parameter) else data
        vars(data).update(
            {name: item for name, item in self._script_attributes().items() if name != "_is_param"}
        )
        return data.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def _script_attributes(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if not name.startswith("streamed_")}

    def __copy__(self) -> Any:
        vars(twin := self.data.requires_grad_(self.requires_grad)).update(self._script_attributes())
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """As in PyTorch, the copies of tensors that share memory share memory, unless they are parameters."""
        storage = self.streamed_storage
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.detach().clone(), self.requires_grad)
        if storage.resident is not None:
            twin = self.detach().clone()
        else:
            if storage not in memo:
                memo[storage] = StreamedTensor.of(storage).clone()
            twin = self.view_of(memo[storage]).detach()
        vars(twin).update(copy.deepcopy(self._script_attributes(), memo))
        return twin.requires_grad_(self.requires_grad)

    def data_ptr(self) -> int:
        address = int(self.on_host().data_ptr())
        self.streamed_storage.is_exposed |= may_keep_address()
        self.streamed_storage.is_known_to_kernels = self.is_cuda
        return address

    def __hash__(self) -> int:
        return id(self)

    __bool__, __float__, __index__ = map(as_number, ("__bool__", "__float__", "__index__"))
    tolist = _on_copy("tolist")
    __repr__ = _on_copy("__repr__")
    __format__ = _on_copy("__format__")
    untyped_storage = _on_host("untyped_storage")
    storage = _on_host("storage")


def streamed_copy(tiers: Tiers, data: Tensor, meta: Meta, kind: Kind) -> StreamedTensor:
    storage = StreamedStorage(tiers, meta, kind)
    if data.is_cuda:
        storage.store(data.to(meta.device, meta.dtype))
    else:
        storage.write_on_host(data)
    return StreamedTensor.of(storage)


def _resident(tiers: Tiers, data: Tensor) -> StreamedTensor:
    storage = StreamedStorage(tiers, meta_of(data, data.storage_offset()))
    storage.resident = data
    return with_math_bits(StreamedTensor.of(storage), data)


def _replaced(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, dict):
        return {name: _replaced(each, change) for name, each in item.items()}
    if isinstance(item, list | tuple) and tensors_in(item):
        return type(item)(_replaced(each, change) for each in item)
    return change(item) if isinstance(item, Tensor) else item


@dispatch.without_dynamo
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    updates.note_failures()
    effect = effects.effect_of(op)
    if op.namespace == "aten" and dispatch.is_composite(op):  # in inference mode
        return dispatch.call_composite(op, args, kwargs)
    if effect is Effect.VIEW and effects.is_built_in(op):
        return _view(op, args, kwargs)
    if op is aten.detach_.default:
        return args[0]
    if op is aten.set_.source_Tensor:
        if type(args[0]) is not StreamedTensor:
            return op(args[0], args[1].stop_streaming())
        args[0].data = args[1]
        return args[0]
    if op.namespace == "c10d":
        return _collective(op, args, kwargs)
    if effect in (Effect.VIEW, Effect.RESHAPES_IN_PLACE, Effect.COLLECTIVE):
        raise GraphoptError(f"{op} cannot take a streamed tensor; give it an ordinary copy of the tensor")
    if effects.is_on_each_tensor(op):
        return _tensor_by_tensor(op, args, kwargs)
    returned = _Call(op, args, kwargs).run()
    if op is aten.clone.default and type(returned) is Tensor and not is_plain(args[0]):
        # The dispatcher resolves a math bit by this clone, and goes on with its op as for a subclass.
        return _resident(args[0].streamed_storage.tiers, returned)
    return returned


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    storage, views = base.streamed_storage, base.streamed_views
    with dispatch.without_modes(), torch.inference_mode(base.is_inference()):
        meta = meta_of(base, base.storage_offset())
        if op in (aten.detach.default, aten.alias.default):
            return with_math_bits(StreamedTensor.of(storage, meta, views), base)

        def tensor(example: Tensor, slot: int | None = None) -> StreamedTensor:
            def view(data: Tensor) -> Any:
                return op(data, *rest, **kwargs) if slot is None else op(data, *rest, **kwargs)[slot]

            own = meta_of(example, example.storage_offset()).to(meta.device)
            return with_math_bits(StreamedTensor.of(storage, own, (*views, view)), example)

        size = storage.meta.offset * storage.meta.dtype.itemsize + storage.meta.nbytes
        whole = torch.empty(size // base.itemsize, dtype=base.dtype, device="meta")
        found = op(
            with_math_bits(whole.as_strided(meta.shape, meta.stride, meta.offset), base), *rest, **kwargs
        )
        return tensor(found) if isinstance(found, Tensor) else list(map(tensor, found, range(len(found))))


def _collective(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It runs on fetched copies, and is awaited. Its schema does not say which tensors it writes."""
    copies: dict[StreamedStorage, Tensor] = {}

    def copy_of(tensor: Any) -> Any:
        if type(tensor) is not StreamedTensor:
            return tensor
        if (storage := tensor.streamed_storage) not in copies:
            copies[storage] = storage.fetch()
        return tensor.view_of(copies[storage])

    returned = op(*_replaced(args, copy_of), **_replaced(kwargs, copy_of))
    if isinstance(work := returned[-1] if isinstance(returned, tuple) else returned, torch.ScriptObject):
        dispatch.wait_for_work(work)
    for storage, data in copies.items():
        if storage.resident is None:
            storage.store(data)
    return returned


def _tensor_by_tensor(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an op on lists, such as a foreach op, whose operands would not fit all at once."""
    given = effects.arguments_by_name(op, args, kwargs)
    lists = [name for name, item in given.items() if (type(item) is list and item) or name == "scalars"]
    calls, results = deque[_Call](maxlen=2), list[Any]()  # a tensor is stored while the next is fetched
    for at in range(len(given[lists[0]])):
        own = list((given | {name: given[name][at : at + 1] for name in lists}).values())
        calls.append(_Call(op, own[: len(args)], dict(zip(kwargs, own[len(args) :], strict=True))))
        results += calls[-1].run() or ()
    if op.__name__.startswith("_foreach_"):  # autograd leaves that to the kernel
        written = effects.written_tensors(op, args, kwargs)
        torch.autograd.graph.increment_version([each for each in written if type(each) is StreamedTensor])
    return results or None


class _Call:
    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._op, self._arguments = op, (args, kwargs)
        self._tensors = tensors_in([args, list(kwargs.values())])
        self._written: list[Any] = effects.written_tensors(op, args, kwargs)
        self._streamed = [each for each in self._tensors if type(each) is StreamedTensor]
        self._bases: dict[StreamedStorage, Any] = {}  # the tensors that stand for storages
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}  # with the views that stand for them, by those
        self._targets = dict.fromkeys(
            each.streamed_storage for each in self._written if type(each) is StreamedTensor
        )

    def run(self) -> Any:
        storages = [each.streamed_storage for each in self._streamed]
        if all(each.resident is not None for each in storages):
            return self._run_now(streams_results=False)
        node, mode = autograd.current_node(), dispatch.find_mode(RecordingMode)
        step = open_step() if mode is None else mode.step
        if step is not None and step.syncs.is_suspended:
            return self._run_now(streams_results=False)
        if step is not None:
            step.drain()
            step = step if step.is_open else open_step()
        is_accumulating = node is not None and autograd.accumulated_leaf(node) is not None
        is_of_model = mode is not None and not is_accumulating
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in self._tensors)
        is_update = updates.is_updating() or (is_accumulating and is_in_recorded_pass() and bool(step))
        is_update |= self._can_wait() and not (step and step.graph.budget.has_calls) and node is None
        streams_results = not (is_of_model or has_graph or node)
        if any(each.must_stay_current() for each in (storages if is_update else self._targets)):
            return self._run_now(streams_results=streams_results)
        if is_update and not (is_of_model or has_graph):
            step = step or Step(storages[0].tiers.state, storages[0].meta.device)
            return self._record_update(step)
        if streams_results and (norm := self._known_norm()) is not None:
            return norm
        lazy: list[Any] = list(filter(is_lazy, self._tensors))
        step = step if is_of_model else lazy[0].lazy_storage.owner.successor() if lazy else None
        if step is None or self._targets:
            return self._run_now(streams_results=streams_results)
        with step.graph.lock:
            args, kwargs = self._on_lazy_tensors(step)
            return self._op(*args, **kwargs)

    def _known_norm(self) -> Any:
        if self._op not in _NORMS or len(self._tensors) > 1 or self._streamed[0].streamed_views:
            return None
        (operand, *args), kwargs = self._arguments
        if list in map(type, args):  # along some axes only
            return None
        is_of_list = isinstance(operand, list)
        norm = self._streamed[0].streamed_storage.known_norm((self._op, is_of_list, args, kwargs))
        return [norm] if is_of_list and norm is not None else norm

    def _can_wait(self) -> bool:
        """Gradients that are clipped then cross the link once, for that and for the update."""
        kinds = set(map(type, self._written))
        return self._op.__name__.startswith("_foreach_") and kinds == {StreamedTensor}

    def _on_bases(self, base_of: Callable[[StreamedStorage], Tensor]) -> Any:
        def operand(tensor: Any) -> Any:
            if type(tensor) is not StreamedTensor:
                return tensor
            if (storage := tensor.streamed_storage) not in self._bases:
                self._bases[storage] = base_of(storage) if storage.resident is None else storage.resident
            view = tensor.view_of(self._bases[storage])
            if is_lazy(view):  # it is new, so it need not be detached
                view.requires_grad = tensor.requires_grad and torch.is_grad_enabled()
            else:
                view = requiring_grad_like(view, tensor)
            self._originals[id(view)] = tensor, view
            return view

        args, kwargs = self._arguments
        return _replaced(args, operand), _replaced(kwargs, operand)

    def _on_lazy_tensors(self, step: Step) -> Any:
        def base_of(storage: StreamedStorage) -> Tensor:
            value = storage.value_in(step.graph)
            return step.graph.new_storage(value).tensor(value.meta)

        return self._on_bases(base_of)

    def _returned(self, returned: Any, stream: Callable[[StreamedStorage, Any], None] | None) -> Any:
        """An op that works in place returns what it was given. A result as large as a streamed operand, such
        as an optimizer's state, is streamed too."""
        sizes = {(each.numel(), each.device) for each in self._streamed if each.numel() > 1}

        def result(tensor: Any) -> Any:
            if id(tensor) in self._originals and self._targets:
                original, view = self._originals[id(tensor)]
                if view.shape != original.shape:
                    raise GraphoptError(f"{self._op} cannot resize a streamed tensor")
                return original
            if stream is None or any(tensor is each for each in self._tensors) or not is_plain(tensor):
                return tensor
            if (tensor.numel(), tensor.device) not in sizes or not (meta := meta_of(tensor)).is_dense():
                return tensor
            stream(storage := StreamedStorage(self._streamed[0].streamed_storage.tiers, meta), tensor)
            return StreamedTensor.of(storage)

        return _replaced(returned, result)

    def _record_update(self, step: Step) -> Any:
        def assign(storage: StreamedStorage, tensor: Any) -> None:
            if is_lazy(tensor):
                with step.suspended():
                    value = laid_out(step.graph, step.graph.value_of(tensor), storage.meta)
                storage.assign(step.graph, value)
            else:
                _store(storage, tensor)

        for storage in (each.streamed_storage for each in self._streamed):
            if storage.step not in (None, step):
                storage.step.store()
        with step.graph.lock, dispatch.without_mode(RecordingMode):
            args, kwargs = self._on_lazy_tensors(step)
            returned = step.handle(self._op, args, kwargs, any(map(is_lazy, self._bases.values())))
            for storage in (each for each in self._targets if each.resident is None):
                assign(storage, self._bases[storage])
            returned = self._returned(returned, assign)
        self._bases.clear()
        self._originals.clear()
        return returned

    def _run_now(self, *, streams_results: bool) -> Any:
        def base_of(storage: StreamedStorage) -> Tensor:
            first = self._streamed[0]
            is_whole = first.numel() == storage.meta.elements() and meta_of(first).is_dense()
            is_unread = self._op in _OVERWRITING and len(self._streamed) == 1 and storage in self._targets
            if is_unread and is_whole and first.itemsize == storage.meta.dtype.itemsize:
                with dispatch.without_modes():
                    return storage.meta.on(storage.meta.device)
            return storage.fetch()

        args, kwargs = self._on_bases(base_of)
        for tensor in effects.written_tensors(self._op, args, kwargs):
            barrier.announce(barrier.Access.WRITE, tensor)
        returned = self._op(*args, **kwargs)
        for storage in (each for each in self._targets if each.resident is None):
            storage.store(self._bases[storage])
        return self._returned(returned, _store if streams_results else None)


def _store(storage: StreamedStorage, tensor: Any) -> None:
    if type(tensor) is LazyTensor:
        tensor = tensor.lazy_storage.owner.real_tensor(tensor, may_write=False)
    storage.store(tensor)
