"""The global settings that choose kernels and types."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

Settings = tuple[Any, ...]
_C = torch._C


def _pair(name: str) -> tuple[Callable[[], Any], Callable[..., None]]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def _set_matmul_precision(precision: str) -> None:
    """PyTorch refuses a product if its two ways of choosing TF32 disagree, and this sets both."""
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    _C._set_fp32_precision_setter("cuda", "matmul", precision)


_ACCESSORS = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.are_deterministic_algorithms_enabled, _C._set_deterministic_algorithms),
    *map(_pair, ("mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    *(_pair(f"cublas_allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")),
    _pair("cublas_allow_fp16_accumulation"),
    (partial(_C._get_fp32_precision_getter, "cuda", "matmul"), _set_matmul_precision),
    *(
        (partial(_C._get_fp32_precision_getter, *kernel), partial(_C._set_fp32_precision_setter, *kernel))
        for kernel in (("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv"))
    ),
]
_GETTERS = [getter for getter, _ in _ACCESSORS]


def current_settings() -> Settings:
    """The last item is for autocast, which has done with a built-in op by the time that a mode sees it."""
    return *[getter() for getter in _GETTERS], ()


def settings_of_custom_op() -> Settings:
    """Call it from a dispatch mode. The ops inside a custom op are under its caller's autocast."""
    with torch.overrides.enable_reentrant_dispatch():
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocasts = tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
    return *current_settings()[:-1], autocasts


def _change(old: Settings, new: Settings) -> None:
    for (_, setter), was, wanted in zip(_ACCESSORS, old, new, strict=False):
        if was != wanted:
            setter(*(wanted if isinstance(wanted, tuple) else [wanted]))


@contextlib.contextmanager
def under_settings(settings: Settings) -> Iterator[None]:
    if (present := current_settings()) == settings:
        yield
        return
    with contextlib.ExitStack() as stack:
        _change(present, settings)
        stack.callback(_change, settings, present)
        for kind, dtype in settings[-1]:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


def current_stream_id(device: torch.device) -> int:
    return int(_C._cuda_getCurrentStream(device.index)[0])
