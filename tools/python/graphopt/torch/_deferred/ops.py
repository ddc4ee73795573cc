"""Sorts PyTorch's operators by how they can be deferred."""

import enum
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tag, Tensor

from graphopt.torch._deferred.calls import leaves
from graphopt.torch._ir.facts import COLLECTIVE_NAMESPACES, is_built_in, uses_generator
from graphopt.torch._private import OpOverload, has_side_effect, schema

aten = torch.ops.aten

# How many numbers these draw depends on their operands' types alone, so they can be skipped over.
_COUNTABLE_DRAWS = (
    "rand",
    "bernoulli",
    "normal",
    "uniform",
    "exponential",
    "native_dropout",
    "_scaled_dot_product",
)
_UNDECLARED_VIEWS = ("_unsafe_view.", "unsafe_split.", "unsafe_split_with_sizes.")
# These update running statistics, though their schemas do not say so.
_BATCH_NORMS = (
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
)


class Kind(enum.Enum):
    PURE = enum.auto()
    VIEW = enum.auto()
    RESHAPES_IN_PLACE = enum.auto()
    WRITES = enum.auto()
    IMMEDIATE = enum.auto()  # it needs data, talks to other ranks, or has some other effect


@functools.cache
def kind_of(op: Any) -> Kind:
    if not isinstance(op, OpOverload) or op.namespace in COLLECTIVE_NAMESPACES:
        return Kind.IMMEDIATE
    signature = schema(op)
    if Tag.inplace_view in op.tags:
        return Kind.RESHAPES_IN_PLACE
    takes_objects = any(
        argument.type.kind() in ("ClassType", "AnyType", "PyObjectType") for argument in signature.arguments
    )
    if takes_objects or op is aten.record_stream.default or op is aten._pin_memory.default:
        return Kind.IMMEDIATE
    if signature.is_mutable or op.overloadpacket.__name__ in _BATCH_NORMS:
        return Kind.WRITES
    if not signature.returns or has_side_effect(op):
        return Kind.IMMEDIATE
    is_view = any(result.alias_info is not None for result in signature.returns) or op.__name__.startswith(
        _UNDECLARED_VIEWS
    )
    return Kind.VIEW if is_view else Kind.PURE


def by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in schema(op).arguments), args, strict=False)) | kwargs


def written_names(op: OpOverload, given: dict[str, Any]) -> list[str]:
    if op.overloadpacket.__name__ in _BATCH_NORMS:
        names = ["running_mean", "running_var"] if given.get("training", True) else []
    else:
        arguments = schema(op).arguments
        names = [each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    return [name for name in names if given.get(name) is not None]


@functools.cache
def _may_be_non_blocking(op: OpOverload) -> bool:
    return any(argument.name == "non_blocking" for argument in schema(op).arguments)


def is_asynchronous_transfer(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """The caller synchronizes with a `non_blocking` copy to or from the host, so it cannot run later."""
    if not _may_be_non_blocking(op) or not (given := by_name(op, args, kwargs)).get("non_blocking"):
        return False
    devices = [tensor.device for tensor in tensors_in(list(given.values()))]
    types = {(given.get("device") or devices[0]).type, *(device.type for device in devices)}
    return len(types) > 1


def tensors_in(item: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(item) if isinstance(leaf, Tensor)]


def may_draw(op: OpOverload, given: dict[str, Any]) -> bool:
    """A custom op may draw without saying so."""
    if not is_built_in(op):
        return True
    defaults = {argument.name: argument.default_value for argument in schema(op).arguments}
    settings = defaults | given
    is_off = settings.get("dropout_p") == 0 or settings.get("dropout") == 0 or settings.get("train") is False
    return uses_generator(op) and not is_off


def can_draw_later(op: OpOverload, given: dict[str, Any]) -> bool:
    return given.get("generator") is None and (
        not is_built_in(op) or op.__name__.startswith(_COUNTABLE_DRAWS)
    )


@functools.cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add` for `add_` or `add.out`, if there is such a twin with one result that draws no numbers."""
    signature = schema(op)
    written = [
        each for each in signature.arguments if each.alias_info is not None and each.alias_info.is_write
    ]
    if len(written) != 1 or len(signature.returns) != 1 or Tag.nondeterministic_seeded in op.tags:
        return None
    wanted = [(each.name, each.type) for each in signature.arguments if not each.is_out]
    name = op.overloadpacket.__name__
    packet = getattr(getattr(torch.ops, op.namespace), name if written[0].is_out else name[:-1], None)
    for twin in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        own = schema(twin)
        is_alike = [(each.name, each.type) for each in own.arguments] == wanted and len(own.returns) == 1
        if is_alike and not own.is_mutable and own.returns[0].alias_info is None:
            return twin
    return None


@dataclass(frozen=True)
class OnCopies:
    """Makes any op that writes functional. It returns the op's own results, and then all that it wrote."""

    wrapped: OpOverload

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        given = by_name(self.wrapped, args, kwargs)
        names = written_names(self.wrapped, given)
        for name in names:
            item = given[name]
            given[name] = item.clone() if isinstance(item, Tensor) else [each.clone() for each in item]
        returned = self.wrapped(**given)
        returns = schema(self.wrapped).returns
        returned = [returned] if len(returns) == 1 else returned or []
        own = [result for result, kind in zip(returned, returns, strict=True) if kind.alias_info is None]
        return own + tensors_in([given[name] for name in names])


def has_static_shapes(op: OpOverload) -> bool:
    return is_built_in(op) and not {Tag.dynamic_output_shape, Tag.data_dependent_output}.intersection(op.tags)


def exposed_operands(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that an op may write or keep a view of, and those that it may write."""
    everything = tensors_in([args, list(kwargs.values())])
    if not isinstance(op, OpOverload) or op.namespace == "c10d":  # whose schemas say nothing
        return everything, everything if isinstance(op, OpOverload) else []
    given = by_name(op, args, kwargs)
    written = tensors_in([given[name] for name in written_names(op, given)])
    is_view = kind_of(op) in (Kind.VIEW, Kind.RESHAPES_IN_PLACE)
    return everything if is_view or not is_built_in(op) else written, written
