"""PyTorch's Python functions for the commonest ops. A call of one takes a third of an `OpOverload`'s time."""

from typing import Any

import torch

_NAMES = (
    "add.Tensor addmm.default bmm.default cat.default clone.default div.Scalar div.Tensor exp.default "
    "mean.dim mm.default mul.Scalar mul.Tensor neg.default permute.default pow.Tensor_Scalar reshape.default "
    "rsqrt.default select.int sigmoid.default sub.Tensor sum.dim_IntList t.default tanh.default "
    "transpose.int unsqueeze.default"
)
FUNCTIONS: dict[Any, Any] = {
    getattr(getattr(torch.ops.aten, name), overload): getattr(torch, name)
    for name, overload in (each.split(".") for each in _NAMES.split())
}
