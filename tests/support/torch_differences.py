"""How far the runtime's results are from those of PyTorch's eager mode."""

import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file

from graphopt._program import find_program
from runtime_cases import write_model_case


def differences_from_eager(
    name: str, folder: Path, updates: bool, device: str = "--device=cpu"
) -> dict[str, float]:
    """The relative L2 difference of each tensor that one step of a tiny model leaves, with dropout off."""
    optimizer = (lambda weights: torch.optim.SGD(weights, 0.1, 0.9)) if updates else None
    expected = write_model_case(folder / name, name, optimizer)
    words = ["run", f"{name}.json", device, f"--inputs={name}.inputs", "--save=results"]
    subprocess.run([find_program(), *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    results = load_file(folder / "results")
    differences = {}
    for key, want in expected.items():
        difference, norm = (results[key].double() - want).norm(), want.double().norm()
        # Softmax ignores what is added to a whole row, so a key's bias has a gradient of rounding alone.
        if norm < 1e-7:
            assert difference < 1e-7, key
        else:
            differences[key] = float(difference / norm)
    return differences
