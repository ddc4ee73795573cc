"""Records a step without computing it, as if on a GPU. The model and the batch may be on the meta device."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._core.budgets import Budget
from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd, modules
from graphopt.torch._compat.quantized import is_4_bit, map_tensors, quantized
from graphopt.torch._compat.tensors import is_fake, tree_map_only
from graphopt.torch._ir.devices import HOST
from graphopt.torch._lazy.calls import Role, make_meta
from graphopt.torch._lazy.entry import install
from graphopt.torch._lazy.executor import Request
from graphopt.torch._lazy.gpu_kernels import GpuKernels
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.patterns import Pattern
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.programs import Program
from graphopt.torch._lazy.step import Step
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import Storage, is_lazy


class _DrySyncPoints(SyncPoints):
    def _aside(self, values: list[Value], *, is_forced: bool = True) -> list[Tensor] | None:
        return super()._aside(values, is_forced=True)

    def sync(
        self, given: Sequence[Storage] = (), pinned: Sequence[Value] = (), read: Sequence[Value] = ()
    ) -> list[Tensor]:
        """A single number, such as a loss that is logged, reads as 1."""
        location = self._graph.location
        if given or any(each.meta.elements() > 1 or not each.meta.dtype.is_floating_point for each in read):
            raise GraphoptError(
                f"{location.scope or 'the model'} reads the data of a tensor that depends on the parameters, "
                "so its step cannot be known without running it"
            )
        Request(read=list(read)).record(self._graph.tape, read, location)
        return [torch.ones(each.meta.shape, dtype=each.meta.dtype) for each in read]


def record_step(
    model: nn.Module,
    batch: Any,
    loss: Callable[..., Any],
    autocast: torch.dtype | None,
    streamed: Collection[int] = (),
) -> tuple[Program, int]:
    """The step as a program, and its peak in eager mode. `streamed` has the ids of those parameters."""
    install()
    step = Step(ModelState(Budget(bytes=0), Planner(""), None, is_quiet=True), HOST, _DrySyncPoints)
    step.graph.budget.has_calls = True
    args, kwargs = (
        ((), dict(batch))
        if isinstance(batch, Mapping)
        else (batch if isinstance(batch, tuple | list) else (batch,), {})
    )
    args, kwargs = tree_map_only(Tensor, lambda tensor: _stand_in(step, tensor, Role.DATA), (args, kwargs))
    originals = dict((*model.named_parameters(), *model.named_buffers()))
    weights = {name: _weight(step, each, id(each) in streamed) for name, each in originals.items()}
    try:
        with (
            modules.lend_parameters(model, weights, tie_weights=True),
            _in_training(model, step),
            torch.enable_grad(),
            GpuKernels(),
        ):
            with step.recording(""), torch.autocast("cpu", autocast) if autocast else nullcontext():
                result = loss(model, *args, **kwargs)
            if not isinstance(result, Tensor) or not result.requires_grad or result.numel() != 1:
                raise GraphoptError(
                    "the loss must be one number that depends on a trained parameter; pass loss="
                )
            autograd.run_backward(result)
        tape, request = step.graph.tape, Request(pinned=[result.lazy_storage.value] * is_lazy(result))
        for name, weight in weights.items():
            if is_lazy(weight.grad) and id(originals[name]) in streamed:
                value = weight.grad.lazy_storage.value
                request.stores.append((value, tape.add_input(value.meta, Role.PARAMETER, None, False)))
            elif is_lazy(weight.grad):
                request.pinned.append(weight.grad.lazy_storage.value)
        request.pinned = list(dict.fromkeys(request.pinned))
        request.record(tape, request.values(), Location(is_backward=True))
    finally:
        step.is_open = False
    return Program(Pattern(step.graph.tape), HOST, will_run=False), step.graph.budget.eager.peak


def _weight(step: Step, tensor: Tensor, is_streamed: bool) -> Tensor:
    if is_4_bit(tensor):
        data, state = quantized(tensor)
        weight: Any = _stand_in(step, data, Role.PARAMETER, is_parameter=True)
        weight.quant_state = map_tensors(
            state, lambda each: _stand_in(step, each, Role.PARAMETER, is_parameter=True)
        )
        return weight
    return _stand_in(step, tensor, Role.PARAMETER, isinstance(tensor, nn.Parameter), is_streamed)


def _stand_in(
    step: Step, tensor: Tensor, role: Role, is_parameter: bool = False, is_streamed: bool = False
) -> Tensor:
    """A model may look at its batch and buffers, as at a mask. One on the meta device counts as ones."""
    meta = make_meta(tensor.shape, tensor.stride(), 0, tensor.dtype, HOST)
    if is_parameter or tensor.is_meta or is_fake(tensor):
        data = torch.ones((), dtype=tensor.dtype, device=HOST).expand(tensor.shape)
    else:
        data = tensor.detach().cpu()
    value = step.graph.tape.add_input(meta, role, data, not is_parameter)
    if is_streamed:
        value = step.graph.record(torch.ops.graphopt.fetch.default, value, device=HOST)
    return step.graph.new_storage(value).tensor(meta).requires_grad_(tensor.requires_grad)


@contextmanager
def _in_training(model: nn.Module, step: Step) -> Iterator[None]:
    """Each module's call only names its scope, whether or not the model is fitted."""

    def call(module: nn.Module, scope: str, /, *args: Any, **kwargs: Any) -> Any:
        with step.recording(scope):
            return modules.own_call(module)(*args, **kwargs)

    modes = {each: each.training for each in model.modules()}
    try:
        if not any(modes.values()):  # as `from_pretrained` leaves it
            model.train()
        with modules.calls_replaced(
            {each: partial(call, each, name) for name, each in model.named_modules()}
        ):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
