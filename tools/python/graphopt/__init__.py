"""Call the graphopt program from Python. `graphopt.paddle` and `graphopt.torch` are the bridges."""

from graphopt._core.executable import GraphoptError, GraphoptWarning, diff, rewrite, stats, verify

__all__ = ["GraphoptError", "GraphoptWarning", "diff", "rewrite", "stats", "verify"]
