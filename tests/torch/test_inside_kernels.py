"""Kernels that look at more than elements: at a conjugate bit, or at whether a gradient is required."""

import pytest
import torch
from torch import nn

from graphopt.torch import fit
from graphopt.torch._lazy.streamed import StreamedTensor


def as_complex(weight):
    return torch.view_as_complex(weight.view(32, 32, 2))


def written_through_a_conjugate(weight):
    as_complex(weight.detach()).conj().add_(1j)
    return weight


def largest_of_neighbours(weight):
    edges = torch.ones(32, 32).tril().to_sparse_csr()
    return torch.sparse.mm(edges, weight, "amax")


TRACEABLE = {
    "product": lambda weight: (as_complex(weight) * as_complex(weight).roll(1)).real,
    "pinv": lambda weight: torch.linalg.pinv(as_complex(weight)).imag,
    "pinv of a result": lambda weight: torch.linalg.pinv(as_complex(2 * weight)).imag,
}
FUNCTIONS = TRACEABLE | {
    "conjugate": lambda weight: as_complex(weight).conj().sum(0).imag,
    "negative": lambda weight: as_complex(weight).conj().imag,
    "pinv of a conjugate": lambda weight: torch.linalg.pinv(as_complex(weight).conj()).imag,
    "lstsq": lambda weight: (
        torch.linalg.lstsq(as_complex(weight), as_complex(weight.cos()), driver="gels")[0].imag
    ),
    "write": written_through_a_conjugate,
    "sparse": largest_of_neighbours,
    "sparse on a result": lambda weight: largest_of_neighbours(2 * weight),
}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.function = nn.Parameter(torch.randn(32, 64)), function

    def forward(self):
        return self.function(self.weight).sin().sum()


def results(model, call):
    (loss := call()).backward()
    return loss.item(), model.weight.tolist(), model.weight.grad.tolist()


def eager_results(name):
    return results(model := Model(FUNCTIONS[name]), model)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_a_fitted_model(name):
    model = fit(Model(FUNCTIONS[name]), "1GiB", exact=True, quiet=True)
    assert results(model, model) == eager_results(name)


@pytest.mark.parametrize("is_in_step", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_a_streamed_weight(name, is_in_step, tmp_path):
    model = fit(Model(FUNCTIONS[name]), "1GiB", device_memory="16KiB", disk=tmp_path, exact=True, quiet=True)
    assert type(model.weight) is StreamedTensor
    assert results(model, model if is_in_step else model.forward) == eager_results(name)


@pytest.mark.parametrize("name", TRACEABLE)
def test_in_the_backends_first_call(name):
    torch.compiler.reset()
    model = Model(TRACEABLE[name])
    torch.testing.assert_close(results(model, torch.compile(model, backend="graphopt")), eager_results(name))
