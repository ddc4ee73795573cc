"""Makes a trace cast each weight once under autocast, as eager mode does.

Autocast's cache does not work while tracing. A layer that is called many times would cast its weight, and
widen its gradient, once for each call, which takes more memory than eager mode and rounds in another way.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from graphopt.torch._compat.dynamo import ENTER_AUTOCAST, EXIT_AUTOCAST

# These refuse operands of mixed types, so a 16-bit result shows that autocast has cast the weight.
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "addbmm", "prelu"}
_PRODUCTS |= {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}


def share_casts(gm: fx.GraphModule, examples: list[Any]) -> None:
    """Gives each weight one explicit cast in Dynamo's graph, before the backward pass is traced."""
    graph = gm.graph
    regions = graph.find_nodes(op="call_function", target=ENTER_AUTOCAST)
    if not torch.is_autocast_cache_enabled() or any(region.args[3] is False for region in regions):
        return
    periods = _cache_periods(graph)
    for weight, example in zip(graph.find_nodes(op="placeholder"), examples, strict=False):
        is_trained = isinstance(example, torch.Tensor) and example.is_leaf and example.requires_grad
        if not is_trained or example.dtype != torch.float32:
            continue
        readers = defaultdict(list)
        for user in weight.users:
            result = user.meta.get("example_value")
            is_product = getattr(user.target, "__name__", user.target) in _PRODUCTS
            if (
                is_product
                and isinstance(result, torch.Tensor)
                and result.requires_grad
                and result.itemsize == 2
            ):
                readers[result.dtype, periods[user]].append(user)
        for (dtype, _), users in readers.items():
            if len(users) > 1:
                _cast_once(weight, dtype, users)
    gm.recompile()


def _cache_periods(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each node, how often the cache has been emptied. That happens as the outermost region ends."""
    torch.autocast_increment_nesting()
    depth, period, periods = torch.autocast_decrement_nesting(), 0, {}  # the caller's regions count
    for node in graph.nodes:
        depth += (node.target is ENTER_AUTOCAST) - (node.target is EXIT_AUTOCAST)
        period += node.target is EXIT_AUTOCAST and depth == 0
        periods[node] = period
    return periods


def _cast_once(weight: fx.Node, dtype: torch.dtype, users: list[fx.Node]) -> None:
    first = min(users)
    with weight.graph.inserting_before(first):
        cast = weight.graph.call_method("to", (weight, dtype))
    cast.meta = {key: first.meta[key] for key in ("nn_module_stack", "stack_trace") if key in first.meta}
    for user in users:
        user.replace_input_with(weight, cast)
