"""Sync points, where a step needs data: what is asked for, and who holds it afterwards."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.torch._compat import dispatch
from graphopt.torch._compat.settings import under_settings
from graphopt.torch._lazy.calls import Meta, Role, meta_of
from graphopt.torch._lazy.executor import Executor, Request
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.inputs import Input
from graphopt.torch._lazy.limits import OutOfMemoryError
from graphopt.torch._lazy.running import Run
from graphopt.torch._lazy.stores import StreamedStorage, prepare_stores
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import LazyTensor, Storage, is_lazy
from graphopt.torch._run.host_buffers import pool_of
from graphopt.torch._run.layouts import in_dim_order
from graphopt.torch._run.offload import finish_copies

aten = torch.ops.aten
_GRADIENTS_AT_ONCE = 12  # about those of a block, so that DDP still overlaps its exchange


@dataclass(eq=False)
class Gradient:
    """The sum so far of a leaf's gradients, on its way to that leaf."""

    leaf: Tensor
    has_hooks: bool
    is_fresh: bool  # it will become the leaf's `grad`, and not be added to that
    missing: int = 0  # terms of the sum
    value: Value | None = None
    storage: weakref.ref[Storage] | None = None  # of that value; if it lives on, others have the value too
    data: Tensor | None = None  # in place of the value
    is_planned: bool = False  # a plan has made the data, so nothing else holds it
    eager_bytes: int = 0


@dataclass
class _Batch:
    """A sync point that is under way. Its gradients are computed in turn, as their leaves take them."""

    run: Run
    gradients: deque[tuple[Gradient, int | None, Meta]]  # each with its number, if it stays allocated
    given: list[tuple[Storage, int, Meta]]
    pinned: list[tuple[Value, int]]
    read: list[Value]
    extras: list[Value]
    is_last: bool
    unplanned: list[tuple[weakref.ref[torch.UntypedStorage], int]]  # gradients that should have been freed
    stored: list[StreamedStorage]


