"""`fit`, `unfit` and `report`: one line that keeps every step of a model within a budget."""

import contextlib
import functools
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from graphopt._core.budgets import Budget, fit_options, parse_bytes, parse_host_bytes
from graphopt._core.executable import GraphoptError
from graphopt._core.reports import FitReport
from graphopt.torch._compat import dispatch, dynamo, inductor, modules
from graphopt.torch._compat.tensors import tree_leaves
from graphopt.torch._lazy.checkpoints import Checkpoint
from graphopt.torch._lazy.entry import step_for_call
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.reports import with_update
from graphopt.torch._lazy.step import Step, open_step
from graphopt.torch._lazy.subgraphs import CannotRepeat
from graphopt.torch._lazy.traces import Traces
from graphopt.torch._placement import Placement, adopt_tiers, memory_by_place, stream_if_nothing_else_fits

_Model = TypeVar("_Model", bound=nn.Module)


def fit(
    model: _Model,
    budget: int | float | str | None = None,
    *,
    exact: bool = False,
    compile: bool = False,
    device: torch.device | str | int | None = None,
    device_memory: int | float | str | None = None,
    host_memory: int | float | str | None = None,
    disk: str | os.PathLike[str] | None = None,
    effort: float = 1,
    flags: Sequence[str] = (),
    quiet: bool = False,
) -> _Model:
    """Keeps the forward and backward pass of each call within `budget`. Works in place, and returns `model`.

    The budget is in bytes, or a text such as "20GiB", "50%" or "min". Without one it is what the device has
    free. `exact` forbids tiling, so that every bit is kept. `compile` fuses kernels with Inductor.
    `device` moves the model there, and `device_memory` is a smaller total than that device has. With either,
    or with `disk`, the weights, gradients and optimizer state that do not fit are streamed from the host, and
    then from that folder. `host_memory` is how much may be offloaded to the host.
    `effort` is about the seconds of search for each plan.
    `flags` are for the graphopt executable, such as `--hardware=a100`. `quiet` leaves out the line at the
    first step.
    """
    if not isinstance(model, nn.Module):
        raise GraphoptError(f"fit takes a torch.nn.Module, not a {type(model).__name__}")
    if os.environ.get("GRAPHOPT_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        model.to(device)
        return model
    root = modules.unwrapped(model)
    _require_supported(modules.parts_of(root))
    host_bytes = None if host_memory is None else parse_host_bytes(host_memory)
    placement = None
    if any(each is not None for each in (device, device_memory, disk)):
        total = None if device_memory is None else parse_bytes("device_memory", device_memory)
        placement = Placement.choose(root, device, total, host_bytes, disk)
        host_bytes = host_bytes and max(0, host_bytes - placement.streamed_bytes())
    planner = Planner(f"effort={effort} {fit_options(exact, host_bytes)}", flags, quiet)
    if compile:
        planner.start_compiling()
    state = ModelState(Budget.parse(budget), planner, root, quiet)
    if placement is not None:
        placement.apply(root, state)
    elif state.budget.is_free_memory() and host_bytes != 0:
        state.at_first_step = functools.partial(stream_if_nothing_else_fits, host_memory=host_bytes)
    state.may_use_host = state.budget.is_free_memory() and host_memory is None
    adopt_tiers(root, state)
    state.traces = Traces(planner)
    _wrap_calls(root, state, replaces=True)
    return model


def unfit(model: _Model) -> _Model:
    """Returns the model to eager mode. Works in place, and returns `model`."""
    for module in model.modules():
        if isinstance(call := modules.replacement_call(module), _FittedCall):
            modules.replace_call(module, call.compiled)
    return model


def report(model: nn.Module) -> FitReport:
    """What `fit` did to the model's largest step so far."""
    calls = (modules.replacement_call(module) for module in model.modules())
    states = [call.state for call in calls if isinstance(call, _FittedCall)]
    if not states:
        raise GraphoptError(
            "graphopt.torch.fit has not been called on this model, or GRAPHOPT_DISABLE is set; a copy of a "
            "fitted model is not fitted"
        )
    if (state := next((each for each in states if each.report), None)) is None:
        raise GraphoptError("the model has not been through a backward pass since graphopt.torch.fit")
    found: FitReport = state.traces.described(state.report)
    if state.tiers is None:
        return found
    found = with_update(found, state.update_plans, state.tiers.resident_share())
    return replace(found, placement=memory_by_place(model, state.tiers))


def _require_supported(parts: list[nn.Module]) -> None:
    for module in parts:
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise _refusal("nn.DataParallel")
        if modules.is_managed_by_fsdp1(module):
            raise _refusal("FSDP 1")
    if any(hasattr(parameter, "ds_id") for parameter in modules.parameters_of(parts)):
        raise _refusal("DeepSpeed ZeRO-3")


def _refusal(name: str) -> GraphoptError:
    instead = {"nn.DataParallel": "DistributedDataParallel", "FSDP 1": "FSDP2's fully_shard"}
    return GraphoptError(
        f"graphopt.torch.fit does not support {name}; use {instead.get(name, 'ZeRO-2 or FSDP2')}"
    )


def _wrap_calls(root: nn.Module, state: ModelState, *, replaces: bool) -> None:
    """A step may start at any module, since PEFT and Lightning call a model's methods directly."""
    siblings: dict[nn.Module, int] = {}
    for name, module in root.named_modules():
        kinds = Counter(map(type, children := list(module.children())))
        for child in children:
            is_block = next(child.children(), None) is not None or next(child.parameters(), None) is not None
            count = len(children) if isinstance(module, nn.Sequential | nn.ModuleList) else kinds[type(child)]
            siblings[child] = count * (is_block and count > 1)
        if modules.unwrapped(module) is module and (replaces or not _is_fitted(module)):
            modules.replace_call(module, _FittedCall(module, state, name, siblings.get(module, 0)))


class _FittedCall:
    """Takes the place of a module's call."""

    def __init__(self, module: nn.Module, state: ModelState, scope: str, siblings: int) -> None:
        """A module with `siblings` is one of so many blocks, and may be recomputed whole."""
        self._module, self.state, self._scope, self._siblings = weakref.ref(module), state, scope, siblings
        earlier = modules.replacement_call(module)
        self.compiled: Any = earlier.compiled if isinstance(earlier, _FittedCall) else earlier

    @dispatch.without_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if dispatch.is_being_traced():
            return (self.compiled or modules.own_call(module))(*args, **kwargs)
        step = open_step()
        if step is not None and step.is_in_call() and self.state in step.graph.budget.members:
            with step.recording(self._scope):
                return self._call_in(step, module, args, kwargs)
        if modules.called_module() is not module:  # a replica has its original's attributes
            raise _refusal("nn.DataParallel")

        parameters = modules.parameters_of(modules.parts_of(module))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        devices = [tensor.device for tensor in (*parameters, *tensors)]
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        if device.type == "meta" or any(map(nn.parameter.is_lazy, parameters)):
            return (self.compiled or modules.own_call(module))(*args, **kwargs)
        if self.state.at_first_step and torch.is_grad_enabled() and (root := self.state.model()) is not None:
            prepare, self.state.at_first_step = self.state.at_first_step, None
            if not (modules.is_inside_ddp() or self.state.tiers or dispatch.active_fake_mode()):
                prepare(root, self.state)
        step = step_for_call(self.state, device)
        if not step.graph.tape.calls and (root := self.state.model()) is not None:
            parts = modules.parts_of(root)  # it may have been wrapped, or given adapters, since `fit`
            _require_supported(parts)
            if self.state.tiers and modules.is_inside_ddp():  # its buckets hold every gradient anyway
                self.state.tiers.streams_gradients = False
            if not all(_is_fitted(part) or modules.unwrapped(part) is not part for part in parts):
                _wrap_calls(root, self.state, replaces=False)
            if not self.state.planner.compiles and _is_compiled(parts):
                self.state.planner.start_compiling()
        return step.call(self._scope, lambda: self._call_in(step, module, args, kwargs), tensors)

    def _call_in(self, step: Step, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call: Callable[..., Any] = modules.own_call(module)
        if not self._siblings or not torch.is_grad_enabled() or dispatch.is_being_transformed():
            return call(*args, **kwargs)
        if (
            self.state.report is None
            and not self.state.planner.compiles
            and inductor.is_inside_torch_compile()
        ):
            self.state.planner.start_compiling()
        if self.state.traces.are_wanted() and not self.state.tiers:
            with contextlib.suppress(CannotRepeat):
                return self.state.traces.call(step, module, self._scope, args, kwargs)
        return Checkpoint(step, module, self._scope, call).run(args, kwargs, self._siblings)


def _is_compiled(parts: list[nn.Module]) -> bool:
    """Whether the script has put `torch.compile` around the model, or on any part of it."""
    calls = (
        call
        for module in parts
        for call in (module.forward, getattr(modules.replacement_call(module), "compiled", None))
    )
    return inductor.is_inside_torch_compile() or any(map(inductor.is_made_by_torch_compile, calls))


def _is_fitted(module: nn.Module) -> bool:
    return isinstance(modules.replacement_call(module), _FittedCall)


dynamo.break_graph_at(
    _is_fitted, "graphopt compiles a fitted model by itself; leave out fullgraph, or unfit the model"
)
