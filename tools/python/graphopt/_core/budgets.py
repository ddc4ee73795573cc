"""What a step may allocate, as the user of either bridge gives it."""

import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from graphopt._core.executable import GraphoptError, rewrite_text

_EMPTY_PROGRAM = '{"format":"graphopt","version":1,"inputs":[],"ops":[],"outputs":[]}'


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.{0 if unit == 'B' else 1}f} {unit}"


def parse_bytes(option: str, size: object) -> int:
    """A number of bytes, or a text such as `20GiB`, which the program reads."""
    if isinstance(size, numbers.Real) and 1 < float(size) < 2**62:
        return int(float(size))
    if not isinstance(size, str) or re.search(r"""[{}"'%=]|^\W*$|min""", size):
        raise GraphoptError(f'{option}: {size!r} is not a size; give bytes, or a text such as "20GiB"')
    try:
        report = rewrite_text(_EMPTY_PROGRAM, f"fit{{budget={''.join(size.split())}}}")[1]
    except GraphoptError as error:
        raise GraphoptError(f"{option}: {str(error).rpartition('budget: ')[2]}", error.status) from None
    return int(report["passes"][0]["counts"]["budget_bytes"])


@dataclass(frozen=True)
class Budget:
    """With neither field it is what the device has free. A share of 0 asks for the lowest peak."""

    bytes: int | None = None
    share: float | None = None  # of the largest step so far, in eager mode

    @staticmethod
    def parse(budget: object) -> "Budget":
        if budget is None:
            return Budget()
        if isinstance(budget, str) and budget.strip() == "min":
            return Budget(share=0.0)
        if isinstance(budget, float) and 0 < budget <= 1:
            raise GraphoptError(
                f'budget: {budget} is not a number of bytes; for a share, give "{100 * budget:g}%"'
            )
        if not isinstance(budget, str) or not budget.strip().endswith("%"):
            return Budget(bytes=parse_bytes("budget", budget))
        if (
            not re.fullmatch(r"\s*\d*\.?\d+\s*%\s*", budget)
            or (share := float(budget.strip()[:-1]) / 100) == 0
        ):
            raise GraphoptError(f'budget: {budget!r} is not a share such as "50%"')
        return Budget(share=share)

    def is_free_memory(self) -> bool:
        return self.bytes is None and self.share is None

    def in_bytes(self, eager_peak: int, free_memory: Callable[[], int]) -> int:
        if self.share is not None:
            return int(self.share * eager_peak)
        return free_memory() if self.bytes is None else self.bytes


def free_host_memory(device: str) -> int:
    meminfo = Path("/proc/meminfo")
    found = (
        device == "cpu" and meminfo.exists() and re.search(r"MemAvailable: +(\d+) kB", meminfo.read_text())
    )
    if not found:
        raise GraphoptError(f"graphopt cannot tell how much memory {device} has free; give a budget")
    return 1024 * int(found[1])


def fit_options(exact: bool, host_memory: object) -> str:
    offloads = [] if host_memory is None else [f"host_memory={parse_bytes('host_memory', host_memory)}"]
    return " ".join([*offloads, *["tile"] * (not exact)])
