"""From a Layer, a loss and an optimizer to a training program on disk."""

import copy
import functools
import json
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import unique_name
from paddle.optimizer.lr import LRScheduler
from paddle.pir import Value
from paddle.static import InputSpec, Program
from paddle.static.amp.amp_nn import check_finite_and_unscale, update_loss_scaling

from graphopt._core.executable import GraphoptError, StrPath
from graphopt.paddle._files.hooks import has_gradient_hook
from graphopt.paddle._files.losses import find_loss
from graphopt.paddle._files.metadata import add_metadata
from graphopt.paddle._files.programs import program_bytes
from graphopt.paddle._modes import flag, static_mode
from graphopt.paddle._run.overflow import LOSS_SCALE
from graphopt.paddle._trace.nests import leaves_of
from graphopt.paddle._trace.tracing import SEGMENT_MARK, require_names, trace, trace_forward


def save(
    prefix: StrPath,
    layer: paddle.nn.Layer,
    loss: Callable[..., Any],
    optimizer: paddle.optimizer.Optimizer,
    inputs: Sequence[InputSpec],
    labels: Sequence[InputSpec] = (),
    *,
    segments: Iterable[paddle.nn.Layer] = (),
    scaler: paddle.amp.GradScaler | None = None,
) -> Path:
    """Write one training step as PREFIX.json, and its state as PREFIX.pdparams and PREFIX.pdopt.

    The step computes `loss(layer(*inputs), *labels)`, fetches that as "loss", and applies `optimizer`.
    Each call of a sublayer in `segments` is marked as a segment for the recompute pass. With a `scaler`
    the loss is scaled. The layer, the optimizer and the scaler are ordinary dynamic-mode objects, and are
    left as they were. Returns the program's path.
    """
    if any(isinstance(parameter, Value) for parameter in layer.parameters()):
        raise GraphoptError(
            "the layer was made in static mode; build the program yourself and call save_program"
        )
    require_names([*inputs, *labels])
    _require_no_hooks(layer, optimizer)

    main, startup, scope = Program(), Program(), paddle.static.Scope()
    with static_mode(), paddle.static.program_guard(main, startup), unique_name.guard():
        fed = [paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in (*inputs, *labels)]
        given, targets = fed[: len(inputs)], fed[len(inputs) :]
        (loss_value,), traced = trace(
            main, layer, lambda: [find_loss(loss(layer(*given), *targets))], segments
        )
        accumulated = _append_update(optimizer, loss_value, traced, scaler.state_dict() if scaler else {})
        executor = paddle.static.Executor()
        executor.run(startup, scope=scope)
    for name, tensor in [*((name, tensor) for name, (tensor, _) in traced.items()), *accumulated.items()]:
        scope.var(name).get_tensor().set(np.asarray(tensor.numpy()), executor.place)
    path = save_program(prefix, main, {"loss": loss_value}, scope)
    rate = optimizer._learning_rate
    add_metadata(path, layer, scheduler=type(rate).__name__ if isinstance(rate, LRScheduler) else None)
    return path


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

    def call(*fed: Value) -> list[Value]:
        result = layer(*fed[: len(inputs)])
        if loss:
            return [find_loss(loss(result, *fed[len(inputs) :]))]
        return [leaf for leaf in leaves_of(result) if isinstance(leaf, Value)]

    path = Path(f"{os.fspath(prefix)}.json")
    program, _ = trace_forward(layer, call, [*inputs, *labels], "loss" if loss else None)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(program_bytes(program))
    add_metadata(path, layer)
    tensors = [tensor for tensor in (*layer.parameters(), *layer.buffers()) if tensor._is_initialized()]
    with open(f"{os.fspath(prefix)}.pdparams", "wb") as file:
        pickle.dump({tensor.name: tensor.numpy() for tensor in tensors}, file, protocol=4)
    return path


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


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    is_grouped = isinstance(optimizer._parameter_list[0], dict)
    return list(optimizer._param_groups) if is_grouped else [{"params": optimizer._parameter_list}]


def _require_no_hooks(layer: paddle.nn.Layer, optimizer: Any) -> None:
    keys = {parameter.name: key for key, parameter in layer.named_parameters()}
    for parameter in (parameter for group in _groups_of(optimizer) for parameter in group["params"]):
        with paddle.base.dygraph.guard():
            is_hooked = not parameter.stop_gradient and has_gradient_hook(parameter)
        if is_hooked:
            raise GraphoptError(
                f"{keys.get(parameter.name, parameter.name)!r} has a gradient hook, which a saved step "
                "cannot run; remove it, or train in eager mode with graphopt.paddle.fit"
            )


def _append_update(
    optimizer: Any, loss: Value, traced: Mapping[str, tuple[Any, Value]], scaling: Mapping[str, Any]
) -> dict[str, Any]:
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
    groups = _groups_of(optimizer)
    trained = [
        [p.name for p in group["params"] if p.name in traced and not p.stop_gradient] for group in groups
    ]
    twin._parameter_list = twin._param_groups = [traced[name][1] for names in trained for name in names]
    if not twin._parameter_list:
        raise GraphoptError("the loss depends on none of the optimizer's trainable parameters")
    twin._auxiliary_vars = {}
    pairs = _scaled_backward(twin, loss, scaling) if scaling else twin.backward(loss)
    gradients = {parameter.name: (parameter, gradient) for parameter, gradient in pairs}
    for group, names in zip(groups, trained, strict=True):
        if grouped:
            twin._update_param_group(group)
            twin._grad_clip = group.get("grad_clip", optimizer._grad_clip)
        twin._apply_optimize(loss, None, [gradients[name] for name in names if name in gradients])

    return _present_state(optimizer, twin)


def _scaled_backward(optimizer: Any, loss: Value, scaling: Mapping[str, Any]) -> list[tuple[Value, Value]]:
    """After an overflow gradients are zero, and Adam and AdamW skip the step. `load` sees to others."""

    def state(name: str, value: float, dtype: str) -> Value:
        return paddle.pir.core.create_persistable_value(
            dtype, [1], name, initializer=paddle.nn.initializer.Constant(value)
        )

    scale = state(LOSS_SCALE, float(scaling["scale"].item()), "float32")
    pairs = [pair for pair in optimizer.backward(loss.astype("float32") * scale) if pair[1] is not None]
    by_type: dict[Any, list[Value]] = defaultdict(list)
    for _, gradient in pairs:
        by_type[gradient.dtype].append(gradient)
    flags = [check_finite_and_unscale(gradients, scale)[1] for gradients in by_type.values()]
    overflowed = functools.reduce(paddle.logical_or, flags)
    counts = [state(f"loss_scaling_{kind}", scaling[kind], "int32") for kind in ("incr_count", "decr_count")]
    rules = [
        scaling[key] for key in ("incr_every_n_steps", "decr_every_n_nan_or_inf", "incr_ratio", "decr_ratio")
    ]
    for i, gradients in enumerate(by_type.values()):
        stays = i > 0 or not scaling["use_dynamic_loss_scaling"]
        update_loss_scaling(gradients, overflowed, scale, *counts, *rules, stop_update=stays)
    optimizer._set_auxiliary_var("found_inf", overflowed)
    return pairs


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
