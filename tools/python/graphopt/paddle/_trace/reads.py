"""Gives data to a layer's Python when it asks a traced value for it, as a branch or `item()` does.

The ops that have been traced so far are run on the side. That changes no buffer and no generator.
"""

import operator
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core, framework
from paddle.pir import Value
from paddle.static import Program

from graphopt._core.executable import GraphoptError
from graphopt.paddle._files.programs import program_bytes
from graphopt.paddle._modes import replaced_all
from graphopt.paddle._run.halves import Half, contiguous
from graphopt.paddle._trace.inputs import Inputs
from graphopt.paddle._trace.writes import Writes

_READERS: dict[str, Callable[..., Any]] = {
    "__bool__": lambda data: bool(data.item()),
    "__int__": lambda data: int(data.item()),
    "__float__": lambda data: float(data.item()),
    "__index__": lambda data: operator.index(data.item()),
    "__array__": lambda data, dtype=None, copy=None: np.asarray(data, dtype),
    "item": np.ndarray.item,
    "numpy": np.asarray,
    "tolist": np.ndarray.tolist,
}


class Reads:
    """Make it in eager mode."""

    def __init__(self, program: Program, inputs: Inputs, writes: Writes) -> None:
        self._program, self._inputs, self._writes = program, inputs, writes
        self._eager_tracer = framework._dygraph_tracer()

    @contextmanager
    def answered(self) -> Iterator[None]:
        def reader(convert: Callable[..., Any]) -> Callable[..., Any]:
            return lambda value, *args, **kwargs: convert(self.data_of(value), *args, **kwargs)

        with replaced_all(Value, {name: reader(convert) for name, convert in _READERS.items()}):
            yield

    def data_of(self, value: Value) -> NDArray[Any]:
        program = self._program
        if not any(value.get_defining_op().id() == op.id() for op in program.global_block().ops):
            raise GraphoptError("a tensor inside paddle.static.nn's control flow has no data in a trace")
        with framework._dygraph_guard(self._eager_tracer), paddle.no_grad():
            inputs = {name: contiguous(each.tensor) for name, each in self._inputs.by_name.items()}
            tensors = {
                name: each.get_tensor() if each._is_initialized() else core.DenseTensor()
                for name, each in inputs.items()
            }
        generators = paddle.get_rng_state()
        try:
            with self._writes.applied([value]) as (latest,):
                data = _run(_without_unused_ops(_fetching(program, latest)), tensors)
                if pickle.dumps(paddle.get_rng_state()) == pickle.dumps(generators):
                    return data
                self._restore(generators)  # it draws numbers, and those depend on every earlier draw
                return _run(_fetching(program, latest), tensors)
        finally:
            self._restore(generators)

    def _restore(self, generators: Any) -> None:
        with framework._dygraph_guard(self._eager_tracer):
            paddle.set_rng_state(generators)


def _fetching(program: Program, value: Value) -> Program:
    mapping = paddle.pir.IrMapping()
    copy = program.clone(mapping)
    for op in copy.global_block().ops:
        if op.name() == "builtin.parameter":
            op.result(0).persistable = True  # or the executor would build results over it
    with paddle.static.program_guard(copy):
        fetched = mapping.look_up(value)
        fetched = fetched.astype("float32") if fetched.dtype == paddle.bfloat16 else fetched  # for NumPy
        paddle._C_ops.fetch(fetched, "data", 0).persistable = True
    return copy


def _without_unused_ops(program: Program) -> Program:
    def writes_what_is_read(op: paddle.pir.Operation) -> bool:
        operands = op.operands_source() if op.name().endswith("_") else []
        return any(each.initialized() and each.persistable and not each.has_one_use() for each in operands)

    *ops, _fetch = program.global_block().ops
    for op in reversed(ops):
        if all(result.use_empty() for result in op.results()) and not writes_what_is_read(op):
            program.global_block().remove_op(op)
    return program


def _run(program: Program, tensors: Mapping[str, Any]) -> NDArray[Any]:
    half = Half(program_bytes(program))
    given = {name: tensors[name] for name in half.reads}
    for name in half.may_write:
        if (original := given[name])._is_initialized():
            given[name] = core.DenseTensor()
            given[name]._copy_from(original, original._place())
    return np.array(half(given)["data"])
