"""Finds the traced values that Python still holds after a trace, and puts tensors in their places.

They may be anywhere: in the results, in a layer's attributes, in a list that a hook appends to. Each
instance of a class holds a reference to it, so the references to `Value` say how many there are. The search
follows references outwards from the call, and ends as soon as it has them all.
"""

import functools
import gc
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from paddle.pir import Value

_ATOMS = {str, bytes, int, float, bool, type(None), types.CodeType, Value}


class PrivateValue(Value):
    """A copy of a value that the tracer keeps for itself, and that is not counted."""


class Escapes:
    """`roots` are searched first."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._count = roots, 0
        self._found: dict[int, weakref.ref[Value]] = {}

    @contextmanager
    def counted(self) -> Iterator[None]:
        """The collector is off meanwhile, so older values stay, and all new garbage is young."""
        was_collecting = gc.isenabled()
        gc.disable()
        gc.collect(0)
        before = sys.getrefcount(Value)
        try:
            yield
        finally:
            gc.collect(0)
            self._count = sys.getrefcount(Value) - before
            if was_collecting:
                gc.enable()

    def find(self, is_traced: Callable[[Value], bool]) -> dict[int, Value]:
        """A private copy of each, by the id of the original."""
        copies: dict[int, Value] = {}
        for holder in _reachable(self._roots):
            if len(copies) >= self._count:
                break
            for each in gc.get_referents(holder):
                if type(each) is Value and is_traced(each):
                    self._found[id(each)], copies[id(each)] = weakref.ref(each), PrivateValue(each)
        return copies

    def replace(self, tensors: dict[int, Any]) -> bool:
        """Takes them by the keys of `find`. Returns whether no traced value is left."""
        changed = functools.partial(self._changed, tensors)
        left, stuck = set(self._found), set()
        for holder in _reachable(self._roots):
            if any(changed(each) is not each for each in gc.get_referents(holder) if _may_be_changed(each)):
                _change_items(holder, changed)
                stuck |= left.intersection(map(id, gc.get_referents(holder)))
                left = {key for key in left if self._found[key]() is not None}
            if left <= stuck:
                break
        return all(each() is None for each in self._found.values())

    def _changed(self, tensors: dict[int, Any], item: Any) -> Any:
        """A tuple cannot be changed, so its holder gets a new one."""
        if type(item) is Value:
            return tensors[id(item)] if id(item) in self._found and self._found[id(item)]() is item else item
        if not issubclass(type(item), tuple):
            return item
        old = list(tuple.__iter__(item))
        new = [self._changed(tensors, each) if _may_be_changed(each) else each for each in old]
        return item if all(map(operator.is_, old, new)) else tuple.__new__(type(item), new)


def _may_be_changed(item: Any) -> bool:
    return type(item) is Value or issubclass(type(item), tuple)


def _change_items(holder: Any, changed: Callable[[Any], Any]) -> None:
    kind = type(holder)
    if issubclass(kind, list | deque):
        for position, item in enumerate(list(holder)):
            (list if issubclass(kind, list) else deque).__setitem__(holder, position, changed(item))
    elif issubclass(kind, dict):
        # A class caches its attributes, so it has to be told.
        owners = (
            [each for each in gc.get_referrers(holder) if isinstance(each, type)] if _is_class(holder) else []
        )
        for key, item in list(dict.items(holder)):
            if (new := changed(item)) is not item:
                for owner in owners:
                    type.__setattr__(owner, key, new)
                dict.__setitem__(holder, key, new)
    elif kind is types.CellType:
        holder.cell_contents = changed(holder.cell_contents)
    for base in kind.__mro__:
        for name, slot in vars(base).items():
            with suppress(AttributeError, TypeError):  # it is empty, or read-only
                if name == "__dict__":
                    _change_items(slot.__get__(holder), changed)
                elif isinstance(slot, types.MemberDescriptorType):
                    old = slot.__get__(holder)
                    if (new := changed(old)) is not old:
                        slot.__set__(holder, new)


def _is_class(table: dict[Any, Any]) -> bool:
    return type(table) is dict and "__module__" in table


def _reachable(roots: Sequence[Any]) -> Iterator[Any]:
    """The nearest objects first. Those behind a function's globals, a class or a module come last.

    An object's references are read after it has been given, so the caller may change them.
    """
    seen: dict[int, Any] = {}
    near, far = deque(roots), deque[Any]()
    has_all = False
    while near or far or not has_all:
        if not near and not far:
            near, has_all = deque(each for each in gc.get_objects() if each is not seen), True
        holder = near.popleft() if near else far.popleft()
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        yield holder
        for each in gc.get_referents(holder):
            kind = type(each)
            if kind not in _ATOMS and id(each) not in seen:
                is_namespace = kind is dict and "__spec__" in each
                (far if is_namespace or issubclass(kind, type | types.ModuleType) else near).append(each)
