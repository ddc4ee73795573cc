"""Finds a traced forward pass's side effects on Python objects, which an exported step cannot repeat."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor, fx

from graphopt._core.executable import GraphoptError, GraphoptWarning
from graphopt.torch._compat.dynamo import Assignment, source_of
from graphopt.torch._files.paths import ABSENT, MODEL, Path, Roots, is_library, look_up, parse_source, spell

_WORKAROUND = 'torch.compile(backend="graphopt") can run it'
_DRAWS = re.compile("rand|dropout|normal|uniform|bernoulli|multinomial|poisson|exponential|gumbel")


@dataclass
class Changes:
    rebound: list[tuple[Tensor, fx.Node]] = field(default_factory=list)  # buffers, with their new tensors
    filled_in: dict[Path, Any] = field(default_factory=dict)  # caches, with an example of their contents
    unset: list[Path] = field(default_factory=list)  # attributes that the forward pass sets and never reads


class NotSetByLoadedStep:
    """Stands where eager mode would have set a new value, so that the script cannot use the old one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{vars(self).get('_name')} has no value, as a loaded step does not set it; {_WORKAROUND}>"

    def __getattr__(self, _: str) -> NoReturn:
        raise AttributeError(repr(self))

    def _refuse(self, *_: Any) -> NoReturn:
        raise GraphoptError(repr(self))

    __bool__ = __eq__ = __float__ = __getitem__ = _refuse
    __hash__ = object.__hash__


def remove_stale_values(roots: Roots, unset: Iterable[Path]) -> None:
    """Call it after a loaded step."""
    for path in unset:
        holder = look_up(roots, path[:-1])
        table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for key in [key for key in table if str(key) == path[-1]]:
            table[key] = NotSetByLoadedStep(spell(path))


def find_changes(roots: Roots, assignments: Iterable[Assignment], read: set[Path]) -> Changes:
    """Collects rebound buffers and filled caches. Other changes are errors if read, or else warnings."""
    changes = Changes()
    for change in assignments:
        holder = parse_source(roots, change.source)
        if holder is not None and is_library(holder[0]):
            continue
        if holder is None or change.key is None:
            name = change.source if holder is None else spell(holder)
            cause = "a hook" if "_hooks" in change.source else "the forward pass"
            raise GraphoptError(
                f"{cause} changes the Python object {name}, which a file cannot do; {_WORKAROUND}"
            )
        is_buffer = holder[-1] == "_buffers"
        path = (*(holder[:-1] if is_buffer else holder), change.key)
        old = look_up(roots, path)
        if is_buffer and holder[0] == MODEL and (old is not None or change.constant is not None):
            _require_same_type(spell(path), old, change.node)
            changes.rebound += [(old, change.node)]
        elif type(old) is type(change.constant) and old == change.constant:
            continue
        elif path not in read:
            changes.unset.append(path)
        elif (old is None or old is ABSENT) and _is_the_same_each_time(change):
            changes.filled_in[path] = change.node.meta["example_value"] if change.node else change.constant
        else:
            advice = "make it a buffer" if isinstance(old, Tensor) else "keep it in a buffer"
            raise GraphoptError(
                f"the forward pass reads {spell(path)} and changes it, so each step would differ from the "
                f"one that was traced; {advice}, or {_WORKAROUND}"
            )
    if changes.unset:
        names = ", ".join(map(spell, changes.unset[:3])) + (" and more" if changes.unset[3:] else "")
        warnings.warn(f"the forward pass sets {names}; a loaded step does not", GraphoptWarning, stacklevel=2)
    return changes


def _is_the_same_each_time(change: Assignment) -> bool:
    """Whether the new value comes only from constants and buffers with no random op, like a cached mask."""
    if change.node is None:
        return change.constant is not ...
    needed = {change.node}
    for node in reversed(change.node.graph.nodes):
        if node not in needed:
            continue
        if node.op == "placeholder":
            if isinstance(node.meta["example_value"], Tensor) and "_buffers" not in source_of(node):
                return False
        elif _DRAWS.search(getattr(node.target, "__name__", str(node.target))):
            return False
        needed.update(node.all_input_nodes)
    return True


def _require_same_type(name: str, old: object, new: fx.Node | None) -> None:
    value = None if new is None else new.meta["example_value"]
    before, after = (
        f"{each.dtype} of shape {list(each.shape)} on {each.device}"
        if isinstance(each, Tensor)
        else "no tensor"
        for each in (old, value)
    )
    if value is None or before != after:
        raise GraphoptError(
            f"the forward pass replaces the buffer {name}, {before}, by {after}; {_WORKAROUND}"
        )
