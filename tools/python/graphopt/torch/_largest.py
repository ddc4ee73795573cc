"""`largest`: the longest sequence, or the largest batch, that fits a GPU. Nothing is computed, and no GPU
is needed.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphopt._core.budgets import fit_options, parse_bytes, parse_host_bytes, size_text
from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError, Report
from graphopt._core.reports import placement_lines
from graphopt.torch._compat import modules
from graphopt.torch._compat.quantized import is_4_bit, quantized
from graphopt.torch._ir.batches import loss_in
from graphopt.torch._lazy.dry_run import record_step
from graphopt.torch._placement import is_worth_streaming, select_streamed

_MOST = 2**31
_RESOLUTION = 0.03  # the search's own noise is about as large
_NEAR = 0.15  # a length this near to one that was planned follows from that plan
_CONTEXT = 2**30
_EFFORT = 0.02  # more makes a plan faster, and seldom smaller
_TENSORS_IN_UPDATE = 2  # a weight and its gradient, beside the optimizer's copies


class Largest(int):
    """The answer of `largest`."""

    explain: Callable[
        [], str
    ]  # where the memory goes, the host's memory and the slowdown; it plans once more

    def __reduce__(self) -> Any:
        return int, (int(self),)


def _own_loss(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A model that returns no loss gets one that takes no memory of its own."""
    found = loss_in(model(*args, **kwargs))
    return found.sum() if isinstance(found, Tensor) and found.dim() > 0 else found


