"""One step: the calls of a model that await a backward pass, and that pass."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphopt._program import GraphoptError
from graphopt.torch._collector import without_collecting
from graphopt.torch._deferred import _private, leftovers
from graphopt.torch._deferred.budgets import Limit
from graphopt.torch._deferred.calls import Meta, laid_out, meta_of, stop_call
from graphopt.torch._deferred.inputs import Inputs
from graphopt.torch._deferred.progress import Progress, Stop, compute_aside
from graphopt.torch._deferred.recorder import Recorder
from graphopt.torch._deferred.tape import Node, Tape, Value
from graphopt.torch._deferred.tensors import Deferred, Result, Saved, Storage
from graphopt.torch._private import no_autocast, version_of

if TYPE_CHECKING:
    from graphopt.torch._deferred.trainee import Trainee

aten = torch.ops.aten
RUNS_AHEAD_ON = ("cuda",)  # a CPU would gain nothing, as it does the recording too
_NODES_AHEAD = 64
_SMALL_BYTES = 4096  # a result this small, such as a loss, is computed whether or not it is read


@dataclass
class _Loan:
    """A value that a stop has delivered. It counts against the budget for as long as it is held."""

    nbytes: int
    holders: list[weakref.ref[Any]]
    is_given: bool = False  # for good, so that the tape no longer has its data
    until: str = ""  # `release` or `end`, if it must stay whether or not it is held


class Step:
    def __init__(self, trainee: "Trainee", device: torch.device, *, is_dry: bool = False) -> None:
        """A dry step is only recorded."""
        self.trainee, self.device, self.is_dry = trainee, device, is_dry
        self.members = [trainee]  # all whose calls it has
        self.tape = Tape()
        self.inputs = Inputs(self.tape, self.flush)
        self.recorder = Recorder(self)
        self.progress = Progress(self.tape, trainee.planner, device, trainee.rates(device))
        self.is_open = True
        self.has_backward = False
        self.scopes: dict[int, str] = {}  # by the id of a module
        self.leaves: dict[int, Tensor] = {}  # by id: those that may have a deferred `grad`
        self.eager_bytes = self.eager_peak = 0  # what eager mode would hold by now, and at most
        self.unplanned_bytes = 0  # the results of ops that ran at once
        self.earlier_gradients = 0  # bytes of them, from batches that it accumulates on
        self.fresh: list[weakref.ref[Deferred]] = []  # made since the caller last had control
        self._tensors: list[weakref.ref[Deferred]] = []
        self._saved: list[weakref.ref[Saved]] = []
        self._first_call_saved: int | None = None  # how many of those
        self._loans: dict[Value, _Loan] = {}
        self.pieces: list[Any] = []  # the graphs of torch.compile's that it has run
        self._returned: dict[int, tuple[Any, int, Value]] = {}  # by the id of a copy: it, its version and its value
        self._returning: list[Value] = []
        is_on_card = device.type == "cuda" and _private.active_fake_mode() is None
        self._stream: Any = torch.cuda.current_stream(device) if is_on_card else None
        self.next_run_ahead = _NODES_AHEAD if device.type in RUNS_AHEAD_ON and not is_dry else math.inf
        self._depth = 0  # of `recording`
        self._awaits_engine = False

    def device_bytes(self, meta: Meta) -> int:
        return meta.nbytes if meta.device.type == self.device.type else 0

    def note_unplanned(self, tensors: list[Tensor]) -> None:
        self.unplanned_bytes += sum(self.device_bytes(meta_of(tensor)) for tensor in tensors)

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
            with without_collecting(), self.recorder, torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._depth -= 1
            self._show_results()
        if self.is_open and self.inputs.writes and not self._awaits_engine:
            self.flush()

    def is_recording(self) -> bool:
        return self._depth > 0

    def _show_results(self) -> None:
        for tensor in _alive(self.fresh):
            tensor.__class__ = Result
        self._tensors += self.fresh
        self.fresh = []

    def end_call(self) -> None:
        if self._first_call_saved is None:
            self._first_call_saved = len(self._saved)

    def is_abandoned(self) -> bool:
        """Whether the caller has dropped the first call's graph, so that no backward pass can come for it."""
        is_idle = self._depth == 0 and not _private.is_in_backward() and self._first_call_saved is not None
        return is_idle and not _alive(self._saved[: self._first_call_saved])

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
                        "one of the variables needed for gradient computation has been modified by an inplace "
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
                self.flush()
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
        self.count_gradients()  # many loops clear them between the two passes
        self.progress.may_run_ahead = True
        with without_collecting():
            try:
                with self.recording():
                    returned = run()
            except BaseException:
                self._abort()
                raise
            self.finish()
        return returned

    # Stops

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets ops run, as they were recorded: autocast has had its say. oneDNN's LSTM looks at the grad mode."""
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

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """All of a plan runs on one stream, whichever the caller is on when it needs data."""
        current = self._stream and torch.cuda.current_stream(self.device)
        if current == self._stream:
            yield
            return
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def run_ahead(self) -> None:
        """The recorder calls this once the tape has `next_run_ahead` nodes."""
        self.next_run_ahead = len(self.tape.nodes) + _NODES_AHEAD
        with self.suspended(), self._on_own_stream():
            self.progress.run_ahead(lambda: self._limit_for_plans(is_last=False))

    def flush(self) -> None:
        """Runs the writes to real tensors, and makes the gradients so far real."""
        if self.inputs.writes or self._deferred_gradients():
            self._stop([], {})

    def read_all(self, tensors: Sequence[Deferred]) -> list[Tensor]:
        """Their data, which the caller must not change."""
        with _private.without_torch_functions():
            is_recorded = [self.is_open and each.storage_.real is None for each in tensors]
            values = [self.recorder.value_of(each) if is_on else None for each, is_on in zip(tensors, is_recorded, strict=True)]
            pairs = [(value, each) for value, each in zip(values, tensors, strict=True) if value is not None]
            needed = {value: _Loan(0, [weakref.ref(each)]) for value, each in pairs if not value.is_light and value not in self._loans}
            if needed:
                self._stop([], needed)
            with self.suspended():
                found = iter(compute_aside([value for value, _ in pairs]) if pairs else ())
            return [each.real_tensor() if value is None else next(found) for value, each in zip(values, tensors, strict=True)]

    def hand_over(self, storages: Sequence[Storage]) -> None:
        """Gives each real memory of its own."""
        planned = []
        for storage in dict.fromkeys(storage for storage in storages if storage.real is None):
            if self.is_open and storage.step is self and not storage.value.is_light:
                planned.append(storage)
                continue
            with self.suspended():
                value = storage.value
                (data,) = compute_aside([value])
                storage.real = laid_out(data.clone() if value.owner().data is not None else data, value.meta.order)
            self.unplanned_bytes += storage.nbytes
        for storage in planned:
            # Ops on the tape may still read the present contents, unless there are none to speak of.
            template = storage.value.node.call.template
            if template is None or "empty" not in str(template.op):
                with _private.without_torch_functions():
                    storage.value = self.recorder.record(aten.clone.default, storage.value)
        if planned:
            self._stop(planned, {})

    def release(self, *, is_root: bool = False, given: Sequence[Storage] = ()) -> None:
        """Parameters are about to be freed, so what the caller holds can no longer be computed from them."""
        held = [storage.value for storage in self._held_storages() if storage not in given and not storage.value.is_light]
        late = [value for value in held if value.node.is_backward]
        if not self.has_backward:
            # The root's parameters usually stay, and its largest results are usually not read.
            loans = {value: _Loan(0, [], until="end") for value in held if not is_root or 16 * value.meta.nbytes <= self.eager_peak}
        else:
            loans = {value: _Loan(0, [], until="release") for value in late}
            with self.suspended():
                leftovers.protect([value for value in held if not value.node.is_backward], from_release=True)
        gradients = {storage.value for storage in self._deferred_gradients().values()}
        earlier = [loan for value, loan in self._loans.items() if loan.until == "release" and value not in loans]
        self._stop(given, {value: loan for value, loan in loans.items() if value not in gradients and (value not in self._loans or self._loans[value].until != loan.until)})
        for loan in earlier:
            loan.until = ""

    def give(self, tensors: Sequence[Deferred], *, releases: bool, may_return: bool = False) -> list[Tensor]:
        """Real tensors for these. With `may_return` they are copies, and `returned_value` knows them again."""
        with _private.without_torch_functions():
            values = [self.recorder.value_of(tensor) for tensor in tensors]
            if may_return:
                tensors = [self.recorder.new_tensor(self.recorder.record(aten.clone.default, value)) for value in values]
            storages = list(dict.fromkeys(tensor.storage_ for tensor in tensors))
            self._returning = values * may_return
            self.release(given=storages) if releases else self._stop(storages, {})
            self._returning = []
            real = [tensor.real_tensor().detach() for tensor in tensors]
            for tensor, value, each in zip(tensors, values, real, strict=True):
                if (loan := self._loans.get(tensor.storage_.value)) is not None:
                    loan.holders.append(weakref.ref(each))
                if may_return:
                    self._returned[id(each)] = (weakref.ref(each), version_of(each), value)
        return real

    def returned_value(self, tensor: Tensor) -> Value | None:
        ref, version, value = self._returned.get(id(tensor), (lambda: None, 0, None))
        return value if ref() is tensor and version_of(tensor) == version else None

    def _held_values(self) -> list[Value]:
        """The latest first."""
        self._returned = {key: entry for key, entry in self._returned.items() if entry[0]() is not None}
        returned = [entry[2] for entry in self._returned.values()]
        return [*self._returning, *(storage.value for storage in reversed(self._held_storages())), *returned]

    def _held_storages(self) -> list[Storage]:
        self._tensors = [ref for ref in self._tensors if ref() is not None]
        self.fresh = [ref for ref in self.fresh if ref() is not None]
        storages = (tensor.storage_ for tensor in _alive([*self._tensors, *self.fresh]))
        return [each for each in dict.fromkeys(storages) if each.real is None and each.step is self]

    def _deferred_gradients(self) -> dict[int, Storage]:
        with _private.without_torch_functions():
            gradients = {key: leaf.grad for key, leaf in self.leaves.items()}
            return {key: each.storage_ for key, each in gradients.items() if isinstance(each, Deferred) and not each.requires_grad}

    def _take_back(self) -> list[Value]:
        """Ends the loans that nothing holds any more."""
        gone = [value for value, loan in self._loans.items() if not loan.until and not _alive(loan.holders)]
        for value in gone:
            loan = self._loans.pop(value)
            if loan.is_given:
                self.eager_bytes -= loan.nbytes
            elif value.node.call.template is not None and value.node.call.role != "write":
                value.data = None
        return gone

    def add_stop(self, given: Sequence[Storage], loans: dict[Value, _Loan], role: str) -> list[Value]:
        gone, wanted = self._take_back(), [*(storage.value for storage in given), *loans]
        self.tape.add(stop_call(role, len(given), len(loans)), [*wanted, *gone], is_backward=self.has_backward)
        return wanted

    def _stop(self, given: Sequence[Storage], loans: dict[Value, _Loan], role: str = "stop") -> None:
        if self.is_dry:
            return self._stop_dry(given, loans)
        gradients = self._deferred_gradients()
        given = [storage for storage in dict.fromkeys([*given, *gradients.values()]) if storage.real is None]
        wanted = self.add_stop(given, loans, role)
        stop = Stop(
            wanted,
            list(self.inputs.writes),
            lambda: self._limit_for_plans(is_last=role == "end"),
            sum(loan.nbytes for loan in self._loans.values()),
            self._held_values,
            lambda: [saved.value for saved in reversed(_alive(self._saved))] if self.has_backward else [],
            role == "end",
        )
        sizes = [self.device_bytes(value.owner().meta) for value in loans]
        with self.suspended(), self._on_own_stream():
            try:
                data = self.progress.advance(stop)
            except BaseException:
                self._abort()
                raise
            self.inputs.finish_writes()
            for storage, tensor in zip(given, data, strict=False):
                self._give(storage, tensor)
            for (value, loan), size, tensor in zip(loans.items(), sizes, data[len(given) :], strict=True):
                self.progress.disown(value)
                value.data, loan.nbytes, self._loans[value] = tensor, size, loan
            for key in gradients:
                leaf = self.leaves.pop(key)
                deferred, leaf.grad = leaf.grad, leaf.grad.real_tensor()
                if (loan := self._loans.get(deferred.storage_.value)) is not None:
                    loan.holders.append(weakref.ref(leaf.grad))

    def _stop_dry(self, given: Sequence[Storage], loans: dict[Value, _Loan]) -> None:
        """A single number, such as a loss that is logged, reads as 1."""
        if given or any(value.meta.elements() > 1 or not value.meta.dtype.is_floating_point for value in loans):
            raise GraphoptError(
                f"{self.recorder.scope or 'the model'} reads the data of a tensor that depends on the parameters, "
                "so its step cannot be known without running it"
            )
        self.add_stop(given, loans, "stop")
        with self.suspended():
            for value, loan in loans.items():
                value.data, self._loans[value] = torch.ones(value.meta.shape, dtype=value.meta.dtype), loan

    def _give(self, storage: Storage, tensor: Tensor) -> None:
        value = storage.value
        # The tape, or another storage with the same value, keeps the original.
        is_shared = value in self._loans or (value.owner().data is not None and not self.progress.gives_up(value.owner()))
        storage.real = laid_out(tensor.clone() if is_shared else tensor.detach(), value.meta.order)
        if value not in self._loans:
            self._loans[value] = _Loan(storage.nbytes, [weakref.ref(storage.real)], is_given=True)
            storage.nbytes = 0

    def _limit_for_plans(self, *, is_last: bool) -> Limit:
        expected = 0 if is_last else self.trainee.unplanned_bytes
        return self.limit(is_last=is_last).less(max(self.unplanned_bytes, expected))

    def limit(self, *, is_last: bool) -> Limit:
        peak = max(self.eager_peak, self.trainee.largest_peak)
        budgets = [member.budget for member in self.members]
        if all(budget.is_free_memory() for budget in budgets):
            free = budgets[0].in_bytes(peak, self.device)
            return Limit(free, free, is_free_memory=True)
        budget = max((each for each in budgets if not each.is_free_memory()), key=lambda each: each.in_bytes(peak, self.device))
        size = budget.in_bytes(peak, self.device)
        # A share is not known in bytes until the step has been seen whole.
        may_exceed = budget.share == 0 or (budget.share is not None and not is_last)
        return Limit(size, size - self.earlier_gradients, may_exceed=may_exceed)

    # The end

    def results_to_give(self) -> list[Storage]:
        held = self._held_storages()
        return [each for each in held if each.value.node.is_backward or each.value.meta.nbytes <= _SMALL_BYTES]

    def finish(self) -> None:
        if not self.is_open:
            return
        given = self.results_to_give()
        unread = [storage.value for storage in self._held_storages() if storage not in given]
        unread += [saved.value for saved in _alive(self._saved)]
        with _private.without_torch_functions():
            starts = leftovers.starting_points(unread)
        if given or starts or self.inputs.writes or self.has_backward:
            self._stop(given, {value: _Loan(0, []) for value in starts}, "end")
        if self.has_backward:
            self.trainee.note_finished(self)
        self._close()

    def _abort(self) -> None:
        """After an error, the parameters get no gradients from this step, and what was recorded stays readable."""
        if self.is_open:
            for key in self._deferred_gradients():
                self.leaves[key].grad = None
            self._close()

    def _close(self) -> None:
        self._show_results()
        storages, saved = self._held_storages(), _alive(self._saved)
        with self.suspended():
            recipes = leftovers.recipes_of([each.value for each in (*storages, *saved)])
        for tensor in _alive(self._tensors):
            if tensor.storage_.step is self:
                tensor.storage_.value = tensor.value_ = _bare(tensor.value_)
                tensor.version_ = -1
        for holder, recipe in zip((*storages, *saved), recipes, strict=True):
            holder.value = recipe
        self.is_open = False
        for piece in self.pieces:
            piece.was_alone = len(self.pieces) == 1
        del self.tape, self.inputs, self.recorder, self.progress, self.leaves, self._loans
        self._tensors, self._saved, self._returned = [], [], {}


def _alive(refs: Sequence[weakref.ref[Any]]) -> list[Any]:
    return [each for ref in refs if (each := ref()) is not None]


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
