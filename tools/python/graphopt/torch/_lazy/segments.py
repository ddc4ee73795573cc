"""The ops of a traced graph's forward and backward pass: recorded once, and then appended to any tape.

They are recorded as any others are, on lazy tensors, but in a step of their own that never runs. A call that
appends them is one node of autograd's graph.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from graphopt._core.budgets import Budget
from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.settings import current_settings, under_settings
from graphopt.torch._compat.tensors import is_plain
from graphopt.torch._ir.writer import line_of, scope_of
from graphopt.torch._lazy.calls import Meta, Role, make_meta
from graphopt.torch._lazy.draws import States
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.step import Step, apart_from_other_steps
from graphopt.torch._lazy.subgraphs import CannotRepeat, Part, Recording
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import LazyTensor, Views, is_lazy
from graphopt.torch._run.rng import generator_of, in_states

aten = torch.ops.aten
_MOST_CHOICES = 3  # up to so many outputs, each subset of them gets a backward pass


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


@dataclass(frozen=True)
class _Result:
    number: int  # of its storage's value
    meta: Meta
    views: Views
    requires_grad: bool

    def tensor(self, graph: Graph, values: dict[int, Value]) -> Tensor:
        value = values[self.number]
        return graph.new_storage(value, graph.memory.size_of(value.meta)).tensor(self.meta, self.views)


@dataclass
class _Backward:
    """For gradients of some of the outputs."""

    seeds: list[Value]
    gradients: list[_Result | None]  # by argument
    calls: tuple[int, int]  # its place on the tape
    passing_bytes: int  # the most that eager mode would hold meanwhile
    part: Part = field(init=False)


class Segment:
    """Of `module` on such arguments. One that is no `Argument` is passed as it is."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any], device: torch.device) -> None:
        self._module, self._arguments, self._settings = module, arguments, current_settings()
        self._autocast = (
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )
        self._generators = {generator_of(each) for each in (device, torch.device("cpu"))}
        states = self.generator_states()
        with in_states(states), apart_from_other_steps():
            step = Step(ModelState(Budget(bytes=0), Planner(""), None, is_quiet=True), device, _NoSyncPoints)
            step.graph.budget.has_calls = True
            try:
                self._record(step)
            finally:
                step.is_open = False
            if not all(torch.equal(each.get_state(), state) for each, state in states.items()):
                raise CannotRepeat("it draws random numbers that cannot be deferred")

    def generator_states(self) -> States:
        return {each: each.get_state() for each in self._generators}

    def _record(self, step: Step) -> None:
        graph, eager = step.graph, step.graph.budget.eager
        given = [_placeholder(graph, each) if type(each) is Argument else each for each in self._arguments]
        inputs = [each for each in given if isinstance(each, Tensor)]
        before = [each.lazy_storage.value for each in inputs]
        with step.recording(""):
            returned = _Locating(self._module, step).run(*given)
        if before != [each.lazy_storage.value for each in inputs]:
            raise CannotRepeat("it writes to an argument or a buffer")
        outputs = [each for each in returned if isinstance(each, Tensor)]
        tensors = [*inputs, *outputs]
        if not all(map(is_lazy, outputs)) or len({each.lazy_storage for each in tensors}) < len(tensors):
            raise CannotRepeat("a result of it is small, or shares memory with another tensor")
        self.returned = [None if isinstance(each, Tensor) else [each] for each in returned]
        self.outputs = [_result(graph, each) for each in outputs]
        self.forward_bytes, length = eager.peak, len(graph.tape.calls)
        self.saved_bytes = eager.bytes - sum(each.lazy_storage.nbytes for each in outputs)

        # By whether each output has a gradient. The last choice has them all, and frees the graph.
        choices = [(False, True) if each.requires_grad else (False,) for each in outputs]
        is_few = sum(each.requires_grad for each in outputs) <= _MOST_CHOICES
        cases = list(itertools.product(*choices))[1:] if is_few else [tuple(each[-1] for each in choices)]
        self.backwards = {
            case: _record_backward(graph, inputs, [*itertools.compress(outputs, case)], case != cases[-1])
            for case in cases
        }
        recording = Recording(graph)

        def renumbered(results: Iterable[Any]) -> list[Any]:
            return [each and replace(each, number=recording.same(each.number)) for each in results]

        self.outputs, saved = renumbered(self.outputs), set()
        for backward in self.backwards.values():
            backward.gradients = renumbered(backward.gradients)
            backward.part = recording.part(
                *backward.calls, [each.number for each in backward.gradients if each]
            )
            saved |= set(backward.part.reads) - {seed.number for seed in backward.seeds}
        self.saved = sorted(saved)
        self.forward = recording.part(0, length, [*saved, *(each.number for each in self.outputs)])
        self.draws = self.forward.draws()

    def call(self, step: Step, scope: str, tensors: Sequence[Tensor], values: Sequence[Value]) -> list[Any]:
        """`values` are those of `tensors`, which are its arguments."""
        outputs = _Appending.apply((self, step, scope, values), *tensors)
        for node in {each.grad_fn for each in outputs} - {None}:
            step.recorder.locations[autograd.sequence_number(node)] = Location(scope)
        rest = iter(outputs)
        return [next(rest) if each is None else each[0] for each in self.returned]

    def differentiate_again(
        self, tensors: Sequence[Tensor], given: Sequence[Tensor | None], states: States
    ) -> list[Tensor | None]:
        """Calls the module op by op, for a backward pass that was not recorded, as with `create_graph`."""
        with torch.enable_grad(), in_states(states), under_settings(self._settings):
            aliases = [each.view_as(each) for each in tensors]  # one argument may be computed from another
            rest = iter(aliases)
            with torch.autocast(*self._autocast, cache_enabled=False):
                returned = self._module(
                    *(next(rest) if type(each) is Argument else each for each in self._arguments)
                )
        outputs = (each for each in returned if isinstance(each, Tensor))
        pairs = [(output, seed) for output, seed in zip(outputs, given, strict=True) if seed is not None]
        return _gradients(
            [pair[0] for pair in pairs],
            aliases,
            [pair[1] for pair in pairs],
            create_graph=torch.is_grad_enabled(),
        )


