"""Decides what becomes of the lazy tensors that are still alive when their step ends.

Most are materialized. A result that is too large for the budget, such as the logits beside a loss, stays lazy
and gets private copies of the few tensors that it is computed from. What a graph that awaits another backward
pass has saved may stay as it is, behind the write barrier.
"""

import heapq
from collections.abc import Sequence

from graphopt.torch._lazy.calls import Meta
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.inputs import Input
from graphopt.torch._lazy.memory import SMALL_BYTES
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tape import Node, Value, ancestors, sources
from graphopt.torch._lazy.tensor import Storage

_SHARE_FOR_RESULTS = 4  # results that together take more than one part in so many of the budget are too large


def begin_last_sync(graph: Graph, syncs: SyncPoints, *, in_turn: bool = False) -> None:
    storages = sorted(graph.lazy_storages(), key=lambda storage: storage.value.meta.nbytes)  # type: ignore[union-attr]
    values = {storage: graph.own(storage.value) for storage in storages}
    room, given, large, saved = graph.budget.size(is_last=True) // _SHARE_FOR_RESULTS, [], [], []
    for storage, value in values.items():
        is_gradient = value.is_gradient()
        if not is_gradient and not storage.is_held_by_caller():
            saved.append(value)
        elif is_gradient or value.meta.nbytes <= max(room, SMALL_BYTES):
            given.append(storage)
            room -= 0 if is_gradient else value.meta.nbytes
        else:
            large.append(value)
    cut, size = _smallest_cut([*large, *saved])
    if saved and size > room:
        cut = _smallest_cut(large)[0]
    is_whole = set(cut).intersection(large)
    given += [storage for storage, value in values.items() if value in is_whole]
    pinned = [value for value in cut if value not in is_whole and _needs_own_data(value)]
    stays = {*large, *saved} - is_whole
    read = {operand.owner() for node in ancestors(stays) for operand in node.operands}
    for storage in given:  # nothing but what stays lazy will be computed again
        owner = values[storage].owner()
        owner.is_read = owner in read or owner.node is None
    syncs.begin(given, pinned, in_turn=in_turn, is_last=True)


def are_smaller_than_sources(storages: Sequence[Storage]) -> bool:
    """Whether results that stayed lazy would take less memory than the copies that they are computed from."""
    held = sources([each.value for each in storages if each.value])
    return (
        all(each.is_held_by_caller() for each in storages)
        and not any(isinstance(each.data, Input) and not each.data.is_copy for each in held)
        and sum(each.nbytes for each in storages) < sum(map(_size, held))
    )


def _needs_own_data(value: Value) -> bool:
    return value.node is not None or (isinstance(value.data, Input) and not value.data.is_copy)


def _smallest_cut(results: Sequence[Value]) -> tuple[list[Value], int]:
    """Goes back from the results op by op, and takes the point with the fewest bytes to keep."""
    waiting: list[tuple[int, Node]] = []
    reached: dict[Node | None, set[Value]] = {None: set()}
    kept = final = 0  # bytes in all, and of values that no op gives

    def reach(values: Sequence[Value]) -> None:
        nonlocal kept, final
        for value in values:
            if value.node not in reached and value.node is not None:
                heapq.heappush(waiting, (-value.node.first, value.node))
            if value not in reached.setdefault(value.node, set()):
                reached[value.node].add(value)
                kept += _size(value)
                final += _size(value) * (value.node is None)

    reach(results)
    least, best = kept, [value for values in reached.values() for value in values]
    while waiting and final < least:
        node = heapq.heappop(waiting)[1]
        kept -= sum(map(_size, reached.pop(node)))
        reach(node.operands)
        if kept < least:
            least, best = kept, [value for values in reached.values() for value in values]
    return sorted(best, key=lambda value: value.number), least


def _size(value: Value) -> int:
    meta = value.owner().meta
    return meta.nbytes if type(meta) is Meta else 0
