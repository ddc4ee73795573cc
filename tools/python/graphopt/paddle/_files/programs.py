"""Paddle's files: programs, checkpoints, and the weights of an inference export."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

from graphopt._core.executable import GraphoptError, StrPath
from graphopt.paddle._modes import static_mode

Arrays = dict[str, NDArray[Any]]

PARAMETER_FILE, OPTIMIZER_FILE, EXPORTED_FILE = ".pdparams", ".pdopt", ".pdiparams"


def read_bytes(path: StrPath) -> bytes:
    if not Path(path).is_file():
        raise GraphoptError(f"{path}: there is no such file")
    return Path(path).read_bytes()


def read_program(path: StrPath) -> paddle.static.Program:
    return parse_program(read_bytes(path), os.fspath(path))


def parse_program(content: bytes, name: str = "a rewritten program") -> paddle.static.Program:
    program = paddle.static.Program()
    content = re.sub(rb'("VD": ?)"NaN"', rb'\1"NAN"', content)  # Paddle writes NaN, but reads only NAN
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "program.json").write_bytes(content)
            core.deserialize_pir_program(os.path.join(folder, "program.json"), program)
    except (RuntimeError, ValueError) as error:
        raise GraphoptError(f"{name}: Paddle cannot load it: {error}") from error
    return program


def program_bytes(program: paddle.static.Program) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        core.serialize_pir_program(program, os.path.join(folder, "program.json"))
        return Path(folder, "program.json").read_bytes()


def prefix_of(path: StrPath) -> str:
    """People name a saved model by its prefix, by one of its files, or by the folder of a single export."""
    text = os.fspath(path)
    if any(Path(text + suffix).is_file() for suffix in (PARAMETER_FILE, EXPORTED_FILE)):
        return text
    if len(exports := list(Path(text).glob(f"*{EXPORTED_FILE}"))) == 1:
        text = os.fspath(exports[0])
    stem, suffix = os.path.splitext(text)
    return stem if suffix in (".json", PARAMETER_FILE, OPTIMIZER_FILE, EXPORTED_FILE) else text


def is_export(path: StrPath) -> bool:
    """If a checkpoint has the same prefix, that is meant, unless the export's weights or folder are named."""
    prefix = prefix_of(path)
    is_named = os.fspath(path) != prefix and (Path(path).suffix == EXPORTED_FILE or Path(path).is_dir())
    return Path(prefix + EXPORTED_FILE).is_file() and (
        is_named or not Path(prefix + PARAMETER_FILE).is_file()
    )


def read_state(path: StrPath) -> Arrays:
    prefix = prefix_of(path)
    if is_export(path):
        return _read_exported_weights(prefix)
    if not Path(prefix + PARAMETER_FILE).is_file():
        raise GraphoptError(
            f"{prefix}{PARAMETER_FILE}: there is no such file, nor {EXPORTED_FILE}; "
            "`state` is the prefix that was given to save"
        )
    state: Arrays = {}
    for file in filter(os.path.isfile, (prefix + PARAMETER_FILE, prefix + OPTIMIZER_FILE)):
        state |= paddle.load(file, return_numpy=True)
    return state


def _parameter_names(program: paddle.static.Program) -> list[str]:
    return [op.result(0).name for op in program.global_block().ops if op.name() == "builtin.parameter"]


def _read_exported_weights(prefix: str) -> Arrays:
    """A .pdiparams file holds no names, so this needs the program that was exported with it too."""
    if not Path(f"{prefix}.json").is_file():
        raise GraphoptError(
            f"{prefix}.json: there is no such file, and {EXPORTED_FILE} cannot be read without it"
        )
    scope = paddle.static.Scope()
    try:
        with static_mode(), paddle.static.scope_guard(scope):
            program = paddle.static.load_inference_model(prefix, paddle.static.Executor())[0]
    except (OSError, RuntimeError, ValueError) as error:
        raise GraphoptError(
            f"{prefix}{EXPORTED_FILE}: Paddle cannot load it for {prefix}.json: {error}"
        ) from error
    variables = {name: scope.find_var(name) for name in _parameter_names(program)}
    return {name: np.array(found.get_tensor()) for name, found in variables.items() if found is not None}


def write_export(prefix: StrPath, like: str, tensors: Mapping[str, Any]) -> None:
    """Copies the export at the prefix `like`, with `tensors` for its weights."""
    program = read_program(f"{like}.json")
    ops = program.global_block().ops
    if any(op.name().endswith("_grad") for op in ops):
        raise GraphoptError(
            f"{like}.json: it is a training step; give the inference export that it was made from"
        )
    names = sorted(
        op.result(0).name for op in ops if op.name() == "builtin.parameter" and op.result(0).persistable
    )
    if missing := [name for name in names if name not in tensors]:
        raise GraphoptError(
            f"{like}.json: the trained program has no {missing[0]!r} ({len(missing)} missing in all)"
        )
    target = Path(prefix)
    target.parent.mkdir(parents=True, exist_ok=True)
    # All are written before any is replaced, so a failure leaves an older export whole.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        new = os.path.join(folder, target.name)
        core.save_combine_func(
            [tensors[name] for name in names], names, new + EXPORTED_FILE, True, False, False
        )
        for suffix in (".json", ".yml"):  # PaddleOCR and PaddleX keep their settings in the second
            if Path(like + suffix).is_file():
                Path(new + suffix).write_bytes(Path(like + suffix).read_bytes())
        for file in list(Path(folder).iterdir()):
            file.replace(target.parent / file.name)
