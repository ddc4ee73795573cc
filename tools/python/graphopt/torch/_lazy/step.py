"""One step: the calls of fitted models that await a backward pass, and that pass."""

import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.collector import without_collecting
from graphopt.torch._compat.tensors import is_plain, storage_id, tree_leaves
from graphopt.torch._ir.effects import Effect, effect_of, tensors_in
from graphopt.torch._lazy import barrier
from graphopt.torch._lazy.gradients import BackwardPass, is_in_recorded_pass
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.limits import ModelState, StepBudget
from graphopt.torch._lazy.recorder import Recorder, call_on_real_tensors
from graphopt.torch._lazy.reports import update_reports
from graphopt.torch._lazy.results import begin_last_sync
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tensor import LazyTensor, Storage, is_lazy

# Calls without gradients that may join a step. More are an evaluation, whose results would hold its batches.
_MOST_TEACHERS = 8
_UPDATE_IS_PENDING = (
    "The model is half updated. The update goes on when a weight is next used, so do not repeat the step"
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: list[weakref.ref[Step]] = []  # that may have lazy tensors; only the last may be open


_thread = _Thread()


def live_steps() -> list["Step"]:
    steps = filter(None, (ref() for ref in _thread.steps))
    return [
        step
        for step in steps
        if step.is_open or step.unvisited or step.block_calls or step.graph.lazy_storages()
    ]


def open_step() -> "Step | None":
    step = _thread.steps[-1]() if _thread.steps else None
    return step if step is not None and step.is_open else None


@contextmanager
def apart_from_other_steps() -> Iterator[None]:
    steps, _thread.steps = _thread.steps, []
    try:
        yield
    finally:
        _thread.steps = steps


class RecordingMode(dispatch.TorchDispatchMode):
    """Hands each op to a step. Only with it does a step see ops on real tensors, such as a model's first."""

    supports_higher_order_operators = True

    def __init__(self, step: "Step") -> None:
        super().__init__()
        self.step, self._fake_mode = step, dispatch.active_fake_mode()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dispatch.restore_math_bits()
        step, kwargs = self.step, kwargs or {}
        if types and any(kind is not LazyTensor and dispatch.is_wrapper_class(kind) for kind in types):
            return NotImplemented  # that class comes back with ops on plain tensors
        with step.graph.lock:
            is_busy = step.syncs.is_suspended or (step.syncs.batch is not None and not step.recorder.scopes)
            if is_busy or not step.is_open or dispatch.active_fake_mode() is not self._fake_mode:
                return op(*args, **kwargs)
            return step.handle(op, args, kwargs, LazyTensor in types)


class Step:
    def __init__(self, state: ModelState, device: torch.device, syncs: type[SyncPoints] = SyncPoints) -> None:
        self.graph = Graph(self, StepBudget(state, device), is_dry=syncs is not SyncPoints)
        self.syncs = syncs(self.graph, RecordingMode)
        self.recorder = Recorder(self.graph, self.syncs)
        self.is_open = True
        self._first_call: list[weakref.ref[Storage]] | None = None  # the storages that it has left
        self._calls_without_graph = 0
        self.unvisited = 0  # nodes of its calls' results that no backward pass has reached
        self.block_calls = weakref.WeakSet[Any]()  # of traced blocks, while a backward pass may come for them
        self._size = 0  # of the budget, when the last sync point was planned
        _thread.steps = [*map(weakref.ref, live_steps()), weakref.ref(self)]

    def successor(self, *used: Storage) -> "Step":
        """The step in which this one's lazy tensors are used now."""
        self.drain()
        if self.is_open:
            return self
        if (step := open_step()) is not None:
            step.drain()
        if step is None or not step.is_open:
            step = Step(self.graph.budget.members[0], self.graph.budget.device)
            step.graph.budget.members = list(self.graph.budget.members)
        step.adopt(self, *used)
        return step

    def adopt(self, earlier: "Step", *used: Storage) -> None:
        """After a kernel's error, only what is used; the rest may depend on that kernel."""
        with self.graph.lock:
            storages = earlier.graph.lazy_storages()
            self.graph.adopt([each for each in storages if each in used or not earlier.syncs.has_failed])
            self.recorder.locations = earlier.recorder.locations | self.recorder.locations

    def suspended(self) -> AbstractContextManager[None]:
        return self.syncs.suspended()

    # The forward pass

    @contextmanager
    def recording(self, scope: str | None) -> Iterator[None]:
        """`scope` is that of a module whose call starts, or None for a backward pass."""
        recorder = self.recorder
        outer = recorder.scopes
        recorder.locations.setdefault(autograd.latest_sequence_number(), None)
        recorder.scopes = [] if scope is None else [*outer, scope]
        try:
            with nullcontext() if dispatch.is_active(RecordingMode) else RecordingMode(self):
                yield
        finally:
            recorder.scopes = outer

    def is_in_call(self) -> bool:
        return bool(self.recorder.scopes) and dispatch.is_active(RecordingMode)

    def call(self, scope: str, function: Callable[[], Any], batch: Sequence[Tensor]) -> Any:
        """The outermost call of a module."""
        graph = self.graph
        with self.suspended():  # the batch comes first on the tape, so that its lengths name the dimensions
            batch = [
                each
                for each in batch
                if type(each) is Tensor and dispatch.has_own_memory(each) and is_plain(each)
            ]
            graph.batch.update(map(storage_id, batch))
            _inputs = [graph.value_of(each) for each in batch if not each.is_meta]
        with without_collecting(), self.recording(scope):
            returned = function()
        del _inputs
        graph.note_unused_inputs()
        dispatch.enable_write_hooks(barrier.is_watching())  # what an op's handler enables ends with that op
        if self.is_open and not self.recorder.scopes and not is_in_recorded_pass():
            storages = graph.storages()
            if self._first_call is None:
                self._first_call = list(map(weakref.ref, storages))
            nodes = {leaf.grad_fn for leaf in tree_leaves(returned) if isinstance(leaf, Tensor)} - {None}
            for node in nodes if autograd.saved_tensor_hooks() else ():
                self._live_until_visited(node)
            has_graph = bool(nodes)
            self._calls_without_graph += not has_graph
            if not has_graph and (
                self._calls_without_graph > _MOST_TEACHERS or not _awaits_backward(storages)
            ):
                self.finish()
        return returned

    def _live_until_visited(self, node: Any) -> None:
        """Under gradient checkpointing the graph holds no lazy tensor that would keep the step alive."""
        waiting = [self]

        def visit(_: Any) -> None:
            while waiting:
                waiting.pop().unvisited -= 1

        self.unvisited += 1
        node.register_prehook(visit)

    def is_abandoned(self) -> bool:
        """Whether no backward pass can come for its first call, or it has had no call."""
        if self.recorder.scopes or is_in_recorded_pass():
            return False
        return not _awaits_backward(list(filter(None, (ref() for ref in self._first_call or ()))))

    def handle(self, op: Any, args: Any, kwargs: dict[str, Any], has_lazy: bool) -> Any:
        with dispatch.without_torch_functions():
            if (
                torch.is_inference_mode_enabled()
                and effect_of(op) is not Effect.UNKNOWN
                and dispatch.is_composite(op)
            ):
                with RecordingMode(self):  # autograd would have decomposed it
                    return dispatch.call_composite(op, args, kwargs)
            for tensor in tensors_in([args, list(kwargs.values())]) if has_lazy else ():
                if type(tensor) is LazyTensor and tensor.lazy_storage.owner is not self:
                    self._take_in(tensor)
            return self.recorder.handle(op, args, kwargs, has_lazy)

    def _take_in(self, tensor: Any) -> None:
        owner = tensor.lazy_storage.owner
        owner.drain()
        if owner.is_open:  # on another thread
            owner.real_tensor(tensor, may_write=True)
        elif is_lazy(tensor):
            self.adopt(owner, tensor.lazy_storage)

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op on lazy tensors that has come past no dispatch mode, such as one of the caller's loss."""
        tensors = [each for each in tensors_in([args, list(kwargs.values())]) if type(each) is LazyTensor]
        with self.graph.lock, dispatch.without_torch_functions():
            self.drain()
            is_unwatched = (
                autograd.is_in_backward() and not is_in_recorded_pass() and not torch.is_grad_enabled()
            )
            if is_unwatched or not (self.is_open or any(map(is_lazy, tensors))):
                data = {
                    id(each): each.lazy_storage.owner.real_tensor(each, may_write=True) for each in tensors
                }
                return call_on_real_tensors(op, args, kwargs, data, self.graph.new_storage)
            step = self.successor()
            returned = step.handle(op, args, kwargs, True)
            if not step.graph.budget.has_calls and not is_in_recorded_pass():
                step.finish_read(returned, tensors)
            return returned

    def finish_read(self, returned: Any, operands: list[LazyTensor]) -> None:
        """An op on an earlier step's result runs at once, unless it gives a view or has a graph."""
        storages = {each.lazy_storage for each in operands}
        results = [
            each for each in tensors_in(returned) if is_lazy(each) and each.lazy_storage not in storages
        ]
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        if results and not (has_graph and any(each.is_floating_point() for each in results)):
            self.finish(only=[each.lazy_storage for each in results])

    def real_tensor(self, tensor: LazyTensor, *, may_write: bool) -> Tensor:
        with self.graph.lock:
            self.drain()
            if not is_lazy(tensor):
                with self.suspended():
                    return tensor.view_of(tensor.lazy_storage.real)
            step: Any = tensor.lazy_storage.owner
            step = step.successor(tensor.lazy_storage)
            step.recorder.counts["unplanned"] += may_write
            return step.syncs.real_tensors(
                [tensor], [tensor] * (may_write or not step.graph.budget.has_calls)
            )[0]

    # What the write barrier tells of the step's inputs

    def count_copy(self, copy: Tensor) -> None:
        with self.graph.lock:
            if self.is_open:
                self.graph.memory.allocate(copy, eager_bytes=0)
                self.syncs.executor.count_allocation()

    def before_reshard(self) -> None:
        """FSDP is about to free parameters, so what the caller holds can no longer be computed from them.

        The largest results, such as logits, are usually not read, and the root's parameters usually stay.
        """
        with self.graph.lock:
            self.drain()
            if self.is_open:
                most = self.graph.budget.size() // 2 if len(self.recorder.scopes) <= 1 else float("inf")
                held = [each for each in self.graph.lazy_storages() if each.is_held_by_caller()]
                self.syncs.pin(
                    [
                        each
                        for each in held
                        if each.nbytes <= most
                        and (self.recorder.scopes or not self.graph.budget.has_backward)
                    ]
                )

    # The backward pass

    def backward(
        self, run: Callable[[], Any], nodes: list[Any], *, creates_graph: bool, accumulates: bool
    ) -> Any:
        graph, budget = self.graph, self.graph.budget
        is_outermost = not self.recorder.scopes and not is_in_recorded_pass()
        is_plain_pass = not dispatch.is_being_transformed() and not graph.is_dry
        ends = is_outermost and is_plain_pass and (accumulates or not creates_graph)
        if ends and not budget.has_backward:  # many loops clear them between the two passes
            budget.earlier_gradients = sum(member.gradient_bytes() for member in budget.members)
        for member in budget.members if creates_graph else ():
            if member.traces is not None:
                member.traces.note_gradients_of_gradients()
        had_backward, budget.has_backward = budget.has_backward, True
        self.syncs.executor.may_run_ahead = True
        backward = BackwardPass(
            graph, self.syncs, RecordingMode, functools.partial(self._begin_last_sync, True) if ends else None
        )
        try:
            # On one thread, the ops of several devices come in the same order at every step.
            with (
                without_collecting(),
                torch.autograd.set_multithreading_enabled(False),
                backward.over(
                    nodes,
                    self.has_recorded,
                    postpones=accumulates and not creates_graph and is_plain_pass,
                    is_midway=is_outermost and is_plain_pass and not ends,
                ),
                self.recording(None),
            ):
                returned = run()
            self.drain()
            if ends:
                self.finish()
        except BaseException as error:
            if is_outermost:
                self._abort(error)
                for clear in backward.after_failure:
                    clear()
            raise
        budget.has_backward = had_backward or ends
        return returned

    def has_recorded(self, node: Any) -> bool:
        return self.recorder.locations.get(autograd.sequence_number(node)) is not None

    # The end

    def _begin_last_sync(self, in_turn: bool = False) -> None:
        with self.graph.lock:
            self._size = self.graph.budget.limit(
                [self.graph.budget.device], is_last=True, held=self.graph.memory.bytes
            ).sizes[0]
            begin_last_sync(self.graph, self.syncs, in_turn=in_turn)

    def drain(self) -> None:
        """Nothing can be recorded while a sync point is under way."""
        with self.graph.lock:
            if self.syncs.batch is not None and not self.syncs.is_suspended:
                self.syncs.drain()
            if self.is_open and self.syncs.has_ended:
                self._close()

    def finish(self, only: list[Storage] | None = None) -> None:
        """With `only`, no other tensor becomes ordinary, as an op that is under way may have it."""
        with self.graph.lock:
            self.drain()
            try:
                if self.is_open:
                    self._begin_last_sync()
            except GraphoptError as error:
                if self.graph.unstored:  # it is tried again when they are read, and holds up no other step
                    _thread.steps = [ref for ref in _thread.steps if ref() is not self]
                    if not self.graph.budget.has_calls:
                        error.args = (f"{error}. {_UPDATE_IS_PENDING}",)
                raise
            self.drain()
            self._make_ordinary(only)

    def store(self) -> None:
        """Brings the streamed tensors that it has written up to date."""
        with self.graph.lock:
            self.drain()
            if self.graph.unstored and (self.graph.budget.has_calls or self.graph.budget.has_backward):
                self.syncs.sync()
            elif self.graph.unstored:
                self.finish()

    def discard(self) -> None:
        """Ends the step at once. The streamed tensors that it was to write are lost."""
        with self.graph.lock:
            self.syncs.batch, self.syncs.has_ended = None, True
            self.drain()

    def _abort(self, error: BaseException) -> None:
        """After the caller's own error, its results are still computed. After any other they stay lazy."""
        self.graph.budget.has_backward = False
        try:
            if isinstance(error, Exception) and not isinstance(error, GraphoptError):
                with suppress(GraphoptError):
                    self.finish()
            self.drain()
        finally:
            self.syncs.has_ended = True
            self.drain()
            self._make_ordinary(None)
        if self.syncs.has_failed and not isinstance(error, torch.OutOfMemoryError | KeyboardInterrupt):
            traceback.clear_frames(error.__traceback__)  # they hold the failed run's tensors
            self._compute_earlier_results()

    def _compute_earlier_results(self) -> None:
        """Eager mode has those from before the kernel that failed. Lazy ones would hold their inputs."""
        with suppress(Exception):
            for storage in self.graph.lazy_storages():
                if storage.is_held_by_caller() and storage.nbytes <= self.graph.budget.negligible_size():
                    self.successor(storage).finish()

    def _close(self) -> None:
        self.is_open = False
        executor = self.syncs.executor
        if self.graph.budget.has_backward and executor.has_finished:
            update_reports(self.graph, executor, self.recorder, self._size)
        elif self.graph.budget.largest_store and executor.has_finished and not self.graph.budget.has_calls:
            self.graph.budget.members[0].update_plans = executor.plans
        executor.close()
        self.graph.copies.clear()
        while self.graph.unstored:  # after an error
            self.graph.unstored.popitem()[0].drop_new_contents()

    def _make_ordinary(self, only: list[Storage] | None) -> None:
        if not dispatch.is_being_transformed():
            for storage in self.graph.storages() if only is None else only:
                storage.make_ordinary()


def _awaits_backward(storages: list[Storage]) -> bool:
    return any(tensor.requires_grad for storage in storages for tensor in storage.tensors())
