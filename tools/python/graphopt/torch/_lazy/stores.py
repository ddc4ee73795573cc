"""The contents of streamed tensors, and the stores by which a sync point brings them up to date."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import dispatch
from graphopt.torch._lazy import barrier, updates
from graphopt.torch._lazy.backing import Kind, Tiers
from graphopt.torch._lazy.calls import Meta
from graphopt.torch._lazy.graph import CannotDefer, Graph
from graphopt.torch._lazy.tape import Value, sources
from graphopt.torch._lazy.tensor import Storage
from graphopt.torch._run import offload
from graphopt.torch._run.host_buffers import drop_pages


class StreamedStorage:
    """Its contents are in its backing memory, unless a step has newer ones that it has yet to store."""

    def __init__(self, tiers: Tiers, meta: Meta, kind: Kind = Kind.STATE) -> None:
        self.tiers, self.meta, self._kind = tiers, meta, kind
        self.backing: Tensor | None = None
        self.resident: Tensor | None = None  # in place of that: a tensor that was assigned to `data`
        self.step: Any = None  # that has the newer contents
        self.is_valid = False  # its backing memory has been written whole
        self.is_half_updated = False  # it is a weight of an update that has failed
        self.writes = 0
        self.is_exposed = False  # the script has its backing memory's address, and may use that at any time
        self.is_known_to_kernels = False  # a kernel on the GPU may have its backing memory's address
        self._is_of_backward = False  # those newer contents are a gradient of a backward pass
        self._norm: tuple[Any, Tensor] | None = None  # a call, and its result on the present contents
        self.arrays: list[weakref.ref[Any]] = []  # of NumPy, that share its backing memory

    def allocate(self) -> Tensor:
        if self.backing is None:
            with dispatch.unseen():
                self.backing = self.tiers.allocate(self.meta, self._kind)
            self.tiers.storages.add(self)
        return self.backing

    def is_shared_with_numpy(self) -> bool:
        self.arrays = [ref for ref in self.arrays if ref() is not None]
        return bool(self.arrays)

    def must_stay_current(self) -> bool:
        """Whether the script can reach its backing memory unseen, so newer contents cannot be elsewhere."""
        return self.is_exposed or self.is_shared_with_numpy()

    def is_lost(self) -> bool:
        return not self.is_valid and self.resident is None and not (self.step and self.step.is_open)

    def current_backing(self) -> Tensor:
        updates.note_failures()
        if self.step is not None:
            self.step.store()
        if self.backing is None or not self.is_valid or self.is_half_updated:
            raise GraphoptError(
                f"a streamed {list(self.meta.shape)} tensor was lost to the error that interrupted its step, "
                "and the model may be half updated; clear the gradients, or load a checkpoint"
            )
        return self.backing

    def on_host(self) -> Tensor:
        """For the host to read or write now."""
        if self.resident is not None:
            return self.resident
        offload.finish_copies(backing := self.current_backing())
        self._norm = None
        if self.is_known_to_kernels:
            torch.cuda.synchronize(self.meta.device)
        return backing

    def fetch(self) -> Tensor:
        if self.resident is not None:
            return self.resident
        backing = self.current_backing()
        with dispatch.unseen():
            return offload.fetch(backing, device=self.meta.device)

    def store(self, tensor: Tensor) -> None:
        try:
            if self.step is not None:
                self.step.store()
        except GraphoptError:
            if self._kind is not Kind.WEIGHT or self.step is None:
                raise
            self.step.discard()  # loading a checkpoint ends an update that cannot go on
        barrier.announce(barrier.Access.WRITE, backing := self.allocate())
        self.is_valid, self.is_half_updated, self._norm = False, False, None
        self.writes += 1
        with dispatch.unseen():
            offload.store(tensor, backing, overlap=True)  # freeing the tensor waits for the copy
        self.note_stored()

    def stop_streaming(self) -> None:
        """An ordinary tensor is about to share the contents, so they stay on the device from now on."""
        if self.resident is None and self.must_stay_current():
            raise GraphoptError(
                "a streamed tensor cannot share its memory with an ordinary tensor once a NumPy array, its "
                "storage or its address has been taken; assign a clone of the streamed tensor"
            )
        self.resident, self.backing = self.fetch(), None

    def write_on_host(self, tensor: Tensor) -> None:
        """Of a new storage."""
        offload.finish_copies(backing := self.allocate())
        backing.copy_(tensor.detach())
        drop_pages(backing)
        self.note_stored()

    def note_stored(self) -> None:
        torch.autograd.graph.increment_version(self.allocate())  # an input that was made before is stale
        self.step, self.is_valid = None, True

    def value_in(self, graph: Graph) -> Value:
        if self in graph.unstored:
            return graph.unstored[self]
        backing = self.current_backing()
        with dispatch.unseen():
            source = graph.input(backing.clone() if self.is_shared_with_numpy() else backing, is_trained=True)
            if (value := graph.fetches.get(source.number)) is None:
                value = graph.record(torch.ops.graphopt.fetch.default, source, device=self.meta.device)
                graph.fetches[source.number] = value
        return value

    def assign(self, graph: Graph, value: Value) -> None:
        """The step's next sync point stores it."""
        if self.step not in (None, graph.owner()):
            self.step.store()
        value.owner().is_read = True
        self._is_of_backward = graph.budget.has_backward and self._kind is Kind.GRADIENT
        graph.budget.largest_store = max(graph.budget.largest_store, self.meta.nbytes)
        graph.unstored[self], self.step, self._norm = value, graph.owner(), None
        self.writes += 1
        if self._is_of_backward and (call := self.tiers.norm_call):
            op, is_of_list, args, kwargs = call
            with graph.owner().suspended(), contextlib.suppress(CannotDefer):
                self._norm = (
                    call,
                    graph.new_tensor(graph.record(op, [value] if is_of_list else value, *args, **kwargs)),
                )

    def known_norm(self, call: Any) -> Tensor | None:
        """Clipping takes the same norm at every step. The backward pass then computes it beside the gradient,
        which need not be fetched for it.
        """
        if self._kind is not Kind.GRADIENT or self.resident is not None or self.must_stay_current():
            return None
        self.current_backing()
        self.tiers.norm_call = call
        return self._norm[1].clone() if self._norm and self._norm[0] == call else None

    def drop_new_contents(self) -> None:
        """A backward pass that fails accumulates nothing. Any other write must not vanish in silence."""
        self.step, self._norm, self.is_valid = None, None, self.is_valid and self._is_of_backward


def prepare_stores(graph: Graph, given: Sequence[Storage]) -> dict[StreamedStorage, tuple[Value, Value]]:
    """For each storage, its new contents and the input that takes them.

    The plan reads that input before it overwrites it. Any other reader, such as a lazy tensor that is not
    `given` its data now, gets a copy of the old contents.
    """
    unstored, found = dict(graph.unstored), {}
    staying = [each.value for each in graph.lazy_storages() if each.value and each not in given]
    # A cached value may be dropped, and computed again.
    read_later = {id(value.data) for value in sources(staying, without_cache=True)}
    backings = [storage.allocate() for storage in unstored]
    for (storage, value), backing in zip(unstored.items(), backings, strict=True):
        target = graph.input(backing, is_trained=True)
        spared = None if id(target.data) in read_later else target.data
        barrier.announce(barrier.Access.WRITE, backing, spared)
        found[storage] = value, graph.input(backing, is_trained=True)
    return found
