"""Deferred execution, which is how `graphopt.torch.fit` works. docs/architecture.md has the overview."""
