"""Keeps lazy gradients from the leaves, so that hooks, reducers and optimizers see only real ones.

Each gradient on its way to a leaf is taken aside, and the leaf's node is moved to the end of the engine's
order. When the first such node runs, the whole pass has been recorded and is planned. Each node then runs the
plan until its own gradient is there. So gradients arrive in eager mode's order: DDP overlaps its exchange,
and an optimizer in a hook frees each one. Code that looks at `grad` sooner gets a sync point.
"""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import autograd, dispatch
from graphopt.torch._compat.autograd import Node
from graphopt.torch._compat.tensors import FakeTensor, is_plain
from graphopt.torch._lazy import composites
from graphopt.torch._lazy.graph import Graph
from graphopt.torch._lazy.recorder import SEQUENCE_OFFSET
from graphopt.torch._lazy.sync import Gradient, SyncPoints
from graphopt.torch._lazy.tensor import LazyTensor, before_hooks, is_lazy

Gradients = tuple[Tensor | None, ...]
_grad = Tensor.grad
_HIGHEST_SEQUENCE_NUMBER = 2**64 - 1


class _Passes(threading.local):
    def __init__(self) -> None:
        self.stack: list[BackwardPass] = []  # a reentrant checkpoint runs one pass inside another


_passes = _Passes()


