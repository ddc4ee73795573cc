"""What an op does, according to its schema, its tags, its FLOP formula and its fake tensors."""

import functools
import math
from typing import Any

import torch
from torch import Tag, fx

from graphopt.torch._compat.tensors import (
    convolution_backend,
    has_side_effect,
    real_tensors,
    schema,
    storage_id,
)
from graphopt.torch._ir.arguments import by_name
from graphopt.torch._ir.devices import HOST
from graphopt.torch._ir.effects import Effect, draws, draws_from_default_generator, effect_of, is_built_in
from graphopt.torch._ir.flops import count_flops, uses_tf32
from graphopt.torch._ir.types import dim_order, example, example_bytes, example_shape, is_dense, storage_of
from graphopt.torch._ir.zeros import adds_nothing

Facts = dict[str, Any]
_REORDERING = ("convolution", "convolution_backward", "native_batch_norm_backward")
_UNREPEATABLE = {Tag.data_dependent_output, Tag.dynamic_output_shape, Tag.nondeterministic_bitwise}


def describe(node: fx.Node, operands: list[fx.Node | None], results: list[Any]) -> Facts:
    """The facts of a call of an operator."""
    given = by_name(node)
    values = [operand and operand.meta.get("val") for operand in operands]
    facts = _effect(node.target, given, results) | _aliasing(node, given, operands, results)
    facts |= _statistics(node, given, operands)
    name = node.target.overloadpacket.__name__
    finds_positions = name.startswith("arg") or any(r.name == "indices" for r in schema(node.target).returns)
    # Indexing is tagged for the sake of masks, whose results have lengths that depend on the data.
    is_gather = name == "index" and all(
        value is None or value.dtype in (torch.int64, torch.int32) for value in values[1:]
    )
    if finds_positions or (_UNREPEATABLE.intersection(node.target.tags) and not is_gather):
        facts["selects"] = True
    is_copy = is_built_in(node.target) and name in ("clone", "_to_copy", "alias", "detach")
    if (is_copy or adds_nothing(node)) and _is_same_layout(values[0], results[0]):
        facts["copy"] = True
    viewed = {view["result"] for view in facts.get("views", [])}
    orders = [
        dim_order(result) if is_dense(result) and slot not in viewed else []
        for slot, result in enumerate(results)
    ]
    if any(order != sorted(order) for order in orders):
        facts["dim_orders"] = orders
    if flops := count_flops(node):
        facts |= {"flops": flops, "fusion": "heavy"} | ({"tf32": True} if uses_tf32(node) else {})
    elif Tag.pointwise in node.target.tags or ("random" in facts and is_built_in(node.target)):
        facts["fusion"] = "fusible"
    elif not any(map(is_dense, values)):
        facts["fusion"] = "constant"
    if "views" not in facts or "writes" in facts:
        facts |= _traffic(name, list(filter(is_dense, values)), list(filter(is_dense, results)))
    return facts


def _effect(op: Any, given: dict[str, Any], results: list[Any]) -> Facts:
    effect = effect_of(op)
    if effect is Effect.COLLECTIVE:
        return {"collective": True}
    devices = [result.device for result in results if is_dense(result)]
    # Custom ops seldom have the tag even if they draw, and replaying one that does not draw is harmless.
    if draws(op, given) or (not is_built_in(op) and devices and effect is Effect.PURE):
        if not devices or not draws_from_default_generator(op, given):
            return {"random": True}
        return {"random": True, "replayable": True, "generator_bytes": _generator_bytes(devices[0].type)}
    has_purpose = schema(op).is_mutable or any(result is not None for result in results)
    return {"pure": has_purpose and not has_side_effect(op)}


