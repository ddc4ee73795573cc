"""Converts tensor types to and from graphopt JSON, with dynamic dimensions as formulas."""

import ast
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch

from graphopt.torch._compat.shapes import size_hint
from graphopt.torch._compat.tensors import storage_id

ELEMENTS = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c64",
    torch.complex128: "c128",
}
_DTYPES = {name: dtype for dtype, name in ELEMENTS.items()}
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}
_GUESS = 4096  # for a size that depends on the data


def example(size: int | torch.SymInt) -> int:
    """A size's value at the example inputs. Asking adds no guard."""
    return size if isinstance(size, int) else size_hint(size.node.shape_env, size.node.expr, _GUESS)


def element_name(dtype: torch.dtype) -> str:
    return ELEMENTS.get(dtype) or f"u{8 * dtype.itemsize}"


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def storage_of(node: torch.fx.Node | None) -> int | None:
    """An id of the node's storage, equal for nodes whose values alias."""
    value = node and node.meta.get("val")
    return storage_id(value) if is_dense(value) else None


def example_shape(tensor: torch.Tensor) -> list[int]:
    return [example(size) for size in tensor.shape]


def example_bytes(tensor: torch.Tensor) -> int:
    return int(tensor.element_size()) * math.prod(example_shape(tensor))


def dim_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    strides = [example(stride) for stride in tensor.stride()]
    long = [axis for axis, size in enumerate(example_shape(tensor)) if size != 1]
    ranked = iter(sorted(long, key=lambda axis: -strides[axis]))
    return [next(ranked) if axis in long else axis for axis in range(tensor.dim())]


def _dims_of(text: str) -> list[str]:
    return [dim for dim in text.partition("[")[2][:-1].split(",") if dim]


def dynamic_axes(text: str) -> list[int]:
    """Of a type such as `f32[4,2*n]`."""
    return [axis for axis, dim in enumerate(_dims_of(text)) if not dim.isdigit()]


def bytes_of(text: str, sizes: Mapping[str, Any]) -> int:
    """Of such a type, with these sizes for its names. What is no tensor has none."""

    def value(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return int(_ARITHMETIC[type(node.op)](value(node.left), value(node.right)))
        return int(sizes[node.id] if isinstance(node, ast.Name) else node.value)

    dtype = _DTYPES.get(text.partition("[")[0])
    dims = (int(dim) if dim.isdigit() else value(ast.parse(dim, mode="eval").body) for dim in _dims_of(text))
    return 0 if dtype is None else dtype.itemsize * math.prod(dims)


def autocast_type(device: torch.device) -> str | None:
    """What autocast now casts to on this kind of device, if it is on."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return ELEMENTS[torch.get_autocast_dtype(device.type)] if is_on else None


def parse_type(text: str) -> tuple[torch.dtype, list[int | None]]:
    """The element type and the shape, with None for a dynamic dimension."""
    element, _, dims = text.replace(" ", "").removesuffix("]").partition("[")
    return _DTYPES[element], [int(dim) if dim.isdigit() else None for dim in dims.split(",") if dim]


class TypeSpeller:
    """Formats types as text, and collects the example size of each dynamic dimension in them."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.names: dict[Any, str] = {}  # by SymPy expression
        self._formulas: dict[Any, str] = {}

    def __call__(self, value: Any) -> str:
        if not is_dense(value):
            return "none" if value is None else "opaque"
        return f"{element_name(value.dtype)}[{','.join(map(self._dimension, value.shape))}]"

    def _dimension(self, size: int | torch.SymInt) -> str:
        if isinstance(size, int):
            return str(size)
        expression = size.node.expr
        if expression not in self._formulas:
            self._formulas[expression] = self._formula(expression.expand(), size.node.shape_env)
        return self._formulas[expression]

    def _formula(self, polynomial: Any, shapes: Any) -> str:
        text = ""
        for term in sorted(polynomial.as_ordered_terms(), key=lambda term: term.could_extract_minus_sign()):
            coefficient, product = term.as_coeff_Mul(rational=True)
            if not coefficient.is_Integer:
                return self._name(polynomial, shapes)
            factors = [] if abs(coefficient) == 1 and product != 1 else [str(abs(coefficient))]
            for factor in product.as_ordered_factors() if product != 1 else []:
                base, power = factor.as_base_exp()
                base, power = (base, power) if power.is_Integer and power > 0 else (factor, 1)
                factors += [self._name(base, shapes)] * int(power)
            text += ("-" if coefficient < 0 else "+") + "*".join(factors)
        return text[1:] if text[0] == "+" else "0" + text

    def _name(self, expression: Any, shapes: Any) -> str:
        """What formulas cannot express, such as a division, gets a name of its own."""
        default = str(expression) if expression.is_Symbol else f"derived{len(self.names)}"
        name = self.names.setdefault(expression, default)
        self.sizes[name] = max(0, size_hint(shapes, expression, _GUESS))
        return name