def _gradients(
    outputs: list[Tensor], inputs: Sequence[Tensor], seeds: list[Tensor], **options: bool
) -> list[Any]:
    trained = [each for each in inputs if each.requires_grad]
    found = iter(
        torch.autograd.grad(outputs, trained, seeds, allow_unused=True, **options) if outputs else ()
    )
    return [next(found, None) if each.requires_grad else None for each in inputs]


def _record_backward(graph: Graph, inputs: list[Tensor], outputs: list[Tensor], retains: bool) -> _Backward:
    seeds, eager = (
        [_placeholder(graph, Argument(_dense(each), False)) for each in outputs],
        graph.budget.eager,
    )
    values, start, held = [each.lazy_storage.value for each in seeds], len(graph.tape.calls), eager.bytes
    eager.peak = held
    with torch.autocast(graph.budget.device.type, enabled=False):
        gradients = _gradients(outputs, inputs, seeds, retain_graph=retains)
    if not all(each is None or is_lazy(each) for each in gradients):
        raise CannotRepeat("a gradient of it cannot be deferred")
    results = [None if each is None else _result(graph, each) for each in gradients]
    return _Backward(values, results, (start, len(graph.tape.calls)), eager.peak - held)


class _Appending(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, call: tuple[Segment, Step, str, Sequence[Value]], *tensors: Any
    ) -> tuple[Tensor, ...]:
        segment, step, scope, inputs = call
        graph, values = step.graph, dict(enumerate(inputs))
        context.states = segment.generator_states() if segment.draws else {}
        segment.forward.append(graph, values, Location(scope, is_backward=graph.budget.has_backward))
        graph.budget.eager.pass_through(segment.forward_bytes)
        context.segment, context.scope = segment, scope
        context.saved = {number: values[number] for number in segment.saved}
        for value in context.saved.values():
            value.owner().is_read = True
        # It counts what eager mode would have saved, and keeps the step alive.
        context.storage = graph.new_storage(None, segment.saved_bytes)
        context.save_for_backward(*tensors)
        outputs = tuple(each.tensor(graph, values) for each in segment.outputs)
        for position, each in enumerate(tensors):  # eager mode may free an argument that it has not saved
            if type(each) is LazyTensor and position not in context.saved:
                each.lazy_storage.take_eager_bytes()
        context.mark_non_differentiable(
            *(each for each, kind in zip(outputs, segment.outputs, strict=True) if not kind.requires_grad)
        )
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if context.storage is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time; specify retain_graph=True"
            )
        segment, step, saved = context.segment, context.storage.owner.successor(), context.saved
        seeds = [each for each in given if each is not None]
        backward = segment.backwards.get(tuple(each is not None for each in given))
        is_plain_pass = not torch.is_grad_enabled() and not dispatch.is_being_transformed()
        if backward is not None and is_plain_pass and all(map(_is_ordinary, seeds)):
            results = _append_backward(step, backward, saved, seeds, context.scope)
        else:
            results = segment.differentiate_again(context.saved_tensors, given, context.states)
        if not autograd.keeps_graph():
            context.saved, context.storage = {}, None
        return None, *results


def _is_ordinary(gradient: Tensor) -> bool:
    return is_plain(gradient) and (type(gradient) is LazyTensor or dispatch.has_own_memory(gradient))


def _append_backward(
    step: Step, backward: _Backward, saved: dict[int, Value], seeds: list[Tensor], scope: str
) -> list[Tensor | None]:
    graph = step.graph
    with graph.lock, step.suspended():
        graph.location = location = Location(scope, is_backward=True, is_gradient=True)
        is_own = all(each.tape == graph.tape.serial for each in saved.values())
        values = dict(saved if is_own else zip(saved, graph.tape.adopt(list(saved.values())), strict=True))
        for seed, gradient in zip(backward.seeds, seeds, strict=True):
            values[seed.number] = _laid_out(graph, graph.value_of(gradient), seed.meta)
        backward.part.append(graph, values, location)
        graph.budget.eager.pass_through(backward.passing_bytes)
        results = [each and each.tensor(graph, values) for each in backward.gradients]
    step.recorder.run_ahead()
    return results


def _placeholder(graph: Graph, argument: Argument) -> Any:
    value = graph.tape.add_input(argument.meta, Role.PARAMETER, None, False)
    return graph.new_storage(value).tensor(argument.meta).requires_grad_(argument.requires_grad)


def _result(graph: Graph, tensor: Any) -> _Result:
    meta = make_meta(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device)
    return _Result(graph.own(tensor.lazy_storage.value).number, meta, tensor.lazy_views, tensor.requires_grad)


def _dense(tensor: Tensor) -> Meta:
    strides = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()
    return make_meta(tensor.shape, strides, 0, tensor.dtype, tensor.device)


def _laid_out(graph: Graph, value: Value, meta: Meta) -> Value:
    """As the backward ops were recorded for."""
    if value.meta.is_like(meta) and value.meta.is_dense():
        return value
    like = graph.record(
        aten.empty_permuted.default, meta.shape, meta.order, dtype=meta.dtype, device=meta.device
    )
    return graph.record(aten.copy.default, like, value)
