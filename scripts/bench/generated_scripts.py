"""Seeded training scripts under `graphopt.torch.fit`, held to eager mode's results and to the budget.

It prints each wrong seed and then the counts, and exits with 1 if any is wrong. With
--option=streamed=True the weights, gradients and optimizer state are streamed from the disk.
"""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints two lines at each use
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch
import torch._dynamo  # optimizers import it, which would take each child seconds

from training_scripts.generator import FAMILY, generate
from training_scripts.streaming import judge_maybe_streamed
from training_scripts.survey import Survey

if __name__ == "__main__":
    torch.set_num_threads(1)
    Survey(generate, judge_maybe_streamed, 4 * FAMILY).main(__doc__, 20_000)
