"""The real tensors that a step's recorded ops read or write."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from graphopt.torch._deferred._private import base_of, is_shared_outside
from graphopt.torch._deferred.calls import Meta, meta_of
from graphopt.torch._deferred.snapshots import SMALL_BYTES, have_same_data
from graphopt.torch._deferred.tape import Value
from graphopt.torch._private import storage_id, version_of

if TYPE_CHECKING:
    from graphopt.torch._deferred.step import Step

Place = tuple[int, Meta]  # within a storage: where a tensor starts, in bytes, and how it lies


def _place_of(tensor: Tensor) -> Place:
    return tensor.storage_offset() * tensor.element_size(), meta_of(tensor)


def _overlap(a: Place, b: Place) -> bool:
    return a[0] < b[0] + b[1].nbytes and b[0] < a[0] + a[1].nbytes


class Inputs:
    """A value on the tape never changes. So before a real tensor is written, its readers get a copy.

    The recorder sees the writes within a call. For those between calls there are snapshots.
    """

    def __init__(self, step: "Step") -> None:
        self._step = step
        self._known: dict[int, dict[Place, Value]] = {}  # by storage
        self._read: set[Value] = set()  # by an op that may run again, as a write never does
        self._copied: set[Value] = set()  # at once, since NumPy may write them unseen even within a call
        self._unguarded: list[Value] = []  # those that are read from the caller's memory, with no snapshot
        self._guarded: list[Value] = []
        self._held: list[Tensor] = []  # so that no id of a storage is reused
        self.batch: set[int] = set()  # the storages of the calls' arguments
        self.writes: dict[Value, Tensor] = {}  # those that have not run yet, each with its target

    def has(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._known

    def value_of(self, tensor: Tensor, scope: str = "", *, for_write: bool = False) -> Value:
        storage, place = storage_id(tensor), _place_of(tensor)
        known = self._known.setdefault(storage, {})
        value = known.get(place)
        if value is None or not self._is_current(value, tensor):
            if self.writes and self.awaits_write(tensor):
                self._step.stops.flush()
            value = known[place] = self._add(tensor, place[1], storage in self.batch, scope)
        if not for_write and value not in self._read:
            self._read.add(value)
            self._watch(value)
        return value

    def _is_current(self, value: Value, tensor: Tensor) -> bool:
        if value.data is None:
            return True
        if value in self._copied:
            with self._step.suspended():
                return have_same_data(value.data, tensor.detach())
        if value.snapshot is not None:
            with self._step.suspended():
                return value.snapshot.is_of(value.data)
        is_alias = storage_id(value.data) == storage_id(tensor)
        return is_alias and (value.node.call.role == "write" or value.version == version_of(tensor))

    def _add(self, tensor: Tensor, meta: Meta, is_batch: bool, scope: str) -> Value:
        is_light = not (tensor.requires_grad or isinstance(base_of(tensor), nn.Parameter))
        role = "data" if is_batch else "parameter"
        value = self._step.tape.add_input(meta, role, tensor.detach(), is_light, scope)
        value.source, value.version = tensor, version_of(tensor)
        self._held.append(tensor)
        return value

    def _watch(self, value: Value) -> None:
        data = value.data
        if data is not None and value.is_light and data.nbytes <= SMALL_BYTES and is_shared_outside(data):
            with self._step.suspended():
                value.data, value.source = data.clone(), None
            self._step.note_unplanned([data])
            self._copied.add(value)
        else:
            self._unguarded.append(value)

    def guard(self) -> None:
        """The caller is about to have control."""
        waiting = [value for value in self._unguarded if value.data is not None]
        if waiting:
            self._unguarded = [value for value in self._unguarded if value.data is None]
            self._guarded += waiting
            with self._step.suspended():
                for value in waiting:
                    value.take_snapshot(is_sharded=self._step.is_sharded)

    def settle(self) -> None:
        """Ops are about to run, and some would take a snapshot's memory for written."""
        if self._guarded:
            with self._step.suspended():
                self._unguarded += [value for value in self._guarded if value.settle()]
            self._guarded = []

    def awaits_write(self, tensor: Tensor) -> bool:
        known = self._known.get(storage_id(tensor), {}) if self.writes else {}
        return any(
            value in self.writes and _overlap(place, _place_of(tensor)) for place, value in known.items()
        )

    def prepare_write(self, tensor: Tensor, *, is_deferred: bool) -> None:
        known, target = self._known.get(storage_id(tensor), {}), _place_of(tensor)
        if known:
            self.settle()
        for place, value in list(known.items()):
            is_hit = _overlap(place, target)
            # The planner orders writes only where they have the same operand.
            is_ordered = (
                is_deferred and place == target and not (value in self.writes and value in self._read)
            )
            if self.writes and is_hit and not is_ordered:
                self._step.stops.flush()
            if value.data is None:
                continue
            if value.has_changed() or storage_id(value.data) != storage_id(tensor):
                del known[place]
            # Views share a count of their writes, so a tensor that is not hit would still seem changed.
            elif value in self._read and (is_hit or value.source is not None):
                value.data, value.source = value.data.clone(), None
                del known[place]
            else:
                value.source = None

    def target_of(self, tensor: Tensor, scope: str) -> Value:
        """The operand for a write that `prepare_write` has been told of."""
        self.batch.discard(storage_id(tensor))
        value = self.value_of(tensor, scope, for_write=True)
        value.source = None
        return value

    def note_write(self, tensor: Tensor, result: Value) -> None:
        self._known[storage_id(tensor)][_place_of(tensor)] = result
        self.writes[result] = tensor.detach()

    def finish_writes(self) -> None:
        for value, target in self.writes.items():
            value.data = target
        self.writes.clear()
