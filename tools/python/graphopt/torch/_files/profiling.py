"""Measures the time and the scratch of each op of a loaded step."""

import bisect
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.profiler import ProfilerActivity, profile, record_function

from graphopt._core.profiles import MEASURED_STEPS, Sample, scratch_of
from graphopt.torch._files.updates import POSITION, is_update, is_view
from graphopt.torch._ir.writer import Json
from graphopt.torch._run.layouts import find_owners

_RANGE = "graphopt op "


class _Timer(fx.Interpreter):
    """Runs a step without its updates. One op may be several nodes."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self.seconds: dict[int, float] = defaultdict(float)
        self._device = device

    def run_node(self, n: fx.Node) -> Any:
        if is_update(n):
            return None
        if POSITION not in n.meta:
            return super().run_node(n)
        with record_function(f"{_RANGE}{n.meta[POSITION]}"):
            start = self._now()
            result = super().run_node(n)
            self.seconds[n.meta[POSITION]] += self._now() - start
        return result

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def _scratch_by_op(events: Sequence[Any], device: torch.device) -> dict[int, int]:
    changes = [
        (event.start_ns(), event.nbytes())
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    ]
    changes.sort(key=lambda change: change[0])
    times = [moment for moment, _ in changes]
    scratch: dict[int, int] = defaultdict(int)
    for event in events:
        if event.name().startswith(_RANGE):
            inside = changes[
                bisect.bisect_left(times, event.start_ns()) : bisect.bisect(times, event.end_ns())
            ]
            position = int(event.name().removeprefix(_RANGE))
            scratch[position] = max(scratch[position], scratch_of(size for _, size in inside))
    return scratch


def measure_ops(
    program: Json, module: fx.GraphModule, tensors: list[Tensor], settings: Any, device: torch.device
) -> dict[int, list[Sample]]:
    """By the op's position, without views. The inputs and the generators are left as they were."""
    ops = program["ops"]
    owners = find_owners(ops)
    writers = [op for op in ops if "update" not in op.get("facts", {})]
    written = [op["in"][slot] for op in writers for slot in op.get("facts", {}).get("writes", [])]
    written = [owners.get(name, name) for name in written]
    inputs = zip(program["inputs"], tensors, strict=True)
    tensors = [tensor.clone() if entry["name"] in written else tensor for entry, tensor in inputs]

    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        timers = [_Timer(module, device) for _ in range(1 + MEASURED_STEPS)]
        for timer in timers:
            timer.run(*tensors, settings)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
            _Timer(module, device).run(*tensors, settings)
    scratch = _scratch_by_op(record.profiler.kineto_results.events(), device)
    return {
        position: [Sample(timer.seconds[position], scratch[position]) for timer in timers[1:]]
        for position in timers[0].seconds
        if not is_view(ops[position])
    }


def sizes_of(program: Json, tensors: list[Tensor]) -> dict[str, int]:
    """The named dimensions of the inputs."""
    return {
        name: size
        for entry, tensor in zip(program["inputs"], tensors, strict=True)
        for name, size in zip(
            entry["type"].partition("[")[2].rstrip("]").split(","), tensor.shape, strict=False
        )
        if name.isidentifier()
    }
