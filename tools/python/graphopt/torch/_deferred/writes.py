"""Records ops that work in place.

A write to a deferred tensor gives its storage a new value, so every op on the tape can be run again. A write
to a real tensor, such as a gradient that accumulates, stays a write, and runs once.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphopt.torch._deferred import _private, ops
from graphopt.torch._deferred.calls import Meta, fill, is_plain
from graphopt.torch._deferred.ops import Kind
from graphopt.torch._deferred.tape import Value
from graphopt.torch._deferred.tensors import Deferred, Storage
from graphopt.torch._ir.operators import operator
from graphopt.torch._private import OpOverload, schema

if TYPE_CHECKING:
    from graphopt.torch._deferred.recorder import Recorder

aten = torch.ops.aten


@operator(
    "(Tensor base, Tensor part, SymInt[] base_stride, SymInt base_offset, SymInt[] size, SymInt[] stride, "
    "SymInt offset) -> Tensor"
)
def with_part(
    base: Tensor,
    part: Tensor,
    base_stride: list[int],
    base_offset: int,
    size: list[int],
    stride: list[int],
    offset: int,
) -> Tensor:
    """`base` with one view replaced. Unlike `as_strided_scatter`, it takes `base` in any layout."""
    result = torch.empty_strided(base.shape, base_stride, dtype=base.dtype, device=base.device).copy_(base)
    result.as_strided(size, stride, offset - base_offset).copy_(part)
    return result


WITH_PART = torch.ops.graphopt.with_part.default


def last_part(whole: Value) -> tuple[tuple[Any, ...], Value] | None:
    """If a write to a view gave this value: that view's size, strides and offset, and what was written."""
    template = whole.node.call.template
    if template is None or template.function is not WITH_PART or not whole.node.operands:
        return None
    size, stride, offset = template.args[4:]
    return (tuple(size), tuple(stride), offset), whole.node.operands[1]


def with_part_in_place(
    base: Tensor,
    part: Tensor,
    base_stride: list[int],
    base_offset: int,
    size: list[int],
    stride: list[int],
    offset: int,
) -> Tensor:
    """For a `base` that nothing reads afterwards."""
    if list(base.stride()) != list(base_stride):
        return with_part(base, part, base_stride, base_offset, size, stride, offset)
    base.as_strided(size, stride, base.storage_offset() + offset - base_offset).copy_(part)
    return base


