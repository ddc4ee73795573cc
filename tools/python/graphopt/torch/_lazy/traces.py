"""Lets a block's Python not run while Dynamo's guards say that it would do the same as before.

Like blocks share one trace. Dynamo never sees a lazy tensor, but a plain one of the same type with no memory.
"""

import functools
import math
from collections import Counter
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphopt._core.reports import FitReport
from graphopt.torch._compat import autograd, dispatch, dynamo, modules
from graphopt.torch._compat.settings import current_settings
from graphopt.torch._lazy.draws import States
from graphopt.torch._lazy.edges import Materialized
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
_OWN_ATTRIBUTES = 2  # of a lazy tensor. A stand-in would lack any that the script has set.
_PLAIN = (Tensor, nn.Parameter, LazyTensor)


class Traces:
    """Of one model."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._seconds_lost = 0.0  # by recording, in steps whose kernels took less
        self._functions: dict[tuple[type, bool], Any] = {}
        self.obstacles: dict[type, str] = {}  # why the blocks of a class are recorded op by op
        self.calls = Counter[type]()  # that a trace has stood for

    def note_gradients_of_gradients(self) -> None:
        """For those a traced block runs twice, and its arguments must not change."""
        self._seconds_lost = -math.inf

    def note_step(self, op_count: int, kernel_seconds: float) -> None:
        """Both times are modelled, so every run of a script starts tracing at the same step."""
        if (seconds := op_count * _SECONDS_TO_RECORD) > kernel_seconds:
            self._seconds_lost += seconds

    def are_wanted(self) -> bool:
        """A trace may sum an argument's gradients in another order."""
        return self._planner.compiles or (self._planner.may_round and self._seconds_lost >= _SECONDS_TO_TRACE)

    def call(self, step: Step, module: nn.Module, scope: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Raises `CannotRepeat` if it has had no effect, and the module is to be called as it is."""
        kind = type(module)
        if kind in self.obstacles or not _is_plain_call(step) or modules.has_hooks(module):
            raise CannotRepeat
        with step.graph.lock, dispatch.without_mode(RecordingMode):
            call = _Call(step, scope)
            args, kwargs = call.with_stand_ins(args), call.with_stand_ins(kwargs)
            # Dynamo has no guard on whether a tensor is a leaf.
            if (key := (kind, call.has_trained_leaf)) not in self._functions:
                self._functions[key] = dynamo.guarded_call(_backend)
            token = _current_call.set(call)
            try:
                returned = call.with_originals(self._functions[key](module, args, kwargs))
            except (CannotRepeat, CannotDefer, dynamo.CannotTrace) as error:
                self.obstacles[kind] = str(error) or "it reads a tensor that is not a plain one"
                for generator, state in call.states.items():
                    generator.set_state(state)
                raise CannotRepeat from None
            finally:
                _current_call.reset(token)
        self.calls[kind] += 1
        step.recorder.run_ahead()
        return returned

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
            reason = "the model has streamed weights, or no repeated blocks without hooks"
        elif self._seconds_lost < 0:
            reason = "the script takes gradients of gradients"
        else:
            reason = "tracing its blocks would not have been faster so far"
        report = replace(
            report, notes=[*report.notes, *(notes or [f"each step is recorded op by op: {reason}"])]
        )
        if not self.calls:
            return report
        return replace(report, verdict="rounding", assumes=[*report.assumes, _GUARDS_ASSUMED])


class _Call:
    """Of a block. Dynamo gets stand-ins for its lazy tensors."""

    def __init__(self, step: Step, scope: str) -> None:
        self.step, self.scope, self.has_trained_leaf = step, scope, False
        self.originals: dict[int, Tensor] = {}  # by the ids of their stand-ins
        self.states: States = {}  # of the generators, from before its draws
        self._stand_ins: dict[int, Tensor] = {}

    def with_stand_ins(self, item: Any) -> Any:
        kind = type(item)
        if kind is tuple or kind is list:
            return kind(map(self.with_stand_ins, item))
        if kind is dict:
            return {key: self.with_stand_ins(each) for key, each in item.items()}
        if kind is Tensor or kind is LazyTensor:
            self.has_trained_leaf |= item.requires_grad and item.is_leaf
        if kind is not LazyTensor:
            return item
        if item.lazy_storage.owner is not self.step or len(vars(item)) > _OWN_ATTRIBUTES:
            raise CannotRepeat
        layout = item.shape, item.stride(), item.dtype, item.device
        found = _stand_in(len(self._stand_ins), layout, item.requires_grad, item.is_leaf)
        found = self._stand_ins.setdefault(id(item), found)
        self.originals[id(found)] = item
        return found

    def with_originals(self, item: Any) -> Any:
        """Any other container may hide a stand-in, or be a copy of one of the caller's."""
        if type(item) is tuple:
            return tuple(map(self.with_originals, item))
        if not isinstance(item, Tensor | int | float | str | None):
            raise CannotRepeat(f"it returns a {type(item).__name__}, and not a tensor or a tuple")
        return self.originals.get(id(item), item)


_current_call = ContextVar[_Call]("call")


def _backend(module: fx.GraphModule) -> Any:
    return functools.partial(_append, module, {})


def _append(module: fx.GraphModule, segments: dict[Any, Segment], *given: Any) -> list[Any]:
    call = _current_call.get()
    graph, arguments = call.step.graph, [call.originals.get(id(each), each) for each in given]
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not all(type(each) in _PLAIN and not each.is_inference() for each in tensors):
        raise CannotDefer
    values = list(map(graph.value_of, tensors))
    metas = iter(values)
    kinds = tuple(
        (next(metas).meta, each.requires_grad) if isinstance(each, Tensor) else each for each in arguments
    )
    device = graph.budget.device
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    if (segment := segments.get(key := (kinds, current_settings(), autocast))) is None:
        if len(segments) == _MOST_SEGMENTS:
            segments.clear()
        described = [Argument(*each) if type(each) is tuple else each for each in kinds]
        segment = segments[key] = Segment(module, described, device)
    call.states = segment.generator_states() if segment.draws else {}
    return segment.call(call.step, call.scope, tensors, values, call.states)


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
def _stand_in(_position: int, layout: tuple[Any, ...], requires_grad: bool, is_leaf: bool) -> Tensor:
    tensor = dynamo.without_memory(*layout)
    if is_leaf:
        return tensor.requires_grad_(requires_grad)
    return Materialized.apply([tensor], torch.empty(0, requires_grad=True))
