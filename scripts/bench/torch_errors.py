"""How far a step of each stock architecture is from float64, in PyTorch's eager mode and on the runtime."""

import tempfile
from pathlib import Path

from architectures import ARCHITECTURES
from torch_float64 import distances_from_float64, overall


def main() -> None:
    print("| Kind | Architecture | PyTorch | graphopt run | Ratio |\n|---|---|---|---|---|")
    for kind, names in ARCHITECTURES.items():
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                found = overall(distances_from_float64(name, Path(folder)))
            errors = f"{found.pytorch / found.norm:.1e} | {found.runtime / found.norm:.1e}"
            print(f"| {kind} | {name} | {errors} | {found.runtime / found.pytorch:.2f} |", flush=True)


if __name__ == "__main__":
    main()
