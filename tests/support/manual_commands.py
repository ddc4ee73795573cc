"""Runs the commands and scripts that the manual prints."""

import os
import re
import sys
from pathlib import Path

from dgc_reference import free_port, launch
from graphopt._core.executable import find_program
from manual import ROOT


def run_as_printed(commands: str, folder: Path, **environment: str) -> str:
    if not (folder / "testdata").exists():
        (folder / "testdata").symlink_to(ROOT / "testdata")
    environment |= {f"OMPI_ALLOW_RUN_AS_ROOT{suffix}": "1" for suffix in ("", "_CONFIRM")}
    environment |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "PORT": str(free_port())}
    path = f"{Path(find_program()).parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return launch(["bash", "-euo", "pipefail", "-c", commands], folder, PATH=path, **environment).stdout


def follow_page(page: Path, folder: Path, **environment: str) -> list[str]:
    """Saves the Python blocks that start with a file's name, and returns what each shell block prints."""
    text, outputs = page.read_text(), []
    for script, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", text, re.S):
        (folder / name).write_text(script)
    for commands, shown in re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.S):
        outputs.append(run_as_printed(commands, folder, **environment))
        assert [line for line in shown.splitlines() if line not in outputs[-1].splitlines()] == []
    return outputs
