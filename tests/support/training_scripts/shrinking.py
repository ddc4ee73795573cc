"""Drops the actions that a fault does not need. Nothing here depends on a framework."""

from collections.abc import Callable
from dataclasses import replace

from training_scripts.script import Script


def shrunk(script: Script, fails: Callable[[Script], bool]) -> Script:
    """A script that still `fails`, and would not without any one of its actions."""
    size = max(1, len(script.actions) // 4)
    while True:
        before = end = len(script.actions)
        while end > 0:
            start = max(0, end - size)
            shorter = replace(script, actions=script.actions[:start] + script.actions[end:])
            script, end = shorter if fails(shorter) else script, start
        if size == 1 and len(script.actions) == before:
            return script
        size = max(1, size // 2)
