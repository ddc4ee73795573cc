"""A model whose lowest peak is reached only if its samples run twice."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fitted_samples.samples import Sample


class Call(nn.Module):
    """Runs a copy of a sample, and gives all its results in a list."""

    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self.sample = sample.copied()
        self.function = self.sample.function
        for number, tensor in enumerate(self.sample.tensors()):
            register = self.register_parameter if tensor.requires_grad else self.register_buffer
            register(f"operand{number}", tensor)

    def operands(self) -> Sample:
        """The first is an activation, unless a clone would lose a layout that the sample is about."""
        tensors = self.sample.tensors()
        if tensors and (self.sample.is_in_place or _fills_its_storage(tensors[0])):
            tensors[0] = tensors[0].clone()
        return self.sample.with_tensors(tensors)

    def forward(self) -> list[Any]:
        sample = self.operands()
        results = tree_leaves(self.function(*sample.args, **sample.kwargs))
        if sample.is_in_place:
            results += [each for each in sample.tensors()[:1] if not any(each is other for other in results)]
        return [each.to_dense() if isinstance(each, Tensor) else each for each in results]


def _fills_its_storage(tensor: Tensor) -> bool:
    is_contiguous = tensor.layout == torch.strided and tensor.is_contiguous()
    return bool(is_contiguous and tensor.nbytes == tensor.untyped_storage().nbytes())


class Squeezed(nn.Module):
    """Each result is needed before a large tensor is made, and again after it.

    That tensor is the peak, so whatever is kept meanwhile adds to the peak. What the model returns are copies
    of the results as they are afterwards, so it is the recomputed values that are compared.
    """

    def __init__(self, samples: list[Sample], ballast_bytes: int, device: str) -> None:
        super().__init__()
        self.calls, self.length = nn.ModuleList(map(Call, samples)), ballast_bytes // 8
        self.weight = nn.Parameter(torch.ones(1).to(device))  # so that every step has a backward pass

    def forward(self) -> list[Any]:
        results = [self.weight, *(result for call in self.calls for result in call())]
        counts = [each.count_nonzero().to(self.weight.device) for each in results if isinstance(each, Tensor)]
        never = torch.stack(counts).sum().expand(self.length).cumsum(0)[-1] < 0
        return [
            each.masked_fill(never.to(each.device), 0) if isinstance(each, Tensor) else each
            for each in results
        ]
