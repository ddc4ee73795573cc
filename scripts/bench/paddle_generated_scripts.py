"""Seeded training scripts under `graphopt.paddle.fit`, held to eager mode's results and to the budget.

It prints each wrong seed and then the counts, and exits with 1 if any is wrong.
"""

import os

os.environ.setdefault("GLOG_minloglevel", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")

from paddle_scripts.generator import FAMILY, generate
from paddle_scripts.judge import judge
from training_scripts.survey import Survey

if __name__ == "__main__":
    Survey(generate, judge, 4 * FAMILY).main(__doc__, 5_000)
