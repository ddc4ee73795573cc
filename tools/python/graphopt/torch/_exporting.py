"""Traces a training step into a file, without running it."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.optim import Optimizer

from graphopt._program import GraphoptError, Report, StrPath, rewrite_text
from graphopt.torch._arguments import encode
from graphopt.torch._batches import name_arguments
from graphopt.torch._capturing import Capture, capture
from graphopt.torch._optimizers import describe_update
from graphopt.torch._types import dim_order
from graphopt.torch._writing import Json, ProgramWriter


def _own_loss(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    output = model(*args, **kwargs)
    if isinstance(output, torch.Tensor):
        return output
    return output["loss"] if isinstance(output, Mapping) else output[0]


def export(
    path: StrPath,
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[..., torch.Tensor] = _own_loss,
    optimizer: Optimizer | None = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
) -> Report:
    """Writes the forward pass, the backward pass and the optimizer's update to `path` as graphopt JSON.

    `loss(model, *args, **kwargs)` gives the scalar to differentiate; by default that is what the model
    returns, or its "loss". `dynamic` names the axes that may vary, as in `{"arg0": {0: "batch"}}`.
    Nothing is computed, so fake tensors will do. Returns the report on what was simplified.
    """
    if isinstance(args, torch.Tensor):
        raise GraphoptError("args is a tuple of the model's arguments: write (x,) for a single one")
    traced = capture(model, loss, tuple(args), dict(kwargs or {}), dynamic or {})
    joint = traced.joint
    writer = ProgramWriter(for_file=True)
    writer.spell.names |= traced.dimension_names
    parameters = _add_inputs(writer, traced, model)
    writer.add_sizes_of_inputs(joint.inputs)
    writer.add_calls(joint.forward, "forward")
    writer.add_calls(joint.backward, "backward")

    gradients = {
        parameters[node]: writer.names[gradient]
        for node, gradient in zip(traced.placeholders, joint.gradients, strict=True)
        if gradient is not None and node in parameters
    }
    if optimizer is not None:
        _add_updates(writer, model, optimizer, gradients)
    fixed = {
        name: encode(value, [], [])
        for name, value in name_arguments(args, kwargs or {}).items()
        if not isinstance(value, torch.Tensor)
    }
    header = {"device": traced.device.type, "fixed_arguments": fixed, "gradients": list(gradients)}
    text = writer.text([writer.names[joint.results[-1]], *gradients.values()], torch=header)
    return rewrite_text(text, "simplify", target=path)[1]


def _add_inputs(writer: ProgramWriter, traced: Capture, model: nn.Module) -> dict[fx.Node, str]:
    """Says in each input where a step finds it. Returns the names of those that are parameters."""
    places = {id(tensor): ("buffer", name) for name, tensor in model.named_buffers()}
    places |= {id(tensor): ("parameter", name) for name, tensor in model.named_parameters()}
    places |= {id(tensor): ("argument", name) for name, tensor in traced.arguments.items()}
    written = {
        node.args[0]
        for node in traced.joint.forward + traced.joint.backward
        if node.target is torch.ops.aten.copy_.default
    }
    parameters = {}
    for node in sorted(traced.joint.inputs, key=lambda node: id(traced.tensors[node]) not in places):
        tensor = traced.tensors[node]
        role, name = places.get(id(tensor), ("constant", node.name))
        keys: Json = {role: name}
        if role == "constant":
            if tensor.requires_grad or node in written:
                raise GraphoptError(
                    f"the step trains or changes a {list(tensor.shape)} tensor "
                    "that is no parameter or buffer of the model"
                )
            keys = {role: _contents(tensor), "device": tensor.device.type}
        if dim_order(tensor) != list(range(tensor.dim())):
            keys["dim_order"] = dim_order(tensor)
        kind = {"parameter": "parameter", "buffer": "state"}.get(role, "data")
        writer.add_input(writer.value(name, node.meta["val"], node), kind, **keys)
        if role == "parameter":
            parameters[node] = name
    return parameters


def _contents(tensor: torch.Tensor) -> str:
    if torch._subclasses.fake_tensor.is_fake(tensor):
        if tensor.constant is None:
            raise GraphoptError(
                f"the step reads a fake {list(tensor.shape)} tensor "
                "that is no parameter or buffer of the model"
            )
        tensor = tensor.constant
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return base64.b64encode(
            bytes(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).tolist())
        ).decode()


def _add_updates(
    writer: ProgramWriter, model: nn.Module, optimizer: Optimizer, gradients: dict[str, str]
) -> None:
    """Takes the gradients that it uses out of `gradients`."""
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    inputs = {entry["parameter"]: entry for entry in writer.inputs if "parameter" in entry}
    for number, group in enumerate(optimizer.param_groups):
        op, keys, attributes = describe_update(optimizer, group)
        rate = writer.add_input(
            writer.value(f"rate{number}", None) | {"type": "f64[]"}, "data", rate=number, settings=attributes
        )
        for name in (names.get(id(tensor), "") for tensor in group["params"]):
            if name not in gradients:
                continue
            operands: list[str | None] = [inputs[name]["name"], gradients.pop(name), rate]
            for key in keys:
                value = writer.value(f"{name}:{key}", None) | {
                    "type": "f32[]" if key == "step" else inputs[name]["type"]
                }
                operands.append(key and writer.add_input(value, "state", optimizer=[name, key]))
            writes = [0, *(slot for slot in range(3, len(operands)) if operands[slot])]
            facts = {"pure": True, "writes": writes, "update": {"parameter": 0, "gradient": 1}}
            writer.ops.append(
                {
                    "op": op,
                    "in": operands,
                    "attrs": attributes,
                    "scope": name.rpartition(".")[0],
                    "phase": "update",
                    "facts": facts,
                }
            )
