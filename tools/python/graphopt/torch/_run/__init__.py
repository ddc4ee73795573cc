"""Lowers a plan to FX, and has the ops that a plan needs in order to run."""
