"""Save a Paddle training step for graphopt, and train the rewritten one in stock Paddle."""

from graphopt.paddle._saving import save, save_program
from graphopt.paddle._training import TrainingProgram, load

__all__ = ["TrainingProgram", "load", "save", "save_program"]
