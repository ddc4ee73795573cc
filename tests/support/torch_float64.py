"""How far a float32 training step is from the same step in float64, in PyTorch and on the runtime."""

import copy
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from architectures import BY_NAME
from graphopt._core.executable import find_program
from runtime_cases import without_dropout, write_step
from torch_models import Batch


@dataclass(frozen=True)
class Distances:
    """For one tensor: the norm of its float64 value, and each engine's L2 distance from that value."""

    norm: float
    pytorch: float
    runtime: float


class _InFloat64(TorchFunctionMode):
    """Many models convert to float32 by name, for a norm or a softmax."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(
            lambda each: torch.float64 if each is torch.float32 else each, (args, kwargs or {})
        )
        result = (Tensor.double if function is Tensor.float else function)(*args, **kwargs)
        return result.double() if isinstance(result, Tensor) and result.dtype == torch.float32 else result


def _float64_step(model: nn.Module, batch: Batch, program: dict[str, Any]) -> dict[str, Tensor]:
    for module in model.modules():
        if getattr(getattr(module, "config", None), "num_experts_per_tok", None):
            module.config._experts_implementation = "eager"  # grouped products have no kernel for float64
    with _InFloat64():
        loss = model.double()(**{key: x.double() if x.is_floating_point() else x for key, x in batch.items()})
    loss.backward()
    outputs = [loss, *(model.get_parameter(name).grad for name in program["torch"]["gradients"])]
    found = {f"output:{name}": each.detach() for name, each in zip(program["outputs"], outputs, strict=True)}
    return found | {
        entry["name"]: model.get_buffer(entry["buffer"]) for entry in program["inputs"] if "buffer" in entry
    }


def distances_from_float64(
    name: str, folder: Path, device: str = "--device=cpu", seed: int = 0
) -> dict[str, Distances]:
    """For the loss, each gradient and each buffer of one step, with dropout off."""
    torch.manual_seed(seed)
    model, batch = BY_NAME[name]()
    untouched = copy.deepcopy(without_dropout(model.train()))
    theirs = write_step(folder / "step", model, batch)
    words = ["run", "step.json", device, "--inputs=step.inputs", "--save=results", "--poison"]
    subprocess.run([find_program(), *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    ours = load_file(folder / "results")
    exact = _float64_step(untouched, batch, json.loads((folder / "step.json").read_text()))
    return {
        key: Distances(
            *(float((each.double() - want.double()).norm()) for each in (0 * want, theirs[key], ours[key]))
        )
        for key, want in exact.items()
    }


def overall(distances: dict[str, Distances]) -> Distances:
    """Of all the gradients and the loss, as one vector."""
    outputs = [(d.norm, d.pytorch, d.runtime) for key, d in distances.items() if key.startswith("output:")]
    return Distances(*torch.tensor(outputs, dtype=torch.float64).norm(dim=0).tolist())
