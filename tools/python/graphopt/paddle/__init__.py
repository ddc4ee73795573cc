"""Fit a Paddle layer into a budget, or save a program and train the rewritten one in stock Paddle."""

from graphopt._core.reports import FitReport
from graphopt.paddle._files.losses import add_loss
from graphopt.paddle._files.saving import save, save_forward, save_program
from graphopt.paddle._fit import fit, report
from graphopt.paddle._run.loaded import SplitPair, load_split
from graphopt.paddle._run.training import TrainingProgram, load
from graphopt.paddle._splitting import SplitLayer, split

__all__ = [
    "FitReport",
    "SplitLayer",
    "SplitPair",
    "TrainingProgram",
    "add_loss",
    "fit",
    "load",
    "load_split",
    "report",
    "save",
    "save_forward",
    "save_program",
    "split",
]
