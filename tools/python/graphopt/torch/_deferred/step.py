"""One step: the calls of a model that await a backward pass, and that pass."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphopt.torch._compat.collector import without_collecting
from graphopt.torch._deferred import _private, leftovers
from graphopt.torch._deferred.budgets import Limit, budget_bytes
from graphopt.torch._deferred.calls import Meta, meta_of
from graphopt.torch._deferred.inputs import Inputs
from graphopt.torch._deferred.recorder import Recorder
from graphopt.torch._deferred.stops import Loan, Stops, alive
from graphopt.torch._deferred.tape import Node, Tape, Value, ancestors
from graphopt.torch._deferred.tensors import Deferred, Result, Saved, Storage
from graphopt.torch._private import no_autocast, version_of

if TYPE_CHECKING:
    from graphopt.torch._deferred.trainee import Trainee

_SMALL_BYTES = 4096  # a result this small, such as a loss, is computed whether or not it is read


class Step:
    def __init__(self, trainee: "Trainee", device: torch.device, *, is_dry: bool = False) -> None:
        """A dry step is only recorded."""
        self.trainee, self.device, self.is_dry = trainee, device, is_dry
        self.members = [trainee]  # all whose calls it has
        self.tape = Tape()
        self.stops = Stops(self)
        self.inputs = Inputs(self)
        self.recorder = Recorder(self)
        self.is_open = True
        self.has_backward = False
        self.is_sharded = _private.is_under_fsdp()
        self.is_in_call = False  # of the model, as opposed to the caller's own ops on its results
        self.follows_data = False  # another batch of the same shape may take more memory
        self.scopes: dict[int, str] = {}  # by the id of a module
        self.leaves: dict[int, Tensor] = {}  # by id: those that may have a deferred `grad`
        self.eager_bytes = self.eager_peak = 0  # what eager mode would hold by now, and at most
        self.unplanned_bytes = 0  # the results of ops that ran at once
        self.earlier_gradients = 0  # bytes of them, from batches that it accumulates on
        self.fresh: list[weakref.ref[Deferred]] = []  # made since the caller last had control
        self._tensors: list[weakref.ref[Deferred]] = []
        self._saved: list[weakref.ref[Saved]] = []
        self._first_call_saved: int | None = None  # how many of those
        self.pieces: list[Any] = []  # the graphs of torch.compile's that it has run
        self._depth = 0  # of `recording`
        self._awaits_engine = False

    def device_bytes(self, meta: Meta) -> int:
        return meta.nbytes if meta.device.type == self.device.type else 0

    def note_unplanned(self, tensors: list[Tensor]) -> None:
        self.unplanned_bytes += sum(self.device_bytes(meta_of(tensor)) for tensor in tensors)

    def note_read(self, tensors: list[Tensor]) -> None:
        """The model's Python looks at these.

        A yes or no about the batch, such as about its mask, is harmless.
        """
        if self.is_open and self.is_in_call and not self.follows_data:
            with _private.without_torch_functions():
                self.follows_data = not all(map(_is_flag_of_batch, tensors))

    def count_gradients(self) -> None:
        if not self.has_backward:
            self.earlier_gradients = sum(member.gradient_bytes() for member in self.members)

    def successor(self) -> "Step":
        return self.trainee.step_on(self.device)

    # Recording

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self._depth > 0:
            yield
            return
        self._depth += 1
        try:
            with (
                without_collecting(),
                self.recorder,
                torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack),
            ):
                yield
        finally:
            self._depth -= 1
            self._show_results()
        if self.is_open and self.inputs.writes and not self._awaits_engine:
            self.stops.flush()
        self.guard_inputs()

    def guard_inputs(self) -> None:
        """Does nothing unless the caller is about to have control."""
        if self.is_open and self._depth == 0 and not self._awaits_engine and not self.is_dry:
            self.inputs.guard()

    def is_recording(self) -> bool:
        return self._depth > 0

    def _show_results(self) -> None:
        for tensor in alive(self.fresh):
            tensor.__class__ = Result
        self._tensors += self.fresh
        self.fresh = []

    def end_call(self) -> None:
        if self._first_call_saved is None:
            self._first_call_saved = len(self._saved)

    def is_abandoned(self) -> bool:
        """Whether the caller has dropped the first call's graph, so that no backward pass can come for it."""
        return self.is_idle() and not alive(self._saved[: self._first_call_saved])

    def is_idle(self) -> bool:
        return self._depth == 0 and not _private.is_in_backward() and self._first_call_saved is not None

    def _pack(self, tensor: Tensor) -> Any:
        with _private.without_torch_functions():
            if isinstance(tensor, Deferred) and tensor.storage_.real is None and self.is_open:
                saved = Saved(tensor.storage_, self.recorder.value_of(tensor))
                self._saved.append(weakref.ref(saved))
                return saved
            # A node that held its own result would never be freed.
            is_result = tensor.grad_fn is not None and _private.base_of(tensor) is tensor
            return tensor.detach() if is_result else tensor, version_of(tensor), weakref.ref(tensor)

    def _unpack(self, saved: Any) -> Tensor:
        if type(saved) is not Saved:
            tensor, version, original = saved
            with _private.without_torch_functions():
                if (original := original()) is not None and version_of(original) != version:
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified by an "
                        "inplace "
                        f"operation: a {list(tensor.shape)} tensor"
                    )
            return tensor
        step = self if self.is_open else self.successor()
        step.watch_engine()
        value = step.recorder.own(saved.value)
        storage = Storage(step, value, 0)
        tensor = Deferred.make(storage, (), value)
        tensor.saved_ = saved  # eager mode holds its memory for as long
        return tensor

    def dispatch(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op on deferred tensors that has come past no recorder."""
        with _private.without_torch_functions():
            if not self.is_open:
                return _run_on_real_tensors(op, args, kwargs)
            self.watch_engine()
            try:
                returned = self.recorder.handle(op, args, kwargs, True)
            finally:
                if self._depth == 0 and not self._awaits_engine:
                    self._show_results()
            if self.inputs.writes:  # nothing watches what reads their targets next
                self.stops.flush()
            self.guard_inputs()
            return returned

    def watch_engine(self) -> None:
        """Ends the step with a backward pass that started from a real tensor."""
        if self._depth == 0 and not self._awaits_engine and _private.is_in_backward():
            self._awaits_engine = True
            _private.after_backward(self.finish)

    def backward(self, run: Callable[[], Any], *, ends: bool = True) -> Any:
        if self._depth > 0 or not ends:
            with self.recording():
                return run()
        self._awaits_engine = True
        self.inputs.settle()
        self.count_gradients()  # many loops clear them between the two passes
        self.stops.progress.may_run_ahead = True
        with without_collecting():
            try:
                with self.recording():
                    returned = run()
            except BaseException:
                self.abort()
                raise
            self.finish()
        return returned

    # What it holds, and what it may

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets ops run, as they were recorded: autocast has had its say. oneDNN's LSTM looks at the grad
        mode.
        """
        with _private.without_torch_functions(), no_autocast(), torch.enable_grad():
            if not self.is_open:
                yield
                return
            recorder, was_suspended = self.recorder, self.recorder.is_suspended
            recorder.is_suspended = True
            try:
                with _private.without_mode(recorder):
                    yield
            finally:
                recorder.is_suspended = was_suspended

    def saved(self) -> list[Saved]:
        return alive(self._saved)

    def held_storages(self) -> list[Storage]:
        self._tensors = [ref for ref in self._tensors if ref() is not None]
        self.fresh = [ref for ref in self.fresh if ref() is not None]
        storages = (tensor.storage_ for tensor in alive([*self._tensors, *self.fresh]))
        return [each for each in dict.fromkeys(storages) if each.real is None and each.step is self]

    def limit(self, *, is_last: bool) -> Limit:
        peak = max(self.eager_peak, self.trainee.largest_peak)
        budgets = [member.budget for member in self.members]
        if all(budget.is_free_memory() for budget in budgets):
            free = budget_bytes(budgets[0], peak, self.device)
            return Limit(free, free, is_free_memory=True)
        budget = max(
            (each for each in budgets if not each.is_free_memory()),
            key=lambda each: budget_bytes(each, peak, self.device),
        )
        size = budget_bytes(budget, peak, self.device)
        # A share is not known in bytes until the step has been seen whole.
        may_exceed = budget.share == 0 or (budget.share is not None and not is_last)
        return Limit(size, size - self.earlier_gradients, may_exceed=may_exceed)

    # The end

    def _results_to_give(self) -> list[Storage]:
        held = self.held_storages()
        return [
            each for each in held if each.value.node.is_backward or each.value.meta.nbytes <= _SMALL_BYTES
        ]

    def finish(self) -> None:
        if not self.is_open:
            return
        self.inputs.settle()
        given = self._results_to_give()
        unread = [storage.value for storage in self.held_storages() if storage not in given]
        unread += [saved.value for saved in self.saved()]
        with _private.without_torch_functions():
            starts = leftovers.starting_points(unread)
        if given or starts or self.inputs.writes or self.has_backward:
            self.stops.stop(given, {value: Loan(0, []) for value in starts}, "end")
        if self.has_backward:
            self.trainee.note_finished(self)
        self._close()

    def abort(self) -> None:
        """After an error, the parameters get no gradients from this step, and what was recorded stays
        readable.
        """
        if self.is_open:
            for key in self.stops.deferred_gradients():
                self.leaves[key].grad = None
            self._close()

    def _close(self) -> None:
        self.inputs.settle()
        self._show_results()
        holders: list[Storage | Saved] = [*self.held_storages(), *self.saved()]
        with self.suspended():
            recipes = leftovers.recipes_of([each.value for each in holders], is_sharded=self.is_sharded)
        for tensor in alive(self._tensors):
            if tensor.storage_.step is self:
                tensor.storage_.value = tensor.value_ = _bare(tensor.value_)
                tensor.version_ = -1
        for holder, recipe in zip(holders, recipes, strict=True):
            holder.value = recipe
        self.is_open = False
        for piece in self.pieces:
            piece.was_alone = len(self.pieces) == 1
        self.stops.close()
        del self.tape, self.inputs, self.recorder, self.leaves
        self._tensors, self._saved = [], []


def _is_flag_of_batch(tensor: Tensor) -> bool:
    if tensor.dtype != torch.bool or tensor.numel() != 1:
        return False
    if not isinstance(tensor, Deferred):
        return True
    value = tensor.storage_.value
    return value.is_light and all(node.call.role != "draw" for node in ancestors([value]))


def _bare(value: Value) -> Value:
    """Its type alone, so that a loss that the caller keeps does not keep its whole tape."""
    return Value(value.meta, Node(value.node.call, (), 0, "", False), -1, 0, False)


def _run_on_real_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    originals: dict[int, Tensor] = {}

    def real(item: Any) -> Any:
        if not isinstance(item, Deferred):
            return item
        tensor = item.real_tensor()
        originals[id(tensor)] = item
        return tensor

    real_args, real_kwargs = _private.tree_map(real, (args, kwargs))
    returned = op(*real_args, **real_kwargs)
    if not isinstance(returned, Tensor) or id(returned) not in originals:
        return returned
    original = originals[id(returned)]
    if torch.Tag.inplace_view in op.tags:
        _private.restride(original, returned.shape, returned.stride(), returned.storage_offset())
        original.storage_, original.views_ = Storage(original.storage_.step, original.value_, 0), ()
        original.storage_.real = returned
    return original
