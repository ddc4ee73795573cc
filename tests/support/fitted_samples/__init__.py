"""PyTorch's own OpInfo and ModuleInfo samples, inside a fitted model that has to recompute them.

samples  the samples of each op and module
model    a model whose lowest peak is reached only if its samples run twice
kernels  counts the kernels that really ran
judge    holds one step of such a model to eager mode
survey   runs all steps in child processes, and tallies them
"""
