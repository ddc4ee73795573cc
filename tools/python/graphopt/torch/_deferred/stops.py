"""Where a step needs data: what is asked for, who holds it afterwards, and for how long."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphopt._core.executable import GraphoptError
from graphopt.torch._deferred import _private, leftovers
from graphopt.torch._deferred.budgets import Limit
from graphopt.torch._deferred.calls import laid_out, stop_call
from graphopt.torch._deferred.progress import Progress, Stop, compute_aside
from graphopt.torch._deferred.tape import Value
from graphopt.torch._deferred.tensors import Deferred, Storage
from graphopt.torch._private import version_of

if TYPE_CHECKING:
    from graphopt.torch._deferred.step import Step

aten = torch.ops.aten
RUNS_AHEAD_ON = ("cuda",)  # a CPU would gain nothing, as it does the recording too
_NODES_AHEAD = 64


@dataclass
class Loan:
    """A value that a stop has delivered. It counts against the budget for as long as it is held."""

    nbytes: int
    holders: list[weakref.ref[Any]]
    is_given: bool = False  # for good, so that the tape no longer has its data
    until: str = ""  # `release` or `end`, if it must stay whether or not it is held


def alive(refs: Sequence[weakref.ref[Any]]) -> list[Any]:
    return [each for ref in refs if (each := ref()) is not None]


class Stops:
    """After its step has ended, it still computes what was left unread."""

    def __init__(self, step: "Step") -> None:
        self._step, device = step, step.device
        self.progress = Progress(step.tape, step.trainee.planner, device, step.trainee.rates(device))
        self.next_run_ahead = _NODES_AHEAD if device.type in RUNS_AHEAD_ON and not step.is_dry else math.inf
        self._loans: dict[Value, Loan] = {}
        # By the id of a copy that `give` has made: the copy, its version and its value.
        self._returned: dict[int, tuple[Any, int, Value]] = {}
        self._returning: list[Value] = []
        is_on_card = device.type == "cuda" and _private.active_fake_mode() is None
        self._stream: Any = torch.cuda.current_stream(device) if is_on_card else None

    def close(self) -> None:
        del self.progress, self._loans, self._returned

    def run_ahead(self) -> None:
        """The recorder calls this once the tape has `next_run_ahead` nodes."""
        self.next_run_ahead = len(self._step.tape.nodes) + _NODES_AHEAD
        self._step.inputs.settle()
        with self._step.suspended(), self._on_own_stream():
            self.progress.run_ahead(lambda: self._limit_for_plans(is_last=False))

    def flush(self) -> None:
        """Runs the writes to real tensors, and makes the gradients so far real."""
        if self._step.inputs.writes or self.deferred_gradients():
            self.stop([], {})

    def read_all(self, tensors: Sequence[Deferred]) -> list[Tensor]:
        """Their data, which the caller must not change."""
        with _private.without_torch_functions():
            is_recorded = [self._step.is_open and each.storage_.real is None for each in tensors]
            values = [
                self._step.recorder.value_of(each) if is_on else None
                for each, is_on in zip(tensors, is_recorded, strict=True)
            ]
            pairs = [(value, each) for value, each in zip(values, tensors, strict=True) if value is not None]
            needed = {
                value: Loan(0, [weakref.ref(each)])
                for value, each in pairs
                if not value.is_light and value not in self._loans
            }
            if needed:
                self.stop([], needed)
            with self._step.suspended():
                found = iter(compute_aside([value for value, _ in pairs]) if pairs else ())
            return [
                each.real_tensor() if value is None else next(found)
                for value, each in zip(values, tensors, strict=True)
            ]

    def hand_over(self, storages: Sequence[Storage]) -> None:
        """Gives each real memory of its own."""
        planned = []
        for storage in dict.fromkeys(storage for storage in storages if storage.real is None):
            if self._step.is_open and storage.step is self._step and not storage.value.is_light:
                planned.append(storage)
                continue
            with self._step.suspended():
                value = storage.value
                (data,) = compute_aside([value])
                storage.real = laid_out(
                    data.clone() if value.owner().data is not None else data, value.meta.order
                )
            self._step.unplanned_bytes += storage.nbytes
        for storage in planned:
            # Ops on the tape may still read the present contents, unless there are none to speak of.
            template = storage.value.node.call.template
            if template is None or "empty" not in str(template.op):
                with _private.without_torch_functions():
                    storage.value = self._step.recorder.record(aten.clone.default, storage.value)
        if planned:
            self.stop(planned, {})

    def release(self, *, is_root: bool = False, given: Sequence[Storage] = ()) -> None:
        """Parameters are about to be freed, so what the caller holds can no longer be computed from them."""
        self._step.inputs.settle()
        held = [
            storage.value
            for storage in self._step.held_storages()
            if storage not in given and not storage.value.is_light
        ]
        late = [value for value in held if value.node.is_backward]
        if not self._step.has_backward:
            # The root's parameters usually stay, and its largest results are usually not read.
            loans = {
                value: Loan(0, [], until="end")
                for value in held
                if not is_root or 16 * value.meta.nbytes <= self._step.eager_peak
            }
        else:
            loans = {value: Loan(0, [], until="release") for value in late}
            with self._step.suspended():
                leftovers.protect_from_release([value for value in held if not value.node.is_backward])
        gradients = {storage.value for storage in self.deferred_gradients().values()}
        earlier = [
            loan for value, loan in self._loans.items() if loan.until == "release" and value not in loans
        ]
        self.stop(
            given,
            {
                value: loan
                for value, loan in loans.items()
                if value not in gradients
                and (value not in self._loans or self._loans[value].until != loan.until)
            },
        )
        for loan in earlier:
            loan.until = ""

    def give(self, tensors: Sequence[Deferred], *, releases: bool, may_return: bool = False) -> list[Tensor]:
        """Real tensors for these.

        With `may_return` they are copies, and `returned_value` knows them again.
        """
        with _private.without_torch_functions():
            values = [self._step.recorder.value_of(tensor) for tensor in tensors]
            if may_return:
                tensors = [
                    self._step.recorder.new_tensor(self._step.recorder.record(aten.clone.default, value))
                    for value in values
                ]
            storages = list(dict.fromkeys(tensor.storage_ for tensor in tensors))
            self._returning = values * may_return
            self.release(given=storages) if releases else self.stop(storages, {})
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
        return [
            *self._returning,
            *(storage.value for storage in reversed(self._step.held_storages())),
            *returned,
        ]

    def deferred_gradients(self) -> dict[int, Storage]:
        with _private.without_torch_functions():
            gradients = {key: leaf.grad for key, leaf in self._step.leaves.items()}
            return {
                key: each.storage_
                for key, each in gradients.items()
                if isinstance(each, Deferred) and not each.requires_grad
            }

    def _take_back(self) -> list[Value]:
        """Ends the loans that nothing holds any more."""
        gone = [value for value, loan in self._loans.items() if not loan.until and not alive(loan.holders)]
        for value in gone:
            loan = self._loans.pop(value)
            if loan.is_given:
                self._step.eager_bytes -= loan.nbytes
            elif value.node.call.template is not None and value.node.call.role != "write":
                value.data = None
        return gone

    def add_stop(self, given: Sequence[Storage], loans: dict[Value, Loan], role: str) -> list[Value]:
        gone, wanted = self._take_back(), [*(storage.value for storage in given), *loans]
        self._step.tape.add(
            stop_call(role, len(given), len(loans)), [*wanted, *gone], is_backward=self._step.has_backward
        )
        return wanted

    def stop(self, given: Sequence[Storage], loans: dict[Value, Loan], role: str = "stop") -> None:
        if self._step.is_dry:
            return self._stop_dry(given, loans)
        self._step.inputs.settle()
        gradients = self.deferred_gradients()
        given = [storage for storage in dict.fromkeys([*given, *gradients.values()]) if storage.real is None]
        wanted = self.add_stop(given, loans, role)
        stop = Stop(
            wanted,
            list(self._step.inputs.writes),
            lambda: self._limit_for_plans(is_last=role == "end"),
            sum(loan.nbytes for loan in self._loans.values()),
            self._held_values,
            lambda: (
                [saved.value for saved in reversed(self._step.saved())] if self._step.has_backward else []
            ),
            role == "end",
        )
        sizes = [self._step.device_bytes(value.owner().meta) for value in loans]
        with self._step.suspended(), self._on_own_stream():
            try:
                data = self.progress.advance(stop)
            except BaseException:
                self._step.abort()
                raise
            self._step.inputs.finish_writes()
            for storage, tensor in zip(given, data, strict=False):
                self._give(storage, tensor)
            for (value, loan), size, tensor in zip(loans.items(), sizes, data[len(given) :], strict=True):
                self.progress.disown(value)
                value.data, loan.nbytes, self._loans[value] = tensor, size, loan
            for key in gradients:
                leaf = self._step.leaves.pop(key)
                deferred, leaf.grad = leaf.grad, leaf.grad.real_tensor()
                if (given_loan := self._loans.get(deferred.storage_.value)) is not None:
                    given_loan.holders.append(weakref.ref(leaf.grad))
        if role != "end":
            self._step.guard_inputs()
        return None

    def _stop_dry(self, given: Sequence[Storage], loans: dict[Value, Loan]) -> None:
        """A single number, such as a loss that is logged, reads as 1."""
        if given or any(
            value.meta.elements() > 1 or not value.meta.dtype.is_floating_point for value in loans
        ):
            raise GraphoptError(
                f"{self._step.recorder.scope or 'the model'} reads the data of a tensor that depends on the "
                f"parameters, "
                "so its step cannot be known without running it"
            )
        self.add_stop(given, loans, "stop")
        with self._step.suspended():
            for value, loan in loans.items():
                value.data, self._loans[value] = torch.ones(value.meta.shape, dtype=value.meta.dtype), loan

    def _give(self, storage: Storage, tensor: Tensor) -> None:
        value = storage.value
        # The tape, or another storage with the same value, keeps the original.
        is_shared = value in self._loans or (
            value.owner().data is not None and not self.progress.gives_up(value.owner())
        )
        storage.real = laid_out(tensor.clone() if is_shared else tensor.detach(), value.meta.order)
        if value not in self._loans:
            self._loans[value] = Loan(storage.nbytes, [weakref.ref(storage.real)], is_given=True)
            storage.nbytes = 0

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """All of a plan runs on one stream, whichever the caller is on when it needs data."""
        current = self._stream and torch.cuda.current_stream(self._step.device)
        if current == self._stream:
            yield
            return
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def _limit_for_plans(self, *, is_last: bool) -> Limit:
        expected = 0 if is_last else self._step.trainee.unplanned_bytes
        return self._step.limit(is_last=is_last).less(max(self._step.unplanned_bytes, expected))
