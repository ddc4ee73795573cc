"""Calls of ATen ops with real tensors, and how the runtime's results differ from PyTorch's.

Many calls go into one program, each with inputs of its own, so that the runtime starts once for all of them.
"""

import contextlib
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from graphopt._core.executable import find_program
from graphopt.torch._ir.arguments import Context, encode, signature_of
from graphopt.torch._ir.devices import HOST, Devices
from graphopt.torch._ir.types import ELEMENTS, dim_order

Json = dict[str, Any]
aten = torch.ops.aten
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-7, torch.bfloat16: 2e-2, torch.float16: 4e-3}


def _storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy with the same strides and offset."""
    tensor = tensor.detach()
    return _storage(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass
class Call:
    op: Any
    given: dict[str, Any]  # the arguments by name
    expected: list[Any]  # the results, and then the arguments that it writes

    @classmethod
    def make(cls, op: Any, *args: Any, **kwargs: Any) -> "Call":
        """Has PyTorch make the call, on copies."""
        given = tree_map_only(
            Tensor, snapshot, dict(zip(signature_of(op).arguments, args, strict=False)) | kwargs
        )
        used = tree_map_only(Tensor, snapshot, given)
        results = tree_leaves(op(**used)) if signature_of(op).returns else [op(**used)][:0]
        return cls(op, given, results + [used[name] for name in _written(op)])

    def in_float64(self) -> "Call":
        given = tree_map_only(Tensor, lambda x: x.double() if x.dtype == torch.float32 else x, self.given)
        if any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in tree_leaves(given)):
            with contextlib.suppress(RuntimeError):  # it may have no kernel
                return Call(self.op, self.given, Call.make(self.op, **given).expected)
        return self


def _written(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


class Program:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.ops: list[Json] = []
        self.outputs: list[str] = []
        self.owners: list[int] = []  # for each op, the number of its call

    def add_op(self, name: Any, operands: list[str | None], attrs: Json, results: list[Any]) -> list[str]:
        names = [f"v{len(self.ops)}.{i}" for i in range(len(results))]
        orders = [dim_order(each) if isinstance(each, Tensor) else [] for each in results]
        values = [_value(*pair) for pair in zip(names, results, strict=True)]
        facts = {"pure": True, "dim_orders": orders}
        self.ops.append({"op": str(name), "in": operands, "out": values, "attrs": attrs, "facts": facts})
        return names

    def add_tensor(self, tensor: Tensor) -> str:
        """Its whole storage is an input, so that the op sees PyTorch's strides."""
        name = f"x{len(self.tensors)}"
        self.tensors[name] = _storage(tensor)
        attrs = {
            "size": [*tensor.shape],
            "stride": [*tensor.stride()],
            "storage_offset": tensor.storage_offset(),
        }
        return self.add_op(aten.as_strided.default, [name], attrs, [tensor])[0]

    def add_call(self, call: Call, number: int) -> list[str | None]:
        """Returns the output that each expected value is to be found in."""
        operands: list[str | None] = []
        attrs, by_argument = {}, {}

        def spell(item: Any) -> Any:
            if isinstance(item, Tensor):
                operands.append(self.add_tensor(item))
                return {}
            return (
                [*map(spell, item)]
                if isinstance(item, list | tuple)
                else encode(item, [], Context(Devices(HOST)))
            )

        for name, argument in signature_of(call.op).arguments.items():
            item = call.given.get(name)
            if argument.is_tensor and item is None:
                operands.append(None)
            elif argument.is_tensor and isinstance(item, Tensor):
                spell(item)
                by_argument[name] = operands[-1]
            elif name in call.given:
                attrs[name] = spell(item)
        written = _written(call.op)
        results = call.expected[: len(call.expected) - len(written)]
        outputs: list[str | None] = []
        for name, result in zip(self.add_op(call.op, operands, attrs, results), results, strict=True):
            if isinstance(result, int | float):
                (name,) = self.add_op(
                    aten.scalar_tensor.default, [name], {"s": {}}, [torch.tensor(0.0).double()]
                )
            outputs.append(None if result is None else name)
        outputs += [by_argument[name] for name in written]
        self.outputs += filter(None, outputs)
        self.owners += [number] * (len(self.ops) - len(self.owners))
        return outputs

    def run(self, folder: Path, device: str) -> subprocess.CompletedProcess[str]:
        inputs = [_value(*pair) for pair in self.tensors.items()]
        document = {
            "format": "graphopt",
            "version": 1,
            "inputs": inputs,
            "ops": self.ops,
            "outputs": self.outputs,
        }
        (folder / "calls.json").write_text(json.dumps(document))
        save_file({name: tensor.clone() for name, tensor in self.tensors.items()}, folder / "inputs")
        words = ["run", "calls.json", device, "--inputs=inputs", "--save=results", "--poison"]
        return subprocess.run(
            [find_program(), *words], cwd=folder, capture_output=True, text=True, check=False
        )


