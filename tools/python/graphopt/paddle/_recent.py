"""A cache in which the least recently used item makes room."""

from collections.abc import Callable
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class Recent(Generic[_Key, _Item]):
    def __init__(self, most: int = 32) -> None:
        self._items: dict[_Key, _Item] = {}
        self._most = most

    def __contains__(self, key: _Key) -> bool:
        return key in self._items

    def get(self, key: _Key, make: Callable[[], _Item]) -> _Item:
        item = self._items[key] = self._items.pop(key) if key in self._items else make()
        if len(self._items) > self._most:
            del self._items[next(iter(self._items))]
        return item
