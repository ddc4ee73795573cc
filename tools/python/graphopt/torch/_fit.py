"""`fit` and `report`: one line that keeps every step of a model within a budget."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphopt._core.budgets import Budget, fit_options
from graphopt._core.executable import GraphoptError
from graphopt._core.reports import FitReport
from graphopt.torch._deferred import _private
from graphopt.torch._deferred.calls import is_plain
from graphopt.torch._deferred.planner import Planner
from graphopt.torch._deferred.step import Step
from graphopt.torch._deferred.tensors import Deferred
from graphopt.torch._deferred.trainee import Signature, Trainee
from graphopt.torch._private import storage_id, tree_leaves

_Model = TypeVar("_Model", bound=nn.Module)


def fit(
    model: _Model,
    budget: int | float | str | None = None,
    *,
    exact: bool = False,
    host_memory: int | float | str | None = None,
    flags: Sequence[str] = (),
    quiet: bool = False,
) -> _Model:
    """Keeps the forward and backward pass of each call within `budget`. Works in place, and returns `model`.

    The budget is in bytes, or a text such as "20GiB", "50%" or "min". Without one it is what the device has
    free. `exact` forbids tiling, so that every bit is kept. `host_memory` allows that much to be offloaded.
    `flags` are for the graphopt program, such as `--hardware=a100`. `quiet` leaves out the line at the first
    step.
    """
    if not isinstance(model, nn.Module):
        raise GraphoptError(f"fit takes a torch.nn.Module, not a {type(model).__name__}")
    root = _private.unwrapped(model)
    trainee = Trainee(Budget.parse(budget), Planner(fit_options(exact, host_memory), flags, quiet), quiet)
    state = _Fitted(root, trainee)
    # A step may start at any module: PEFT calls a model's `forward` directly, and Lightning its
    # `training_step`.
    for module in dict.fromkeys(map(_private.unwrapped, root.modules())):
        _private.replace_call(module, _FittedCall(module, state))
    return model


def report(model: nn.Module) -> FitReport:
    """What `fit` did to the model's largest step so far."""
    calls = (_private.replacement_call(module) for module in model.modules())
    reports = [call.state.trainee.report for call in calls if isinstance(call, _FittedCall)]
    if not reports:
        raise GraphoptError(
            "graphopt.torch.fit has not been called on this model; a copy of a fitted one is not fitted"
        )
    if (found := next(filter(None, reports), None)) is None:
        raise GraphoptError("the model has not been through a backward pass since graphopt.torch.fit")
    return found


class _Fitted:
    """A fitted model, which may be moved, frozen or given adapters at any time."""

    def __init__(self, root: nn.Module, trainee: Trainee) -> None:
        self._root, self.trainee = weakref.ref(root), trainee
        self.eager_calls = 0  # under way
        trainee.gradient_bytes = self._gradient_bytes

    def _gradient_bytes(self) -> int:
        root = self._root()
        gradients = (parameter.grad for parameter in root.parameters()) if root is not None else ()
        return sum(each.nbytes for each in gradients if type(each) is Tensor and is_plain(each))

    def scopes(self) -> dict[int, str]:
        root = self._root()
        return {} if root is None else {id(module): name for name, module in root.named_modules()}


class _FittedCall:
    """Takes the place of a module's call."""

    def __init__(self, module: nn.Module, state: _Fitted) -> None:
        self._module, self.state = weakref.ref(module), state
        earlier = _private.replacement_call(module)
        self.compiled: Any = earlier.compiled if isinstance(earlier, _FittedCall) else earlier

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        call = self.compiled or _private.own_call(module)
        if not torch.is_grad_enabled() or _private.is_being_transformed() or self.state.eager_calls:
            return call(*args, **kwargs)
        trainee = self.state.trainee
        if (step := trainee.open_step()) is not None and step.is_recording() and trainee in step.members:
            return _private.own_call(module)(*args, **kwargs)
        if step is None and _private.is_in_backward():  # a checkpoint repeats a part of an eager call
            return call(*args, **kwargs)

        parameters, leaves = list(module.parameters()), tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        trains = any(tensor.requires_grad for tensor in (*parameters, *tensors))
        if not trains or any(map(nn.parameter.is_lazy, parameters)):
            return call(*args, **kwargs)
        devices = [tensor.device for tensor in (*parameters, *tensors)]
        device = next((device for device in devices if device.type != "cpu"), devices[0])
        signature = _signature_of(module, parameters, leaves, list(kwargs), device)
        if device.type == "meta":
            return call(*args, **kwargs)
        if (held := trainee.held_if_eager(signature, device)) is not None:
            return self._eagerly(lambda: call(*args, **kwargs), signature, held)

        step = trainee.step_on(device)
        if id(module) not in step.scopes:
            step.scopes |= self.state.scopes()
        returned = record_call(step, tensors, lambda: _private.own_call(module)(*args, **kwargs))
        trainee.note_call(step, signature)
        return returned

    def _eagerly(self, call: Callable[[], Any], signature: Signature, held: int) -> Any:
        self.state.eager_calls += 1
        try:
            returned = call()
        finally:
            self.state.eager_calls -= 1
        results = tree_leaves(vars(returned) if hasattr(returned, "__dataclass_fields__") else returned)
        self.state.trainee.await_backward(signature, held, results)
        return returned


def _signature_of(
    module: nn.Module, parameters: list[Tensor], leaves: list[Any], keywords: list[str], device: torch.device
) -> Signature:
    def setting(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.dim(), leaf.requires_grad
        if isinstance(leaf, float):
            return float
        return leaf if leaf is None or isinstance(leaf, int | str) else object()  # which equals nothing

    autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    weights = tuple((parameter.requires_grad, parameter.dtype, parameter.shape) for parameter in parameters)
    sizes = [size for leaf in leaves if isinstance(leaf, Tensor) for size in leaf.shape]
    settings = (id(module), module.training, autocast, device, weights, *keywords, *map(setting, leaves))
    return Signature(settings, tuple(sizes))


def record_call(step: Step, arguments: list[Tensor], call: Callable[[], Any]) -> Any:
    with _private.without_torch_functions():
        batch = [each for each in arguments if type(each) in (Tensor, _private.FakeTensor) and is_plain(each)]
        batch = [each for each in batch if not isinstance(each, nn.Parameter)]
        step.inputs.batch.update(map(storage_id, batch))
        with step.suspended():
            for tensor in batch:
                step.inputs.value_of(tensor, for_write=True)
    step.is_in_call = True
    try:
        with step.recording(), _Assignments(step):
            return call()
    finally:
        step.is_in_call = False


_SET_DATA = Tensor.data.__set__
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.__repr__)


class _Assignments(TorchFunctionMode):
    """Catches the few ways to touch a real tensor's memory that do not go through the dispatcher."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _SET_DATA and isinstance(args[1], Deferred) and not isinstance(args[0], Deferred):
            args = (args[0], args[1].real_tensor())
        elif (
            function in _READERS
            and self._step.is_open
            and is_plain(args[0])
            and self._step.inputs.awaits_write(args[0])
        ):
            self._step.stops.flush()
        if function in (Tensor.tolist, Tensor.numpy):
            self._step.note_read([args[0]])
        return function(*args, **(kwargs or {}))
