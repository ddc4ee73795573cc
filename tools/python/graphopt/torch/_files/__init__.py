"""Exports a training step to a file, and loads one."""
