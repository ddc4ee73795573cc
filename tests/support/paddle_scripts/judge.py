"""Runs a script in eager mode and fitted, and holds the second run to the first.

Eager mode adds a value's gradients up in another order, so values may always differ by rounding. Paddle's
executor frees on another thread, so a peak would depend on the machine's load. What a step holds between its
passes does not, and that is held to the budget.
"""

import gc
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.base import core

import graphopt
import graphopt.paddle
from paddle_scripts import toolkit
from training_scripts.outcomes import Outcome, difference, without_numbers
from training_scripts.script import Script

SLACK = 16 * 2**10  # for the loss, and the other small tensors that a call's line makes
PATIENCE = 5.0  # seconds, for the thread that frees


@dataclass
class Run:
    """Each of its lists and dicts goes by the position of the action."""

    seen: list[toolkit.Seen] = field(default_factory=list)
    raised: dict[int, tuple[type[BaseException], str]] = field(default_factory=dict)
    held: dict[int, int] = field(default_factory=dict)  # after a call, beyond what was held before
    refused_at: int | None = None  # the run ends with this action


def _allocated(enough: float = math.inf) -> int:
    deadline = time.monotonic() + PATIENCE
    while (
        size := core.host_memory_stat_current_value("Allocated", 0)
    ) > enough and time.monotonic() < deadline:
        time.sleep(0.001)
    return int(size)


def run_script(script: Script, fit: Callable[[nn.Layer], nn.Layer], limit: float = math.inf) -> Run:
    run, calls = Run(), {step[0] for step in script.steps()}
    for seed in (paddle.seed, random.seed, np.random.seed):
        seed(0)
    with warnings.catch_warnings(), paddle.utils.unique_name.guard(), paddle.set_grad_enabled(True):
        warnings.simplefilter("ignore")
        names = toolkit.names(run.seen, fit)
        for position, action in enumerate(script.actions):
            run.seen.append({})
            before, batch = _allocated(), names.get("x")
            try:
                exec(action.code, names)
            except Exception as error:
                run.raised[position] = type(error), " ".join(str(error).split())
                if isinstance(error, graphopt.GraphoptError) and error.status != 1:  # 1 is a failed proof
                    run.refused_at = position
                if not isinstance(error, toolkit.Failure):
                    break  # as a real script would
            if position in calls:
                if names["x"] is not batch:  # the line has made a new batch, which is the script's own memory
                    before += int(names["x"].size) * names["x"].element_size()
                run.held[position] = _allocated(before + limit) - before
        names.clear()
    gc.collect()
    return run


def _where(script: Script, position: int) -> str:
    return f"`{script.actions[position].code.splitlines()[-1].strip():.70}` (action {position})"


def _with_other_last_bits(model: nn.Layer) -> nn.Layer:
    generator = np.random.default_rng(0)
    for each in model.parameters():
        each.set_value(each.numpy() * (1 + 2e-7 * generator.standard_normal(each.shape)).astype("float32"))
    return model


def _wrong_results(script: Script, eager: Run, fitted: Run) -> Iterator[tuple[str, str]]:
    rounded: Run | None = None
    for position, expected in enumerate(eager.seen[: fitted.refused_at]):
        where, found = _where(script, position), fitted.seen[position]
        raised, due = fitted.raised.get(position), eager.raised.get(position)
        if raised and not (due and issubclass(raised[0], due[0])):
            text = f"{raised[0].__name__}: {raised[1]}"
            yield f"raises {without_numbers(text):.60}", f"{where} raises {text:.300}"
        elif due and due[0] is not toolkit.Failure:
            return  # Paddle itself fails in eager mode, so there is no result to be held to
        elif due and not raised:
            yield "does not raise", f"{where} does not raise {due[1]:.160}"
        for label in expected | found:
            if problem := difference(found.get(label, []), expected.get(label, []), 1):
                # A value that magnifies rounding, as a script that diverges has, has nothing to be held to.
                rounded = rounded or run_script(script, _with_other_last_bits)
                if not difference(rounded.seen[position].get(label, []), expected.get(label, []), 0.2):
                    yield "value", f"{label} {problem}, at {where}"


def budget_for(script: Script, eager: Run) -> tuple[int | str, float]:
    """What `fit` is given, and the bytes that this comes to, if they are known."""
    size = script.share * max(eager.held.values(), default=0) * (4 if script.budget_kind == "roomy" else 1)
    if script.budget_kind == "min" or size <= 1:
        return "min", math.inf
    if script.budget_kind == "percent":
        return f"{script.share:.0%}", math.inf
    size = int(2 ** (round(6 * math.log2(size)) / 6))  # few budgets, so that scripts share plans
    return size, size


def judge(
    script: Script,
    options: Mapping[str, Any] | None = None,
    fit: Callable[..., nn.Layer] = graphopt.paddle.fit,
) -> Outcome:
    """`options` are for `fit`, beside the script's budget."""
    eager = run_script(script, lambda model: model)
    for position, (kind, text) in eager.raised.items():
        if issubclass(kind, NameError | SyntaxError):
            return Outcome("invalid", "invalid", f"in eager mode {_where(script, position)} raises {text}")
    budget, limit = budget_for(script, eager)
    given = {"budget": budget, "exact": script.exact, "quiet": True, **(options or {})}
    limit = limit + SLACK if given["budget"] == budget else math.inf
    fitted = run_script(script, lambda model: fit(model, **given), limit)
    if finding := next(_wrong_results(script, eager, fitted), None):
        return Outcome("wrong", *finding)
    for position, size in fitted.held.items():
        if size > limit:
            return Outcome("wrong", "budget", f"{_where(script, position)} holds {size} bytes of {budget}")
    if fitted.refused_at is not None:
        text = fitted.raised[fitted.refused_at][1]
        return Outcome(
            "refused", without_numbers(text)[:60], f"{_where(script, fitted.refused_at)} raises {text}"
        )
    return Outcome("right", is_forced=any(size > limit for size in eager.held.values()))
