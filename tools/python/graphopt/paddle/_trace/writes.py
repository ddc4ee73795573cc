"""Makes writes in place mean in a trace what they mean in eager mode.

A traced tensor is a value that never changes. After `h.add_(x)` or `h[0] = x`, Python's `h` still names
the old one, and Paddle only warns. So each write is noted, and the ops after it are given the new value.
"""

import pkgutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.pir import Value
from paddle.utils import inplace_utils

from graphopt._core.executable import GraphoptError
from graphopt.paddle._modes import replaced
from graphopt.paddle._trace.escapes import PrivateValue
from graphopt.paddle._trace.views import base_of, is_view

WRITTEN_OPERAND = {
    "pd_op.set_value_": 0,
    "pd_op.set_value_with_tensor_": 0,
    "pd_op.index_put_": 0,
    "pd_op.assign_out_": 1,
}


@dataclass(frozen=True)
class _Write:
    old: Value
    new: Value
    moment: int  # ops are numbered as they are made
    is_flag: bool = False  # only `stop_gradient` was set


class Writes:
    """Of the ops that are added to `block` from now on."""

    def __init__(self, block: paddle.pir.Block) -> None:
        self._block, self._earlier = block, {op.id() for op in block.ops}
        self._all: list[_Write] = []
        self._constant_inputs: list[Value] = []  # that something with a gradient has been written to
        self.made_contiguous: set[int] = set()  # in eager mode that works in place, and may end a view

    def _note(self, old: Value, new: Value, is_flag: bool = False) -> None:
        self._all.append(_Write(PrivateValue(old), PrivateValue(new), new.get_defining_op().id(), is_flag))

    @contextmanager
    def watched(self) -> Iterator[None]:
        flag, set_item, assign_out = Value.stop_gradient, Value.__setitem__, paddle._C_ops.assign_out_
        outermost = self._block.parent_op.id()

        def write_whole(source: Any, given: Any) -> Any:
            if paddle.in_dynamic_mode():
                return assign_out(source, given)
            target = paddle.pir.core._convert_into_value(given)
            self._require_recorded(target)
            is_outermost = paddle.pir.get_current_insertion_point().block().parent_op.id() == outermost
            if is_outermost and target.get_defining_op().name() != "builtin.parameter":
                # Eager mode would sometimes keep the old value's gradient. `zeros_like` only has the flag.
                if not (target.stop_gradient or target.get_defining_op().name().endswith("_like")):
                    raise GraphoptError("assign() overwrites a tensor with a gradient; use a new one")
                self._note(target, new := paddle._C_ops.assign(source))
            else:
                stops, new = target.stop_gradient, assign_out(source, target)
                flag.fset(target, stops)  # Paddle gives it the new value's flag
            if not new.stop_gradient:
                self._pass_gradients(target)
            return target

        def write_item(target: Value, index: Any, item: Any) -> None:
            self._require_recorded(target)
            item = paddle.pir.core._convert_into_value(item)
            set_item(target, index, item)
            if isinstance(item, Value) and not item.stop_gradient and paddle.is_grad_enabled():
                self._pass_gradients(target)

        def set_flag(value: Value, stops: bool) -> None:
            if not stops and value.stop_gradient and value.get_defining_op().name() == "pd_op.share_data_":
                return  # what `detach` gave is a leaf, and passes no gradient on
            if stops and not (value.stop_gradient or value.use_empty() or _is_input(value)):
                self._note(value, value.detach(), True)  # its readers so far keep their gradients
                value = self._all[-1].new
            flag.fset(value, stops)

        def contiguous(value: Value) -> Value:
            self.made_contiguous.add(value.hash())
            return value

        with ExitStack() as stack:
            stack.enter_context(replaced(Value, "contiguous", contiguous))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*does not perform inplace operation")
            # In a trace, `add_` finds `add` by calling `eval` on its name.
            stack.enter_context(replaced(inplace_utils, "eval", self._writing_back))
            stack.enter_context(replaced(Value, "stop_gradient", property(flag.fget, set_flag)))
            stack.enter_context(replaced(Value, "__setitem__", write_item))
            stack.enter_context(replaced(paddle._C_ops, "assign_out_", write_whole))
            yield
        for value in self._constant_inputs:
            value.stop_gradient = True

    def _pass_gradients(self, target: Value) -> None:
        """Later ops take their flags from the value that Python names, which is the old one."""
        if target.stop_gradient and _is_input(target):
            self._constant_inputs.append(PrivateValue(target))
        target.stop_gradient = False

    def _require_recorded(self, target: Value) -> None:
        is_parameter = target.get_defining_op().name() == "builtin.parameter"
        if not (target.stop_gradient or is_parameter or paddle.is_grad_enabled()):
            raise GraphoptError("a tensor with a gradient is written in place under no_grad(); use a new one")

    def _writing_back(self, name: str) -> Callable[..., Value]:
        def call(target: Any, *args: Any, **kwargs: Any) -> Value:
            old = paddle.pir.core._convert_into_value(target)
            self._require_recorded(old)
            new = pkgutil.resolve_name(name)(old, *args, **kwargs)
            if old.get_defining_op().name() == "builtin.parameter":
                paddle.assign(new, old)
                return old
            self._note(old, new)
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                return new
            if not new.stop_gradient:
                self._pass_gradients(old)
            return old

        return call

    @contextmanager
    def applied(self, results: list[Value]) -> Iterator[list[Value]]:
        """As `apply`, for a while in the middle of a trace."""
        sources = [(operand, operand.source()) for op in self._block.ops for operand in op.operands()]
        try:
            yield self.apply(results)
        finally:
            for operand, source in sources:
                if not operand.source().is_same(source):
                    operand.set_source(source)

    def apply(self, results: list[Value]) -> list[Value]:
        """Rewires the ops that were traced. Returns the last versions of `results`."""
        writes = self._all + [
            _Write(op.operand_source(WRITTEN_OPERAND[op.name()]), op.result(0), op.id())
            for op in self._block.ops
            if op.name() in WRITTEN_OPERAND and op.id() not in self._earlier
        ]
        for write in sorted(writes, key=lambda each: each.moment, reverse=True):
            for alias in _other_views(write):
                if alias.persistable or _later_readers(alias, write) or any(map(alias.is_same, results)):
                    raise GraphoptError(
                        f"the result of {write.old.get_defining_op().name()} is written in place, "
                        "and shares its memory with a tensor that is read later; "
                        "write to a clone(), or to the whole tensor"
                    )
            if write.old.persistable and write.new.stop_gradient and not write.old.stop_gradient:
                continue  # a parameter under no_grad(): its memory is new, and its readers still train it
            readers = _later_readers(write.old, write)
            if readers and (write.old.shape, write.old.dtype) != (write.new.shape, write.new.dtype):
                raise GraphoptError(
                    f"{write.new.get_defining_op().name()} changes a shape or a type in place; "
                    "use what it returns"
                )
            for operand in (operand for op in readers for operand in op.operands()):
                if operand.source().is_same(write.old):
                    operand.set_source(write.new)
            results = [write.new if each.is_same(write.old) else each for each in results]
        return results


def _is_input(value: Value) -> bool:
    return value.get_defining_op().name() in ("pd_op.data", "builtin.parameter")


def _later_readers(value: Value, write: _Write) -> list[paddle.pir.Operation]:
    return [op for op in value.all_used_ops() if op.id() > write.moment]


def _other_views(write: _Write) -> list[Value]:
    """The values from before the write that would share its memory in eager mode."""
    if write.is_flag:
        return []
    views = [base_of(write.old)]
    for view in views:
        for op in view.all_used_ops():
            if is_view(op) and op.id() < write.moment and op.operand_source(0).is_same(view):
                views += op.results()
    return [view for view in views if not view.is_same(write.old)]
