"""Turns an exported step's dynamic sizes and shape guards into ops, since it runs without Dynamo."""

from typing import Any

import sympy
import torch
from torch import fx

from graphopt.torch._compat.shapes import evaluate, shape_env
from graphopt.torch._dynamo.joint import Joint

aten = torch.ops.aten


def derive_sizes(joint: Joint, size_inputs: list[fx.Node], names: dict[Any, str]) -> None:
    """Reads dynamic sizes off the inputs, and asserts all that tracing assumed of them."""
    first = joint.forward[0]
    graph, shapes = first.graph, shape_env()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    known: dict[Any, fx.Proxy] = {}
    old = set(graph.nodes)

    def compute(expression: Any) -> Any:
        return evaluate(expression, known)

    def require(condition: Any, text: Any) -> None:
        if isinstance(condition, fx.Proxy):
            graph.call_function(
                aten._assert_scalar.default, (condition.node, f"this step was exported for {text}")
            )

    def spelt(expression: Any) -> Any:
        return expression.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()})

    with graph.inserting_before(first):
        sizes = [
            (size.node.expr, fx.Proxy(graph.call_function(aten.sym_size.int, (node, axis)), tracer))
            for node in joint.inputs
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        ]
        known |= {expression: size for expression, size in reversed(sizes) if expression.is_Symbol}
        for expression, size in sizes:
            size.node.meta["val"] = size.node.args[0].meta["val"].shape[size.node.args[1]]
            if known.get(expression) is not size:
                require(size == compute(expression), f"inputs that agree on {spelt(expression)}")
        conditions = list(shapes.get_nontrivial_guards())
        for symbol in known:
            bounds = shapes.var_to_range[symbol]
            conditions += [sympy.Ge(symbol, bounds.lower, evaluate=False)]
            conditions += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
        for condition in conditions:
            require(compute(condition), spelt(condition))
        for node in size_inputs:
            value = node.meta["val"]
            size = compute(value.node.expr) if isinstance(value, torch.SymInt) else value
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs),
                    lambda operand, node=node, size=size: (
                        getattr(size, "node", size) if operand is node else operand
                    ),
                )
    added = [node for node in graph.nodes if node not in old]
    for node in added:
        node.meta.setdefault("val", 0)
    joint.forward[:0] = added
