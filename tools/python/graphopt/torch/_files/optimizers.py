"""An optimizer's update, as ops of a program and as the state that they work on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import SGD, Adam, Optimizer

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.autograd import has_gradient_hooks
from graphopt.torch._compat.modules import has_step_hooks
from graphopt.torch._compat.tensors import version_of
from graphopt.torch._ir.writer import Json

Group = dict[str, Any]
WORKAROUND = "export without the optimizer, and call its step()"


def describe_update(optimizer: Optimizer, group: Group) -> tuple[str, list[str | None], dict[str, Any]]:
    """The op that updates a parameter of `group`, the keys of the state that it takes, and its attributes."""
    for option in ("maximize", "amsgrad", "dampening", "differentiable", "capturable"):
        if group.get(option):
            raise GraphoptError(f"the optimizer's {option} option cannot be exported; {WORKAROUND}")
    decay = {"weight_decay": float(group.get("weight_decay", 0))}
    if type(optimizer) is SGD:
        attributes: dict[str, Any] = {
            "momentum": float(group["momentum"]),
            "nesterov": bool(group["nesterov"]),
        }
        return "graphopt.sgd.default", ["momentum_buffer" if group["momentum"] else None], attributes | decay
    if type(optimizer) in (Adam, torch.optim.AdamW):
        attributes = {
            "betas": [float(beta) for beta in group["betas"]],
            "eps": float(group["eps"]),
            "decoupled_weight_decay": bool(group["decoupled_weight_decay"]),
        }
        return "graphopt.adam.default", ["exp_avg", "exp_avg_sq", "step"], attributes | decay
    raise GraphoptError(f"{type(optimizer).__name__} is not SGD, Adam or AdamW; {WORKAROUND}")


class Updates:
    """Binds a program's update ops to the user's optimizer, which holds their settings and state."""

    def __init__(self, program: Json, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        inputs = {entry["name"]: entry for entry in program["inputs"]}
        self._exported = {entry["rate"]: entry["settings"] for entry in inputs.values() if "rate" in entry}
        self._returned: list[str] = program["torch"]["gradients"]
        self._group_of: dict[str, int] = {}  # by the name of each parameter that is updated
        self._gradients: dict[str, Any] = {}  # by name: what `grad` was at the last look
        self._built_in: set[int] = set()  # groups whose settings a pass has made into constants
        for op in program["ops"]:
            if "update" in op.get("facts", {}):
                number = inputs[op["in"][2]]["rate"]
                self._group_of[inputs[op["in"][0]]["parameter"]] = number
                self._built_in |= {number} if op.get("attrs") != self._exported[number] else set()

    def check(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Raises unless `optimizer.step()` would do what the program does."""
        if has_step_hooks(self.optimizer):
            raise GraphoptError(f"the optimizer has a step hook, which the program would skip; {WORKAROUND}")
        groups = self.optimizer.param_groups
        present = {id(tensor): number for number, group in enumerate(groups) for tensor in group["params"]}
        for name in (*self._group_of, *self._returned):
            parameter, was = parameters[name], self._group_of.get(name)
            if (now := present.get(id(parameter))) != was:
                old, new = ("no group" if number is None else f"group {number}" for number in (was, now))
                raise GraphoptError(
                    f"'{name}' was exported in {old} of the optimizer, but is in {new}; export again"
                )
            if was is not None and not parameter.requires_grad:
                raise GraphoptError(f"'{name}' is frozen, but the program updates it; export again")
            if was is not None and self._has_new_gradient(name, parameter):
                raise GraphoptError(
                    f"'{name}' has a gradient from outside the step, which its update would leave out; call "
                    f"optimizer.zero_grad() first, or {WORKAROUND}"
                )
            if was is not None and has_gradient_hooks(parameter):
                raise GraphoptError(
                    f"'{name}' has a gradient hook, which its update would skip; {WORKAROUND}"
                )

    def _has_new_gradient(self, name: str, parameter: torch.Tensor) -> bool:
        """One from before `load` is of an earlier step."""
        gradient = parameter.grad
        mark = None if gradient is None else (id(gradient), version_of(gradient))
        if self._gradients.setdefault(name, mark) != mark and gradient is not None and gradient.any():
            return True
        self._gradients[name] = mark
        return False

    def settings(self, must_be_as_exported: bool = False) -> dict[int, Json]:
        """Each parameter group's present settings. A scheduler may have changed its momentum or decay."""
        found = {}
        for number in set(self._group_of.values()):
            group, old = self.optimizer.param_groups[number], self._exported[number]
            new = describe_update(self.optimizer, group)[2]
            change = f"parameter group {number} was exported with {old}, and has {new}"
            if new.keys() != old.keys() or bool(new.get("momentum")) != bool(old.get("momentum")):
                raise GraphoptError(f"{change}, which needs other state; export again")
            if new != old and must_be_as_exported:
                raise GraphoptError(f"the file alone knows only the exported settings: {change}")
            if new != old and number in self._built_in:
                raise GraphoptError(f"after dgc only the learning rate may change: {change}")
            found[number] = new | {key: group.get(key) for key in ("foreach", "fused")}
        return found

    def rate(self, number: int) -> torch.Tensor:
        groups = self.optimizer.param_groups
        return torch.tensor(
            float(groups[number]["lr"]) if number < len(groups) else 0, dtype=torch.float64, device="cpu"
        )

    def state(self, name: str, parameter: torch.Tensor, key: str) -> torch.Tensor:
        """The optimizer's own tensor, made as its first step would make it."""
        state = self.optimizer.state[parameter]
        if state.get(key) is None and key == "step":
            is_fused = self.optimizer.param_groups[self._group_of[name]].get("fused")
            state[key] = torch.zeros((), dtype=torch.float32, device=parameter.device if is_fused else "cpu")
        elif state.get(key) is None:
            state[key] = torch.zeros_like(parameter)
        tensor: torch.Tensor = state[key]
        return tensor
