"""Gives a program from Paddle's translator the form that one built in PIR has, which passes expect."""

from collections.abc import Collection, Sequence

import paddle
from paddle.base import core
from paddle.base.libpaddle.pir import get_op_inplace_info
from paddle.pir import Operation, Value

_BROADCAST_GRADIENTS = {f"pd_op.{name}_grad" for name in ("add", "subtract", "multiply", "divide")}
_TRAINING_RESULTS = {"pd_op.dropout": 1, "pd_op.batch_norm": 5, "pd_op.batch_norm_": 5}  # of bytes


def normalize(program: paddle.static.Program, state: Collection[str], fetched: Sequence[str]) -> None:
    """`program` is the present main program, `state` its optimizer's, and `fetched` its fetches' names."""
    names = iter(fetched)
    for op in program.global_block().ops:
        paddle.pir.set_insertion_point(op)
        if op.name() == "pd_op.feed":
            _replace_by_data(op, op.attrs()["name"])
        elif op.name() == "builtin.parameter" and op.result(0).name in state:
            _replace_by_data(op, op.result(0).name).persistable = True
        elif op.name() == "pd_op.fetch":
            op.set_str_attr("name", next(names))
            op.result(0).persistable = True
        elif op.num_operands() > 0 and op.num_regions() == 0:
            _mend_marks(op)
            _mend_types(op)
            if op.name() in _BROADCAST_GRADIENTS:
                _broadcast_from_last_axis(op)
    paddle.pir.reset_insertion_point_to_end()


def _replace_by_data(op: Operation, name: str) -> Value:
    old = op.result(0)
    new = paddle._pir_ops.data(name, old.shape, old.dtype, core.Place())
    new.stop_gradient = True
    old.replace_all_uses_with(new)
    op.get_parent_block().remove_op(op)
    return new


def _mend_marks(op: Operation) -> None:
    if not op.has_attr("persistable"):  # the translator added it, and such an op stops all gradients
        stops = all(value.stop_gradient for value in op.operands_source() if value.initialized())
        for result in filter(Value.initialized, op.results()):
            result.stop_gradient = stops
    elif op.name().startswith("pd_op.") and op.name().endswith("_"):
        # Only the input is state. Readers take that, as the executor may overwrite a plain result.
        for written, read in get_op_inplace_info(op).items():
            if (result := op.result(written)).initialized() and result.persistable:
                result.replace_all_uses_with(op.operand_source(read))
                result.persistable = False


def _mend_types(op: Operation) -> None:
    if op.name() == "pd_op.matmul_grad":  # from `mul_grad`, it has the types from before flattening
        for result, operand in zip(op.results(), op.operands_source(), strict=False):
            if result.initialized():
                result.set_type(operand.type())
    slot = _TRAINING_RESULTS.get(op.name())
    if slot is not None and not op.result(slot).initialized():  # `backward{train}` needs it
        shape = op.result(0).shape if op.name() == "pd_op.dropout" else [-1]
        example = paddle._pir_ops.data("example", shape, paddle.uint8, core.Place())
        op.result(slot).set_type(example.type())
        op.get_parent_block().remove_op(example.get_defining_op())


def _broadcast_from_last_axis(op: Operation) -> None:
    """The translator reshapes the smaller operand of a forward op, but leaves its gradient an `axis`."""
    ranks, axis = [op.operand_source(slot).ndim for slot in range(2)], op.attrs()["axis"]
    slot, rank = ranks.index(min(ranks)), min(ranks)
    if axis == -1 or axis + rank > max(ranks):
        return
    op.set_int_attr("axis", -1)
    if added := list(range(rank, max(ranks) - axis)):
        op.operand(slot).set_source(paddle.unsqueeze(op.operand_source(slot), added))
        if (gradient := op.result(slot)).initialized():
            gradient.set_type(op.operand_source(slot).type())
            paddle.pir.set_insertion_point_after(op)
            squeezed = paddle.squeeze(gradient, added)
            gradient.replace_all_uses_with(squeezed)
            squeezed.get_defining_op().operand(0).set_source(gradient)
