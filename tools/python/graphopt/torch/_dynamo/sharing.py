"""One budget for all the graphs of a step under torch.compile.

A graph that is only a part of its step is not compiled. Its ops are recorded, as those of a fitted model are,
with a sync point at its end to give Dynamo real tensors.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphopt._core.budgets import Budget
from graphopt._core.executable import GraphoptWarning, parse_pipeline
from graphopt.torch._compat import autograd
from graphopt.torch._compat.tensors import version_of
from graphopt.torch._dynamo.saved import Guarded
from graphopt.torch._lazy.barrier import WriteFlag
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.step import Step, open_step, step_for_call
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import LazyTensor, is_lazy


class SharedBudget:
    """What the graphs that were compiled with the same options have in common."""

    def __init__(self, budget: Budget, options: str, flags: Sequence[str]) -> None:
        self.state = ModelState(budget, Planner(options, flags), None, is_quiet=True)
        self.compiled_call: Guarded | None = None  # the latest
        self.has_overlapped = False  # a call came while a compiled one awaited its backward pass

    def is_in_a_step(self) -> bool:
        step = open_step()
        return step is not None and self.state in step.graph.budget.members and not step.is_abandoned()


@functools.cache
def shared_budget(passes: str, flags: tuple[str, ...]) -> SharedBudget | None:
    """None unless the pipeline is one `fit` with a budget, and with no option that names parts of a graph."""
    stages = parse_pipeline(passes)
    texts = dict(stages[0]["text"]) if [stage["name"] for stage in stages] == ["fit"] else {}
    if "budget" not in texts or not texts.keys() <= {"budget", "tile", "host_memory", "effort"}:
        return None
    budget = Budget.parse(texts.pop("budget").removeprefix("budget="))
    return None if budget.share == 0 else SharedBudget(budget, " ".join(texts.values()), flags)


class RecordedGraph:
    """Runs one of Dynamo's graphs as a part of a step."""

    def __init__(self, gm: fx.GraphModule, shared: SharedBudget) -> None:
        self._gm, self._shared = gm, shared
        examples = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
        self._is_written = [isinstance(each, Tensor) and version_of(each) > 0 for each in examples]
        self._graphs_in_step: list[int] = []  # in the last step that it was in

    def was_alone(self) -> bool:
        return len(self._graphs_in_step) == 1

    def __call__(self, *args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return self._gm(*args)
        device = next((each.device for each in tensors if each.device.type != "cpu"), tensors[0].device)
        step = step_for_call(self._shared.state, device)
        self._graphs_in_step = _graphs.setdefault(step, [])
        self._graphs_in_step.append(id(self))
        return step.call(
            "",
            lambda: self._run(step, args),
            [each for each in tensors if not isinstance(each, nn.Parameter)],
        )

    def _run(self, step: Step, args: Sequence[Any]) -> list[Any]:
        def enter(arg: Any, is_written: bool) -> Any:
            value, flag = (
                step.graph.copies.get(arg, (None, None)) if isinstance(arg, Tensor) else (None, None)
            )
            if value is None and isinstance(arg, Tensor) and arg.grad_fn is not None and type(arg) is Tensor:
                step.graph.memory.allocate(
                    arg
                )  # the step holds on to what the code between its graphs has made
            return (
                arg
                if value is None or is_written or not flag or flag.is_set
                else _Enter.apply(step, value, arg)
            )

        results = list(self._gm(*map(enter, args, self._is_written)))
        lazy = {at: each for at, each in enumerate(results) if type(each) is LazyTensor}
        for at, tensor in zip(lazy, _Leave.apply(step, *lazy.values()) if lazy else (), strict=True):
            results[at] = tensor
        return results


_graphs: weakref.WeakKeyDictionary[Step, list[int]] = weakref.WeakKeyDictionary()


def _as_part_of(step: Step, ctx: Any) -> None:
    """So that the function's gradients stay lazy. Its node keeps the step alive."""
    ctx.set_materialize_grads(False)
    ctx.step, step.recorder.locations[autograd.latest_sequence_number()] = step, Location()


class _Enter(torch.autograd.Function):
    """What an earlier graph has returned is still that graph's value, which the plan need not keep."""

    @staticmethod
    def forward(ctx: Any, step: Step, value: Value, _: Tensor) -> Tensor:
        _as_part_of(step, ctx)
        return step.graph.new_storage(value).tensor(value.meta)

    @staticmethod
    def backward(_: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        return None, None, gradient


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *results: LazyTensor) -> tuple[Tensor, ...]:
        _as_part_of(step, ctx)
        graph = step.graph
        with step.suspended():
            values = {at: graph.value_of(each) for at, each in enumerate(results) if is_lazy(each)}
            copies = [
                graph.new_tensor(graph.record(torch.ops.aten.clone.default, values[at]))
                if at in values
                else each
                for at, each in enumerate(results)
            ]
            tensors = [each.data for each in step.syncs.real_tensors(copies, copies)]
        for at, value in values.items():
            graph.copies[tensors[at]] = (value, WriteFlag(tensors[at]))
        ctx.mark_non_differentiable(
            *(real for real, each in zip(tensors, results, strict=True) if not each.requires_grad)
        )
        return tuple(tensors)

    @staticmethod
    def backward(_: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        return None, *gradients


def compiled_while_alone(compiled: Guarded, gm: fx.GraphModule, shared: SharedBudget) -> Callable[..., Any]:
    """A graph that Dynamo takes for a whole frame runs compiled for as long as it is alone in its steps."""
    recorded = RecordedGraph(gm, shared)
    results = [node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes]
    has_loss = any(isinstance(each, Tensor) and each.requires_grad and each.dim() == 0 for each in results)

    def call(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return compiled(*args)
        if shared.state.budget.bytes is None:  # a share of each graph's own peak is that share of their sum
            return recorded(*args) if shared.is_in_a_step() else compiled(*args)
        if shared.compiled_call and shared.compiled_call.awaits_backward() and not shared.has_overlapped:
            shared.has_overlapped = True
            warnings.warn(
                "a second call came before the first one's backward pass, so this step may exceed the "
                "budget; from the next step on, its calls share the budget",
                GraphoptWarning,
                stacklevel=2,
            )
        if shared.has_overlapped or shared.is_in_a_step() or not (has_loss or recorded.was_alone()):
            return recorded(*args)
        shared.compiled_call = compiled
        return compiled(*args)

    return call
