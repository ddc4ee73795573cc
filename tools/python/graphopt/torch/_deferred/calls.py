"""An op with its arguments and the types of its tensors. Each distinct call is worked out once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._deferred._private import NEEDS_DATA, FakeTensor, FakeTensorMode, without_fake_logs
from graphopt.torch._ir.devices import HOST
from graphopt.torch._ir.facts import host_results
from graphopt.torch._ir.types import dim_order
from graphopt.torch._private import real_tensors, schema, storage_id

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
        return (self.shape, self.dtype, self.device, self.order) == (
            other.shape,
            other.dtype,
            other.device,
            other.order,
        )

    def is_row_major(self) -> bool:
        return (
            self.order == tuple(sorted(self.order)) and self.nbytes == self.elements() * self.dtype.itemsize
        )

    def elements(self) -> int:
        return int(torch.Size(self.shape).numel())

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


def is_plain(tensor: Tensor) -> bool:
    """Whether a `Meta` describes it."""
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not is_odd


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A real kernel may give other strides than its fake twin. This copies a result that has."""
    if tensor.dim() != len(order) or dim_order(tensor) == list(order):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@dataclass(frozen=True, slots=True)
class Hole:
    """Stands in a call's arguments for one of its operands."""

    slot: int


def fill(item: Any, operands: Sequence[Any]) -> Any:
    if type(item) is Hole:
        return operands[item.slot]
    return [fill(each, operands) for each in item] if type(item) is list else item


def leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, list | tuple):
        for item in result:
            yield from leaves(item)
    else:
        yield result


class Template:
    """A function and its arguments, with holes for the operands."""

    __slots__ = ("_holes", "_keyword_holes", "args", "function", "kwargs")

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, list(args), kwargs
        self._holes = [at for at, item in enumerate(args) if Hole in map(type, leaves(item))]
        self._keyword_holes = Hole in map(type, leaves(list(kwargs.values())))

    @property
    def op(self) -> Any:
        return getattr(self.function, "wrapped", self.function)

    def __call__(self, operands: Sequence[Any]) -> Any:
        args, kwargs = self.args.copy(), self.kwargs
        for at in self._holes:
            args[at] = fill(args[at], operands)
        if self._keyword_holes:
            kwargs = {name: fill(item, operands) for name, item in kwargs.items()}
        return self.function(*args, **kwargs)

    def with_numbers(self, replace: Callable[[Any], Any]) -> "Template":
        """Replaces each length and each scalar.

        Other integers, such as axes, are not numbers in this sense.
        """

        def visit(item: Any) -> Any:
            if type(item) is list:
                return [visit(each) for each in item]
            return replace(item) if type(item) in (int, float) else item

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


_forms: dict[Any, int] = {}


def form_number(form: Any) -> int:
    return _forms.setdefault(form, len(_forms))


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """Two calls have the same `form` if they differ only in their `numbers`."""

    form: int
    numbers: tuple[Number, ...]  # the lengths of its results, and then the numbers among its arguments
    results: tuple[Any, ...]  # a `Meta` for each tensor, and any other result as it is
    template: Template | None = None  # an input and a stop have none
    operands: tuple[Meta, ...] = ()
    views: tuple[int | None, ...] = ()  # by result: the operand whose storage it shares
    nesting: Any = None  # the results' slots, nested as the op returns them
    role: str = "op"  # or `write`, `draw`, `parameter`, `data`, `stop` or `end`
    # A stop's operands are, in order: values given to the caller, values lent, and earlier ones now let go.
    given: int = 0
    lent: int = 0


@functools.lru_cache(maxsize=2**14)
def input_call(meta: Meta, role: str) -> Call:
    return Call(form_number((role, meta.layout())), meta.shape, (meta,), views=(None,), role=role)


@functools.cache
def stop_call(role: str, given: int, lent: int) -> Call:
    return Call(form_number((role, given, lent)), (), (), role=role, given=given, lent=lent)


@functools.cache
def _fake_mode() -> Any:
    return FakeTensorMode(allow_fallback_kernels=False)


def fake_of(meta: Meta) -> Tensor:
    fake: Tensor = FakeTensor(_fake_mode(), meta.on("meta"), meta.device)
    return fake


def on_fakes(template: Template, operands: Sequence[Meta]) -> tuple[list[Tensor], Any]:
    with real_tensors():
        fakes = list(map(fake_of, operands))
        with _fake_mode(), without_fake_logs():
            return fakes, template(fakes)


def on_zeros(template: Template, operands: Sequence[Meta]) -> tuple[list[Tensor], Any]:
    zeros = [meta.on(meta.device, torch.zeros) for meta in operands]
    return zeros, template(zeros)


def infer(template: Template, operands: Sequence[Meta], role: str, may_run: bool) -> Call | None:
    """None if the results' types cannot be known without the data.

    Fake kernels refuse some calls that real ones take. With `may_run`, such a call is tried on zeros.
    """
    try:
        examples, returned = on_fakes(template, operands)
    except NEEDS_DATA:
        return None
    except Exception:
        try:
            if not may_run:
                return None
            examples, returned = on_zeros(template, operands)
        except Exception:  # on its real operands, the op will say what is wrong
            return None
    results = list(leaves(returned))
    if any(isinstance(result, Tensor) and not is_plain(result) for result in results):
        return None
    storages = list(map(storage_id, examples))
    views = tuple(
        storages.index(storage_id(result))
        if isinstance(result, Tensor) and storage_id(result) in storages
        else None
        for result in results
    )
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
    form = form_number((template.function, role, repr((bare.args, bare.kwargs)), layouts, views))
    nesting = _nesting_of(returned, iter(range(len(results))))
    return Call(form, tuple(numbers), metas, template, tuple(operands), views, nesting, role)


def _nesting_of(returned: Any, slots: Iterator[int]) -> Any:
    return (
        [_nesting_of(item, slots) for item in returned]
        if isinstance(returned, list | tuple)
        else Hole(next(slots))
    )
