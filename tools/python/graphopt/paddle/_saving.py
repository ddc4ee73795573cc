"""From a Layer, a loss and an optimizer to a training program on disk."""

import copy
import json
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import framework, unique_name
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
from paddle.pir import Value
from paddle.pir.core import _convert_into_value, static_op_arg_cast_guard
from paddle.static import InputSpec, Program

from graphopt._program import GraphoptError, StrPath
from graphopt.paddle._modes import flag, static_mode

SEGMENT_MARK = "fwd_recompute_id"


def save(
    prefix: StrPath,
    layer: paddle.nn.Layer,
    loss: Callable[..., Any],
    optimizer: paddle.optimizer.Optimizer,
    inputs: Sequence[InputSpec],
    labels: Sequence[InputSpec] = (),
    *,
    segments: Iterable[paddle.nn.Layer] = (),
) -> Path:
    """Write one training step as PREFIX.json, and its state as PREFIX.pdparams and PREFIX.pdopt.

    The step computes `loss(layer(*inputs), *labels)`, fetches that as "loss", and applies `optimizer`.
    Each call of a sublayer in `segments` is marked as a segment for the recompute pass. The layer and
    the optimizer are ordinary dynamic-mode objects, and are left as they were. Returns the program's path.
    """
    if any(isinstance(parameter, Value) for parameter in layer.parameters()):
        raise GraphoptError(
            "the layer was made in static mode; build the program yourself and call save_program"
        )
    _require_names([*inputs, *labels])

    main, startup, scope = Program(), Program(), paddle.static.Scope()
    with static_mode(), paddle.static.program_guard(main, startup), unique_name.guard():
        fed = [paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in (*inputs, *labels)]
        with _tracing(main, layer, segments) as traced:
            loss_value = loss(layer(*fed[: len(inputs)]), *fed[len(inputs) :])
        accumulated = _append_update(optimizer, loss_value, traced)
        executor = paddle.static.Executor()
        executor.run(startup, scope=scope)
    for name, tensor in [*((name, tensor) for name, (tensor, _) in traced.items()), *accumulated.items()]:
        scope.var(name).get_tensor().set(np.asarray(tensor.numpy()), executor.place)
    return save_program(prefix, main, {"loss": loss_value}, scope)


def save_forward(
    prefix: StrPath,
    layer: paddle.nn.Layer,
    inputs: Sequence[InputSpec],
    loss: Callable[..., Any] | None = None,
    labels: Sequence[InputSpec] = (),
) -> Path:
    """Write the forward pass alone as PREFIX.json, in the layer's present mode, and PREFIX.pdparams.

    It fetches `loss(layer(*inputs), *labels)` as "loss", or else the layer's tensors as "output_0" and so on.
    """

    def call(*fed: Value) -> Any:
        result = layer(*fed[: len(inputs)])
        return loss(result, *fed[len(inputs) :]) if loss else result

    path = Path(f"{os.fspath(prefix)}.json")
    trace_forward(path, layer, call, [*inputs, *labels], "loss" if loss else None)
    tensors = [tensor for tensor in (*layer.parameters(), *layer.buffers()) if tensor._is_initialized()]
    with open(f"{os.fspath(prefix)}.pdparams", "wb") as file:
        pickle.dump({tensor.name: tensor.numpy() for tensor in tensors}, file, protocol=4)
    return path


def trace_forward(
    path: Path,
    layer: paddle.nn.Layer,
    call: Callable[..., Any],
    specs: Sequence[InputSpec],
    name: str | None = None,
) -> Any:
    """Writes the program of `call`, and returns what that returned."""
    _require_names(specs)
    main = Program()
    with static_mode(), paddle.static.program_guard(main, Program()), unique_name.guard():
        fed = [paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in specs]
        for value, spec in zip(fed, specs, strict=True):
            value.stop_gradient = spec.stop_gradient
        with _tracing(main, layer, ()):
            result = call(*fed)
        for column, value in enumerate(
            leaf for leaf in paddle.utils.flatten([result]) if isinstance(leaf, Value)
        ):
            paddle._C_ops.fetch(value, name or f"output_{column}", column).persistable = True
        path.parent.mkdir(parents=True, exist_ok=True)
        paddle.base.core.serialize_pir_program(main, os.fspath(path))
    return result


def _require_names(specs: Sequence[InputSpec]) -> None:
    names = [spec.name for spec in specs]
    if not all(names) or len(set(names)) < len(names):
        raise GraphoptError("each InputSpec needs a name of its own, by which it is fed")


