"""Measures memory in PyTorch, without graphopt's help."""

from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile


def measured_peak(work: Callable[[], object]) -> int:
    """The most that the CPU allocator holds beyond its start, by PyTorch's profiler."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
