"""Which traced values would share memory in eager mode, and how to take the same views of eager tensors."""

from collections.abc import Callable, Container
from typing import Any

import paddle
from paddle import Tensor
from paddle.pir import Operation, Value
from paddle.utils import inplace_utils

from graphopt._core.executable import GraphoptError

_VIEWS = {
    *inplace_utils.stride_ops,
    *(f"pd_op.{name}" for name in ("share_data_", "view_shape", "view_dtype", "as_strided", "as_complex")),
    *(f"pd_op.{name}" for name in ("expand", "tensor_unfold", "split_with_num")),
} - {"pd_op.index_select"}  # it copies, unless its index is a number

# The arguments after the tensor. A number is the position of a constant operand, and a name is an attribute.
_ARGUMENTS: dict[str, tuple[int | str, ...]] = {
    "as_complex": (),
    "as_real": (),
    "diagonal": ("offset", "axis1", "axis2"),
    "expand": (1,),
    "flatten": ("start_axis", "stop_axis"),
    "imag": (),
    "real": (),
    "reshape": (1,),
    "slice": ("axes", 1, 2, "infer_flags", "decrease_axis"),
    "split": (1, 2),
    "split_with_num": ("num", 1),
    "squeeze": (1,),
    "strided_slice": ("axes", 1, 2, 3),
    "transpose": ("perm",),
    "unbind": ("axis",),
    "unsqueeze": (1,),
}


def is_view(op: Operation) -> bool:
    """Whether its results would share the memory of its first operand."""
    if op.name() == "builtin.split":
        return is_view(op.operand_source(0).get_defining_op())
    return op.name() in _VIEWS


def base_of(value: Value) -> Value:
    """The value whose memory `value` would have in eager mode."""
    while is_view(value.get_defining_op()):
        value = value.get_defining_op().operand_source(0)
    return value


def view_taker(value: Value, made_contiguous: Container[int]) -> Callable[[Tensor], Tensor]:
    """What gives `value` in eager mode, from the tensor for `base_of(value)`.

    `made_contiguous` has the hashes of the values on which the layer has called `contiguous`.
    """
    op = value.get_defining_op()
    if not is_view(op):
        return lambda base: base
    source, take = view_taker(op.operand_source(0), made_contiguous), _eager_op(op, value.index())
    stops, is_contiguous = value.stop_gradient, value.hash() in made_contiguous

    def view(base: Tensor) -> Tensor:
        with paddle.set_grad_enabled(paddle.is_grad_enabled() and not stops):
            taken = take(source(base))
            return taken.contiguous() if is_contiguous else taken

    return view


def _eager_op(op: Operation, result: int) -> Callable[[Any], Any]:
    name = op.name().removeprefix("pd_op.")
    if name == "builtin.split":
        return lambda members: members[result]
    if name == "share_data_":
        return lambda tensor: tensor.detach()
    if name not in _ARGUMENTS:
        raise _refusal(op)
    arguments = [
        op.attrs()[each] if isinstance(each, str) else _constant(op, each) for each in _ARGUMENTS[name]
    ]
    return lambda tensor: getattr(paddle._C_ops, name)(tensor, *arguments)


def _constant(op: Operation, position: int) -> Any:
    source = op.operand_source(position).get_defining_op()
    if source.name() not in ("pd_op.full", "pd_op.full_int_array"):
        raise _refusal(op)
    return (
        source.attrs()["value"] if source.name() == "pd_op.full_int_array" else int(source.attrs()["value"])
    )


def _refusal(op: Operation) -> GraphoptError:
    return GraphoptError(
        f"a result of {op.name()} shares its memory with another result or an argument, "
        "and that view cannot be taken outside the program; return a clone()"
    )
