"""How much memory the device has free, and how much is in use."""

from collections.abc import Iterable

import paddle

from graphopt._core.budgets import free_host_memory


def free_memory() -> int:
    """On a GPU: what the driver has free, and what Paddle has reserved and does not use.

    The card's total would count what other processes, the CUDA context and its libraries hold.
    """
    device = paddle.get_device()
    if not device.startswith("gpu") or not hasattr(getattr(paddle, "cuda", None), "mem_get_info"):
        return free_host_memory(device)
    free, _ = paddle.cuda.mem_get_info()
    return int(free + paddle.device.cuda.memory_reserved() - paddle.device.cuda.memory_allocated())


def allocated_memory() -> int:
    if paddle.get_device().startswith("gpu"):
        return int(paddle.device.cuda.memory_allocated())
    return int(paddle.base.core.host_memory_stat_current_value("Allocated", 0))


def bytes_of(tensors: Iterable[paddle.Tensor]) -> int:
    """Those that start at one address count once, and those in pinned memory do not count."""
    held = (each for each in tensors if each._is_initialized() and not each.place.is_cuda_pinned_place())
    return sum({each.data_ptr(): int(each.size) * each.element_size() for each in held}.values())