def _value(name: str, item: Any) -> Json:
    if not isinstance(item, Tensor):
        return {"name": name, "type": "none" if item is None else "opaque"}
    return {"name": name, "type": f"{ELEMENTS[item.dtype]}[{','.join(map(str, item.shape))}]"}


def faults(calls: list[Call], folder: Path, device: str = "--device=cpu") -> list[str | None]:
    """For each call, what is wrong with the runtime's results, or why there are none."""
    program = Program()
    outputs = [program.add_call(call, number) for number, call in enumerate(calls)]
    done = program.run(folder, device)
    if done.returncode == 0:
        results = load_file(folder / "results")
        found = ([results.get(f"output:{name}") for name in names] for names in outputs)
        # Where rounding is magnified, PyTorch's float32 may be the one that is further from the truth.
        return [
            _fault(call, own) and _fault(call.in_float64(), own)
            for call, own in zip(calls, found, strict=True)
        ]
    if len(calls) == 1:
        return [" ".join(done.stderr.split())]
    # Tries the call that the message names by itself, or else halves the list.
    named = re.search(r"\bop (\d+) ", done.stderr)
    at = program.owners[int(named[1])] if named else len(calls) // 2
    parts = (calls[:at], calls[at : at + 1], calls[at + 1 :])
    return [fault for part in parts if part for fault in faults(part, folder, device)]


def _fault(call: Call, found: list[Any]) -> str | None:
    name = call.op.overloadpacket.__name__
    if [own is None for own in found] != [want is None for want in call.expected]:
        return "a result is missing"
    pairs = [
        (own, torch.as_tensor(want, dtype=own.dtype))
        for own, want in zip(found, call.expected, strict=True)
        if want is not None
    ]
    try:
        if torch.Tag.nondeterministic_seeded in call.op.tags and "attention" not in name:
            _assert_alike_at_random(call, pairs)
        else:
            for own, want in _specified(name, call, pairs):
                bound = TOLERANCE.get(want.dtype, 0)
                torch.testing.assert_close(own, want, rtol=bound, atol=bound, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def _specified(name: str, call: Call, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Leaves out what PyTorch does not promise, and puts what it does promise in its place."""
    if "empty" in name:
        return []
    if name == "_embedding_bag":  # the rest depend on which of PyTorch's kernels ran
        return pairs[:1]
    if name == "topk" or (name == "sort" and not call.given.get("stable")):  # ties may come in any order
        (values, wanted), (positions, _) = pairs
        axis, source = call.given.get("dim", -1), call.given["self"]
        if call.given.get("sorted") is False:
            wanted = wanted.sort(axis, descending=call.given.get("largest", True)).values
        return [(values, wanted), (source.gather(axis, positions) if positions.numel() else values, wanted)]
    return pairs


def _assert_alike_at_random(call: Call, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """The generators differ, so the draws are held to Kolmogorov and Smirnov's test, at odds of 1e-6."""
    if call.op is aten.native_dropout.default:
        (result, _), (mask, _) = pairs
        rate = call.given["p"] if call.given["train"] in (None, True) else 0
        torch.testing.assert_close(result, call.given["input"] * mask / (1 - rate if rate < 1 else 1))
    own, want = (tensor.flatten().double().sort().values for tensor in pairs[-1])
    if call.op is aten.randperm.default:
        assert torch.equal(own, want), "it is no permutation"
    points = torch.cat([own, want])
    gaps = (torch.searchsorted(own, points, right=True) - torch.searchsorted(want, points, right=True)).abs()
    assert (gaps <= 3.81 * len(own) ** 0.5).all(), "the draws have another distribution"
