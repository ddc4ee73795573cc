"""The ops of a traced graph's forward and backward pass: recorded once, and then appended to any tape.

They are recorded as any others are, on lazy tensors, but in a step of their own that never runs. A call that
appends them is one node of autograd's graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphopt._core.budgets import Budget
from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.settings import current_settings, under_settings
from graphopt.torch._compat.tensors import is_plain, version_of
from graphopt.torch._ir.writer import line_of, scope_of
from graphopt.torch._lazy.calls import Meta, Role, make_meta
from graphopt.torch._lazy.draws import States
from graphopt.torch._lazy.gradients import is_in_recorded_pass
from graphopt.torch._lazy.graph import Graph, laid_out
from graphopt.torch._lazy.inputs import Input
from graphopt.torch._lazy.limits import ModelState
from graphopt.torch._lazy.planner import Planner
from graphopt.torch._lazy.step import Step, apart_from_other_steps
from graphopt.torch._lazy.subgraphs import CannotRepeat, Recording
from graphopt.torch._lazy.sync import SyncPoints
from graphopt.torch._lazy.tape import Location, Value
from graphopt.torch._lazy.tensor import LazyTensor, Views, is_lazy
from graphopt.torch._run.rng import generator_of, in_states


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
        # One node could not tell apart the gradients of two, nor give one that of the other.
        if len(ends := [each for each in outputs if each.requires_grad]) > 1:
            raise CannotRepeat("more than one of its results has a gradient")
        self.returned = [None if isinstance(each, Tensor) else [each] for each in returned]
        results = [_result(graph, each) for each in outputs]
        self.forward_bytes, length = eager.peak, len(graph.tape.calls)
        self.saved_bytes = eager.bytes - sum(each.lazy_storage.nbytes for each in outputs)

        seeds = [_placeholder(graph, Argument(_dense(each), False)) for each in ends]
        self.seeds = [each.lazy_storage.value for each in seeds]
        eager.peak = held = eager.bytes
        self.trained: list[int] = []  # the arguments that get a gradient, in the order of eager mode
        for position, each in enumerate(inputs):
            if each.requires_grad:
                each.register_hook(lambda _, position=position: self.trained.append(position))
        with torch.autocast(graph.budget.device.type, enabled=False):
            gradients = _gradients(ends, inputs, seeds)
        if not all(each is None or is_lazy(each) for each in gradients):
            raise CannotRepeat("a gradient of it cannot be deferred")
        self.backward_bytes = eager.peak - held
        self.trained = [position for position in self.trained if gradients[position] is not None]
        found = [_result(graph, gradients[position]) for position in self.trained]

        recording = Recording(graph)
        self.outputs = [replace(each, number=recording.same(each.number)) for each in results]
        self.gradients = [replace(each, number=recording.same(each.number)) for each in found]
        self.backward = recording.part(
            length, len(graph.tape.calls), [each.number for each in self.gradients]
        )
        self.saved = sorted(set(self.backward.reads) - {seed.number for seed in self.seeds})
        self.forward = recording.part(0, length, [*self.saved, *(each.number for each in self.outputs)])
        self.saved_arguments = [number for number in self.saved if number < len(inputs)]
        self.read_directly = {number for key in graph.tape.keys[length:] for number in key[1:]}
        self.saved_outputs = [at for at, each in enumerate(self.outputs) if each.number in self.saved]
        self.draws = self.forward.draws()

    def call(
        self, step: Step, scope: str, tensors: Sequence[Tensor], values: Sequence[Value], states: States
    ) -> list[Any]:
        """`values` are those of `tensors`, which are its arguments. `states` are the generators' now."""
        call = _Call(self, step, scope, tensors, values, states)
        outputs = _Appending.apply(call, tensors, *(tensors[position] for position in self.trained))
        for node in {each.grad_fn for each in outputs} - {None}:
            step.recorder.locations[autograd.sequence_number(node)] = Location(scope)
        rest = iter(outputs)
        return [next(rest) if each is None else each[0] for each in self.returned]

    def differentiate_again(self, tensors: Sequence[Tensor], seed: Tensor, states: States) -> list[Any]:
        """Calls the module op by op, for a backward pass that was not recorded, as with `create_graph`."""
        with torch.enable_grad(), in_states(states), under_settings(self._settings):
            aliases = [each.view_as(each) for each in tensors]  # one argument may be computed from another
            rest = iter(aliases)
            arguments = [next(rest) if type(each) is Argument else each for each in self._arguments]
            with torch.autocast(*self._autocast, cache_enabled=False):
                returned = self._module(*arguments)
        ends = [each for each in returned if isinstance(each, Tensor) and each.requires_grad]
        trained = [aliases[position] for position in self.trained]
        return _gradients(ends, trained, [seed], create_graph=torch.is_grad_enabled())


def _gradients(
    outputs: list[Tensor], inputs: Sequence[Tensor], seeds: list[Tensor], **options: bool
) -> list[Any]:
    trained = [each for each in inputs if each.requires_grad]
    found = iter(
        torch.autograd.grad(outputs, trained, seeds, allow_unused=True, **options) if outputs else ()
    )
    return [next(found, None) if each.requires_grad else None for each in inputs]


