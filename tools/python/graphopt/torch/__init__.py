"""Fit PyTorch training steps into less memory: with `fit`, inside torch.compile, or through files."""

from graphopt._core.reports import FitReport
from graphopt.torch._dynamo.backend import Partitioner, backend
from graphopt.torch._files.export import export
from graphopt.torch._files.load import TrainingStep, load
from graphopt.torch._fit import fit, report, unfit
from graphopt.torch._largest import largest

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
    "unfit",
]
