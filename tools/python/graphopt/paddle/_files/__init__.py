"""Saves, reads and extends programs on disk."""
