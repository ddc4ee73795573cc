"""Seeded training scripts, which hold `graphopt.torch.fit` to eager mode.

script     what a script is: a list of actions, each a few lines of Python
phrases    the reads, writes, hooks, calls and backward passes that scripts are made of
generator  a script for each seed
layers     the models that scripts train
toolkit    the other names that scripts use
meter      what the allocator holds, and when
running    one run of a script, in eager mode or fitted
judge      compares the two runs
outcomes   what can come of a script, and when two values differ
shrinking  drops the actions that a fault does not need
survey     the command that runs many scripts

script, outcomes, shrinking and survey serve paddle_scripts too.
"""
