"""Operators and tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._ops import _OpNamespace as OpNamespace
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpNamespace",
    "OpOverload",
    "OpOverloadPacket",
    "is_fake",
    "run_and_save_rng_state",
    "run_with_rng_state",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map_only",
]


_Tensor = TypeVar("_Tensor", bound=Tensor)


def schema(op: OpOverload) -> Any:
    return op._schema


def has_side_effect(op: OpOverload) -> bool:
    return op in fx.node._side_effectful_functions


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def holders_of_storage(storage: int) -> int:
    """How many tensors there are of a storage that `storage_id` has named."""
    return int(torch._C._storage_Use_Count(storage)) - 1  # its Python object holds it too


def id_of_storage(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def static_layout(tensor: Tensor) -> tuple[Any, ...] | None:
    """All of a tensor but its storage, or None if its sizes are dynamic."""
    if tensor._has_symbolic_sizes_strides:
        return None
    device = getattr(tensor, "fake_device", None) or tensor.device
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, device, tensor.is_conj()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_plain(tensor: Tensor) -> bool:
    """Whether its type, shape, strides and device say all about it but its data."""
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (is_odd or tensor._is_zerotensor())


def with_math_bits(tensor: _Tensor, like: Tensor) -> _Tensor:
    """Gives `tensor` the conjugate and negative bits of `like`, in place."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def requiring_grad_like(data: Tensor, operand: Tensor) -> Tensor:
    """For a kernel that gets `data` in place of `operand`. Some skip what only a backward pass needs."""
    return data.detach().requires_grad_() if operand.requires_grad and torch.is_grad_enabled() else data


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The strided tensors that hold its memory."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout == torch.sparse_csr:
        return [tensor.col_indices(), tensor.values()]
    return (
        [tensor]
        if tensor.layout == torch.strided and not (tensor.is_nested or tensor._is_zerotensor())
        else []
    )


def convolution_backend(*args: Any) -> str:
    """For the arguments of `aten.convolution`."""
    return str(torch._C._select_conv_backend(*args).name)


def version_of(tensor: Tensor) -> int:
    """How often a tensor, or any view of it, has been written."""
    return 0 if tensor.is_inference() else int(tensor._version)


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """Copies by a foreach op, which takes a few kernel launches rather than one for each tensor."""
    return list(torch._foreach_mul(tensors, 1))


@contextmanager
def real_tensors() -> Iterator[None]:
    """Suspends fake mode and tracing, so that ops compute real values."""
    with unset_fake_temporarily(), _disable_current_modes(), no_autocast():
        yield


def no_autocast() -> AbstractContextManager[None]:
    """Turns autocast off for every kind of device."""
    context: AbstractContextManager[None] = torch._C._DisableAutocast()
    return context


def decompose(
    function: Callable[..., Any], examples: list[Tensor], keeps: Callable[[OpOverload], bool]
) -> fx.Graph:
    """Traces `function` without writes, and with all ops decomposed but those that it `keeps`."""
    table = {
        op: rule
        for op, rule in {**decomposition_table, **core_aten_decompositions()}.items()
        if not keeps(op)
    }
    with real_tensors(), no_autocast(), FakeTensorMode(), torch.no_grad():
        fakes = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in examples]
        traced = make_fx(function, table)(*fakes)
        traced = make_fx(torch.func.functionalize(traced), table)(*fakes)
    traced.graph.eliminate_dead_code()
    return traced.graph


def fake_mode_of(example: Any) -> Any:
    return torch._guards.detect_fake_mode(example)


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def generate_code(graph: fx.Graph) -> tuple[Callable[..., Any], dict[int, int]]:
    """A function that takes a module and the graph's inputs, and by line the position of that line's node."""
    code = graph.python_code("self")
    exec(compile(code.src, "<graphopt plan>", "exec"), code.globals)
    function = code.globals.pop("forward")
    first = function.__code__.co_firstlineno
    return function, {first + line: node for line, node in code._lineno_map.items() if node is not None}
