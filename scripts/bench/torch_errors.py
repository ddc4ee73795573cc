"""The largest relative difference in a step's results between the runtime and PyTorch's eager mode."""

import tempfile
from pathlib import Path

from torch_differences import differences_from_eager

from torch_models import TINY


def main() -> None:
    print("| Model | Without an update | With Momentum |\n|---|---|---|")
    for name in TINY:
        with tempfile.TemporaryDirectory() as folder:
            found = [differences_from_eager(name, Path(folder), updates) for updates in (False, True)]
        print(f"| {name} | {' | '.join(f'{max(each.values()):.1e}' for each in found)} |", flush=True)


if __name__ == "__main__":
    main()
