"""Decides what becomes of each op: one that is known to be safe is recorded, and any other runs now."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.settings import settings_of_custom_op, under_settings
from graphopt.torch._compat.tensors import OpOverload, is_plain, requiring_grad_like, storage_id
from graphopt.torch._ir import effects
from graphopt.torch._ir.effects import Effect, tensors_in
from graphopt.torch._lazy import barrier, draws, functionalize
from graphopt.torch._lazy.callers import calling_line
from graphopt.torch._lazy.calls import Call, Meta, OperandRef, fill, meta_of
from graphopt.torch._lazy.graph import CannotDefer, Graph
from graphopt.torch._lazy.memory import SMALL_BYTES
from graphopt.torch._lazy.picking import record_pick
from graphopt.torch._lazy.rerolling import Rerolling
from graphopt.torch._lazy.rows import RowChoices
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import LazyTensor, Storage, is_lazy

aten = torch.ops.aten
RUNS_AHEAD_ON = ("cuda",)  # a CPU would gain nothing, as it does the recording too
SEQUENCE_OFFSET = 2**48  # which a backward pass may add to a node's sequence number
_VALUES_AHEAD = 32
_MOVES = (aten.to.dtype_layout, aten._to_copy.default)
_UNINITIALIZED = (aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default)
_HAVE_EQUIVALENTS = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.mm.default,
    aten.sum.dim_IntList,
    aten.cat.default,
    aten.stack.default,
}
# These kernels first copy so many of their operands, unless those are row-major. A recorded copy is planned.
_DENSE_OPERANDS = {
    aten.native_layer_norm.default: 1,
    aten.native_layer_norm_backward.default: 2,
    aten._softmax.default: 1,
    aten._log_softmax.default: 1,
    aten._softmax_backward_data.default: 2,
    aten._log_softmax_backward_data.default: 2,
}


class Recorder:
    def __init__(self, graph: Graph, syncs: SyncPoints) -> None:
        self._graph, self._syncs = graph, syncs
        self.scopes: list[str] = []  # of the modules whose calls are under way
        # By the sequence number of an autograd node: where its forward op was. None for a node from outside.
        self.locations: dict[int, Location | None] = {}
        self.counts = Counter[
            str
        ]()  # of `collectives`, `unplanned` allocations, and ops recorded as `equivalents`
        self._rows, self._rerolling = RowChoices(graph), Rerolling(graph)
        self.checkpointed: dict[str, int] = {}  # modules that are recomputed whole, with their results' bytes
        self.observers: list[Callable[[Any, Any, dict[str, Any]], None]] = []
        self.line = ""  # that a traced graph gives for its op, in place of the caller's
        self.counts_other_gradients = False  # of the code between compiled graphs, which no plan has
        self.is_eager = False  # in the second call of such a module
        self._next_run_ahead = _VALUES_AHEAD if graph.budget.device.type in RUNS_AHEAD_ON else math.inf

    def handle(self, op: Any, args: Any, kwargs: dict[str, Any], has_lazy: bool) -> Any:
        graph, effect = self._graph, effects.effect_of(op)
        is_of_step = self._locate() or has_lazy
        for observer in self.observers if is_of_step else ():
            observer(op, args, kwargs)
        if not is_of_step and self.counts_other_gradients and graph.location.is_gradient:
            return self._count_results(op(*args, **kwargs), tensors_in([args, list(kwargs.values())]))
        if not is_of_step or (effect is Effect.VIEW and not has_lazy):
            return op(*args, **kwargs)
        if graph.tape.value_count >= self._next_run_ahead:
            self.run_ahead()
        if op in _MOVES and has_lazy and str(kwargs.get("device")) == "meta":  # which needs no data
            return op(meta_of(args[0]).on("meta"), *args[1:], **kwargs)
        try:
            if effect is Effect.VIEW:
                return functionalize.view(graph, op, args, kwargs)
            if effect is Effect.RESHAPES_IN_PLACE:
                return functionalize.reshape_in_place(graph, op, args, kwargs)
            if op is aten._has_same_storage_numel.default:  # forward-mode differentiation asks
                return len({_storage_size(each) // each.itemsize for each in args}) == 1
            if op is aten.record_stream.default and is_lazy(args[0]):
                return None  # whoever reads it on another stream gets it from `real_tensors`
            if effect in (Effect.PURE, Effect.WRITES) and self._may_run_later(op, args, kwargs):
                return (
                    self._compute(op, args, kwargs, has_lazy)
                    if effect is Effect.PURE
                    else self._write(op, args, kwargs)
                )
        except CannotDefer:
            pass
        self.counts["collectives"] += effect is Effect.COLLECTIVE
        return self._run_now(op, args, kwargs)

    def run_ahead(self) -> None:
        """If enough has been recorded since the last time."""
        if (length := self._graph.tape.value_count) >= self._next_run_ahead and not self._graph.is_dry:
            self._next_run_ahead = length + _VALUES_AHEAD
            with self._syncs.running():
                self._syncs.executor.run_ahead()

    def _may_run_later(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
        if self._graph.location.is_eager:
            return False
        return not self._graph.streams or (
            self._graph.is_on_own_streams() and not effects.is_asynchronous_transfer(op, args, kwargs)
        )

    def _locate(self) -> bool:
        """Sets the graph's location. False for an op that is no part of the model or of its backward pass."""
        graph, node = self._graph, autograd.current_node()
        is_forward = bool(self.scopes) or not autograd.is_in_backward() or torch.is_grad_enabled()
        source = calling_line(wants_line=is_forward)
        if is_forward:
            scope = self.scopes[-1] if self.scopes else ""
            graph.location = Location(
                scope, self.line or source or "", graph.budget.has_backward, is_eager=self.is_eager
            )
            self.locations.setdefault(
                autograd.latest_sequence_number(), None if source is None else graph.location
            )
            return source is not None and (bool(self.scopes) or autograd.accumulated_leaf(node) is None)
        origin = node and self.locations.get(autograd.sequence_number(node) % SEQUENCE_OFFSET)
        graph.location = (origin or Location())._replace(is_backward=True, is_gradient=True)
        return source is not None and origin is not None

    def _compute(self, op: OpOverload, args: Any, kwargs: dict[str, Any], has_lazy: bool) -> Any:
        graph = self._graph
        if op is aten.index.Tensor or (
            op is aten.index_put.default and self._rows.may_have_gradient(args[0])
        ):
            args = (args[0], self._without_masks(args[1]), *args[2:])
        if has_lazy and op in _HAVE_EQUIVALENTS and (value := self._equivalent(op, args, kwargs)):
            return graph.new_tensor(value)
        if count := _DENSE_OPERANDS.get(op):
            args = (*map(self._row_major, args[:count]), *args[count:])
        call, operands = graph.find_call(op, args, kwargs)
        if op in _UNINITIALIZED and has_lazy and (first := call.results[0]).is_dense():
            # Its operand would have to exist whole, only to be measured.
            return graph.new_tensor(
                graph.record(
                    aten.empty_permuted.default,
                    first.shape,
                    first.order,
                    dtype=first.dtype,
                    device=first.device,
                )
            )
        if not effects.is_built_in(op) and graph.computes and not draws.may_be_deferred(call):
            return self._run_now(op, args, kwargs, observed=call)
        if Meta not in map(type, call.results) and has_lazy and effects.is_built_in(op):
            return fill(call.nesting, call.results)  # such as whether two tensors have one size
        has_numbers = not all(each is None or type(each) is Meta for each in call.results)
        if set(call.views) != {None} or (has_numbers and not effects.is_built_in(op)):
            raise CannotDefer
        if not has_lazy and all(_is_bookkeeping(op, each) for each in call.results):
            raise CannotDefer
        values = graph.add(call, operands)
        if type(call.nesting) is OperandRef:
            return graph.new_tensor(values[0])
        return fill(call.nesting, list(map(graph.new_tensor, values)))

    def _equivalent(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Value | None:
        """Records the op in a form that can be tiled, if there is one."""
        graph = self._graph
        if graph.computes and (value := record_pick(graph, op, args, self._numbers_in)):
            return value
        if not graph.may_round:
            return None
        if op is aten.index.Tensor:
            value = self._rows.choose(*args)
        else:
            value = self._rows.read_gradient(op, args, kwargs) or self._rerolling.join(op, args)
        own = value and graph.find_call(op, args, kwargs)[0]
        if not (value and own and value.meta.is_like(own.results[0]) and own.settings == graph.tape.settings):
            return None
        self.counts["equivalents"] += 1
        return graph.record(aten.clone.default, value) if value.base else value

    def _numbers_in(self, tensor: Tensor) -> list[int]:
        (data,) = self._syncs.real_tensors([tensor]) if type(tensor) is LazyTensor else (tensor,)
        with self._syncs.suspended():
            return list(data.flatten().tolist())

    def _row_major(self, tensor: Tensor) -> Value:
        value = self._graph.value_of(tensor)
        if value.meta.is_row_major():
            return value
        return self._graph.record(aten.clone.default, value, memory_format=torch.contiguous_format)

    def _without_masks(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """With positions in place of a mask, only the mask has to be computed now."""
        found: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if is_mask and index is not None and index.dim() == 0:
                raise CannotDefer
            found += self._run_now(aten.nonzero.default, (index,), {}).unbind(1) if is_mask else [index]
        return found

    def _write(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        returned, real = functionalize.write(self._graph, op, args, kwargs)
        _count_writes(op, effects.written_tensors(op, args, kwargs))
        if real:  # running statistics, which autograd has saved
            targets, values = zip(*real, strict=True)
            with dispatch.keeping_version(*targets):
                self._run_now(aten._foreach_copy_.default, (list(targets), list(values)), {})
        return returned

    def _run_now(self, op: Any, args: Any, kwargs: dict[str, Any], observed: Call | None = None) -> Any:
        """Computes the operands, and runs the op on them. Its results are real."""
        graph, tensors = self._graph, tensors_in([args, list(kwargs.values())])
        lazy = [tensor for tensor in tensors if type(tensor) is LazyTensor]
        effect = effects.effect_of(op)
        keeps_operands = (
            effect in (Effect.VIEW, Effect.RESHAPES_IN_PLACE)
            or not isinstance(op, OpOverload)
            or (effect is Effect.UNKNOWN and not effects.is_built_in(op))
        )
        exposed = tensors if keeps_operands else effects.written_tensors(op, args, kwargs)
        data = (
            self._syncs.real_tensors(lazy, [each for each in exposed if type(each) is LazyTensor])
            if lazy
            else []
        )
        passing = graph.memory.size_beside(
            [each for each, own in zip(data, lazy, strict=True) if is_lazy(own)]
        )
        self._syncs.executor.make_room(math.inf if effects.is_recurrent(op) else 3 * passing)
        states = draws.generator_states([observed] if observed else [])
        returned = call_on_real_tensors(
            op, args, kwargs, dict(zip(map(id, lazy), data, strict=True)), graph.new_storage
        )
        if observed:
            draws.note_first_call(observed, states, returned)
        held = graph.memory.bytes
        self._count_results(returned, [*data, *tensors])
        if graph.memory.bytes > held + SMALL_BYTES:
            self.counts["unplanned"] += 1
            scratch = _scratch_of(op, tensors, tensors_in(returned))
            graph.memory.record_scratch(scratch)
            self._syncs.executor.count_allocation(passing + scratch)
        return returned

    def _count_results(self, returned: Any, operands: list[Tensor]) -> Any:
        given = {storage_id(each) for each in operands if type(each) is not LazyTensor and is_plain(each)}
        for result in tensors_in(returned):
            if type(result) is not LazyTensor and not (is_plain(result) and storage_id(result) in given):
                self._graph.memory.allocate(result)
        return returned


def _scratch_of(op: Any, operands: list[Tensor], results: list[Tensor]) -> int:
    """A recurrent kernel takes a third of its workspace again, and a sparse product starts from zeros."""
    if effects.is_recurrent(op):
        workspace = sum(each.nbytes for each in (*operands, *results) if each.dtype == torch.uint8)
        return workspace // 3 + sum(each.nbytes for each in operands if isinstance(each, nn.Parameter))
    is_sparse_product = op is aten.mm.default and not all(map(is_plain, operands))
    return sum(each.nbytes for each in results if is_plain(each)) * is_sparse_product


def _storage_size(tensor: Any) -> int:
    return int(
        tensor.lazy_storage.value.meta.nbytes if is_lazy(tensor) else tensor.untyped_storage().nbytes()
    )


def _is_bookkeeping(op: OpOverload, meta: Any) -> bool:
    """Such as lengths, whose addresses composite ops take. No plan would gain by them."""
    if type(meta) is not Meta:
        return True
    if "empty" in op.__name__:  # as `at::tensor` makes a list on the host
        return meta.nbytes <= SMALL_BYTES or (
            len(meta.shape) == 1 and meta.device.type == "cpu" and meta.nbytes <= 2**20
        )
    return meta.nbytes <= SMALL_BYTES * (not meta.dtype.is_floating_point)


def call_on_real_tensors(
    op: Any,
    args: Any,
    kwargs: dict[str, Any],
    data: dict[int, Tensor],
    new_storage: Callable[[None], Storage],
) -> Any:
    """`data` is by the id of a lazy operand. An op that works in place returns the objects it was given."""
    written = effects.written_tensors(op, args, kwargs)
    lazy = [tensor for tensor in written if id(tensor) in data]
    data = data | {id(tensor): data[id(tensor)].detach() for tensor in lazy}  # whose shape the op may change
    for tensor in tensors_in([args, list(kwargs.values())]) if _is_kernel(op) else ():
        if id(tensor) in data:
            data[id(tensor)] = requiring_grad_like(data[id(tensor)], tensor)
    real = functools.partial(_with_data, data)
    for tensor in written:
        barrier.announce(barrier.Access.WRITE, real(tensor))
    with (
        dispatch.without_write_hooks() if isinstance(op, OpOverload) else nullcontext(),
        under_settings(settings_of_custom_op()) if effects.is_custom(op) else nullcontext(),
    ):
        returned = op(*real(args), **{name: real(item) for name, item in kwargs.items()})
    _count_writes(op, lazy)
    for tensor in lazy:
        now = real(tensor)
        if effects.effect_of(op) is Effect.RESHAPES_IN_PLACE or now.shape != tensor.shape:
            storage = new_storage(None)
            storage.real = now
            storage.attach(tensor, ())
            dispatch.restride(tensor, now.shape, now.stride(), now.storage_offset())
    originals = {id(real(tensor)): tensor for tensor in lazy}
    if originals and isinstance(returned, tuple):
        return tuple(originals.get(id(each), each) for each in returned)
    return originals.get(id(returned), returned)


def _is_kernel(op: Any) -> bool:
    return isinstance(op, OpOverload) and effects.is_built_in(op)


def _count_writes(op: Any, written: list[Tensor]) -> None:
    """Autograd does so for other ops. A foreach op leaves it to its kernel, which gets no lazy tensor."""
    if op.__name__.startswith("_foreach_"):
        torch.autograd.graph.increment_version(written)


def _with_data(data: dict[int, Tensor], item: Any) -> Any:
    if isinstance(item, list | tuple) and tensors_in(item):
        return type(item)(_with_data(data, each) for each in item)
    return data.get(id(item), item)
