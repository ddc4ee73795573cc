"""Runs an exported, and perhaps rewritten, program on the user's own model and optimizer."""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from graphopt._program import GraphoptError, StrPath, stats
from graphopt._ranks import COUNTER, TIMEOUT
from graphopt.torch._arguments import encode
from graphopt.torch._batches import name_arguments
from graphopt.torch._optimizers import describe_update, state_of
from graphopt.torch._ranks import join
from graphopt.torch._reading import ProgramReader
from graphopt.torch._types import parse_type
from graphopt.torch._writing import Json


class TrainingStep:
    """Call it with a batch, as the model was called for `export`. It returns the loss.

    Parameters that the program updates change in place. The gradients of others are added to their `.grad`.
    """

    def __init__(
        self, program: Json, model: nn.Module, optimizer: Optimizer | None, timeout: float = TIMEOUT
    ) -> None:
        if "torch" not in program:
            raise GraphoptError("it was not written by graphopt.torch.export")
        if "half" in program:
            raise GraphoptError("it is one half of a split step; load the step as it was before `split`")
        self._header: Json = program["torch"]
        self._inputs: list[Json] = program["inputs"]
        self._model = model
        self._optimizer = optimizer
        parameters = dict(model.named_parameters())
        self._device = next(iter(parameters.values())).device if parameters else torch.device("cpu")
        if self._device.type != self._header["device"]:
            raise GraphoptError(
                f"it was exported for {self._header['device']}, but the model is on {self._device}"
            )
        if (optimizer is not None) != any("rate" in entry for entry in self._inputs):
            raise GraphoptError(
                "it has no update, so call the optimizer's step() yourself"
                if optimizer
                else "it updates the parameters, so load needs the optimizer"
            )
        self._constants = {
            entry["name"]: self._constant(entry) for entry in self._inputs if "constant" in entry
        }
        self._added_state = {
            entry["name"]: torch.zeros(shape, dtype=dtype, device=self._device)
            for entry in self._inputs
            if entry.get("kind") == "state" and entry.keys().isdisjoint(("buffer", "optimizer"))
            for dtype, shape in [parse_type(entry["type"])]
        }
        self._gather([entry for entry in self._inputs if "argument" not in entry], {})

        graph = fx.Graph()
        nodes = {entry["name"]: graph.placeholder(f"input{i}") for i, entry in enumerate(self._inputs)}
        reader = ProgramReader(graph, nodes, self._device)
        reader.add_ops(program["ops"])
        graph.output([reader.use(name) for name in program["outputs"]])
        self._run = fx.GraphModule(nn.Module(), graph)
        self._ranks = join(program, timeout, self._device)
        self._ranks_are_in_step = False
        if self._ranks:
            self._ranks.share(parameters.values())

    @property
    def bytes_sent(self) -> int:
        """What this rank handed to the exchange of gradients in the last step."""
        return self._ranks.bytes_sent if self._ranks else 0

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        arguments = name_arguments(args, kwargs)
        fixed = {
            name: encode(value, [], []) for name, value in arguments.items() if not isinstance(value, Tensor)
        }
        if fixed != self._header["fixed_arguments"]:
            raise GraphoptError(
                f"besides tensors, the step was exported for the arguments "
                f"{self._header['fixed_arguments']}, not {fixed}"
            )
        if self._ranks and not self._ranks_are_in_step:
            self._ranks.require_agreement(
                "the number of steps taken so far", int(self._added_state.get(COUNTER, 0))
            )
            self._ranks_are_in_step = True
        exchanging = self._ranks.stepping() if self._ranks else nullcontext()
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), exchanging:
            loss, *gradients = self._run(*self._gather(self._inputs, arguments))
            self._accumulate(gradients)
        if self._optimizer is not None:
            self._optimizer._opt_called = True  # or a scheduler warns that it came first
        result: Tensor = loss
        return result

    def save_inputs(self, path: StrPath, /, *args: Any, **kwargs: Any) -> None:
        """Writes all that a step on this batch starts from, as safetensors for `graphopt run --inputs`."""
        from safetensors.torch import save_file

        tensors = zip(self._inputs, self._gather(self._inputs, name_arguments(args, kwargs)), strict=True)
        save_file(
            {entry["name"]: tensor.detach().contiguous().clone() for entry, tensor in tensors},
            os.fspath(path),
        )

    def state_dict(self) -> dict[str, Tensor]:
        """The state that passes added, such as DGC's residuals, to save beside the optimizer's."""
        return dict(self._added_state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if strays := state.keys() ^ self._added_state.keys():
            raise GraphoptError(f"only one of the program and the saved state has '{min(strays)}'")
        for name, tensor in self._added_state.items():
            tensor.copy_(state[name])
        self._ranks_are_in_step = False

    def _constant(self, entry: Json) -> Tensor:
        dtype, shape = parse_type(entry["type"])
        device = "cpu" if entry["device"] == "cpu" else self._device
        contents = torch.tensor(list(base64.b64decode(entry["constant"])), dtype=torch.uint8, device=device)
        return contents.view(dtype).reshape(shape)

    def _gather(self, entries: list[Json], arguments: dict[str, Any]) -> list[Tensor]:
        """Looked up at each step, since loading a checkpoint can replace a tensor."""
        tables: dict[str, Mapping[str, Any]] = {
            "parameter": dict(self._model.named_parameters()),
            "buffer": dict(self._model.named_buffers()),
            "argument": arguments,
        }

        def find(role: str, name: str) -> Any:
            if name not in tables[role]:
                raise GraphoptError(f"the {role} '{name}' is missing")
            return tables[role][name]

        tensors = []
        for entry in entries:
            if roles := tables.keys() & entry.keys():
                tensor = find(min(roles), entry[min(roles)])
            elif "optimizer" in entry and self._optimizer is not None:
                tensor = state_of(
                    self._optimizer, find("parameter", entry["optimizer"][0]), entry["optimizer"][1]
                )
            elif "rate" in entry and self._optimizer is not None:
                tensor = _rate(self._optimizer, entry)
            else:
                tensor = (self._constants if "constant" in entry else self._added_state)[entry["name"]]
            tensors.append(_conforming(tensor, entry))
        return tensors

    def _accumulate(self, gradients: list[Tensor]) -> None:
        """As autograd does: a `.grad` has its parameter's layout, and shares its storage with nothing."""
        storages = set()
        for name in reversed(self._header["gradients"]):
            parameter, gradient = self._model.get_parameter(name), gradients.pop()
            storage = gradient.untyped_storage()
            if parameter.grad is not None:
                parameter.grad += gradient
            elif gradient.stride() == parameter.stride() and storage._cdata not in storages:
                parameter.grad = gradient
                storages.add(storage._cdata)
            else:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _rate(optimizer: Optimizer, entry: Json) -> Tensor:
    groups = optimizer.param_groups
    settings = describe_update(optimizer, groups[entry["rate"]])[2] if entry["rate"] < len(groups) else None
    if settings != entry["settings"]:
        raise GraphoptError(
            f"only the learning rate may change: parameter group {entry['rate']} "
            f"was exported with {entry['settings']}, and has {settings}"
        )
    return torch.tensor(float(groups[entry["rate"]]["lr"]), dtype=torch.float64, device="cpu")


def _conforming(tensor: Tensor, entry: Json) -> Tensor:
    """The program's views rest on the layout that it was traced with, so a batch is copied into that."""
    dtype, shape = parse_type(entry["type"])
    fits = len(shape) == tensor.dim() and all(
        size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)
    )
    if not fits or tensor.dtype != dtype:
        raise GraphoptError(
            f"'{entry['name']}' was exported as {entry['type']}, "
            f"but is {tensor.dtype} of shape {list(tensor.shape)}"
        )
    order = entry.get("dim_order", list(range(tensor.dim())))
    if "optimizer" in entry or tensor.permute(order).is_contiguous():
        return tensor
    if entry["kind"] == "data":
        return torch.empty_permuted(tensor.shape, order, dtype=dtype, device=tensor.device).copy_(tensor)
    if "buffer" in entry and 0 in tensor.stride():  # a broadcast, which cannot be written
        return tensor
    raise GraphoptError(f"'{entry['name']}' has another memory format than it was exported with")


def load(
    path: StrPath, model: nn.Module, optimizer: Optimizer | None = None, *, timeout: float = TIMEOUT
) -> TrainingStep:
    """A step function for a file from `export`, rewritten or not. Give the optimizer if `export` had it.

    Every rank loads a program from `dgc{nranks=N}`, and gets rank 0's parameters. `timeout` is how many
    seconds a rank waits for the others.
    """
    stats(path)  # the program checks the structure, and says what is wrong with it
    try:
        return TrainingStep(json.loads(Path(path).read_bytes()), model, optimizer, timeout)
    except GraphoptError as error:
        raise GraphoptError(f"{os.fspath(path)}: {error}") from error
    except (LookupError, TypeError, ValueError) as error:
        raise GraphoptError(
            f'{os.fspath(path)}: an input or the key "torch" is malformed: {error!r}'
        ) from error
