"""One budget for all the graphs of a step under torch.compile.

A graph that is only a part of its step is not compiled. Its ops are recorded, as those of a fitted model are,
with a sync point at its end to give Dynamo real tensors.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphopt._core.budgets import Budget
from graphopt._core.executable import GraphoptWarning, parse_pipeline
from graphopt.torch._compat import autograd
from graphopt.torch._compat.tensors import storage_id, version_of
from graphopt.torch._dynamo.saved import Guarded
from graphopt.torch._ir.writer import line_of, scope_of
from graphopt.torch._lazy.barrier import WriteFlag
from graphopt.torch._lazy.calls import meta_of
from graphopt.torch._lazy.entry import step_for_call
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.step import Step, open_step
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import LazyTensor, is_lazy

_graphs: weakref.WeakKeyDictionary[Step, list[int]] = weakref.WeakKeyDictionary()
# By budget: what the latest compiled call has saved, or None once two calls have overlapped.
_saved: dict[ModelState, Sized | None] = {}


def is_in_a_step(state: ModelState) -> bool:
    step = open_step()
    return step is not None and state in step.graph.budget.members and not step.is_abandoned()


@functools.cache
def shared_budget(passes: str, flags: tuple[str, ...]) -> ModelState | None:
    """For all graphs with these options. None unless they are one `fit` with a budget, and name no values."""
    stages = parse_pipeline(passes)
    texts = dict(stages[0]["text"]) if [stage["name"] for stage in stages] == ["fit"] else {}
    if "budget" not in texts or not texts.keys() <= {"budget", "tile", "host_memory", "effort"}:
        return None
    budget = Budget.parse(texts.pop("budget").removeprefix("budget="))
    return (
        None
        if budget.share == 0
        else ModelState(budget, Planner(" ".join(texts.values()), flags), None, True)
    )


class RecordedGraph:
    """Runs one of Dynamo's graphs as a part of a step."""

    def __init__(self, gm: fx.GraphModule, state: ModelState) -> None:
        self._gm, self._state = gm, state
        examples = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
        self._is_written = [isinstance(each, Tensor) and version_of(each) > 0 for each in examples]
        self.graphs_in_step: list[int] = []  # in the last step that it was in

    def __call__(self, *args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return self._gm(*args)
        device = next((each.device for each in tensors if each.device.type != "cpu"), tensors[0].device)
        step = step_for_call(self._state, device)
        self.graphs_in_step = _graphs.setdefault(step, [])
        self.graphs_in_step.append(id(self))
        step.recorder.counts_other_gradients = True
        batch = [each for each in tensors if not isinstance(each, nn.Parameter)]
        return step.call("", lambda: self._run(step, args), batch)

    def _run(self, step: Step, args: Sequence[Any]) -> list[Any]:
        def enter(arg: Any, is_written: bool) -> Any:
            if not isinstance(arg, Tensor):
                return arg
            value, flag, memory = step.graph.copies.get(arg, (None, None, None))
            if value is None and arg.grad_fn is not None and type(arg) is Tensor:
                step.graph.memory.allocate(arg)  # the step holds what the code between its graphs has made
            is_same = (
                value is not None and not flag.is_set and memory == (storage_id(arg), meta_of(arg))
            )  # `data` may be assigned
            return _Enter.apply(step, value, arg) if is_same and not is_written else arg

        results = list(_Locating(self._gm, step).run(*map(enter, args, self._is_written)))
        lazy = {at: each for at, each in enumerate(results) if type(each) is LazyTensor}
        for at, tensor in zip(lazy, _Leave.apply(step, *lazy.values()) if lazy else (), strict=True):
            results[at] = tensor
        return results


class _Locating(fx.Interpreter):
    """Gives each op the layer and the line that Dynamo traced it at."""

    def __init__(self, gm: fx.GraphModule, step: Step) -> None:
        super().__init__(gm)
        self._recorder, self.extra_traceback = step.recorder, False

    def run_node(self, n: fx.Node) -> Any:
        self._recorder.scopes[-1], self._recorder.line = scope_of(n), line_of(n)
        try:
            return super().run_node(n)
        finally:
            self._recorder.line = ""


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
            graph.copies[tensors[at]] = (
                value,
                WriteFlag(tensors[at]),
                (storage_id(tensors[at]), meta_of(tensors[at])),
            )
        ctx.mark_non_differentiable(
            *(real for real, each in zip(tensors, results, strict=True) if not each.requires_grad)
        )
        return tuple(tensors)

    @staticmethod
    def backward(_: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        return None, *gradients


def compiled_while_alone(compiled: Guarded, gm: fx.GraphModule, state: ModelState) -> Callable[..., Any]:
    """A graph that Dynamo takes for a whole frame runs compiled for as long as it is alone in its steps."""
    recorded = RecordedGraph(gm, state)
    results = [node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes]
    has_loss = any(isinstance(each, Tensor) and each.requires_grad and each.dim() == 0 for each in results)

    def call(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return compiled(*args)
        if state.budget.bytes is None:  # a share of each call's own peak is that share of their sum
            return recorded(*args) if is_in_a_step(state) else compiled(*args)
        if _saved.get(state):
            _saved[state] = None
            warnings.warn(
                "a second call came before the first one's backward pass, so this step may exceed the "
                "budget; from the next step on, its calls share the budget",
                GraphoptWarning,
                stacklevel=2,
            )
        is_alone = (has_loss or len(recorded.graphs_in_step) == 1) and not is_in_a_step(state)
        if not is_alone or _saved.get(state, ()) is None:
            return recorded(*args)
        _saved[state] = compiled.saved
        return compiled(*args)

    return call
