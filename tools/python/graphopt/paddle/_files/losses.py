"""A loss in Python, on a traced layer or on an inference export."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle.base.data_feeder import convert_dtype
from paddle.pir import Value
from paddle.static import InputSpec

from graphopt._core.executable import GraphoptError, StrPath
from graphopt.paddle._files.programs import prefix_of, read_program
from graphopt.paddle._modes import static_mode
from graphopt.paddle._trace.tracing import require_names, trace


def find_loss(result: Any) -> Value:
    """The result itself, its member `loss`, or the first of a tuple."""
    found = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if isinstance(found, tuple | list) and found:
        found = found[0]
    if not isinstance(found, Value):
        keys = f" with the keys {list(result)}" if isinstance(result, Mapping) else ""
        raise GraphoptError(
            f"the loss must be a tensor, or under the key 'loss', but is a {type(result).__name__}{keys}"
        )
    return found


def add_loss(
    export: StrPath, target: StrPath, loss: Callable[..., Any], labels: Sequence[InputSpec] = ()
) -> Path:
    """Write the export's program to `target`, fetching `loss(output, *labels)` as "loss" and nothing else.

    If the export has several outputs, `loss` gets them as a list.
    """
    program = read_program(export if os.path.isfile(export) else f"{prefix_of(export)}.json")
    block = program.global_block()
    require_names(labels, [op.result(0).name for op in block.ops if op.name() == "pd_op.data"])
    fetches = [op for op in block.ops if op.name() == "pd_op.fetch"]
    if not fetches:
        raise GraphoptError(f"{export}: it fetches nothing to put a loss on")
    outputs = [op.operand_source(0) for op in fetches]
    for op, output in zip(fetches, outputs, strict=True):
        block.remove_op(op)
        output.persistable = False
    given = outputs[0] if len(outputs) == 1 else outputs
    with static_mode(), paddle.static.program_guard(program):
        fed = [paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in labels]
        try:
            (value,), traced = trace(program, paddle.nn.Layer(), lambda: [find_loss(loss(given, *fed))])
        except (TypeError, ValueError) as error:
            types = [f"{convert_dtype(each.dtype)}{list(each.shape)}" for each in (*outputs, *fed)]
            raise GraphoptError(
                f"{export}: the loss fails on outputs and labels of the types {', '.join(types)}: {error}"
            ) from error
        for tensor, parameter in traced.values():  # such as the weights of classes, which become constants
            paddle.pir.set_insertion_point(parameter.get_defining_op())
            parameter.replace_all_uses_with(paddle.assign(tensor.numpy()))
            paddle.pir.reset_insertion_point_to_end()
            block.remove_op(parameter.get_defining_op())
        paddle._C_ops.fetch(value, "loss", 0).persistable = True
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    paddle.base.core.serialize_pir_program(program, os.fspath(target))
    return Path(target)
