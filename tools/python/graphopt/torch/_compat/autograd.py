"""The autograd engine and its graph."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Node = Any

current_node: Callable[[], Node] = torch._C._current_autograd_node
will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def accumulated_leaf(node: Node) -> Tensor | None:
    """The tensor whose `grad` this node sets, if it is such a node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def is_written_in_python(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def sequence_number(node: Node) -> int:
    """Autograd numbers its nodes in order, and of those that are ready runs the highest first."""
    return int(node._sequence_nr())


def set_sequence_number(node: Node, number: int) -> None:
    node._set_sequence_nr(number)


def latest_sequence_number() -> int:
    return int(torch._C._autograd._get_sequence_nr()) - 1


def nodes_under(roots: Iterable[Node], follows: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    found = {node: None for node in roots if node is not None and follows(node)}
    waiting = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found and follows(node):
                found[node] = None
                waiting.append(node)
    return list(found)


def tensor_hooks(tensor: Tensor) -> dict[int, Any]:
    """The table itself, from which hooks run in order."""
    hooks: dict[int, Any] = tensor._backward_hooks or {}
    return hooks


def post_accumulate_hooks(tensor: Tensor) -> dict[int, Any]:
    hooks: dict[int, Any] = tensor._post_accumulate_grad_hooks or {}
    return hooks


def node_hooks(node: Node) -> list[dict[int, Any]]:
    """The tables of the Python hooks before a node, and after it."""
    handles = [node.register_prehook(print), node.register_hook(print)]
    tables = [handle.hooks_dict_ref() for handle in handles]
    for handle in handles:
        handle.remove()
    return tables


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def keeps_graph() -> bool:
    """Whether the pass that is under way has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def saved_tensor_hooks() -> Any:
    """The pair that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_slots(node: Node) -> Iterator[Any]:
    for name in _saved_names(node.__class__):
        saved = getattr(node, name)
        yield from (each for each in (saved if isinstance(saved, tuple) else (saved,)) if each is not None)


def saved_since(first_node: int, results: Any) -> list[tuple[Node, Any]]:
    """The `SavedTensor`s of the later nodes under these results, in order, each with its node."""

    def is_later(node: Node) -> bool:
        return accumulated_leaf(node) is None and sequence_number(node) > first_node

    roots = [leaf.grad_fn for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]
    nodes = sorted(nodes_under(roots, is_later), key=sequence_number)
    return [(node, slot) for node in nodes for slot in saved_slots(node)]


def unpack_saved(slot: Any) -> Tensor:
    return slot.data if slot.unpack_hook is None else slot.unpack_hook(slot.data)


def wrap_engine(wrapper: Callable[..., Any]) -> None:
    """`backward` and `grad` then call `wrapper` with the engine's function and its arguments."""
    torch.autograd._engine_run_backward = functools.partial(wrapper, torch.autograd._engine_run_backward)


def run_in_failing_pass(work: Callable[[], None]) -> None:
    """Calls `work` from a backward pass that then fails, so callbacks can be queued and are never run."""

    class Done(Exception):
        pass

    def hook(_: Tensor) -> None:
        work()
        raise Done

    with torch.inference_mode(False), suppress(Done):
        root = torch.zeros((), device="cpu", requires_grad=True)
        root.register_hook(hook)
        run_backward(root)


def run_backward(loss: Tensor) -> None:
    """Unlike `backward`, it leaves torch function modes on for what a checkpoint runs again."""
    torch.autograd._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