def largest(
    model: nn.Module,
    make_batch: Callable[[int], Any],
    device_memory: int | float | str | None = None,
    *,
    loss: Callable[..., Tensor] = _own_loss,
    optimizer_copies: float = 2,
    autocast: torch.dtype | None = None,
    exact: bool = False,
    host_memory: int | float | str | None = None,
    streamed: bool = False,
    limit: int = _MOST,
    flags: Sequence[str] = (),
) -> Largest:
    """The largest n, to within 3%, for which a fitted model's step on `make_batch(n)` fits a GPU of
    `device_memory`.

    A batch is a dict of keyword arguments, a tuple of arguments, or one tensor. The model and the batch may
    be on the meta device. The optimizer holds `optimizer_copies` of each trained parameter, as Adam holds 2.
    With `streamed`, weights, gradients and state are streamed as by `fit(model, device=...)`.
    `limit` is the most to try. `flags` are for the graphopt executable, such as `--hardware=h100`.
    """
    if device_memory is None and not torch.cuda.is_available():
        raise GraphoptError('there is no GPU here; give device_memory, such as "80GiB"')
    size = (
        torch.cuda.mem_get_info()[1] if device_memory is None else parse_bytes("device_memory", device_memory)
    )
    model = modules.unwrapped(model)
    host_bytes = None if host_memory is None else parse_host_bytes(host_memory)
    state = _State(model, optimizer_copies, size, host_bytes, streamed)
    options = fit_options(exact, state.host_left)

    def record(n: int, streamed: Sequence[nn.Parameter] = state.streamed) -> tuple[str, int]:
        program, peak = record_step(model, make_batch(n), loss, autocast, set(map(id, streamed)))
        optimizer = f"u8[{state.places['device']['optimizer state']}]"
        program.writer.inputs.append({"name": "optimizer", "type": optimizer, "kind": "state"})
        return program.text(), peak

    def lowest(n: int, text: str | None = None) -> _Point:
        passes = f"simplify,fit{{budget=min margins effort={_EFFORT} {options}}}"
        waiting = f"looking for the lowest peak at n = {n:,}"
        report = rewrite_cached(text or record(n)[0], passes, flags, waiting)[1]
        growing = report["after"]["peak_bytes"] - report["after"]["at_peak"]["gradients"]
        return _Point(n, report["passes"][-1]["counts"]["needed_device_bytes"], growing)

    def explain() -> str:
        free = size - min(_CONTEXT, size // 8) - state.on_device + state.places["device"]["gradients"]
        passes = f"simplify,fit{{free_memory={free} margins or_lowest effort={10 * _EFFORT:g} {options}}}"
        report = rewrite_cached(record(answer)[0], passes, flags, f"planning for n = {answer:,}")[1]
        eager = rewrite_cached(record(answer, ())[0], "simplify", flags, None)[1]["after"]["seconds"]
        return _explanation(answer, size, state, report, eager, _link_seconds(state.update_bytes, flags))

    # Recording is quick, so it finds where to start: where eager mode would take many times the GPU.
    room, n = size - state.on_device, min(2, limit)
    while True:
        text, peak = record(n)
        if n == limit or (peak := peak - state.gradients) >= 8 * room:
            break
        n = min(limit, math.ceil(n * min(8192, 32 * room / max(peak, 1))))
    answer = Largest(_search(lowest, lowest(n, text), limit, size))
    answer.explain = explain
    return answer


class _State:
    """Where the weights, the gradients and the optimizer's state rest."""

    def __init__(
        self, model: nn.Module, copies: float, size: int, host_bytes: int | None, streams: bool
    ) -> None:
        parameters = list(model.parameters())
        whole = sum(_sizes(parameters, copies).values())
        plain = [each for each in parameters if type(each) is nn.Parameter and each.is_floating_point()]
        self.streamed = (
            select_streamed(plain, whole, size) if streams and is_worth_streaming(whole, size) else []
        )
        on_host, everything = _sizes(self.streamed, copies), _sizes(parameters, copies)
        self.places = {
            "device": {kind: everything[kind] - on_host[kind] for kind in on_host},
            "host": on_host,
        }
        self.gradients, self.on_device = everything["gradients"], sum(self.places["device"].values())
        self.host_left = 0 if host_bytes is None else host_bytes - sum(on_host.values())
        self.update_bytes = 2 * on_host["gradients"] + on_host["optimizer state"]  # each way, with clipping
        widest = max((each.nbytes for each in self.streamed if each.requires_grad), default=0)
        if self.host_left < 0:
            raise GraphoptError(
                f"streamed weights, gradients and optimizer state take {size_text(sum(on_host.values()))} of "
                "the host; give a larger host_memory=",
                BUDGET_NOT_MET,
            )
        if (least := self.on_device + (_TENSORS_IN_UPDATE + copies) * widest) > size:
            raise GraphoptError(
                f"parameters, their gradients and the optimizer's state alone take {size_text(least)}"
                + ("" if streams else "; try streamed=True"),
                BUDGET_NOT_MET,
            )


def _sizes(parameters: list[nn.Parameter], copies: float) -> dict[str, int]:
    weights = sum((quantized(each)[0] if is_4_bit(each) else each).nbytes for each in parameters)
    trained = sum(each.nbytes for each in parameters if each.requires_grad)
    return {"weights": weights, "gradients": trained, "optimizer state": int(copies * trained)}


class _Point(NamedTuple):
    """Of the plan with the lowest peak."""

    n: int
    need: int  # the size of the GPU
    growing: int  # the part of its peak that may grow with n


def _search(lowest: Callable[[int], _Point], point: _Point, limit: int, size: int) -> int:
    """Follows the slope from the last point, between the largest n that fits and the least that does not."""
    below, above, earlier = 0, limit + 1, None
    while True:
        below, above = (point.n, above) if point.need <= size else (below, point.n)
        slope = 1.18 * max(point.growing, 1) / point.n  # with what the allocator strands
        if earlier is not None and abs(earlier.n - point.n) > _NEAR * point.n:
            slope = max((point.need - earlier.need) / (point.n - earlier.n), 1e-9)
        guess = max(below, min(above - 1, int(point.n + (size - point.need) / slope)))
        if below == above - 1:
            break
        is_near = abs(guess - point.n) < _NEAR * point.n or above <= min(limit, below * (1 + 4 * _NEAR))
        if is_near and min(guess, point.n) > 1 / _RESOLUTION and guess < limit:
            return max(below, int(guess * (1 - _RESOLUTION / 2)))
        earlier, point = point, lowest(max(below + 1, min(guess, 64 * point.n)))
    if below == 0:
        raise GraphoptError(
            f"not even n = 1 fits: the step needs a GPU of {size_text(point.need)}", BUDGET_NOT_MET
        )
    return below


def _link_seconds(size: int, flags: Sequence[str]) -> float:
    kind = {"type": f"u8[{size}]"}
    program = {
        "format": "graphopt",
        "version": 1,
        "inputs": [{"name": "host", "on_host": True, **kind}],
        "ops": [{"op": "graphopt.fetch", "in": ["host"], "out": [{"name": "gpu", **kind}]}],
        "outputs": ["gpu"],
    }
    return float(rewrite_cached(json.dumps(program), "simplify", flags, None)[1]["after"]["seconds"])


def _explanation(n: int, size: int, state: _State, report: Report, eager: float, update: float) -> str:
    after = report["after"]
    activations = after["peak_bytes"] - after["at_peak"]["gradients"]
    places = {
        "GPU": state.places["device"] | {"activations": activations},
        "host": state.places["host"] | {"activations": after["host_peak_bytes"]},
    }
    seconds = after["seconds"] + update
    return "\n  ".join(
        [
            f"n = {n:,} fits a GPU of {size_text(size)}",
            *placement_lines(places),
            f"the host needs {size_text(sum(places['host'].values()))} of pinned memory",
            f"a step takes {seconds:.3g} s in modelled time, {seconds / (eager or 1):.3g} times as long as "
            "on a GPU with no limit",
        ]
    )
