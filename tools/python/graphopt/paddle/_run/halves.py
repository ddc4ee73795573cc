"""The forward or the backward program of a pair, run by Paddle's executor on eager tensors."""

from collections.abc import Collection
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd.backward_utils import ValueSet
from paddle.base import framework

from graphopt.paddle._files.programs import parse_program
from graphopt.paddle._modes import flag
from graphopt.paddle._run.training import FILE_ORDER_FLAG
from graphopt.paddle._trace.writes import WRITTEN_OPERAND

_ALIASES = WRITTEN_OPERAND | {"pd_op.share_data_": 0}
_TO_GPU = 1  # memcpy's dst_place_type


def _can_be_renamed(value: paddle.pir.Value) -> bool:
    """Paddle cannot rename an input, a constant from `to_tensor`, a member of a tuple, or an RNN's state."""
    op = value.get_defining_op()
    if op.name() in _ALIASES and value.is_same(op.result(0)):
        return _can_be_renamed(op.operand_source(_ALIASES[op.name()]))
    is_state = op.name() == "pd_op.rnn" and value.is_same(op.result(1))
    return not (
        value.persistable or is_state or op.name() in ("pd_op.data", "pd_op.assign_value_", "builtin.split")
    )


def _is_offloaded(value: paddle.pir.Value) -> bool:
    """Whether it is read only by copies to the GPU, which take their operand from wherever it lies."""
    readers = value.all_used_ops()
    return bool(readers) and all(
        op.name() == "pd_op.memcpy" and op.attrs()["dst_place_type"] == _TO_GPU for op in readers
    )


def _as_place(specific: Any) -> Any:
    place = paddle.base.core.Place()
    place.set_place(specific)
    return place


def _silence(program: paddle.static.Program, unseeded: Collection[str]) -> set[str]:
    """Puts zeros in place of all that follows only from those gradients. Returns the outputs among that.

    Their zeros would not do: eager mode never runs such ops, whose slopes may be infinite.
    """
    ops, dead, live = program.global_block().ops, ValueSet(), ValueSet()
    unreached = set()
    with framework._dygraph_guard(None), paddle.static.program_guard(program):
        for op in ops:
            if op.name() == "pd_op.data" and op.result(0).name.startswith("grad_input_"):
                (dead if op.result(0).name in unseeded else live).add(op.result(0))
            silenced = [operand for operand in op.operands() if operand.source() in dead]
            if op.name() == "pd_op.fetch" and silenced:
                unreached.add(op.attrs()["name"])
            elif any(value in live for value in op.operands_source()):
                live.update(op.results())
                for operand in silenced:
                    _read_zeros(op, operand)
            elif silenced:
                dead.update(op.results())
    return unreached


def _read_zeros(op: paddle.pir.Operation, operand: Any) -> None:
    value = operand.source()
    if value.get_defining_op().name() == "builtin.combine":
        for member in value.get_defining_op().operands():
            _read_zeros(value.get_defining_op(), member)
    elif value.is_dense_tensor_type() and paddle.is_floating_point(value):
        paddle.pir.set_insertion_point(op)
        operand.set_source(paddle.zeros_like(value))
        paddle.pir.reset_insertion_point_to_end()


def contiguous(tensor: Tensor) -> Tensor:
    """The executor ignores strides. `Tensor.contiguous` works in place, and would cut a view off its base."""
    return tensor if not tensor._is_initialized() or tensor.is_contiguous() else tensor.clone().contiguous()


class Half:
    """The forward or the backward program. It runs on eager tensors without copying them.

    It takes the inputs in `consumed` out of the caller's mapping, and frees each after its last use.
    The gradients in `unseeded` are of outputs that the loss does not use.
    """

    def __init__(
        self, content: bytes, consumed: Collection[str] = (), unseeded: Collection[str] = ()
    ) -> None:
        self._program = parse_program(content)
        self.unreached = _silence(self._program, unseeded) if unseeded else set()
        self._scope, self._executor = paddle.static.Scope(), paddle.static.Executor()
        ops = self._program.global_block().ops
        self._inputs = [op.result(0) for op in ops if op.name() in ("builtin.parameter", "pd_op.data")]
        self.reads = {value.name for value in self._inputs}
        self.stops_gradients = {value.name for value in self._inputs if value.stop_gradient}
        written = [operand for op in ops if op.name().endswith("_") for operand in op.operands_source()]
        self.may_write = {value.name for value in self._inputs if any(map(value.is_same, written))}
        # Replace fetches by scope variables: the executor would reuse a fetch's buffer in the next run.
        self._results = []
        with framework._dygraph_guard(None), paddle.static.program_guard(self._program):
            for op in [op for op in ops if op.name() == "pd_op.fetch"]:
                value = op.operand_source(0)
                self._results.append(op.attrs()["name"])
                self._program.global_block().remove_op(op)
                if not _can_be_renamed(value):
                    value = paddle.assign(value)
                paddle._pir_ops.set_persistable_value(value, f"{self._results[-1]}@result")
                value.persistable = True
        # The executor holds what is fed until the end, but not the arguments of a block.
        self._consumed = [value.name for value in self._inputs if value.name in consumed]
        taken = [value for value in self._inputs if value.name in consumed]
        self._inputs = [value for value in self._inputs if value.name not in consumed]
        for value in taken:
            argument = self._program.global_block().add_kwarg(value.name, value.type())
            if _is_offloaded(value):
                # A block starts by copying its arguments to the GPU, except those said to be there already.
                argument.place_attr = _as_place(self._executor.place)
            value.replace_all_uses_with(argument)
            self._program.global_block().remove_op(value.get_defining_op())

    def __call__(self, tensors: dict[str, Any]) -> dict[str, Any]:
        for name in self._consumed:
            self._tensor(name)._share_data_with(tensors.pop(name))
        feed = {}
        for value in self._inputs:
            given = tensors[value.name]
            dense = given.value().get_tensor() if isinstance(given, Tensor) else given
            if not value.persistable and value.get_defining_op().name() == "pd_op.data":
                feed[value.name] = dense
            elif given._is_initialized():
                self._tensor(value.name)._share_data_with(dense)
            else:
                self._tensor(value.name)  # an RNN's dropout state has no value, but must exist
        with framework._dygraph_guard(None), flag(FILE_ORDER_FLAG, True):
            self._executor.run(self._program, feed, [], scope=self._scope)
        results = {name: paddle.base.core.DenseTensor() for name in self._results}
        for name, result in results.items():
            if self._tensor(f"{name}@result")._is_initialized():
                result._share_data_with(self._tensor(f"{name}@result"))
            else:
                result.set(np.zeros(0, "uint8"), self._executor.place)
        for name in (*feed, *(f"{name}@result" for name in results)):
            self._tensor(name)._clear()
        feed.clear()  # the executor's cache has it
        return results

    def _tensor(self, name: str) -> Any:
        return self._scope.var(name).get_tensor()