class _Call:
    """Of a segment, from its forward pass to its last backward pass."""

    def __init__(
        self,
        segment: Segment,
        step: Step,
        scope: str,
        tensors: Sequence[Tensor],
        values: Sequence[Value],
        states: States,
    ) -> None:
        self.segment, self._scope, self._inputs = segment, scope, values
        with step.suspended(), torch.enable_grad():
            self._tensors = [each if type(each) is nn.Parameter else _Alias.apply(each) for each in tensors]
        self._versions, self._states = list(map(version_of, tensors)), states
        self._saved: dict[int, Value] = {}
        step.block_calls.add(self)
        step.graph.budget.eager.pass_through(segment.forward_bytes)
        # It counts what eager mode would have saved, and keeps the step alive.
        self._storage = step.graph.new_storage(None, segment.saved_bytes)

    def forward(self) -> tuple[Tensor, ...]:
        step: Any = self._storage.owner
        segment, graph, values = self.segment, step.graph, dict(enumerate(self._inputs))
        segment.forward.append(graph, values, Location(self._scope, is_backward=graph.budget.has_backward))
        self._saved = {number: values[number] for number in segment.saved}
        for value in self._saved.values():
            value.owner().is_read = True
        outputs = tuple(each.tensor(graph, values) for each in segment.outputs)
        for position, each in enumerate(self._tensors):  # eager mode may free one that it has not saved
            if type(each) is LazyTensor and position not in self._saved:
                each.lazy_storage.take_eager_bytes()
        return outputs

    def backward(self, seed: Tensor, context: Any) -> list[Any]:
        owner: Any = self._storage.owner
        step = owner.successor()
        is_ordinary = is_plain(seed) and (type(seed) is LazyTensor or dispatch.has_own_memory(seed))
        is_recorded = is_in_recorded_pass() and not dispatch.is_being_transformed()
        if torch.is_grad_enabled() or not is_recorded or not is_ordinary:
            self._require_unchanged(step)
            return self.segment.differentiate_again(self._tensors, seed, self._states)
        segment, graph, saved = self.segment, step.graph, self._saved
        tensors = context.saved_tensors
        with graph.lock, step.suspended():
            graph.location = location = Location(self._scope, is_backward=True, is_gradient=True)
            is_own = all(each.tape == graph.tape.serial for each in saved.values())
            values = dict(
                saved if is_own else zip(saved, graph.tape.adopt(list(saved.values())), strict=True)
            )
            self._follow_writes(graph, values, tensors)
            values[segment.seeds[0].number] = laid_out(graph, graph.value_of(seed), segment.seeds[0].meta)
            segment.backward.append(graph, values, location)
            graph.budget.eager.pass_through(segment.backward_bytes)
            gradients = [each.tensor(graph, values) for each in segment.gradients]
        step.recorder.run_ahead()
        return gradients

    def _follow_writes(self, graph: Graph, values: dict[int, Value], tensors: Sequence[Any]) -> None:
        """In eager mode the backward pass sees what has been written to a saved tensor, as through `data`."""
        arguments = self.segment.saved_arguments
        for number, tensor in zip(arguments, tensors, strict=False):
            data = values[number].data
            is_itself = number in self.segment.read_directly  # a saved view stays with the old memory
            if not isinstance(data, Input) or data.is_copy or (is_itself and data.is_left_by(tensor)):
                _replace_if_alike(values, number, graph.value_of(tensor))
        for position, tensor in zip(self.segment.saved_outputs, tensors[len(arguments) :], strict=True):
            storage = tensor.lazy_storage
            whole = graph.own(storage.value) if storage.real is None else graph.value_of(storage.real)
            _replace_if_alike(values, self.segment.outputs[position].number, whole)

    def _require_unchanged(self, step: Step) -> None:
        """A write through `data` leaves the version as it was."""
        for tensor, version, value in zip(self._tensors, self._versions, self._inputs, strict=True):
            with step.suspended():
                if isinstance(value.data, Input):
                    is_same = value.data.stands_for(tensor) and not value.data.is_left_by(tensor)
                else:
                    is_same = value.tape != step.graph.tape.serial or step.graph.value_of(tensor) is value
            if not is_same or version_of(tensor) != version:
                raise GraphoptError(
                    f"a tensor that the traced block {self._scope} reads has been changed in place, so its "
                    "gradient has no gradient; write to a copy, or give exact=True in place of compile"
                )


def _replace_if_alike(values: dict[int, Value], number: int, value: Value) -> None:
    if value.meta.is_like(values[number].meta):
        values[number] = value


class _Alias(torch.autograd.Function):
    """Has a tensor's memory, version and present place in the graph, and unlike a view does not hold it.

    After `x += block(x)`, x holds the block's node, and no collector frees a cycle through autograd's graph.
    """

    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Appending(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, call: _Call, tensors: Sequence[Tensor], *_trained: Tensor
    ) -> tuple[Tensor, ...]:
        context.call, context.has_edges_in_order, outputs = call, True, call.forward()
        context.save_for_backward(
            *(tensors[number] for number in call.segment.saved_arguments),
            *(outputs[position] for position in call.segment.saved_outputs),
        )
        kinds = zip(outputs, call.segment.outputs, strict=True)
        context.mark_non_differentiable(*(each for each, kind in kinds if not kind.requires_grad))
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if (call := context.call) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time; specify retain_graph=True"
            )
        seed = next((each for each in given if each is not None), None)
        gradients = [None] * len(call.segment.gradients) if seed is None else call.backward(seed, context)
        if not autograd.keeps_graph():
            context.call = None
        return None, None, *gradients


def _placeholder(graph: Graph, argument: Argument) -> Any:
    value = graph.tape.add_input(argument.meta, Role.PARAMETER, None, False)
    return graph.new_storage(value).tensor(argument.meta).requires_grad_(argument.requires_grad)


def _result(graph: Graph, tensor: Any) -> _Result:
    meta = make_meta(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device)
    return _Result(graph.own(tensor.lazy_storage.value).number, meta, tensor.lazy_views, tensor.requires_grad)


def _dense(tensor: Tensor) -> Meta:
    strides = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()
    return make_meta(tensor.shape, strides, 0, tensor.dtype, tensor.device)
