"""Measures the time and the scratch of each op, by Paddle's own profiler."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import profiler
from paddle.base import core

from graphopt._core.executable import Report
from graphopt._core.profiles import MEASURED_STEPS, Sample, scratch_of
from graphopt.paddle._modes import flag

_CHANGES = (core.TracerMemEventType.Allocate, core.TracerMemEventType.Free)


def _stem(name: str) -> str:
    """The executor may run `pd_op.add` as `pd_op.add_`, or as `onednn_op.add`."""
    return name.partition(".")[2].rstrip("_")


def _op_events(event: Any) -> Iterator[Any]:
    """Without those inside another op, such as a loop."""
    if event.type == profiler.TracerEventType.Operator:
        yield event
    else:
        for child in event.children_node:
            yield from _op_events(child)


def _sample_of(event: Any, is_on_host: bool) -> Sample:
    # What the op's own event frees is its dead operands; its kernel has an event inside it.
    changes = [
        change.increase_bytes
        for kernel in event.children_node
        for change in kernel.mem_node
        if change.type in _CHANGES and ("cpu" in change.place or "pinned" in change.place) == is_on_host
    ]
    return Sample((event.end_ns - event.start_ns) * 1e-9, scratch_of(changes))


def _record(step: Callable[[], object], is_on_host: bool) -> dict[str, list[Sample]]:
    """By the ops' names, in the order in which they ran."""
    samples: dict[str, list[Sample]] = defaultdict(list)

    def read(done: profiler.Profiler) -> None:  # the events last only as long as the profiler
        events = [event for root in done.profiler_result.get_data().values() for event in _op_events(root)]
        for event in sorted(events, key=lambda event: event.start_ns):
            samples[_stem(event.name)].append(_sample_of(event, is_on_host))

    recorder = profiler.Profiler(
        targets=[profiler.ProfilerTarget.CPU], profile_memory=True, on_trace_ready=read
    )
    with flag("FLAGS_benchmark", True), recorder:  # the flag makes the host wait for each kernel
        step()
    return samples


def measure_ops(step: Callable[[], object], listing: Report, place: Any) -> dict[int, list[Sample]]:
    """By the op's index. `step` runs the listed program once, in the order of its file."""
    indices: dict[str, list[int]] = defaultdict(list)
    for op in listing["ops"]:
        indices[_stem(op["op"])].append(op["index"])
    samples: dict[int, list[Sample]] = defaultdict(list)
    step()
    for _ in range(MEASURED_STEPS):
        for name, found in _record(step, isinstance(place, paddle.CPUPlace)).items():
            if len(found) == len(indices[name]):  # the executor adds some ops of its own, such as copies
                for index, sample in zip(indices[name], found, strict=True):
                    samples[index].append(sample)
    return samples