class BackwardPass:
    def __init__(
        self, graph: Graph, syncs: SyncPoints, mode: type, begin_last_sync: Callable[[], None] | None
    ) -> None:
        """`begin_last_sync` is given if the step ends with this pass."""
        self._graph, self._syncs, self._mode, self._begin_last_sync = graph, syncs, mode, begin_last_sync
        self._gradients: dict[int, Gradient] = {}  # by the id of a leaf
        self._placeholders: dict[Gradient, Tensor] = {}  # which the engine has in their stead
        self._nodes: dict[Gradient, Node] = {}
        self._turns = 0  # sequence numbers that are left for the leaves' nodes
        self._is_delivering = self._has_run_forward = False
        self._undo = ExitStack()
        self.after_failure: list[Callable[[], None]] = []

    @contextmanager
    def over(
        self, nodes: Sequence[Node], is_recorded: Callable[[Node], bool], *, postpones: bool, is_midway: bool
    ) -> Iterator[None]:
        """With `is_midway` the caller takes the gradients and goes on with the step, so they stay lazy."""
        if _passes.stack:
            _passes.stack[-1].deliver_now()
        with self._undo:
            _passes.stack.append(self)
            self._undo.callback(self._leave)
            self._prepare(nodes, is_recorded, postpones, is_midway)
            try:
                yield
            except Exception as error:
                if not isinstance(error, GraphoptError) and not self._syncs.has_failed:
                    # Eager mode would have accumulated the gradients that are complete.
                    autograd.run_in_failing_pass(self.deliver_now)
                raise

    def _leave(self) -> None:
        _passes.stack.pop()
        for gradient in self._gradients.values():
            self._syncs.gradients.pop(gradient, None)

    def _prepare(
        self, nodes: Sequence[Node], is_recorded: Callable[[Node], bool], postpones: bool, is_midway: bool
    ) -> None:
        leaves: dict[Node, Gradient] = {}
        for node in nodes:
            leaf = autograd.accumulated_leaf(node)
            if leaf is None or type(leaf) is LazyTensor or not leaf.requires_grad:
                continue
            has_hooks = autograd.has_gradient_hooks(leaf) or any(autograd.node_hooks(node))
            if postpones and hasattr(leaf, "streamed_storage") and leaf.has_streamed_gradient():
                self._stream_gradient(leaf, has_hooks)
                continue
            gradient = Gradient(leaf, has_hooks, _grad.__get__(leaf) is None)
            if has_hooks or not is_midway:
                self._hook_first(leaf, functools.partial(self._arrive, gradient))
            is_ordinary = hasattr(leaf, "streamed_storage") or not dispatch.is_wrapper_class(type(leaf))
            if postpones and is_plain(leaf) and is_ordinary:
                leaves[node] = self._gradients[id(leaf)] = gradient
                self._nodes[gradient] = node
                self._undo.callback(autograd.set_sequence_number, node, autograd.sequence_number(node))
        for node in nodes:
            edges = {
                slot: leaves[edge] for slot, (edge, _) in enumerate(node.next_functions) if edge in leaves
            }
            for gradient, count in Counter(edges.values()).items():
                gradient.missing += count
                self._turns += count
            if edges:
                self._undo.enter_context(node.register_hook(functools.partial(self._take_aside, edges)))
            if not self._graph.may_round and composites.has_another_formula_for_subclasses(node):
                self._undo.enter_context(node.register_prehook(functools.partial(self._run_eagerly, node)))
            if autograd.is_written_in_python(node):
                self._undo.enter_context(
                    node.register_prehook(functools.partial(self._before_python, is_recorded(node)))
                )
            if not postpones and getattr(node, "has_edges_in_order", False):
                self._visit_leaves_in_order(node)
        others = {
            node: number
            for node in nodes
            if (number := autograd.sequence_number(node)) < SEQUENCE_OFFSET and node not in leaves
        }
        for node, number in others.items() if min(others.values(), default=0) <= self._turns else ():
            autograd.set_sequence_number(node, number + SEQUENCE_OFFSET)
            self._undo.callback(autograd.set_sequence_number, node, number)
        self._undo.enter_context(_watching_grad())

    def _stream_gradient(self, leaf: Any, has_hooks: bool) -> None:
        """The leaf's node runs while the pass is recorded, on a gradient that the last sync point stores."""

        def stream(gradient: Tensor | None) -> Tensor | None:
            if not _passes.stack or _passes.stack[-1] is not self:
                return None
            self.before_hook()
            is_ordinary = type(gradient) in (LazyTensor, Tensor) and is_plain(gradient)
            streamed: Tensor | None = leaf.as_gradient(self._graph.owner(), gradient) if is_ordinary else None
            if has_hooks and not self._has_run_forward:  # no hook may run if a kernel of that pass fails
                self._has_run_forward = True
                self._graph.owner().store()
            return streamed

        def clear_if_lost() -> None:
            storage = getattr(_grad.__get__(leaf), "streamed_storage", None)
            if storage is not None and storage.is_lost():
                _grad.__set__(leaf, None)

        self._hook_first(leaf, stream)
        if _grad.__get__(leaf) is None:
            self.after_failure.append(clear_if_lost)

    def _visit_leaves_in_order(self, node: Node) -> None:
        """A traced block's leaves are ready at once, and all have the highest sequence number."""
        for slot, (edge, _) in enumerate(node.next_functions):
            if edge is not None and autograd.accumulated_leaf(edge) is not None:
                self._undo.callback(autograd.set_sequence_number, edge, autograd.sequence_number(edge))
                autograd.set_sequence_number(edge, _HIGHEST_SEQUENCE_NUMBER - slot)

    def _hook_first(self, leaf: Tensor, hook: Callable[[Tensor], Any]) -> None:
        self._undo.enter_context(leaf.register_hook(hook))
        hooks = autograd.tensor_hooks(leaf)
        for key in list(hooks)[:-1]:
            hooks[key] = hooks.pop(key)

    # While the pass is recorded

    def _take_aside(self, edges: dict[int, Gradient], results: Gradients, _: Gradients) -> Gradients:
        changed = list(results)
        with self._syncs.suspended():
            for slot, gradient in edges.items():
                term, node = results[slot], self._nodes[gradient]
                if term is not None and not (
                    type(term) in (LazyTensor, Tensor, FakeTensor) and is_plain(term)
                ):
                    continue  # it goes on as it is, so the sum is complete only at the leaf
                gradient.missing -= 1
                if term is not None and autograd.will_run(node):
                    self._add(gradient, term)
                    changed[slot] = None
                    if gradient not in self._placeholders:
                        zero = torch.zeros((), dtype=term.dtype, device=term.device)
                        changed[slot] = self._placeholders[gradient] = zero.expand(term.shape)
                if gradient in self._placeholders:
                    self._turns -= 1
                    autograd.set_sequence_number(node, self._turns)
                    self._syncs.gradients[gradient] = self._syncs.gradients.pop(gradient, None)
        if self._syncs.has_computed_gradients:
            self.deliver_now()  # a sync point has computed them, and adding them to `grad` may free them
        return tuple(changed)

    def _add(self, gradient: Gradient, term: Any) -> None:
        graph, total = self._graph, gradient.value or gradient.data
        if type(term) is LazyTensor and not is_lazy(term):  # autograd copies a tensor that others hold
            real = term.view_of(term.lazy_storage.real)
            term = real.clone() if term.lazy_views else real
        if total is None and is_lazy(term):
            gradient.value, gradient.storage = graph.value_of(term), weakref.ref(term.lazy_storage)
            if gradient.is_fresh:
                gradient.eager_bytes = term.lazy_storage.take_eager_bytes()
                graph.budget.eager.add(gradient.eager_bytes)
        elif total is None:
            gradient.data = term
            self._syncs.has_computed_gradients |= not gradient.is_fresh and graph.memory.holds(term)
        else:
            gradient.value = graph.record(torch.ops.aten.add.Tensor, total, term)
            gradient.data = gradient.storage = None

    def _before_python(self, is_recorded: bool, gradients: Gradients) -> Gradients | None:
        """A function from outside the step, such as a compiled graph, gets real gradients."""
        self.before_hook()
        if is_recorded:
            return None
        gradients = tuple(map(_real, gradients))
        for each in gradients:  # such as that of a loss which was computed after an earlier pass
            if type(each) is Tensor and self._graph.computes:
                self._graph.memory.allocate(each)
        return gradients

    def _run_eagerly(self, node: Node, gradients: Gradients) -> Gradients:
        for slot in autograd.saved_slots(node):
            if slot.unpack_hook is None and type(slot.data) is LazyTensor:
                slot.register_hooks(lambda tensor: _real(tensor.detach()), lambda tensor: tensor)
        gradients = tuple(map(_real, gradients))
        dispatch.leave_mode_for_this_node(self._mode)
        return gradients

    def before_hook(self) -> None:
        """In eager mode, the hooks of the leaves that have their gradients would have run by now."""
        if any(each.has_hooks and each.missing == 0 for each in self._syncs.gradients):
            self.deliver_now()

    def before_grad_is_used(self, leaf: Tensor) -> None:
        if (gradient := self._gradients.get(id(leaf))) in self._syncs.gradients and gradient.missing == 0:
            self.deliver_now()

    def deliver_now(self) -> None:
        """Does for each complete gradient what its leaf's node would, but for hooks in C++, as DDP's are."""
        ready = [each for each in self._syncs.gradients if each.missing == 0 and each in self._nodes]
        if self._is_delivering or not ready:
            return
        self._is_delivering, self._syncs.has_computed_gradients = True, False
        if any(each.value for each in ready):
            self._syncs.begin(in_turn=True)
        with dispatch.without_mode(self._mode), torch.no_grad():
            for gradient in ready:
                self._accumulate(gradient)
        self._syncs.drain()
        self._is_delivering = False  # after a hook's error, no later leaf gets its gradient

    def _accumulate(self, gradient: Gradient) -> None:
        leaf, node = gradient.leaf, self._nodes[gradient]
        before, after = autograd.tensor_hooks(leaf), autograd.post_accumulate_hooks(leaf)
        data = planned = self._take(gradient)
        for hook in list(before.values())[1:]:
            data = data if (changed := hook(data)) is None else changed
        before_node, after_node = autograd.node_hooks(node)
        for hook in list(before_node.values()):
            (data,) = hook((data,)) or (data,)
        if _grad.__get__(leaf) is not None or after_node or data is not planned or not gradient.is_planned:
            node(data)
            if gradient.is_fresh and type(copy := _grad.__get__(leaf)) is Tensor:
                self._graph.memory.allocate(copy)
            for hook in list(after_node.values()):
                hook((), (data,))
        else:  # the node would copy it, as this frame holds it
            _grad.__set__(leaf, data.detach())
            del data, planned
            for hook in list(after.values()):
                hook(leaf)
        # When its turn comes, the node has nothing left to do.
        for hooks in (before, after, before_node, after_node):
            self._undo.callback(hooks.update, dict(hooks))
            hooks.clear()
        self._undo.enter_context(node.register_prehook(lambda _: (None,)))

    def _take(self, gradient: Gradient) -> Tensor:
        with self._graph.lock:
            self._syncs.check_gradients_are_freed()
            self._syncs.compute(gradient)
            data, gradient.data = gradient.data, None
            del self._syncs.gradients[gradient]
        if data is None:
            raise GraphoptError("a gradient was lost to the error that interrupted its step")
        return data

    # At a leaf's node

    def _arrive(self, gradient: Gradient, incoming: Tensor | None) -> Tensor | None:
        if not _passes.stack or _passes.stack[-1] is not self:
            return None
        dispatch.leave_mode_for_this_node(self._mode)
        if gradient not in self._syncs.gradients:
            return _real(incoming)
        if not self._is_delivering:
            self._is_delivering = True
            if self._begin_last_sync is not None:
                self._begin_last_sync()
            elif any(each.value for each in self._syncs.gradients):
                self._syncs.begin(in_turn=True)
        data = self._take(gradient)
        return data if incoming is self._placeholders[gradient] else data + _real(incoming)


def _before_hook() -> None:
    if _passes.stack:
        _passes.stack[-1].before_hook()


before_hooks.append(_before_hook)


def is_in_recorded_pass() -> bool:
    return bool(_passes.stack)


def _real(tensor: Any) -> Any:
    return tensor.materialized() if type(tensor) is LazyTensor else tensor


def _get_grad(tensor: Tensor) -> Tensor | None:
    for each in _passes.stack:
        each.before_grad_is_used(tensor)
    return _grad.__get__(tensor)


def _set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    for each in _passes.stack:
        each.before_grad_is_used(tensor)
    _grad.__set__(tensor, gradient)


_watching: list[None] = []  # an item for each pass that is under way, on any thread
_lock = threading.Lock()


@contextmanager
def _watching_grad() -> Iterator[None]:
    with _lock:
        _watching.append(None)
        Tensor.grad = property(_get_grad, _set_grad, _grad.__delete__)
    try:
        yield
    finally:
        with _lock:
            _watching.pop()
            if not _watching:
                del Tensor.grad
