"""Save a Paddle program for graphopt, and train the rewritten one in stock Paddle."""

from graphopt.paddle._pairs import SplitLayer, SplitPair, load_split, split
from graphopt.paddle._saving import save, save_forward, save_program
from graphopt.paddle._training import TrainingProgram, load

__all__ = [
    "SplitLayer",
    "SplitPair",
    "TrainingProgram",
    "load",
    "load_split",
    "save",
    "save_forward",
    "save_program",
    "split",
]
