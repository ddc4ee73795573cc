"""Gets the joint graph that torch.compile would plan, and makes it a step that stands alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException, Unsupported
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from graphopt._program import GraphoptError
from graphopt.torch._batches import name_arguments
from graphopt.torch._joint import Joint, split_joint
from graphopt.torch._layerdrop import NoDrawIsNegative

aten = torch.ops.aten


@dataclass
class Capture:
    joint: Joint
    placeholders: list[fx.Node]  # in the order of the gradients
    tensors: dict[fx.Node, torch.Tensor]  # what each input stood for
    arguments: dict[str, Any]
    dimension_names: dict[Any, str]
    device: torch.device


class _Captured(Exception):
    """Ends the compilation, so that the step never runs."""


def capture(
    model: nn.Module,
    loss: Callable[..., torch.Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic: Mapping[str, Mapping[int, str]],
) -> Capture:
    # Copies, so that a tensor given twice, as input_ids and as labels, makes two inputs.
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    arguments = name_arguments(args, kwargs)
    for name, axes in dynamic.items():
        if not isinstance(arguments.get(name), torch.Tensor):
            raise GraphoptError(
                f"dynamic: there is no tensor argument '{name}'; there are {', '.join(arguments)}"
            )
        torch._dynamo.mark_dynamic(arguments[name], list(axes))
    captures: list[Capture] = []

    def backend(gm: fx.GraphModule, examples: list[Any]) -> Any:
        def partition(module: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **__: Any) -> Any:
            captures.append(_stand_alone(module, num_fwd_outputs, examples, arguments, dynamic))
            raise _Captured

        def without_gradients(*_: Any) -> Any:
            raise GraphoptError("the loss depends on no parameter that requires a gradient")

        compiler = aot_autograd(
            fw_compiler=without_gradients, partition_fn=partition, keep_inference_input_mutations=True
        )
        return compiler(gm, examples)

    def step(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        return loss(model, *args, **kwargs)

    def step_with_every_layer(
        model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        with NoDrawIsNegative():
            return step(model, args, kwargs)

    def trace(function: Callable[..., torch.Tensor]) -> None:
        with torch.enable_grad(), torch._dynamo.config.patch(suppress_errors=False, specialize_float=True):
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(model, args, kwargs)

    try:
        try:
            trace(step)
        except Unsupported:
            trace(step_with_every_layer)  # second, because a mode slows tracing down
    except BackendCompilerFailed as failure:
        if not captures:
            raise GraphoptError(str(failure.inner_exception)) from failure
    except TorchDynamoException as failure:
        advice = 'torch.compile(backend="graphopt") takes several'
        raise GraphoptError(f"the step cannot be traced as one graph; {advice}: {failure}") from failure
    if not captures:
        raise GraphoptError("nothing was traced: the step computes no tensor, or torch.compile is disabled")
    return captures[0]


def _stand_alone(
    module: fx.GraphModule,
    result_count: int,
    examples: list[Any],
    arguments: dict[str, Any],
    dynamic: Mapping[str, Mapping[int, str]],
) -> Capture:
    graph = module.graph
    joint = split_joint(module, result_count)
    if len(joint.results) != 1 or len(joint.tangents) != 1:
        raise GraphoptError(
            "the step must return its loss alone, and leave no other tensor behind in Python objects"
        )
    (result,), (tangent,) = joint.results, joint.tangents
    if result.meta["val"].dim() != 0:
        raise GraphoptError(
            f"the loss must be a scalar, not of shape {list(result.meta['val'].shape)}; pass loss="
        )

    placeholders = [node for node in joint.inputs if node.op == "placeholder"]
    tensors = dict(zip(placeholders, examples, strict=True))
    tensors |= {node: getattr(module, node.target) for node in joint.inputs if node.op == "get_attr"}
    joint.inputs = [node for node in joint.inputs if isinstance(tensors[node], torch.Tensor)]
    with graph.inserting_before(joint.backward[0] if joint.backward else graph.output_node()):
        seed = graph.call_function(aten.ones_like.default, (result,))
    seed.meta["val"] = tangent.meta["val"]
    tangent.replace_all_uses_with(seed)
    joint.backward.insert(0, seed)
    joint.gradients = list(graph.output_node().args[0][1:])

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
    _derive_sizes(joint, [node for node in placeholders if node not in joint.inputs], names)
    return Capture(joint, placeholders, tensors, arguments, names, result.meta["val"].device)


def _derive_sizes(joint: Joint, size_inputs: list[fx.Node], names: dict[Any, str]) -> None:
    """Reads dynamic sizes off the inputs, and asserts all that tracing assumed of them."""
    first = joint.forward[0]
    graph, shapes = first.graph, torch._guards.TracingContext.get().fake_mode.shape_env
    tracer = fx.proxy.GraphAppendingTracer(graph)
    known: dict[Any, fx.Proxy] = {}
    old = set(graph.nodes)

    def compute(expression: Any) -> Any:
        return sympy_interp(PythonReferenceAnalysis, known, expression)

    def require(condition: Any, text: Any) -> None:
        if isinstance(condition, fx.Proxy):
            graph.call_function(
                aten._assert_scalar.default, (condition.node, f"this step was exported for {text}")
            )

    def spelt(expression: Any) -> Any:
        return expression.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()})

    with graph.inserting_before(first):
        sizes = [
            (size.node.expr, fx.Proxy(graph.call_function(aten.sym_size.int, (node, axis)), tracer))
            for node in joint.inputs
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        ]
        known |= {expression: size for expression, size in reversed(sizes) if expression.is_Symbol}
        for expression, size in sizes:
            size.node.meta["val"] = size.node.args[0].meta["val"].shape[size.node.args[1]]
            if known.get(expression) is not size:
                require(size == compute(expression), f"inputs that agree on {spelt(expression)}")
        conditions = list(shapes.get_nontrivial_guards())
        for symbol in known:
            bounds = shapes.var_to_range[symbol]
            conditions += [sympy.Ge(symbol, bounds.lower, evaluate=False)]
            conditions += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
        for condition in conditions:
            require(compute(condition), spelt(condition))
        for node in size_inputs:
            value = node.meta["val"]
            size = compute(value.node.expr) if isinstance(value, torch.SymInt) else value
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs),
                    lambda operand, node=node, size=size: (
                        getattr(size, "node", size) if operand is node else operand
                    ),
                )
    added = [node for node in graph.nodes if node not in old]
    for node in added:
        node.meta.setdefault("val", 0)
    joint.forward[:0] = added
