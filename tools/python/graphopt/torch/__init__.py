"""Fit PyTorch training steps into less memory: with `fit`, inside torch.compile, or through files."""

from graphopt._reports import FitReport
from graphopt.torch._compiling import Partitioner, backend
from graphopt.torch._exporting import export
from graphopt.torch._fitting import fit, report
from graphopt.torch._largest import largest
from graphopt.torch._stepping import TrainingStep, load

__all__ = [
    "FitReport",
    "Partitioner",
    "TrainingStep",
    "backend",
    "export",
    "fit",
    "largest",
    "load",
    "report",
]
