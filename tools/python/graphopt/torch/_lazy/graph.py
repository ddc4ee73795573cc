"""Builds one step's values: it puts ops on the tape, and knows the value that each tensor has now."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from graphopt.torch._compat.dispatch import active_fake_mode, plain_dispatch
from graphopt.torch._compat.settings import current_settings, current_stream_id, settings_of_custom_op
from graphopt.torch._compat.tensors import (
    OpOverload,
    base_of,
    holders_of_storage,
    is_plain,
    real_tensors,
    storage_id,
)
from graphopt.torch._ir import effects
from graphopt.torch._ir.devices import with_index
from graphopt.torch._lazy import draws
from graphopt.torch._lazy.calls import Call, Meta, OperandRef, Role, Template, Wrapped, infer, meta_of
from graphopt.torch._lazy.inputs import Input, Unavailable
from graphopt.torch._lazy.limits import StepBudget
from graphopt.torch._lazy.memory import HeldMemory
from graphopt.torch._lazy.tape import Location, Tape, Value, sources
from graphopt.torch._lazy.tensor import LazyTensor, Storage
from graphopt.torch._run.rng import generator_of

_MOST_CALLS = 2**16
_CONSTANTS = (bool, complex, str, type(None), torch.dtype, torch.layout, torch.memory_format)
_calls: dict[tuple[Any, ...], Call | None] = {}


class CannotDefer(Exception):
    """The op is not known to be safe to run later."""


class Graph:
    def __init__(self, step: Any, budget: StepBudget, *, is_dry: bool) -> None:
        """`step` owns the graph's storages, and reads its inputs."""
        self.owner: Callable[[], Any] = weakref.ref(step)
        self.budget = budget
        self.tape, self.lock = Tape(current_settings()), threading.RLock()
        self.memory = HeldMemory(self.tape, budget.device, budget.eager)
        self.location = Location()  # of the op that is being recorded
        self.may_round = budget.members[0].planner.may_round or is_dry
        self.is_dry = is_dry  # it is only recorded
        self.computes = active_fake_mode() is None and not is_dry
        self.streams: dict[torch.device, Any] = {}  # on which the plan runs
        self.batch: set[int] = set()  # the storages of the calls' arguments
        self.copies = (
            WeakIdKeyDictionary()
        )  # for a real copy of a value: that value, and what tells of changes
        self._inputs: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()  # by place
        self.fetches = weakref.WeakValueDictionary[int, Value]()  # by the number of the input copied
        self.unstored = weakref.WeakKeyDictionary[Any, Value]()  # the new contents of streamed storages
        self._storages: list[weakref.ref[Storage]] = []
        self._note_device(budget.device)

    def _note_device(self, device: torch.device) -> None:
        if device.type == "cuda" and device not in self.streams and self.computes:
            self.streams[device] = torch.cuda.current_stream(device)

    def is_on_own_streams(self) -> bool:
        return all(current_stream_id(device) == stream.stream_id for device, stream in self.streams.items())

    # Storages

    def new_storage(self, value: Value | None, nbytes: int = 0) -> Storage:
        storage = Storage(self.owner(), value, self.budget.eager, nbytes)
        self._storages.append(weakref.ref(storage))
        return storage

    def new_tensor(self, value: Value) -> Any:
        if type(value.meta) is not Meta:
            return value.meta
        return self.new_storage(value, self.memory.size_of(value.meta)).tensor(value.meta)

    def storages(self) -> list[Storage]:
        """Those that are alive, the oldest first."""
        step, found = self.owner(), (ref() for ref in self._storages)
        alive = [each for each in found if each is not None and each.owner is step]
        self._storages = list(map(weakref.ref, alive))
        return alive

    def lazy_storages(self) -> list[Storage]:
        return [storage for storage in self.storages() if storage.value is not None]

    def adopt(self, storages: list[Storage]) -> None:
        """Takes over what an earlier step has left lazy."""
        values = self.tape.adopt([each.value for each in storages if each.value])
        for storage, value in zip(storages, values, strict=True):
            storage.assign(value)
            storage.owner = self.owner()
            self._storages.append(weakref.ref(storage))
        for value in sources(values):  # what that step computed for them is this step's to count
            if isinstance(value.data, Tensor):
                self.memory.allocate(value.data, eager_bytes=0)

    # Values

    def own(self, value: Value | None) -> Value:
        if value is None:
            raise Unavailable("a result was lost to the error that interrupted its step")
        return value if value.tape == self.tape.serial else self.tape.adopt([value])[0]

    def value_of(self, tensor: Tensor) -> Value:
        if type(tensor) is not LazyTensor:
            return self.input(tensor)
        storage, views = tensor.lazy_storage, tensor.lazy_views
        if storage.real is not None:
            return self.input(tensor.view_of(storage.real), tensor.requires_grad)
        if not views:
            return self.own(storage.value)
        if views not in storage.views:
            value = self.own(storage.value)
            for call, slot in views:
                value = self.tape.add(call, (value,), self.location)[slot]
            storage.views[views] = value
        return storage.views[views]

    def input(self, tensor: Tensor, is_trained: bool = False) -> Value:
        """Of a real tensor."""
        if not is_plain(tensor) or tensor.is_meta:
            raise CannotDefer
        storage, meta = storage_id(tensor), meta_of(tensor)
        value = self._inputs.get(place := (storage, tensor.storage_offset(), meta))
        if value is None or not isinstance(value.data, Input) or not value.data.stands_for(tensor):
            is_trained = is_trained or tensor.requires_grad or isinstance(base_of(tensor), nn.Parameter)
            data = Input(tensor, self.owner, self.location.scope)
            role = Role.DATA if storage in self.batch else Role.PARAMETER
            value = self._inputs[place] = self.tape.add_input(meta, role, data, not is_trained)
            self._note_device(meta.device)
        return value

    def inputs_in(self, tensors: list[Tensor]) -> list[list[Value]]:
        """For each tensor, the inputs that share its memory."""
        by_storage: dict[int, list[Value]] = {}
        for (storage, _, _), value in self._inputs.items() if tensors else ():
            if isinstance(value.data, Input) and not value.data.is_copy:
                by_storage.setdefault(storage, []).append(value)
        return [by_storage.get(storage_id(tensor), []) for tensor in tensors]

    def note_unused_inputs(self) -> None:
        """A real result that only the tape still holds is no part of eager mode's peak."""
        shared = Counter(
            storage
            for (storage, _, _), value in (self._inputs.items() if self.memory.storages else ())
            if storage in self.memory.storages and isinstance(value.data, Input) and not value.data.is_copy
        )
        for storage, count in shared.items():
            if holders_of_storage(storage) <= count:
                self.memory.note_unused(storage)

    # Calls

    def find_call(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], *, on_copies: bool = False
    ) -> tuple[Call, list[Value]]:
        """An argument may be a `Value` in place of a tensor."""
        is_view = effects.effect_of(op) is effects.Effect.VIEW
        settings = (
            None if is_view else settings_of_custom_op() if effects.is_custom(op) else current_settings()
        )
        key: list[Any] = [op, on_copies, settings, *kwargs]
        operands: list[Value] = []
        self._spell(args, key, operands, is_view)
        if kwargs:
            self._spell(kwargs.values(), key, operands, is_view)
        call = _calls.get(spelt := tuple(key))
        if call is None and spelt not in _calls:
            if len(_calls) > _MOST_CALLS:
                _calls.clear()
            function = Wrapped(op, on_copies=True) if on_copies else op
            call = _calls[spelt] = _work_out(
                function, args, kwargs, [each.meta for each in operands], settings
            )
        if call is None:
            raise CannotDefer
        return call, operands

    def _spell(self, items: Any, key: list[Any], operands: list[Value], is_view: bool) -> None:
        for item in items:
            kind = type(item)
            if kind is int:
                key.append(item)
            elif kind is Value or isinstance(item, Tensor):
                value = item if kind is Value else self.value_of(item)
                if kind is LazyTensor and item.lazy_views and not is_view and self.may_round:
                    value = _just_written(item.lazy_storage.value, value.meta) or value
                operands.append(value)
                key.append(value.meta)
            elif kind is list or kind is tuple or kind is torch.Size:
                key.append((list, len(item)))
                self._spell(item, key, operands, is_view)
            elif kind is float or kind is torch.device or kind in _CONSTANTS:
                plain = item.hex() if kind is float else with_index(item) if kind is torch.device else item
                key.append((kind, plain))
            else:  # such as a generator, whose state only its owner knows
                raise CannotDefer

    def add(self, call: Call, operands: list[Value]) -> list[Value]:
        if call.role is Role.DRAW:
            if self.computes and call.device().type == "cpu":  # whose generator moves on by drawing
                self.owner().syncs.executor.count_allocation(self.memory.size_of(call.results[0]))
            with real_tensors(), plain_dispatch():
                state = generator_of(call.device() if self.computes else torch.device("cpu")).get_state()
                if self.computes:
                    draws.skip_over(call)
                    self.memory.allocate(state, eager_bytes=0)
            operands = [*operands, self.tape.add_input(meta_of(state), Role.PARAMETER, state, True)]
        if self.streams:
            self._note_device(call.device())
        return self.tape.add(call, operands, self.location)

    def record(self, op: OpOverload, *args: Any, **kwargs: Any) -> Value:
        return self.add(*self.find_call(op, args, kwargs))[0]


