"""What the CPU allocator holds while a script runs, by its own reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch._C._profiler import ProfilerActivity, RecordScope

_PREFIX = "script:"


def mark(name: str) -> None:
    """Names this moment. Unlike `record_function`, it calls no operator that `fit` could see."""
    handle = torch.autograd._record_function_with_args_enter(_PREFIX + name)
    torch.autograd._record_function_with_args_exit(handle)


@contextmanager
def own_work() -> Iterator[None]:
    """What eager mode allocates in here is the script's own, and is allowed on top of the budget."""
    mark("(")
    try:
        yield
    finally:
        mark(")")


@dataclass
class Usage:
    held: list[int] = field(default_factory=lambda: [0])  # after each allocation and release
    changes: list[tuple[int, int]] = field(default_factory=list)  # the address and the size of each
    marks: dict[str, int] = field(default_factory=dict)  # positions in `held`
    own: list[tuple[int, int]] = field(default_factory=list)  # where the script's own work starts and ends

    def at(self, name: str) -> int:
        return self.held[self.marks[name]]

    def peak(self, first: str, last: str) -> int:
        """The most that is held between two marks, beyond what was at the first."""
        return max(self.held[self.marks[first] : self.marks[last] + 1]) - self.at(first)

    def rise(self, first: str, last: str) -> int:
        """As `peak`, but the release of older memory does not lower it."""
        live: dict[int, int] = {}
        held = most = 0
        for address, size in self.changes[self.marks[first] : self.marks[last]]:
            held += max(size, 0) - live.pop(address, 0)
            live[address], most = max(size, 0), max(most, held)
        return most

    def own_share(self, first: str, last: str) -> int:
        """All that the script's own work leaves between two marks, and the most that it takes for a while."""
        left = passing = 0
        for start, end in self.own:
            if self.marks[first] <= start and end <= self.marks[last]:
                kept = max(0, self.held[end] - self.held[start])
                left += kept
                passing = max(passing, max(self.held[start : end + 1]) - self.held[start] - kept)
        return left + passing


@contextmanager
def metering() -> Iterator[Usage]:
    """The usage is filled in at the end. It misses what other threads allocate and release."""
    usage, activities = Usage(), {ProfilerActivity.CPU}
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, {RecordScope.USER_SCOPE})
    try:
        yield usage
    finally:
        profile = torch.autograd._disable_profiler()
    events = list(profile.experimental_event_tree())
    for event in events:
        events += event.children
    starts: list[int] = []
    for event in sorted(events, key=lambda each: each.start_time_ns):
        name, position = event.name, len(usage.held) - 1
        if name == "[memory]":
            usage.changes.append((event.extra_fields.ptr, event.extra_fields.alloc_size))
            usage.held.append(usage.held[-1] + event.extra_fields.alloc_size)
        elif name == _PREFIX + "(":
            starts.append(position)
        elif name == _PREFIX + ")":
            start = starts.pop()
            if not starts:
                usage.own.append((start, position))
        elif name.startswith(_PREFIX):
            usage.marks[name.removeprefix(_PREFIX)] = position
