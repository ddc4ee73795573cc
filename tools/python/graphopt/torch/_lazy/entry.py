"""Where a script enters a step: at a model's call, at autograd's engine, and at an optimizer's update."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._lazy import barrier, composites, updates
from graphopt.torch._lazy.edges import first_edge, hooks_on_first_edges
from graphopt.torch._lazy.gradients import is_in_recorded_pass
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.results import are_smaller_than_sources
from graphopt.torch._lazy.step import RecordingMode, Step, live_steps, open_step
from graphopt.torch._lazy.streamed import StreamedTensor
from graphopt.torch._lazy.tensor import LazyTensor, is_lazy

_RECENT_STEPS = 3  # a loop drops its variables within a step or two


def step_for_call(state: ModelState, device: torch.device) -> Step:
    """The step that a model's call joins."""
    install()
    updates.note_failures()
    if dispatch.is_in_selective_checkpoint():  # its mode would come after the one that records
        raise GraphoptError(
            "a fitted model is inside selective checkpointing; remove that, or fit a model around it"
        )
    if (step := open_step()) is not None:
        step.drain()
        if step.is_open and step.is_abandoned():
            step.finish()
    if step is None or not step.is_open:
        for earlier in live_steps()[-_RECENT_STEPS:]:  # the script may have kept only some of their results
            if not earlier.syncs.has_failed and are_smaller_than_sources(earlier.graph.lazy_storages()):
                earlier.successor().finish()
        if state.tiers is not None:
            state.tiers.make_resident()
        step = Step(state, device)
    budget = step.graph.budget
    if state not in budget.members or not budget.has_calls:
        budget.members += [state] * (state not in budget.members)
        budget.earlier_gradients = sum(member.gradient_bytes() for member in budget.members)
    budget.has_calls = True
    return step


def _run_engine(engine: Callable[..., Any], roots: Any, *args: Any, **options: Any) -> Any:
    """Takes the place of autograd's engine."""
    gradients, retains, creates, inputs, *rest = args
    accumulates = options.get("accumulate_grad", False)
    inputs = inputs if accumulates else tuple(map(first_edge, inputs))
    run = functools.partial(engine, roots, gradients, retains, creates, inputs, *rest, **options)
    with hooks_on_first_edges():
        return _run_in_step(run, roots, creates, accumulates)


def _run_in_step(run: Callable[[], Any], roots: Any, creates_graph: bool, accumulates: bool) -> Any:
    """A pass through no recorded op runs as it is."""
    owners: list[Any] = [root.lazy_storage.owner for root in roots if is_lazy(root)]
    if not (steps := [*owners, *live_steps()]) or dispatch.is_being_traced():
        return run()
    nodes = autograd.nodes_under(root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    steps = [step for step in steps if step in owners or any(map(step.has_recorded, nodes))]
    if not steps:
        return run()
    step = steps[0].successor()
    for earlier in dict.fromkeys(other for other in steps if not other.is_open):
        step.adopt(earlier)
        with step.suspended():
            step.graph.memory.take_over(earlier.graph.memory)
    return step.backward(run, nodes, creates_graph=creates_graph, accumulates=accumulates)


def _before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer's kernels may take addresses in C++, which the write barrier does not see."""
    if dispatch.is_being_traced():
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    updates.begin(optimizer, parameters, sys._getframe(1))
    if not barrier.is_watching():
        return
    parameters = [each for each in parameters if each.grad is not None]
    step = open_step()
    # A call that gets no backward pass leaves its step open, and the update would copy all that it has read.
    if (
        step
        and not step.recorder.scopes
        and not is_in_recorded_pass()
        and any(step.graph.inputs_in(parameters))
    ):
        step.finish()
    for parameter in parameters:
        barrier.announce(barrier.Access.WRITE, parameter)


def _after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if dispatch.is_being_traced() or not updates.is_updating():
        return
    with updates.postponing_ctrl_c():
        if updates.end(optimizer) and (step := open_step()) is not None and not is_in_recorded_pass():
            # The allocator's cached segments suit either the two passes or the update, but not both.
            torch.cuda.empty_cache()
            step.store()
            torch.cuda.empty_cache()


def _before_data_is_assigned(target: Tensor, source: Any) -> None:
    """`target.data = source` takes the source's storage, and this is the only op that it calls."""
    if type(source) is LazyTensor:
        real = source.lazy_storage.owner.real_tensor(source, may_write=True)
        dispatch.point_at(source, real.untyped_storage(), real.shape, real.stride(), real.storage_offset())
    elif type(source) is StreamedTensor and type(target) is not StreamedTensor:
        dispatch.assign_data(source, source.stop_streaming())


@functools.cache
def install() -> None:
    barrier.install()
    composites.install(RecordingMode)
    dispatch.before_composite(
        torch.ops.aten._has_compatible_shallow_copy_type.default, _before_data_is_assigned
    )
    autograd.wrap_engine(_run_engine)
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)
