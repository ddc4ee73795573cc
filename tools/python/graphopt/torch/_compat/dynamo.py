"""Dynamo. From `is_part_of_step` on, these functions inspect the frame that is being compiled."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.exc import (
    BackendCompilerFailed,
    FailOnRecompileLimitHit,
    TorchDynamoException,
    Unsupported,
    unimplemented,
)
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstDictVariable, TensorVariable, UnspecializedNNModuleVariable
from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable

__all__ = ["BackendCompilerFailed", "TorchDynamoException", "Unsupported"]


ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast


def source_of(placeholder: fx.Node) -> str:
    """Where Dynamo found an input, as a Python expression."""
    source = placeholder.meta["grapharg"].source
    return str(source.name) if source else ""


@contextmanager
def strict_tracing() -> Iterator[None]:
    """Makes Dynamo raise in place of falling back, treat floats as constants, and skip logging."""
    levels = (
        "debug",
        "info",
        "warning",
        "error",
        "critical",
        "log",
    )  # and transformers' `info_once` and so on
    loggers = [method for name, method in vars(logging.Logger).items() if name.startswith(levels)]
    with (
        torch._dynamo.config.patch(
            suppress_errors=False,
            specialize_float=True,
            ignore_logging_functions={*torch._dynamo.config.ignore_logging_functions, *loggers},
        ),
        # Torch 2.11 writes these settings as JSON for its metrics, and prints a traceback at each function.
        mock.patch("torch._dynamo.utils._get_dynamo_config_for_logging", lambda: None, create=True),
    ):
        yield


# Dynamo would pass a float that has changed as a tensor, whose value then takes a sync point. It would also
# put PyTorch's ops and generator in place of NumPy's.
_AS_EAGER = {"specialize_float": True, "trace_numpy": False}


class CannotTrace(Exception):
    """The message says why."""


class _Tracing(threading.local):
    is_guarded_call = False


_tracing = _Tracing()


def _call_module(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # the arguments have no memory
        raise CannotTrace("Dynamo is switched off")
    return module.forward(*args, **kwargs)


def guarded_call(backend: Callable[[fx.GraphModule], Callable[..., Any]]) -> Callable[..., Any]:
    """Takes a module, its arguments and its keywords, and calls what `backend` has made of its `forward`.

    It raises `CannotTrace`, with no effect, unless that is one graph of plain ops which changes no object.
    """

    def check(module: fx.GraphModule, _inputs: Any) -> Callable[..., Any]:
        if (changed := next(assignments(), None)) is not None:
            raise CannotTrace(f"it changes {changed.source}")
        if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in module.graph.nodes):
            raise CannotTrace("it has a custom autograd function, a checkpoint or other control flow")
        output = InstructionTranslator.current_tx().output
        if output.side_effects.tensor_hooks:
            raise CannotTrace("it registers a hook on a tensor")
        if output.random_calls:
            raise CannotTrace("it draws from Python's own generator")
        if not any(node.op.startswith("call_") for node in module.graph.nodes):
            raise CannotTrace("it computes nothing")
        return backend(module)

    # Dynamo keeps its traces with the code, and only a few for each.
    own = FunctionType(_call_module.__code__.replace(), _call_module.__globals__)
    compiled = torch.compile(own, backend=check, fullgraph=True)

    # Dynamo warns of what it cannot trace, which here is no concern of the user's.
    quiet = [warnings.catch_warnings(record=True)]

    def call(*arguments: Any) -> Any:
        _tracing.is_guarded_call = True
        try:
            with torch._dynamo.config.patch(_AS_EAGER), quiet.pop() if quiet else nullcontext():
                return compiled(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            raise CannotTrace(reason[:120]) from None
        finally:
            _tracing.is_guarded_call = False

    return call


def without_memory(shape: Any, stride: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A plain tensor that no kernel may be given."""
    empty = torch.empty(0, dtype=dtype, device=device)
    return torch._C._dynamo.guards._reinterpret_tensor(empty, tuple(shape), tuple(stride), 0)


