"""Access paths: chains of attributes and keys from the model, a step's arguments or a Python module.

They say where a trace found a value. A path is followed without running the user's code, and is valid in
another process too.
"""

import ast
import functools
import re
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

from torch import nn

from graphopt.torch._compat.modules import HOOK_TABLES, MODULE_TABLES, module_hooks

Path = tuple[str, ...]  # one of the roots or the name of a Python module, and then keys
Roots = Mapping[str, Any]  # what MODEL, CALL and LOSS stand for
MODEL, CALL, LOSS = "<model>", "<call>", "<loss>"
HOOKS, CONTENTS = "<hooks>", "<contents>"  # keys for a module's hooks as a list, and for a container's keys
ABSENT = object()
CONTAINERS = (dict, list, tuple, set, frozenset)


def child(value: Any, key: str) -> Any:
    """An item or an attribute, or ABSENT. A property is not run."""
    if key == HOOKS and isinstance(value, nn.Module):
        return module_hooks(value)
    if isinstance(value, dict):
        if dict.__contains__(value, key):
            return dict.__getitem__(value, key)
        for other, item in dict.items(value):
            if str(other) == key:
                return item
    if isinstance(value, list | tuple) and key.removeprefix("-").isdecimal():
        return value[int(key)] if -len(value) <= int(key) < len(value) else ABSENT
    if isinstance(value, type | types.FunctionType | types.CellType):
        return getattr(value, key, ABSENT)
    own = getattr(value, "__dict__", {})
    for table in (own, *(own[name] for name in MODULE_TABLES if isinstance(value, nn.Module))):
        if key in table:
            return table[key]
    found = getattr(type(value), key, ABSENT) if not isinstance(value, CONTAINERS) else ABSENT
    return getattr(value, key, ABSENT) if isinstance(found, types.MemberDescriptorType) else found


def look_up(roots: Roots, path: Path) -> Any:
    return functools.reduce(child, path[1:], roots.get(path[0], sys.modules.get(path[0], ABSENT)))


def spell(path: Path) -> str:
    keys = [key for key in path if key not in (CALL, CONTENTS, *MODULE_TABLES)]
    return ".".join(key.strip("<>") for key in keys)


@functools.cache
def is_library(name: str) -> bool:
    """Whether a module is an installed package's. Its globals differ by machine, so are not guarded."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        return name not in (MODEL, CALL, LOSS, "__main__")
    return (
        "-packages" in file or file.startswith(sysconfig.get_path("stdlib")) or name.startswith("graphopt.")
    )


def parse_source(roots: Roots, source: str) -> Path | None:
    """The path of one of Dynamo's expressions, such as `L['model']._modules['0'].p`.

    None if it starts elsewhere, or leads into a library's classes or functions.
    """
    try:
        return _walk(roots, ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, LookupError, TypeError):
        return None


def _walk(roots: Roots, node: ast.expr) -> Path:
    """The path of an expression. Any route to the model, as by a closure or a global, becomes MODEL."""
    path = _walk_one_step(roots, node)
    return (MODEL,) if path[0] != MODEL and look_up(roots, path) is roots[MODEL] else path


def _walk_one_step(roots: Roots, node: ast.expr) -> Path:
    match node:
        case ast.Subscript(ast.Name("L"), ast.Constant("model" | "loss" as name)):
            return (f"<{name}>",)
        case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant("args" | "kwargs")), ast.Constant(key)):
            return (CALL, f"arg{key}" if isinstance(key, int) else str(key))
        case ast.Subscript(ast.Name("G"), ast.Constant(str(name))) if name.startswith("__import_"):
            return (name.removeprefix("__import_").replace("_dot_", "."),)
        case ast.Call(ast.Name("___from_numpy"), [base]):
            return _walk(roots, base)
        case ast.Attribute(base, name) | ast.Subscript(base, ast.Constant(str(name))) if (
            instance := _instance_under(base)
        ):
            path = _walk(roots, instance)
            owners = [kind for kind in type(look_up(roots, path)).__mro__ if name in vars(kind)]
            if not is_library(owners[0].__module__):
                return (*path, name)
        case ast.Attribute(base, "__dict__"):
            return _walk(roots, base)
        case ast.Attribute(base, name):
            path = _walk(roots, base)
            is_owner = name == "__self__" and isinstance(look_up(roots, path), types.MethodType)
            if not name.startswith("__") or is_owner or _is_users_function(look_up(roots, path), name):
                return (*path, name)
        case ast.Subscript(base, index) | ast.Call(
            ast.Name("getattr") | ast.Attribute(_, "__getitem__"), [base, index]
        ):
            path = _walk(roots, base)
            nth = re.fullmatch(r"list\(dict\.keys\(.*\)\)\[(\d+)\]", ast.unparse(index))
            found = list(look_up(roots, path))[int(nth[1])] if nth else ast.literal_eval(index)
            if path[-1] in HOOK_TABLES:  # whose keys differ between processes
                hooks = module_hooks(look_up(roots, path[:-1]))
                return (*path[:-1], HOOKS, str(hooks.index(look_up(roots, path)[found])))
            return (*(path[:-1] if path[-1] in MODULE_TABLES else path), str(found))
    raise ValueError


def _instance_under(node: ast.expr) -> ast.expr | None:
    """Finds `x` in an expression for its class or a base, as in `dict(type(x).__mro__[1].__dict__)`."""
    match node:
        case ast.Call(ast.Name("type"), [instance]) | ast.Attribute(instance, "__class__"):
            return instance
        case (
            ast.Call(ast.Name("dict"), [base])
            | ast.Attribute(base, "__dict__")
            | ast.Subscript(ast.Attribute(base, "__mro__"))
        ):
            return _instance_under(base)
    return None


def _is_users_function(value: Any, attribute: str) -> bool:
    """Whether `value` is a function of the user's, and `attribute` leads to its closure or defaults."""
    function = value.__func__ if isinstance(value, types.MethodType) else value
    return (
        attribute in ("__func__", "__closure__", "__defaults__", "__kwdefaults__")
        and isinstance(function, types.FunctionType)
        and not is_library(function.__globals__.get("__name__", ""))
    )
