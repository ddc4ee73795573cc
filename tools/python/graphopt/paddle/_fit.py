"""`fit` and `report`: one line that keeps every step of a layer within a budget."""

import functools
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import paddle

from graphopt._core.budgets import Budget, fit_options, free_host_memory
from graphopt._core.cache import say
from graphopt._core.executable import GraphoptError, GraphoptWarning
from graphopt._core.reports import FitReport
from graphopt.paddle._planning import Plan, Step
from graphopt.paddle._trace.calls import Call, Trace
from graphopt.paddle._trace.nests import leaves_of

_Layer = TypeVar("_Layer", bound=paddle.nn.Layer)
_Item = TypeVar("_Item")

_MOST_STEPS = 32  # that are remembered
_MANY_PLANS = 10
_EAGER_MARGIN = 2  # eager mode holds more than a program does: locals, and operands that no gradient reads


def fit(
    layer: _Layer,
    budget: int | float | str | None = None,
    *,
    exact: bool = False,
    host_memory: int | float | str | None = None,
    profile: bool = False,
    flags: Sequence[str] = (),
    quiet: bool = False,
) -> _Layer:
    """Keeps the forward and backward pass of each call within `budget`. Works in place, and returns `layer`.

    The arguments are those of `graphopt.torch.fit`. With `profile`, each new shape of batch is first run
    a few times to measure its kernels' time and scratch.
    """
    if not isinstance(layer, paddle.nn.Layer):
        advice = "; give it the model's `network`" if isinstance(layer, paddle.Model) else ""
        raise GraphoptError(f"fit takes a paddle.nn.Layer, not a {type(layer).__name__}{advice}")
    inner = layer._layers if isinstance(layer, paddle.DataParallel) else layer
    fitted = _Fitted(Budget.parse(budget), fit_options(exact, host_memory), profile, flags, quiet)
    for key, hook in list(inner._forward_pre_hooks.items()):
        if isinstance(hook, _Fitted):
            del inner._forward_pre_hooks[key]
    inner.register_forward_pre_hook(fitted)
    return layer


def report(layer: paddle.nn.Layer) -> FitReport:
    """What `fit` did to the layer's largest step so far."""
    hooks = (hook for part in layer.sublayers(include_self=True) for hook in part._forward_pre_hooks.values())
    reports = [hook.report for hook in hooks if isinstance(hook, _Fitted)]
    if not reports:
        raise GraphoptError(
            "graphopt.paddle.fit has not been called on this layer; a copy of a fitted one is not fitted"
        )
    if (found := next(filter(None, reports), None)) is None:
        raise GraphoptError("the layer has not been called with gradients since graphopt.paddle.fit")
    return found


def _free_memory() -> int:
    if not paddle.get_device().startswith("gpu"):
        return free_host_memory(paddle.get_device())
    cuda = paddle.device.cuda
    return int(cuda.get_device_properties().total_memory - cuda.memory_allocated())


def _trace(layer: paddle.nn.Layer, call: Call) -> Trace:
    try:
        return call.trace(layer.forward)
    except GraphoptError:
        raise
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise GraphoptError(
            f"{type(layer).__name__}.forward cannot be traced: {reason}. If that is for set_value(), "
            "a PyLayer or a tensor's hook, call fit on the sublayers that have none"
        ) from error


def _remember(recent: dict[str, _Item], key: str, item: _Item) -> None:
    """The least recently used makes room."""
    recent.pop(key, None)
    recent[key] = item
    if len(recent) > _MOST_STEPS:
        del recent[next(iter(recent))]


class _Pending:
    """A call that awaits its backward pass. It lives as long as the call's autograd graph."""


