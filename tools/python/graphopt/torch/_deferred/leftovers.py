"""Results that nobody has read when their step ends, such as the logits beside a loss.

Each is left with a recipe: the ops that compute it, and the values that those start from. The optimizer is
about to change the parameters, so a recipe has a copy of those that it needs, which takes memory only from
their next write.
"""

import heapq
from collections.abc import Sequence

from graphopt.torch._deferred._private import base_of
from graphopt.torch._deferred.calls import Meta
from graphopt.torch._deferred.snapshots import is_freed, take_snapshot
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


def protect(values: Sequence[Value], *, from_release: bool = False) -> None:
    """Gives the values that these start from their own data. FSDP frees memory without writing it."""
    for value in sources(values):
        assert value.data is not None
        if is_freed(value.data) or value.has_changed() or (from_release and value.source is None):
            continue  # reading the result will say what is wrong
        snapshot = None if from_release else take_snapshot(value.data, is_weight=value.is_weight())
        if snapshot is not None and snapshot.copy is not None:
            value.data, value.source = snapshot.copy, None
        elif from_release or _is_trained(value):
            value.data, value.source = value.data.clone(), None
        else:
            value.snapshot = snapshot


def recipes_of(results: Sequence[Value]) -> list[Value]:
    """The same values, with no tie to the rest of their tape."""
    recipes = Tape().adopt(results)
    protect(recipes)
    return recipes
