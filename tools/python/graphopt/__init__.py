"""Call the graphopt program from Python. `graphopt.paddle` saves and trains Paddle programs."""

from graphopt._program import GraphoptError, rewrite, stats, verify

__all__ = ["GraphoptError", "rewrite", "stats", "verify"]
