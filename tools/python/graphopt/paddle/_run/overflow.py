"""Skips an update whose gradients have overflowed, as `GradScaler` does in eager mode."""

from typing import Any

import paddle
from paddle.autograd.backward_utils import ValueSet
from paddle.base.libpaddle.pir import build_if_op, cf_yield, get_op_inplace_info
from paddle.pir import Operation, Value

from graphopt.paddle._modes import static_mode

LOSS_SCALE = "loss_scaling"  # its name in a program from `save`


def skip_updates_on_overflow(program: paddle.static.Program, ring: int | None) -> None:
    """Puts the ops that write state after the gradients' check into `if`s, which take no memory.

    Only Adam and AdamW have an operand for this. A file cannot hold the `if`s, as they would hide the
    update from passes. The ranks of `ring` skip together.
    """
    ops = program.global_block().ops
    checks = [op for op in ops if op.name() == "pd_op.update_loss_scaling_"]
    if not checks:
        return
    overflowed = checks[0].operand_source(1)
    if any(op.name() != checks[0].name() for op in overflowed.all_used_ops()):
        return
    inputs = (op.result(0) for op in ops if op.name() in ("builtin.parameter", "pd_op.data"))
    state = ValueSet(value for value in inputs if value.persistable)
    is_finite, branch = None, None
    with static_mode(), paddle.static.program_guard(program):
        for op in ops:
            aliases = _aliases(op)
            of_state = [result for result, operand in aliases if operand in state]
            state.update(of_state)
            if op == checks[0]:
                paddle.pir.set_insertion_point_after(op)
                is_finite = _no_rank_has(overflowed, ring)
            elif is_finite is not None and of_state and op.name().endswith("_") and op not in checks:
                for result, operand in aliases:
                    result.replace_all_uses_with(operand)
                branch = branch or _empty_if(is_finite, before=op)
                op.move_before(branch.true_block().back())
            else:
                branch = None  # only neighbours share one, since it holds its operands until it ends
        paddle.pir.reset_insertion_point_to_end()


def _aliases(op: Operation) -> list[tuple[Value, Value]]:
    """Each result that is an operand written in place, or a view of one, with that operand."""
    places = get_op_inplace_info(op) if op.name().startswith("pd_op.") else {}
    pairs = [(op.result(result), op.operand_source(operand)) for result, operand in places.items()]
    return [(result, operand) for result, operand in pairs if operand.initialized()]


def _no_rank_has(flag: Value, ring: int | None) -> Value:
    count = flag.astype("float32")
    if ring is not None:
        count = paddle._C_ops.all_reduce(count, ring, int(paddle.distributed.ReduceOp.SUM))
    return count == 0


def _empty_if(condition: Value, before: Operation) -> Any:
    paddle.pir.set_insertion_point(before)
    branch = build_if_op(condition)
    for block in (branch.true_block(), branch.false_block()):
        with block:
            cf_yield([])
    return branch
