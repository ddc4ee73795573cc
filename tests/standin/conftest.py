"""These tests need the stand-in: `tests/standin/run .venv/bin/python -m pytest tests/standin`."""

import ctypes
import gc

import pytest

from gpu_check.findings import IS_STANDIN

if not IS_STANDIN:
    collect_ignore_glob = ["test_*.py"]


class Card:
    """The stand-in's variables: `capacity`, `host_is_ahead`, `pinned_bytes`, `launches` and `syncs`."""

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(ctypes.CDLL(None), f"standin_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(ctypes.CDLL(None), f"standin_{name}").value = value


@pytest.fixture(autouse=True)
def card():
    """Empty cards, which lag behind the host as in real training."""
    import torch

    from graphopt.torch._run import offload as _transfers

    torch.compiler.reset()
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    _transfers._link.cache_clear()
    standin = Card()
    standin.capacity, standin.host_is_ahead, standin.pinned_bytes = 80 << 30, 1, 0
    return standin