def cpu_kernel(op: Any, given: dict[str, Any]) -> Facts:
    """How the op works on a CPU, from which the executable estimates its scratch."""
    name = op.overloadpacket.__name__
    if name not in _REORDERING or given["input"].device != HOST:
        return {}
    if name.startswith("convolution"):
        tensors = [
            torch.empty((), dtype=each.dtype).expand(each.shape) for each in (given["input"], given["weight"])
        ]
        window = map(given.get, ("stride", "padding", "dilation", "transposed", "output_padding", "groups"))
        if convolution_backend(*tensors, None, *window).startswith("Slow"):
            return {"kernel": "unfolds"}
    return {"kernel": "reorders"}


@functools.cache
def host_results(op: Any) -> list[int]:
    """Efficient attention's seed is on the host, although its fake kernel puts it on the GPU."""
    is_attention = "efficient_attention" in op.overloadpacket.__name__
    return [
        slot for slot, result in enumerate(schema(op).returns) if is_attention and "philox" in result.name
    ]


@functools.cache
def _generator_bytes(device_type: str) -> int:
    """An accelerator's generator is a seed and an offset, which the host holds."""
    with real_tensors():
        return torch.get_rng_state().numel() if device_type == "cpu" else 0


def _aliasing(
    node: fx.Node, given: dict[str, Any], operands: list[fx.Node | None], results: list[Any]
) -> Facts:
    signature = schema(node.target)
    writes: list[int] = []
    aliased: dict[frozenset[str], int] = {}
    for argument in signature.arguments:
        if argument.alias_info is None:
            continue
        nodes: list[fx.Node] = []
        fx.map_arg(given.get(argument.name), nodes.append)
        slots = [operands.index(operand) for operand in nodes]
        writes += slots if argument.alias_info.is_write else []
        aliased |= {frozenset(argument.alias_info.before_set): slot for slot in slots[:1]}

    # The fake tensors know of sharing that a schema leaves out, as _unsafe_view's does.
    storages = list(map(storage_of, operands))
    views = []
    for slot, result in enumerate(results):
        declared = signature.returns[slot].alias_info if len(signature.returns) == len(results) else None
        if is_dense(result) and storage_id(result) in storages:
            views.append({"result": slot, "operand": storages.index(storage_id(result))})
        elif declared is not None and frozenset(declared.before_set) in aliased:
            views.append({"result": slot, "operand": aliased[frozenset(declared.before_set)]})
    return {key: slots for key, slots in (("writes", writes), ("views", views)) if slots}


def _statistics(node: fx.Node, given: dict[str, Any], operands: list[fx.Node | None]) -> Facts:
    """A functional batch norm returns `running_mean_out` for its `running_mean`, and so on."""
    pairs = [
        (operands.index(given[name]), slot)
        for slot, result in enumerate(schema(node.target).returns)
        if (name := result.name.removesuffix("_out")).startswith("running_") and given.get(name) is not None
    ]
    if not pairs or not given.get("training", True):
        return {}
    return {"statistics": [pair[0] for pair in pairs], "next_statistics": [pair[1] for pair in pairs]}


def _is_same_layout(operand: Any, result: Any) -> bool:
    """Later views and kernels depend on strides, so only such a copy can be left out."""

    def layout(tensor: torch.Tensor) -> Any:
        return (
            tensor.device,
            tensor.dtype,
            str(tensor.stride()),
            str(tensor.storage_offset()),
            tensor.is_conj(),
        )

    return is_dense(operand) and is_dense(result) and layout(operand) == layout(result)


def _traffic(name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> Facts:
    """Given only where it is not the size of the operands and results."""

    def touched(tensor: torch.Tensor) -> int:
        sizes = zip(example_shape(tensor), tensor.stride(), strict=True)
        return int(tensor.element_size()) * math.prod(size for size, stride in sizes if example(stride))

    reads_only_shape = name.endswith("_like") or name.startswith(("new_", "sym_"))
    moved = 0 if "empty" in name else sum(map(touched, results if reads_only_shape else operands + results))
    return {} if moved == sum(map(example_bytes, operands + results)) else {"bytes": moved}
