"""Finds the graphopt executable, runs it, and returns its JSON reports."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]
Report = dict[str, Any]

BUDGET_NOT_MET = 3  # the exit status
_WARNING = "graphopt: warning: "


class GraphoptError(RuntimeError):
    """Carries graphopt's message, and if the executable ran, its exit status and its JSON `error`."""

    def __init__(self, message: str, status: int | None = None, details: Report | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.details: Report = details or {}


class GraphoptWarning(UserWarning):
    """A caveat about a plan or an exported step, such as a budget that a graph break has split."""


def find_program(*, only_own: bool = False) -> str:
    """$GRAPHOPT, else the one in this package, else the build of its checkout, else one on the PATH."""
    places = [Path(__file__).parents[1] / place / "graphopt" for place in ("bin", "../../../build")]
    own = next((str(path.resolve()) for path in places if path.is_file()), None)
    if found := own if only_own else os.environ.get("GRAPHOPT") or own or shutil.which("graphopt"):
        return found
    raise GraphoptError(
        "this checkout has no build/graphopt yet; run scripts/demo"
        if only_own
        else "the graphopt program was not found: put it on the PATH or set GRAPHOPT"
    )


@functools.cache
def runnable_ops() -> frozenset[str]:
    """The names of the ops that the bundled runtime executes, without `.default`."""
    return frozenset(_report(["--list-ops"], []))


def _report(
    words: list[str],
    files: list[StrPath],
    dims: Mapping[str, int] | None = None,
    text: str | None = None,
    *,
    warns: bool = False,
) -> Report:
    """Runs one command with --json. `text`, if given, is the first file and is piped to standard input.

    With `warns` its warnings go to the user's call. The bridges choose theirs from the report instead.
    """
    bindings = [f"--dim={name}={size}" for name, size in (dims or {}).items()]
    command = [
        find_program(),
        *words,
        *bindings,
        "--json",
        *(["-"] if text else []),
        *map(os.path.abspath, files),
    ]
    try:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
            env=os.environ | {"GRAPHOPT_PARENT": str(os.getpid())},  # it ends if this process does
        )
    except OSError as error:
        raise GraphoptError(f"cannot run {command[0]}: {error.strerror}") from error
    report: Report = {}
    with contextlib.suppress(ValueError):  # a process that is killed leaves no whole report
        report = json.loads(done.stdout)
    if not report or "error" in report:
        lines = [line for line in done.stderr.splitlines() if not line.startswith("graphopt: info:")]
        raise GraphoptError(
            "\n".join(lines) or f"graphopt ended with status {done.returncode}",
            done.returncode,
            report.get("error"),
        )
    for line in done.stderr.splitlines() if warns else ():
        if line.startswith(_WARNING):
            warnings.warn(line.removeprefix(_WARNING), GraphoptWarning, stacklevel=3)
    return report


def parse_pipeline(passes: str) -> list[Report]:
    """The `name` of each pass, the `options` that it is given, and each of those as `text`."""
    return list(_report([f"--passes={passes}", "--parse"], [])["passes"])


def rewrite(
    source: StrPath,
    target: StrPath,
    passes: str,
    *,
    dims: Mapping[str, int] | None = None,
    flags: Sequence[str] = (),
) -> Report:
    """Run a pipeline such as `recompute,dgc`, and return the report. Its warnings are `GraphoptWarning`s."""
    return _report([f"--passes={passes}", *flags], [source, target], dims, warns=True)


def rewrite_text(
    text: str, passes: str, flags: Sequence[str] = (), target: StrPath | None = None
) -> tuple[str, Report]:
    """Rewrite a program in memory, into `target` if that is given. Returns the result and the report."""
    with tempfile.TemporaryDirectory(prefix="graphopt") as folder:
        path = Path(target or Path(folder, "out.json"))
        report = _report([f"--passes={passes}", *flags], [path], text=text)
        return path.read_text(encoding="utf-8"), report


def listing(text: str, dims: Mapping[str, int]) -> Report:
    """The inputs and ops of a program in memory, with their types at these sizes."""
    return _report(["print"], [], dims, text)


def require_valid(path: StrPath) -> None:
    """Raises the executable's message if the file is not a well-formed program."""
    _report(["stats"], [path])


def stats(path: StrPath, *, dims: Mapping[str, int] | None = None) -> Report:
    """Peak memory, modelled time and traffic."""
    return _report(["stats"], [path], dims, warns=True)


def verify(
    a: StrPath, b: StrPath, *, updates_may_differ: bool = False, rounding_may_differ: bool = False
) -> Report:
    """The proof's report. Programs that differ are no exception: see its `accepted` and `verdict`."""
    flags = ["--updates-may-differ"] * updates_may_differ + ["--rounding-may-differ"] * rounding_may_differ
    return _report(["verify", *flags], [a, b], warns=True)


def diff(a: StrPath, b: StrPath, *, dims: Mapping[str, int] | None = None) -> Report:
    """What changed from `a` to `b`, by structure: see its `different`, `groups` and `ops`."""
    return _report(["diff"], [a, b], dims, warns=True)