class _Fitted:
    """A hook that replaces `forward` for one call at a time, as `paddle.jit.save` needs the layer's own."""

    # With no __dict__, its state is no part of the layer's outline.
    __slots__ = (
        "_budget",
        "_eager_peaks",
        "_flags",
        "_follows_data",
        "_most_pending",
        "_options",
        "_pending",
        "_plans_made",
        "_profiles",
        "_quiet",
        "_steps",
        "_traces",
        "report",
    )

    def __init__(
        self, budget: Budget, options: str, profiles: bool, flags: Sequence[str], quiet: bool
    ) -> None:
        self._budget, self._options, self._profiles = budget, options, profiles
        self._flags, self._quiet = flags, quiet
        self._traces: dict[str, Trace] = {}  # by the call's key
        self._steps: dict[str, Step] = {}  # by the trace's text
        self._follows_data = False  # so one call's peak says nothing of the next
        self._eager_peaks: dict[str, int] = {}  # by the call's signature
        self._pending: weakref.WeakSet[_Pending] = weakref.WeakSet()
        self._most_pending = 1
        self._plans_made = 0
        self.report: FitReport | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a hook that does nothing, and needs no graphopt."""
        return functools.partial, (paddle.nn.Layer._build_once,)

    def __call__(self, layer: paddle.nn.Layer, _inputs: Any) -> None:
        if not paddle.in_dynamic_mode() or not paddle.is_grad_enabled():
            return
        own = vars(layer).get("forward")

        def forward(*args: Any, **kwargs: Any) -> Any:
            del vars(layer)["forward"]
            vars(layer).update({"forward": own} if own else {})
            return self._run(layer, args, kwargs)

        vars(layer)["forward"] = forward

    def _run(self, layer: paddle.nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not paddle.in_dynamic_mode():
            return layer.forward(*args, **kwargs)
        call = Call(layer, args, kwargs)
        if not call.differentiates:
            return layer.forward(*args, **kwargs)
        self._most_pending = max(self._most_pending, len(self._pending) + 1)
        is_known = call.signature in self._eager_peaks and not self._follows_data
        trace = None if is_known else self._trace_of(layer, call)
        peak = self._eager_peaks[call.signature]
        # If the trace has changed the layer, the layer's Python must not run a second time.
        if _EAGER_MARGIN * peak <= self._limit() and (trace is None or trace.can_be_reused):
            self._note(peak, self._limit(), None)
            return self._await_backward(layer.forward(*args, **kwargs))
        trace = trace or self._trace_of(layer, call)
        step, limit = self._steps[trace.text], self._limit()
        plan = step.plan
        if plan is None or not self._serves(plan, limit):
            plan = self._plan(layer, call, trace, limit)
        self._note(step.eager_peak, limit, plan)
        return self._await_backward(call.run(plan.pair, trace))

    def _limit(self) -> int:
        """Calls that await one backward pass get equal parts. Free memory leaves out the earlier ones."""
        calls = self._most_pending
        whole = self._budget.in_bytes(max(self._eager_peaks.values()) * calls, _free_memory)
        return whole // (calls - len(self._pending) if self._budget.is_free_memory() else calls)

    def _serves(self, plan: Plan, limit: int) -> bool:
        if self._budget.is_free_memory():  # which varies a little, and must hold the plan's allowance too
            allowance: int = plan.report["passes"][0]["counts"]["allowance_bytes"]
            return plan.peak + allowance * 3 // 4 <= limit
        return plan.peak <= limit or self._budget.share == 0

    def _trace_of(self, layer: paddle.nn.Layer, call: Call) -> Trace:
        """Its step is then in `_steps`."""
        key = call.key()
        trace = self._traces.get(key) or _trace(layer, call)
        if trace.can_be_reused:
            _remember(self._traces, key, trace)
        self._follows_data |= trace.follows_data
        step = self._steps.get(trace.text) or Step(trace.text, self._flags, self._quiet)
        _remember(self._steps, trace.text, step)
        self._eager_peaks[call.signature] = max(step.eager_peak, self._eager_peaks.get(call.signature, 0))
        return trace

    def _plan(self, layer: paddle.nn.Layer, call: Call, trace: Trace, limit: int) -> Plan:
        self._plans_made += 1
        if self._plans_made == _MANY_PLANS:
            warnings.warn(
                f"{type(layer).__name__} has been planned {_MANY_PLANS} times: every new shape, "
                "NumPy array, plain argument or item() needs a plan, as does a change to the layer; "
                "pad batches, and keep numbers in tensors",
                GraphoptWarning,
                stacklevel=6,
            )
        step = self._steps[trace.text]
        if self._profiles:
            step.measure(call, trace, self._budget, limit, self._options)
        return step.fit(layer, trace, self._budget, limit, self._options)

    def _note(self, eager_peak: int, limit: int, plan: Plan | None) -> None:
        if self.report is not None and eager_peak < self.report.peak_before:
            return
        entry = plan.report["passes"][0] if plan else {}
        is_first = self.report is None
        self.report = FitReport(
            eager_peak,
            plan.peak if plan else eager_peak,
            limit or (plan.peak if plan else 0),
            entry["seconds"] / plan.report["before"]["seconds"] - 1 if plan else 0.0,
            (entry.get("proof") or {}).get("verdict", "unchanged"),
            False,
            self._plans_made,
            [*entry.get("notes", []), *entry.get("warnings", [])],
            plan.report if plan else None,
            plan,
        )
        if is_first and not self._quiet and os.environ.get("PADDLE_TRAINER_ID", "0") == "0":
            say(self.report.line())

    def _await_backward(self, results: Any) -> Any:
        pending = _Pending()
        self._pending.add(pending)
        for leaf in leaves_of(results):
            if isinstance(leaf, paddle.Tensor) and not leaf.stop_gradient and not leaf.is_leaf:
                leaf.register_hook(lambda _: self._pending.discard(pending))
        return results
