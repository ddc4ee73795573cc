"""Captures torch.compile's joint graph, and turns it into a step that runs without Dynamo or autograd."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from graphopt._core.executable import GraphoptError
from graphopt.torch._compat import aot, dynamo
from graphopt.torch._compat.modules import calls_replaced
from graphopt.torch._compat.shapes import mark_dynamic
from graphopt.torch._compat.tensors import tree_map_only
from graphopt.torch._dynamo.autocast import share_casts
from graphopt.torch._dynamo.causal import restore_causal_attention
from graphopt.torch._dynamo.joint import Joint, split_joint
from graphopt.torch._dynamo.layerdrop import FoldLayerDrop
from graphopt.torch._dynamo.transformers import install_output_hooks, restore_grouped_products
from graphopt.torch._files.guards import Tree, describe_paths, paths_read
from graphopt.torch._files.paths import CALL, LOSS, MODEL, Path, Roots, look_up, parse_source
from graphopt.torch._files.side_effects import find_changes
from graphopt.torch._files.sizes import derive_sizes
from graphopt.torch._ir.batches import call_of, name_arguments

aten = torch.ops.aten
_NO_GRADIENT = "the loss depends on no parameter that requires a gradient"


@dataclass
class Capture:
    joint: Joint
    gradients: dict[fx.Node, fx.Node]  # by input
    tensors: dict[fx.Node, torch.Tensor]  # each input's example
    arguments: dict[str, Any]
    dimension_names: dict[Any, str]
    paths: dict[int, list[Path]] = field(default_factory=dict)  # where each tensor was found, by its id
    assumes: dict[str, Tree] = field(default_factory=dict)
    unset: list[Path] = field(default_factory=list)


class _Captured(Exception):
    """Ends the compilation, so that the step never runs."""


def _mark_loss(loss: torch.Tensor) -> torch.Tensor:
    """Marks the loss in Dynamo's graph, which also returns tensors that the forward pass stores."""
    return loss


torch.compiler.allow_in_graph(_mark_loss)


