"""The models that scripts train. Every layer takes and gives rows of WIDTH numbers, a multiple of 64 rows."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from training_scripts.meter import own_work

WIDTH, INNER = 16, 64


class Failure(Exception):
    """What a script raises on purpose."""


class Net(nn.Module):
    """Residual blocks, and one of each kind of tensor that a script may write to.

    Autograd saves `scale` and the weights. It does not save `shift` or the biases.
    """

    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(WIDTH, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.table = nn.Embedding(8, WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("scale", torch.rand(WIDTH) + 0.5)
        self.depth, self.fails_after = len(blocks), -1

    def forward(self, x: Tensor, tokens: Tensor | None = None, repeats: int = 1) -> Tensor:
        h = x + self.shift
        for number, block in enumerate(list(self.blocks)[: self.depth] * repeats):
            h = h + block(h)
            if number == self.fails_after:
                self.fails_after = -1
                raise Failure
        if tokens is not None:
            h = h + self.table(tokens)
        return self.head(h * self.scale + self.frozen(h))


def mlp(*middle: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, INNER), *(middle or [nn.GELU()]), nn.Linear(INNER, WIDTH))


class Apply(nn.Module):
    """Calls `function(h, *parts)`."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, h: Tensor) -> Tensor:
        return self.function(h, *self.parts)


class Habit(nn.Module):
    """Calls `habit(self, a, h)` in the midst of its work. Autograd saves `a`, and not `h`."""

    def __init__(self, habit: Callable[..., None]) -> None:
        super().__init__()
        self.up, self.down, self.habit = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH), habit
        self.register_buffer("shift", torch.randn(WIDTH))
        self.array = np.linspace(-1, 1, WIDTH, dtype=np.float32)
        self.shared, self.mean = torch.from_numpy(self.array), torch.zeros(WIDTH)

    def forward(self, h: Tensor) -> Tensor:
        a = self.up(h + self.shift + self.shared).tanh()
        h = self.down(a) - self.mean
        with own_work():
            self.habit(self, a, h)
        return h + self.shift + self.shared


def recurrent(kind: type) -> nn.Module:
    return Apply(lambda h, cell: cell(h.reshape(2, -1, WIDTH))[0].reshape(h.shape), kind(WIDTH, WIDTH))


def attention(dropout: float) -> nn.Module:
    layer = nn.MultiheadAttention(WIDTH, 2, dropout, batch_first=True)

    def attend(h: Tensor, layer: nn.Module) -> Tensor:
        rows = h.reshape(-1, 16, WIDTH)
        return layer(rows, rows, rows, need_weights=False)[0].reshape(h.shape)

    return Apply(attend, layer)


def convolution(mkldnn: bool = True) -> nn.Module:
    def convolve(h: Tensor, layer: nn.Module) -> Tensor:
        before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, mkldnn
        try:
            return layer(h.reshape(-1, WIDTH, 8, 8)).tanh().reshape(h.shape)
        finally:
            torch.backends.mkldnn.enabled = before

    return Apply(convolve, nn.Conv2d(WIDTH, WIDTH, 3, padding=1))


def neighbours(h: Tensor) -> Tensor:
    rows = torch.arange(len(h))
    edges = torch.sparse_coo_tensor(torch.stack([rows, rows.roll(1)]), torch.full((len(h),), 0.5))
    with torch.autocast("cpu", enabled=False):
        return torch.sparse.mm(edges, h.float())


def experts(h: Tensor, first: nn.Module, second: nn.Module) -> Tensor:
    """Its shapes follow its data."""
    result = torch.zeros_like(h)
    for expert, chosen in ((first, h[:, 0] > h[:, 1]), (second, h[:, 0] <= h[:, 1])):
        rows = chosen.nonzero()[:, 0]
        result.index_add_(0, rows, expert(h[rows]).to(h.dtype))
    return result


def in_double(h: Tensor) -> Tensor:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return h + (torch.arange(h.shape[1]) / 7 + 1e7 - 1e7).to(h.dtype)
    finally:
        torch.set_default_dtype(before)


def partly_noisy(h: Tensor) -> Tensor:
    noise = torch.ones_like(h)
    noise[:, : h.shape[1] // 2].normal_(1, 0.1)
    noise[::2, -1].uniform_()
    return h * noise


def own_generator() -> nn.Module:
    generator = torch.Generator().manual_seed(1)
    return Apply(lambda h: h * torch.rand(h.shape, generator=generator))


def fake_quantizer() -> nn.Module:
    """It resizes its buffers at its first call."""
    return torch.ao.quantization.default_fused_per_channel_wt_fake_quant()


def wide_loss(h: Tensor, head: nn.Module) -> Tensor:
    """Its logits make the peak, so only tiling lowers that."""
    return 0.01 * h * F.cross_entropy(head(h), torch.arange(len(h)) % 64)


def checkpointed(reentrant: bool) -> nn.Module:
    layer = nn.Sequential(mlp(nn.GELU(), nn.Dropout(0.1)))
    return Apply(lambda h, f, g: checkpoint(g, f(h), use_reentrant=reentrant), mlp(), layer)


def _memory_of(tensor: Tensor) -> Any:
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


class ByAddress(torch.autograd.Function):
    """A sine whose kernels take addresses, as Triton's do. They take contiguous float32."""

    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        result = torch.empty_like(h)
        np.sin(_memory_of(h), out=_memory_of(result))
        ctx.save_for_backward(h)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (h,) = ctx.saved_tensors
        slope = torch.empty_like(h)
        np.cos(_memory_of(h), out=_memory_of(slope))
        return slope * gradient


class InPlace(torch.autograd.Function):
    """Overwrites its operand, and keeps a tensor on its context."""

    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        ctx.mark_dirty(h)
        ctx.slope = h.sigmoid()
        return h.copy_(F.softplus(h))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.slope


class Noting(torch.autograd.Function):
    """Scales by a parameter. Its backward pass draws numbers, and writes to that parameter's attribute."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(h, weight)
        return h * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        h, weight = ctx.saved_tensors
        total = (gradient * h).sum(0)
        if hasattr(weight, "total"):
            weight.total.add_(total.detach())
        return gradient * weight, total * torch.rand_like(total)


class Noted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(INNER))
        self.register_buffer("total", torch.zeros(INNER))

    def forward(self, h: Tensor) -> Tensor:
        self.weight.total = self.total
        return Noting.apply(h, self.weight)


class ByTransform(torch.autograd.Function):
    """Takes its slope in the forward pass, by `torch.func`."""

    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        ctx.save_for_backward(torch.func.grad(lambda each: each.tanh().sum())(h))
        return h.tanh()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0]
