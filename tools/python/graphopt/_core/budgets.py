"""What a step may allocate, as the user of either bridge gives it."""

import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphopt._core.executable import GraphoptError, parse_pipeline


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024 or unit == "GiB":
            break
        size /= 1024
    places = 0 if unit == "B" or abs(size) >= 99.95 else 1 if abs(size) >= 9.995 else 2
    return f"{size:.{places}f} {unit}"


def _parse_option(name: str, like: str, given: object) -> Any:
    """A number of bytes, or a text that the executable reads as it does the option `like` of `fit`."""
    if isinstance(given, numbers.Real) and 1 < float(given) < 2**62:
        return int(float(given))
    if not isinstance(given, str) or not given.strip() or '"' in given:
        raise GraphoptError(f'{name}: {given!r} is not a size; give bytes, or a text such as "20GiB"')
    try:
        return parse_pipeline(f'fit{{{like}="{"".join(given.split())}"}}')[0]["options"][like]
    except GraphoptError as error:
        if not error.details:
            raise
        raise GraphoptError(f"{name}: {error.details['reason']}", error.status, error.details) from None


def parse_bytes(option: str, size: object) -> int:
    """A number of bytes, or a text such as `20GiB`."""
    return int(_parse_option(option, "device_memory", size))


def parse_host_bytes(size: object) -> int:
    """It may be 0."""
    return 0 if size in (0, "0") else parse_bytes("host_memory", size)


@dataclass(frozen=True)
class Budget:
    """With neither size it is what the device has free. A share of 0 asks for the lowest peak."""

    bytes: int | None = None
    share: float | None = None  # of the largest step so far, in eager mode
    text: str = field(default="", compare=False)  # as the user gave it, for messages

    @staticmethod
    def parse(budget: object) -> "Budget":
        if budget is None:
            return Budget()
        text = str(budget)
        if isinstance(budget, float) and 0 < budget <= 1:
            raise GraphoptError(
                f'budget: {budget} is not a number of bytes; for a share, give "{100 * budget:g}%"'
            )
        parsed = _parse_option("budget", "budget", budget)
        if isinstance(parsed, int):
            return Budget(bytes=parsed, text=text)
        if parsed == {"share": 0}:
            raise GraphoptError(f'budget: {budget!r} is not a share such as "50%"')
        return Budget(share=0.0 if parsed == "min" else parsed["share"], text=text)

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
    size = 0 if host_memory is None else parse_host_bytes(host_memory)
    return " ".join([*[f"host_memory={size}"] * (size > 0), *["tile"] * (not exact)])
