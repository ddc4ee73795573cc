"""Writes PyTorch ops as a graphopt program: their types, arguments and facts."""
