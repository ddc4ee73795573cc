"""Results that nobody has read when their step ends, such as the logits beside a loss.

Each is left with a recipe: the ops that compute it, and the values that those start from. The optimizer is
about to change the parameters, so a recipe has a copy of those that it needs, which takes memory only from
their next write.
"""

import heapq
from collections.abc import Sequence

from graphopt.torch._deferred._private import base_of
from graphopt.torch._deferred.calls import Meta
from graphopt.torch._deferred.snapshots import is_freed
from graphopt.torch._deferred.tape import Node, Tape, Value, sources


def _is_trained(value: Value) -> bool:
    return value.source is not None and base_of(value.source).requires_grad


def starting_points(results: Sequence[Value]) -> list[Value]:
    """What the step should keep for these. It goes back op by op, and takes the point with the fewest bytes.

    A parameter counts half, as its copy is no part of the step's peak, and is never made if the result is
    dropped first.
    """
    waiting: list[tuple[int, Node]] = []
    reached: dict[Node, set[Value]] = {}
    seen: set[Value] = set()
    kept = copied = 0

    def reach(values: Sequence[Value]) -> None:
        nonlocal kept, copied
        for value in (value.owner() for value in values):
            if value in seen or type(value.meta) is not Meta:
                continue
            seen.add(value)
            if value.data is not None:
                copied += value.meta.nbytes // 2 if _is_trained(value) else 0
                continue
            if value.node not in reached:
                heapq.heappush(waiting, (-value.node.first, value.node))
            reached.setdefault(value.node, set()).add(value)
            kept += value.meta.nbytes

    reach(results)
    least, best = kept + copied, [value for values in reached.values() for value in values]
    while waiting and copied < least:
        node = heapq.heappop(waiting)[1]
        kept -= sum(value.meta.nbytes for value in reached.pop(node))
        reach(node.operands)
        if kept + copied < least:
            least, best = kept + copied, [value for values in reached.values() for value in values]
    return sorted(best, key=lambda value: value.number)


def _copy(value: Value) -> None:
    assert value.data is not None
    value.data, value.source = value.data.clone(), None


def _intact_sources(values: Sequence[Value]) -> list[Value]:
    """For the others, reading a result will say what is wrong."""
    return [
        value
        for value in sources(values)
        if value.data is not None
        and value.snapshot is None
        and not is_freed(value.data)
        and not value.has_changed()
    ]


def protect_from_release(values: Sequence[Value]) -> None:
    """Gives the values that these start from their own data. FSDP frees memory without writing it."""
    for value in _intact_sources(values):
        if value.source is not None:
            _copy(value)


def recipes_of(results: Sequence[Value], *, is_sharded: bool) -> list[Value]:
    """The same values, with no tie to the rest of their tape."""
    recipes = Tape().adopt(results)
    for value in _intact_sources(recipes):
        value.take_snapshot(is_sharded=is_sharded)
        if value.snapshot is not None and value.snapshot.copy is not None:
            value.source = None
        elif _is_trained(value):
            value.snapshot = None
            _copy(value)
    return recipes
