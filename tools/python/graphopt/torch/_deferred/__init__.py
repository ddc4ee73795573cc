"""Deferred execution, which is how `graphopt.torch.fit` works. docs/one-line.md has the overview."""
