"""Seeded training scripts, which hold `graphopt.paddle.fit` to eager mode, as training_scripts does.

phrases    the lines that scripts are made of
generator  a script for each seed
toolkit    the models and the other names that scripts use
judge      runs a script in eager mode and fitted, and compares the runs
"""
