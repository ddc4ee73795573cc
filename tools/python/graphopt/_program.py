"""The `graphopt` command of a pip install."""

import os
import sys

from graphopt._core.executable import GraphoptError, find_program


def main() -> None:
    try:
        program = find_program(only_own=True)  # the one on the PATH is this command
    except GraphoptError as error:
        sys.exit(f"graphopt: error: {error}")
    os.execv(program, [program, *sys.argv[1:]])
