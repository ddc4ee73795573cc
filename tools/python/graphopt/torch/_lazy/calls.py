"""An op with its arguments and the types of its tensors. Each distinct call is worked out once."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._compat.dispatch import active_fake_mode, plain_dispatch, without_fake_logs
from graphopt.torch._compat.fakes import fake_kernel
from graphopt.torch._compat.settings import Settings, under_settings
from graphopt.torch._compat.tensors import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    is_plain,
    real_tensors,
    schema,
    storage_id,
)
from graphopt.torch._ir.devices import HOST
from graphopt.torch._ir.effects import arguments_by_name, leaves, tensors_in, written_names
from graphopt.torch._ir.facts import host_results

Number = int | str  # a float is kept as its `hex()`, so that NaN equals itself and -0.0 is not 0.0


@dataclass(frozen=True, eq=False, slots=True)
class Meta:
    """All of a tensor but its data."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    nbytes: int  # from its first element to its last
    order: tuple[int, ...]  # its axes, from the outermost in memory

    def layout(self) -> tuple[Any, ...]:
        """What is left if its lengths are taken away. A length of 0 or 1, and a broadcast, still show."""
        marks = tuple(
            min(size, 2) if step else -1 for size, step in zip(self.shape, self.stride, strict=True)
        )
        return self.dtype, self.device, self.order, marks

    def is_like(self, other: "Meta") -> bool:
        return all(getattr(self, key) == getattr(other, key) for key in ("shape", "dtype", "device", "order"))

    def is_dense(self) -> bool:
        return bool(self.nbytes == self.elements() * self.dtype.itemsize)

    def is_row_major(self) -> bool:
        return self.order == tuple(sorted(self.order)) and self.is_dense()

    def elements(self) -> int:
        return int(torch.Size(self.shape).numel())

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Meta":
        return make_meta(self.shape, self.stride, self.offset, dtype or self.dtype, device)

    def on(self, device: Any, make: Callable[..., Tensor] = torch.empty) -> Tensor:
        flat = make(self.offset + self.nbytes // self.dtype.itemsize, dtype=self.dtype, device=device)
        return flat.as_strided(self.shape, self.stride, self.offset)


@functools.lru_cache(maxsize=2**16)
def make_meta(shape: tuple[int, ...], stride: tuple[int, ...], offset: int, dtype: Any, device: Any) -> Meta:
    span = sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) + 1 if all(shape) else 0
    long = iter(
        sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -stride[axis])
    )
    order = tuple(axis if size == 1 else next(long) for axis, size in enumerate(shape))
    return Meta(tuple(shape), stride, offset, dtype, device, span * dtype.itemsize, order)


def meta_of(tensor: Tensor, offset: int = 0, *, is_on_host: bool = False) -> Meta:
    return make_meta(
        tensor.shape, tensor.stride(), offset, tensor.dtype, HOST if is_on_host else tensor.device
    )


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Kernels choose their loops by strides, and with the loop how they round and draw."""
    meta = meta_of(tensor)
    span = tensor.as_strided([meta.nbytes // tensor.itemsize], [1])
    return span.clone().as_strided(meta.shape, meta.stride)


@dataclass(frozen=True, slots=True)
class OperandRef:
    """Stands in a call's arguments for one of its operands."""

    slot: int


def fill(item: Any, operands: Sequence[Any]) -> Any:
    if type(item) is OperandRef:
        return operands[item.slot]
    if type(item) is dict:
        return {name: fill(each, operands) for name, each in item.items()}
    return [fill(each, operands) for each in item] if type(item) is list else item


