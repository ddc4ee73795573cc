"""Turns a Paddle ProgramDesc (.pdmodel) or a PyTorch ExportedProgram (.pt2) into a program for graphopt.

The framework's own reader opens IN. The weights are written beside OUT.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from graphopt._core.executable import GraphoptError, StrPath

_BAD_INPUT, _CANNOT_RUN_HERE = 2, 4  # exit statuses


def convert(source: StrPath, target: StrPath, *, fetch: Sequence[str] = ()) -> list[Path]:
    """Returns the files that it wrote, the program last. `fetch` names variables of a .pdmodel."""
    source, target = Path(source), Path(target)
    if source.suffix not in (".pdmodel", ".pt2"):
        raise GraphoptError(f"{source}: the name must end in .pdmodel or .pt2", _BAD_INPUT)
    if not source.is_file():
        raise GraphoptError(f"{source}: there is no such file", _BAD_INPUT)
    if target.suffix != ".json" or target.is_dir():
        raise GraphoptError(f"{target}: it must be a file whose name ends in .json", _BAD_INPUT)
    if fetch and source.suffix != ".pdmodel":
        raise GraphoptError(f"{source}: --fetch is only for a .pdmodel", _BAD_INPUT)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # All are written before any is replaced, so a failure leaves older files whole.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            program = Path(folder, target.name)
            _write(source, program, fetch, source.resolve().with_suffix(".json") == target.resolve())
            files = sorted(Path(folder).iterdir(), key=lambda file: (file == program, file))
            return [file.replace(target.parent / file.name) for file in files]
    except OSError as error:
        raise GraphoptError(f"{error.filename or target}: {error.strerror}", _BAD_INPUT) from error


def _write(source: Path, target: Path, fetch: Sequence[str], has_same_prefix: bool) -> None:
    try:
        if source.suffix == ".pdmodel":
            from graphopt.paddle._files.program_desc import convert_program_desc

            convert_program_desc(source, target, fetch, copies_weights=not has_same_prefix)
        else:
            from graphopt.torch._files.exported_program import convert_exported_program

            convert_exported_program(source, target)
    except ImportError as error:
        extra = "paddle" if source.suffix == ".pdmodel" else "torch"
        raise GraphoptError(f"{source}: {error}; install graphopt[{extra}]", _CANNOT_RUN_HERE) from error
    except GraphoptError as error:
        raise GraphoptError(f"{source}: {error}", error.status or _BAD_INPUT) from error


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m graphopt.convert", description=__doc__)
    parser.add_argument("source", metavar="IN", help="a .pdmodel or a .pt2")
    parser.add_argument("target", metavar="OUT", help="a name that ends in .json")
    parser.add_argument(
        "--fetch",
        action="append",
        default=[],
        metavar="NAME",
        help="a variable of a .pdmodel to fetch, beside its own fetches and its loss; may be repeated",
    )
    arguments = parser.parse_args(words)
    try:
        print(*convert(arguments.source, arguments.target, fetch=arguments.fetch), sep="\n")
    except GraphoptError as error:
        print(f"graphopt: error: {error}", file=sys.stderr)
        return error.status or _BAD_INPUT
    return 0


if __name__ == "__main__":
    sys.exit(main())
