"""How much memory a step may take when there is no budget."""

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
