"""Runs an exported, and perhaps rewritten, program on the user's own model and optimizer."""

import json
import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from graphopt._core.executable import GraphoptError, GraphoptWarning, StrPath, listing, require_valid
from graphopt._core.profiles import write_profile
from graphopt._core.ranks import COUNTER, TIMEOUT
from graphopt.torch._compat.modules import note_step
from graphopt.torch._compat.tensors import no_autocast, storage_id
from graphopt.torch._files.guards import loss_of
from graphopt.torch._files.inputs import Inputs
from graphopt.torch._files.optimizers import Updates
from graphopt.torch._files.paths import CALL, LOSS, MODEL
from graphopt.torch._files.profiling import measure_ops, sizes_of
from graphopt.torch._files.ranks import join
from graphopt.torch._files.side_effects import remove_stale_values
from graphopt.torch._files.updates import StepReader
from graphopt.torch._ir.arguments import Context
from graphopt.torch._ir.batches import Call, call_of, fixed_arguments, tensor_names
from graphopt.torch._ir.types import autocast_type, is_dense
from graphopt.torch._ir.writer import Json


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
        if any(op["op"].startswith("graphopt.fetch") for op in program["ops"]):
            raise GraphoptError(
                "it streams weights from the host, which only `graphopt run` executes; in PyTorch, use "
                "graphopt.torch.fit(model, device=...)"
            )
        if (optimizer is not None) != any("rate" in entry for entry in program["inputs"]):
            raise GraphoptError(
                "it has no update, so call the optimizer's step() yourself"
                if optimizer
                else "it updates the parameters, so load needs the optimizer"
            )
        self._header: Json = program["torch"]
        if "assumes" not in self._header and {"object": 0} in self._header["fixed_arguments"].values():
            warnings.warn(
                "an argument is an object, whose contents an earlier release fixed at export; export again",
                GraphoptWarning,
                stacklevel=3,
            )
        self._program, self._model = program, model
        self._updates = None if optimizer is None else Updates(program, optimizer)
        self._inputs = Inputs(program, model, self._updates)

        graph = fx.Graph()
        reader = StepReader(graph, program["inputs"], Context(self._inputs.devices))
        reader.analyze_aliases(program["ops"])
        reader.add_ops(program["ops"])
        graph.output([reader.nodes[name] for name in program["outputs"]])
        self._run = fx.GraphModule(nn.Module(), graph)
        self._ranks = join(program, timeout, self._inputs.devices.own)
        self._ranks_are_in_step = False
        if self._ranks:
            self._ranks.share(model.parameters())

    @property
    def bytes_sent(self) -> int:
        """What this rank handed to the exchange of gradients in the last step."""
        return self._ranks.bytes_sent if self._ranks else 0

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        call = call_of(args, kwargs)
        self._require_same_call(call)
        if self._updates and not torch.is_grad_enabled():
            warnings.warn("a step updates the parameters under no_grad too", GraphoptWarning, stacklevel=2)
        if self._ranks and not self._ranks_are_in_step:
            steps = int(self._inputs.added_state.get(COUNTER, 0))
            self._ranks.require_agreement("the number of steps taken so far", steps)
            self._ranks_are_in_step = True
        exchanging = self._ranks.stepping() if self._ranks else nullcontext()
        with torch.no_grad(), no_autocast(), exchanging:
            tensors, copied = self._inputs.gather(call)
            loss, *gradients = self._run(*tensors, self._updates.settings() if self._updates else {})
            for argument, copy in copied:
                argument.copy_(copy)
        if unset := self._header.get("unset"):
            roots = {MODEL: self._model, CALL: call, LOSS: loss_of(self._model, self._header["assumes"])}
            remove_stale_values(roots, map(tuple, unset))
        owners = [self._model.get_parameter(name) for name in self._header["gradients"]]
        owners += [self._inputs.arguments(call)[name] for name in self._header.get("argument_gradients", [])]
        _hand_to_autograd(owners, gradients)
        if self._updates:
            note_step(self._updates.optimizer)
        result: Tensor = loss
        return result

    def save_inputs(self, path: StrPath, /, *args: Any, **kwargs: Any) -> None:
        """Writes all that a step on this batch starts from, as safetensors for `graphopt run --inputs`."""
        from safetensors.torch import save_file

        if self._updates:
            self._updates.settings(must_be_as_exported=True)
        tensors = zip(self._inputs.entries, self._inputs.gather(call_of(args, kwargs))[0], strict=True)
        save_file(
            {entry["name"]: tensor.detach().contiguous().clone() for entry, tensor in tensors},
            os.fspath(path),
        )

    def write_profile(self, path: StrPath, /, *args: Any, **kwargs: Any) -> None:
        """Measures each op's time and scratch on this batch, for `--profile`. It trains nothing."""
        call = call_of(args, kwargs)
        self._require_same_call(call)
        with torch.no_grad(), no_autocast(), self._ranks.stepping() if self._ranks else nullcontext():
            tensors = list(self._inputs.gather(call)[0])
            settings = self._updates.settings() if self._updates else {}
            samples = measure_ops(self._program, self._run, tensors, settings, self._inputs.devices.own)
        write_profile(path, listing(json.dumps(self._program), sizes_of(self._program, tensors)), samples)

    def state_dict(self) -> dict[str, Tensor]:
        """The state that passes added, such as DGC's residuals, to save beside the optimizer's."""
        return dict(self._inputs.added_state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if strays := state.keys() ^ self._inputs.added_state.keys():
            raise GraphoptError(f"only one of the program and the saved state has '{min(strays)}'")
        for name, tensor in self._inputs.added_state.items():
            tensor.copy_(state[name])
        self._ranks_are_in_step = False

    def _require_same_call(self, call: Call) -> None:
        if (fixed := fixed_arguments(call)) != self._header["fixed_arguments"]:
            raise GraphoptError(
                f"besides tensors, the step was exported for the arguments "
                f"{self._header['fixed_arguments']}, not {fixed}"
            )
        names = tensor_names(call)
        if strays := set(names) ^ set(self._header.get("tensor_arguments", names)):
            raise GraphoptError(
                f"the argument '{min(strays)}' "
                + ("was not given to export; export again" if min(strays) in names else "is missing")
            )
        # The casts are in the program, so a step needs no autocast around it.
        now = autocast_type(self._inputs.devices.own)
        if now is not None and (was := self._header.get("autocast", now)) != now:
            before = f"inside autocast to {was}" if was else "outside autocast"
            raise GraphoptError(f"the step was exported {before}, but is called inside autocast to {now}")


class _Gradients(torch.autograd.Function):
    """Its backward pass returns finished gradients and drops them, so autograd need not copy them."""

    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *owners: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.empty(0, device=owners[0].device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None, *context.gradients)
        context.gradients.clear()
        return gradients


def _hand_to_autograd(owners: list[Tensor], gradients: list[Tensor]) -> None:
    """Delivers gradients by autograd, which runs hooks, adds to `.grad` and continues past arguments."""
    if not any(owner.requires_grad for owner in owners):
        return
    storages = set()
    for position in range(len(gradients)):
        if is_dense(gradients[position]):  # no two may share memory, as each can become a .grad
            if storage_id(gradients[position]) in storages:
                gradients[position] = gradients[position].clone()
            storages.add(storage_id(gradients[position]))
    with torch.enable_grad():
        root = _Gradients.apply(gradients, *owners)
    root.backward(root.detach())


def load(
    path: StrPath, model: nn.Module, optimizer: Optimizer | None = None, *, timeout: float = TIMEOUT
) -> TrainingStep:
    """A step function for a file from `export`, rewritten or not. Give the optimizer if `export` had it.

    Every rank loads a program from `dgc{nranks=N}`, and gets rank 0's parameters. `timeout` is how many
    seconds a rank waits for the others.
    """
    require_valid(path)  # with better messages than the reader below
    try:
        return TrainingStep(json.loads(Path(path).read_bytes()), model, optimizer, timeout)
    except GraphoptError as error:
        raise GraphoptError(f"{os.fspath(path)}: {error}") from error
    except (LookupError, TypeError, ValueError) as error:
        raise GraphoptError(
            f'{os.fspath(path)}: an input or the key "torch" is malformed: {error!r}'
        ) from error
