"""The ops of a traced graph's forward and backward pass: recorded once, and then appended to any tape.

They are recorded as any others are, on lazy tensors, but in a step of their own that never runs. A call that
appends them is one node of autograd's graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphopt._core.budgets import Budget
from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd
from graphopt.torch._ir.effects import is_built_in
from graphopt.torch._ir.writer import line_of, scope_of
from graphopt.torch._lazy.calls import Call, Meta, Role, make_meta
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.inputs import Input
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.step import Step, apart_from_other_steps
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import Views, is_lazy
from graphopt.torch._run.rng import generator_of

aten = torch.ops.aten


class CannotRepeat(Exception):
    """A module's call has to be recorded op by op. The message says why."""


@dataclass(frozen=True)
class Argument:
    meta: Meta
    requires_grad: bool


class _NoSyncPoints(SyncPoints):
    def real_tensors(self, *_: Any) -> Any:
        raise CannotRepeat("it needs a tensor's data")


class _Locating(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, step: Step) -> None:
        super().__init__(module)
        self._recorder, self.extra_traceback = step.recorder, False

    def run_node(self, node: fx.Node) -> Any:
        self._recorder.scopes[-1], self._recorder.line = scope_of(node), line_of(node)
        return super().run_node(node)


class _Pass:
    """Calls whose operands go by the numbers that they have on the tape they were recorded on."""

    def __init__(self, graph: Graph, start: int, first_number: int) -> None:
        tape, number = graph.tape, first_number
        self.calls: list[tuple[Call, tuple[int, ...], int]] = []  # each with its first result
        self.constants: dict[int, Tensor] = {}
        self._locations: list[Location] = []
        self._by_scope: dict[tuple[str, bool], list[Location]] = {}
        for call, (_, *operands), location in zip(
            tape.calls[start:], tape.keys[start:], tape.locations[start:], strict=True
        ):
            if call.device().type != "cpu" and call.device() != graph.budget.device:
                raise CannotRepeat("it is not on the model's first GPU")
            if call.template is not None and is_built_in(call.template.op):
                own = (
                    operands[:-1] if call.role is Role.DRAW else operands
                )  # it gets its own generator's state
                self.calls.append((call, tuple(own), number))
                self._locations.append(location)
            elif call.role is not Role.PARAMETER:
                raise CannotRepeat("it has a custom op, or an op that cannot be deferred")
            elif (value := tape.inputs.get(number)) is not None and isinstance(value.data, Input):
                self.constants[number] = value.data.data().clone()
            number += len(call.results)
        self.reads = {number for _, operands, _ in self.calls for number in operands}

    def append(self, graph: Graph, values: dict[int, Value], scope: str, is_backward: bool) -> None:
        """`values` gets the results."""
        if (scope, is_backward) not in self._by_scope:
            self._by_scope[scope, is_backward] = [
                each._replace(scope=".".join(filter(None, (scope, each.scope))), is_backward=is_backward)
                for each in self._locations
            ]
        values |= {number: graph.value_of(tensor) for number, tensor in self.constants.items()}
        get, add = values.__getitem__, graph.tape.add
        for (call, operands, first), location in zip(
            self.calls, self._by_scope[scope, is_backward], strict=True
        ):
            if call.role is Role.DRAW:
                graph.location = location
                results = graph.add(call, list(map(get, operands)))
            else:
                results = add(call, list(map(get, operands)), location)
            if len(results) == 1:
                values[first] = results[0]
            else:
                values.update(enumerate(results, first))


@dataclass(frozen=True)
class _Result:
    number: int  # of its storage's value
    meta: Meta
    views: Views
    requires_grad: bool

    def tensor(self, graph: Graph, values: dict[int, Value]) -> Tensor:
        value = values[self.number]
        return graph.new_storage(value, graph.memory.size_of(value.meta)).tensor(self.meta, self.views)


