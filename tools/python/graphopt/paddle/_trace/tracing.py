"""Runs dynamic-mode layers so that they add ops to a program."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.base import framework, unique_name
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map, _global_parameter_recorder
from paddle.jit.dy2static.program_translator import ProgramTranslator
from paddle.pir import Value
from paddle.pir.core import _convert_into_value
from paddle.static import InputSpec, Program

from graphopt._core.executable import GraphoptError
from graphopt.paddle._modes import eager_operands, replaced, static_mode
from graphopt.paddle._trace.writes import Writes

SEGMENT_MARK = "fwd_recompute_id"
Traced = dict[str, tuple[Any, Value]]  # the eager tensors that a trace has read, and their values, by name


def require_names(specs: Sequence[InputSpec], taken: Sequence[str] = ()) -> None:
    if not isinstance(specs, Sequence):
        raise GraphoptError("inputs and labels are lists of InputSpec")
    names = [*taken, *(spec.name for spec in specs)]
    if not all(names) or len(set(names)) < len(names):
        raise GraphoptError("each InputSpec needs a name of its own, by which it is fed")


@contextmanager
def layers_adding_ops(program: Program) -> Iterator[None]:
    """`program` is the present main program."""
    with ExitStack() as stack:
        # Paddle numbers scopes across the whole process; each program should start afresh.
        stack.enter_context(replaced(framework, "_name_struct", framework.NameStruct()))
        stack.enter_context(to_static_mode_guard(is_to_static=True))
        stack.callback(_global_inplace_map.pop, program)
        stack.callback(paddle.jit.enable_to_static, ProgramTranslator().enable_to_static)
        paddle.jit.enable_to_static(False)
        yield


def trace(
    program: Program,
    layer: paddle.nn.Layer,
    call: Callable[[], list[Value]],
    segments: Iterable[paddle.nn.Layer] = (),
) -> tuple[list[Value], Traced]:
    """`program` is the present main program."""
    writes = Writes(program.global_block())
    starts: list[set[int]] = []
    calls = 0

    def enter(*_: object) -> None:
        starts.append({op.id() for op in program.global_block().ops})

    def leave(*_: object) -> None:
        nonlocal calls
        earlier = starts.pop()
        for op in program.global_block().ops:
            if op.id() not in earlier and op.name() != "builtin.parameter":
                op.set_int_attr(SEGMENT_MARK, calls)
        calls += 1

    with ExitStack() as stack:
        for segment in segments:
            stack.callback(segment.register_forward_pre_hook(enter).remove)
            stack.callback(segment.register_forward_post_hook(leave).remove)
        stack.enter_context(layers_adding_ops(program))
        stack.enter_context(eager_operands(_convert_into_value))
        stack.enter_context(writes.watched())
        try:
            # Declare all parameters first. Paddle inserts a late one ahead of other ops, which shifts them
            # and gives them the wrong scopes.
            for tensor in (*layer.parameters(), *layer.buffers()):
                if tensor._is_initialized():
                    _convert_into_value(tensor)
            # Swap parameters for PIR values: an eager tensor's operators, as in `weight / x`, are not traced.
            for sublayer in layer.sublayers(include_self=True):
                stack.callback(sublayer._parameters.update, dict(sublayer._parameters))
                for name, tensor in sublayer._parameters.items():
                    if tensor is not None and tensor._is_initialized():
                        sublayer._parameters[name] = _convert_into_value(tensor)
            results = call()
        finally:
            tensors, values = _global_parameter_recorder.pop(program)
    for tensor, value in zip(tensors, values, strict=True):
        value.persistable |= tensor._is_initialized()  # a plain buffer is state too
    traced = {tensor.name: (tensor, value) for tensor, value in zip(tensors, values, strict=True)}
    return writes.apply(results), traced


def trace_forward(
    layer: paddle.nn.Layer,
    call: Callable[..., list[Value]],
    specs: Sequence[InputSpec],
    name: str | None = None,
) -> tuple[Program, Traced]:
    """The program that fetches the results of `call`."""
    require_names(specs)
    main = Program()
    with static_mode(), paddle.static.program_guard(main, Program()), unique_name.guard():
        fed = [paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in specs]
        for value, spec in zip(fed, specs, strict=True):
            value.stop_gradient = spec.stop_gradient
        results, traced = trace(main, layer, lambda: call(*fed))
        for column, value in enumerate(results):
            paddle._C_ops.fetch(value, name or f"output_{column}", column).persistable = True
    return main, traced
