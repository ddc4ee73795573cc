"""Fine-tunes one of PaddleOCR's text recognisers by the manual's commands, and runs it in Paddle's predictor.

    scripts/bench/run paddle_finetune FILE [STEPS]

FILE is its `inference.json`. The weights are random, so that no more than that file is needed.
"""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import paddle

from finetuning import follow_manual
from graphopt.paddle._files.programs import read_program, write_export
from paddle_export import random_weights
from paddle_memory import MIB, working_peaks


def main(export: Path, steps: int) -> None:
    shutil.copy(export, "given.json")
    weights = {
        name: paddle.to_tensor(each, "float32") for name, each in random_weights(read_program(export)).items()
    }
    write_export("model/inference", "given", {name: each.get_tensor() for name, each in weights.items()})
    outcome = follow_manual(steps)
    peak = statistics.median(working_peaks(outcome.trainer, outcome.batch))
    print(outcome.summary)
    print(f"measured peak  {peak / MIB:.0f} MiB")
    print(f"loss           {outcome.losses[0]:.2f} -> {outcome.losses[-1]:.2f} in {steps} steps")
    print(f"the predictor reads {outcome.read_lines:.0%} of the last batch's lines without a mistake")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    given = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(given, int(sys.argv[2]) if sys.argv[2:] else 30)
