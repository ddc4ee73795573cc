"""Finds a program's inputs at each step, and checks them against what was exported."""

import base64
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat.tensors import storage_id
from graphopt.torch._files.guards import check_assumptions, describe_paths, loss_of, paths_of_modes
from graphopt.torch._files.optimizers import Updates
from graphopt.torch._files.paths import ABSENT, CALL, LOSS, MODEL, look_up, spell
from graphopt.torch._ir.batches import Call, name_arguments
from graphopt.torch._ir.devices import HOST, Devices
from graphopt.torch._ir.types import parse_type
from graphopt.torch._ir.writer import Json
from graphopt.torch._run.layouts import find_owners

_ROLES = ("parameter", "buffer", "argument")


class Inputs:
    """Looks tensors up anew at each step, since loading a checkpoint can replace them."""

    def __init__(self, program: Json, model: nn.Module, updates: Updates | None) -> None:
        header = program["torch"]
        self.entries: list[Json] = program["inputs"]
        self._model, self._updates = model, updates
        self._has_guards = "assumes" in header  # older files have none
        self._assumes = (
            header["assumes"]
            if "assumes" in header
            else describe_paths({MODEL: model}, list(paths_of_modes(model)), {})
        )
        self._loss = loss_of(model, self._assumes)
        self.devices = self._find_devices(header["device"])
        owners = find_owners(program["ops"])
        written = (op["in"][slot] for op in program["ops"] for slot in op.get("facts", {}).get("writes", []))
        self._written = {owners.get(name, name) for name in written}
        self._constants = {
            entry["name"]: self._constant(entry) for entry in self.entries if "constant" in entry
        }
        self.added_state = {
            entry["name"]: torch.zeros(
                shape, dtype=dtype, device=HOST if entry.get("on_host") else self.devices.own
            )
            for entry in self.entries
            if entry.get("kind") == "state" and entry.keys().isdisjoint(("buffer", "optimizer"))
            for dtype, shape in [parse_type(entry["type"])]
        }
        self.gather(None)

    def arguments(self, call: Call) -> dict[str, Any]:
        """The call's arguments by name, including the tensors that the step reads inside objects."""
        inside = {
            e["argument"]: self._follow(e, call) for e in self.entries if "argument" in e and "paths" in e
        }
        return name_arguments(call) | {name: tensor for name, tensor in inside.items() if tensor is not None}

    def gather(self, call: Call | None) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
        """The input tensors in order, and the pairs (argument, copy) to copy back after the step.

        An argument in another layout is copied, and the step may write it. Without a call, this checks all
        inputs but the arguments.
        """
        tables = self._tables() | {"argument": self.arguments(call or {})}
        entries = [entry for entry in self.entries if call is not None or "argument" not in entry]
        found = {entry["name"]: _find(tables, entry) for entry in entries if entry.keys() & _ROLES}
        if self._updates:
            self._updates.check(tables["parameter"])
            self._updates.settings()
        if call is not None:  # the model's mode may yet be set between load and the first step
            check_assumptions(
                {MODEL: self._model, CALL: call}, {**tables["buffer"], **tables["parameter"]}, self._assumes
            )
            self._require_no_aliasing(found)
        tensors, copied = [], []
        for entry in entries:
            given = (
                found[entry["name"]] if entry["name"] in found else self._other(entry, tables["parameter"])
            )
            self._require_device_and_gradient(given, entry)
            tensors.append(_conforming(given, entry))
            copied += (
                [(given, tensors[-1])] if tensors[-1] is not given and entry["name"] in self._written else []
            )
        return tensors, copied

    def _tables(self) -> dict[str, Mapping[str, Any]]:
        return {
            "parameter": dict(self._model.named_parameters()),
            "buffer": dict(self._model.named_buffers()),
        }

    def _find_devices(self, kind: str) -> Devices:
        """Binds each device name in the file to where its first parameter or buffer is now."""
        tables = self._tables()
        placed = [
            (entry.get("device", kind), _find(tables, entry).device)
            for entry in self.entries
            if entry.keys() & tables.keys()
        ]
        devices = Devices(next((device for name, device in placed if name == kind), torch.device(kind)))
        if devices.own.type != kind:
            raise GraphoptError(f"it was exported for {kind}, but the model is on {devices.own}")
        for name, device in placed:
            devices.bind(name, device)
        return devices

    def _constant(self, entry: Json) -> Tensor:
        dtype, shape = parse_type(entry["type"])
        contents = list(base64.b64decode(entry["constant"]))
        device = self.devices.find(entry["device"])
        return torch.tensor(contents, dtype=torch.uint8, device=device).view(dtype).reshape(shape)

    def _other(self, entry: Json, parameters: Mapping[str, Tensor]) -> Tensor:
        if "optimizer" in entry and self._updates:
            name, key = entry["optimizer"]
            return self._updates.state(name, parameters[name], key)
        if "rate" in entry and self._updates:
            return self._updates.rate(entry["rate"])
        if "paths" in entry and (tensor := self._follow(entry, {})) is not None:
            return tensor
        return (self._constants if "constant" in entry else self.added_state)[entry["name"]]

    def _follow(self, entry: Json, call: Call) -> Tensor | None:
        """The tensor or NumPy array that an input's paths lead to."""
        first, *others = paths = [tuple(path) for path in entry["paths"]]
        roots = {MODEL: self._model, CALL: call, LOSS: self._loss}
        value = look_up(roots, first)
        if not isinstance(value, Tensor) and not hasattr(value, "__array_interface__"):
            return None
        if any(look_up(roots, path) is not value and look_up(roots, path) is not ABSENT for path in others):
            raise GraphoptError(
                f"{' and '.join(map(spell, paths))} were one tensor when the step was traced; export again"
            )
        return torch.as_tensor(value)

    def _require_no_aliasing(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuses a written argument that aliases another input, since the program assumes no aliasing."""
        written = [e["name"] for e in self.entries if e["name"] in self._written and "argument" in e]
        counts = Counter(map(storage_id, tensors.values())) if written else Counter()
        for name in written:
            if counts[storage_id(tensors[name])] > 1:
                raise GraphoptError(
                    f"the step writes '{name}', which shares memory with another input; pass a copy"
                )

    def _require_device_and_gradient(self, tensor: Tensor, entry: Json) -> None:
        if not self._has_guards or not entry.keys() & _ROLES:
            return
        wanted = self.devices.find(entry["device"]) if "device" in entry else self.devices.own
        if tensor.device != wanted:
            raise GraphoptError(
                f"'{entry['name']}' is on {tensor.device}, but the step was loaded for {wanted}"
            )
        if "argument" in entry and tensor.requires_grad and not entry.get("requires_grad"):
            raise GraphoptError(
                f"'{entry['name']}' requires a gradient, which the step does not compute; "
                "detach it, or export with an example that requires one"
            )


def _find(tables: Mapping[str, Mapping[str, Any]], entry: Json) -> Any:
    role = next(role for role in _ROLES if role in entry)
    if entry[role] not in tables[role]:
        raise GraphoptError(f"the {role} '{entry[role]}' is missing")
    return tables[role][entry[role]]


def _conforming(tensor: Tensor, entry: Json) -> Tensor:
    """Checks type and shape. Copies a batch into the traced layout, on which the program's views depend."""
    dtype, shape = parse_type(entry["type"])
    fits = len(shape) == tensor.dim() and all(
        size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)
    )
    if not fits or tensor.dtype != dtype:
        raise GraphoptError(
            f"'{entry['name']}' was exported as {entry['type']}, "
            f"but is {tensor.dtype} of shape {list(tensor.shape)}"
            + ("; to let a size vary, give dynamic= to export" if "argument" in entry and not fits else "")
        )
    order = entry.get("dim_order", list(range(tensor.dim())))
    if "optimizer" in entry or tensor.permute(order).is_contiguous():
        return tensor
    if entry["kind"] == "data":
        return torch.empty_permuted(tensor.shape, order, dtype=dtype, device=tensor.device).copy_(tensor)
    if "buffer" in entry and 0 in tensor.stride():  # a broadcast, which cannot be written
        return tensor
    raise GraphoptError(f"'{entry['name']}' has another memory format than it was exported with")
