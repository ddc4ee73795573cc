"""The peak that graphopt predicts for a PyTorch step, beside the peak that an independent meter sees.

scripts/bench/run predicted_peaks [MODEL ...]
"""

import sys
from typing import Any

from torch._subclasses.fake_tensor import FakeTensorMode

import graphopt.torch
from workloads import WORKLOADS


def main(names: list[str]) -> None:
    print("| Model | Passes | Predicted bytes | Metered | Difference |\n" + "|---" * 5 + "|")
    for name in names:
        with FakeTensorMode(allow_non_fake_inputs=True):
            work = WORKLOADS[name](False)
            for passes in ("", "recompute", "auto-recompute"):
                reports: list[dict[str, Any]] = []
                step = work.step(graphopt.torch.backend, {"passes": passes, "report": reports.append})
                predicted, metered = reports[0]["after"]["peak_bytes"], step.meter.peak
                cells = [
                    passes or "none",
                    f"{predicted:,}",
                    f"{metered:,}",
                    f"{predicted / metered - 1:+.4%}",
                ]
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
