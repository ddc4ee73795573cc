"""`largest`: the longest sequence, or the largest batch, that fits a GPU. Nothing is computed, and no GPU
is needed.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._core.budgets import fit_options, parse_bytes, size_text
from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError
from graphopt.torch._compat import modules
from graphopt.torch._ir.batches import loss_in
from graphopt.torch._lazy.dry_run import record_step
from graphopt.torch._lazy.programs import Program

_MOST = 2**31
_RESOLUTION = 0.03  # the search's own noise is about as large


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
    limit: int = _MOST,
) -> int:
    """The largest n, to within 3%, for which a fitted model's step on `make_batch(n)` fits a GPU of
    `device_memory`.

    A batch is a dict of keyword arguments, a tuple of arguments, or one tensor. The model and the batch may
    be on the meta device. The optimizer holds `optimizer_copies` of each trained parameter, as Adam holds 2.
    `limit` is the most to try.
    """
    if device_memory is None and not torch.cuda.is_available():
        raise GraphoptError('there is no GPU here; give device_memory, such as "80GiB"')
    size = (
        torch.cuda.mem_get_info()[1] if device_memory is None else parse_bytes("device_memory", device_memory)
    )
    model = modules.unwrapped(model)
    passes = f"simplify,fit{{budget=min margins {fit_options(exact, host_memory)}}}"

    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    state = {"name": "optimizer", "type": f"u8[{int(optimizer_copies * trained)}]", "kind": "state"}
    fixed = sum(parameter.nbytes for parameter in model.parameters()) + int((optimizer_copies + 1) * trained)
    if fixed > size:
        raise GraphoptError(
            f"parameters, their gradients and the optimizer's state alone take {size_text(fixed)}",
            BUDGET_NOT_MET,
        )

    def record(n: int) -> tuple[Program, int]:
        return record_step(model, make_batch(n), loss, autocast)

    def need(n: int) -> int:
        """The size of the GPU that the plan with the lowest peak needs."""
        program = record(n)[0]
        program.writer.inputs.append(state)
        report = rewrite_cached(program.text(), passes, (), f"looking for the lowest peak at n = {n:,}")[1]
        return int(report["passes"][-1]["counts"]["needed_device_bytes"])

    # Recording is quick, so it finds where to start: where eager mode would take several times the GPU.
    n = min(2, limit)
    while n < limit and (peak := record(n)[1] - trained) < 3 * (size - fixed):
        n = min(limit, math.ceil(n * min(16, 4 * (size - fixed) / max(peak, 1))))
    return _search(need, n, limit, size, fixed)


def _search(need: Callable[[int], int], n: int, limit: int, size: int, fixed: int) -> int:
    """Interpolates between the largest n that fits and the least that does not, or extrapolates."""
    below, above, earlier = (0, fixed), None, None
    while True:
        point = (n, need(n))
        below, above = (point, above) if point[1] <= size else (below, point)
        (n0, need0), (n1, need1) = (below, above) if above else ((0, fixed), below)
        if above and below[0] == 0 and earlier:  # much of the need may not depend on n
            n0, need0 = earlier
        earlier, most = above, above[0] - 1 if above else limit
        slope = max((need1 - need0) / (n1 - n0), 1e-9)
        guess = min(most, int(n0 + (size - need0) / slope))
        if below[0] == most or (below[0] > 1 / _RESOLUTION and guess < below[0] * (1 + _RESOLUTION)):
            break
        n = max(below[0] + 1, min(int(guess * (1 - _RESOLUTION / 2)) + 1, most, 16 * n))
    if below[0] == 0:
        raise GraphoptError(f"not even n = 1 fits: it needs a GPU of {size_text(point[1])}", BUDGET_NOT_MET)
    return below[0]
