"""Gradient checkpointing of a whole module, for one that holds memory which no plan can recompute.

That memory comes from ops that ran at once: kernels that take addresses, sparse products, collectives. It is
known only when the call has returned. So the tensors that the call has saved are then taken from autograd's
nodes, and the module is called again when the backward pass asks for one of them.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.tensors import is_plain, storage_id, tree_leaves
from graphopt.torch._lazy import barrier
from graphopt.torch._lazy.barrier import Access
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.inputs import Input, may_change_unseen
from graphopt.torch._lazy.memory import SMALL_BYTES
from graphopt.torch._lazy.observer import Observer
from graphopt.torch._lazy.recorder import Recorder
from graphopt.torch._lazy.replay import Surroundings, map_structure
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import LazyTensor, is_lazy

_MOST_WRITTEN_BYTES = 2**16  # of a real tensor that a call writes; running statistics are smaller


class Host(Protocol):
    """A step."""

    graph: Graph
    syncs: SyncPoints
    recorder: Recorder

    def successor(self) -> "Host": ...
    def recording(self, scope: str) -> AbstractContextManager[None]: ...


@dataclass(eq=False)
class _Argument:
    """A tensor of the step's own, as it was before the call."""

    value: Value
    requires_grad: bool
    kind: type[Tensor]
    is_written: bool = False


