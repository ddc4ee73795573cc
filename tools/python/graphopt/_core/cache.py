"""Keeps the program's rewrites on disk, so that a script plans each of its steps once and for all."""

import contextlib
import gzip
import hashlib
import json
import os
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from graphopt._core.executable import Report, find_program, rewrite_text

_MOST_BYTES = 2**28
_FIRST_NEWS_SECONDS, _NEWS_SECONDS = 3.0, 15.0
_FLAGS_WITH_FILES = ("--profile", "--report", "--dump-dir")


def say(text: str) -> None:
    """One line on standard error, from the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        print(f"graphopt: {text}", file=sys.stderr, flush=True)


def _folder() -> Path | None:
    chosen = os.environ.get("GRAPHOPT_CACHE")
    if chosen is not None:
        return Path(chosen) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "graphopt")


def rewrite_cached(text: str, passes: str, flags: Sequence[str], waiting: str | None) -> tuple[str, Report]:
    """As `rewrite_text`. In a long wait it says `waiting`. A cache that cannot be used is no error."""
    folder, path = _folder(), None
    if folder is not None and not any(flag.startswith(_FLAGS_WITH_FILES) for flag in flags):
        with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
            program = os.stat(find_program())
            key = json.dumps([program.st_size, program.st_mtime_ns, passes, *flags]) + text
            path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.plan.gz"
            rewritten, report = json.loads(gzip.decompress(path.read_bytes()))  # gzip checks its sum
            path.touch()
            return rewritten, report
    with _news_of(waiting):
        rewritten, report = rewrite_text(text, passes, flags)
    if path is not None:
        with contextlib.suppress(OSError):
            _store(path, gzip.compress(json.dumps([rewritten, report]).encode(), 1))
    return rewritten, report


def _store(path: Path, content: bytes) -> None:
    """Other ranks may be reading and writing the same folder. The least recently used plans make room."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".plan.gz", delete=False) as file:
        file.write(content)
    os.replace(file.name, path)
    total = 0
    plans = [each for each in os.scandir(path.parent) if each.name.endswith(".plan.gz")]
    for other in sorted(plans, key=lambda each: each.stat().st_mtime, reverse=True):
        total += other.stat().st_size
        if total > _MOST_BYTES:
            os.unlink(other)


@contextlib.contextmanager
def _news_of(waiting: str | None) -> Iterator[None]:
    done, start = threading.Event(), time.monotonic()

    def keep_saying() -> None:
        pause = _FIRST_NEWS_SECONDS
        while waiting is not None and not done.wait(pause):
            say(f"{waiting}, for {time.monotonic() - start:.0f} s so far")
            pause = _NEWS_SECONDS

    threading.Thread(target=keep_saying, daemon=True).start()
    try:
        yield
    finally:
        done.set()
