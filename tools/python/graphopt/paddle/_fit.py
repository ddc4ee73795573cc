"""`fit` and `report`: one line that keeps every step of a layer within a budget."""

import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import paddle

from graphopt._core.budgets import Budget, fit_options
from graphopt._core.cache import say
from graphopt._core.executable import GraphoptError, GraphoptWarning
from graphopt._core.reports import FitReport
from graphopt.paddle._planning import Choice, Planner
from graphopt.paddle._recent import Recent
from graphopt.paddle._run.pairs import Invocation, Pair, split_pair
from graphopt.paddle._sharing import SharedBudget
from graphopt.paddle._trace.calls import Trace, run_traced
from graphopt.paddle._trace.nests import leaves_of

_Layer = TypeVar("_Layer", bound=paddle.nn.Layer)

_MANY_PLANS = 10
_ASSUMES = "the layer's Python and Paddle's functions give the same ops in a trace as in eager mode"


def fit(
    layer: _Layer,
    budget: int | float | str | None = None,
    *,
    exact: bool = False,
    host_memory: int | float | str | None = None,
    profile: bool = False,
    effort: float = 1,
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
    options = f"{fit_options(exact, host_memory)} effort={effort}"
    fitted = _Fitted(Budget.parse(budget), options, profile, flags, quiet)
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


def _is_whole_model(layer: paddle.nn.Layer) -> bool:
    """Whether no other layer is calling it. What that one allocates is not in this one's budget."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is paddle.nn.Layer.__call__.__code__:
            caller = frame.f_locals["self"]
            if caller is not layer and not isinstance(caller, paddle.DataParallel):
                return False
        frame = frame.f_back
    return True


class _Fitted:
    """A hook that replaces `forward` for one call at a time, as `paddle.jit.save` needs the layer's own."""

    # With no __dict__, its state is no part of the outline by which a loaded pair checks its layer.
    __slots__ = ("_forward_only", "_planner", "_quiet", "_shared", "report")

    def __init__(
        self, budget: Budget, options: str, profiles: bool, flags: Sequence[str], quiet: bool
    ) -> None:
        self._planner = Planner(budget, options, profiles, flags, quiet)
        self._shared, self._quiet = SharedBudget(budget, self._planner), quiet
        self._forward_only = Recent[str, Pair]()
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
            return self._call(layer, args, kwargs)

        vars(layer)["forward"] = forward

    def _call(self, layer: paddle.nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [each for each in leaves_of([args, kwargs]) if isinstance(each, paddle.Tensor)]
        if not paddle.in_dynamic_mode() or all(
            each.stop_gradient for each in (*tensors, *layer.parameters())
        ):
            return layer.forward(*args, **kwargs)
        return run_traced(layer, layer.forward, args, kwargs, functools.partial(self._run, layer))

    def _run(self, layer: paddle.nn.Layer, trace: Trace) -> list[paddle.Tensor]:
        if not trace.differentiates:
            pair = self._forward_only.get(trace.text, lambda: split_pair(trace.text, "split")[0])
            return Invocation(pair, trace.tensors).start()
        plans_before = self._planner.plans_made
        choice, outputs = self._shared.run(
            trace.text, trace.tensors, trace.copied_bytes, _is_whole_model(layer)
        )
        if plans_before < _MANY_PLANS <= self._planner.plans_made:
            warnings.warn(
                f"{type(layer).__name__} has been planned {_MANY_PLANS} times: every new path through it or "
                "NumPy array needs a plan, as does every new shape at the lowest peak; "
                "pad batches, and pass data as tensors",
                GraphoptWarning,
                stacklevel=8,
            )
        self._note(choice)
        return outputs

    def _note(self, choice: Choice) -> None:
        earlier, plan, plans_made = self.report, choice.plan, self._planner.plans_made
        if earlier is not None and choice.sized.eager_peak < earlier.peak_before:
            self.report = dataclasses.replace(earlier, plans_made=plans_made)
            return
        entry = plan.report["passes"][0] if plan.report else {}
        proof = entry.get("proof") or {}
        self.report = FitReport(
            choice.sized.eager_peak,
            choice.peak,
            self._shared.limit or choice.peak,
            plan.added_time(),
            proof.get("verdict", "unchanged"),
            False,
            plans_made,
            [*entry.get("notes", []), *entry.get("warnings", [])],
            plan.report,
            plan,
            [_ASSUMES, *proof.get("assumes", [])],
        )
        if earlier is None and not self._quiet and os.environ.get("PADDLE_TRAINER_ID", "0") == "0":
            say(self.report.line())