def save_program(
    prefix: StrPath, program: Program, fetch: Mapping[str, Value], scope: "paddle.static.Scope | None" = None
) -> Path:
    """Write a static-mode program, with the state that its startup program has put in `scope`.

    This is `paddle.static.save`, except that it appends a named fetch for each value in `fetch`, and keeps
    what that loses: recompute marks, and the stacks that carry values into control-flow gradients.
    """
    with static_mode(), paddle.static.program_guard(program):
        fetched = {op.attrs()["name"] for op in program.global_block().ops if op.name() == "pd_op.fetch"}
        for column, name in enumerate([name for name in fetch if name not in fetched], len(fetched)):
            paddle._C_ops.fetch(fetch[name], name, column).persistable = True
        with (
            paddle.static.scope_guard(scope or paddle.static.global_scope()),
            flag("FLAGS_save_cf_stack_op", True),
        ):
            paddle.static.save(program, os.fspath(prefix))
    path = Path(f"{os.fspath(prefix)}.json")
    _restore_marks(program, path)
    return path


@contextmanager
def _tracing(
    program: Program, layer: paddle.nn.Layer, segments: Iterable[paddle.nn.Layer]
) -> Iterator[dict[str, tuple[Any, Value]]]:
    """Lets dynamic-mode layers add ops to `program`. The result then holds their tensors by name."""
    traced: dict[str, tuple[Any, Value]] = {}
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
        # Paddle numbers scopes across the whole process; each saved model should start afresh.
        stack.callback(setattr, framework, "_name_struct", framework._name_struct)
        framework._name_struct = framework.NameStruct()
        stack.enter_context(to_static_mode_guard(is_to_static=True))
        stack.enter_context(static_op_arg_cast_guard(_convert_into_value))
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
            yield traced
        finally:
            tensors, values = _global_parameter_recorder.pop(program)
            traced.update(
                {tensor.name: (tensor, value) for tensor, value in zip(tensors, values, strict=True)}
            )


def _append_update(optimizer: Any, loss: Value, traced: Mapping[str, tuple[Any, Value]]) -> dict[str, Any]:
    """Appends the backward pass and the update. Returns the optimizer's present state by its new names."""
    for tensor, value in traced.values():
        for setting in ("regularizer", "optimize_attr", "need_clip"):
            if hasattr(tensor, setting):
                setattr(value, setting, getattr(tensor, setting))

    # A stateless copy builds the ops, so the user's optimizer is untouched. It takes the scheduler's rate.
    twin = copy.copy(optimizer)
    twin._learning_rate = float(optimizer.get_lr())
    twin._accumulators, twin._learning_rate_map, twin._master_weights = defaultdict(dict), {}, {}
    twin._already_create_accumulator, twin._opti_name_list, twin._use_multi_tensor = set(), [], None

    grouped = isinstance(optimizer._parameter_list[0], dict)
    groups = optimizer._param_groups if grouped else [{"params": optimizer._parameter_list}]
    trained = [
        [p.name for p in group["params"] if p.name in traced and not p.stop_gradient] for group in groups
    ]
    twin._parameter_list = twin._param_groups = [traced[name][1] for names in trained for name in names]
    if not twin._parameter_list:
        raise GraphoptError("the loss depends on none of the optimizer's trainable parameters")
    gradients = {parameter.name: (parameter, gradient) for parameter, gradient in twin.backward(loss)}
    for group, names in zip(groups, trained, strict=True):
        if grouped:
            twin._update_param_group(group)
            twin._grad_clip = group.get("grad_clip", optimizer._grad_clip)
        twin._apply_optimize(loss, None, [gradients[name] for name in names if name in gradients])

    return _present_state(optimizer, twin)


def _present_state(optimizer: Any, twin: Any) -> dict[str, Any]:
    def stem(name: str) -> str:
        return name.rpartition("_")[0]  # without the number that makes the name unique

    # Paddle keeps state from `set_state_dict` in `_accumulators_holder` until the optimizer's first step.
    present = {stem(name): tensor for name, tensor in optimizer._accumulators_holder.items()}
    present |= {
        stem(tensor.name): tensor for kind in optimizer._accumulators.values() for tensor in kind.values()
    }
    added = [value.name for kind in twin._accumulators.values() for value in kind.values()]
    masters = {
        value.name: optimizer._master_weights.get(owner) for owner, value in twin._master_weights.items()
    }
    state = {name: present.get(stem(name)) for name in added} | masters
    return {name: tensor for name, tensor in state.items() if tensor is not None}


def _restore_marks(program: Program, path: Path) -> None:
    """Paddle leaves segment marks out of the file, though it reads a file that has them."""
    ops = program.global_block().ops
    if not any(op.has_attr(SEGMENT_MARK) for op in ops):
        return
    document = json.loads(path.read_text(encoding="utf-8"))
    for op, saved in zip(ops, document["program"]["regions"][0]["blocks"][0]["ops"], strict=True):
        if op.has_attr(SEGMENT_MARK) and saved["#"].startswith("1."):  # other dialects keep theirs
            saved["A"].append({"AT": {"#": "0.a_i32", "D": op.int_attr(SEGMENT_MARK)}, "N": SEGMENT_MARK})
    path.write_text(json.dumps(document, separators=(",", ":"), ensure_ascii=False), encoding="utf-8")
