"""Holds a fitted run of a script to its run in eager mode."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

import graphopt.torch
from training_scripts.outcomes import Outcome, difference, without_numbers
from training_scripts.running import ENDING, Run, run_script
from training_scripts.script import Script
from training_scripts.toolkit import IS_ORDINARY, UNLESS_WARNED

SLACK = 12 * 2**10  # for scalars and two of the generator's states. One activation takes 16 or 64 KiB
BF16_SCRATCH = 70 * 2**10  # oneDNN's buffers for a product, which hardly grow with its size
SHARE_ERROR = 1.1  # a share is of a counted peak, which is not quite the measured one

Fit = Callable[..., nn.Module]


def _where(script: Script, position: int) -> str:
    return f"`{(script.actions + ENDING)[position].code.splitlines()[-1].strip():.70}` (action {position})"


def _with_other_last_bits(model: nn.Module) -> nn.Module:
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.mul_(1 + 2e-7 * torch.randn(parameter.shape, generator=generator))
    return model


def _wrong_results(script: Script, eager: Run, fitted: Run) -> Iterator[tuple[str, str]]:
    rounded = functools.cache(lambda: run_script(script, _with_other_last_bits).witness.seen)

    def magnifies_rounding(position: int, label: str) -> bool:
        """As a script whose training diverges does. Such a value has nothing to be held to."""
        found, expected = (seen[position].get(label, []) for seen in (rounded(), eager.witness.seen))
        return difference(found, expected, 0.2) is not None

    for position, expected in enumerate(eager.witness.seen[: fitted.refused_at]):
        where, found = _where(script, position), fitted.witness.seen[position]
        raised, due = fitted.raised.get(position), eager.raised.get(position)
        if raised and not (due and issubclass(raised.kind, due.kind)):
            yield f"raises {without_numbers(str(raised)):.60}", f"{where} raises {raised!s:.160}"
        elif due and not raised:
            yield "does not raise", f"{where} does not raise {due!s:.160}"
        for label in expected | found:
            if label.endswith(UNLESS_WARNED) and fitted.warning:
                continue
            if label.endswith(IS_ORDINARY) and not all(found.get(label, [])):
                yield "lazy tensor", f"{label.removesuffix(IS_ORDINARY)}is no ordinary tensor, at {where}"
            elif text := difference(found.get(label, []), expected.get(label, []), 0 if script.exact else 1):
                if not script.exact and magnifies_rounding(position, label):
                    continue
                yield "value", f"{label} {text}, at {where}"
    if len(fitted.ignored) > len(eager.ignored):
        yield "ignored exception", f"Python ignored {fitted.ignored[0]:.160}"


def _marks(step: range) -> tuple[str, str]:
    return f"before {step[0]}", f"after {step[-1]}"


def _allowance(script: Script, eager: Run, step: range) -> int:
    spare = sum(eager.witness.spare.get(position, 0) for position in step)
    return eager.usage.own_share(*_marks(step)) + spare + SLACK + BF16_SCRATCH * ("autocast" in str(script))


def _metered_steps(script: Script, eager: Run, fitted: Run) -> list[range]:
    """The meter does not see other threads, and a warning may say that the budget cannot be kept.

    A share has no size to go by if a step is cut short, as the next one then holds or frees its memory.
    """
    if fitted.warning or (script.budget_kind == "percent" and (eager.raised or "abandoned" in str(script))):
        return []
    return [step for step in script.steps() if eager.witness.threaded.isdisjoint(step)]


def _wrong_memory(script: Script, eager: Run, fitted: Run, limit: float) -> Iterator[tuple[str, str]]:
    for step in _metered_steps(script, eager, fitted):
        if fitted.refused_at is not None:
            # A refusal has to come before the memory is taken, unless an op had to run to show its size.
            is_planned = not re.search(
                "not be deferred|share was known", fitted.raised[fitted.refused_at].text
            )
            step = range(step.start, min(step.stop, fitted.refused_at + is_planned))
        if step and (peak := fitted.usage.peak(*_marks(step))) > limit + (
            more := _allowance(script, eager, step)
        ):
            sizes = f"{peak >> 10} KiB of a budget of {int(limit) >> 10}, with {more >> 10} more allowed"
            yield "budget", f"the step from {_where(script, step[0])} takes {sizes}"
    if fitted.refused_at is not None or eager.witness.threaded:
        return
    for name, when in (("held", "at the end"), ("dropped", "once the script has dropped everything")):
        if fitted.usage.at(name) > eager.usage.at(name) + SLACK:
            sizes = f"{fitted.usage.at(name) >> 10} KiB are held {when}, and {eager.usage.at(name) >> 10}"
            yield "leak", f"{sizes} in eager mode"


def budget_for(script: Script, eager: Run) -> tuple[int | str, float]:
    """What `fit` is given, and the bytes that this comes to."""
    peaks = [eager.usage.rise(*_marks(step)) for step in script.steps()]
    size = script.share * max(peaks, default=0)
    if script.budget_kind == "min" or not size:
        return "min", math.inf
    if script.budget_kind == "percent":
        return f"{script.share:.0%}", SHARE_ERROR * size
    if script.budget_kind == "roomy":
        size = max(size, 1.25 * min(peaks))
    size = int(2 ** (round(6 * math.log2(size)) / 6))  # few budgets, so that scripts share plans
    return size, size


def judge(script: Script, options: Mapping[str, Any] | None = None, fit: Fit = graphopt.torch.fit) -> Outcome:
    """`options` are for `fit`, and go before the script's own."""
    eager = run_script(script, lambda model: model)
    for position, raised in eager.raised.items():
        if issubclass(raised.kind, NameError):
            return Outcome("invalid", "invalid", f"in eager mode {_where(script, position)} raises {raised}")
    budget, limit = budget_for(script, eager)
    given = {"budget": budget, "exact": script.exact, "quiet": True, **(options or {})}
    if given["budget"] != budget:
        limit = given["budget"] if isinstance(given["budget"], int) else math.inf
    fitted = run_script(script, lambda model: fit(model, **given))

    findings = [*_wrong_results(script, eager, fitted), *_wrong_memory(script, eager, fitted, limit)]
    if findings:
        return Outcome("wrong", *min(findings, key=lambda finding: finding[0] == "lazy tensor"))
    if fitted.refused_at is not None:
        refusal = fitted.raised[fitted.refused_at]
        text = f"{_where(script, fitted.refused_at)} raises {refusal}"
        return Outcome("refused", without_numbers(refusal.text)[:60], text)
    steps = _metered_steps(script, eager, fitted)
    is_forced = any(
        eager.usage.peak(*_marks(step)) > limit + _allowance(script, eager, step) for step in steps
    )
    return Outcome("right", is_forced=is_forced, warning=fitted.warning and without_numbers(fitted.warning))
