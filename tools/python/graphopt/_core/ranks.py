"""What both bridges check before ranks train together."""

import hashlib
from collections.abc import Callable, Iterable

from graphopt._core.executable import GraphoptError

COUNTER = "graphopt.dgc.step"
TIMEOUT = 300.0


def fingerprint(contents: bytes) -> int:
    """A hash that fits in an int64, so that ranks can compare it with one all-gather."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:7], "little")


def require_agreement(gather: Callable[[int], list[int]], what: str, own: int) -> None:
    """All-gathers `own` and raises if the ranks differ. All of them raise, so that none is left waiting."""
    numbers = gather(own)
    if others := [f"rank {rank}" for rank, number in enumerate(numbers) if number != numbers[0]]:
        raise GraphoptError(f"the ranks disagree on {what}: rank 0 differs from {', '.join(others)}")


def require_count(wanted: int, running: int, advice: str) -> None:
    if wanted != running:
        raise GraphoptError(f"the program is for {wanted} ranks, but runs on {running}; {advice}")


def require_one_rank(inputs: Iterable[str], running: int) -> None:
    """For a program with no exchange. If dgc wrote it, several ranks would train apart."""
    if running > 1 and COUNTER in inputs:
        raise GraphoptError(
            f"the program is for 1 rank, but runs on {running}; "
            f"rewrite the original with dgc{{nranks={running}}}"
        )


def no_answer(timeout: float, cause: object) -> GraphoptError:
    return GraphoptError(f"a rank has died, or did not answer within {timeout:g} s: {cause}")
