"""Arguments and results, as nests of lists, tuples, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(nest: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nest, Mapping):
        changed = copy.copy(nest) if isinstance(nest, dict) else {}
        for key, item in nest.items():
            changed[key] = map_leaves(item, change)
        return changed
    if isinstance(nest, list | tuple):
        items = [map_leaves(item, change) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(record, field.name, map_leaves(getattr(nest, field.name), change))
        return record
    return change(nest)


def leaves_of(nest: Any) -> list[Any]:
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(nest, note)
    return leaves
