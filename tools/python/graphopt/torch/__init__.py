"""Rewrite PyTorch training steps: through files with `export` and `load`, or inside torch.compile."""

from graphopt.torch._compiling import Partitioner, backend
from graphopt.torch._exporting import export
from graphopt.torch._stepping import TrainingStep, load

__all__ = ["Partitioner", "TrainingStep", "backend", "export", "load"]