class Segment:
    """Of `module` on such arguments. One that is no `Argument` is passed as it is."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any], device: torch.device) -> None:
        generators = {generator_of(each) for each in (device, torch.device("cpu"))}
        states = {each: each.get_state() for each in generators}
        try:
            with apart_from_other_steps():
                step = Step(
                    ModelState(Budget(bytes=0), Planner(""), None, is_quiet=True), device, _NoSyncPoints
                )
                step.graph.budget.has_calls = True
                try:
                    self._record(step, module, arguments)
                finally:
                    step.is_open = False
            if not all(torch.equal(each.get_state(), state) for each, state in states.items()):
                raise CannotRepeat("it draws random numbers that cannot be deferred")
        finally:
            for each, state in states.items():
                each.set_state(state)

    def _record(self, step: Step, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        graph, eager = step.graph, step.graph.budget.eager
        given = [_placeholder(graph, each) if type(each) is Argument else each for each in arguments]
        inputs = [each for each in given if isinstance(each, Tensor)]
        before = [each.lazy_storage.value for each in inputs]
        with step.recording(""):
            returned = _Locating(module, step).run(*given)
        if before != [each.lazy_storage.value for each in inputs]:
            raise CannotRepeat("it writes to an argument or a buffer")
        outputs = [each for each in returned if isinstance(each, Tensor)]
        if not all(map(is_lazy, outputs)) or len({each.lazy_storage for each in (*inputs, *outputs)}) < len(
            inputs
        ) + len(outputs):
            raise CannotRepeat("a result of it is small, or shares memory with another tensor")
        self.returned = [None if isinstance(each, Tensor) else [each] for each in returned]
        self.outputs = [_result(graph, each) for each in outputs]
        self.forward = _Pass(graph, len(inputs), len(inputs))
        self.forward_bytes = eager.peak
        self.saved_bytes = eager.bytes - sum(each.lazy_storage.nbytes for each in outputs)

        ends = [each for each in outputs if each.requires_grad]
        seeds = [_placeholder(graph, Argument(_dense(each), False)) for each in ends]
        self.seeds = [each.lazy_storage.value for each in seeds]
        start, first, held = len(graph.tape.calls), graph.tape.value_count, eager.bytes
        eager.peak, trained = held, [each for each in inputs if each.requires_grad]
        with torch.autocast(graph.budget.device.type, enabled=False):
            found = iter(torch.autograd.grad(ends, trained, seeds, allow_unused=True) if ends else ())
        gradients = [next(found, None) if each.requires_grad else None for each in inputs]
        if not all(each is None or is_lazy(each) for each in gradients):
            raise CannotRepeat("a gradient of it cannot be deferred")
        self.gradients = [None if each is None else _result(graph, each) for each in gradients]
        self.backward, self.backward_bytes = _Pass(graph, start, first), eager.peak - held
        needed = self.backward.reads | {each.number for each in self.gradients if each}
        self.saved = sorted(number for number in needed if number < first - len(seeds))

    def call(self, step: Step, scope: str, tensors: Sequence[Tensor], values: Sequence[Value]) -> list[Any]:
        """`values` are those of `tensors`, which are its arguments."""
        outputs = _Appending.apply((self, step, scope, values), *tensors)
        for node in {each.grad_fn for each in outputs} - {None}:
            step.recorder.locations[autograd.sequence_number(node)] = Location(scope)
        rest = iter(outputs)
        return [next(rest) if each is None else each[0] for each in self.returned]


class _Appending(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, call: tuple[Segment, Step, str, Sequence[Value]], *tensors: Any
    ) -> tuple[Tensor, ...]:
        segment, step, scope, inputs = call
        graph, values = step.graph, dict(enumerate(inputs))
        segment.forward.append(graph, values, scope, graph.budget.has_backward)
        graph.budget.eager.pass_through(segment.forward_bytes)
        context.segment, context.scope = segment, scope
        context.saved = {number: values[number] for number in segment.saved}
        for value in context.saved.values():
            value.owner().is_read = True
        # These count what eager mode would have saved, and keep the step alive.
        context.storages = [
            graph.new_storage(None, segment.saved_bytes),
            *(each.lazy_storage for each in tensors if is_lazy(each)),
        ]
        outputs = tuple(each.tensor(graph, values) for each in segment.outputs)
        context.mark_non_differentiable(
            *(each for each, kind in zip(outputs, segment.outputs, strict=True) if not kind.requires_grad)
        )
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GraphoptError(
                "a compiled model's gradients have no gradients; leave out create_graph, or compile"
            )
        if not context.storages:
            raise RuntimeError(
                "Trying to backward through the graph a second time; specify retain_graph=True"
            )
        segment, step = context.segment, context.storages[0].owner.successor()
        graph, saved = step.graph, context.saved
        with graph.lock, step.suspended():
            graph.location = Location(context.scope, is_backward=True, is_gradient=True)
            is_own = all(each.tape == graph.tape.serial for each in saved.values())
            values = dict(
                saved if is_own else zip(saved, graph.tape.adopt(list(saved.values())), strict=True)
            )
            gradients = (
                each for each, kind in zip(given, segment.outputs, strict=True) if kind.requires_grad
            )
            for seed, gradient in zip(segment.seeds, gradients, strict=True):
                values[seed.number] = _laid_out(graph, gradient, seed.meta)
            segment.backward.append(graph, values, context.scope, True)
            graph.budget.eager.pass_through(segment.backward_bytes)
            if not autograd.keeps_graph():
                context.saved, context.storages = {}, []
            results = [each and each.tensor(graph, values) for each in segment.gradients]
        step.recorder.run_ahead()
        return None, *results


def _placeholder(graph: Graph, argument: Argument) -> Any:
    value = graph.tape.add_input(argument.meta, Role.PARAMETER, None, False)
    return graph.new_storage(value).tensor(argument.meta).requires_grad_(argument.requires_grad)


def _result(graph: Graph, tensor: Any) -> _Result:
    meta = make_meta(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device)
    return _Result(graph.own(tensor.lazy_storage.value).number, meta, tensor.lazy_views, tensor.requires_grad)


def _dense(tensor: Tensor) -> Meta:
    strides = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()
    return make_meta(tensor.shape, strides, 0, tensor.dtype, tensor.device)


def _laid_out(graph: Graph, gradient: Tensor | None, meta: Meta) -> Value:
    """As the backward ops were recorded for."""
    if (
        gradient is not None
        and (value := graph.value_of(gradient)).meta.is_like(meta)
        and value.meta.is_dense()
    ):
        return value
    like = graph.record(
        aten.empty_permuted.default, meta.shape, meta.order, dtype=meta.dtype, device=meta.device
    )
    return (
        graph.record(aten.zeros_like.default, like)
        if gradient is None
        else graph.record(aten.copy.default, like, value)
    )
