"""Runs programs with Paddle's own executor."""
