"""Training a saved program with Paddle's own executor."""

import os
import pickle
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray
from paddle.base.data_feeder import convert_dtype
from paddle.pir import Value

from graphopt._core.executable import GraphoptError, GraphoptWarning, StrPath, listing
from graphopt._core.profiles import write_profile
from graphopt._core.ranks import COUNTER, TIMEOUT
from graphopt.paddle._files.metadata import by_automatic_name, match_structured_names, read_metadata
from graphopt.paddle._files.programs import (
    OPTIMIZER_FILE,
    PARAMETER_FILE,
    Arrays,
    is_export,
    parse_program,
    prefix_of,
    read_bytes,
    read_state,
    write_export,
)
from graphopt.paddle._modes import flag, static_mode
from graphopt.paddle._run.overflow import LOSS_SCALE, skip_updates_on_overflow
from graphopt.paddle._run.profiling import measure_ops
from graphopt.paddle._run.ranks import join

ADDED_STATE_PREFIX = "graphopt."
ADDED_RATE = "graphopt.learning_rate"
FILE_ORDER_FLAG = "FLAGS_enable_pir_in_executor_trace_run"


class TrainingProgram:
    """A program together with its parameters and optimizer state. Make one with `load`."""

    def __init__(
        self, path: StrPath, state: Mapping[str, ArrayLike], place: Any = None, timeout: float = TIMEOUT
    ) -> None:
        self._content = read_bytes(path)
        self.program = parse_program(self._content, os.fspath(path))
        self._metadata = read_metadata(self._content)
        self.export: str | None = None
        """The prefix of the inference export that the weights came from, if they did."""
        self.scope = paddle.static.Scope()
        self.keeps_file_order = True
        """Runs ops on one thread in the order that graphopt planned, which its predicted peak assumes."""
        self._executor = paddle.static.Executor(place)
        self._place = self._executor.place

        ops = self.program.global_block().ops
        if isinstance(self._place, paddle.CPUPlace) and any(_needs_device(op) for op in ops):
            raise GraphoptError(
                f"{path}: it offloads from a GPU; to run it on a CPU, use offload{{target=cpu}}"
            )
        inputs = [op.result(0) for op in ops if op.name() in ("builtin.parameter", "pd_op.data")]
        self._state = {value.name: value for value in inputs if value.persistable}
        self._fed = {
            value.name: value for value in inputs if not value.persistable and not _is_parameter(value)
        }
        self._fetched = [op.attrs()["name"] for op in ops if op.name() == "pd_op.fetch"]

        missing = [
            name for name in self._state if name not in state and not name.startswith(ADDED_STATE_PREFIX)
        ]
        if missing:
            raise GraphoptError(
                f"{path}: the state has no value for {missing[0]!r} ({len(missing)} missing in all)"
            )
        for value in filter(_is_parameter, inputs):
            self.scope.var(value.name).get_tensor()  # an RNN's dropout state has no value, but must exist
        for name, value in self._state.items():
            self._set(name, state[name] if name in state else np.zeros(value.shape))
        self._why_rate_is_needed = self._sign_of_scheduler()
        self._ranks = join(self.program, self._state, timeout)
        if LOSS_SCALE in self._state:
            skip_updates_on_overflow(self.program, self._ranks.ring if self._ranks else None)
        if self._ranks:
            self._ranks.require_agreement(
                "the number of steps taken so far", int(np.sum(state.get(COUNTER, 0)))
            )
            for name, value in self._state.items():
                if _is_parameter(value) and not value.stop_gradient:
                    self._set(name, self._ranks.share(self._array(name)))

    def step(self, feed: Mapping[str, ArrayLike] | None = None, /, **more: ArrayLike) -> Arrays:
        """Train on one batch, given by input name. Returns what the program fetches, such as "loss"."""
        if self._why_rate_is_needed:
            raise GraphoptError(
                f"{self._why_rate_is_needed}, and a program holds no scheduler; "
                "call set_learning_rate(scheduler()) before each step"
            )
        return self._run(self._batch({**(feed or {}), **more}))

    def _run(self, arrays: Arrays) -> Arrays:
        run = partial(
            self._executor.run, self.program, feed=dict(arrays), fetch_list=self._fetched, scope=self.scope
        )
        with static_mode(), flag(FILE_ORDER_FLAG, self.keeps_file_order):
            results = self._ranks.in_time(run) if self._ranks else run()
        return dict(zip(self._fetched, results, strict=True))

    @property
    def fed(self) -> list[str]:
        """The names of the inputs that `step` takes."""
        return list(self._fed)

    def set_learning_rate(self, rate: float) -> None:
        """A scheduler lives outside the program: pass its rate on before each step."""
        if ADDED_RATE in self._state:
            self._set(ADDED_RATE, [rate])
            self._set(f"{ADDED_RATE}_is_set", [1])
            return
        names = self._rates()
        if len(names) != 1:
            raise GraphoptError(f"expected the program to have one learning rate, but it has {names}")
        self._set(names[0], np.full(self._state[names[0]].shape, rate))
        self._why_rate_is_needed = None

    def _rates(self) -> list[str]:
        of_layer = set(self._metadata.get("structured_names", {}).values())
        return [name for name in self._state if name.startswith("learning_rate") and name not in of_layer]

    def _sign_of_scheduler(self) -> str | None:
        if "scheduler" in self._metadata:
            kind = self._metadata["scheduler"]
            return f"the optimizer that was saved took its rate from {kind}" if kind else None
        for name in self._rates() if ADDED_RATE not in self._state else ():
            # In static mode Paddle makes a scheduler's rate a parameter, and a constant one data.
            if _is_parameter(self._state[name]) and self._state[name].stop_gradient:
                return f"{name!r} is the rate of a scheduler"
            if not self._array(name).any():
                return f"{name!r} is 0, as at the start of a warm-up"
        return None

    def state(self) -> Arrays:
        """A copy of every parameter, buffer and optimizer tensor, by name."""
        return {name: self._array(name) for name in self._state}

    def save_state(self, prefix: StrPath) -> None:
        """Write PREFIX.pdparams and PREFIX.pdopt, from which `load` resumes."""
        files: dict[str, Arrays] = {PARAMETER_FILE: {}, OPTIMIZER_FILE: {}}
        for name, array in self.state().items():
            files[PARAMETER_FILE if _is_parameter(self._state[name]) else OPTIMIZER_FILE][name] = array
        Path(prefix).parent.mkdir(parents=True, exist_ok=True)
        # Both are written before either is replaced, so a failure leaves the older pair whole.
        for suffix, arrays in files.items():
            with open(f"{os.fspath(prefix)}{suffix}.tmp", "wb") as file:
                pickle.dump(arrays, file, protocol=4)
        for suffix in files:
            os.replace(f"{os.fspath(prefix)}{suffix}.tmp", f"{os.fspath(prefix)}{suffix}")

    def save_inputs(self, path: StrPath, feed: Mapping[str, ArrayLike]) -> None:
        """Write all that a step on this batch starts from, as safetensors for `graphopt run --inputs`."""
        from safetensors.numpy import save_file

        save_file(
            {name: np.array(array, order="C") for name, array in (self.state() | self._batch(feed)).items()},
            os.fspath(path),
        )

    def save_export(self, prefix: StrPath, like: StrPath | None = None) -> None:
        """Write an inference export with the trained weights, for Paddle's predictor or `paddle.jit.load`.

        Its program is that of the export `like`, by default the one that `load` took the weights from.
        """
        original = self.export if like is None else prefix_of(like)
        if original is None:
            raise GraphoptError("the weights did not come from an inference export; name one with like=")
        if any(name.endswith("@GRAD") for name in self._fetched):
            warnings.warn("the step updates no weight; add the pass optimizer", GraphoptWarning, stacklevel=2)
        target = os.fspath(prefix).removesuffix(".json")
        if target.endswith(os.sep) or os.path.isdir(target):
            target = os.path.join(target, os.path.basename(original))
        write_export(target, original, {name: self.scope.find_var(name).get_tensor() for name in self._state})

    def write_profile(
        self, path: StrPath, feed: Mapping[str, ArrayLike] | None = None, /, **more: ArrayLike
    ) -> None:
        """Measure each op's time and scratch on this batch, for `--profile`. It trains nothing."""
        batch = self._batch({**(feed or {}), **more})
        dims = {
            f"{name}.{axis}": batch[name].shape[axis]
            for name, value in self._fed.items()
            for axis, size in enumerate(value.shape)
            if size == -1
        }
        ops = listing(self._content.decode("utf-8-sig"), dims)
        state, generators, order = self.state(), paddle.get_rng_state(), self.keeps_file_order
        self.keeps_file_order = True
        try:
            write_profile(path, ops, measure_ops(lambda: self._run(batch), ops, self._place))
        finally:
            self.keeps_file_order = order
            paddle.set_rng_state(generators)
            for name, array in state.items():
                self._set(name, array)

    def _batch(self, given: Mapping[str, ArrayLike]) -> Arrays:
        if given.keys() != self._fed.keys():
            raise GraphoptError(f"the program is fed {sorted(self._fed)}, not {sorted(given)}")
        return {name: _conform(array, self._fed[name]) for name, array in given.items()}

    def copy_to(self, layer: paddle.nn.Layer) -> None:
        """Put the trained parameters and buffers into the layer that was saved, or one built like it.

        They are matched by their keys in `state_dict`. If any does not match, none is copied.
        """
        if "structured_names" in self._metadata:
            pairs = match_structured_names(layer, self._metadata["structured_names"], self._state)
        else:
            pairs = self._match_automatic_names(layer)
        keys = {id(tensor): key for key, tensor in (*layer.named_parameters(), *layer.named_buffers())}
        for name, tensor in pairs:
            types = [f"{each.dtype.name.lower()}{list(each.shape)}" for each in (tensor, self._state[name])]
            if types[0] != types[1]:
                raise GraphoptError(f"{keys[id(tensor)]!r} is {types[0]}, but was saved as {types[1]}")
        for name, tensor in pairs:
            tensor.set_value(self._array(name))

    def _match_automatic_names(self, layer: paddle.nn.Layer) -> list[tuple[str, paddle.Tensor]]:
        """Such names count the layers that a process has built, so a shift shows as one without a match."""
        tensors, parameters = by_automatic_name(layer), {id(tensor) for tensor in layer.parameters()}
        strays = [
            name
            for name, tensor in tensors.items()
            if id(tensor) in parameters and tensor._is_initialized() and name not in self._state
        ]
        strays += [
            name
            for name, value in self._state.items()
            if _is_parameter(value) and not value.stop_gradient and name not in tensors
        ]
        if strays:
            raise GraphoptError(
                f"only one of the layer and the program has {strays[0]!r}. The file holds only Paddle's "
                "automatic names, so build the layer first, or under paddle.utils.unique_name.guard(), "
                "as when it was saved; or take the arrays from state()"
            )
        return [(name, tensor) for name, tensor in tensors.items() if name in self._state]

    def _array(self, name: str) -> NDArray[Any]:
        return np.array(self.scope.find_var(name).get_tensor())

    def _set(self, name: str, array: ArrayLike) -> None:
        self.scope.var(name).get_tensor().set(_conform(array, self._state[name]), self._place)


