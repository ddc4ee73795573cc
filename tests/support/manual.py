"""Reads the facts that tests take from the manual."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def tileable_ops(framework: str) -> list[str]:
    """The ops that have a tiling rule. A C++ test holds this list to the op records."""
    return (DOCS / "tiling.md").read_text().split(f"In {framework}:\n\n")[1].split("\n\n")[0].split()
