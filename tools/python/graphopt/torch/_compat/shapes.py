"""Dynamic sizes."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


def shape_env() -> Any:
    return torch._guards.TracingContext.get().fake_mode.shape_env


def example_of(node: fx.Node, *, may_guard: bool) -> Any:
    """The fake result of a node whose operands have theirs. A guard would fix the tiles' lengths."""
    mode = torch._guards.TracingContext.get().fake_mode
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    call: Any = node.target
    with mode, enable_python_dispatcher(), nullcontext() if may_guard else mode.shape_env.suppress_guards():
        return call(*args, **kwargs)


def size_hint(shapes: Any, expression: Any, guess: int) -> int:
    """The value at the example inputs, or `guess` if that depends on the data. Asking adds no guard."""
    if hasattr(shapes, "optimization_hint"):  # from 2.12
        return int(shapes.optimization_hint(expression, fallback=guess))
    known = shapes.replace(expression).xreplace(shapes.backed_var_to_val)
    return int(
        known.xreplace(dict.fromkeys(known.free_symbols, guess)) if hasattr(known, "xreplace") else known
    )


def guard_growth(expressions: Iterable[Any]) -> bool:
    """Has Dynamo compile again if a size grows. False if one depends on the data, and so has no guard."""
    shapes, symbols = shape_env(), {symbol for each in expressions for symbol in each.free_symbols}
    return not any(map(shapes.is_unbacked_symint, symbols)) and all(
        shapes.evaluate_expr(symbol <= size_hint(shapes, symbol, 0)) for symbol in symbols
    )


def evaluate(expression: Any, values: dict[Any, Any]) -> Any:
    """Evaluates a SymPy expression with Python's operators, so that FX proxies record it."""
    return sympy_interp(PythonReferenceAnalysis, values, expression)


def mark_dynamic(tensor: Tensor, axes: list[int]) -> None:
    torch._dynamo.mark_dynamic(tensor, axes)
