"""The largest relative error against float64 in a step's results, for stock Paddle and the runtime."""

import tempfile
from pathlib import Path

from paddle_float64 import distances_from_float64
from paddle_models import MODELS


def main() -> None:
    print("| Model | Paddle's error | The runtime's |\n|---|---|---|")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            tensors = [d for d in distances_from_float64(name, Path(folder)).values() if not d.is_zero]
        theirs, ours = max(d.paddle / d.norm for d in tensors), max(d.runtime / d.norm for d in tensors)
        print(f"| {name} | {theirs:.1e} | {ours:.1e} |", flush=True)


if __name__ == "__main__":
    main()
