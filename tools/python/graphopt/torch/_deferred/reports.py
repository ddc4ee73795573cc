"""The report of a deferred step."""

from typing import TYPE_CHECKING

from graphopt._core.reports import FitReport
from graphopt.torch._deferred.budgets import Limit

if TYPE_CHECKING:
    from graphopt.torch._deferred.step import Step


def summarize(step: "Step", limit: Limit, plans_made: int) -> FitReport:
    progress, plan = step.stops.progress, step.stops.progress.plan
    details = plan.report if plan else None
    entry = details["passes"][-1] if details else {}
    return FitReport(
        step.eager_peak + step.unplanned_bytes,
        progress.peak + step.unplanned_bytes,
        limit.most,
        plan.added_time() if plan else 0.0,
        (entry.get("proof") or {}).get("verdict", "unchanged"),
        progress.is_frugal,
        plans_made,
        entry.get("notes", []),
        details,
        plan,
    )
