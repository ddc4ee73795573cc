"""graphopt's own operators, as `torch.ops.graphopt`: optimizer updates and transfers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.optim.adam import adam as functional_adam
from torch.optim.sgd import sgd as functional_sgd
from torch.utils.weak import WeakIdKeyDictionary

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("graphopt", "DEF")
_copies = (
    WeakIdKeyDictionary()
)  # for each storage on a GPU that is being copied, the event that ends the copy


def operator(signature: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


@operator(
    "(Tensor(a!) parameter, Tensor gradient, Tensor rate, Tensor(b!)? velocity, float momentum=0, "
    "bool nesterov=False, float weight_decay=0) -> ()"
)
def sgd(
    parameter: Tensor,
    gradient: Tensor,
    rate: Tensor,
    velocity: Tensor | None,
    momentum: float = 0,
    nesterov: bool = False,
    weight_decay: float = 0,
) -> None:
    functional_sgd(
        [parameter],
        [gradient],
        [velocity],
        foreach=False,
        weight_decay=weight_decay,
        momentum=momentum,
        lr=rate.item(),
        dampening=0,
        nesterov=nesterov,
        maximize=False,
    )


@operator(
    "(Tensor(a!) parameter, Tensor gradient, Tensor rate, Tensor(b!) mean, Tensor(c!) mean_square, "
    "Tensor(d!) step, float[] betas, float eps, float weight_decay, bool decoupled_weight_decay) -> ()"
)
def adam(
    parameter: Tensor,
    gradient: Tensor,
    rate: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    step: Tensor,
    betas: list[float],
    eps: float,
    weight_decay: float,
    decoupled_weight_decay: bool,
) -> None:
    functional_adam(
        [parameter],
        [gradient],
        [mean],
        [mean_square],
        [],
        [step],
        foreach=False,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=rate.item(),
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
        decoupled_weight_decay=decoupled_weight_decay,
    )


@operator("(int[] values, *, Device? device=None) -> Tensor")
def integers(values: list[int], *, device: torch.device | None = None) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)


def _storage_of(tensor: Tensor) -> Tensor:
    """Copies move whole storages, because later views depend on strides and offsets."""
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def _laid_out_like(storage: Tensor, tensor: Tensor) -> Tensor:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for both directions, so a fetch cannot overtake the copy that it reads."""
    return torch.cuda.Stream(device)


def _copy_aside(target: Tensor, source: Tensor, device: torch.device) -> None:
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    on_device = source if source.is_cuda else target
    on_device.record_stream(stream)
    _copies[on_device.untyped_storage()] = stream.record_event()


@operator("(Tensor tensor) -> Tensor")
def copy(tensor: Tensor) -> Tensor:
    return _laid_out_like(_storage_of(tensor).clone(), tensor)


@operator("(Tensor tensor) -> Tensor")
def to_host(tensor: Tensor) -> Tensor:
    source = _storage_of(tensor)
    if not tensor.is_cuda or is_fake(tensor):
        return _laid_out_like(source.to("cpu", copy=True), tensor)
    target = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
    _copy_aside(target, source, tensor.device)
    return _laid_out_like(target, tensor)


@operator("(Tensor tensor, *, Device device) -> Tensor")
def to_device(tensor: Tensor, *, device: torch.device) -> Tensor:
    """On a GPU the result must pass through `wait` before it is read."""
    source = _storage_of(tensor)
    if device.type != "cuda" or is_fake(tensor):
        return _laid_out_like(source.to(device, copy=True), tensor)
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    _copy_aside(target, source, device)
    return _laid_out_like(target, tensor)


@operator("(Tensor(a) tensor) -> Tensor(a)")
def wait(tensor: Tensor) -> Tensor:
    if (end := _copies.pop(tensor.untyped_storage(), None)) is not None:
        torch.cuda.current_stream(tensor.device).wait_event(end)
    return tensor


torch.fx.node.has_side_effect(torch.ops.graphopt.wait.default)
