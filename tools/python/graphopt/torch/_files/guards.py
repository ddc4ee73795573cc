"""Guards for an exported step: what its trace assumed of the model, the arguments and the user's globals.

Dynamo's guards cannot be saved, so they become trees of `[description, {key: subtree}]`, which are kept in
the file and checked at each step. Any further items of a tree are other descriptions that are accepted too.
"""

import enum
import functools
import inspect
import re
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.dynamo import Guard
from graphopt.torch._compat.modules import MODULE_INTERNALS, MODULE_TABLES, module_hooks
from graphopt.torch._files.paths import (
    ABSENT,
    CALL,
    CONTAINERS,
    CONTENTS,
    LOSS,
    MODEL,
    Path,
    Roots,
    child,
    is_library,
    look_up,
    parse_source,
    spell,
)
from graphopt.torch._ir.batches import is_opaque

Tree = list[Any]
_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, range, slice)
_losses: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()  # by their trees


def paths_read(roots: Roots, guards: Iterable[Guard]) -> set[Path]:
    """The paths to guard. Plain arguments are checked by name, so only those inside objects are here."""
    parse = functools.cache(functools.partial(parse_source, roots))
    found = set()
    for guard in guards:
        path = parse(guard.source)
        if path is None or is_library(path[0]):
            continue
        prefixes = (path[: end + 1] for end in range(1, len(path)))
        if path[0] == CALL and not any(is_opaque(look_up(roots, prefix)) for prefix in prefixes):
            continue
        if guard.is_of_contents and isinstance(look_up(roots, path), CONTAINERS):
            path = (*path, CONTENTS)
        elif guard.key is not None and path[-1] not in MODULE_TABLES:
            if str(guard.key).startswith("__"):
                continue
            path = (*path, str(guard.key))
        if path[-1] != "_modules" and MODULE_INTERNALS.isdisjoint(set(path) - {"_modules"}):
            found.add(path)
    return found


def paths_of_modes(model: nn.Module) -> Iterator[Path]:
    """Each module's mode and parameters: what is guarded if an older file has no guards of its own."""
    for name, module in model.named_modules():
        path = (MODEL, *filter(None, name.split(".")))
        yield (*path, "training")
        yield from ((*path, key) for key, _ in module.named_parameters(recurse=False))


class _Describer:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._names = {id(tensor): name for name, tensor in tensors.items()}

    def __call__(self, value: Any) -> str:
        if isinstance(value, Tensor):  # its name shows whether weights are tied
            name = self._names.get(id(value))
            return (
                f"the {'trained' if value.requires_grad else 'frozen'} tensor '{name}'"
                if name
                else "a tensor"
            )
        if isinstance(value, nn.Module):
            added = [*module_hooks(value), *([vars(value)["forward"]] if "forward" in vars(value) else [])]
            return type(value).__name__ + (f" with the hooks {', '.join(map(self, added))}" if added else "")
        if isinstance(value, _PLAIN):
            return re.sub(r"^'cuda:\d+'$", "'cuda'", repr(value))
        if value is ABSENT:
            return "absent"
        if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
            return _text_of_lambda(value.__code__)
        return str(
            value.__name__
            if isinstance(value, types.FunctionType | types.BuiltinFunctionType | types.MethodType | type)
            else type(value).__name__
        )

    def contents(self, value: Any) -> str:
        if not isinstance(value, CONTAINERS):
            return self(value)
        items = [repr(item) if isinstance(item, _PLAIN) else type(item).__name__ for item in value]
        return f"[{', '.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"


@functools.cache
def _text_of_lambda(code: types.CodeType) -> str:
    """A lambda has no name, so it is identified by the source line that defines it."""
    try:
        lines, number = inspect.findsource(code)
    except OSError:
        return "a lambda"
    return f"the lambda in `{lines[number].strip()}`"


def describe_paths(roots: Roots, paths: Collection[Path], filled_in: Mapping[Path, Any]) -> dict[str, Tree]:
    """A tree for each root. `filled_in` has the values that the first eager call gives to some paths."""
    describe = _Describer(dict(roots[MODEL].named_buffers()) | dict(roots[MODEL].named_parameters()))
    trees: dict[str, Tree] = {}
    roots = {**roots, LOSS: _variables_of(roots.get(LOSS), paths)}
    for path in sorted(paths):
        value = look_up(roots, path[:1])
        tree = trees.setdefault(path[0], [describe(value), {}])
        for key in path[1:]:
            if key == CONTENTS:
                tree[1][key] = [describe.contents(value), {}]
            elif not isinstance(value, Tensor):
                value = child(value, key)
                tree = tree[1].setdefault(key, [describe(value), {}])
        if path in filled_in:
            tree.append(describe(filled_in[path]))
        elif path[-2:] == ("config", "problem_type"):  # transformers fills it in at a model's first call
            tree.append(describe(None))
    if LOSS in trees:
        _remember_loss(roots[MODEL], roots[LOSS], trees[LOSS])
    return trees


def _remember_loss(model: nn.Module, loss: Any, tree: Tree) -> None:
    """Another loss of the model may have the same tree, and other tensors. This tree then gets a number."""
    known = _losses.setdefault(model, {})
    while not _is_same_loss(known.setdefault(repr(tree), loss), loss):
        tree[2:] = [tree[2] + 1 if tree[2:] else 2]


def _is_same_loss(a: Any, b: Any) -> bool:
    """Dicts are from `_variables_of`."""
    if type(a) is not dict or type(b) is not dict:
        return a is b
    return all(a[kind][key] is b[kind][key] for kind in a for key in a[kind])


def loss_of(model: nn.Module, trees: Mapping[str, Tree]) -> Any:
    """The root LOSS of a step that this process exported from this model, or else ABSENT."""
    return _losses.get(model, {}).get(repr(trees.get(LOSS)), ABSENT)


def _variables_of(loss: Any, paths: Iterable[Path]) -> Any:
    """Of a function, only the cells of its closure that the trace has read, as others may hold the model."""
    if not isinstance(loss, types.FunctionType):
        return loss
    found: dict[str, dict[str, Any]] = {}
    for path in (path for path in paths if path[0] == LOSS and len(path) > 2):
        found.setdefault(path[1], {})[path[2]] = look_up({LOSS: loss}, path[:3])
    return found


def check_assumptions(roots: Roots, tensors: Mapping[str, Tensor], trees: Mapping[str, Tree]) -> None:
    """Raises if a guard fails. `tensors` are the model's by name. A missing global is no failure."""
    describe = _Describer(tensors)

    def check(value: Any, tree: Tree, path: Path) -> None:
        now = describe.contents(value) if path[-1] == CONTENTS else describe(value)
        if now == tree[0]:
            for key, subtree in tree[1].items():
                check(value if key == CONTENTS else child(value, key), subtree, (*path, key))
        elif now not in tree[2:] and (value is not ABSENT or path[0] in roots or len(path) > 2):
            raise GraphoptError(
                f"{spell(path)} was {tree[0]} when the step was traced, but is {now}; export again"
            )

    # In another process than the one that exported the step, there is no `loss` that could change.
    loss = loss_of(roots[MODEL], trees)
    for root, tree in trees.items():
        if root != LOSS or loss is not ABSENT:
            check(loss if root == LOSS else look_up(roots, (root,)), tree, (root,))
