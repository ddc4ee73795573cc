"""Writes the training programs in testdata/paddle.

PYTHONPATH=tests/support .venv/bin/python scripts/generate/paddle_programs.py testdata/paddle
"""

import shutil
import sys
import tempfile
from pathlib import Path

from paddle_models import MODELS, build


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in MODELS.items():
            shutil.copy(build(make).save(Path(scratch, name)), folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
