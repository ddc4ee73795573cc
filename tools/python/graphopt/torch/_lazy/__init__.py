"""Lazy tensors, which is how `graphopt.torch.fit` works. docs/lazy-tensors.md has the overview."""
