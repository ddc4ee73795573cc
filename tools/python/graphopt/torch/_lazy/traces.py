"""Lets a block's Python not run while Dynamo's guards say that it would do the same as before.

Like blocks share one trace. Dynamo never sees a lazy tensor, but a plain one of the same type with no memory.
"""

import functools
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphopt._core.reports import FitReport
from graphopt.torch._compat import autograd, dispatch, dynamo, modules
from graphopt.torch._compat.settings import current_settings
from graphopt.torch._compat.tensors import tree_map_only
from graphopt.torch._lazy.graph import CannotDefer
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.segments import Argument, Segment
from graphopt.torch._lazy.step import RecordingMode, Step
from graphopt.torch._lazy.subgraphs import CannotRepeat
from graphopt.torch._lazy.tensor import LazyTensor

_MOST_SEGMENTS = 256  # of one trace, for other lengths
_SECONDS_TO_RECORD = 4e-5  # one op
_SECONDS_TO_TRACE = 2  # and to plan anew
_GUARDS_ASSUMED = "a traced block would do the same as before for as long as Dynamo's guards hold"
_PLAIN = (Tensor, nn.Parameter, LazyTensor)


class Traces:
    """Of one model."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._seconds_lost = 0.0  # by recording, in steps whose kernels took less
        self._functions: dict[type, Any] = {}
        self.obstacles: dict[type, str] = {}  # why the blocks of a class are recorded op by op
        self.calls = Counter[type]()  # that a trace has stood for
        self._call: tuple[Step, str, dict[int, Tensor]] | None = None  # with its tensors, by their stand-ins

    def note_step(self, op_count: int, kernel_seconds: float) -> None:
        """Both times are modelled, so every run of a script starts tracing at the same step."""
        if (seconds := op_count * _SECONDS_TO_RECORD) > kernel_seconds:
            self._seconds_lost += seconds

    def are_wanted(self) -> bool:
        """A trace may sum an argument's gradients in another order."""
        return self._planner.compiles or (self._planner.may_round and self._seconds_lost >= _SECONDS_TO_TRACE)

    def call(self, step: Step, module: nn.Module, scope: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Raises `CannotRepeat` before it has had any effect."""
        kind = type(module)
        if kind in self.obstacles or not _is_plain_call(step) or modules.has_hooks(module):
            raise CannotRepeat
        if kind not in self._functions:
            self._functions[kind] = dynamo.guarded_call(self._backend)
        originals: dict[int, Tensor] = {}
        stand_ins: dict[int, Tensor] = {}

        def stand_in(tensor: LazyTensor) -> Tensor:
            if tensor.lazy_storage.owner is not step:
                raise CannotRepeat
            kind = (
                len(stand_ins),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                tensor.device,
                tensor.requires_grad,
            )
            found = stand_ins.setdefault(id(tensor), _stand_in(*kind))
            originals[id(found)] = tensor
            return found

        with step.graph.lock, dispatch.without_mode(RecordingMode):
            args, kwargs = tree_map_only(LazyTensor, stand_in, (args, kwargs))
            self._call = step, scope, originals
            try:
                returned = self._functions[kind](module, args, kwargs)
            except (CannotRepeat, CannotDefer, dynamo.CannotTrace) as error:
                self.obstacles[kind] = str(error) or "it reads a tensor that is not a plain one"
                raise CannotRepeat from None
            finally:
                self._call = None
        self.calls[kind] += 1
        step.recorder.run_ahead()
        return (
            returned
            if type(returned) is LazyTensor
            else tree_map_only(Tensor, lambda each: originals.get(id(each), each), returned)
        )

    def described(self, report: FitReport) -> FitReport:
        """With the route that each kind of block takes now, and why."""
        notes = [
            f"{kind.__name__} is recorded op by op: {self.obstacles[kind]}"
            if kind in self.obstacles
            else f"{kind.__name__} is traced by Dynamo, so its Python does not run while the guards hold"
            for kind in dict.fromkeys([*self.calls, *self.obstacles])
        ]
        if not self._planner.may_round:
            reason = "exact=True rules out tracing"
        elif self.are_wanted():
            reason = "the model has no repeated blocks without hooks"
        else:
            reason = "so far that has cost less than tracing would"
        report = replace(
            report, notes=[*report.notes, *(notes or [f"each step is recorded op by op: {reason}"])]
        )
        if not self.calls:
            return report
        return replace(report, verdict="rounding", assumes=[*report.assumes, _GUARDS_ASSUMED])

    def _backend(self, module: fx.GraphModule) -> Any:
        return functools.partial(self._append, module, {})

    def _append(self, module: fx.GraphModule, segments: dict[Any, Segment], *given: Any) -> list[Any]:
        assert self._call is not None
        step, scope, originals = self._call
        arguments = [originals.get(id(each), each) for each in given]
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if not all(type(each) in _PLAIN and not each.is_inference() for each in tensors):
            raise CannotDefer
        values = list(map(step.graph.value_of, tensors))
        metas = iter(values)
        kinds = tuple(
            (next(metas).meta, each.requires_grad) if isinstance(each, Tensor) else each for each in arguments
        )
        device = step.graph.budget.device
        key = (
            kinds,
            current_settings(),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
        if key not in segments:
            if len(segments) == _MOST_SEGMENTS:
                segments.clear()
            segments[key] = Segment(
                module, [Argument(*each) if type(each) is tuple else each for each in kinds], device
            )
        return segments[key].call(step, scope, tensors, values)


def _is_plain_call(step: Step) -> bool:
    """Of the forward pass, with nothing that would look at single ops or at what they save."""
    recorder, graph = step.recorder, step.graph
    return (
        graph.computes
        and step.is_open
        and step.syncs.batch is None
        and not (
            recorder.is_eager or recorder.observers or autograd.is_in_backward() or torch.is_anomaly_enabled()
        )
        and autograd.saved_tensor_hooks() is None
        and dispatch.mode_count() == 1
        and graph.is_on_own_streams()
    )


@functools.lru_cache(maxsize=1024)
def _stand_in(
    _position: int, shape: Any, stride: Any, dtype: Any, device: Any, requires_grad: bool
) -> Tensor:
    return dynamo.without_memory(shape, stride, dtype, device).requires_grad_(requires_grad)