class SyncPoints:
    def __init__(self, graph: Graph, mode: type) -> None:
        """`mode` is the class of the dispatch mode that records."""
        self._graph, self._mode = graph, mode
        self.executor = Executor(graph.tape, graph.budget, graph.memory)
        self.gradients: dict[Gradient, None] = {}  # in the order in which eager mode would accumulate them
        self.batch: _Batch | None = None
        self.is_suspended = self.has_ended = self.has_failed = self.has_computed_gradients = False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets ops run as they were recorded."""
        with self._graph.lock, dispatch.without_mode(self._mode), dispatch.plain_dispatch():
            was_suspended, self.is_suspended = self.is_suspended, True
            try:
                with dispatch.without_write_hooks():
                    yield
            finally:
                self.is_suspended = was_suspended

    @contextmanager
    def running(self) -> Iterator[None]:
        """All of a plan runs on the step's own streams, whichever the caller is on when it needs data."""
        with self.suspended(), under_settings(self._graph.tape.settings), ExitStack() as stack:
            for device, stream in () if self._graph.is_on_own_streams() else self._graph.streams.items():
                stack.callback(torch.cuda.current_stream(device).wait_stream, stream)
                stack.enter_context(torch.cuda.stream(stream))
            with dispatch.below_autograd():
                yield

    def real_tensors(self, tensors: Sequence[LazyTensor], written: Sequence[LazyTensor] = ()) -> list[Tensor]:
        """Their data. The caller may change and keep only that of the `written`, which are materialized."""
        graph = self._graph
        with self.suspended():
            given = list(dict.fromkeys(each.lazy_storage for each in written if is_lazy(each)))
            given = [storage for storage in given if not self._materialize_aside(storage)]
            read = {
                id(each): graph.value_of(each)
                for each in tensors
                if is_lazy(each) and each.lazy_storage not in given
            }
            values, data = list(read.values()), None
            if values and not given and all(each.is_parameter_free or each.node is None for each in values):
                data = self._aside(values)
            if data is None:
                data = self.sync(given, read=values) if given or values else []
            found = dict(zip(read, data, strict=True))
            real = [
                found[id(each)] if id(each) in found else each.view_of(each.lazy_storage.real)
                for each in tensors
            ]
            for tensor in () if graph.is_on_own_streams() else filter(lambda each: each.is_cuda, real):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            return real

    def _aside(self, values: list[Value], *, is_forced: bool = False) -> list[Tensor] | None:
        with self.running():
            return self.executor.aside(values, is_forced=is_forced)

    def _materialize_aside(self, storage: Storage) -> bool:
        value = self._graph.own(storage.value)
        is_empty = (
            value.node is not None and not value.node.operands and "empty" in str(value.node.call.template)
        )
        self.executor.make_room(value.meta.nbytes * value.is_parameter_free)
        data = self._aside([value], is_forced=is_empty) if value.is_parameter_free else None
        if data is None:
            return False
        with self.running():
            real = in_dim_order(data[0] if value.owner().data is None else data[0].clone(), value.meta.order)
        self._give(storage, real, None)
        self._graph.memory.allocate(real, eager_bytes=storage.take_eager_bytes())
        self.executor.count_allocation()
        return True

    def sync(
        self, given: Sequence[Storage] = (), pinned: Sequence[Value] = (), read: Sequence[Value] = ()
    ) -> list[Tensor]:
        """Returns the data of what is `read`."""
        self.begin(given, pinned, read)
        return self.drain()

    def pin(self, storages: Sequence[Storage]) -> None:
        """Computes them for good, so that what they come from can be freed."""
        with self.suspended():
            values = [
                each.value for each in storages if each.value is not None and _is_worth_pinning(each.value)
            ]
            if values or any(gradient.value for gradient in self.gradients):
                self.sync(pinned=values)

    def begin(
        self,
        given: Sequence[Storage] = (),
        pinned: Sequence[Value] = (),
        read: Sequence[Value] = (),
        *,
        in_turn: bool = False,
        is_last: bool = False,
    ) -> None:
        """Plans a sync point. With `in_turn`, each gradient that is complete will be taken by `compute`."""
        graph = self._graph
        with self.suspended():
            graph.location = Location(is_backward=graph.budget.has_backward)
            if graph.budget.has_backward and not is_last:  # or each would be computed from the loss again
                others = (each.value for each in graph.lazy_storages() if each.value and each not in given)
                pinned = [
                    *pinned,
                    *(each for each in others if each.is_gradient() and _is_worth_pinning(each)),
                ]
            pinned = list(dict.fromkeys(pinned))
            for value in pinned:  # the host itself copies a streamed tensor's backing memory
                if isinstance(value.data, Input) and pool_of(data := value.data.data()):
                    finish_copies(data)
            gradients = sorted(
                (each for each in self.gradients if each.value), key=lambda each: each.missing > 0
            )
            taken: set[Value] = {value.owner() for value in pinned}
            stores = prepare_stores(graph, given) if graph.unstored else {}
            request = Request(
                [
                    [self._as_gradient(each, taken), *written]
                    for each, written in zip(
                        gradients, self._written_by_hooks(gradients, in_turn), strict=True
                    )
                ],
                [],
                [self._for_caller(graph.own(each.value), taken) for each in given],
                [
                    value if value.role is Role.OP else graph.record(aten.clone.default, value)
                    for value in pinned
                ],
                list(read),
                is_last,
                stores=list(stores.values()),
            )
            run = self._start(request, gradients, in_turn)
            self.batch = _Batch(
                run,
                deque(
                    (each, operands[0].number if stays else None, operands[0].meta)
                    for each, operands, stays in zip(gradients, request.gradients, request.stays, strict=True)
                ),
                [(each, value.number, value.meta) for each, value in zip(given, request.given, strict=True)],
                [(value, planned.number) for value, planned in zip(pinned, request.pinned, strict=True)],
                request.read,
                request.extras,
                is_last,
                [],
                list(stores),
            )
            for storage in stores:
                storage.is_valid = False
                del graph.unstored[storage]
            for gradient in gradients:
                gradient.value, gradient.is_planned = None, True
            self.has_computed_gradients |= any(each.missing == 0 for each in gradients) and not in_turn

    def _start(self, request: Request, gradients: list[Gradient], in_turn: bool) -> Run:
        """Whether a hook frees its gradient is unknown, so that is assumed only if nothing else fits."""
        state = self._graph.budget.members[0]
        is_taken = [in_turn and each.missing == 0 for each in gradients]
        may_be_freed = any(
            taken and each.is_fresh and each.has_hooks
            for each, taken in zip(gradients, is_taken, strict=True)
        )

        def start(hooks_free: bool) -> Run:
            request.stays = [
                not taken or (each.is_fresh and not (each.has_hooks and hooks_free))
                for each, taken in zip(gradients, is_taken, strict=True)
            ]
            run = self.executor.start(request, self._graph.location, self._wanted_later)
            state.hooks_free_gradients = hooks_free
            return run

        try:
            return start(state.hooks_free_gradients)
        except OutOfMemoryError:
            if state.hooks_free_gradients or not may_be_freed:
                raise
        return start(True)

    def _wanted_later(self) -> list[Value]:
        """What the caller holds, and in the backward pass what autograd has saved. The latest come first."""
        storages = self._graph.lazy_storages()[::-1]
        held = [each for each in storages if each.is_held_by_caller()]
        return [each.value for each in (*held, *storages * self._graph.budget.has_backward) if each.value]

    def _for_caller(self, value: Value, taken: set[Value], *, is_shared: bool = False) -> Value:
        """The value, or a copy of it if anything else may yet be computed from its memory."""
        owner = value.owner()
        if is_shared or owner.is_read or owner in taken:
            return self._graph.record(aten.clone.default, value)
        taken.add(owner)
        return value

    def _as_gradient(self, gradient: Gradient, taken: set[Value]) -> Value:
        """In its leaf's layout, or autograd would make a copy that is not planned."""
        graph, value, wanted = self._graph, self._graph.own(gradient.value), meta_of(gradient.leaf)
        if gradient.is_fresh and not (value.meta.is_like(wanted) and value.meta.is_dense()):
            like = graph.record(
                aten.empty_permuted.default,
                wanted.shape,
                wanted.order,
                dtype=value.meta.dtype,
                device=wanted.device,
            )
            return graph.record(aten.copy.default, like, value)
        is_shared = gradient.storage is not None and gradient.storage() is not None
        return self._for_caller(
            value, taken, is_shared=is_shared or value.owner().meta.nbytes > value.meta.nbytes
        )

    def _written_by_hooks(self, gradients: list[Gradient], in_turn: bool) -> list[list[Value]]:
        """A hook may update its leaf. A plan that has done with the leaf by then needs no copy of it."""
        hooked = [each for each in gradients if each.has_hooks and in_turn and each.missing == 0]
        inputs = dict(zip(hooked, self._graph.inputs_in([each.leaf for each in hooked]), strict=True))
        return [inputs.get(each, []) for each in gradients]

    def compute(self, gradient: Gradient) -> None:
        """Runs the batch until this gradient has its data."""
        while gradient.data is None and self.batch is not None and self.batch.gradients:
            self._next_gradients(self.batch)

    def _next_gradients(self, batch: _Batch) -> None:
        """Those that stay allocated and have no hooks are computed several at a time."""
        plain = itertools.takewhile(
            lambda each: each[1] is not None and not each[0].has_hooks, batch.gradients
        )
        count = sum(1 for _ in itertools.islice(plain, _GRADIENTS_AT_ONCE))
        batch.unplanned = [each for each in batch.unplanned if each[0]() is not None]
        with self._guarding():
            for _ in range(count or 1):
                self._next_gradient(batch)

    def _next_gradient(self, batch: _Batch) -> None:
        graph, (gradient, number, meta) = self._graph, batch.gradients.popleft()
        (data,) = batch.run.to_yield()
        gradient.data = data = data if data.stride() == meta.stride else in_dim_order(data, meta.order)
        if gradient.has_hooks:  # they may update weights, which only the run should then hold
            for storage, _, _ in batch.given:
                storage.assign(None)
            for value, _ in batch.pinned:
                value.node = value.base = None
        graph.budget.eager.add(-gradient.eager_bytes)
        graph.memory.hold(data, number, gradient.eager_bytes)
        if number is None:
            batch.unplanned.append((weakref.ref(data.untyped_storage()), graph.memory.size_of(meta)))

    def drain(self) -> list[Tensor]:
        """Ends the batch, and returns the data that was to be read."""
        if (batch := self.batch) is None:
            return []
        while batch.gradients:
            self._next_gradients(batch)
        memory, executor = self._graph.memory, self.executor
        with self._guarding():
            data = iter(batch.run.to_yield())
            self.batch, self.has_ended = None, batch.is_last
            for stored in batch.stored:
                stored.note_stored()
            for storage, number, meta in batch.given:
                self._give(storage, in_dim_order(next(data), meta.order), number)
            for value, number in batch.pinned:
                executor.uncache(value)
                value.node = value.base = None
                value.data = tensor = in_dim_order(next(data), value.meta.order)
                memory.hold(tensor, number)
            read = list(data)
        for value, tensor in zip(batch.extras, read[len(batch.read) :], strict=True):
            executor.cache(value, tensor)
        return read[: len(batch.read)]

    def _give(self, storage: Storage, real: Tensor, number: int | None) -> None:
        storage.assign(None)
        storage.real = real
        if number is not None:
            self._graph.memory.hold(real, number, storage.take_eager_bytes())

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        """After a kernel's error, the rest of the batch is lost."""
        try:
            with self.running():
                yield
        except BaseException:
            self.batch, self.has_ended, self.has_failed = None, True, True
            raise

    def check_gradients_are_freed(self) -> None:
        """Call it when the leaves have taken all gradients so far."""
        if (batch := self.batch) is not None and (
            size := sum(size for ref, size in batch.unplanned if ref())
        ):
            budget = self._graph.budget
            budget.members[0].hooks_free_gradients = False
            limit = budget.limit([budget.device], is_last=batch.is_last)
            self.executor.require_room(
                batch.run.plan.peak(batch.run.bindings) + size, limit, "as hooks keep the gradients"
            )


def _is_worth_pinning(value: Value) -> bool:
    return value.node is not None and not value.is_parameter_free
