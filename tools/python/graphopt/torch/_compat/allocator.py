"""The settings of CUDA's caching allocator."""

import contextlib
from collections.abc import Iterator

import torch


def allocator_settings() -> str:
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


@contextlib.contextmanager
def reserving_at_most(device: torch.device, most: int, large: int, settings: str) -> Iterator[None]:
    """No cached block of `large` bytes is split, so each can be given back. `settings` are the script's."""
    own = "" if "max_split_size_mb" in settings else f"max_split_size_mb:{max(32, large >> 20)}"
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    total = torch.cuda.get_device_properties(device).total_memory
    try:
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, (settings, own))))
        torch.cuda.set_per_process_memory_fraction(min(fraction, most / total), device)
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
        torch.cuda.set_per_process_memory_fraction(fraction, device)
