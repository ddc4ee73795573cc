"""The calls of ATen ops that PyTorch's own OpInfo samples make, in their forward and backward passes."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from aten_calls import TOLERANCE, Call, snapshot
from graphopt._core.executable import runnable_ops
from manual import tileable_ops

aten = torch.ops.aten
DTYPES = (torch.float32, torch.int64, torch.bool)
ELEMENTS = {*TOLERANCE, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
LAYOUT_QUERIES = (aten.sym_numel.default, aten.sym_storage_offset.default, aten.sym_is_contiguous.default)
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# Slow to sample, and they add no call of an op that is wanted here. The last needs a GPU.
LEFT_OUT = ("linalg.", "sparse", "special.", "jiterator")
MOST_BYTES = 2**20


def find_op(name: str) -> Any:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")


def all_ops() -> list[Any]:
    names = torch._C._dispatch_get_all_op_names()
    return [find_op(name) for name in sorted(names) if name.startswith(("aten::", "_c10d_functional::"))]


def core_ops() -> list[Any]:
    return [op for op in all_ops() if torch.Tag.core in op.tags]


def rows_of_ops_without_rule() -> Iterator[str]:
    """For docs/coverage.md. No tape has an op that works in place, or one that PyTorch always decomposes."""
    elementwise = [
        op
        for op in all_ops()
        if torch.Tag.pointwise in op.tags and not op.has_kernel_for_dispatch_key(COMPOSITE)
    ]
    for title, ops in (("Core ATen", core_ops()), ("Elementwise", elementwise)):
        names = {op.overloadpacket.__name__ for op in ops}
        names = {name for name in names if not name.endswith("_") and not name.startswith("sym_")}
        lacking = sorted(names - set(tileable_ops("PyTorch")))
        yield f"| {title} | {len(names) - len(lacking)} of {len(names)} | {', '.join(lacking)} |"


def has_lowering(op: Any) -> bool:
    return str(op).removesuffix(".default") in runnable_ops()


def _equivalents(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """A call, and the same arguments for the overloads that only tracing makes of it."""
    yield op, args, kwargs
    name, overload = op.overloadpacket.__name__, op._overloadname
    if name.endswith("_") and hasattr(getattr(aten, name[:-1], None), overload):
        yield getattr(getattr(aten, name[:-1]), overload), args, kwargs
    scalar = overload.replace("Tensor", "Scalar")
    has_number = len(args) > 1 and isinstance(args[1], Tensor) and args[1].dim() == 0
    if has_number and scalar != overload and hasattr(op.overloadpacket, scalar):
        yield getattr(op.overloadpacket, scalar), (args[0], args[1].item(), *args[2:]), kwargs
    if op is aten._embedding_bag_forward_only.default:
        yield aten._embedding_bag.default, args, kwargs
    if op is aten.dropout.default:
        yield aten.native_dropout.default, args, kwargs
    if op is aten.atan2.default:
        yield aten.atan2.out, args, {"out": op(*args)}
    if op is aten.native_batch_norm.default and args[3] is None:
        yield aten._native_batch_norm_legit.no_stats, (*args[:3], *args[5:]), {}
    if op is aten.native_batch_norm.default and args[3] is not None:
        yield aten._native_batch_norm_legit_functional.default, args, {}
        yield aten._native_batch_norm_legit_no_training.default, (*args[:5], *args[6:]), {}
    if op is aten.clone.default and args[0].dim() > 0:
        yield from ((query, args[:1], {}) for query in LAYOUT_QUERIES)
        yield from ((query, (args[0], -1), {}) for query in (aten.sym_size.int, aten.sym_stride.int))


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.wanted = {*core_ops(), *filter(has_lowering, all_ops())}
        self.calls: dict[Any, list[Call]] = defaultdict(list)
        self.seen: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if all(
            each.layout == torch.strided and each.untyped_storage().nbytes() <= MOST_BYTES for each in tensors
        ):
            for call in _equivalents(op, args, kwargs):
                self.record(*call)
        if torch.is_inference_mode_enabled() and torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), COMPOSITE
        ):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        return op(*args, **kwargs)

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if op not in self.wanted:
            return
        key = repr(
            (op, tree_map_only(Tensor, lambda each: (each.dtype, each.shape, each.stride()), (args, kwargs)))
        )
        if key not in self.seen:
            self.seen.add(key)
            with contextlib.suppress(RuntimeError):  # an overload that does not take these arguments
                self.calls[op].append(Call.make(op, *args, **kwargs))


def _run_sample(info: Any, sample: Any, recorder: _Recorder) -> None:
    def call(convert: Any) -> list[Tensor]:
        given = tree_map_only(Tensor, convert, (sample.input, sample.args, sample.kwargs))
        return [
            each for each in tree_leaves(info.op(given[0], *given[1], **given[2])) if isinstance(each, Tensor)
        ]

    with torch.inference_mode(), recorder:  # where ops that are made of others arrive whole
        call(snapshot)
    if info.supports_autograd:
        results = [
            each for each in call(lambda x: snapshot(x).requires_grad_(x.requires_grad)) if each.requires_grad
        ]
        gradients = [torch.randn_like(each) for each in results]
        with recorder:
            torch.autograd.backward(results, gradients)


def _is_real(call: Call) -> bool:
    """Complex numbers come from float32 samples of the Fourier transforms. They count for those ops alone."""
    tensors = [leaf for leaf in tree_leaves((call.given, call.expected)) if isinstance(leaf, Tensor)]
    return "fft" in str(call.op) or all(
        each.dtype in ELEMENTS and each.layout == torch.strided for each in tensors
    )


def _thinned(items: list[Any], most: int | None) -> list[Any]:
    return items[:: -(-len(items) // most)] if most and items else items


def sampled_calls(most_samples: int | None = None, most_calls: int | None = None) -> dict[Any, list[Call]]:
    """By op, for Core ATen and all else with a lowering. The limits are for each OpInfo and each op."""
    torch.manual_seed(0)
    recorder = _Recorder()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in DTYPES:
            for info in op_db:
                if dtype not in info.supported_dtypes("cpu") or info.name.startswith(LEFT_OUT):
                    continue
                trains = dtype.is_floating_point and info.supports_autograd
                samples = info.sample_inputs("cpu", dtype, requires_grad=trains, set_seed=False)
                for sample in _thinned([*islice(samples, most_samples and 8 * most_samples)], most_samples):
                    with contextlib.suppress(
                        RuntimeError, NotImplementedError
                    ):  # not all can be differentiated
                        _run_sample(info, sample, recorder)
    return {
        op: _thinned(kept, most_calls)
        for op, calls in recorder.calls.items()
        if (kept := [*filter(_is_real, calls)])
    }
