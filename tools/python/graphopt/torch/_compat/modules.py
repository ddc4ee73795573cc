"""Modules, hooks and optimizers."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
MODULE_INTERNALS = frozenset([*vars(nn.Module()), "_compiled_call_impl"]) - {"training"}
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = (*FORWARD_HOOK_TABLES, "_backward_pre_hooks", "_backward_hooks")
# These install hooks that only watch, for counters of FLOPs and memory or for `output_hidden_states`.
_WATCHERS = (
    "torch.utils.module_tracker",
    "torch.distributed._tools.mod_tracker",
    "transformers.utils.output_capturing",
)
torch.jit._recursive.ignored_attributes.append("_compiled_call_impl")  # or a fitted model cannot be scripted


def module_hooks(module: nn.Module) -> list[Any]:
    """The module's own hooks and the global ones, without those that only observe."""
    tables = [vars(module)[kind] for kind in HOOK_TABLES]
    tables += [getattr(nn.modules.module, f"_global{kind}") for kind in HOOK_TABLES]
    hooks = (hook for table in tables for hook in table.values())
    return [hook for hook in hooks if getattr(hook, "__module__", None) not in _WATCHERS]


def parts_of(module: nn.Module) -> list[nn.Module]:
    """As `modules()`, in another order and a tenth of the time."""
    found, seen = [module], {id(module), id(None)}
    for each in found:
        for child in each._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def parameters_of(parts: list[nn.Module]) -> list[nn.Parameter]:
    found = {id(each): each for part in parts for each in part._parameters.values() if each is not None}
    return list(found.values())


def has_hooks(module: nn.Module) -> bool:
    """Of any kind, on the module, on one inside it, or on all modules."""
    return bool(nn.modules.module._has_any_global_hook()) or any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks
        for each in parts_of(module)
    )


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    shared = (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
    return bool(own) or any(not getattr(hook, "__module__", "").startswith("graphopt.") for hook in shared)


def note_step(optimizer: Optimizer) -> None:
    """Marks the optimizer as stepped, or a scheduler warns that it was stepped before the optimizer."""
    optimizer._opt_called = True


lend_parameters: Callable[..., AbstractContextManager[None]] = _reparametrize_module


def own_call(module: nn.Module) -> Callable[..., Any]:
    """The module's hooks and its `forward`."""
    call: Callable[..., Any] = module._call_impl
    return call


def replacement_call(module: nn.Module) -> Any:
    return vars(module).get("_compiled_call_impl")


def replace_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Does what `Module.compile` does. Neither a copy of the module nor its pickle has the replacement."""
    vars(module)["_compiled_call_impl"] = call


@contextmanager
def calls_replaced(calls: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, call in calls.items():
            stack.callback(replace_call, module, replacement_call(module))
            replace_call(module, call)
        yield


def called_module() -> nn.Module:
    """The innermost module whose call is under way."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "_wrapped_call_impl":
        frame = frame.f_back
    return frame.f_locals["self"]


def is_inside_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP's wrapper, or torch.compile's."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def swap_attributes(module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns those that it had."""
    earlier = dict(vars(module))
    vars(module).clear()
    vars(module).update(attributes)
    return earlier


def is_managed_by_fsdp1(module: nn.Module) -> bool:
    """In the forward pass its parameters are views of a flat one."""
    tensors = [
        each if each._base is None else each._base for each in module._parameters.values() if each is not None
    ]
    return any(hasattr(each, "_fsdp_flattened") or hasattr(each, "_is_flat_param") for each in tensors)
