"""Holds one fitted step of some samples to eager mode."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

import graphopt.torch
from fitted_samples.kernels import counting, kernels_of
from fitted_samples.model import Call, Squeezed
from fitted_samples.samples import Sample

Fit = Callable[..., nn.Module]
NOT_DETERMINISTIC = "eager mode is not deterministic"


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["right", "refused", "wrong", "skipped"]
    text: str = ""
    kernels: int = 0  # that the samples call in their forward passes
    repeated: int = 0  # how many of those ran again


@dataclass(frozen=True)
class Probe:
    """What eager mode says of a sample."""

    sample: Sample
    why_skipped: str | None = None
    size: int = 0  # of its operands, results and gradients
    kernels: Counter[str] = field(default_factory=Counter)


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _step(model: nn.Module) -> dict[str, Any]:
    """All that a step gives and leaves."""
    torch.manual_seed(1)
    results, generator = model(), torch.Generator().manual_seed(2)
    roots = [each for each in results if isinstance(each, Tensor) and each.requires_grad]
    gradients = [torch.randn(x.shape, generator=generator).to(x.device, x.dtype) for x in roots]
    torch.autograd.backward(roots, gradients)
    seen = {f"result {number}": each for number, each in enumerate(results)}
    seen |= {f"{name}.grad": each.grad for name, each in model.named_parameters()}
    seen |= dict(model.named_parameters()) | dict(model.named_buffers())
    return seen | {"the generator's state": torch.get_rng_state()}


def _difference(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    if found.keys() != expected.keys():
        return f"only one run has {min(found.keys() ^ expected.keys())}"
    for name, value in expected.items():
        try:
            if isinstance(value, Tensor | float | complex):
                torch.testing.assert_close(found[name], value, rtol=0, atol=0, equal_nan=True)
            elif type(found[name]) is not type(value) or found[name] != value:
                return f"{name} is {found[name]!r:.60} for {value!r:.60}"
        except (AssertionError, TypeError) as error:
            return " ".join(f"{name}: {error}".split())[:200]
    return None


def _with_new_memory_filled(model: nn.Module) -> dict[str, Any]:
    """PyTorch then fills it with NaN, which shows results that are never written."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        return _step(model)
    finally:
        torch._C._set_deterministic_algorithms(False)


def _without_gradients_if_need_be(sample: Sample, device: str) -> tuple[Sample, dict[str, Any]]:
    try:
        return sample, _step(Squeezed([sample], 8, device))
    except Exception:
        sample = replace(sample, trains=False)
        return sample, _step(Squeezed([sample], 8, device))


def probe(sample: Sample, device: str) -> Probe:
    try:
        sample, seen = _without_gradients_if_need_be(sample, device)
        call = Call(sample)
        operands = call.operands()
        kernels = kernels_of(lambda: call.function(*operands.args, **operands.kwargs))
    except Exception as error:
        return Probe(sample, f"eager mode raises {type(error).__name__}")
    if device == "cpu" and _difference(_with_new_memory_filled(Squeezed([sample], 8, device)), seen):
        return Probe(sample, NOT_DETERMINISTIC)
    size = sum(each.numel() * each.itemsize for each in seen.values() if isinstance(each, Tensor))
    return Probe(sample, None, size, kernels)


def judge(probes: list[Probe], device: str, fit: Fit = graphopt.torch.fit) -> Outcome:
    """Only on the CPU are values compared, as the stand-in's kernels compute nothing."""
    ballast = 2**18 + 8 * sum(each.size for each in probes)

    def model() -> nn.Module:
        return Squeezed([each.sample for each in probes], ballast, device)

    def fault(model: nn.Module) -> tuple[Outcome | None, Counter[str]]:
        try:
            with counting() as calls:
                found = _step(model)
        except Exception as error:
            if device != "cpu" and "numel: integer multiplication overflow" in str(error):
                return Outcome("skipped", "a size is read from memory that no kernel has written"), calls
            is_refused = isinstance(error, graphopt.GraphoptError)
            return Outcome("refused" if is_refused else "wrong", describe(error)), calls
        text = _difference(found, expected) if device == "cpu" else None
        return Outcome("wrong", text) if text else None, calls

    plain = model()
    try:
        with counting() as before:
            expected = _step(plain)
    except Exception:  # on the stand-in, a kernel's check of its operands reads whatever the memory holds
        return Outcome("skipped", NOT_DETERMINISTIC)
    outcome, after = fault(fit(model(), "min", exact=True, effort=0.05, quiet=True))
    if outcome:
        return Outcome("skipped", NOT_DETERMINISTIC) if any(fault(model())[0] for _ in range(3)) else outcome
    kernels = sum((each.kernels for each in probes), Counter[str]())
    return Outcome("right", "", kernels.total(), ((after - before) & kernels).total())