def _is_deferred(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.storage_.real is None


def _real(tensor: Tensor) -> Tensor:
    return tensor.real_tensor() if isinstance(tensor, Deferred) else tensor


def write(recorder: "Recorder", op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    given = ops.by_name(op, args, kwargs)
    names = ops.written_names(op, given)
    targets = ops.tensors_in([given[name] for name in names])
    returns = schema(op).returns
    if targets and not any(map(_is_deferred, targets)):
        sources = ops.tensors_in(list(given.values()))
        must_wait = any(
            not each.storage_.value.is_light
            if _is_deferred(each)
            else is_plain(each) and recorder.step.inputs.awaits_write(_real(each))
            for each in sources
        )
        is_functional = any(result.alias_info is None for result in returns)
        if not all(map(is_plain, targets)) or not (must_wait or is_functional):
            return recorder.run_now(op, args, kwargs)
        if len(targets) == len(returns) == 1 and not is_functional and targets[0].numel() > 0:
            _write_real(recorder, op, args, kwargs, targets[0])
            return targets[0]
    if any(
        _is_deferred(each) and each.dtype != each.storage_.value.meta.dtype for each in targets
    ):  # a view of bits
        return recorder.run_now(op, args, kwargs)

    if len(targets) == 1 and (twin := ops.out_of_place(op)) is not None and _is_deferred(targets[0]):
        others = {name: item for name, item in kwargs.items() if name not in names}
        if op is aten.copy_.default and targets[0].views_:
            value = recorder.value_of(args[1])
        else:
            value = recorder.record(twin, *args, **others)
        if names[0] in kwargs and value.meta.shape != targets[0].shape:
            _become(targets[0], recorder.new_tensor(value))
        else:
            _assign(recorder, targets[0], value)
        return targets[0]

    call, operands = recorder.find_call(ops.OnCopies(op), args, kwargs)
    written = call.results[len(call.results) - len(targets) :]
    if any(meta.shape != target.shape for meta, target in zip(written, targets, strict=True)):
        return recorder.run_now(op, args, kwargs)
    values = recorder.add(call, operands)
    own = values[: len(values) - len(targets)]
    for target, value in zip(targets, values[len(own) :], strict=True):
        if _is_deferred(target):
            _assign(recorder, target, value)
        else:
            _write_real(recorder, aten.copy_.default, (target, value), {}, target)
    results = iter(
        fill(call.nesting[: len(call.nesting) - len(targets)], list(map(recorder.new_tensor, own)))
    )
    aliases = {
        frozenset(each.alias_info.before_set): each.name for each in schema(op).arguments if each.alias_info
    }
    returned = [
        next(results) if each.alias_info is None else given[aliases[frozenset(each.alias_info.before_set)]]
        for each in returns
    ]
    return returned[0] if len(returned) == 1 else tuple(returned) or None


def _write_real(
    recorder: "Recorder", op: OpOverload, args: Any, kwargs: dict[str, Any], target: Tensor
) -> None:
    inputs, real = recorder.step.inputs, _real(target)
    inputs.prepare_write(real, is_deferred=True)
    operand = inputs.target_of(real, recorder.scope)
    args = [operand if item is target else item for item in args]
    kwargs = {name: operand if item is target else item for name, item in kwargs.items()}
    inputs.note_write(real, recorder.add(*recorder.find_call(op, args, kwargs, "write"))[0])


def _assign(recorder: "Recorder", target: Deferred, value: Value) -> None:
    storage, wanted = target.storage_, target.value_.meta
    base: Meta = storage.value.meta
    is_whole = wanted.is_row_major() and base.is_row_major() and wanted.elements() == base.elements()
    if not target.views_ or (is_whole and value.meta.is_like(wanted)):
        if not value.meta.is_like(wanted):
            value = recorder.record(aten.copy.default, target, value)
        elif value.data is not None or value.node.call.views[0] is not None:  # a storage's value is its own
            value = recorder.record(aten.clone.default, value)
        storage.value = recorder.record(aten.view.default, value, base.shape) if target.views_ else value
    else:
        place = (base.stride, base.offset, wanted.shape, wanted.stride, wanted.offset)
        whole = recorder.own(storage.value)
        while (last := last_part(whole)) is not None and last[0] == place[2:]:
            whole = whole.node.operands[0]  # that write is overwritten
        storage.value = recorder.record(WITH_PART, whole, value, *place)
    storage.version += 1


def _become(tensor: Deferred, other: Deferred) -> None:
    tensor.take_place_of(other)
    meta = other.value_.meta
    _private.restride(tensor, meta.shape, meta.stride, meta.offset)


def reshape_in_place(recorder: "Recorder", op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """For `squeeze_`, `resize_`, `set_` and their like."""
    tensor: Deferred = args[0]
    packet = getattr(aten, op.overloadpacket.__name__[:-1], None)
    twin = getattr(packet, op.__name__.partition(".")[2], None)
    if _is_deferred(tensor) and twin is not None and ops.kind_of(twin) is Kind.VIEW:
        _become(tensor, recorder.view(twin, args, kwargs))
        return tensor
    real = recorder.run_now(op, (tensor.real_tensor().detach(), *args[1:]), kwargs)
    tensor.storage_, tensor.views_ = Storage(recorder.step, tensor.value_, 0), ()
    tensor.storage_.real = real
    _private.restride(tensor, real.shape, real.stride(), real.storage_offset())
    return tensor
