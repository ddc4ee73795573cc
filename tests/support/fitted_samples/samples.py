"""The samples of each op and module."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Function = Callable[..., Any]


@dataclass(frozen=True)
class Sample:
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_in_place: bool = False
    trains: bool = True

    def tensors(self) -> list[Tensor]:
        leaves = tree_leaves((self.args, self.kwargs))
        return list({id(each): each for each in leaves if isinstance(each, Tensor)}.values())

    def with_tensors(self, tensors: list[Tensor]) -> "Sample":
        by_id = {id(old): new for old, new in zip(self.tensors(), tensors, strict=True)}
        args, kwargs = tree_map_only(Tensor, lambda each: by_id[id(each)], (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def to(self, device: str) -> "Sample":
        if isinstance(self.function, nn.Module):
            self.function.to(device)
        return self.with_tensors(
            [x.detach().to(device).requires_grad_(x.requires_grad) for x in self.tensors()]
        )

    def copied(self) -> "Sample":
        """It shares nothing with this one. What needs a gradient is a parameter."""
        tensors = [
            nn.Parameter(_copy_of(each)) if each.requires_grad and self.trains else _copy_of(each)
            for each in self.tensors()
        ]
        function = self.function
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function)
            for parameter in function.parameters() if not self.trains else ():
                parameter.requires_grad = False
        return replace(self.with_tensors(tensors), function=function)

    def __str__(self) -> str:
        def brief(tensor: Tensor) -> str:
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        args, kwargs = tree_map_only(Tensor, brief, (self.args, self.kwargs))
        module = f"{self.function} on " if isinstance(self.function, nn.Module) else ""
        return " ".join(f"{module}{args} {kwargs or ''}".replace("'", "").split())[:200]


def _copy_of(tensor: Tensor) -> Tensor:
    """With the same strides and offset, even if it has gaps or overlaps."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _dtype_of(info: Any, device: str) -> torch.dtype | None:
    supported = sorted(info.supported_dtypes(device), key=str)
    usual = [each for each in (torch.float32, torch.int64, torch.complex64) if each in supported]
    return next(iter(usual + supported), None)


def _of_op(info: Any, is_in_place: bool, device: str, dtype: torch.dtype) -> Iterator[Sample]:
    trains = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    function = info.inplace_variant if is_in_place else info.op
    for each in info.sample_inputs(device, dtype, requires_grad=trains, set_seed=False):
        yield Sample(function, (each.input, *each.args), each.kwargs, is_in_place)


def _of_module(info: Any, training: bool, device: str, dtype: torch.dtype) -> Iterator[Sample]:
    for each in info.module_inputs_func(
        info, device=device, dtype=dtype, requires_grad=True, training=training
    ):
        if each.forward_input is not None:
            module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
            module.to(device, dtype).train(training)
            yield Sample(module, each.forward_input.args, each.forward_input.kwargs)


@functools.cache
def _sources() -> dict[str, tuple[Any, Callable[..., Iterator[Sample]], bool]]:
    """These imports start CUDA, after which a forked child cannot use it. So they are put off until here."""
    from torch.testing._internal import common_methods_invocations
    from torch.testing._internal.common_modules import module_db

    # Samples of random ops set the seed and then put the generator back, which would hide how they move it.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    sources: dict[str, tuple[Any, Callable[..., Iterator[Sample]], bool]] = {}
    for info in common_methods_invocations.op_db:
        sources[info.full_name] = info, _of_op, False
        if info.inplace_variant is not None:
            sources[f"{info.full_name}:in_place"] = info, _of_op, True
    for number, info in enumerate(module_db):
        name = f"{info.name}.{number}" if f"{info.name}:train" in sources else info.name
        sources |= {f"{name}:train": (info, _of_module, True), f"{name}:eval": (info, _of_module, False)}
    return sources


def all_names() -> list[str]:
    """Such as `add`, `add:in_place`, `nn.LSTM:train` and `nn.LSTM:eval`."""
    return list(_sources())


def has_undefined_results(name: str) -> bool:
    return bool(getattr(_sources()[name][0], "has_nondeterministic_output", False))


@functools.lru_cache(maxsize=1)
def samples_of(name: str, device: str) -> list[Sample]:
    """The same ones in every process."""
    info, source, variant = _sources()[name]
    if (dtype := _dtype_of(info, device)) is None:
        return []
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    try:
        return list(source(info, variant, device, dtype))
    except Exception:  # some are made by kernels, and the stand-in's compute nothing
        if device == "cpu":
            raise
    moved = []
    for each in source(info, variant, "cpu", dtype):
        with contextlib.suppress(RuntimeError):  # the stand-in cannot lay out an LSTM's projections
            moved.append(each.to(device))
    return moved
