"""Measures memory in PyTorch, without graphopt's help."""

from collections.abc import Callable

import torch
from torch._C._profiler import ProfilerActivity, RecordScope


def measured_peak(work: Callable[[], object]) -> int:
    """The most that the CPU allocator holds beyond its start, kernels' scratch included.

    The allocator's own reports are used, since a TorchDispatchMode would change what torch.compile does.
    Operators are left out of the profile, which keeps it small even when `work` compiles.
    """
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    activities = {ProfilerActivity.CPU}
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, {RecordScope.USER_SCOPE})
    try:
        work()
    finally:
        events = torch.autograd._disable_profiler().events()
    held = peak = 0
    for event in sorted((each for each in events if each.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
