"""Runs a script of scripts/bench. Those that fork cannot do so in a process whose tests have used threads."""

import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent


def run_script(name, *arguments):
    """What it prints. It has to succeed."""
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, SUPPORT.parents[1] / "scripts" / "bench" / f"{name}.py", *arguments]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
