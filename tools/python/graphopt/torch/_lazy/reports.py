"""The report of a step."""

from dataclasses import replace

from graphopt._core.cache import rewrite_cached, say
from graphopt._core.reports import FitReport
from graphopt.torch._lazy.executor import Executor
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.planner import Plan
from graphopt.torch._lazy.recorder import Recorder
from graphopt.torch._run.fusion import fused_ops

_ALWAYS_ASSUMED = "the recording is right; the proof covers only the recorded ops"


def update_reports(graph: Graph, executor: Executor, recorder: Recorder, size: int) -> None:
    """A model's report is of its largest step. A piecewise one gives way to a like one that ran whole."""
    peak, state = graph.budget.eager.peak, graph.budget.members[0]
    if (report := state.report) is None:
        report = _summarize(graph, executor, recorder, size)
        if not state.is_quiet:
            say(report.line())
    elif peak > state.largest_peak or (
        not executor.is_piecewise and peak >= state.largest_peak * (0.9 if report.is_frugal else 1)
    ):
        report = _summarize(graph, executor, recorder, size)
    spare = [
        plan.counts()["residency_bytes"] for plan in executor.plans if "residency_bytes" in plan.counts()
    ]
    if state.planner.asks_for_residency and spare:
        state.tiers.resident_limit, state.planner.asks_for_residency = min(spare), False
    for member in graph.budget.members:
        if member.traces is not None:
            member.traces.note_step(len(graph.tape.calls), sum(plan.seconds() for plan in executor.plans))
        member.report, member.largest_peak = report, max(state.largest_peak, peak)


def with_update(report: FitReport, plans: list[Plan], resident_share: float) -> FitReport:
    """Adds the time of an update on streamed tensors, of which that share does not cross the link."""
    plain, planned = sum(plan.plain_seconds() for plan in plans), sum(plan.seconds() for plan in plans)
    seconds = report.seconds + max(plain, planned * (1 - resident_share))
    before = report.seconds / (1 + report.added_time) + plain
    return replace(report, seconds=seconds, added_time=seconds / before - 1 if before else 0.0)


def _summarize(graph: Graph, executor: Executor, recorder: Recorder, size: int) -> FitReport:
    budget, plans = graph.budget, executor.plans
    planner, main = budget.members[0].planner, max(plans, key=lambda plan: plan.load, default=None)
    seconds = sum(plan.seconds() for plan in plans)
    verdicts = {plan.verdict() for plan in plans}
    assumes = [
        _ALWAYS_ASSUMED,
        *dict.fromkeys(text for plan in plans for text in plan.proof().get("assumes", ())),
    ]
    notes = list(main.report["passes"][-1]["notes"]) if main else []
    if executor.is_piecewise:
        pattern, bindings = planner.learn(graph.tape)
        program = planner.plans_of(pattern, budget.device).program
        flags = planner.flags_for(program, bindings, budget.device)
        once = rewrite_cached(program.text(), "simplify", flags, None)[1]["after"]["seconds"]
        verdicts |= {"proved"} if seconds > once else set()
        assumes.append("each piece was proved alone; a value that two pieces compute is the same in both")
    else:
        once = sum(plan.plain_seconds() for plan in plans)
    if recorder.checkpointed:
        names = ", ".join(sorted(recorder.checkpointed)[:3]) + ", ..." * (len(recorder.checkpointed) > 3)
        verdicts.add("proved")
        notes.append(
            f"{len(recorder.checkpointed)} layers are recomputed whole, beside that modelled time: {names}"
        )
        assumes.append("a layer that is recomputed whole gives the same results at its second call")
    if recorder.counts["equivalents"]:
        verdicts.add("rounding")
        assumes.append("a choice of rows commutes with a product, and a loop over rows equals its ops on all")
    if planner.compiles:
        counts = [count for plan in plans if plan.compiles for count in fused_ops(plan.regions)]
        notes.append(f"Inductor fused {sum(counts):,} ops, in {len(counts):,} calls of compiled code")
        verdicts.update(["rounding"] * bool(counts))
        assumes += ["Inductor's kernels, which lie outside the proof, only round differently"] * bool(counts)
    return FitReport(
        budget.eager.peak,
        executor.peak,
        size,
        max(0.0, seconds / once - 1) if once > 0 else 0.0,
        next((each for each in ("rounding", "proved") if each in verdicts), "unchanged"),
        executor.is_piecewise,
        planner.plans_made,
        notes,
        main.report if main else None,
        main,
        assumes,
        seconds=seconds,
    )
