"""Records views, and ops that work in place.

A write to a lazy tensor gives its storage a new value, so every op on the tape can be run again. A write to a
real tensor is never deferred.
"""

from typing import Any

import torch
from torch import Tensor

from graphopt.torch._compat import dispatch
from graphopt.torch._compat.tensors import OpOverload, schema
from graphopt.torch._ir import effects, operators  # noqa: F401 (the import registers the operators)
from graphopt.torch._lazy.calls import Meta, OperandRef, fill, meta_of
from graphopt.torch._lazy.graph import CannotDefer, Graph, last_part
from graphopt.torch._lazy.tape import Value
from graphopt.torch._lazy.tensor import LazyTensor, is_lazy

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)


def view(graph: Graph, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    base = args[0]
    if not is_lazy(base):
        raise CannotDefer
    if torch.is_inference_mode_enabled() and not base.is_inference():  # a view is of its base's kind
        with torch.inference_mode(False):
            return view(graph, op, args, kwargs)
    storage, views = base.lazy_storage, base.lazy_views
    if op in _ALIASES:
        return storage.tensor(graph.value_of(base).meta, views)
    call, operands = graph.find_call(op, args, kwargs)
    if len(operands) != 1 or any(viewed != 0 for viewed in call.views):
        raise CannotDefer
    if type(call.nesting) is OperandRef and call.results[0] is operands[0].meta:  # as in `x[:]`
        return storage.tensor(operands[0].meta, views)
    paths = [(*views, (call, slot)) for slot in range(len(call.results))]
    if not all(map(storage.views.__contains__, paths)):
        storage.views.update(zip(paths, graph.add(call, operands), strict=True))
    return fill(call.nesting, list(map(storage.tensor, call.results, paths)))


def reshape_in_place(graph: Graph, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """For `squeeze_` and its like."""
    packet = getattr(aten, op.overloadpacket.__name__[:-1], None)
    twin = getattr(packet, op.__name__.partition(".")[2], None)
    if effects.effect_of(twin) is not effects.Effect.VIEW:
        raise CannotDefer
    _become(args[0], view(graph, twin, args, kwargs))
    return args[0]


def _become(tensor: LazyTensor, other: LazyTensor) -> None:
    other.lazy_storage.attach(tensor, other.lazy_views)
    dispatch.restride(tensor, other.shape, other.stride(), other.storage_offset())


def write(
    graph: Graph, op: OpOverload, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, list[tuple[Tensor, LazyTensor]]]:
    """The op's result, and the real tensors that it writes, each with its new contents."""
    given = effects.arguments_by_name(op, args, kwargs)
    names = effects.written_names(op, given)
    targets = effects.tensors_in([given[name] for name in names])
    # A batch norm's statistics are real, and its result must stay lazy.
    are_statistics = all(name.startswith("running_") for name in names)
    if not effects.is_built_in(op) or not (are_statistics or all(map(_can_assign, targets))):
        raise CannotDefer
    if len(targets) == 1 and not are_statistics and (twin := effects.out_of_place(op)) is not None:
        _write_by_twin(graph, op, twin, targets[0], args, kwargs)
        return targets[0], []

    if not all(meta_of(target).is_dense() for target in targets):  # its copy would have the gaps too
        raise CannotDefer
    call, operands = graph.find_call(op, args, kwargs, on_copies=True)
    count = len(call.results) - len(targets)  # of its own results
    if any(meta.shape != target.shape for meta, target in zip(call.results[count:], targets, strict=True)):
        raise CannotDefer
    values, real = graph.add(call, operands), []
    for target, value in zip(targets, values[count:], strict=True):
        if is_lazy(target):
            _assign(graph, target, value)
        else:
            real.append((target, graph.new_tensor(value)))
    own = iter(
        fill(call.nesting[: len(call.nesting) - len(targets)], list(map(graph.new_tensor, values[:count])))
    )
    aliases = {
        frozenset(each.alias_info.before_set): each.name for each in schema(op).arguments if each.alias_info
    }
    returned = [
        next(own) if each.alias_info is None else given[aliases[frozenset(each.alias_info.before_set)]]
        for each in schema(op).returns
    ]
    return returned[0] if len(returned) == 1 else tuple(returned) or None, real


def _can_assign(target: Any) -> bool:
    """Not to a view of bits, nor to a broadcast."""
    if not is_lazy(target) or target.lazy_storage.value is None:
        return False
    is_broadcast = any(
        size > 1 and step == 0 for size, step in zip(target.shape, target.stride(), strict=True)
    )
    return target.dtype == target.lazy_storage.value.meta.dtype and not is_broadcast


def _write_by_twin(
    graph: Graph, op: OpOverload, twin: OpOverload, target: Any, args: Any, kwargs: dict[str, Any]
) -> None:
    others = {
        name: item
        for name, item in kwargs.items()
        if name not in {each.name for each in schema(op).arguments if each.is_out}
    }
    call, operands = graph.find_call(twin, args, others)
    result, is_out = call.results[0], len(others) < len(kwargs)
    if is_out and result.dtype == target.dtype and result.shape != target.shape and target.numel() == 0:
        return _become(target, graph.new_tensor(graph.add(call, operands)[0]))
    can_cast = not is_out and (result.dtype == torch.bool or torch.can_cast(result.dtype, target.dtype))
    if result.shape != target.shape or not (result.dtype == target.dtype or can_cast):
        raise CannotDefer
    if op is aten.copy_.default and target.lazy_views and len(operands) == 2:
        return _assign(graph, target, operands[1], is_borrowed=True)
    return _assign(graph, target, graph.add(call, operands)[0])


def _assign(graph: Graph, target: LazyTensor, value: Value, *, is_borrowed: bool = False) -> None:
    storage, views = target.lazy_storage, target.lazy_views
    whole = graph.own(storage.value)
    base: Meta = whole.meta
    wanted: Meta = views[-1][0].results[views[-1][1]] if views else base
    is_all = wanted.is_row_major() and base.is_row_major() and wanted.elements() == base.elements()
    if not views or (is_all and value.meta.is_like(wanted)):
        if not value.meta.is_like(wanted) or value.meta.nbytes != wanted.nbytes:
            value = graph.record(aten.copy.default, target, value)
        elif is_borrowed or value.base is not None:  # a storage's value is its own
            value = graph.record(aten.clone.default, value)
        storage.assign(graph.record(aten.view.default, value, base.shape) if views else value)
    else:
        place = (base.stride, base.offset, wanted.shape, wanted.stride, wanted.offset)
        while (last := last_part(whole)) is not None and last[0] == place[2:]:
            whole = last[1]  # that write is overwritten
        storage.assign(graph.record(torch.ops.graphopt.with_part.default, whole, value, *place))
