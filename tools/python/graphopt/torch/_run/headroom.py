"""How far below its peak a plan is at each op. A fused kernel may allocate that much."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphopt.torch._ir.types import bytes_of
from graphopt.torch._ir.writer import Json

_SLACK = 0.02  # of the peak, that a kernel may take of the plan's margin for scratch


class Headroom:
    """Each device counts alone. `ops` are all of the plan's, and `outputs` stay allocated to its end."""

    def __init__(self, ops: list[Json], outputs: Iterable[str], owner: Callable[[str], str]) -> None:
        ends = {owner(name): position for position, op in enumerate(ops) for name in op.get("in", []) if name}
        ends |= dict.fromkeys(map(owner, outputs), len(ops))
        self._positions = {id(op): position for position, op in enumerate(ops)}
        self._lives = [
            (place_of(result), result["type"], position, ends.get(result["name"], position))
            for position, op in enumerate(ops)
            for result in op.get("out", [])
            if owner(result["name"]) == result["name"]
        ]
        self._at = functools.lru_cache(maxsize=64)(self._count)

    def before(self, op: Json, bindings: tuple[tuple[str, Any], ...]) -> int:
        """On the device of the op's first result."""
        return self._at(bindings)[place_of(op["out"][0])][self._positions[id(op)]]

    def _count(self, bindings: tuple[tuple[str, Any], ...]) -> Mapping[Any, list[int]]:
        size_of = functools.cache(functools.partial(bytes_of, sizes=dict(bindings)))
        made, freed = Counter[Any](), Counter[Any]()
        for place, kind, first, last in self._lives:
            made[place, first] += size_of(kind)
            freed[place, last] += size_of(kind)
        found = {}
        for place in {life[0] for life in self._lives}:
            held, peak, before = 0, 0, []
            for position in range(len(self._positions)):
                before.append(held)
                peak = max(peak, held := held + made[place, position])
                held -= freed[place, position]
            found[place] = [int(peak * (1 + _SLACK)) - each for each in before]
        return found


def place_of(value: Json) -> tuple[bool, int]:
    return value.get("on_host", False), value.get("gpu", 0)