def break_graph_at(is_left_out: Callable[[torch.nn.Module], bool], reason: str) -> None:
    """Dynamo calls such modules as they are. Otherwise it would go straight to their `forward`."""
    inline = UnspecializedNNModuleVariable.call_function

    def call_function(variable: Any, *args: Any, **kwargs: Any) -> Any:
        if is_left_out(variable.value) and not torch.compiler.is_exporting() and not _tracing.is_guarded_call:
            unimplemented(gb_type="Call of a fitted module", context="", explanation=reason, hints=[])
        return inline(variable, *args, **kwargs)

    UnspecializedNNModuleVariable.call_function = call_function


def inline_regions(gm: fx.GraphModule) -> None:
    """Opens the blocks that `nested_compile_region` marks, into which no plan could see.

    It takes torch 2.12.
    """
    if hasattr(torch._dynamo.config, "inline_invoke_subgraph"):
        from torch._higher_order_ops.passes.inline_invoke_subgraph import inline_invoke_subgraph

        inline_invoke_subgraph(gm)


def is_static_input(placeholder: fx.Node) -> bool:
    """Whether it is a parameter or a buffer."""
    is_marked = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_marked) or isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)


def is_part_of_step(gm: fx.GraphModule | None = None) -> bool:
    """Whether a graph break starts or ends the graph being compiled, or DDP has split `gm` off it."""
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return False
    if frame is None:
        return False

    def calls(graph: fx.Graph) -> int:
        return sum(node.op.startswith("call_") for node in graph.nodes)

    is_resumed = TORCH_DYNAMO_RESUME_IN_PREFIX in frame.f_code.co_name
    is_split = gm is not None and calls(gm.graph) < calls(frame.output.graph)
    return bool(is_resumed or is_split or frame.output.compile_subgraph_reason.graph_break)


@dataclass(frozen=True)
class Guard:
    """Something that tracing read. `source` is a Python expression, such as `L['model'].layers[0].p`."""

    source: str
    is_of_contents: bool  # a container's length, keys or items were read
    key: Any  # an attribute or key whose presence was tested, or None


def guards() -> Iterator[Guard]:
    of_contents = ("SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "EQUALS_MATCH", "CONSTANT_MATCH")
    for guard in torch._guards.TracingContext.get().guards_context.dynamo_guards:
        kind, options = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
        key = options.get("attr") if kind == "HASATTR" else options.get("key")
        yield Guard(guard.name, kind in of_contents or kind.startswith("SET_"), key)


@dataclass(frozen=True)
class Assignment:
    """A change that the frame makes to an object from outside it."""

    source: str
    key: str | None  # the attribute or buffer; None for a change to a container
    constant: Any = ...  # the new value, if it is a constant
    node: fx.Node | None = None  # or if it is a tensor


def assignments() -> Iterator[Assignment]:
    effects = InstructionTranslator.current_tx().output.side_effects
    for holder in effects._get_modified_vars():
        is_new = holder.source is None or "New" in type(holder.mutation_type).__name__
        if is_new or isinstance(holder, TorchFunctionModeStackVariable):
            continue
        source = holder.source.name
        stored = dict(effects.store_attr_mutations.get(holder, {}))
        if isinstance(holder, ConstDictVariable) and source.rstrip("']").endswith("_buffers"):
            stored = {key.vt.as_python_constant(): value for key, value in holder.items.items()}
            stored = {
                key: value
                for key, value in stored.items()
                if value.source is None or value.source.name != f"{source}[{key!r}]"
            }
        elif not stored:
            yield Assignment(source, None)
        for key, value in stored.items():
            if issubclass(type(value), TensorVariable) or (value.is_realized() and value.is_tensor()):
                yield Assignment(source, key, node=value.as_proxy().node)
            else:
                is_constant = value.is_realized() and value.is_python_constant()
                yield Assignment(source, key, value.as_python_constant() if is_constant else ...)