def laid_out(graph: Graph, value: Value, meta: Meta) -> Value:
    """The value, or a copy of it in that dense layout."""
    if value.meta.is_like(meta) and value.meta.is_dense() and value.meta.offset == 0:
        return value
    like = graph.record(
        torch.ops.aten.empty_permuted.default, meta.shape, meta.order, dtype=meta.dtype, device=meta.device
    )
    return graph.record(torch.ops.aten.copy.default, like, value)


def last_part(whole: Value | None) -> tuple[tuple[Any, ...], Value, Value] | None:
    """If a write to a view gave this value: the view's place, the earlier whole, and what was written."""
    node = whole.node if whole else None
    if (
        node is None
        or node.call.template is None
        or node.call.template.function is not torch.ops.graphopt.with_part.default
    ):
        return None
    size, stride, offset = node.call.template.args[4:]
    return (tuple(size), tuple(stride), offset), node.operands[0], node.operands[1]


def _just_written(whole: Value | None, meta: Meta) -> Value | None:
    """A slice of a buffer that has just been written is what was written, and needs no buffer.

    Its strides differ, and with them how some kernels round.
    """
    last = last_part(whole)
    is_same = (
        last is not None and last[0] == (meta.shape, meta.stride, meta.offset) and last[2].meta.is_like(meta)
    )
    return last[2] if last and is_same and last[2].base is None and last[2].role is Role.OP else None


def _work_out(
    function: OpOverload | Wrapped, args: Any, kwargs: dict[str, Any], metas: list[Meta], settings: Any
) -> Call | None:
    slots = iter(range(len(metas)))

    def refer(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(refer, item))
        if isinstance(item, torch.device):
            return with_index(item)
        return OperandRef(next(slots)) if isinstance(item, Tensor | Value) else item

    template = Template(function, refer(args), {name: refer(item) for name, item in kwargs.items()})
    given = effects.arguments_by_name(template.op, args, kwargs)
    is_random = effects.draws(template.op, given)
    if given.get("pin_memory") or (is_random and not effects.draws_by_type_alone(template.op)):
        return None
    call = infer(template, metas, Role.DRAW if is_random else Role.OP, settings)
    return None if call is None or call.device().type == "meta" else call
