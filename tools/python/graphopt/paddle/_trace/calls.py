"""One call of a layer as a traced program.

The layer's Python runs once at every call, on traced values. Those that it leaves anywhere are the program's
outputs, and are replaced by tensors when the program has run.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.base import framework, unique_name
from paddle.pir import Value
from paddle.static import Program

from graphopt._core.executable import GraphoptError
from graphopt.paddle._files.programs import program_bytes
from graphopt.paddle._modes import replaced
from graphopt.paddle._run.barrier import stamp
from graphopt.paddle._run.memory import bytes_of
from graphopt.paddle._trace.assignments import Assignments
from graphopt.paddle._trace.escapes import Escapes
from graphopt.paddle._trace.inputs import Input, Inputs
from graphopt.paddle._trace.likeness import values_like_tensors
from graphopt.paddle._trace.nests import change_leaves
from graphopt.paddle._trace.reads import Reads
from graphopt.paddle._trace.refusals import untraceable_refused
from graphopt.paddle._trace.tracing import layers_adding_ops
from graphopt.paddle._trace.views import base_of, is_view, view_taker
from graphopt.paddle._trace.writes import Writes

_TRACING_ERRORS = (AssertionError, AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError)
_kept_programs: list[Program] = []  # whose values could not be replaced, and would dangle


def run_traced(
    layer: paddle.nn.Layer,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    run: Callable[["Trace"], Sequence[Tensor]],
) -> Any:
    """The result of `forward(*args, **kwargs)`. `run` gives the outputs of its program."""
    trace = Trace(layer, [list(args), dict(kwargs)])
    try:
        trace.record(forward)
        outputs = run(trace)
    except BaseException:
        trace.abandon()
        raise
    return trace.finish(outputs)


class Trace:
    text: str  # the program
    tensors: dict[str, Tensor]  # its inputs
    copied_bytes: int  # of those, that are copies
    differentiates: bool  # an output has a gradient

    def __init__(self, layer: paddle.nn.Layer, arguments: list[Any]) -> None:
        self._layer, self._arguments, self._program = layer, arguments, Program()
        self._inputs, self._writes = Inputs(self._program), Writes(self._program.global_block())
        self._assignments, self._reads = Assignments(), Reads(self._program, self._inputs, self._writes)
        self._has_raised = False
        self._returned: list[Any] = []  # the result, or the exception
        self._escapes = Escapes([self._returned, arguments, layer, self._assignments])
        self._escaped: dict[int, Value] = {}

    def record(self, forward: Callable[..., Any]) -> None:
        program = self._program
        with framework._dygraph_guard(None), paddle.static.program_guard(program, Program()):
            with self._escapes.counted():
                self._call(forward)
            traced = {value.hash() for op in program.global_block().ops for value in op.results()}
            self._escaped = self._escapes.find(lambda value: value.hash() in traced)
            if self._has_raised:
                self._refuse_if_tracing_failed(self._returned[0])
            self._fetch_outputs()
        self.text = program_bytes(program).decode()
        # The backward program may read what the caller's tensor is about to lose.
        copies = {each.name: each.tensor.clone() for each, _ in self._written if each.name in self.tensors}
        self.tensors |= copies
        self.copied_bytes = bytes_of(copies.values())

    def _call(self, forward: Callable[..., Any]) -> None:
        inputs, reads = self._inputs, self._reads
        with ExitStack() as stack:
            for context in (
                unique_name.guard(),
                replaced(sys, "tracebacklimit", 0),  # Paddle formats the stack for each op, and saves none
                layers_adding_ops(self._program),
                inputs.collected(),
                self._writes.watched(),
                reads.answered(),
                values_like_tensors(inputs, reads),
                untraceable_refused(),
                self._assignments.as_in_eager_mode(),
            ):
                stack.enter_context(context)
            try:
                # A late input goes ahead of other ops, which shifts them and gives them the wrong scopes.
                args, kwargs = change_leaves(self._arguments, inputs.value_of)
                for tensor in (*self._layer.parameters(), *self._layer.buffers()):
                    if tensor._is_initialized():
                        inputs.value_of(tensor)
                self._returned.append(forward(*args, **kwargs))
            except BaseException as error:
                self._returned.append(error)
                self._has_raised = True
                cause: BaseException | None = error
                while cause is not None:
                    traceback.clear_frames(cause.__traceback__)  # their variables are traced values
                    cause = cause.__context__

    def _refuse_if_tracing_failed(self, error: BaseException) -> None:
        """Any other exception is raised when the ops before it have run, as they have in eager mode."""
        if isinstance(error, GraphoptError) or not isinstance(error, Exception):
            raise error
        if not isinstance(error, _TRACING_ERRORS):
            return
        reason = " ".join(str(error).split())[:300]
        raise GraphoptError(
            f"{type(self._layer).__name__}.forward cannot be traced: {reason}. If it runs in eager mode, "
            "call fit on the sublayers that can be traced"
        ) from error

    def _fetch_outputs(self) -> None:
        """They are the last versions of the escaped values, and of the inputs that were written."""
        inputs = list(self._inputs.by_name.values())
        data = [each for each in inputs if each.value.get_defining_op().name() == "pd_op.data"]
        latest = self._writes.apply([*(each.value for each in data), *self._escaped.values()])
        self._written = [
            (each, value) for each, value in zip(data, latest, strict=False) if not value.is_same(each.value)
        ]
        for each, value in self._written:
            _require_writable(each, value, inputs)
        self._latest = dict(zip(self._escaped, latest[len(data) :], strict=True))
        # Values that share memory are taken as views, in eager mode, of one tensor.
        seen = {value.hash(): value for value in (*(each.value for each in inputs), *latest)}
        sharers = Counter(base_of(value).hash() for value in seen.values())
        views = {
            key: value
            for key, value in seen.items()
            if sharers[base := base_of(value).hash()] > 1 and base != key
        }
        self._views = {
            key: (base_of(value), view_taker(value, self._writes.made_contiguous))
            for key, value in views.items()
        }
        wanted = [base_of(value) if value.hash() in views else value for value in latest]
        outputs = {value.hash(): value for value in wanted if self._inputs.tensor_of(value) is None}
        self._outputs = sorted(outputs.values(), key=lambda each: (each.get_defining_op().id(), each.index()))
        self._inner = [
            value.hash()
            for value in (*self._outputs, *views.values())
            if not value.stop_gradient and _is_computed_from(value)
        ]
        self.differentiates = paddle.is_grad_enabled() and not all(
            each.stop_gradient for each in self._outputs
        )
        for column, value in enumerate(self._outputs or [paddle.zeros([])]):
            paddle._C_ops.fetch(value, f"output_{column}", column).persistable = True
        self.tensors = {}
        for each in inputs:
            if not each.value.use_empty():
                if stamp(each.tensor) != each.stamp:
                    raise GraphoptError("a tensor that the layer reads was changed during the call, by no op")
                self.tensors[each.name] = each.tensor
            else:  # of whatever size, it must not make another program
                self._program.global_block().remove_op(each.value.get_defining_op())

    def _given_back(self) -> dict[int, Tensor]:
        """The escaped values that are inputs, as the tensors that they came from."""
        found = {key: self._inputs.tensor_of(value) for key, value in self._escaped.items()}
        return {key: tensor for key, tensor in found.items() if tensor is not None}

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        tensors = {value.hash(): tensor for value, tensor in zip(self._outputs, outputs, strict=False)}
        for each, value in self._written:
            each.tensor[...] = tensors[value.hash()]
        for each in self._inputs.by_name.values():
            if each.value.hash() in self._writes.made_contiguous:
                each.tensor.contiguous()
        bases = tensors | {value.hash(): each.tensor for each, value in self._written}
        for key, (base, take) in self._views.items():
            tensors[key] = take(bases[base.hash()] if base.hash() in bases else self._inputs.tensor_of(base))
        for key in self._inner:
            tensors[key].register_hook = tensors[key].retain_grads = _refuse_inner_gradient
        computed = {key: tensors.get(value.hash()) for key, value in self._latest.items()}
        if not self._escapes.replace(computed | self._given_back()):
            _kept_programs.append(self._program)
            raise GraphoptError(
                f"{type(self._layer).__name__}.forward leaves a tensor where it cannot be given its data, "
                "such as in a set, a partial or a generator; keep it in a list, a dict or an attribute"
            )
        if self._has_raised:
            raise self._returned.pop()
        return self._returned.pop()

    def abandon(self) -> None:
        """The layer gets its tensors back. Any other value that the call has left becomes an empty tensor."""
        if not self._escapes.replace({key: Tensor() for key in self._escaped} | self._given_back()):
            _kept_programs.append(self._program)
        self._assignments.undo()
        self._returned.clear()


def _require_writable(written: Input, value: Value, inputs: Sequence[Input]) -> None:
    tensor = written.tensor
    if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise GraphoptError("the shape or the type of a caller's tensor is changed in place; use a new one")
    if any(
        other is not written and tensor._is_shared_buffer_with(other.tensor)
        for other in inputs
        if not other.value.use_empty()
    ):
        raise GraphoptError(
            "a tensor is written in place, and shares its memory with another that the layer reads; "
            "write to a clone()"
        )


def _is_computed_from(value: Value) -> bool:
    """Whether an op reads the value or a view of it, other than to take a view."""
    return any(not is_view(op) or any(map(_is_computed_from, op.results())) for op in value.all_used_ops())


def _refuse_inner_gradient(*_: Any) -> NoReturn:
    raise GraphoptError(
        "the layer goes on computing from this tensor, so part of its gradient stays inside the program; "
        "call fit on the sublayers before and after it"
    )
