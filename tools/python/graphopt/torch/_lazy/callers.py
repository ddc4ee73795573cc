"""Finds the Python code that has called an op."""

import enum
import functools
import os
import sys
from types import FrameType

import torch

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
_KEEP_NO_ADDRESS = (  # to save a checkpoint, they compare addresses or read through them at once
    "accelerate.utils.",
    "graphopt.",
    "huggingface_hub.serialization.",
    "safetensors.",
    "torch.distributed.checkpoint.",
    "transformers.modeling_utils.",
)


class _Code(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    ENTRY = enum.auto()  # where a module's call or a backward pass enters graphopt
    MANAGER = enum.auto()  # it keeps parameters, gradients or their buckets from step to step


@functools.cache
def _kind_of(file: str) -> _Code:
    if file.startswith(_OWN_FOLDER):
        return _Code.ENTRY if os.path.basename(file) == "step.py" else _Code.LIBRARY
    inside = file.removeprefix(torch.__path__[0] + "/")
    if inside.startswith(("distributed/fsdp/", "nn/parallel/", "optim/")):
        return _Code.MANAGER
    return _Code.USER if inside == file and not file.endswith("contextlib.py") else _Code.LIBRARY


@functools.lru_cache(maxsize=2**14)
def _line(file: str, number: int) -> str:
    return f"{os.path.basename(file)}:{number}"


def calling_line(*, wants_line: bool) -> str | None:
    """The innermost line outside PyTorch. None for the ops of FSDP, DDP or an optimizer."""
    frame: FrameType | None = sys._getframe(2)
    may_be_managed = True
    while frame is not None and (wants_line or may_be_managed):
        kind = _kind_of(frame.f_code.co_filename)
        if kind is _Code.USER:
            return _line(frame.f_code.co_filename, frame.f_lineno)
        if kind is _Code.MANAGER and may_be_managed:
            return None
        may_be_managed = may_be_managed and not (
            kind is _Code.ENTRY and frame.f_code.co_name in ("call", "backward")
        )
        frame = frame.f_back
    return ""


def may_keep_address() -> bool:
    """Call it from a tensor's method that gives its caller the tensor's address or storage."""
    return not f"{sys._getframe(2).f_globals.get('__name__')}.".startswith(_KEEP_NO_ADDRESS)
