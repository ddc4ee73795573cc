"""From a ProgramDesc, Paddle's older format, to PIR JSON, by Paddle's own reader and translator."""

import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core, framework

from graphopt._core.executable import GraphoptError, GraphoptWarning, require_valid
from graphopt.paddle._files.programs import (
    EXPORTED_FILE,
    OPTIMIZER_FILE,
    PARAMETER_FILE,
    program_bytes,
    read_state,
)
from graphopt.paddle._files.translated import normalize
from graphopt.paddle._modes import flag, static_mode

_ERRORS = (
    AssertionError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    SystemError,
    TypeError,
    ValueError,
)
_LOSS_ROLE = int(core.op_proto_and_checker_maker.OpRole.Loss)  # without Backward, so the forward op


def convert_program_desc(source: Path, target: Path, fetch: Sequence[str], copies_weights: bool) -> None:
    """The weights' files suit both formats, so they are checked and copied."""
    with paddle.pir_utils.OldIrGuard(), static_mode():
        old = _read(source)
        is_export = any(op.type == "feed" for op in old.global_block().ops)
        _add_newer_slots(old)
        names = _append_fetches(old, fetch)
        stored = [variable for variable in old.global_block().vars.values() if _is_stored(variable)]
        program = _translate(old, stored)
    with paddle.pir_utils.IrGuard(), static_mode(), paddle.static.program_guard(program):
        normalize(program, () if is_export else _optimizer_state(stored), names)
    with flag("FLAGS_save_cf_stack_op", True):
        target.write_bytes(program_bytes(program))
    require_valid(target)

    weights = [EXPORTED_FILE] if is_export else [PARAMETER_FILE, OPTIMIZER_FILE]
    copies = [
        Path(shutil.copyfile(source.with_suffix(suffix), target.with_suffix(suffix)))
        for suffix in (*weights, ".yml")  # PaddleOCR and PaddleX keep their settings in the last
        if source.with_suffix(suffix).is_file()
    ]
    if target.with_suffix(weights[0]) in copies:
        _check_weights(target.with_suffix(weights[0]), stored, source.with_suffix(weights[0]))
    elif stored:
        message = f"there is no {source.with_suffix(weights[0])}, so only the program is converted"
        warnings.warn(message, GraphoptWarning, stacklevel=4)
    for copy in () if copies_weights else copies:
        copy.unlink()


def _summary(error: BaseException) -> str:
    """Without the C++ stack and the source location that Paddle adds."""
    text = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
    return " ".join(re.sub(r"\(at \S+\)", "", text).split())[:400]


def _read(source: Path) -> Any:
    try:
        desc = core.ProgramDesc(source.read_bytes())
        if desc.num_blocks() == 0 or desc.block(0).op_size() == 0:
            raise ValueError("it has no ops")
        return framework.Program.parse_from_string(source.read_bytes())
    except _ERRORS as error:
        raise GraphoptError(f"Paddle cannot read it as a ProgramDesc: {_summary(error)}") from error


def _is_stored(variable: Any) -> bool:
    return bool(variable.persistable and variable.type == core.VarDesc.VarType.DENSE_TENSOR)


def _optimizer_state(stored: Sequence[Any]) -> set[str]:
    """Empty for a file so old that it does not mark its parameters."""
    if not any(variable.is_parameter for variable in stored):
        return set()
    return {variable.name for variable in stored if not variable.is_parameter}


def _find_loss(block: Any) -> str | None:
    """What `append_backward` started from, before any loss scaling."""
    marked = [op for op in block.ops if op.has_attr("op_role") and op.attr("op_role") == _LOSS_ROLE]
    if not marked:
        return None
    op = marked[-1]
    if op.type == "elementwise_mul" and op.input("Y")[0].startswith("loss_scaling"):
        return str(op.input("X")[0])
    gradients = (f"{name}{core.grad_var_suffix()}" for name in op.output_arg_names)
    seeded = {name for each in block.ops if each.type == "fill_constant" for name in each.output_arg_names}
    return next((name.removesuffix(core.grad_var_suffix()) for name in gradients if name in seeded), None)


