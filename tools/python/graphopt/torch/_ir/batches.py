"""Flattens a step's nested arguments, names them as the exported file does, and finds its loss."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from graphopt.torch._compat.tensors import tree_flatten_with_path
from graphopt.torch._ir.arguments import Context, encode
from graphopt.torch._ir.devices import HOST, Devices

Call = dict[str, Any]


def call_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Positional arguments come first, as `arg0` and so on."""
    return {f"arg{position}": value for position, value in enumerate(args)} | dict(kwargs)


def name_arguments(call: Call) -> dict[str, Any]:
    """The leaves, as `arg0`, `labels` or `batch.images.0`."""
    return {
        ".".join(str(step).strip("[].'") for step in path): leaf
        for path, leaf in tree_flatten_with_path(call)[0]
    }


def tensor_names(call: Call) -> list[str]:
    return sorted(name for name, leaf in name_arguments(call).items() if isinstance(leaf, Tensor))


def fixed_arguments(call: Call) -> dict[str, Any]:
    """The leaves that are not tensors, in JSON. A trace is specialized to their values."""
    leaves = {name: leaf for name, leaf in name_arguments(call).items() if not isinstance(leaf, Tensor)}
    return {name: encode(leaf, [], Context(Devices(HOST))) for name, leaf in leaves.items()}


def is_opaque(value: Any) -> bool:
    """Whether it is an object that pytree cannot flatten, such as a dataclass or a NumPy array."""
    return fixed_arguments({"it": value}) == {"it": {"object": 0}}


def loss_in(output: Any) -> Any:
    """The "loss" of what a model returns, or else its first tensor that has a gradient."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    items = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, tuple | list)
        else [output]
    )
    return next((each for each in items if isinstance(each, Tensor) and each.requires_grad), output)
