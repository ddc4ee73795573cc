"""Sorts PyTorch's operators by their effects: what they write, view and draw, and which are unknown."""

import enum
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tag, Tensor

from graphopt.torch._compat.tensors import OpOverload, has_side_effect, schema

aten = torch.ops.aten

COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")
# How many numbers these draw depends on their operands' types alone.
_COUNTABLE_DRAWS = (
    "rand",
    "bernoulli",
    "normal",
    "uniform",
    "exponential",
    "native_dropout",
    "_scaled_dot_product",
)
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# These update running statistics, though their schemas do not say so.
_UNDECLARED_WRITES = (
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
)
# Only their libraries know how large their workspaces are, and their backward ops write those.
_HIDDEN_STATE = ("_cudnn_rnn", "_cudnn_init_dropout", "miopen_rnn", "mkldnn_rnn", "_pin_memory")
_WRONG_FAKE_TYPES = ("multilabel_margin_loss", "quantize_per_")


class Effect(enum.Enum):
    PURE = enum.auto()  # it may still draw random numbers
    VIEW = enum.auto()
    RESHAPES_IN_PLACE = enum.auto()
    WRITES = enum.auto()
    COLLECTIVE = enum.auto()
    UNKNOWN = enum.auto()


@functools.cache
def effect_of(op: Any) -> Effect:
    if not isinstance(op, OpOverload):
        return Effect.UNKNOWN
    if op.namespace in COLLECTIVE_NAMESPACES:
        return Effect.COLLECTIVE
    signature, name = schema(op), op.overloadpacket.__name__
    if Tag.inplace_view in op.tags:
        return Effect.RESHAPES_IN_PLACE
    if name.startswith(_HIDDEN_STATE + _WRONG_FAKE_TYPES) or op is aten.record_stream.default:
        return Effect.UNKNOWN
    if signature.is_mutable or name in _UNDECLARED_WRITES:
        return Effect.WRITES
    if not signature.returns or has_side_effect(op):
        return Effect.UNKNOWN
    is_view = any(result.alias_info is not None for result in signature.returns) or name in _UNDECLARED_VIEWS
    return Effect.VIEW if is_view else Effect.PURE


def is_on_each_tensor(op: Any) -> bool:
    """Whether it takes lists, and does the same to each of their tensors, as optimizers' ops do."""
    kinds = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
    return bool(op.__name__.startswith(kinds))


def is_recurrent(op: Any) -> bool:
    return "_rnn" in op.__name__


@functools.cache
def is_custom(op: Any) -> bool:
    is_ours = not isinstance(op, OpOverload) or op.namespace in ("graphopt", *COLLECTIVE_NAMESPACES)
    return not is_ours and not is_built_in(op)


def is_built_in(op: Any) -> bool:
    return op.namespace in ("aten", "prim", "prims", "inductor", "mkl", "mkldnn", "onednn")


def leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple):
        for each in item:
            yield from leaves(each)
    else:
        yield item


def tensors_in(item: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(item) if isinstance(leaf, Tensor)]


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


def arguments_by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_defaults(op), args, strict=False)) | kwargs


@functools.cache
def _writable_names(op: OpOverload) -> list[str]:
    arguments = schema(op).arguments
    if op.namespace == "c10d":  # whose schemas say nothing
        return [each.name for each in arguments]
    declared = [each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    return declared + ["running_mean", "running_var"] * (op.overloadpacket.__name__ in _UNDECLARED_WRITES)


def may_write(op: OpOverload) -> bool:
    return bool(_writable_names(op))


def written_names(op: OpOverload, given: dict[str, Any]) -> list[str]:
    """The arguments whose contents this call changes."""
    is_frozen = given.get("training") is False
    # A fused optimizer writes the gradients only to unscale them.
    kept = "grads" if "grad_scale" in _defaults(op) and given.get("grad_scale") is None else None
    return [
        name
        for name in _writable_names(op)
        if given.get(name) is not None and name != kept and not (is_frozen and name.startswith("running_"))
    ]


def written_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not isinstance(op, OpOverload) or not may_write(op):
        return []
    given = arguments_by_name(op, args, kwargs)
    return tensors_in([given[name] for name in written_names(op, given)])


def draws(op: OpOverload, given: dict[str, Any]) -> bool:
    """By its tag. Attention's backward ops have the tag, but repeat the dropout of a given seed."""
    if Tag.nondeterministic_seeded not in op.tags or "philox_seed" in _defaults(op):
        return False
    settings = _defaults(op) | given
    return not (settings.get("dropout_p") == 0 or settings.get("train") is False)


def draws_from_default_generator(op: OpOverload, given: dict[str, Any]) -> bool:
    """Of an op that may draw. Inductor's own random primitives have seeds of their own."""
    return given.get("generator") is None and given.get("dropout_state") is None and op.namespace != "prims"


def draws_by_type_alone(op: OpOverload) -> bool:
    return is_built_in(op) and op.__name__.startswith(_COUNTABLE_DRAWS)


def is_asynchronous_transfer(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """The caller synchronizes with a `non_blocking` copy between devices."""
    if "non_blocking" not in _defaults(op):
        return False
    given = arguments_by_name(op, args, kwargs)
    devices = [tensor.device for tensor in tensors_in(list(given.values()))]
    types = {device.type for device in (*devices, given.get("device") or devices[0])}
    return bool(given.get("non_blocking")) and len(types) > 1


@functools.cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add` for `add_` or `add.out`, if there is such a twin with one result that draws no numbers."""
    signature = schema(op)
    written = [each for each in signature.arguments if each.name in _writable_names(op)]
    if len(written) != 1 or len(signature.returns) != 1 or Tag.nondeterministic_seeded in op.tags:
        return None
    wanted = [(each.name, each.type) for each in signature.arguments if not each.is_out]
    name = op.overloadpacket.__name__
    packet = getattr(getattr(torch.ops, op.namespace), name if written[0].is_out else name[:-1], None)
    for twin in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        own = schema(twin)
        is_alike = [(each.name, each.type) for each in own.arguments] == wanted and len(own.returns) == 1
        if is_alike and effect_of(twin) is Effect.PURE:
            return twin
    return None
