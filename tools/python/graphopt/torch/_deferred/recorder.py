"""The dispatch mode that puts ops on a step's tape in place of running them."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphopt.torch._deferred import _private, draws, ops, writes
from graphopt.torch._deferred.calls import Call, Hole, Meta, Template, fill, infer, is_plain, leaves
from graphopt.torch._deferred.ops import Kind
from graphopt.torch._deferred.tape import Value
from graphopt.torch._deferred.tensors import Deferred, Result, Storage
from graphopt.torch._ir.facts import is_built_in
from graphopt.torch._private import OpOverload, real_tensors, schema

if TYPE_CHECKING:
    from graphopt.torch._deferred.step import Step

aten = torch.ops.aten
_MOST_CALLS = 2**16
_calls: dict[tuple[Any, ...], Call | None] = {}

_KNOWN_TYPES = frozenset((Deferred, Result, _private.FakeTensor, Tensor, torch.nn.Parameter))
_ALIASES = (aten.detach.default, aten.alias.default)
_UNINITIALIZED = (aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default)
# These kernels first copy so many of their operands, unless they are row-major. A recorded copy can be
# planned.
_DENSE_OPERANDS = {
    aten.native_layer_norm.default: 1,
    aten.native_layer_norm_backward.default: 2,
    aten._softmax.default: 1,
    aten._log_softmax.default: 1,
    aten._softmax_backward_data.default: 2,
    aten._log_softmax_backward_data.default: 2,
}


class NeedsData(Exception):
    """The op cannot be recorded."""


class Recorder(_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, step: "Step") -> None:
        super().__init__()
        self.step = step
        self.is_suspended = False
        # The profiler's open ranges, by which FSDP and optimizers show themselves.
        self._ranges: list[str] = []
        self._fake_mode = _private.active_fake_mode()
        self._scopes: dict[int, str] = {}  # by the sequence number of an autograd node
        self.scope = ""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_suspended or _private.active_fake_mode() is not self._fake_mode:
            return op(*args, **kwargs)
        if types and not _KNOWN_TYPES.issuperset(types):
            return NotImplemented  # that subclass comes back with ops on plain tensors
        with _private.without_torch_functions():
            return self.handle(op, args, kwargs, Deferred in types or Result in types)

    def handle(self, op: Any, args: Any, kwargs: dict[str, Any], has_deferred: bool) -> Any:
        if op is _private.ENTER_RANGE:
            self._enter_range(args[0])
        elif op is _private.EXIT_RANGE and self._ranges:
            self._ranges.pop()
        kind, is_model = ops.kind_of(op), self._locate()
        if not has_deferred and self._ranges:
            if any(name.startswith("FSDP::") for name in self._ranges):
                # It frees and refills parameters, but leaves their values as they are.
                return op(*args, **kwargs)
            is_model = is_model and not any(name.startswith("Optimizer.") for name in self._ranges)
        if len(self.step.tape.nodes) >= self.step.stops.next_run_ahead:
            self.step.stops.run_ahead()
        try:
            if kind is not Kind.IMMEDIATE and ops.is_asynchronous_transfer(op, args, kwargs):
                raise NeedsData
            if kind is Kind.VIEW:
                return self.view(op, args, kwargs)
            if kind is Kind.PURE and (has_deferred or is_model):
                return self._compute(op, args, kwargs)
            if kind is Kind.WRITES:
                return writes.write(self, op, args, kwargs)
            if kind is Kind.RESHAPES_IN_PLACE and isinstance(args[0], Deferred):
                return writes.reshape_in_place(self, op, args, kwargs)
        except NeedsData:
            pass
        return self.run_now(op, args, kwargs)

    def _enter_range(self, name: str) -> None:
        self.step.is_sharded = self.step.is_sharded or name.startswith("FSDP::")
        if name.startswith(("FSDP::post_forward", "FSDP::post_backward_accumulate")):
            self.step.stops.release(is_root="(" not in name)
        elif name.startswith("Optimizer."):
            self.step.stops.flush()
        self._ranges.append(name)

    def _locate(self) -> bool:
        """Sets `scope`. False for the bookkeeping of the backward pass, such as DDP's."""
        step, node = self.step, _private.backward_node()
        step.has_backward = step.has_backward or node is not None
        if (leaf := _private.accumulated_leaf(node)) is not None:
            if not isinstance(leaf, Deferred):
                step.leaves[id(leaf)] = leaf
            return False
        if node is None or torch.is_grad_enabled():  # a checkpoint runs its part of the forward pass again
            self.scope = step.scopes.get(id(_private.calling_module()), "")
            self._scopes.setdefault(_private.sequence_number(None), self.scope)
            return node is not None or not _private.is_in_backward()
        self.scope = self._scopes.get(_private.sequence_number(node), "")
        return True

    # Recording

    def value_of(self, tensor: Tensor, *, for_write: bool = False) -> Value:
        step = self.step
        if not isinstance(tensor, Deferred):
            if not is_plain(tensor):
                raise NeedsData
            return step.inputs.value_of(tensor, self.scope, for_write=for_write)
        storage = tensor.storage_
        if storage.real is not None:
            return step.inputs.value_of(tensor.view_of(storage.real), self.scope, for_write=for_write)
        if tensor.version_ != storage.version:
            value = self.own(storage.value)
            for call, slot in tensor.views_:
                value = step.tape.add(call, (value,), self.scope, step.has_backward)[slot]
            tensor.value_, tensor.version_ = value, storage.version
        return self.own(tensor.value_)

    def _operand_for(self, tensor: Tensor, use: str) -> Value:
        """A slice of a buffer that has just been written is what was written, and needs no buffer."""
        value = self.value_of(tensor, for_write=use == "write")
        if use != "view" and isinstance(tensor, Deferred) and tensor.views_ and tensor.storage_.real is None:
            meta, last = value.meta, writes.last_part(self.own(tensor.storage_.value))
            if last and last[0] == (meta.shape, meta.stride, meta.offset) and last[1].meta.is_like(meta):
                return last[1] if last[1].owner() is last[1] and last[1].data is None else value
        return value

    def own(self, value: Value) -> Value:
        """A result of an earlier step may never have been computed."""
        return value if value.tape == self.step.tape.serial else self.step.tape.adopt([value])[0]

    def _spell(self, items: Any, key: list[Any], operands: list[Value], use: str) -> None:
        for item in items:
            kind = type(item)
            if kind is int:
                key.append(item)
            elif kind is Value or isinstance(item, Tensor):
                value = item if kind is Value else self._operand_for(item, use)
                operands.append(value)
                key.append(value.meta)
            elif kind is list or kind is tuple or kind is torch.Size:
                key.append((list, len(item)))
                self._spell(item, key, operands, use)
            else:
                key.append((kind, item.hex() if kind is float else item))

    def find_call(
        self, function: Any, args: Any, kwargs: dict[str, Any], role: str = "op"
    ) -> tuple[Call, list[Value]]:
        """An argument may be a `Value` in place of a tensor."""
        key: list[Any] = [function, role, *kwargs]
        operands: list[Value] = []
        use = "view" if ops.kind_of(function) is Kind.VIEW else role
        self._spell(args, key, operands, use)
        if kwargs:
            self._spell(kwargs.values(), key, operands, use)
        call = _calls.get(spelt := tuple(key))
        if call is None and spelt not in _calls:
            if len(_calls) > _MOST_CALLS:
                _calls.clear()
            call = _calls[spelt] = self._work_out(
                function, args, kwargs, [each.meta for each in operands], role
            )
        if call is None:
            raise NeedsData
        return call, operands

    def _work_out(
        self, function: Any, args: Any, kwargs: dict[str, Any], metas: list[Meta], role: str
    ) -> Call | None:
        slots = iter(range(len(metas)))

        def holed(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return list(map(holed, item))
            return Hole(next(slots)) if isinstance(item, Tensor | Value) else item

        op = getattr(function, "wrapped", function)
        given = ops.by_name(op, args, kwargs)
        is_random = op.namespace != "graphopt" and ops.may_draw(op, given)
        if given.get("pin_memory") or (is_random and (role == "write" or not ops.can_draw_later(op, given))):
            return None
        template = Template(function, holed(args), {name: holed(item) for name, item in kwargs.items()})
        is_real = self._fake_mode is None and not self.step.is_dry
        call = infer(template, metas, role, may_run=is_real and ops.has_static_shapes(op) and not is_random)
        if call is None or not is_random:
            return call
        try:
            if not is_built_in(op) and is_real and not draws.draws_numbers(call):
                return call
        except Exception:  # it does not take zeros
            return None
        return dataclasses.replace(call, role="draw")

    def add(self, call: Call, operands: list[Value]) -> list[Value]:
        step = self.step
        if call.role == "draw":
            is_real = self._fake_mode is None and not step.is_dry
            with real_tensors():
                state = (
                    draws.generator_of(draws.device_of(call)).get_state()
                    if is_real
                    else torch.empty(0, dtype=torch.uint8)
                )
                operands = [*operands, step.inputs.value_of(state)]
            if is_real:
                draws.skip_over(call)
        return step.tape.add(call, operands, self.scope, step.has_backward)

    def record(self, function: Any, *args: Any, **kwargs: Any) -> Value:
        return self.add(*self.find_call(function, args, kwargs))[0]

    def new_tensor(self, value: Value) -> Any:
        if type(value.meta) is not Meta:
            return value.meta
        return Deferred.make(Storage(self.step, value, self.step.device_bytes(value.meta)), (), value)

    def _compute(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.index.Tensor:
            args = (args[0], self._without_masks(args[1]))
        if count := _DENSE_OPERANDS.get(op):
            args = (*map(self._row_major, args[:count]), *args[count:])
        call, operands = self.find_call(op, args, kwargs)
        if op in _UNINITIALIZED and (meta := call.results[0]).nbytes == meta.elements() * meta.dtype.itemsize:
            # Its operand would have to exist whole, only to be measured.
            return self.new_tensor(
                self.record(
                    aten.empty_permuted.default, meta.shape, meta.order, dtype=meta.dtype, device=meta.device
                )
            )
        if call.views.count(None) < len(call.views) or Meta not in map(type, call.results):
            if Meta in map(type, call.results):
                raise NeedsData  # it returns an operand, which its schema does not say
            return fill(call.nesting, call.results)  # such as whether two tensors have one size
        values = self.add(call, operands)
        if type(call.nesting) is Hole:
            return self.new_tensor(values[0])
        return fill(call.nesting, list(map(self.new_tensor, values)))

    def _row_major(self, tensor: Tensor) -> Value:
        value = self.value_of(tensor)
        if value.meta.is_row_major():
            return value
        return self.record(aten.clone.default, value, memory_format=torch.contiguous_format)

    def _without_masks(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """With positions in place of a mask, only the mask has to be computed now."""
        found: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if is_mask and index is not None and index.dim() == 0:
                raise NeedsData
            found += self.run_now(aten.nonzero.default, (index,), {}).unbind(1) if is_mask else [index]
        return found

    def view(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if not isinstance(base, Deferred) and len(ops.tensors_in(args)) == 1:
            return op(*args, **kwargs)
        if not isinstance(base, Deferred) or base.storage_.real is not None:
            return self.run_now(op, args, kwargs, reads=False)
        if op in _ALIASES:
            value = self.value_of(base)
            return Deferred.make(base.storage_, base.views_, value)
        call, operands = self.find_call(op, args, kwargs)
        if len(operands) != 1 or any(viewed != 0 for viewed in call.views):
            raise NeedsData
        if type(call.nesting) is Hole and call.results[0] is operands[0].meta:  # as in `x[:]`
            return Deferred.make(base.storage_, base.views_, operands[0])
        values = enumerate(self.add(call, operands))
        return fill(
            call.nesting,
            [Deferred.make(base.storage_, (*base.views_, (call, slot)), value) for slot, value in values],
        )

    # Running

    def run_now(self, op: Any, args: Any, kwargs: dict[str, Any], *, reads: bool = True) -> Any:
        """Computes the operands, and runs the op on them."""
        step, tensors = self.step, ops.tensors_in([args, list(kwargs.values())])
        exposed, written = ops.exposed_operands(op, args, kwargs)
        deferred = [tensor for tensor in tensors if isinstance(tensor, Deferred)]
        tags = op.tags if isinstance(op, OpOverload) else ()
        step.follows_data = step.follows_data or torch.Tag.dynamic_output_shape in tags
        if torch.Tag.data_dependent_output in tags:
            step.note_read(tensors)
        step.stops.hand_over([tensor.storage_ for tensor in exposed if isinstance(tensor, Deferred)])
        data = dict(zip(map(id, deferred), step.stops.read_all(deferred), strict=True))

        def real(item: Any) -> Any:
            if isinstance(item, list | tuple) and ops.tensors_in(item):
                return type(item)(map(real, item))
            return data.get(id(item), item)

        plain = [tensor for tensor in map(real, tensors) if is_plain(tensor)]
        if reads and any(map(step.inputs.awaits_write, plain)):
            step.stops.flush()
        for tensor in filter(is_plain, map(real, written)):
            step.inputs.prepare_write(tensor, is_deferred=False)
        returned = op(*real(args), **{name: real(item) for name, item in kwargs.items()})
        if reads and deferred and isinstance(op, OpOverload) and not schema(op).is_mutable:
            step.note_unplanned(
                [each for each in leaves(returned) if isinstance(each, Tensor) and is_plain(each)]
            )
        # An op that works in place returns the very object that it was given.
        originals = {id(data[id(tensor)]): tensor for tensor in written if isinstance(tensor, Deferred)}
        if originals and isinstance(returned, tuple):
            return tuple(originals.get(id(each), each) for each in returned)
        return originals.get(id(returned), returned)
