"""The state and the settings of CUDA's caching allocator."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_LEAST_MAX_SPLIT_MIB = 32  # PyTorch refuses 20 or less


def is_native() -> bool:
    """Other allocators, such as `cudaMallocAsync`, have neither segments nor these settings."""
    return bool(torch.cuda.get_allocator_backend() == "native")


def split_segments() -> list[dict[str, Any]]:
    """The segments, on every GPU, that hold several blocks. The allocator cannot give these back."""
    segments = torch.cuda.memory_snapshot() if is_native() else []
    return [each for each in segments if len(each["blocks"]) > 1 and not each["is_expandable"]]


def allocator_settings() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])


def _safe_max_split_mib() -> int:
    """PyTorch takes a free block of `max_split_size_mb` or more for a whole segment. When memory runs short,
    it frees that block's segment, with any live tensors in it. So the size must exceed every split segment.
    """
    return max((each["total_size"] >> 20 for each in split_segments()), default=0) + 1


@contextlib.contextmanager
def reserving_at_most(device: torch.device, most: int, large: int) -> Iterator[None]:
    """No cached block of `large` bytes is split, if that is safe, so each can be given back."""
    settings = allocator_settings()
    of_script = settings["PYTORCH_CUDA_ALLOC_CONF"]
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    total = torch.cuda.get_device_properties(device).total_memory
    try:
        if "max_split_size_mb" not in of_script and not settings["expandable_segments"]:
            size = 0
            # Another thread may split a segment before the setting holds.
            while size < (wanted := max(_LEAST_MAX_SPLIT_MIB, large >> 20, _safe_max_split_mib())):
                size = wanted
                own = f"max_split_size_mb:{size}"
                torch._C._accelerator_setAllocatorSettings(",".join(filter(None, (of_script, own))))
        torch.cuda.set_per_process_memory_fraction(min(fraction, most / total), device)
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(of_script)
        torch.cuda.set_per_process_memory_fraction(fraction, device)