def _append_fetches(old: Any, fetch: Sequence[str]) -> list[str]:
    """A training program is saved with none. Returns the name for each column."""
    block = old.global_block()
    names = [op.input("X")[0] for op in block.ops if op.type == "fetch"]
    if strays := [name for name in fetch if not block.has_var(name)]:
        raise GraphoptError(f"--fetch: it has no variable {strays[0]!r}")
    loss = _find_loss(block)
    added = {"loss": loss} if loss and not names else {}
    added |= {name: name for name in fetch if name not in names}
    if not names and not added:
        last = next(iter(block.ops[-1].output_arg_names), "NAME")
        raise GraphoptError(f"it has no fetch and no loss; name its results, as in --fetch={last}")
    results = block.create_var(name="fetch", type=core.VarDesc.VarType.FETCH_LIST, persistable=True)
    for column, name in enumerate(added.values(), len(names)):
        block.append_op(type="fetch", inputs={"X": [name]}, outputs={"Out": [results]}, attrs={"col": column})
    return [*names, *added]


def _add_newer_slots(old: Any) -> None:
    """The translator wants all optional operands and results named, even those newer than the file."""
    protos = framework.OpProtoHolder.instance().op_proto_map
    for op in (op for block in old.blocks for op in block.ops if op.type in protos):
        for slot in protos[op.type].inputs:
            if slot.dispensable and slot.name not in op.input_names:
                op.desc.set_input(slot.name, [])
        for slot in protos[op.type].outputs:
            if slot.dispensable and slot.name not in op.output_names:
                op.desc.set_output(slot.name, [])


def _translate(old: Any, stored: Sequence[Any]) -> paddle.static.Program:
    """Copies of two kinds of variable are added, to be found and removed after translation.

    The translator drops weights that no op reads, but a .pdiparams is read by position. And it makes an input
    of each `XShape`, by which a reshape tells its gradient op the shape of its operand.
    """
    block, copies = old.global_block().desc, {}

    def insert_copy(position: int, name: str, stands_for: str) -> None:
        copies[stands_for] = f"{stands_for}@copy"
        variable, original = block.var(copies[stands_for].encode()), block.find_var(name.encode())
        variable.set_type(original.type())
        variable.set_dtype(original.dtype())
        variable.set_shape(original.shape())
        op = block._insert_op(position)
        op.set_type("assign")
        op.set_input("X", [name])
        op.set_output("Out", [copies[stands_for]])

    for position, op in reversed(list(enumerate(old.global_block().ops))):
        if "XShape" in op.output_names and "X" in op.input_names and op.output("XShape"):
            insert_copy(position, op.input("X")[0], op.output("XShape")[0])
    for variable in stored:
        insert_copy(0, variable.name, variable.name)
    try:
        program, values = paddle.pir.translate_to_pir_with_param_map(old.desc)
    except _ERRORS as error:
        raise GraphoptError(f"Paddle cannot translate it to PIR: {_summary(error)}") from error
    added = {name: values[copy][0].get_defining_op() for name, copy in copies.items()}
    for op in program.global_block().ops:
        if op.name() == "pd_op.data" and op.attrs()["name"] in added:
            op.result(0).replace_all_uses_with(added[op.attrs()["name"]].operand_source(0))
            program.global_block().remove_op(op)
    for op in added.values():
        program.global_block().remove_op(op)
    return program


def _check_weights(copy: Path, stored: Sequence[Any], original: Path) -> None:
    try:
        arrays = read_state(copy)
    except Exception as error:  # unpickling can raise anything
        raise GraphoptError(f"Paddle cannot load {original}: {_summary(error.__cause__ or error)}") from error
    for variable in stored:
        if variable.name not in arrays:
            raise GraphoptError(f"the weights beside it have no {variable.name!r}")
        shape, expected = list(arrays[variable.name].shape), list(variable.shape)
        if shape != expected and -1 not in expected and {tuple(shape), tuple(expected)} != {(), (1,)}:
            raise GraphoptError(
                f"{variable.name!r} has shape {expected}, but {shape} in the weights beside it"
            )
