"""Counts the kernels that really ran, without graphopt's help. `add_` counts as `add`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._profiler import ProfilerActivity
from torch.utils._python_dispatch import TorchDispatchMode


class _Listing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls[op._schema.name.removesuffix("_")] += 1
        return op(*args, **(kwargs or {}))


def kernels_of(work: Callable[[], object]) -> Counter[str]:
    """The ops that `work` comes down to in eager mode, apart from views."""
    listing = _Listing()
    with listing:
        work()
    return listing.calls


def _allocates(event: Any) -> bool:
    return any(each.name == "[memory]" or _allocates(each) for each in event.children)


def _is_real(event: Any) -> bool:
    """It is not if Python took the call over, or if it ran on tensors that have no data."""
    if any(each.name in ("PythonDispatchMode", "PythonSubclass") for each in event.children):
        return False
    inputs = [
        each for given in event.extra_fields.inputs for each in (given if type(given) is list else [given])
    ]
    return any(getattr(each, "storage_data_ptr", None) for each in inputs) or _allocates(event)


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """The counts are filled in at the end."""
    calls: Counter[str] = Counter()
    config = torch.autograd.profiler.profile(profile_memory=True, record_shapes=True).config()
    torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
    torch.autograd._enable_profiler(config, {ProfilerActivity.CPU})
    try:
        yield calls
    finally:
        profile = torch.autograd._disable_profiler()
    events = list(profile.experimental_event_tree())
    while events:
        event = events.pop()
        name = event.name.removesuffix("_")
        events += event.children
        is_outermost = event.parent is None or event.parent.name.removesuffix("_") != name
        if name.startswith("aten::") and is_outermost and _is_real(event):
            calls[name] += 1
