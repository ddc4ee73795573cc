"""The real tensors that a step's recorded ops read or write."""

from collections.abc import Callable

from torch import Tensor, nn

from graphopt.torch._deferred._private import base_of, copy_on_write
from graphopt.torch._deferred.calls import Meta, meta_of
from graphopt.torch._deferred.tape import Tape, Value
from graphopt.torch._private import storage_id, version_of

Place = tuple[int, Meta]  # within a storage: where a tensor starts, in bytes, and how it lies


def _place_of(tensor: Tensor) -> Place:
    return tensor.storage_offset() * tensor.element_size(), meta_of(tensor)


def _overlap(a: Place, b: Place) -> bool:
    return a[0] < b[0] + b[1].nbytes and b[0] < a[0] + a[1].nbytes


class Inputs:
    """A value on the tape never changes. So before a real tensor is written, its readers get a copy."""

    def __init__(self, tape: Tape, flush: Callable[[], object]) -> None:
        self._tape, self._flush = tape, flush
        self._known: dict[int, dict[Place, Value]] = {}  # by storage
        self._read: set[Value] = set()  # by an op that may run again, as a write never does
        self._held: list[Tensor] = []  # so that no id of a storage is reused
        self.batch: set[int] = set()  # the storages of the calls' arguments
        self.writes: dict[Value, Tensor] = {}  # those that have not run yet, each with its target

    def value_of(self, tensor: Tensor, scope: str = "", *, for_write: bool = False) -> Value:
        storage, place = storage_id(tensor), _place_of(tensor)
        known = self._known.setdefault(storage, {})
        value = known.get(place)
        if value is None or (value.node.call.role != "write" and value.version != version_of(tensor)):
            if self.writes and self.awaits_write(tensor):
                self._flush()
            value = known[place] = self._add(tensor, place[1], storage in self.batch, scope)
        if not for_write:
            self._read.add(value)
        return value

    def _add(self, tensor: Tensor, meta: Meta, is_batch: bool, scope: str) -> Value:
        is_light = not (tensor.requires_grad or isinstance(base_of(tensor), nn.Parameter))
        # The caller may refill a batch's memory at any time. A copy would be of all its storage, such as a
        # data set.
        copy = (
            copy_on_write(tensor) if is_batch and tensor.untyped_storage().nbytes() == meta.nbytes else None
        )
        data = tensor.detach() if copy is None else copy
        value = self._tape.add_input(meta, "data" if is_batch else "parameter", data, is_light, scope)
        value.source, value.version = tensor if copy is None else None, version_of(tensor)
        self._held.append(tensor)
        return value

    def awaits_write(self, tensor: Tensor) -> bool:
        known = self._known.get(storage_id(tensor), {}) if self.writes else {}
        return any(
            value in self.writes and _overlap(place, _place_of(tensor)) for place, value in known.items()
        )

    def prepare_write(self, tensor: Tensor, *, is_deferred: bool) -> None:
        known, target = self._known.get(storage_id(tensor), {}), _place_of(tensor)
        for place, value in list(known.items()):
            is_hit = _overlap(place, target)
            # The planner orders writes only where they have the same operand.
            is_ordered = (
                is_deferred and place == target and not (value in self.writes and value in self._read)
            )
            if self.writes and is_hit and not is_ordered:
                self._flush()
            # Views share a count of their writes, so a tensor that is not hit would still seem changed.
            if value in self._read and (is_hit or value.source is not None):
                assert value.data is not None
                value.data, value.source = value.data.clone(), None
                del known[place]
            elif value.data is not None:
                value.source = None
                if is_hit and value.node.call.role == "data":  # its data is a copy
                    del known[place]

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