class _Saved:
    """What a node holds in place of a tensor."""

    def __init__(self, checkpoint: "Checkpoint", tensor: Tensor) -> None:
        self.checkpoint, self.kind = checkpoint, (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = None

    def unpack(self) -> Tensor:
        if self.tensor is None:
            self.checkpoint.recompute()
        return self.tensor


def _drop(ref: weakref.ref[_Saved], *_: Any) -> None:
    """After its node has run. A graph that is retained would otherwise keep every recomputed tensor."""
    if (saved := ref()) is not None:
        saved.tensor = None


class Checkpoint:
    def __init__(self, step: Host, module: nn.Module, scope: str, call: Callable[..., Any]) -> None:
        self._step, self._module, self._scope, self._call = step, module, scope, call
        self._lazy_arguments: dict[int, _Argument] = {}  # by their storages' serial numbers
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # real tensors, each with its earlier contents
        self._can_repeat, self._is_repeating = True, False
        self._saved: dict[int, weakref.ref[_Saved]] = {}  # by position among all that the call saved
        self._eager_bytes, self._rounding = 0, 0.0

    def run(self, args: Any, kwargs: dict[str, Any], siblings: int) -> Any:
        """Makes the call. `siblings` is the number of modules like it, which may each hold as much."""
        graph, recorder = self._step.graph, self._step.recorder
        with self._step.syncs.suspended():
            self._arguments = map_structure((args, kwargs), Tensor, self._remember)
        self._surroundings = Surroundings(self._module, set(graph.streams))
        held, counts = graph.memory.bytes - sum(recorder.checkpointed.values()), recorder.counts.copy()
        first_node = autograd.latest_sequence_number()
        self._first = first = Observer(graph.memory, self._before_write_in_call)
        for tensor in (*self._module.parameters(), *self._module.buffers()):
            first.note_data(tensor)
        with first.watching(recorder), self._surroundings.noting_hooks(lambda: first.effects):
            returned = self._call(*args, **kwargs)
        if recorder.counts == counts or self._step.syncs.has_ended:
            return returned
        graph.note_unused_inputs()
        if not self._can_repeat:
            return returned
        held = graph.memory.bytes - sum(recorder.checkpointed.values()) - held - self._held_by(returned)
        # Ranks must agree on whether a collective runs again, so that does not depend on their memory.
        has_collective = recorder.counts["collectives"] > counts["collectives"]
        is_large = held > SMALL_BYTES and 2 * held * siblings > graph.budget.size()
        if (has_collective or is_large) and not any(map(may_change_unseen, first.reads)):
            for tensor in tree_leaves((args, kwargs)):  # a kernel with its address may have written it
                if type(tensor) is LazyTensor and not is_lazy(tensor):
                    self._before_write_in_call(tensor)
            self._take_saved(first_node, returned)
            recorder.counts["collectives"] = counts["collectives"]
        return returned

    def _remember(self, tensor: Any) -> Any:
        graph = self._step.graph
        is_own = type(tensor) is LazyTensor and tensor.lazy_storage.owner is graph.owner()
        if not is_own and not (
            dispatch.has_own_memory(tensor) and is_plain(tensor) and graph.memory.holds(tensor)
        ):
            return tensor
        argument = _Argument(
            graph.value_of(tensor), tensor.requires_grad, Tensor if is_own else type(tensor), not is_own
        )
        argument.value.owner().is_read = True
        if is_own:
            self._lazy_arguments[tensor.lazy_storage.serial] = argument
        return argument

    def _held_by(self, returned: Any) -> int:
        tensors = (leaf for leaf in tree_leaves(returned) if isinstance(leaf, Tensor))
        return sum(each.nbytes for each in tensors if self._is_held(each) and not is_lazy(each))

    def _is_held(self, tensor: Tensor) -> bool:
        is_wrapper = dispatch.is_wrapper_class(type(tensor))
        return is_wrapper or self._step.graph.memory.holds(tensor)

    def _before_write_in_call(self, tensor: Any) -> None:
        if isinstance(tensor, torch.Generator):
            self._surroundings.note_generator(tensor)
        elif type(tensor) is LazyTensor and tensor.lazy_storage.serial in self._lazy_arguments:
            self._lazy_arguments[tensor.lazy_storage.serial].is_written = True
        elif type(tensor) is LazyTensor:
            self._can_repeat &= tensor.lazy_storage.serial > self._first.first_storage
        elif not self._is_held(tensor):
            self._can_repeat &= is_plain(tensor) and tensor.nbytes <= _MOST_WRITTEN_BYTES
            if self._can_repeat:
                self._keep_contents(tensor)

    def _keep_contents(self, tensor: Tensor) -> None:
        with self._step.syncs.suspended():
            self._overwritten.append((tensor.data, tensor.detach().clone()))

    def before(self, access: Access, tensor: Tensor | None) -> None:
        """The write barrier's notice. Within a step, an address goes to a kernel that reads a weight."""
        is_a_kernel = access is Access.ADDRESS and (
            autograd.is_in_backward() or bool(self._step.recorder.scopes)
        )
        if tensor is not None and not self._is_repeating and not is_a_kernel:
            self._keep_contents(tensor)

    def _take_saved(self, first_node: int, returned: Any) -> None:
        graph, recorder = self._step.graph, self._step.recorder
        slots = autograd.saved_since(first_node, returned)
        self._outline, eager_bytes = [node.name() for node, _ in slots], graph.budget.eager.bytes
        for position, (node, slot) in enumerate(slots):
            tensor = slot.data if slot.unpack_hook is None else None
            if tensor is not None and self._is_held(tensor) and not isinstance(tensor, nn.Parameter):
                saved = _Saved(self, tensor)
                self._saved[position] = weakref.ref(saved)
                slot.register_hooks(lambda _, saved=saved: saved, _Saved.unpack)
                node.register_hook(functools.partial(_drop, self._saved[position]))
                if tensor.is_floating_point():
                    self._rounding = max(self._rounding, torch.finfo(tensor.dtype).eps)
        if not self._saved:
            return
        tensor = None
        self._eager_bytes = eager_bytes - graph.budget.eager.bytes
        graph.budget.eager.add(self._eager_bytes)
        for each in self._first.data.values():
            barrier.watch(each, self)
        with self._step.syncs.suspended():
            for state in self._surroundings.states.values():
                graph.memory.allocate(state, eager_bytes=0)
        storages = [each for each in graph.lazy_storages() if each.serial > self._first.first_storage]
        self._step.syncs.pin([each for each in storages if each.is_held_by_caller()])
        self._first.note_results(returned, self._step.syncs)
        pinned = sum(each.value.meta.nbytes for each in storages if each.value and each.value.node is None)
        recorder.checkpointed[self._scope] = recorder.checkpointed.get(self._scope, 0) + pinned
        for number in range(first_node + 1, autograd.latest_sequence_number() + 1):
            recorder.locations[number] = (recorder.locations.get(number) or Location())._replace(
                is_eager=True
            )

    def recompute(self) -> None:
        """Calls the module as eager mode does, so that the backward pass frees its tensors one by one."""
        step = self._step.successor()
        graph, recorder = step.graph, step.recorder
        graph.budget.eager.add(-self._eager_bytes)

        def tensor_for(argument: _Argument) -> Tensor:
            with step.syncs.suspended():
                value = graph.own(argument.value)
                (data,) = step.syncs.real_tensors([graph.new_storage(value).tensor(value.meta)])
                if isinstance(value.owner().data, Input):
                    self._first.reads.append(data)
                else:
                    graph.memory.allocate(data)
            tensor = data.detach().requires_grad_(argument.requires_grad)
            tensor = tensor.clone() if argument.is_written else tensor
            return tensor if argument.kind in (Tensor, LazyTensor) else tensor.as_subclass(argument.kind)

        again, was_eager = Observer(graph.memory, lambda _: None), recorder.is_eager
        with self._earlier_contents(step), self._surroundings.restored(), step.recording(self._scope):
            self._eager_bytes, recorder.is_eager = 0, True
            try:
                args, kwargs = map_structure(self._arguments, _Argument, tensor_for)
                step.syncs.executor.make_room(math.inf)  # how much the call takes is not known
                first_node = autograd.latest_sequence_number()
                with again.watching(recorder):
                    slots = autograd.saved_since(first_node, returned := self._call(*args, **kwargs))
            finally:
                recorder.is_eager = was_eager
        again.note_results(returned, step.syncs)
        with step.syncs.suspended():
            is_same = [node.name() for node, _ in slots] == self._outline
            is_same = is_same and again.agrees_with(self._first, self._rounding)
        for position, ref in self._saved.items():
            if is_same and (saved := ref()) is not None:
                saved.tensor = autograd.unpack_saved(slots[position][1]).detach()
                is_same = (saved.tensor.shape, saved.tensor.dtype) == saved.kind
        del returned
        if not is_same:
            raise GraphoptError(
                f"the layer {self._scope} was recomputed whole, as it has ops that cannot be planned, but "
                "did something else the second time; keep what it reads unchanged until the backward pass "
                "has ended"
            )

    @contextmanager
    def _earlier_contents(self, step: Host) -> Iterator[None]:
        def put(tensor: Tensor, contents: Tensor) -> None:
            barrier.announce(Access.WRITE, tensor)
            with step.syncs.suspended():
                tensor.copy_(contents)

        self._is_repeating = True
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_repeating", False)
            with step.syncs.suspended():
                for tensor, data in self._first.data.items():
                    stack.callback(_assign_data, tensor, tensor.data)
                    _assign_data(tensor, data)
            for tensor, contents in reversed(self._overwritten):
                with step.syncs.suspended():
                    stack.callback(put, tensor, tensor.clone())
                put(tensor, contents)
            yield


def _assign_data(tensor: Tensor, data: Tensor) -> None:
    if storage_id(tensor) != storage_id(data) or tensor.storage_offset() != data.storage_offset():
        with dispatch.without_modes():
            tensor.data = data
