"""Arguments and results, as nests of lists, tuples, dicts and dataclasses."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any


def change_leaves(nest: Any, change: Callable[[Any], Any]) -> Any:
    """In place, so that whoever holds a part of it sees what is done to that later. Tuples are made anew."""
    if isinstance(nest, dict | list):
        kind: Any = dict if isinstance(nest, dict) else list
        for key, item in list(nest.items() if isinstance(nest, dict) else enumerate(nest)):
            kind.__setitem__(nest, key, change_leaves(item, change))
    elif isinstance(nest, tuple):
        items = [change_leaves(item, change) for item in nest]
        return nest if all(map(operator.is_, items, nest)) else tuple.__new__(type(nest), items)
    elif _is_record(nest):
        for field in dataclasses.fields(nest):
            object.__setattr__(nest, field.name, change_leaves(getattr(nest, field.name), change))
    else:
        return change(nest)
    return nest


def leaves_of(nest: Any) -> list[Any]:
    if isinstance(nest, Mapping):
        return leaves_of(list(nest.values()))
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in leaves_of(item)]
    if _is_record(nest):
        return leaves_of([getattr(nest, field.name) for field in dataclasses.fields(nest)])
    return [nest]


def _is_record(nest: Any) -> bool:
    return dataclasses.is_dataclass(nest) and not isinstance(nest, type)
