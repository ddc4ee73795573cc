"""What can come of a script, and when two values differ. Nothing here depends on a framework."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

RELATIVE_ERROR, ABSOLUTE_ERROR = 1e-4, 1e-6  # in a script that is not exact


class Copy(NamedTuple):
    """Of a tensor."""

    dtype: str
    values: Any


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["right", "refused", "wrong", "invalid"]
    kind: str = ""  # of the fault or the refusal, without its particulars
    text: str = ""
    is_forced: bool = False  # a step kept to a budget that eager mode exceeds
    warning: str | None = None


def without_numbers(text: str) -> str:
    return re.sub(r"\d[\d.,]*( ?[KMG]?i?B\b)?", "N", text)[:90]


def difference(found: Any, expected: Any, leeway: float) -> str | None:
    """How two values that a script has seen differ, if by more than `leeway` times the tolerance."""
    if isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        if len(found) != len(expected):
            return f"has {len(found)} values for {len(expected)}"
        return next(
            filter(None, (difference(*pair, leeway) for pair in zip(found, expected, strict=True))), None
        )
    if isinstance(expected, float) and isinstance(found, float):
        found, expected = np.array(found), np.array(expected)
    if not (isinstance(expected, np.ndarray) and isinstance(found, np.ndarray)):
        is_same = type(found) is type(expected) and found == expected
        found, expected = ("a tensor" if type(each) is Copy else each for each in (found, expected))
        return None if is_same else " ".join(f"is {found!r:.60} for {expected!r:.60}".split())
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {found.dtype}{list(found.shape)} for {expected.dtype}{list(expected.shape)}"
    if found.tobytes() == expected.tobytes():
        return None
    if expected.dtype.kind != "f":
        return f"differs in {(found != expected).sum()} of {expected.size} places"
    is_finite = np.isfinite(expected)
    if not np.array_equal(found[~is_finite], expected[~is_finite], equal_nan=True):
        return "is finite where eager mode's is not"
    found, expected = found[is_finite].astype(float), expected[is_finite].astype(float)
    error, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
    if error < leeway * (RELATIVE_ERROR * size + ABSOLUTE_ERROR * math.sqrt(expected.size)):
        return None
    return f"is off by {error:.2g}, and its norm is {size:.2g}"
