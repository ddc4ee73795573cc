"""What PyTorch's optimizers need to know of a tensor class of graphopt's."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils


def allow_foreach_ops(kind: type) -> None:
    """Optimizers and clipping then choose the same kernels for it as for a plain tensor."""
    _foreach_utils._foreach_supported_types.append(kind)
    sys.modules[torch.optim.Optimizer.__module__]._foreach_supported_types.append(kind)


def before_loading_state(place: Callable[[Tensor, Tensor], Tensor | None]) -> None:
    """`place(parameter, state)` gives what an optimizer is to keep, or None for the usual copy."""
    own = torch.optim.Optimizer._process_value_according_to_param_policy

    def process(parameter: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        placed = place(parameter, value)
        return own(parameter, value, *args, **kwargs) if placed is None else placed

    torch.optim.Optimizer._process_value_according_to_param_policy = staticmethod(process)


class IsShared(Exception):
    """Something else refers to a parameter's memory, as a view does."""


def take_place_of(parameter: Tensor, wrapper: Tensor) -> None:
    """Turns a parameter into the wrapper, so that an optimizer which has the parameter has the wrapper."""
    wrapper.requires_grad_(parameter.requires_grad)
    if parameter.grad_dtype != parameter.dtype:
        wrapper.grad_dtype = parameter.grad_dtype
    vars(wrapper).update(vars(parameter), _is_param=True)
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    try:
        torch.utils.swap_tensors(parameter, wrapper)
    except RuntimeError as error:
        raise IsShared from error
    parameter._backward_hooks, parameter._post_accumulate_grad_hooks = hooks
