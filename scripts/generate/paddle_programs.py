"""Writes the programs in testdata/paddle and testdata/control_flow.

PYTHONPATH=tests/support .venv/bin/python scripts/generate/paddle_programs.py testdata/paddle
"""

import shutil
import sys
import tempfile
from pathlib import Path

import paddle

import graphopt.paddle
from graphopt.paddle._modes import static_mode
from paddle_models import MODELS, build


def save_loop(prefix: Path) -> Path:
    """A `while` and its gradient, which take the runtime's jumps and stacks."""
    program = paddle.static.Program()
    with static_mode(), paddle.static.program_guard(program):
        x = paddle.static.data("x", [3, 4])
        x.stop_gradient = False
        start = [paddle.zeros([], "int64"), x * 1]
        y = paddle.static.nn.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, (y * x).sin()), start)[1]
        (gradient,) = paddle.static.gradients(y.sum(), [x])
    return graphopt.paddle.save_program(prefix, program, {"y": y, "gradient": gradient})


def main(folder: Path) -> None:
    loops = folder.with_name("control_flow")
    for each in (folder, loops):
        each.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in MODELS.items():
            shutil.copy(build(make).save(Path(scratch, name)), folder)
        shutil.copy(save_loop(Path(scratch, "loop")), loops)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
