"""`largest`: the longest sequence, or the largest batch, that fits a card. Nothing is computed, and no card
is needed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from graphopt._core.budgets import Budget, fit_options, parse_bytes, size_text
from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import GraphoptError, rewrite_text
from graphopt.torch._deferred import _private
from graphopt.torch._deferred.calls import make_meta
from graphopt.torch._deferred.patterns import Pattern
from graphopt.torch._deferred.planner import BUDGET_NOT_MET, WORTH_A_TRY, Planner
from graphopt.torch._deferred.programs import Program, write_program
from graphopt.torch._deferred.step import Step
from graphopt.torch._deferred.tensors import Deferred, Storage
from graphopt.torch._deferred.trainee import Trainee
from graphopt.torch._ir.devices import HOST
from graphopt.torch._private import is_fake, tree_map_only

aten = torch.ops.aten
_MOST = 2**31
_RESOLUTION = 0.03  # the search's own noise is about as large


def _own_loss(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A model that returns no loss gets one that takes no memory of its own."""
    output = model(*args, **kwargs)
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    leaves = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, Sequence)
        else [output]
    )
    first = next((leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad), None)
    return first if first is None or first.dim() == 0 else first.sum()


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
    """The largest n, to within 3%, for which a fitted model's step on `make_batch(n)` fits a card of
    `device_memory`.

    A batch is a dict of keyword arguments, a tuple of arguments, or one tensor. The model and the batch may
    be on the meta device. The optimizer holds `optimizer_copies` of each trained parameter, as Adam holds 2.
    `limit` is the most to try.
    """
    if device_memory is None and not torch.cuda.is_available():
        raise GraphoptError('there is no card here; give device_memory, such as "80GiB"')
    size = (
        torch.cuda.mem_get_info()[1] if device_memory is None else parse_bytes("device_memory", device_memory)
    )
    model = _private.unwrapped(model)
    passes = f"simplify,fit{{budget=min {fit_options(exact, host_memory)}}}"

    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    state = {"name": "optimizer", "type": f"u8[{int(optimizer_copies * trained)}]", "kind": "state"}
    fixed = sum(parameter.nbytes for parameter in model.parameters()) + int((optimizer_copies + 1) * trained)
    if fixed > size:
        raise GraphoptError(
            f"parameters, their gradients and the optimizer's state alone take {size_text(fixed)}",
            BUDGET_NOT_MET,
        )

    def record(n: int) -> tuple[Program, int]:
        return _record(model, make_batch(n), loss, autocast)

    def need(n: int) -> int:
        """The size of the card that the plan with the lowest peak needs."""
        program = record(n)[0]
        program.inputs.append(state)
        lowest, report = rewrite_cached(
            program.text(), passes, (), f"looking for the lowest peak at n = {n:,}"
        )
        counted = report["after"]["peak_bytes"] + sum(report["after"]["resident_bytes"].values())
        # Asked about a card that it surely fits, the program gives its allowance without searching again.
        # Two of its parts are capped on a smaller card.
        counts = rewrite_text(lowest, f"fit{{device_memory={2**31 + 8 * counted}}}")[1]["passes"][0]["counts"]
        spare = counts["allocator_bytes"] + min(counts["scratch_bytes"], size // 12)
        # Another plan strands another amount in the allocator, so this leaves what `fit` accepts of any.
        spare = max(spare, report["after"]["peak_bytes"] * (1 / WORTH_A_TRY - 1))
        return int(counted + spare + min(counts["context_bytes"], size // 8) * 5 // 4)

    # Recording is quick, so it finds where to start: where eager mode would take several times the card.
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
        raise GraphoptError(f"not even n = 1 fits: it needs a card of {size_text(point[1])}", BUDGET_NOT_MET)
    return below[0]


def _record(
    model: nn.Module, batch: Any, loss: Callable[..., Any], autocast: torch.dtype | None
) -> tuple[Program, int]:
    """The step as a program, and its peak in eager mode.

    It is recorded as if on the CPU, but with a card's kernels.
    """
    trainee = Trainee(Budget(bytes=0), Planner(""), is_quiet=True)
    step = Step(trainee, HOST, is_dry=True)
    step.scopes = {id(module): name for name, module in model.named_modules()}
    args, kwargs = (
        ((), dict(batch))
        if isinstance(batch, Mapping)
        else (batch if isinstance(batch, tuple | list) else (batch,), {})
    )
    args, kwargs = tree_map_only(Tensor, lambda tensor: _stand_in(step, tensor, "data"), (args, kwargs))
    weights = {
        name: _stand_in(step, tensor, "parameter")
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    modes = {module: module.training for module in model.modules()}
    try:
        if not any(modes.values()):  # as `from_pretrained` leaves it
            model.train()
        with (
            _private.lend_parameters(model, weights, tie_weights=True),
            _without_fit(model),
            torch.enable_grad(),
            step.recording(),
            _CardKernels(),
        ):
            with torch.autocast("cpu", autocast) if autocast else nullcontext():
                result = loss(model, *args, **kwargs)
            if not isinstance(result, Tensor) or not result.requires_grad or result.numel() != 1:
                raise GraphoptError(
                    "the loss must be one number that depends on a trained parameter; pass loss="
                )
            _private.run_backward(result)
    finally:
        for module, mode in modes.items():
            module.training = mode
    gradients = [weight.grad.storage_ for weight in weights.values() if isinstance(weight.grad, Deferred)]
    step.stops.add_stop(list(dict.fromkeys([result.storage_, *gradients])), {}, "end")
    return write_program(Pattern(step.tape), HOST), step.eager_peak


def _stand_in(step: Step, tensor: Tensor, role: str) -> Tensor:
    """A model may look at its batch and buffers, as at a mask.

    One on the meta device is taken to be all ones.
    """
    is_light = not isinstance(tensor, nn.Parameter)
    meta = make_meta(tensor.shape, tensor.stride(), 0, tensor.dtype, HOST)
    has_data = is_light and not tensor.is_meta and not is_fake(tensor)
    data = (
        tensor.detach().cpu()
        if has_data
        else torch.ones((), dtype=tensor.dtype, device=HOST).expand(tensor.shape)
    )
    value = step.tape.add_input(meta, role, data, is_light)
    return Deferred.make(Storage(step, value, 0), (), value).requires_grad_(tensor.requires_grad)


@contextmanager
def _without_fit(model: nn.Module) -> Iterator[None]:
    calls = {
        module: call for module in model.modules() if (call := _private.replacement_call(module)) is not None
    }
    try:
        for module in calls:
            _private.replace_call(module, None)
        yield
    finally:
        for module, call in calls.items():
            _private.replace_call(module, call)


class _CardKernels(TorchFunctionMode):
    """Chooses as PyTorch does on a card, where attention never builds its scores and dropout's mask is of
    bytes.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement: Any = {F.scaled_dot_product_attention: _attention, F.dropout: _dropout}.get(
            function, function
        )
        return replacement(*args, **(kwargs or {}))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (each.to(torch.get_autocast_dtype("cpu")) for each in (query, key, value))
    is_fused = query.dim() == 4 and query.dtype != torch.float64
    if is_fused and query.itemsize == 2 and attn_mask is None and query.shape[-1] == value.shape[-1] <= 256:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[
            0
        ]
    if not is_fused or query.shape[1] != key.shape[1]:  # the efficient kernel does not share keys among heads
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
    if attn_mask is not None:
        bias = (
            torch.where(attn_mask, query.new_zeros(()), -math.inf)
            if attn_mask.dtype == torch.bool
            else attn_mask
        )
        attn_mask = bias.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]
