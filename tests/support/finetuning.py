"""Follows the manual's commands for fine-tuning a text recogniser, on lines of made-up glyphs."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphopt._core.executable import find_program
from manual import DOCS

GLYPHS, LETTERS = 6, 5  # in the alphabet, and in a line


@dataclass
class Outcome:
    summary: str
    losses: list[float]
    read_lines: float  # the share of the last batch that the predictor reads without a mistake
    trainer: Any
    batch: dict[str, NDArray[Any]]


def lines(steps: int) -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]]:
    """Batches of 8 images of 48 by 320 pixels, each with new text and noise."""
    random = np.random.default_rng(0)
    glyphs = random.choice([-1, 1], (1 + GLYPHS, 3, 6, 4)).repeat(8, 2).repeat(8, 3)
    glyphs = np.pad(glyphs, [(0, 0), (0, 0), (0, 0), (16, 16)])
    for _ in range(steps):
        labels = random.integers(1, 1 + GLYPHS, (8, LETTERS))
        images = np.concatenate([glyphs[column] for column in labels.T], 3)
        yield (images + random.normal(0, 0.1, images.shape)).astype("float32"), labels, np.full(8, LETTERS)


def text_of(chances: NDArray[Any]) -> list[int]:
    """CTC's greedy reading: repeats count once, and blanks not at all."""
    best = chances.argmax(1)
    return [int(now) for before, now in zip([0, *best], best, strict=False) if now not in (0, before)]


def follow_manual(steps: int) -> Outcome:
    """The working folder has the export, as `model/inference`."""
    section = (DOCS / "training.md").read_text().split("## Fine-tuning an export")[1]
    command = re.findall(r"^    graphopt .*\n.*", section, re.M)[0]
    path = f"{Path(find_program()).parent}:{os.environ['PATH']}"
    summary = subprocess.check_output(["bash", "-c", command], env=os.environ | {"PATH": path}, text=True)
    names: dict[str, Any] = {"batches": lines(steps)}
    with redirect_stdout(StringIO()) as printed:
        exec(re.findall(r"```python\n(.*?)```", section, re.S)[0], names)
    pairs = zip(names["chances"].numpy(), names["labels"], strict=True)
    share = float(np.mean([text_of(chances) == list(label) for chances, label in pairs]))
    batch = {"x": names["images"], "label": names["labels"], "label_length": names["lengths"]}
    return Outcome(summary, list(map(float, printed.getvalue().split())), share, names["trainer"], batch)
