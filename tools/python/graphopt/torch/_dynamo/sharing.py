"""One budget for all the graphs of a step under torch.compile.

A graph that is only a piece of its step is not compiled. Its ops are deferred, as those of a fitted model
are, and the step stops at its end to give Dynamo real tensors.
"""

import functools
import re
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphopt._core.budgets import Budget
from graphopt._core.executable import GraphoptWarning
from graphopt.torch._deferred import _private
from graphopt.torch._deferred.calls import is_plain
from graphopt.torch._deferred.planner import Planner
from graphopt.torch._deferred.step import Step
from graphopt.torch._deferred.tensors import Deferred, Storage
from graphopt.torch._deferred.trainee import Awaiting, Trainee
from graphopt.torch._private import version_of


class SharedBudget:
    """What the graphs that were compiled with the same options have in common."""

    def __init__(self, budget: Budget, options: str, flags: Sequence[str]) -> None:
        self.trainee = Trainee(budget, Planner(options, flags), is_quiet=True)
        self.compiled_call: Callable[[], Awaiting | None] = lambda: None  # the latest, if its graph is alive
        self.has_overlapped = False  # a call came while a compiled one awaited its backward pass

    def is_in_a_step(self) -> bool:
        step = self.trainee.open_step()
        return step is not None and not step.is_abandoned()


@functools.cache
def shared_budget(passes: str, flags: tuple[str, ...]) -> SharedBudget | None:
    """None unless the pipeline is one `fit` with a budget, and with no option that names parts of a graph."""
    found = re.fullmatch(r"\s*fit\s*\{([^{}]*)\}\s*", passes)
    options = dict(word.partition("=")[::2] for word in found[1].split()) if found else {}
    if options.get("budget", "min") == "min" or not options.keys() <= {
        "budget",
        "tile",
        "host_memory",
        "effort",
    }:
        return None
    budget = Budget.parse(options.pop("budget"))
    return SharedBudget(budget, " ".join(f"{key}={text}".rstrip("=") for key, text in options.items()), flags)


class DeferredGraph:
    """Runs one of Dynamo's graphs as a part of a step."""

    def __init__(self, gm: fx.GraphModule, shared: SharedBudget) -> None:
        self._gm, self._shared = gm, shared
        examples = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
        self._is_written = [isinstance(each, Tensor) and version_of(each) > 0 for each in examples]
        self.was_alone = False  # in the last step that it was in

    def __call__(self, *args: Any) -> Any:
        tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, Tensor)}
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors.values()):
            return self._gm(*args)
        devices = [tensor.device for tensor in tensors.values()]
        step = self._shared.trainee.step_on(
            next((each for each in devices if each.type != "cpu"), devices[0])
        )
        step.pieces.append(self)
        is_sharded = _private.is_under_fsdp()
        free = {at: each for at, each in tensors.items() if not self._is_written[at] and _is_ordinary(each)}
        trained = {
            at: each for at, each in free.items() if isinstance(each, nn.Parameter) and each.requires_grad
        }
        operands = list(args)
        with step.recording():
            for at, alias in zip(
                trained,
                _Parameters.apply(step, is_sharded, *trained.values()) if trained else (),
                strict=True,
            ):
                operands[at] = alias
            for at, tensor in free.items():
                if tensor.is_floating_point() and not isinstance(tensor, nn.Parameter):
                    operands[at] = _Enter.apply(step, tensor)
            results = list(self._gm(*operands))
            del operands
            deferred = {at: each for at, each in enumerate(results) if isinstance(each, Deferred)}
            for at, tensor in zip(
                deferred, _Leave.apply(step, is_sharded, *deferred.values()) if deferred else (), strict=True
            ):
                results[at] = tensor
        step.end_call()
        return results


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, _private.FakeTensor) and is_plain(tensor)


def _deferring(step: Step, tensor: Tensor) -> Tensor:
    """If an earlier graph returned it, it is still that graph's value, which the plan need not keep."""
    with _private.without_torch_functions():
        if (value := step.stops.returned_value(tensor)) is None:
            known, value = len(step.tape.values), step.inputs.value_of(tensor)
            # The step holds on to what the code between its graphs has made.
            if value.number >= known and (tensor.grad_fn is not None or _private.is_in_backward()):
                step.note_unplanned([tensor])
    return Deferred.make(Storage(step, value, 0), (), value)


class _Parameters(torch.autograd.Function):
    """Its backward pass ends the graph's, so that hooks, DDP and FSDP get real gradients."""

    @staticmethod
    def forward(ctx: Any, step: Step, is_sharded: bool, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.is_sharded = is_sharded
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        deferred = [each for each in gradients if isinstance(each, Deferred) and not each.requires_grad]
        if not deferred:
            return None, None, *gradients
        real = dict(
            zip(
                map(id, deferred),
                deferred[0].storage_.step.stops.give(deferred, releases=ctx.is_sharded),
                strict=True,
            )
        )
        return None, None, *(real.get(id(each), each) for each in gradients)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _deferring(step, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        return None, gradient


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, is_sharded: bool, *results: Deferred) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.step = step
        tensors = step.stops.give(results, releases=is_sharded, may_return=not is_sharded)
        ctx.mark_non_differentiable(
            *(tensor for tensor, result in zip(tensors, results, strict=True) if not result.requires_grad)
        )
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        step: Step = ctx.step if ctx.step.is_open else ctx.step.successor()
        step.watch_engine()
        wraps = [each is not None and _is_ordinary(each) and not each.requires_grad for each in gradients]
        return (
            None,
            None,
            *(_deferring(step, each) if wrap else each for each, wrap in zip(gradients, wraps, strict=True)),
        )


class WholeOrPiece:
    """A graph that Dynamo takes for a whole frame.

    It runs compiled for as long as it is alone in its steps.
    """

    def __init__(self, compiled: Callable[..., Any], gm: fx.GraphModule, shared: SharedBudget) -> None:
        self._compiled, self._piece, self._shared = compiled, DeferredGraph(gm, shared), shared
        results = [node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes]
        self._has_loss = any(
            isinstance(each, Tensor) and each.requires_grad and each.dim() == 0 for each in results
        )

    def __call__(self, *args: Any) -> Any:
        shared = self._shared
        if not torch.is_grad_enabled():
            return self._compiled(*args)
        if shared.trainee.budget.bytes is None:  # a share of each graph's own peak is that share of their sum
            return self._piece(*args) if shared.is_in_a_step() else self._compiled(*args)
        if (
            (earlier := shared.compiled_call()) is not None
            and not earlier.is_done
            and not shared.has_overlapped
        ):
            shared.has_overlapped = True
            warnings.warn(
                "a second call came before the first one's backward pass, so this step may exceed the "
                "budget; "
                "from the next step on, its calls share the budget",
                GraphoptWarning,
                stacklevel=2,
            )
        if shared.has_overlapped or shared.is_in_a_step() or not (self._has_loss or self._piece.was_alone):
            return self._piece(*args)
        results = self._compiled(*args)
        shared.compiled_call = weakref.ref(Awaiting(results))
        return results
