"""Times a step on the stand-in's clock, at an RTX 4090's peak rates. The stand-in times copies and waits."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

FLOPS, BANDWIDTH, LINK, LAUNCH, HOST_BANDWIDTH = 165e12, 1008e9, 25e9, 5e-6, 40e9
LARGE = 2**16  # elements; the host's work on larger tensors is charged and not done

aten, standin = torch.ops.aten, ctypes.CDLL(None)
host_seconds = ctypes.c_double.in_dll(standin, "standin_seconds")
ctypes.c_double.in_dll(standin, "standin_link_rate").value = LINK


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def bytes_touched(t: Tensor) -> int:
    return int(
        t.element_size() * math.prod(n for n, stride in zip(t.shape, t.stride(), strict=True) if stride)
    )


def written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    return tensors(
        [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    )


class Clock(TorchDispatchMode):
    """Charges each kernel to its stream, and each op of the host to the host."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads = tensors((args, kwargs))
        if any(isinstance(t, FakeTensor) for t in reads) or torch._C._get_dispatch_mode(
            torch._C._TorchDispatchModeKey.FAKE
        ):
            return op(*args, **kwargs)
        if any(type(t) not in (Tensor, nn.Parameter) for t in reads):
            return NotImplemented  # that subclass comes back with plain tensors
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        is_free = op.is_view or op.namespace != "aten" or torch.Tag.inplace_view in op.tags
        is_free = is_free or any(
            word in op.__name__ for word in ("empty", "unsafe_view", "record_stream", "is_pinned", "resize")
        )
        places = {t.device.type for t in reads if t.dim()} | {
            torch.device(kwargs.get("device") or "cpu").type
        } - {"cpu"}
        if is_free or "meta" in places:
            return op(*args, **kwargs)
        if places == {"cpu"} and any(t.numel() >= LARGE for t in reads):
            return self.on_host(op, args, kwargs, reads)
        out = op(*args, **kwargs)
        results = written(op, args, kwargs) or tensors(out)
        if (
            places <= {"cuda"}
            and any(t.is_cuda for t in results)
            and all(t.is_cuda or not t.dim() for t in reads)
        ):
            formula = flop_registry.get(op.overloadpacket)
            flops = formula(*args, **kwargs, out_val=out) if formula else 0
            if dict(zip((a.name for a in op._schema.arguments), args, strict=False), **kwargs).get(
                "is_causal"
            ):
                flops /= 2
            shape_only = "_like" in op.__name__ or op.__name__.startswith(("new_", "zero_", "fill_"))
            moved = sum(map(bytes_touched, results if shape_only else reads + results))
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            standin.standin_run_kernel(
                stream, ctypes.c_double(max(flops / FLOPS, moved / BANDWIDTH) + LAUNCH)
            )
        return out

    def on_host(self, op: Any, args: Any, kwargs: Any, reads: list[Tensor]) -> Any:
        if results := written(op, args, kwargs):
            out = results[0] if op._schema.returns else None
        elif op is aten._pin_memory.default:
            out = torch.empty_like(args[0], pin_memory=True)
        else:
            on_meta = tree_map_only(
                Tensor,
                lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
                (args, kwargs),
            )
            settings = {
                key: value for key, value in on_meta[1].items() if key not in ("device", "pin_memory")
            }

            def allocate(t: Tensor) -> Tensor:
                made = torch.empty_strided(
                    t.shape, t.stride(), dtype=t.dtype, pin_memory=bool(kwargs.get("pin_memory"))
                )
                return made.zero_() if t.numel() < LARGE else made

            out = tree_map_only(Tensor, allocate, op(*on_meta[0], **settings))
        host_seconds.value += sum(map(bytes_touched, reads + (results or tensors(out)))) / HOST_BANDWIDTH
        return out
