"""Traces a training step into a file, without running it."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.optim import Optimizer

from graphopt._core.executable import GraphoptError, Report, StrPath, rewrite_text
from graphopt.torch._compat.tensors import is_fake, real_tensors
from graphopt.torch._files.capture import Capture, capture
from graphopt.torch._files.decompositions import decompositions_for
from graphopt.torch._files.optimizers import WORKAROUND, describe_update
from graphopt.torch._files.paths import CALL, spell
from graphopt.torch._ir.batches import call_of, fixed_arguments, loss_in, tensor_names
from graphopt.torch._ir.devices import Devices
from graphopt.torch._ir.types import autocast_type, dim_order, is_dense
from graphopt.torch._ir.writer import Json, ProgramWriter


def _own_loss(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return loss_in(model(*args, **kwargs))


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
    if any(hasattr(each, "streamed_storage") for each in model.parameters()):
        raise GraphoptError(
            "a model with streamed weights cannot be exported. Export the model before graphopt.torch.fit, "
            "or load its state_dict() into a new model"
        )
    traced = capture(model, loss, tuple(args), dict(kwargs or {}), dynamic or {})
    joint = traced.joint
    values = (node.meta.get("val") for node in (*joint.inputs, *joint.forward))
    devices = Devices.among(value.device for value in values if is_dense(value))
    writer = ProgramWriter(devices, for_file=True)
    writer.spell.names |= traced.dimension_names
    entries = _add_inputs(writer, traced, model)
    writer.add_sizes_of_inputs(joint.inputs)
    writer.add_calls(joint.forward, "forward")
    writer.add_calls(joint.backward, "backward")

    of_parameters, of_arguments = (
        {
            entries[node][role]: gradient
            for node, gradient in traced.gradients.items()
            if role in entries[node]
        }
        for role in ("parameter", "argument")
    )
    if optimizer is not None:
        if of_arguments:
            _require_all_updated(model, optimizer, of_parameters)
        _add_updates(writer, model, optimizer, of_parameters)
    header = {
        "device": devices.own.type,
        "fixed_arguments": fixed_arguments(call_of(args, kwargs or {})),
        "tensor_arguments": tensor_names(call_of(args, kwargs or {})),
        "gradients": list(of_parameters),
        "argument_gradients": list(of_arguments),
        "autocast": autocast_type(devices.own),
        "assumes": traced.assumes,
    }
    header |= {"unset": traced.unset} if traced.unset else {}
    outputs = [joint.results[0], *of_parameters.values(), *of_arguments.values()]
    extras = {"decompositions": found} if (found := decompositions_for(writer)) else {}
    text = writer.text([writer.names[node] for node in outputs], torch=header, **extras)
    if writer.has_checkpoints:
        text = rewrite_text(text, "apply-checkpoints")[0]
    return rewrite_text(text, "simplify", target=path)[1]


def _add_inputs(writer: ProgramWriter, traced: Capture, model: nn.Module) -> dict[fx.Node, Json]:
    """Writes the inputs, each with the parameter, buffer, argument or constant that it is bound to."""
    places = {id(tensor): ("buffer", name) for name, tensor in model.named_buffers()}
    places |= {id(tensor): ("parameter", name) for name, tensor in model.named_parameters()}
    places |= {id(tensor): ("argument", name) for name, tensor in traced.arguments.items()}
    written = {
        node.args[0]
        for node in traced.joint.forward + traced.joint.backward
        if node.target is torch.ops.aten.copy_.default
    }
    entries, devices = {}, writer.context.devices
    for node in sorted(traced.joint.inputs, key=lambda node: id(traced.tensors[node]) not in places):
        tensor = traced.tensors[node]
        paths = [] if id(tensor) in places else traced.paths.get(id(tensor), [])
        paths.sort(key=lambda path: path[0] != CALL)
        if paths:
            role, name = "argument" if paths[0][0] == CALL else "constant", spell(paths[0])
        else:
            role, name = places.get(id(tensor), ("constant", node.name))
        keys: Json = {role: name} | ({"paths": paths} if paths else {})
        if role == "constant":
            what = name if paths else f"a {list(tensor.shape)} tensor"
            if tensor.requires_grad or node in written:
                raise GraphoptError(
                    f"the step trains or changes {what}, which is no parameter or buffer of the model"
                )
            keys[role] = _contents(tensor, what)
        if role == "constant" or tensor.device != devices.own:
            keys["device"] = devices.name(tensor.device)
        if role == "argument" and tensor.requires_grad:
            keys["requires_grad"] = True
        if not is_dense(tensor):
            raise GraphoptError(f"the {role} '{name}' is sparse, which a file cannot hold")
        if dim_order(tensor) != list(range(tensor.dim())):
            keys["dim_order"] = dim_order(tensor)
        kind = {"parameter": "parameter", "buffer": "state"}.get(role, "data")
        writer.add_input(writer.value(name, node.meta["val"], node), kind, **keys)
        entries[node] = writer.inputs[-1]
    return entries


def _contents(tensor: torch.Tensor, what: str) -> str:
    if is_fake(tensor):
        if tensor.constant is None:
            raise GraphoptError(
                f"the step reads {what}, which is fake and no parameter or buffer of the model"
            )
        tensor = tensor.constant
    with real_tensors():
        return base64.b64encode(
            bytes(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).tolist())
        ).decode()


def _require_all_updated(model: nn.Module, optimizer: Optimizer, gradients: dict[str, fx.Node]) -> None:
    updated = {id(model.get_parameter(name)) for name in gradients}
    trained = (
        tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad
    )
    if any(id(tensor) not in updated for tensor in trained):
        raise GraphoptError(
            "an argument requires a gradient, and the optimizer has parameters outside the step, "
            f"which an exported update would leave as they are; {WORKAROUND}"
        )


def _add_updates(
    writer: ProgramWriter, model: nn.Module, optimizer: Optimizer, gradients: dict[str, fx.Node]
) -> None:
    """Appends an update op for each trained parameter, and removes its gradient from `gradients`."""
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
            gradient = gradients.pop(name)
            if not is_dense(gradient.meta["val"]):
                raise GraphoptError(
                    f"'{name}' has a sparse gradient, which an exported update cannot apply; {WORKAROUND}"
                )
            operands: list[str | None] = [inputs[name]["name"], writer.names[gradient], rate]
            for key in keys:
                like = {each: inputs[name][each] for each in ("type", "on_host") if each in inputs[name]}
                value = writer.value(f"{name}:{key}", None) | ({"type": "f32[]"} if key == "step" else like)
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
