"""The names that a script's lines use, beside the layers."""

import copy
import io
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from graphopt.torch._lazy.streamed import StreamedTensor
from training_scripts import layers
from training_scripts.meter import own_work
from training_scripts.outcomes import Copy

IS_ORDINARY = "is an ordinary tensor"
UNLESS_WARNED = "unless a warning says otherwise"


def batch(rows: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, layers.WIDTH, generator=generator, dtype=torch.float32)


def saved_and_loaded(value: object) -> Any:
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def trained(model: nn.Module) -> list[Tensor]:
    return [each for each in model.parameters() if each.requires_grad]


def weights(model: nn.Module) -> list[Tensor]:
    """Each has a node to itself. Autograd takes the parameters of one node in no set order."""
    return [each.weight for each in model.modules() if type(each) is nn.Linear and each.weight.requires_grad]


def gradients(model: nn.Module) -> list[Tensor]:
    return [each.grad for each in model.parameters() if each.grad is not None]


def own(hook: Callable[..., Any]) -> Callable[..., Any]:
    """For hooks, whose allocations are the script's own."""
    return own_work()(hook)


def fail(*_: object) -> None:
    raise layers.Failure


def once(register: Callable[..., Any], hook: Callable[..., Any]) -> None:
    """Registers a hook that removes itself."""

    def removing(*args: object) -> Any:
        handle.remove()
        return hook(*args)

    handle = register(removing)


def _frozen(value: Any) -> Any:
    """A copy that holds none of PyTorch's memory. It does not share the tensor itself with NumPy."""
    if isinstance(value, Tensor):
        copied = value.detach().clone()
        copied = copied.float() if value.dtype == torch.bfloat16 else copied
        return Copy(str(value.dtype), np.array(copied.numpy()))
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list | tuple):
        is_numbers = all(isinstance(each, float) for each in value)
        return np.array(value) if is_numbers else [_frozen(each) for each in value]
    return value


@dataclass
class Witness:
    """Takes down what one run of a script sees: for each action, the values under each label."""

    seen: list[dict[str, list[Any]]] = field(default_factory=list)
    spare: dict[int, int] = field(default_factory=dict)  # by action, the bytes that it allows
    threaded: set[int] = field(default_factory=set)  # the actions that use another thread

    def see(self, label: str, value: object) -> None:
        with own_work():
            self.seen[-1].setdefault(label, []).append(_frozen(value))

    def see_gradient(self, label: str, gradient: Tensor | None) -> None:
        self.see(f"{label} {IS_ORDINARY}", gradient is None or type(gradient) in (Tensor, StreamedTensor))
        self.see(label, gradient)

    def see_state(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            self.see_gradient(f"{name}.grad", parameter.grad)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self.see(name, tensor)
        self.see("the generator's state", torch.get_rng_state())

    def allow(self, size: int) -> None:
        """For the backward pass of a model that is not fitted, which cannot be marked as own work."""
        self.spare[len(self.seen) - 1] = size

    def threads(self) -> ThreadPoolExecutor:
        self.threaded.add(len(self.seen) - 1)
        return ThreadPoolExecutor(1)

    def in_thread(self, work: Callable[[], Any]) -> Any:
        with self.threads() as pool:
            future: Future[Any] = pool.submit(work)
        return future.result()


def names(witness: Witness, fit: Callable[[nn.Module], nn.Module]) -> dict[str, Any]:
    """The globals that a script starts with."""
    functions: list[Any] = [batch, saved_and_loaded, trained, weights, gradients, own, fail, once]
    functions += [witness.see, witness.see_gradient, witness.see_state]
    functions += [witness.allow, witness.threads, witness.in_thread]
    return (
        {name: each for name, each in vars(layers).items() if not name.startswith("_")}
        | {each.__name__: each for each in functions}
        | {"copy": copy, "pickle": pickle, "forward_ad": forward_ad, "fit": fit}
        | {"blocks": [], "kept": [], "handles": [], "buckets": [], "arrays": []}
        | dict.fromkeys(["x", "y", "loss", "total"])
    )