@dataclass(frozen=True)
class Wrapped:
    """An op that runs under other settings than the rest of its step, or on copies of what it writes.

    On copies, it returns its own results and then all that it wrote.
    """

    op: OpOverload
    settings: Settings | None = None
    on_copies: bool = False
    reused: tuple[
        int, ...
    ] = ()  # among the tensors that it writes: those that need no copy, as they die here

    @property
    def __name__(self) -> str:
        return str(self.op.overloadpacket.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = arguments_by_name(self.op, args, kwargs)
        names = written_names(self.op, given) if self.on_copies else []
        positions = itertools.count()

        def own_copy(tensor: Tensor) -> Tensor:
            return tensor if next(positions) in self.reused else copy_with_strides(tensor)

        for name in names:
            item = given[name]
            given[name] = own_copy(item) if isinstance(item, Tensor) else [*map(own_copy, item)]
        with under_settings(self.settings) if self.settings else nullcontext():
            returned = (fake_kernel(self.op) if active_fake_mode() is _fake_mode() else self.op)(**given)
        if not self.on_copies:
            return returned
        returns = schema(self.op).returns
        returned = [returned] if len(returns) == 1 else returned or []
        own = [result for result, kind in zip(returned, returns, strict=True) if kind.alias_info is None]
        return own + tensors_in([given[name] for name in names])


@dataclass(frozen=True, slots=True)
class Template:
    """A function and its arguments, with an `OperandRef` for each tensor."""

    function: OpOverload | Wrapped
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def op(self) -> Any:
        return self.function.op if isinstance(self.function, Wrapped) else self.function

    def __call__(self, operands: Sequence[Any]) -> Any:
        return self.function(*fill(self.args, operands), **fill(self.kwargs, operands))

    def with_numbers(self, change: Callable[[Any], Any]) -> "Template":
        """Replaces each length and each scalar. Other integers, such as axes, stay."""

        def visit(item: Any) -> Any:
            if type(item) is list:
                return [visit(each) for each in item]
            return change(item) if type(item) in (int, float) else item

        takes = _number_arguments(self.op)
        args = [visit(item) if takes[at] else item for at, item in enumerate(self.args)]
        return Template(self.function, args, {k: visit(v) if takes[k] else v for k, v in self.kwargs.items()})


@functools.cache
def _number_arguments(op: Any) -> dict[int | str, bool]:
    """By position and by name."""

    def takes_numbers(kind: Any) -> bool:
        is_number = kind.kind() in ("SymIntType", "NumberType", "FloatType", "TensorType")
        return is_number or any(map(takes_numbers, kind.containedTypes()))

    return {
        key: takes_numbers(argument.real_type)
        for at, argument in enumerate(schema(op).arguments)
        for key in (at, argument.name)
    }


class Role(enum.Enum):
    OP = "op"
    DRAW = "draw"  # a random op, whose last operand is its generator's state
    PARAMETER = "parameter"  # an input that is no part of the batch
    DATA = "data"
    ALLOCATION = "allocation"  # of memory that no plan makes, such as the result of an op that ran at once
    RELEASE = "release"  # its operands' memory has been freed
    GRADIENT = "gradient"  # hands its first operand to a leaf, whose hooks may write the others
    STORE = "store"  # copies its first operand over the second, a streamed tensor's backing memory
    SYNC = "sync"


_keys: dict[Any, int] = {}


def _key_of(*parts: Any) -> int:
    return _keys.setdefault(parts, len(_keys))


@dataclass(frozen=True, eq=False, slots=True)
class Subgraph:
    """Ops that go on a tape as one call. Its values are numbered from its operands on."""

    calls: tuple["Call", ...]
    operands: tuple[tuple[int, ...], ...]  # by call
    places: tuple[tuple[str, str], ...]  # by call: its module's path below the caller's, and its line
    results: tuple[int, ...]  # none is a view


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """Two calls have the same `key` if they differ only in their `numbers`."""

    role: Role
    key: int
    numbers: tuple[Number, ...] = ()  # the lengths of its results, and then the numbers among its arguments
    results: tuple[Any, ...] = ()  # a `Meta` for each tensor, and any other result as it is
    views: tuple[int | None, ...] = ()  # by result: the operand whose storage it shares
    template: Template | None = None
    operands: tuple[Meta, ...] = ()
    nesting: Any = None  # the results' slots, nested as the op returns them
    # Of a call that hands its operands to the caller: how many of the first may then be written, and how
    # many stay allocated until a release.
    written: int = 0
    held: int = 0
    settings: Settings | None = None  # under which it was called; None for a view
    subgraph: Subgraph | None = None  # in place of a template. The numbers are those of its calls.

    def parts(self) -> tuple["Call", ...]:
        return self.subgraph.calls if self.subgraph else (self,)

    def device(self) -> torch.device:
        return next((meta.device for meta in self.results if type(meta) is Meta), HOST)

    def scalars(self) -> tuple[Number, ...]:
        return self.numbers[sum(len(meta.shape) for meta in self.results if type(meta) is Meta) :]


@functools.lru_cache(maxsize=2**14)
def tensor_call(role: Role, meta: Meta) -> Call:
    """For an input or an allocation."""
    return Call(role, _key_of(role, meta.layout()), meta.shape, (meta,), (None,))


def subgraph_call(subgraph: Subgraph, results: Sequence[Any], settings: Settings) -> Call:
    calls = subgraph.calls
    key = _key_of(tuple(call.key for call in calls), subgraph.operands, subgraph.results)
    numbers, views = tuple(number for call in calls for number in call.numbers), (None,) * len(results)
    return Call(Role.OP, key, numbers, tuple(results), views, settings=settings, subgraph=subgraph)


@functools.cache
def event_call(role: Role, written: int = 0, held: int = 0) -> Call:
    return Call(role, _key_of(role, written, held), written=written, held=held)


@functools.cache
def _fake_mode() -> Any:
    return FakeTensorMode(allow_fallback_kernels=False)


def fake_of(meta: Meta) -> Tensor:
    fake: Tensor = FakeTensor(_fake_mode(), meta.on("meta"), meta.device)
    return fake


@functools.lru_cache(maxsize=2**14)
def keeping_settings(call: Call) -> Call:
    """The call, for a step whose settings are not its own."""
    if call.settings is None:
        return call
    if call.subgraph is not None:
        subgraph = replace(call.subgraph, calls=tuple(map(keeping_settings, call.subgraph.calls)))
        return subgraph_call(subgraph, call.results, call.settings)
    assert call.template is not None
    own = call.template.function
    if isinstance(own, Wrapped) and own.settings:
        return call
    function = replace(own if isinstance(own, Wrapped) else Wrapped(own), settings=call.settings)
    return replace(
        call, key=_key_of(call.key, call.settings), template=replace(call.template, function=function)
    )


def infer(template: Template, operands: Sequence[Meta], role: Role, settings: Settings | None) -> Call | None:
    """None if the fake kernel cannot tell the results' types. On real operands the op says what is wrong."""
    with real_tensors(), plain_dispatch():
        fakes = list(map(fake_of, operands))
        try:
            with _fake_mode(), without_fake_logs():
                returned = replace(template, function=fake_kernel(template.function))(fakes)
        except Exception:
            return None
    results = list(leaves(returned))
    if not all(map(is_plain, tensors_in(results))):
        return None
    slots = {storage_id(fake): slot for slot, fake in enumerate(fakes)}
    views = tuple(slots.get(storage_id(each)) if isinstance(each, Tensor) else None for each in results)
    on_host = host_results(template.op)
    metas = tuple(
        meta_of(each, each.storage_offset(), is_on_host=slot in on_host) if isinstance(each, Tensor) else each
        for slot, each in enumerate(results)
    )
    numbers: list[Number] = [size for meta in metas if type(meta) is Meta for size in meta.shape]

    def note(number: int | float) -> type:
        numbers.append(number.hex() if isinstance(number, float) else number)
        return type(number)

    bare = template.with_numbers(note)
    layouts = tuple(meta.layout() if type(meta) is Meta else type(meta) for meta in metas)
    key = _key_of(template.function, role, repr((bare.args, bare.kwargs)), layouts, views)
    nesting = _nesting_of(returned, iter(range(len(results))))
    return Call(
        role, key, tuple(numbers), metas, views, template, tuple(operands), nesting, settings=settings
    )


def _nesting_of(returned: Any, slots: Iterator[int]) -> Any:
    if isinstance(returned, list | tuple):
        return [_nesting_of(item, slots) for item in returned]
    return OperandRef(next(slots))