def load(
    path: StrPath, state: StrPath | Mapping[str, ArrayLike], *, place: Any = None, timeout: float = TIMEOUT
) -> TrainingProgram:
    """Load a program, rewritten or not, ready to train.

    `state` is the prefix that was given to `save`, `save_state` or `paddle.jit.save`, or arrays by name.
    State that a pass added starts at zero unless it is there too. Every rank loads a program from
    `dgc{nranks=N}`, and gets rank 0's trainable parameters. `timeout` is how many seconds a rank waits for a
    step with the others.
    """
    if isinstance(state, Mapping):
        return TrainingProgram(path, state, place, timeout)
    trainer = TrainingProgram(path, read_state(state), place, timeout)
    trainer.export = os.path.abspath(prefix_of(state)) if is_export(state) else None
    return trainer


def _is_parameter(value: Value) -> bool:
    return bool(value.get_defining_op().name() == "builtin.parameter")


def _needs_device(op: paddle.pir.Operation) -> bool:
    return bool(op.name() == "pd_op.memcpy" and op.attrs()["dst_place_type"] != 0)


def _conform(array: ArrayLike, value: Value) -> NDArray[Any]:
    """Converts an array to the type of `value`. Paddle would accept a wrong shape, and fail much later."""
    dtype = np.dtype(convert_dtype(value.dtype))
    result = np.asarray(array)
    if value.dtype == paddle.bfloat16 and result.dtype != dtype:  # NumPy holds bfloat16 as uint16
        result = paddle.base.data_feeder.convert_float_to_uint16(result.astype("float32"))
    if result.size == 1 and value.shape in ([], [1]):
        result = result.reshape(value.shape)
    fits = result.ndim == len(value.shape) and all(
        want in (-1, have) for want, have in zip(value.shape, result.shape, strict=True)
    )
    if not fits:
        raise GraphoptError(
            f"{value.name!r} has shape {list(result.shape)}, but the program expects {value.shape}"
        )
    converted = result.astype(dtype, copy=False)
    if dtype.kind in "biu" and result.dtype != dtype and not np.array_equal(converted, result):
        raise GraphoptError(f"{value.name!r} has values that {dtype} cannot hold")
    return converted