def capture(
    model: nn.Module,
    loss: Callable[..., torch.Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic: Mapping[str, Mapping[int, str]],
) -> Capture:
    # Copies, so that a tensor given twice, as input_ids and as labels, makes two inputs.
    with torch.enable_grad():
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.clone, (args, kwargs))
    roots = {MODEL: model, CALL: call_of(args, kwargs), LOSS: loss}
    arguments = name_arguments(call_of(args, kwargs))
    for name, axes in dynamic.items():
        if not isinstance(arguments.get(name), torch.Tensor):
            raise GraphoptError(
                f"dynamic: there is no tensor argument '{name}'; there are {', '.join(arguments)}"
            )
        if strays := [
            axis for axis in axes if axis not in range(-arguments[name].dim(), arguments[name].dim())
        ]:
            raise GraphoptError(f"dynamic: '{name}' has no axis {strays[0]!r}")
        mark_dynamic(arguments[name], list(axes))
    captures: list[Capture] = []

    def backend(gm: fx.GraphModule, examples: list[Any]) -> Any:
        read = paths_read(roots, dynamo.guards())
        changes = find_changes(roots, dynamo.assignments(), read)
        buffers = _return_loss_and_buffers(gm, examples, changes.rebound)
        paths = _paths_of_inputs(gm, examples, roots, read)

        def partition(module: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **__: Any) -> Any:
            inputs = [node for node in module.graph.find_nodes(op="placeholder") if not aot.is_tangent(node)]
            if len(inputs) != len(examples):
                raise GraphoptError(
                    "the step writes tensors that share memory, or has a subclass of Tensor as an input"
                )
            tensors = dict(zip(inputs, examples, strict=True))
            _write_inputs_in_graph(module.graph, num_fwd_outputs, tensors, buffers)
            captures.append(_make_standalone(module, tensors, arguments, dynamic))
            captures[0].paths, captures[0].assumes = paths, describe_paths(roots, read, changes.filled_in)
            captures[0].unset = changes.unset
            raise _Captured

        def without_gradients(*_: Any) -> Any:
            raise GraphoptError(_NO_GRADIENT)

        dynamo.inline_regions(gm)
        restore_causal_attention(gm)
        restore_grouped_products(gm)
        share_casts(gm, examples)
        return aot.compile_joint(gm, examples, partition, without_gradients)

    def step(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _mark_loss(loss(model, *args, **kwargs))

    def step_with_every_layer(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with FoldLayerDrop():
            return _mark_loss(loss(model, *args, **kwargs))

    weak_backend = _call_weakly(weakref.ref(backend))

    def trace(function: Callable[..., torch.Tensor]) -> None:
        with torch.enable_grad(), dynamo.strict_tracing(), calls_replaced(dict.fromkeys(model.modules())):
            torch.compile(function, backend=weak_backend, fullgraph=True, dynamic=False)(model, args, kwargs)

    try:
        try:
            trace(step)
        except dynamo.Unsupported:
            install_output_hooks(model)
            trace(step_with_every_layer)  # only as a fallback, since its mode slows tracing down
    except dynamo.BackendCompilerFailed as failure:
        if not captures:
            cause = failure.inner_exception
            raise GraphoptError(str(cause) if isinstance(cause, GraphoptError) else repr(cause)) from failure
    except dynamo.TorchDynamoException as failure:
        raise GraphoptError(f"{_why_untraceable(str(failure))}: {failure}") from failure
    if not captures:
        raise GraphoptError("nothing was traced: the step computes no tensor, or torch.compile is disabled")
    return captures[0]


def _why_untraceable(failure: str) -> str:
    if "Observed exception" in failure or "bind arguments" in failure:
        return (
            "the step raises an exception when traced. It is `loss(model, *args, **kwargs)`, or else the "
            "loss that `model(*args, **kwargs)` returns, which may need labels; "
            "a dict of inputs goes in `kwargs`"
        )
    return 'the step cannot be traced as one graph; torch.compile(backend="graphopt") takes several'


def _call_weakly(backend: Callable[[], Any]) -> Callable[[fx.GraphModule, list[Any]], Any]:
    """Calls through a weak reference. Dynamo never frees a backend, which would leak model and batch."""
    return lambda gm, examples: backend()(gm, examples)


def _paths_of_inputs(
    gm: fx.GraphModule, examples: list[Any], roots: Roots, read: set[Path]
) -> dict[int, list[Path]]:
    """Where a step finds each input, by its id. One with no path is a constant, so it may not be random."""
    by_object: dict[int, list[Path]] = {}
    for each in sorted(read, key=lambda path: (path[0] == LOSS, path)):  # another process has no `loss`
        by_object.setdefault(id(look_up(roots, each)), []).append(each)
    paths = {}
    for node, example in zip(gm.graph.find_nodes(op="placeholder"), examples, strict=True):
        source = dynamo.source_of(node)
        if source.startswith("random_value"):
            raise GraphoptError(
                "the step draws from Python's `random`, which a file cannot do; use PyTorch's generator, "
                'or torch.compile(backend="graphopt")'
            )
        path = parse_source(roots, source)
        # The example for a NumPy array is another object.
        paths[id(example)] = by_object.get(id(look_up(roots, path) if path else example), [])
    return paths


def _return_loss_and_buffers(
    gm: fx.GraphModule, examples: list[Any], rebound: list[tuple[torch.Tensor, fx.Node]]
) -> list[torch.Tensor]:
    """Makes Dynamo's graph return the loss and then the new values of buffers. Gives those buffers."""
    graph = gm.graph
    (mark,) = graph.find_nodes(op="call_function", target=_mark_loss)
    if not isinstance(mark.meta.get("example_value"), torch.Tensor):
        raise GraphoptError("the loss must be one tensor; pass loss=")
    fakes = {
        id(real): node.meta["example_value"]
        for real, node in zip(examples, graph.find_nodes(op="placeholder"), strict=True)
    }
    # After `buffer += 1` the buffer is assigned itself.
    rebound = [(old, new) for old, new in rebound if new.meta["example_value"] is not fakes.get(id(old))]
    with graph.inserting_before(graph.output_node()):
        values = [graph.call_method("clone", (graph.call_method("detach", (new,)),)) for _, new in rebound]
    graph.output_node().args = ((mark.args[0], *values),)
    mark.replace_all_uses_with(mark.args[0])
    graph.erase_node(mark)
    gm.recompile()
    return [old for old, _ in rebound]


def _write_inputs_in_graph(
    graph: fx.Graph, result_count: int, tensors: dict[fx.Node, Any], buffers: list[torch.Tensor]
) -> None:
    """Turns AOTAutograd's writes to inputs into `copy_` ops, and leaves the loss as the only result."""
    output = graph.output_node()
    results = list(output.args[0])
    writes = []
    for target, position, tangent in aot.writes_after_graph(graph):
        writes.append((target, results[position]))
        if tangent is not None:  # nothing after the step uses the input's new value
            with graph.inserting_before(min(tangent.users, default=output)):
                zeros = graph.call_function(aten.zeros_like.default, (results[position],))
            zeros.meta = {"val": tangent.meta["val"], "partitioner_tag": "must_be_in_backward"}
            tangent.replace_all_uses_with(zeros)
            graph.erase_node(tangent)
    loss = results[len(writes)]
    for buffer, value in zip(buffers, results[len(writes) + 1 : result_count], strict=True):
        target = next((node for node, tensor in tensors.items() if tensor is buffer), None)
        if target is None:  # the step only assigns it
            with graph.inserting_after(next(reversed(tensors))):
                target = graph.placeholder(f"buffer{len(tensors)}")
            target.meta["val"] = value.meta["val"].fake_mode.from_tensor(buffer, static_shapes=True)
            tensors[target] = buffer
            results.append(None)  # for its gradient
        writes.append((target, value))
    with graph.inserting_before(output):
        for target, value in writes:
            write = graph.call_function(aten.copy_.default, (target, value))
            write.meta = {"val": target.meta["val"], "partitioner_tag": "must_be_in_forward"}
    output.args = ([loss, *results[result_count:]],)


def _make_standalone(
    module: fx.GraphModule,
    tensors: dict[fx.Node, Any],
    arguments: dict[str, Any],
    dynamic: Mapping[str, Mapping[int, str]],
) -> Capture:
    """Seeds the loss's gradient with 1 and derives sizes from tensors, so that neither is an input."""
    graph, placeholders = module.graph, list(tensors)
    joint = split_joint(module, 1)
    if not joint.tangents:
        raise GraphoptError(_NO_GRADIENT)
    (result,), (tangent,) = joint.results, joint.tangents
    if result.meta["val"].dim() != 0:
        raise GraphoptError(
            f"the loss must be a scalar, not of shape {list(result.meta['val'].shape)}; pass loss="
        )

    tensors = tensors | {node: getattr(module, node.target) for node in joint.inputs if node.op == "get_attr"}
    joint.inputs = [node for node in joint.inputs if isinstance(tensors[node], torch.Tensor)]
    with graph.inserting_before(joint.backward[0] if joint.backward else graph.output_node()):
        seed = graph.call_function(aten.ones_like.default, (result,))
    seed.meta["val"] = tangent.meta["val"]
    tangent.replace_all_uses_with(seed)
    joint.backward.insert(0, seed)
    gradients = dict(zip(placeholders, graph.output_node().args[0][1:], strict=True))

    examples_of = {
        name: node.meta["val"]
        for name in dynamic
        for node in joint.inputs
        if tensors[node] is arguments[name]
    }
    names = {
        value.shape[axis].node.expr: dimension
        for name, value in examples_of.items()
        for axis, dimension in dynamic[name].items()
        if isinstance(value.shape[axis], torch.SymInt)
    }
    derive_sizes(joint, [node for node in placeholders if node not in joint.inputs], names)
    gradients = {node: gradient for node, gradient in gradients.items() if gradient is not None}
    return Capture(joint, gradients, tensors, arguments, names)
