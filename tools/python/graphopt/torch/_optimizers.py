"""An optimizer's update, as ops of a program and as the state that they work on."""

from typing import Any

import torch
from torch.optim import SGD, Adam, Optimizer

from graphopt._program import GraphoptError

Group = dict[str, Any]
_WAY_OUT = "export without the optimizer, and call its step()"


def describe_update(optimizer: Optimizer, group: Group) -> tuple[str, list[str | None], dict[str, Any]]:
    """The op that updates a parameter of `group`, the keys of the state that it takes, and its attributes."""
    for option in ("maximize", "amsgrad", "dampening", "differentiable", "capturable", "fused"):
        if group.get(option):
            raise GraphoptError(f"the optimizer's {option} option cannot be exported; {_WAY_OUT}")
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
    raise GraphoptError(f"{type(optimizer).__name__} is not SGD, Adam or AdamW; {_WAY_OUT}")


def state_of(optimizer: Optimizer, parameter: torch.Tensor, key: str) -> torch.Tensor:
    """The optimizer's own tensor, made as its first step would make it."""
    state = optimizer.state[parameter]
    if state.get(key) is None:
        state[key] = (
            torch.zeros((), dtype=torch.float32, device="cpu")
            if key == "step"
            else torch.zeros_like(parameter)
        )
    tensor: torch.Tensor = state[key]
    return tensor
